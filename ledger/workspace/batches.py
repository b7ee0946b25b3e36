"""Changes on their way to the ledger, in one batch for each run, edit or outside change.

A batch is open while its cause may still change files, then closed, then recorded. A recorded batch
stays, to keep its contents in the store, until it expires or is erased.
"""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ledger.files import within
from ledger.format.codec import Event
from ledger.format.events import ChangeEvent
from ledger.format.manifest import FileChange
from ledger.text import original, storable
from ledger.workspace.attribution import Cause

_encode = msgspec.json.Encoder().encode
_decode_cause = msgspec.json.Decoder(Cause).decode
_decode_change = msgspec.json.Decoder(FileChange).decode


class Batch(NamedTuple):
    id: int
    cause: Cause
    is_open: bool


class Batches:
    """The methods that write need a transaction of the store."""

    def __init__(self, db: sqlite3.Connection, workspace_id: int) -> None:
        self._db = db
        self._id = workspace_id

    def unrecorded(self) -> list[Batch]:
        """Oldest first."""
        rows = self._db.execute(
            "SELECT id, cause, is_open FROM batches INDEXED BY unrecorded_batches "
            "WHERE workspace = ? AND event IS NULL ORDER BY id",
            (self._id,),
        )
        return [Batch(row[0], _decode_cause(row[1]), bool(row[2])) for row in rows]

    def open_around(self, root: str) -> list[tuple[Batch, str]]:
        """With its workspace, each open batch of this one and of any that lies in or around it."""
        rows = self._db.execute(
            "SELECT batches.id, cause, path FROM batches INDEXED BY unrecorded_batches "
            "JOIN workspaces ON workspaces.id = workspace WHERE event IS NULL AND is_open"
        )
        return [
            (Batch(batch_id, _decode_cause(cause), is_open=True), other)
            for batch_id, cause, path in rows
            if within(root, other := original(path.decode())) or within(other, root)
        ]

    def add(self, cause: Cause, *, is_open: bool) -> Batch:
        added = self._db.execute(
            "INSERT INTO batches (workspace, stream, cause, is_open) VALUES (?, ?, ?, ?)",
            (self._id, cause.stream, _encode(cause), is_open),
        )
        assert added.lastrowid
        return Batch(added.lastrowid, cause, is_open)

    def update(self, batch: Batch) -> None:
        """A batch that closes with no change in it is dropped."""
        if batch.is_open or self._has_changes(batch):
            self._db.execute(
                "UPDATE batches SET stream = ?, cause = ?, is_open = ? WHERE id = ?",
                (batch.cause.stream, _encode(batch.cause), batch.is_open, batch.id),
            )
        else:
            self._db.execute("DELETE FROM batches WHERE id = ?", (batch.id,))

    def note(self, batch_id: int, change: FileChange, *, rebuilt: bool) -> None:
        change = replace(change, path=storable(change.path))
        digests = (
            bytes.fromhex(state.blake3) if state and state.blake3 else None
            for state in (change.before, change.after)
        )
        # One scan notes a path twice where a rebuilt file and a folder replace each other.
        key = f"/{change.path}" if rebuilt else change.path
        self._db.execute(
            "INSERT INTO noticed VALUES (?, ?, ?, ?, ?, ?, ?)",
            (batch_id, key, change.step, rebuilt, _encode(change), *digests),
        )

    def keep(self, batch_id: int, digest: bytes) -> None:
        """Keep a content that no change refers to for as long as the batch."""
        self._db.execute(
            "REPLACE INTO noticed (batch, path, step, before) VALUES (?, ?, 0, ?)",
            (batch_id, f"/{digest.hex()}", digest),
        )

    def changes(self, batch: Batch, *, rebuilt: bool) -> list[FileChange]:
        """By path, then by step."""
        rows = self._db.execute(
            "SELECT change FROM noticed WHERE batch = ? AND rebuilt = ? ORDER BY path, step",
            (batch.id, rebuilt),
        )
        return [with_original_path(_decode_change(row[0])) for row in rows]

    def changes_from(self, step: int, pattern: str, *, only_deletions: bool) -> list[FileChange]:
        """From that step on, to the saved files whose paths match a GLOB pattern."""
        rows = self._db.execute(
            "SELECT change FROM batches CROSS JOIN noticed ON batch = id "
            "WHERE workspace = ? AND (at_ms IS NULL OR at_ms >= ?) AND step >= ? AND NOT rebuilt "
            f"AND path GLOB ? {'AND before IS NOT NULL AND after IS NULL' * only_deletions}",
            (self._id, step // 1000, step, storable(pattern)),
        )
        return [with_original_path(_decode_change(row[0])) for row in rows]

    def _has_changes(self, batch: Batch) -> bool:
        query = "SELECT 1 FROM noticed WHERE batch = ? LIMIT 1"
        return bool(self._db.execute(query, (batch.id,)).fetchone())


def mark_recorded(db: sqlite3.Connection, batch_id: int, event: ChangeEvent) -> None:
    values = (event.index, event.at_ms, batch_id)
    db.execute("UPDATE batches SET event = ?, at_ms = ? WHERE id = ?", values)
    db.execute("DELETE FROM noticed WHERE batch = ? AND rebuilt", (batch_id,))


def recorded_event(events: Iterable[Event]) -> ChangeEvent | None:
    """Among the events of a stream."""
    return next((e.public for e in events if isinstance(e.public, ChangeEvent)), None)


def with_original_path(change: FileChange) -> FileChange:
    return change if change.path.isascii() else replace(change, path=original(change.path))
