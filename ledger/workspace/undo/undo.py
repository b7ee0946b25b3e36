"""Takes recorded changes back: finds them in the ledger, plans against the disk, and applies."""

import glob
import os
from collections.abc import Callable, Collection
from functools import partial

from msgspec import Struct

from ledger.errors import LedgerDamaged, Problem, Refusal
from ledger.format.bodies import UndoTerms
from ledger.format.codec import decode_private
from ledger.format.events import ChangeEvent
from ledger.format.manifest import FileChange, FileState, Manifest
from ledger.store.reader import Reader
from ledger.text import original, storable
from ledger.workspace.attribution import Cause
from ledger.workspace.layout import (
    OUTER_GIT_PREFIX,
    OpenRoots,
    is_chosen,
    is_git_data,
    is_git_object,
    parents,
)
from ledger.workspace.manifests import Record, rebuilt_paths, true_changes
from ledger.workspace.tracker import Tracker
from ledger.workspace.undo import databases
from ledger.workspace.undo.apply import apply_undo
from ledger.workspace.undo.open_files import writers_of
from ledger.workspace.undo.plan import Restoration, UndoPlan, paths_to_examine, plan_undo


class UndoPreview(Struct, frozen=True):
    plan: UndoPlan
    # Files that changed in rebuilt folders, which no undo touches.
    rebuilt: tuple[str, ...]
    # False where part of the workspace could not be examined when the changes were recorded.
    is_complete: bool
    # Where some of the changes lie, though it is no longer the workspace's git folder.
    former_git_folder: str
    # By path: a process that has the file open for writing.
    writers: dict[str, str]


class UndoResult(Struct, frozen=True):
    preview: UndoPreview
    # Why it did not begin, or did not end.
    problem: Problem | None
    # What changed before it, and what it changed.
    due: list[Record]
    record: Record | None


def manifest_of(reader: Reader, stream: str, workspace: str) -> Manifest:
    for event in reader.stream(stream):
        if isinstance(event.public, ChangeEvent) and event.private is not None:
            manifest = decode_private(event.public, event.private)
            if original(manifest.workspace) == workspace:
                return manifest
    raise Refusal(
        "nothing_to_undo",
        f"No changed file of this workspace is on record for {stream[:80]}. It may have changed "
        "none, be still running, have been erased, or have run under term-mcp 0.1.0.",
    )


class Undo:
    """It looks only at the paths that it concerns, so its cost does not follow the workspace."""

    def __init__(
        self,
        tracker: Tracker,
        terms: UndoTerms,
        is_protected: Callable[[Restoration], bool] = lambda _: False,
    ) -> None:
        self._tracker = tracker
        self._terms = terms
        self._is_protected = is_protected
        self._changes: list[FileChange] = []
        self._rebuilt: set[str] = set()
        self._is_complete = True
        self._outer_git_folders: set[str] = set()
        with tracker.turn():
            for stream in terms.entries:
                self._take(manifest_of(tracker.reader, stream, tracker.root))
            self._pruned = self._objects_deleted_since()
        self._paths = paths_to_examine((*self._changes, *self._pruned))

    def preview(self) -> UndoPreview:
        """Saves the paths as they are now, and changes none of them."""
        with self._tracker.turn():
            self._tracker.catch_up(self._paths)
            with self._tracker.roots().opened() as roots:
                return self._plan(roots)

    def run(
        self,
        plan_id: str,
        owner: str,
        check: Callable[[UndoPreview], None],
        is_stopped: Callable[[], bool],
    ) -> UndoResult:
        """`check` sees the plan before anything changes, and raises a Problem to refuse it."""
        tracker, problem = self._tracker, None
        paths = self._paths.union(*map(parents, self._paths))
        cause = Cause(stream=plan_id, kind="run", owner=owner, only=frozenset(map(storable, paths)))
        with tracker.turn():
            due = tracker.begin(cause, self._paths)
            with tracker.roots().opened() as roots:
                preview = self._plan(roots)
                try:
                    check(preview)
                    apply_undo(roots, tracker.store, preview.plan.steps, is_stopped)
                except Problem as stopped:
                    problem = stopped
            return UndoResult(preview, problem, due, tracker.end(plan_id, self._paths))

    def _take(self, manifest: Manifest) -> None:
        is_wanted = partial(is_chosen, self._terms.paths)
        for change in true_changes(manifest, self._tracker.store):
            below_root = change.path.removeprefix(OUTER_GIT_PREFIX)
            if not {"", ".", ".."}.isdisjoint(below_root.split("/")) or "\0" in below_root:
                raise LedgerDamaged(
                    "A manifest names a path outside its workspace. Run `term-mcp ledger verify`."
                )
            if is_wanted(change.path):
                self._changes.append(change)
                if below_root != change.path:
                    self._outer_git_folders.add(original(manifest.git_folder))
        self._rebuilt.update(filter(is_wanted, rebuilt_paths(manifest)))
        self._is_complete &= manifest.complete

    def _objects_deleted_since(self) -> list[FileChange]:
        steps = [change.step for change in self._changes if is_git_data(change.path)]
        if not steps:
            return []
        batches = self._tracker.batches()
        deletions = batches.changes_from(min(steps) + 1, "*.git/*objects/*", only_deletions=True)
        # What lies in `info` only describes the objects that there are now.
        return [d for d in deletions if is_git_object(d.path) and "/objects/info/" not in d.path]

    def _changes_to_other_parts(self) -> list[FileChange]:
        """Use it after a scan, which notes the latest of them."""
        if not (parts := databases.other_parts(self._changes)):
            return []
        first_steps: dict[str, int] = {}
        for change in sorted(self._changes, key=lambda change: change.step):
            first_steps.setdefault(databases.main_file(change.path), change.step)
        patterns = [f"*{ending}" for ending in databases.LOG_ENDINGS]
        patterns += map(glob.escape, parts.intersection(first_steps))
        batches, since = self._tracker.batches(), min(first_steps.values())
        return [
            change
            for pattern in patterns
            for change in batches.changes_from(since, pattern, only_deletions=False)
            if change.path in parts and change.step >= first_steps[databases.main_file(change.path)]
        ]

    def _plan(self, roots: OpenRoots) -> UndoPreview:
        current = None if roots.git_folder is None else self._tracker.roots().git_folder
        former = min(self._outer_git_folders - {current}, default=None)
        plan = plan_undo(
            (c for c in self._changes if former is None or not c.path.startswith(OUTER_GIT_PREFIX)),
            _Disk(self._tracker, roots),
            force=self._terms.force,
            is_protected=self._is_protected,
            pruned=self._pruned,
            to_other_parts=self._changes_to_other_parts(),
        )
        locate = self._tracker.roots().locate
        writers = writers_of({locate(step.path): step.path for step in plan.steps if step.now})
        rebuilt = tuple(sorted(self._rebuilt))
        return UndoPreview(plan, rebuilt, self._is_complete, former or "", writers)


class _Disk:
    """The `Present` as the scan just before has saved it."""

    def __init__(self, tracker: Tracker, roots: OpenRoots) -> None:
        self._index = tracker.index()
        self._roots = roots
        self.has = tracker.store.has
        self.content = tracker.store.content

    def state(self, path: str) -> FileState | None:
        seen = self._index.get(path)
        return seen.state() if seen else None

    def names(self, folder: str) -> Collection[str]:
        try:
            descriptor = self._roots.open_folder(folder)
        except OSError:
            # No step removes this name, so the folder counts as occupied.
            return ("?",)
        try:
            return os.listdir(descriptor)
        finally:
            os.close(descriptor)
