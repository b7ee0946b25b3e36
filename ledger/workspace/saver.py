"""Reads the files that a survey found different, saves their contents, and notes each change."""

import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct

from ledger.config.protected import GIT_FILES
from ledger.files import within
from ledger.format.manifest import OUTER_GIT, FileChange, FileState
from ledger.ids import new_id
from ledger.text import storable
from ledger.workspace.attribution import NO_END_MS, Cause, cause_of
from ledger.workspace.batches import Batch, Batches
from ledger.workspace.index import KEYED, REBUILT, UNSAVED, Index, Seen, stamp_of
from ledger.workspace.layout import OpenRoots, Roots, inside_git, is_git_data
from ledger.workspace.store import FileStore, NotSaved
from ledger.workspace.survey import Difference, DiskSurvey, NameDifference, over_byte_limit

# Other workspaces wait while one commit is written, so none is much larger than this.
_COMMIT_BYTES = 4 << 20
_COMMIT_ROWS = 4_000
# A scan that saves more than the first empties the WAL as it goes, each time it holds the second.
# One large checkpoint would hold up every other commit on the same disk.
_WAL_BYTES, _CHECKPOINT_BYTES = 96 << 20, 16 << 20
_SECRET_COPY_BYTES = 64 << 10
# Saving leaves this much of the disk free, or a twentieth of a small one.
_RESERVE_BYTES = 1 << 30
# File times advance in ticks of at most 10 ms, or on a file system that keeps no fractions, 2 s.
_TICK_NS, COARSE_TICK_NS = 20_000_000, 2_000_000_000
# The clock that Linux stamps files from. Python has no name for it.
_CLOCK_REALTIME_COARSE = 5
_REBUILT_FILE = FileState("file")
_OPEN_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class SaveLimits(Struct, frozen=True, kw_only=True):
    # -1 saves nothing.
    max_file_bytes: int
    max_bytes: int
    keep_ms: int


class Scan(Struct, kw_only=True):
    """What one scan works on, and how its changes are to be recorded."""

    roots: Roots
    open_roots: OpenRoots
    workspace_id: int
    # The bytes of the workspace's current files that are saved.
    size: int
    step: int
    # When a scan last looked into a rebuilt folder.
    looked_ns: int
    # Oldest first.
    unrecorded: Sequence[Batch]
    ending: str | None
    # Until one walk has ended, a path that is new to the index need not be new to the workspace.
    was_walked: bool
    # No scan of this workspace has committed anything.
    is_first: bool
    # The same holds below these folders, which the last scan could not list.
    revealed: tuple[str, ...] = ()
    # git's files that belong to other worktrees, where other people or agents are at work.
    foreign: Sequence[str] = ()
    # No change that the scan found was made later than this.
    newest_ms: int = 0
    # Before a run, what cannot be saved stops the run. After one, it is noted as not saved.
    must_save: bool

    @property
    def under_way(self) -> list[Batch]:
        """Newest first."""
        return [batch for batch in reversed(self.unrecorded) if batch.is_open]


