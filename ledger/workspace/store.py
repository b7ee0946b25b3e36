"""`files.db`: saved contents by digest, and for each workspace what was last seen there.

One commit moves a path's row in `files`, adds its content, and notes the change in `noticed`. So
after a crash at any point, each change is either still to be found or on its way to the ledger.
Like the ledger, the database is written only under a `flock`.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

from blake3 import blake3

from ledger.errors import LedgerDamaged, Problem
from ledger.files import file_stamp
from ledger.format.manifest import FileState
from ledger.store.home import FileLock, Home
from ledger.store.reader import connect
from ledger.text import storable
from ledger.workspace import libc

# Ids are never used again: a process may still hold one whose row is gone.
_SCHEMA = """
BEGIN;
CREATE TABLE digest_key (key BLOB NOT NULL);
CREATE TABLE contents (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE workspaces (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path TEXT NOT NULL UNIQUE,
    git_folder TEXT NOT NULL DEFAULT '',
    walked INTEGER NOT NULL DEFAULT 0, size INTEGER NOT NULL DEFAULT 0,
    step INTEGER NOT NULL DEFAULT 0, looked_ns INTEGER NOT NULL DEFAULT 0);
CREATE TABLE files (
    workspace INTEGER, folder TEXT, name TEXT,
    ctime INTEGER, stamp INTEGER, mode INTEGER, size INTEGER, digest BLOB, flags INTEGER,
    PRIMARY KEY (workspace, folder, name)) WITHOUT ROWID;
CREATE INDEX unsaved_files ON files (workspace, size) WHERE flags = 4;
CREATE TABLE rebuilt_files (
    workspace INTEGER, folder TEXT, names TEXT, PRIMARY KEY (workspace, folder)) WITHOUT ROWID;
CREATE TABLE batches (
    id INTEGER PRIMARY KEY AUTOINCREMENT, workspace INTEGER NOT NULL, stream TEXT NOT NULL,
    cause BLOB NOT NULL, is_open INTEGER NOT NULL, event INTEGER, at_ms INTEGER);
CREATE INDEX unrecorded_batches ON batches (workspace) WHERE event IS NULL;
CREATE TABLE noticed (
    batch INTEGER, path TEXT, step INTEGER, rebuilt INTEGER, change BLOB, before BLOB, after BLOB,
    PRIMARY KEY (batch, path, step)) WITHOUT ROWID;
"""
_PRAGMAS = (
    "page_size = 8192",
    "auto_vacuum = INCREMENTAL",
    "journal_mode = WAL",
    "fullfsync = ON",
    "secure_delete = FAST",
    # `checkpoint` does this, at times when nobody waits for a save.
    "wal_autocheckpoint = 0",
    "journal_size_limit = 8388608",
)
_VERSION = 1


class NotSaved(Problem):
    """The message is a clause with the cause, then a sentence with the way on."""

    code = "files_not_saved"


class ContentMissing(Problem):
    code = "content_missing"


class FileStore:
    def __init__(self, home: Home, db: sqlite3.Connection, resources: ExitStack) -> None:
        self.home = home
        self.db = db
        self._resources = resources
        # A store that is empty or read-only needs none.
        self.lock: AbstractContextManager[None] = nullcontext()
        self._key = b""
        self._is_durable: bool | None = None

    @classmethod
    def open(cls, home: Home) -> "FileStore":
        with ExitStack() as resources:
            lock = resources.enter_context(closing(FileLock(home.saved_files_lock)))
            with lock:
                home.saved_files.touch(mode=0o600)
                store = cls(home, connect(home.saved_files, "mode=rw"), resources)
                store.lock = lock
                resources.callback(store._disconnect)
                store._prepare()
            store._resources = resources.pop_all()
        return store

    @classmethod
    def open_if_present(cls, home: Home) -> "FileStore":
        """Where nothing was ever saved, it is empty and creates no file."""
        path, resources = home.saved_files, ExitStack()
        if not (path.exists() and path.stat().st_size):
            db = connect(path, "mode=memory")
        elif os.access(home.path, os.W_OK):
            return cls.open(home)
        else:
            db = connect(path, "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1")
        store = cls(home, resources.enter_context(closing(db)), resources)
        store._load_key()
        return store

    def close(self) -> None:
        self._resources.close()

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """One that is not `durable` survives the process, but perhaps not a power cut."""
        db = self.db
        with self.lock:
            if durable != self._is_durable:
                db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self._is_durable = durable
            with db:
                db.execute("BEGIN IMMEDIATE")
                yield db

    def checkpoint(self) -> None:
        with self.lock:
            self.db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def start_flush(self) -> None:
        """One large flush at the end would hold up every other commit on the same disk."""
        # Closing a file drops this process's locks on it, but SQLite takes none on the WAL.
        libc.start_writing_to_disk(f"{self.home.saved_files}-wal")

    def digest(self, data: bytes, *, keyed: bool) -> bytes:
        return (blake3(data, key=self._key) if keyed else blake3(data)).digest()

    def has(self, state: FileState) -> bool:
        return self.holds(bytes.fromhex(state.blake3))

    def holds(self, digest: bytes) -> bool:
        query = "SELECT 1 FROM contents WHERE digest = ?"
        return bool(self.db.execute(query, (digest,)).fetchone())

    def read(self, digest: str, *, keyed: bool) -> bytes:
        """The content, checked against its digest."""
        query = "SELECT CAST(data AS BLOB) FROM contents WHERE digest = ?"
        row = self.db.execute(query, (bytes.fromhex(digest),)).fetchone()
        if row is None:
            raise ContentMissing(f"The content {digest[:12]} is no longer saved.")
        if self.digest(row[0], keyed=keyed).hex() != digest:
            raise LedgerDamaged(
                f"The saved content {digest[:12]} was changed. Run `term-mcp ledger verify`."
            )
        return bytes(row[0])

    def content(self, state: FileState) -> bytes:
        return self.read(state.blake3, keyed=state.keyed)

    def used_bytes(self) -> int:
        pages, free, page_bytes = (
            int(self.db.execute(f"PRAGMA {name}").fetchone()[0])
            for name in ("page_count", "freelist_count", "page_size")
        )
        return (pages - free) * page_bytes

    def _prepare(self) -> None:
        is_new = not self.db.execute("PRAGMA user_version").fetchone()[0]
        # The first two take effect only in a new file, and would write to any other.
        for pragma in _PRAGMAS if is_new else _PRAGMAS[2:]:
            self.db.execute(f"PRAGMA {pragma}")
        self._load_key()

    def _load_key(self) -> None:
        version = self.db.execute("PRAGMA user_version").fetchone()[0]
        if version > _VERSION:
            raise Problem(f"{self.home.saved_files} needs a newer term-mcp. Upgrade to use it.")
        if not version:
            self.db.executescript(
                f"{_SCHEMA} INSERT INTO digest_key VALUES (x'{os.urandom(32).hex()}');"
                f"PRAGMA user_version = {_VERSION}; COMMIT;"
            )
        self._key = self.db.execute("SELECT key FROM digest_key").fetchone()[0]

    def _disconnect(self) -> None:
        # The last connection to close checkpoints the WAL.
        with self.lock:
            self.db.close()


@contextmanager
def saved_files(home: Home) -> Iterator[FileStore]:
    """The store for the length of a block, inside which SQLite's errors become Problems."""
    try:
        with closing(FileStore.open_if_present(home)) as store:
            yield store
    except sqlite3.Error as error:
        raise store_problem(home, error) from error


def find_workspace(store: FileStore, root: str) -> int:
    """-1 for one that has no row."""
    row = store.db.execute("SELECT id FROM workspaces WHERE path = ?", (storable(root),)).fetchone()
    return int(row[0]) if row else -1


def workspace_lock(home: Home, root: str) -> FileLock:
    """Held for the length of a scan or an undo."""
    home.workspaces.mkdir(mode=0o700, exist_ok=True)
    return FileLock(home.workspaces / f"{blake3(os.fsencode(root)).hexdigest(length=12)}.lock")


def removal_lock(home: Home) -> FileLock:
    """Held while contents are deleted, and while a backup needs them to stay."""
    return FileLock(home.path / "removal.lock")


def size_on_disk(database: Path) -> int:
    files = (database, Path(f"{database}-wal"))
    return sum(stamp[1] for file in files if (stamp := file_stamp(str(file))))


def store_problem(home: Home, error: sqlite3.Error) -> NotSaved:
    if isinstance(error, sqlite3.OperationalError):
        fix = "Free some space, as `term-mcp ledger prune` does, or fix the folder's permissions"
    else:
        fix = "Restore it from a backup, or move it away to start a new one"
    return NotSaved(f"{home.saved_files} cannot be used ({error}). {fix}.")
