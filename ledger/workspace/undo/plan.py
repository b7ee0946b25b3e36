"""Works out what an undo would do. Pure: all that it knows of the disk comes through `Present`.

An undo touches only the paths of the changes that it takes back, and the folders above them. It
never overwrites or deletes a content that is not saved, so every undo can itself be undone.
"""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise
from typing import Literal, Protocol

from msgspec import Struct

from ledger.format.manifest import FileChange, FileState, is_a_folder
from ledger.workspace.layout import inside_git, is_git_object, parents
from ledger.workspace.undo import databases
from ledger.workspace.undo.git_index import has_same_entries
from ledger.workspace.undo.git_refs import packed_place

# A restored file is first written under this name, which an undo that was killed can leave behind.
# An undo removes such a draft from each folder that it concerns, and never brings one back.
DRAFT_NAME = ".term-mcp-undo"
# Editors fetch in the background and so rewrite these, which hold nothing that git needs.
_GIT_NOTES = ("FETCH_HEAD", "ORIG_HEAD", "COMMIT_EDITMSG", "AUTO_MERGE", "gc.log")
_NEW_FOLDER = FileState("folder", 0o755)

Obstacle = Literal[
    "not_saved", "expired", "cannot_save", "protected", "not_empty", "no_folder", "packed", "part"
]


class Present(Protocol):
    def state(self, path: str) -> FileState | None: ...
    def names(self, folder: str) -> Collection[str]: ...
    def has(self, state: FileState) -> bool: ...
    def content(self, state: FileState) -> bytes: ...


class Restoration(Struct, frozen=True):
    path: str
    now: FileState | None
    wanted: FileState | None


class UndoPlan(Struct, frozen=True):
    # In the order of their paths.
    steps: tuple[Restoration, ...] = ()
    # Paths that something else has changed since. Only a forced undo has steps for them.
    conflicts: tuple[str, ...] = ()
    # Paths that stay as they are, and why.
    left: tuple[tuple[str, Obstacle], ...] = ()


def by_path(changes: Iterable[FileChange]) -> dict[str, list[FileChange]]:
    """Each path's changes, oldest first."""
    chains: dict[str, list[FileChange]] = {}
    for change in sorted(changes, key=lambda change: (change.path, change.step)):
        chains.setdefault(change.path, []).append(change)
    return chains


def paths_to_examine(changes: Collection[FileChange]) -> set[str]:
    paths = {change.path for change in changes}
    packed = {place[0] for place in map(packed_place, paths) if place}
    return paths | packed | databases.other_parts(changes) | set(map(_draft_beside, paths))


def plan_undo(
    changes: Iterable[FileChange],
    present: Present,
    *,
    force: bool = False,
    is_protected: Callable[[Restoration], bool] = lambda _: False,
    pruned: Iterable[FileChange] = (),
    to_other_parts: Iterable[FileChange] = (),
) -> UndoPlan:
    """`pruned` are git's objects that were deleted later. A restored ref or index may need them.

    `to_other_parts` are the changes since to files that may be parts of a restored database.
    """
    chains = by_path(changes)
    drafts = set(map(_draft_beside, chains))
    chains = {path: chain for path, chain in chains.items() if path not in drafts}
    planner = _UndoPlanner(chains, present, force, is_protected)
    for path in planner.chains:
        planner.restore(path)
    for path, chain in by_path(to_other_parts).items():
        planner.match_database(path, chain[0].before)
    restored = {_git_folder_of(path) for path, step in planner.steps.items() if step.wanted}
    for change in pruned:
        if _git_folder_of(change.path) in restored and present.state(change.path) is None:
            planner.bring_back_if_saved(change)
    for draft in drafts:
        if (now := present.state(draft)) and now.blake3:
            planner.steps[draft] = Restoration(draft, now, None)
    for path in sorted(planner.steps):
        planner.provide_folders(path)
    for path in sorted(planner.steps, reverse=True):
        planner.spare_if_occupied(path)
    return UndoPlan(
        steps=tuple(step for _, step in sorted(planner.steps.items())),
        conflicts=tuple(sorted(planner.conflicts)),
        left=tuple(sorted(planner.left.items())),
    )


