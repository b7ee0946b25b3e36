"""Takes recorded changes back: finds them in the ledger, plans against the disk, and applies."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from ledger.config.boundary import git_folders
from ledger.errors import LedgerDamaged, Problem, Refusal
from ledger.format.bodies import UndoTerms
from ledger.format.codec import decode_private
from ledger.format.events import ChangeEvent
from ledger.format.manifest import FileChange, FileState, Manifest
from ledger.store.reader import Reader
from ledger.text import original, storable
from ledger.workspace.attribution import Cause
from ledger.workspace.layout import open_folder, parents, selects
from ledger.workspace.manifests import Record, true_changes
from ledger.workspace.tracker import Tracker
from ledger.workspace.undo_apply import apply_undo
from ledger.workspace.undo_plan import Restoration, UndoPlan, paths_to_examine, plan_undo


class UndoPreview(Struct, frozen=True):
    plan: UndoPlan
    # Files that changed in rebuilt folders, which no undo touches.
    rebuilt: tuple[str, ...]
    # False where part of the workspace could not be examined when the changes were recorded.
    is_complete: bool
    # As for a linked worktree, or a subfolder of a repository.
    has_git_elsewhere: bool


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
        with tracker.turn():
            for stream in terms.entries:
                self._take(manifest_of(tracker.reader, stream, tracker.root))
        self._paths = paths_to_examine(self._changes)

    def preview(self) -> UndoPreview:
        """Saves the paths as they are now, and changes none of them."""
        with self._tracker.turn(), self._root() as root:
            self._tracker.catch_up(self._paths)
            return self._plan(root)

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
        with tracker.turn(), self._root() as root:
            due = tracker.begin(cause, self._paths)
            preview = self._plan(root)
            try:
                check(preview)
                apply_undo(root, tracker.store, preview.plan.steps, is_stopped)
            except Problem as stopped:
                problem = stopped
            return UndoResult(preview, problem, due, tracker.end(plan_id, self._paths))

    def _take(self, manifest: Manifest) -> None:
        def is_wanted(path: str) -> bool:
            return not self._terms.paths or any(selects(p, path) for p in self._terms.paths)

        for change in true_changes(manifest, self._tracker.store):
            if not {"", ".", ".."}.isdisjoint(change.path.split("/")) or "\0" in change.path:
                raise LedgerDamaged(
                    "A manifest names a path outside its workspace. Run `term-mcp ledger verify`."
                )
            if is_wanted(change.path):
                self._changes.append(change)
        rebuilt = (f"{folder.path}/{name}" for folder in manifest.rebuilt for name in folder.names)
        self._rebuilt.update(filter(is_wanted, map(original, rebuilt)))
        self._is_complete &= manifest.complete

    def _plan(self, root: int) -> UndoPreview:
        plan = plan_undo(
            self._changes,
            _Disk(self._tracker, root),
            force=self._terms.force,
            is_protected=self._is_protected,
        )
        workspace = Path(self._tracker.root)
        elsewhere = not all(folder.is_relative_to(workspace) for folder in git_folders(workspace))
        return UndoPreview(plan, tuple(sorted(self._rebuilt)), self._is_complete, elsewhere)

    @contextmanager
    def _root(self) -> Iterator[int]:
        root = os.open(self._tracker.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield root
        finally:
            os.close(root)


class _Disk:
    """The `Present` as the scan just before has saved it."""

    def __init__(self, tracker: Tracker, root: int) -> None:
        self._index = tracker.index()
        self._root = root
        self.has = tracker.store.has
        self.content = tracker.store.content

    def state(self, path: str) -> FileState | None:
        seen = self._index.get(path)
        return seen.state() if seen else None

    def names(self, folder: str) -> Collection[str]:
        try:
            descriptor = open_folder(self._root, folder)
        except OSError:
            # No step removes this name, so the folder counts as occupied.
            return ("?",)
        try:
            return os.listdir(descriptor)
        finally:
            os.close(descriptor)
