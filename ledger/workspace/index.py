"""One workspace's rows in the store: what each path was when a scan last looked at it."""

import os
import sqlite3
import stat
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ledger.format.manifest import FileKind, FileState
from ledger.text import original, storable

# REBUILT marks a folder that a tool rebuilds, UNSAVED a file that has no saved content, and
# UNEXAMINED a folder that could not be listed.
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

    def rebuilt_names(self, folder: str) -> set[str]:
        query = "SELECT names FROM rebuilt_files WHERE workspace = ? AND folder = ?"
        row = self._db.execute(query, (self._id, storable(folder))).fetchone()
        return set(original(row[0].decode()).split("/")) if row else set()

    def rebuilt_below(self, path: str) -> list[tuple[str, list[str]]]:
        rows = self._db.execute(
            "SELECT folder, names FROM rebuilt_files "
            "WHERE workspace = ? AND folder >= ? AND folder < ?",
            (self._id, storable(f"{path}/"), storable(f"{path}0")),
        )
        return [(original(row[0].decode()), original(row[1].decode()).split("/")) for row in rows]

    def update_rebuilt(self, folders: Mapping[str, Collection[str]]) -> None:
        self._db.executemany(
            "DELETE FROM rebuilt_files WHERE workspace = ? AND folder = ?",
            [(self._id, storable(folder)) for folder, names in folders.items() if not names],
        )
        self._db.executemany(
            "REPLACE INTO rebuilt_files VALUES (?, ?, ?)",
            [(self._id, storable(f), storable("/".join(n))) for f, n in folders.items() if n],
        )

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
