"""The one component that knows the workspace: what is there, what changed, and what it was before.

A scan brings the store up to date. It surveys the workspace against the index, in a server only
where the watcher saw something; saves each new content; and notes each change in the batch of
whatever was under way. A run is a scan, the run itself, and another scan:

    due = tracker.begin(cause)      # all is saved; `due` is what changed before, for the ledger
    ...                             # the run writes
    record = tracker.end(stream)    # its manifest, for the ledger

The index and the batches are in the store, which every process shares, and scans of one workspace
take turns. So each change is noticed once, by whoever scans next, and no state dies with a process.
The store and the ledger cannot commit together. A batch therefore counts as recorded only once a
later scan has seen its event in the ledger, and until then any process offers it again.

Every method blocks. From an event loop, use a thread.
"""

import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from ledger.clock import wall_clock_ms
from ledger.config.durations import parse_duration_ms
from ledger.config.repository import find_repository
from ledger.config.settings import Settings
from ledger.errors import NotFound
from ledger.files import within
from ledger.format.events import ChangeEvent, RunStarted
from ledger.format.manifest import OUTER_GIT
from ledger.ids import new_id
from ledger.plan.lifecycle import ACTIVE, Plan
from ledger.plan.plan_events import Story
from ledger.store.home import Home
from ledger.store.reader import Reader
from ledger.text import original, storable
from ledger.workspace.attribution import NO_END_MS, Cause
from ledger.workspace.batches import Batch, Batches, mark_recorded, recorded_event
from ledger.workspace.heartbeat import heartbeat_file, last_alive_ms
from ledger.workspace.index import Index
from ledger.workspace.layout import Roots
from ledger.workspace.manifests import Record, make_record, with_redacted_paths
from ledger.workspace.other_work import foreign_git_files, mark_overlaps
from ledger.workspace.saver import SaveLimits, Saver, Scan
from ledger.workspace.store import (
    FileStore,
    NotSaved,
    find_workspace,
    store_problem,
    workspace_lock,
)
from ledger.workspace.survey import DiskSurvey, Scope, TooLarge, tree_of
from ledger.workspace.watcher import ChangeWatcher, MappedFiles

_SCANS_A_CHECKPOINT = 48
_BYTES_A_CHECKPOINT = 4 << 20


def limits_of(settings: Settings) -> SaveLimits:
    return SaveLimits(
        max_file_bytes=settings.max_saved_file_bytes if settings.save_files else -1,
        max_bytes=settings.max_saved_bytes,
        keep_ms=parse_duration_ms(settings.keep_saved) or 0,
    )


