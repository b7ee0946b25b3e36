"""Branches, tags and the stash, which can hold work that is in no file. Pure."""

import os
from collections.abc import Iterable

from ledger.format.bodies import Stage
from ledger.format.manifest import Manifest, is_a_folder
from ledger.plan.plan_events import Story
from ledger.workspace.layout import OUTER_GIT_PREFIX, inside_git

_KINDS = {"refs/heads/": "branch ", "refs/tags/": "tag ", "refs/stash": "the stash"}


def runs_git(stages: Iterable[Stage]) -> bool:
    """Whether the line itself has git change something."""
    return any(s.argv and os.path.basename(s.argv[0]) == "git" and s.kind != "read" for s in stages)


def ref_names(paths: Iterable[str]) -> list[str]:
    """As in `branch main`, for those files that are a branch, a tag or the stash."""
    return [
        kind + inside.removeprefix(prefix)
        for inside in filter(None, map(inside_git, paths))
        for prefix, kind in _KINDS.items()
        if inside.startswith(prefix)
    ]


def unexplained_refs(story: Story, manifest: Manifest) -> list[str]:
    """The refs of the workspace's repository that were made or moved while no git command ran."""
    ruling = story.private(story.plan.decision)
    if story.plan.is_undo or ruling is None or runs_git(ruling.stages):
        return []
    written = (c.path for c in manifest.files if c.after and not is_a_folder(c.after))
    return ref_names(dict.fromkeys(p for p in written if p.startswith((".git/", OUTER_GIT_PREFIX))))


def packed_place(path: str) -> tuple[str, str] | None:
    """For a ref's own file: the file into which `git gc` moves it, and its name there."""
    git_folder, found, name = path.partition("/refs/")
    if not found or inside_git(git_folder) is None or git_folder.endswith("/logs"):
        return None
    return f"{git_folder}/packed-refs", f"refs/{name}"