class _UndoPlanner:
    def __init__(
        self,
        chains: dict[str, list[FileChange]],
        present: Present,
        force: bool,
        is_protected: Callable[[Restoration], bool],
    ) -> None:
        self.chains = chains
        self.steps: dict[str, Restoration] = {}
        self.conflicts: set[str] = set()
        self.left: dict[str, Obstacle] = {}
        self._present = present
        self._force = force
        self._is_protected = is_protected

    def restore(self, path: str) -> None:
        chain, now = self.chains[path], self._present.state(path)
        wanted, after = chain[0].before, chain[-1].after
        if wanted and not wanted.is_restorable:
            if wanted.kind != "other" or now != wanted:
                self.left[path] = "not_saved"
            return
        if now is None and wanted is None and self._was_packed(path, after):
            # The file is gone as wanted, but the ref still has its new value.
            if self._may_override(path):
                self.left[path] = "packed"
            return
        if self._same(path, now, wanted):
            return
        in_git = inside_git(path)
        is_intact = self._is_intact(path, chain, now)
        if is_git_object(path):
            # Whatever was committed since may need an object, so one is never deleted.
            if wanted is None or (now and not is_intact):
                return
        elif in_git and wanted and in_git.endswith(".lock"):
            return
        elif not is_intact:
            is_note = bool(in_git and in_git.endswith(_GIT_NOTES))
            # Changes that cancel out leave nothing to take back, whatever came later.
            if is_note or (self._same(path, wanted, after) and self._is_unbroken(path, chain)):
                return
            if not self._may_override(path):
                return
        self._add(Restoration(path, now, wanted))

    def match_database(self, path: str, earlier: FileState | None) -> None:
        """A database goes back whole or not at all, so a part that changed since is a conflict."""
        now = self._present.state(path)
        restored = databases.parts_of(path).intersection(self.steps)
        is_empty = not any(state.size for state in (now, earlier) if state)
        if is_empty or self._same(path, now, earlier):
            return
        if not (restored and self._is_database(databases.main_file(path))):
            return
        may_go_back = self._may_override(path) and (earlier is None or earlier.is_restorable)
        if not (may_go_back and self._add(Restoration(path, now, earlier))):
            for part in restored:
                del self.steps[part]
                if self._force:
                    self.left[part] = "part"

    def bring_back_if_saved(self, deletion: FileChange) -> None:
        if deletion.before and self._present.has(deletion.before):
            self._add(Restoration(deletion.path, None, deletion.before))

    def provide_folders(self, path: str) -> None:
        """A restored path needs a real folder, never a link, at each place above it."""
        if path not in self.steps or self.steps[path].wanted is None:
            return
        for folder in parents(path):
            now, step = self._present.state(folder), self.steps.get(folder)
            if not is_a_folder(step.wanted if step else now):
                self.steps.pop(folder, None)
                earlier = self.chains[folder][0].before if folder in self.chains else None
                wanted = earlier if is_a_folder(earlier) else _NEW_FOLDER
                if not is_a_folder(now) and not (
                    (now is None or self._may_override(folder))
                    and self._add(Restoration(folder, now, wanted))
                ):
                    del self.steps[path]
                    self.left[path] = "no_folder"
                    return

    def spare_if_occupied(self, path: str) -> None:
        """A folder goes only if all that it holds goes. Call it for the deepest paths first."""
        step = self.steps[path]
        if not is_a_folder(step.now) or is_a_folder(step.wanted):
            return
        inner = (self.steps.get(f"{path}/{name}") for name in self._present.names(path))
        if all(step and step.wanted is None for step in inner):
            return
        del self.steps[path]
        if step.wanted or inside_git(path) is None:
            self.left[path] = "not_empty"

    def _add(self, step: Restoration) -> bool:
        now, wanted = step.now, step.wanted
        if self._is_protected(step):
            self.left[step.path] = "protected"
        elif wanted and wanted.blake3 and not self._present.has(wanted):
            self.left[step.path] = "expired"
        elif now and now.kind != "other" and not now.is_restorable:
            self.left[step.path] = "cannot_save"
        else:
            self.steps[step.path] = step
            return True
        return False

    def _is_database(self, path: str) -> bool:
        states = self._present.state(path), self.steps[path].wanted if path in self.steps else None
        return any(self._saved(state).startswith(databases.SQLITE_HEADER) for state in states)

    def _was_packed(self, path: str, value: FileState | None) -> bool:
        place = packed_place(path)
        if place is None or place[0] in self.chains or not (commit := self._saved(value).strip()):
            return False
        line = b"%s %s\n" % (commit, os.fsencode(place[1]))
        return line in self._saved(self._present.state(place[0]))

    def _saved(self, state: FileState | None) -> bytes:
        """Empty where there is no saved content."""
        if state and state.blake3 and self._present.has(state):
            return self._present.content(state)
        return b""

    def _may_override(self, path: str) -> bool:
        self.conflicts.add(path)
        return self._force

    def _is_intact(self, path: str, chain: Sequence[FileChange], now: FileState | None) -> bool:
        """Whether nothing but these changes has touched the path since the first of them."""
        wanted, after = chain[0].before, chain[-1].after
        if is_a_folder(now) and is_a_folder(wanted):
            # Only its mode is left to restore, as after a kill.
            return True
        # A file and a folder cannot replace each other in one step, and a kill may come between.
        is_halfway = now is None and wanted and after and is_a_folder(wanted) != is_a_folder(after)
        return self._is_unbroken(path, chain) and bool(is_halfway or self._fits(path, now, after))

    def _is_unbroken(self, path: str, chain: Sequence[FileChange]) -> bool:
        return all(self._fits(path, one.after, later.before) for one, later in pairwise(chain))

    def _fits(self, path: str, one: FileState | None, other: FileState | None) -> bool:
        return (is_a_folder(one) and is_a_folder(other)) or self._same(path, one, other)

    def _same(self, path: str, one: FileState | None, other: FileState | None) -> bool:
        if one == other or one is None or other is None:
            return one == other
        is_index = path.endswith("/index") and inside_git(path) is not None
        if one.kind != other.kind or not (is_index or one.keyed != other.keyed):
            return False
        if not all(state.blake3 and self._present.has(state) for state in (one, other)):
            return False
        contents = self._present.content(one), self._present.content(other)
        if is_index:
            return has_same_entries(*contents)
        return one.mode == other.mode and contents[0] == contents[1]


def _git_folder_of(path: str) -> str | None:
    inside = inside_git(path)
    return path.removesuffix(inside) if inside else None


def _draft_beside(path: str) -> str:
    return path[: path.rfind("/") + 1] + DRAFT_NAME