class Tracker:
    """It opens the store at first use. A process that will scan many times should `watch`."""

    def __init__(
        self,
        settings: Settings,
        is_secret: Callable[[str], bool],
        redact: Callable[[str], str],
        *,
        watch: bool = False,
    ) -> None:
        self.root = str(settings.workspace_root)
        self.home = Home(settings.term_mcp_home)
        self.limits = limits_of(settings)
        self.watcher: ChangeWatcher | None = None
        # The folders that a scan could not look into, each with the time until which that held.
        self._unlisted: dict[str, float] = {}
        self._settings = settings
        self._is_secret = is_secret
        self._redact = redact
        self._watch = watch
        self._mapped = MappedFiles(self.root)
        self._resources = ExitStack()
        self._store: FileStore | None = None
        self._turn = threading.RLock()
        self._holds_turn = False
        self._scans = self._written_bytes = 0

    def for_folder(self, root: Path) -> "Tracker":
        """Another tracker, with the same store and limits."""
        return Tracker(replace(self._settings, workspace_root=root), self._is_secret, self._redact)

    def catch_up(
        self, only: Collection[str] | None = None, check_stop: Callable[[], None] = lambda: None
    ) -> list[Record]:
        """Save everything, or `only` those paths. Returns what is due for the ledger."""
        with self.turn():
            self._scan(only, check_stop=check_stop)
            return self._due()

    def recover(self) -> list[Record]:
        """What dead processes left unrecorded. It scans only where a lost run could write."""
        with self.turn():
            causes = (batch.cause for batch in self.batches().unrecorded() if batch.is_open)
            lost = [c for c in causes if c.kind == "run" and not self._is_under_way(c)]
            if any(cause.only is None for cause in lost):
                self._scan(None, must_save=False)
            elif lost:
                # The folder of an edit may be a whole home, which must never be saved for its undo.
                paths = {original(path) for cause in lost for path in cause.only or ()}
                self._scan(paths, must_save=False)
            return self._due()

    def begin(
        self,
        cause: Cause,
        only: Collection[str] | None = None,
        check_stop: Callable[[], None] = lambda: None,
    ) -> list[Record]:
        """As `catch_up`, and from then on changes may be that cause's. Raises NotSaved."""
        with self.turn():
            suspects = self._suspects(cause) if only is None else ()
            self._scan(only, beginning=cause, suspects=suspects, check_stop=check_stop)
            return self._due()

    def end(self, stream: str, only: Collection[str] | None = None) -> Record | None:
        """The changes of a cause that has ended. None if it had not begun."""
        with self.turn():
            ended = self._scan(only, ending=stream, must_save=False)
            return ended and self._record(ended)

    def mark_idle(self, stream: str, is_idle: bool) -> list[Record]:
        """As `catch_up`, and from then on that run counts as waiting for input, or as at work."""
        with self.turn():
            try:
                self._scan(None, must_save=False)
            finally:
                with self.store.transaction(durable=False):
                    batches = self.batches()
                    for batch in (b for b in batches.unrecorded() if b.cause.stream == stream):
                        batches.update(batch._replace(cause=replace(batch.cause, is_idle=is_idle)))
            return self._due()

    def so_far(self, stream: str) -> Record | None:
        """The changes of a cause that is still under way. They are not for the ledger yet."""
        with self.turn():
            self._scan(None, must_save=False)
            batches = (b for b in self.batches().unrecorded() if b.cause.stream == stream)
            return next(map(self._record, batches), None)

    def unlisted_since(self, moment_ns: int) -> list[str]:
        """The folders in which a change since then may be in no manifest."""
        return [path for path, until_ns in self._unlisted.items() if until_ns >= moment_ns]

    def index(self) -> Index:
        """Use it during a `turn`."""
        return Index(self.store.db, self._find_workspace())

    def roots(self) -> Roots:
        """As of the last scan. Use it during a `turn`."""
        query = "SELECT git_folder FROM workspaces WHERE path = ?"
        row = self.store.db.execute(query, (storable(self.root),)).fetchone()
        return Roots(self.root, original(row[0].decode()) if row else "")

    def batches(self) -> Batches:
        """Use it during a `turn`."""
        return self._batches(self._find_workspace())

    @property
    def store(self) -> FileStore:
        """Use it during a `turn`."""
        assert self._store
        return self._store

    @property
    def is_open(self) -> bool:
        return self._store is not None

    @property
    def needs_checkpoint(self) -> bool:
        return self._scans >= _SCANS_A_CHECKPOINT or self._written_bytes >= _BYTES_A_CHECKPOINT

    def checkpoint(self) -> None:
        with self.turn():
            self._scans = self._written_bytes = 0
            self.store.checkpoint()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps every other thread and process from scanning this workspace."""
        with self._turn:
            if self._holds_turn:
                yield
                return
            try:
                if self._store is None:
                    self._open()
                with self._lock:
                    self._holds_turn = True
                    yield
            except sqlite3.Error as error:
                raise store_problem(self.home, error) from error
            except OSError as error:
                place = error.filename or self.root
                raise NotSaved(f"{place} cannot be used ({error.strerror}). Check it.") from error
            finally:
                self._holds_turn = False

    def close(self) -> None:
        with self._turn:
            self._resources.close()
            self._store = None

    def _open(self) -> None:
        with ExitStack() as resources:
            self.home.create()
            self._lock = resources.enter_context(closing(workspace_lock(self.home, self.root)))
            self.reader = resources.enter_context(closing(Reader.open(self.home.path)))
            store = resources.enter_context(closing(FileStore.open(self.home)))
            if self._watch:
                self.watcher = resources.enter_context(closing(ChangeWatcher(self.root)))
            self._store, self._resources = store, resources.pop_all()

    def _batches(self, workspace_id: int) -> Batches:
        return Batches(self.store.db, workspace_id)

    def _find_workspace(self) -> int:
        return find_workspace(self.store, self.root)

    def _suspects(self, cause: Cause) -> set[str]:
        """The files that a run may destroy, and that may have changed without a sign."""
        index = self.index()
        named = {path: seen for path in map(original, cause.paths) if (seen := index.get(path))}
        if cause.names_all and not any(seen.is_folder for seen in named.values()):
            return set(named)
        return self._mapped.find()

    def _follow_git_folder(self, workspace_id: int) -> None:
        """Find the git folder anew. One that a command has wrecked stays known, for the undo."""
        repository = find_repository(Path(self.root), Path(os.path.expanduser("~")))
        if not repository.git_folders:
            return
        (folder,) = repository.git_folders
        outer = folder if repository.is_writable and not within(folder, self.root) else ""
        if outer != self.roots().git_folder:
            with self.store.transaction(durable=False) as db:
                index = Index(db, workspace_id)
                earlier = dict(index.below(OUTER_GIT))
                index.update(dict.fromkeys(earlier))
                db.execute(
                    "UPDATE workspaces SET git_folder = ?, walked = 0, size = size - ? "
                    "WHERE id = ?",
                    (storable(outer), sum(s.saved_bytes for s in earlier.values()), workspace_id),
                )

    def _new_scan(self, descriptors: ExitStack, ending: str | None, must_save: bool) -> Scan:
        # Expiry removes the row of a workspace that has not been used for long.
        if (workspace_id := self._find_workspace()) < 0:
            with self.store.transaction(durable=False) as db:
                db.execute("INSERT INTO workspaces (path) VALUES (?)", (storable(self.root),))
            workspace_id = self._find_workspace()
        unrecorded = self._batches(workspace_id).unrecorded()
        if not any(batch.is_open and batch.cause.kind == "run" for batch in unrecorded):
            self._follow_git_folder(workspace_id)
        roots = self.roots()
        query = "SELECT walked, size, step, looked_ns FROM workspaces WHERE id = ?"
        walked, size, step, looked_ns = self.store.db.execute(query, (workspace_id,)).fetchone()
        return Scan(
            roots=roots,
            open_roots=descriptors.enter_context(roots.opened()),
            workspace_id=workspace_id,
            size=size,
            # Steps follow the clock, so that they go on rising after the store has been emptied.
            step=max(step + 1, wall_clock_ms() * 1000),
            looked_ns=looked_ns,
            unrecorded=[
                b if b.cause.stream == ending else self._ended_at_death(b) for b in unrecorded
            ],
            ending=ending,
            was_walked=bool(walked),
            is_first=not step,
            must_save=must_save and self.limits.max_file_bytes >= 0,
        )

    def _ended_at_death(self, batch: Batch) -> Batch:
        """Limits a lost run to the time when its server died, perhaps long before this scan."""
        cause = batch.cause
        has_heartbeat = cause.kind == "run" and cause.only is None and not cause.background
        if not (batch.is_open and has_heartbeat) or self._is_under_way(cause):
            return batch
        events = (event.public for event in self.reader.stream(cause.stream))
        started = (event.at_ms for event in events if isinstance(event, RunStarted))
        last_ms = last_alive_ms(self.home, cause.stream, next(started, NO_END_MS))
        return batch._replace(cause=replace(cause, until_ms=min(cause.until_ms, last_ms)))

    def _scan(
        self,
        only: Collection[str] | None,
        *,
        beginning: Cause | None = None,
        ending: str | None = None,
        must_save: bool = True,
        suspects: Collection[str] = (),
        check_stop: Callable[[], None] = lambda: None,
    ) -> Batch | None:
        """Returns the batch of `ending`."""
        descriptors = ExitStack()
        try:
            scan = self._new_scan(descriptors, ending, must_save)
            others = (b for b in scan.under_way if b.cause.stream != ending)
            abandoned = [
                batch
                for batch in others
                if _may_close(batch.cause, only) and not self._is_under_way(batch.cause)
            ]
            survey = self._survey(scan, only, suspects, check_stop)
            saver = Saver(self.store, scan, self.limits, self._is_secret)
            saver.take(survey, check_stop)
            recorded = self._newly_recorded(scan)
            with self.store.transaction(durable=saver.has_found_any) as db:
                saver.write()
                if only is None and not scan.was_walked:
                    db.execute(
                        "UPDATE workspaces SET walked = 1 WHERE id = ?", (scan.workspace_id,)
                    )
                for batch_id, event in recorded:
                    mark_recorded(db, batch_id, event)
                ended = self._move_batches(scan, beginning, abandoned, survey.is_complete)
        except BaseException as error:
            if self.watcher:
                self.watcher.lose_track(drop_watches=isinstance(error, TooLarge))
            raise
        finally:
            descriptors.close()
        for batch in abandoned:
            heartbeat_file(self.home, batch.cause.stream).unlink(missing_ok=True)
        self._scans += 1
        self._written_bytes += saver.written_bytes
        return ended

    def _survey(
        self,
        scan: Scan,
        only: Collection[str] | None,
        suspects: Collection[str],
        check_stop: Callable[[], None],
    ) -> DiskSurvey:
        index, tree = Index(self.store.db, scan.workspace_id), None
        watcher = self.watcher if only is None else None
        if watcher:
            watcher.follow(scan.roots)
        if only is not None:
            tree = tree_of(only, with_contents=False)
        elif watcher and (paths := watcher.take()) is not None and scan.was_walked:
            # Another process, or a full disk, may have left these without their content.
            paths.update(index.unsaved(self.limits.max_file_bytes) if scan.must_save else ())
            tree = tree_of(paths.union(suspects), with_contents=True)
        # What is modified in a rebuilt folder while nothing runs is not worth a look at each file.
        needs_modified = only is None and bool(scan.under_way)
        scope = Scope(
            looked_ns=scan.looked_ns if needs_modified else None,
            saves_named=only is not None,
            is_first=scan.is_first,
            suspects=suspects,
            max_file_bytes=self.limits.max_file_bytes,
            max_bytes=self.limits.max_bytes if scan.must_save else 1 << 62,
        )
        survey = DiskSurvey(scan.roots, index, watcher, check_stop, scope)
        survey.look(scan.open_roots, tree)
        self._unlisted = (
            {path: until_ns for path, until_ns in self._unlisted.items() if os.path.lexists(path)}
            | {scan.roots.locate(path[:-1]): time.time_ns() for path in survey.revealed}
            | {scan.roots.locate(path): math.inf for path in survey.unlisted}
        )
        if needs_modified:
            scan.foreign = foreign_git_files(scan.roots, survey, [b.cause for b in scan.under_way])
        if survey.has_seen_rebuilt and only is None:
            scan.looked_ns = time.time_ns()
        scan.revealed, scan.newest_ms = tuple(survey.revealed), survey.newest_ns // 1_000_000
        return survey

    def _newly_recorded(self, scan: Scan) -> list[tuple[int, ChangeEvent]]:
        closed = (batch for batch in scan.unrecorded if not batch.is_open)
        found = ((b.id, recorded_event(self.reader.stream(b.cause.stream))) for b in closed)
        return [(batch_id, event) for batch_id, event in found if event]

    def _move_batches(
        self, scan: Scan, beginning: Cause | None, abandoned: list[Batch], is_complete: bool
    ) -> Batch | None:
        batches, ended = self._batches(scan.workspace_id), None
        for batch in scan.under_way:
            cause = batch.cause
            if cause.stream == scan.ending or batch in abandoned:
                cause = replace(cause, incomplete=cause.incomplete or not is_complete)
                if cause.kind == "edit" and batch in abandoned:
                    # The host never said that it made this edit.
                    cause = Cause(stream=new_id(), kind="outside")
                batches.update(closed := Batch(batch.id, cause, is_open=False))
                ended = closed if cause.stream == scan.ending else ended
        if beginning:
            beginning = mark_overlaps(batches, self.root, beginning, self._is_under_way)
            git_folder = storable(scan.roots.git_folder)
            beginning = replace(beginning, incomplete=not is_complete, git_folder=git_folder)
            batches.add(beginning, is_open=True)
        return ended

    def _is_under_way(self, cause: Cause) -> bool:
        if cause.kind == "edit":
            return wall_clock_ms() <= cause.until_ms
        try:
            has_ended = self.reader.story(cause.stream).plan.end is not None
        except NotFound:
            # Its start is not committed yet.
            has_ended = False
        return not has_ended and self.home.is_alive(cause.owner)

    def _due(self) -> list[Record]:
        due, batches = [], self.batches()
        for batch in batches.unrecorded():
            # One read answers both questions, since the owner may commit between two.
            if batch.is_open or recorded_event(events := self.reader.stream(batch.cause.stream)):
                continue
            if batch.cause.kind == "run":
                plan = Story(Plan(batch.cause.stream)).then(events).plan
                status = None if plan.erasure else plan.status
                if status in ACTIVE:
                    continue
                if status != "lost":
                    # Its stream can take no manifest, but its changes must still be on record.
                    outside = Cause(
                        stream=new_id(), kind="outside", git_folder=batch.cause.git_folder
                    )
                    batch = batch._replace(cause=outside)
                    with self.store.transaction():
                        batches.update(batch)
            due.append(self._record(batch))
        return due

    def _record(self, batch: Batch) -> Record:
        batches, true_paths = self.batches(), dict[bytes, bytes]()

        def save(path: str) -> str:
            data = path.encode(errors="surrogateescape")
            true_paths[digest := self.store.digest(data, keyed=True)] = data
            return digest.hex()

        files = with_redacted_paths(batches.changes(batch, rebuilt=False), self._redact, save)
        rebuilt = with_redacted_paths(batches.changes(batch, rebuilt=True), self._redact, None)
        if true_paths:
            with self.store.transaction() as db:
                db.executemany("INSERT OR IGNORE INTO contents VALUES (?, ?)", true_paths.items())
                for digest in true_paths:
                    batches.keep(batch.id, digest)
        return make_record(batch.cause, self.root, files, rebuilt)


def _may_close(abandoned: Cause, only: Collection[str] | None) -> bool:
    """A lost run stays open until one scan looks at every path that it could have changed."""
    if only is None or abandoned.kind == "edit":
        return True
    return abandoned.only is not None and abandoned.only.issubset(map(storable, only))