class Saver:
    def __init__(
        self, store: FileStore, scan: Scan, limits: SaveLimits, is_secret: Callable[[str], bool]
    ) -> None:
        self.written_bytes = 0
        self._has_committed = self._empties_wal = False
        self._store = store
        self._scan = scan
        self._limits = limits
        self._is_secret = is_secret
        self._causes = [batch.cause for batch in scan.under_way]
        self._batch_ids = {batch.cause.stream: batch.id for batch in scan.under_way}
        self._outside = Cause(
            stream=new_id(),
            kind="outside",
            until_ms=scan.newest_ms or NO_END_MS,
            during=tuple(cause.stream for cause in self._causes if cause.is_unattended),
            git_folder=storable(scan.roots.git_folder),
        )
        self._folder: tuple[str, int] | None = None
        self._room_bytes: int | None = None
        self._rows: dict[str, Seen | None] = {}
        self._names: dict[str, Collection[str]] = {}
        self._contents: dict[bytes, bytes] = {}
        self._content_bytes = 0
        self._noticed: list[tuple[Cause, FileChange, bool]] = []

    @property
    def has_found_any(self) -> bool:
        return bool(self._rows or self._names or self._has_committed)

    def take(self, survey: DiskSurvey, check_stop: Callable[[], None]) -> None:
        """Commits as it goes. The rest waits for `write`, in a transaction of the caller's."""
        differences = survey.differences
        needed_bytes = self._bytes_to_save(differences)
        self._empties_wal = needed_bytes > _WAL_BYTES
        if self._scan.must_save:
            self._require_room(needed_bytes)
        newest_unsaved_ns = self._scan.looked_ns
        for names in survey.name_differences:
            self._take_names(names)
        try:
            for path, old, found in differences:
                new = found
                if found and not found.is_folder:
                    check_stop()
                    new = self._with_content(path, old, found)
                if new and not new.digest and new.ctime > newest_unsaved_ns:
                    newest_unsaved_ns = new.ctime
                if new != old:
                    self._take_change(path, old, new, found.ctime if found else 0)
                if self._content_bytes > _COMMIT_BYTES or len(self._rows) > _COMMIT_ROWS:
                    self._commit()
        finally:
            self._leave_folder()
        _outwait_tick(newest_unsaved_ns)

    def write(self) -> None:
        db, scan = self._store.db, self._scan
        db.executemany("INSERT OR IGNORE INTO contents VALUES (?, ?)", self._contents.items())
        index = Index(db, scan.workspace_id)
        index.update(self._rows)
        index.update_rebuilt(self._names)
        batches = Batches(db, scan.workspace_id)
        for cause, change, rebuilt in self._noticed:
            if cause.stream not in self._batch_ids:
                self._batch_ids[cause.stream] = batches.add(cause, is_open=False).id
            batches.note(self._batch_ids[cause.stream], change, rebuilt=rebuilt)
        db.execute(
            "UPDATE workspaces SET size = ?, step = ?, looked_ns = ? WHERE id = ?",
            (scan.size, scan.step, scan.looked_ns, scan.workspace_id),
        )
        self.written_bytes += self._content_bytes
        self._rows, self._names, self._contents, self._noticed = {}, {}, {}, []
        self._content_bytes = 0

    def _commit(self) -> None:
        # The last commit of the scan makes this one durable too.
        with self._store.transaction(durable=False):
            self.write()
        self._has_committed = True
        self._store.start_flush()
        if self._empties_wal and self.written_bytes > _CHECKPOINT_BYTES:
            self._store.checkpoint()
            self.written_bytes = 0

    def _take_change(self, path: str, old: Seen | None, new: Seen | None, ctime_ns: int) -> None:
        self._rows[path] = new
        self._scan.size += (new.saved_bytes if new else 0) - (old.saved_bytes if old else 0)
        if old and new and not _differs(old, new):
            return
        if all(seen.is_folder and seen.flags & REBUILT for seen in (old, new) if seen):
            return
        if cause := self._cause_of(path, ctime_ns, is_new=old is None):
            if self._scan.foreign and _is_foreign_work(path, old, new, self._scan.foreign):
                cause = self._outside
            was, is_now = (seen.state() if seen else None for seen in (old, new))
            self._noticed.append((cause, FileChange(path, self._scan.step, was, is_now), False))

    def _take_names(self, found: NameDifference) -> None:
        self._names[found.folder] = found.now
        if not (self._causes or self._scan.was_walked):
            return
        before, now = set(found.before), set(found.now)
        for name in (*(before ^ now), *found.modified):
            path = found.folder + name
            if cause := self._cause_of(path, 0, is_new=name not in before, is_rebuilt=True):
                was, is_now = (_REBUILT_FILE if name in names else None for names in (before, now))
                self._noticed.append((cause, FileChange(path, self._scan.step, was, is_now), True))

    def _cause_of(
        self, path: str, ctime_ns: int, *, is_new: bool, is_rebuilt: bool = False
    ) -> Cause | None:
        """None where a path that is new to the index need not be new to the workspace."""
        scan, cause = self._scan, None
        if self._causes:
            cause = cause_of(
                storable(path),
                ctime_ns // 1_000_000,
                self._causes,
                scan.ending,
                is_any_runs=is_rebuilt or self._may_steer_nested_repository(path, is_new),
            )
        if is_new and (path.startswith(scan.revealed) or not (cause or scan.was_walked)):
            return None
        return cause or self._outside

    def _may_steer_nested_repository(self, path: str, is_new: bool) -> bool:
        """It matters only where a run must name its paths. A bare repository has a HEAD."""
        may_matter = any(cause.needs_to_name(storable(path)) for cause in self._causes)
        if not may_matter or within(path, ".git") or within(path, OUTER_GIT):
            return False
        if inside_git(path) is not None:
            return is_new or not is_git_data(path)
        folder = os.path.dirname(self._scan.roots.locate(path)).removesuffix("/hooks")
        return os.path.lexists(f"{folder}/HEAD")

    def _with_content(self, path: str, old: Seen | None, found: Seen) -> Seen | None:
        if not (stat.S_ISREG(found.mode) or stat.S_ISLNK(found.mode)):
            return found
        unsaved = found._replace(flags=UNSAVED)
        if old and _looks_saved(old, found):
            # Only its mode or its links changed, unless reading it shows otherwise.
            ctime = old.ctime if old.ctime == found.ctime else 0
            unsaved = found._replace(ctime=ctime, digest=old.digest, flags=old.flags)
        if found.size > self._limits.max_file_bytes or not self._has_room(found, old):
            return unsaved
        try:
            found, data = self._read(path, found)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if isinstance(error, PermissionError) or not self._scan.must_save:
                return unsaved
            raise NotSaved(f"{path} cannot be read ({error.strerror}). Try again.") from error
        keyed = bool(old and old.flags & KEYED)
        digest = self._store.digest(data, keyed=keyed)
        if not (old and old.digest == digest):
            if keyed != (self._is_secret(self._scan.roots.locate(path)) or self._was_secret(data)):
                keyed = not keyed
                digest = self._store.digest(data, keyed=keyed)
            self._contents[digest] = data
            self._content_bytes += len(data)
        return found._replace(size=len(data), digest=digest, flags=KEYED if keyed else 0)

    def _was_secret(self, data: bytes) -> bool:
        """A secret file that is moved or copied to an ordinary name is still secret."""
        may_be = self._scan.was_walked and 0 < len(data) <= _SECRET_COPY_BYTES
        return may_be and self._store.holds(self._store.digest(data, keyed=True))

    def _read(self, path: str, found: Seen) -> tuple[Seen, bytes]:
        folder, _, name = path.rpartition("/")
        if self._folder is None or self._folder[0] != folder:
            self._leave_folder()
            self._folder = folder, self._scan.open_roots.open_folder(folder)
        now_ns = time.time_ns()
        if stat.S_ISLNK(found.mode):
            data = os.readlink(os.fsencode(name), dir_fd=self._folder[1])
        else:
            with open(os.open(name, _OPEN_FILE, dir_fd=self._folder[1]), "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or status.st_size > self._limits.max_file_bytes:
                    raise OSError(0, "it changed while it was being saved")
                found = Seen(status.st_ctime_ns, stamp_of(status), status.st_mode, 0, None, 0)
                data = file.readall()
        # Another write within the same tick would leave the status as it is.
        tick_ns = _TICK_NS if found.ctime % 1_000_000_000 else COARSE_TICK_NS
        return (found._replace(ctime=0) if now_ns - found.ctime < tick_ns else found), data

    def _leave_folder(self) -> None:
        if self._folder:
            os.close(self._folder[1])
        self._folder = None

    def _has_room(self, found: Seen, old: Seen | None) -> bool:
        if _looks_saved(old, found):
            return True
        limit = self._limits.max_bytes
        if self._scan.size + found.size - (old.saved_bytes if old else 0) > limit:
            if self._scan.must_save:
                raise over_byte_limit(self._scan.roots, limit)
            return False
        if found.size > self._room():
            return False
        self._room_bytes = self._room() - found.size
        return True

    def _bytes_to_save(self, differences: Sequence[Difference]) -> int:
        return sum(
            new.size
            for _, old, new in differences
            if new and not new.flags and new.size <= self._limits.max_file_bytes
            if not _looks_saved(old, new)
        )

    def _require_room(self, needed: int) -> None:
        """Refuses before anything is written, not once the disk is nearly full."""
        if needed and needed > self._room():
            raise NotSaved(
                f"saving {needed:,} bytes would nearly fill the disk of {self._store.home.path}. "
                "Free some space, as `term-mcp ledger prune` does."
            )

    def _room(self) -> int:
        if self._room_bytes is None:
            disk = shutil.disk_usage(self._store.home.path)
            free = max(0, disk.free - min(_RESERVE_BYTES, disk.total // 20))
            # A content stands in the WAL and in the database at once.
            self._room_bytes = max(free // 2, free - 2 * _WAL_BYTES)
        return self._room_bytes


def _is_foreign_work(path: str, old: Seen | None, new: Seen | None, foreign: Sequence[str]) -> bool:
    """Not a deletion or a shortened log, since `git gc` makes those in every worktree."""
    if new is None or (old and "/logs/" in path and new.size < old.size):
        return False
    # Only a run's own changes are vetted, and a git folder could be made anywhere.
    may_steer_git = not set(path.split("/")[-2:]).isdisjoint(GIT_FILES)
    return not may_steer_git and any(within(path, top) for top in foreign)


def _looks_saved(old: Seen | None, found: Seen) -> bool:
    return bool(old and old.digest and old.stamp == found.stamp)


def _differs(old: Seen, new: Seen) -> bool:
    if old.mode != new.mode or old.is_folder:
        return old.mode != new.mode
    if old.digest and new.digest:
        return old.digest != new.digest
    # A file that is saved for the first time has not changed by that.
    return old.stamp != new.stamp or bool(old.ctime and new.ctime and old.ctime != new.ctime)


def _outwait_tick(newest_ns: int) -> None:
    """Only its status shows that an unsaved file changed, and not within the same tick."""
    if sys.platform == "linux":
        while 0 <= newest_ns - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < _TICK_NS:
            time.sleep(0.001)
