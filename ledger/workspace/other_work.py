"""Tells a run's changes from those of other workspaces and worktrees that are at work beside it."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ledger.config.repository import files_of_other_worktrees
from ledger.files import within
from ledger.text import original, storable
from ledger.workspace.attribution import Cause
from ledger.workspace.batches import Batches
from ledger.workspace.layout import OUTER_GIT_PREFIX, Roots
from ledger.workspace.survey import DiskSurvey


def mark_overlaps(
    batches: Batches, root: str, beginning: Cause, is_under_way: Callable[[Cause], bool]
) -> Cause:
    """Has each cause that is under way take note of `beginning`, and gives that its own notes."""
    for batch, other_root in batches.open_around(root):
        if is_under_way(batch.cause):
            noted = _with_overlap(batch.cause, other_root, beginning, root)
            if noted != batch.cause:
                batches.update(batch._replace(cause=noted))
            beginning = _with_overlap(beginning, root, batch.cause, other_root)
    return beginning


def _with_overlap(cause: Cause, root: str, other: Cause, other_root: str) -> Cause:
    if cause.only is not None:
        return cause
    inner = set(cause.busy_workspaces)
    if other_root != root and within(other_root, root) and not other.is_unattended:
        inner.add(storable(other_root.removeprefix(f"{root}/")))
    overlapped = cause.overlapped or other.only is None
    return replace(cause, overlapped=overlapped, busy_workspaces=tuple(sorted(inner)))


def foreign_git_files(roots: Roots, survey: DiskSurvey, under_way: Sequence[Cause]) -> list[str]:
    """Where git's files were most likely changed from another worktree."""
    prefix = OUTER_GIT_PREFIX if roots.git_folder else ".git/"
    changed = {p.removeprefix(prefix) for p, _, _ in survey.differences if p.startswith(prefix)}
    if not changed:
        return []
    busy = [roots.locate(original(inner)) for c in under_way for inner in c.busy_workspaces]
    found = files_of_other_worktrees(
        roots.locate(prefix[:-1]),
        roots.workspace,
        changed,
        busy=busy,
        named={word for cause in under_way for word in cause.git_words},
    )
    return [prefix + path for path in found]
