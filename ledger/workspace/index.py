"""One workspace's rows in the store: what each path was when a scan last looked at it."""

import os
import sqlite3
import stat
from typing import NamedTuple

from ledger.format.manifest import FileKind, FileState
from ledger.text import original, storable

# For a folder, REBUILT describes what is in it. UNSAVED marks source that has no saved content,
# and UNEXAMINED a folder that could not be listed.
KEYED, REBUILT, UNSAVED, UNEXAMINED = 1, 2, 4, 8
_KINDS: dict[int, FileKind] = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "folder"}
_COLUMNS = "ctime, stamp, mode, size, digest, flags"


class Seen(NamedTuple):
    # A program can set mtime back, but not ctime. 0 means that the content must be read again.
    ctime: int
    stamp: int
    mode: int
    size: int
    digest: bytes | None
    flags: int

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def saved_bytes(self) -> int:
        return self.size if self.digest else 0

    def state(self) -> FileState:
        digest, keyed = self.digest.hex() if self.digest else "", bool(self.flags & KEYED)
        return FileState(kind_of(self.mode), stat.S_IMODE(self.mode), self.size, digest, keyed)


def kind_of(mode: int) -> FileKind:
    return _KINDS.get(stat.S_IFMT(mode), "other")


def stamp_of(status: os.stat_result) -> int:
    """What stays the same through a rename or a change of mode, but not through a write."""
    return hash((status.st_mtime_ns, status.st_size, status.st_ino))


class Index:
    """Folders are keyed by their path with a closing slash, and the workspace itself by ""."""

    def __init__(self, db: sqlite3.Connection, workspace_id: int) -> None:
        self._db = db
        self._id = workspace_id

    def get(self, path: str) -> Seen | None:
        query = f"SELECT {_COLUMNS} FROM files WHERE workspace = ? AND folder = ? AND name = ?"
        row = self._db.execute(query, self._key(path)).fetchone()
        return Seen(*row) if row else None

    def listing(self, folder: str) -> dict[str, Seen]:
        query = f"SELECT name, {_COLUMNS} FROM files WHERE workspace = ? AND folder = ?"
        rows = self._db.execute(query, (self._id, storable(folder)))
        return {original(row[0].decode()): Seen._make(row[1:]) for row in rows}

    def below(self, path: str) -> list[tuple[str, Seen]]:
        """Everything in a folder, with each folder after what it holds."""
        # "0" is the character after "/".
        rows = self._db.execute(
            f"SELECT folder || name, {_COLUMNS} FROM files "
            "WHERE workspace = ? AND folder >= ? AND folder < ? ORDER BY folder DESC",
            (self._id, storable(f"{path}/"), storable(f"{path}0")),
        )
        return [(original(row[0].decode()), Seen._make(row[1:])) for row in rows]

    def unsaved(self, max_bytes: int) -> list[str]:
        rows = self._db.execute(
            "SELECT folder || name FROM files INDEXED BY unsaved_files "
            f"WHERE workspace = ? AND flags = {UNSAVED} AND size <= ?",
            (self._id, max_bytes),
        )
        return [original(row[0].decode()) for row in rows]

    def update(self, rows: dict[str, Seen | None]) -> None:
        self._db.executemany(
            "DELETE FROM files WHERE workspace = ? AND folder = ? AND name = ?",
            [self._key(path) for path, seen in rows.items() if seen is None],
        )
        self._db.executemany(
            "REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [self._key(path) + seen for path, seen in rows.items() if seen],
        )

    def _key(self, path: str) -> tuple[int, str, str]:
        folder, slash, name = storable(path).rpartition("/")
        return self._id, folder + slash, name
