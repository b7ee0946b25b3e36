"""Decides which run or edit a change is recorded with. Pure.

The kernel does not say who wrote a file. All that is known is what was under way when a change was
noticed, and which paths each command named. People work beside a background run, and beside an
interactive one that waits at its prompt. So such a run is given only the paths that it named,
rebuilt folders, and what could make a nested repository run a program, which is then vetted. The
rest are outside changes that say it was running.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from ledger.files import within
from ledger.workspace.layout import inside_git

NO_END_MS = 1 << 62


class Cause(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Something that changes files for a while. Its changes go to the ledger under `stream`.

    Its text is in stored form.
    """

    stream: str
    kind: Literal["run", "edit", "outside"]
    # The writer whose end would leave a run without an outcome.
    owner: str = ""
    # The files and folders that a command names as those it writes.
    paths: tuple[str, ...] = ()
    # As far as its line shows, it writes nothing but those.
    names_all: bool = False
    # The words of the git commands in its line that change something.
    git_words: tuple[str, ...] = ()
    # The worktree or repository inside the workspace that it starts in, if any.
    checkout: str = ""
    # The workspaces inside this one where something else wrote during a part of it.
    busy_workspaces: tuple[str, ...] = ()
    # For an edit or an undo: every path that it can change.
    only: frozenset[str] | None = None
    # It cannot have made a change later than this.
    until_ms: int = NO_END_MS
    background: bool = False
    # It is interactive, and waits at its prompt.
    is_idle: bool = False
    # For an outside change: the unattended runs that were under way.
    during: tuple[str, ...] = ()
    # Another run could write here during a part of it.
    overlapped: bool = False
    # Part of the workspace could not be examined.
    incomplete: bool = False
    # The git folder outside the workspace that its changes may lie in.
    git_folder: str = ""
    # For an edit: who reported it, through which of a host's tools, and in which session.
    actor: str = ""
    tool: str = ""
    session_id: str = ""
    # For an edit: what pairs the host's two reports of it.
    call: str = ""

    @property
    def is_unattended(self) -> bool:
        return self.background or self.is_idle

    def names(self, path: str) -> bool:
        """A command that writes a path may also make the folders above it."""
        if self.only is not None:
            return path in self.only
        return any(within(path, named) or within(named, path) for named in self.paths)

    def needs_to_name(self, path: str) -> bool:
        """Whether a change there is more likely someone else's, unless it names the path."""
        return self.is_unattended or any(within(path, inner) for inner in self.busy_workspaces)


def cause_of(
    path: str,
    changed_ms: int,
    under_way: Sequence[Cause],
    ending: str | None,
    *,
    is_any_runs: bool = False,
) -> Cause | None:
    """`under_way` is newest first, and holds the stream `ending`. None is an outside change.

    With `is_any_runs`, no run needs to have named the path.
    """
    able = [
        cause
        for cause in under_way
        if cause.stream == ending or changed_ms <= cause.until_ms
        if cause.only is None or path in cause.only
        if is_any_runs or not cause.needs_to_name(path) or cause.names(path)
    ]
    if len(able) < 2:
        return able[0] if able else None
    if exact := [cause for cause in able if cause.stream == ending and cause.only is not None]:
        return exact[0]
    attended = [cause for cause in able if not cause.is_unattended]
    runs = [c for c in attended if c.kind == "run" and (c.names(path) or not c.names_all)]
    # An edit that the person refused is never reported as done, so a later run goes before it.
    newest_run = attended.index(runs[0]) if runs else len(attended)
    naming = [
        cause
        for place, cause in enumerate(attended)
        if cause.names(path) and (cause.kind == "run" or place < newest_run)
    ]
    serving = [cause for cause in able if cause.is_unattended and cause.names(path)]
    choices = naming or serving or _likeliest(runs, path) or runs or able
    return next((cause for cause in choices if cause.stream == ending), choices[0])


def _likeliest(runs: Sequence[Cause], path: str) -> list[Cause]:
    """Agents that work at once often have a worktree each."""
    if inside_git(path):
        return [run for run in runs if run.git_words]
    there = [run for run in runs if run.checkout and within(path, run.checkout)]
    return there or [run for run in runs if not run.checkout]
