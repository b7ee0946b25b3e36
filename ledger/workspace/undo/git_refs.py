"""Branches, tags and the stash, which can hold work that is in no file. Pure."""

import os
import re
from collections.abc import Iterable

from ledger.config.repository import REF_KINDS
from ledger.format.bodies import Stage
from ledger.format.manifest import Manifest, is_a_folder
from ledger.plan.plan_events import Story
from ledger.workspace.layout import OUTER_GIT_PREFIX, inside_git

_MAX_WORDS = 100


def git_words(stages: Iterable[Stage]) -> tuple[str, ...]:
    """Of the git commands in a line that change something: all that could be a ref's name."""
    changing = (stage.argv for stage in stages if stage.argv and stage.kind != "read")
    words = (word for argv in changing if os.path.basename(argv[0]) == "git" for word in argv)
    return tuple(filter(re.compile(r"[\w./+-]{1,200}").fullmatch, words))[:_MAX_WORDS]


def ref_names(paths: Iterable[str]) -> list[str]:
    """As in `branch main`, for those files that are a branch, a tag or the stash."""
    return [
        kind + inside.removeprefix(prefix)
        for inside in filter(None, map(inside_git, paths))
        for prefix, kind in REF_KINDS.items()
        if inside.startswith(prefix)
    ]


def unexplained_refs(story: Story, manifest: Manifest) -> list[str]:
    """The refs of the workspace's repository that were made or moved while no git command ran."""
    ruling = story.private(story.plan.decision)
    if story.plan.is_undo or ruling is None or git_words(ruling.stages):
        return []
    written = (c.path for c in manifest.files if c.after and not is_a_folder(c.after))
    return ref_names(dict.fromkeys(p for p in written if p.startswith((".git/", OUTER_GIT_PREFIX))))


def packed_place(path: str) -> tuple[str, str] | None:
    """For a ref's own file: the file into which `git gc` moves it, and its name there."""
    git_folder, found, name = path.partition("/refs/")
    if not found or inside_git(git_folder) is None or git_folder.endswith("/logs"):
        return None
    return f"{git_folder}/packed-refs", f"refs/{name}"
