"""The ledger in TERM_MCP_HOME as a source for the verifier."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from ledger.errors import LedgerDamaged
from ledger.format.checkpoint import BadCheckpoint, VerifierKey, parse_note
from ledger.store.home import Home
from ledger.store.reader import Reader, Row, storage_problem
from ledger.store.schema import has_piece_tables
from ledger.store.signing import read_note_file, signer_for
from ledger.store.space import is_nearly_full
from projections.verification.source import NO_END

_ROWS = "SELECT idx, stream, hash, public, private FROM events"
# Bytes that no stream includes are covered by no digest, and may be left from an erased plan.
_UNUSED_PIECES = """
    SELECT 1 FROM output_parts LEFT JOIN output_rows USING (idx) WHERE 'integer' IS NOT
        typeof(CASE stream WHEN 'stdout' THEN stdout WHEN 'stderr' THEN stderr END)
    UNION ALL SELECT 1 FROM pieces WHERE id NOT IN (SELECT piece FROM output_parts)"""
# A damaged schema can put bytes that are not UTF-8 into SQLite's own message.
_UNREADABLE = (sqlite3.Error, UnicodeDecodeError)


class LedgerSource:
    def __init__(self, reader: Reader, note_in_file: str | None = None) -> None:
        self.reader = reader
        self._note_in_file = note_in_file

    @property
    def original(self) -> "LedgerSource":
        return self

    def size(self) -> int:
        highest = self._value("SELECT max(idx) FROM events")
        if highest is None and self._note_in_file is None:
            # The keys are made after the database's file, so they never stand alone by a crash.
            home = self.reader.home
            if home.signing_key.exists() and not home.database.exists():
                raise LedgerDamaged(f"{home.database} is missing, though its keys are there")
        return min(max(highest + 1, 0), NO_END) if isinstance(highest, int) else 0

    def rows(self, start: int, end: int) -> Iterator[Row]:
        return self._query(f"{_ROWS} WHERE idx >= ? AND idx < ? ORDER BY idx", start, end)

    def stream_rows(self, name: str, end: int) -> Iterator[Row]:
        return self._query(f"{_ROWS} WHERE stream = ? AND idx < ? ORDER BY idx DESC", name, end)

    def count_streams(self, end: int) -> int:
        # The plus keeps SQLite on the index of streams, where grouping takes no memory.
        groups = "SELECT 1 FROM events WHERE +idx < ? GROUP BY stream"
        return int(self._value(f"SELECT count(*) FROM ({groups})", end))

    def checkpoints(self) -> list[tuple[str, str]]:
        with _reading():
            in_database = self.reader.note()
        notes = [("The database's checkpoint", in_database)] if in_database or self.size() else []
        if self._note_in_file is not None:
            notes.append(("The checkpoint file", self._note_in_file))
        return notes

    def accepts_key(self, key: VerifierKey) -> bool:
        try:
            return signer_for(self.reader.home, key.origin).key == key
        except LedgerDamaged:
            # An auditor's copy has no private key.
            return True

    def outputs(self, start: int, end: int) -> Iterator[tuple[int, bytes, bytes]]:
        query = "SELECT idx, stdout, stderr FROM outputs WHERE idx >= ? AND idx < ? ORDER BY idx"
        return self._query(query, start, end)

    def node(self, level: int, position: int) -> bytes | None:
        query = "SELECT CAST(hash AS BLOB) FROM nodes WHERE level = ? AND position = ?"
        node: bytes | None = self._value(query, level, position)
        return node

    def count_nodes(self) -> int:
        return int(self._value("SELECT count(*) FROM nodes"))

    def running(self) -> set[int]:
        return {index for (index,) in self._query("SELECT CAST(idx AS INTEGER) FROM running")}

    def strays(self, size: int) -> Iterator[tuple[int, str]]:
        if self._value("SELECT 1 FROM events WHERE idx < 0"):
            yield 0, "A row stands before event 0."
        # A name stored as a blob reads the same, yet hides its row from every look-up.
        if (index := self._value("SELECT min(+idx) FROM events WHERE stream >= x''")) is not None:
            yield index, f"Event {index}: the name of its stream is not stored as text."
        query = "SELECT idx FROM outputs WHERE idx < 0 UNION SELECT idx FROM outputs WHERE idx >= ?"
        if (index := self._value(query, size)) is not None:
            yield size, f"An output is stored for event {index}, which does not exist."
        with _reading():
            has_pieces = has_piece_tables(self.reader.db)
        if has_pieces and self._value(_UNUSED_PIECES):
            yield size, "A piece of output is stored that no outcome vouches for."
        for count, head in self.reader.home.recorded_heads().values():
            signed = self._signed_size()
            if signed < count <= size and self.reader.hash_at(count - 1) != head:
                yield signed, f"Events {signed} to {count - 1} are not as their writer left them."
        # A ledger that was being made may have got its file since we looked.
        if size > 1 and self._note_in_file is None and not self.reader.home.checkpoint.exists():
            yield size, "The checkpoint file is missing, so later events may have been removed."

    def _signed_size(self) -> int:
        with suppress(BadCheckpoint):
            return parse_note(self.reader.note())[0].size
        return 0

    def _query(self, statement: str, *values: object) -> Iterator[Any]:
        try:
            # Unlike a bare cursor, a chain has no `close` to fail once the database is closed.
            yield from chain(self.reader.db.execute(statement, values))
        except _UNREADABLE as error:
            home = self.reader.home
            if isinstance(error, sqlite3.OperationalError) and is_nearly_full(home.path):
                raise storage_problem(home, error) from error
            raise _unreadable(error) from error

    def _value(self, statement: str, *values: object) -> Any:
        return next(self._query(statement, *values), (None,))[0]


@contextmanager
def open_source(home: Path) -> Iterator[LedgerSource]:
    """One snapshot. The checkpoint file is read first, so that it is never the newer one."""
    try:
        note_in_file = read_note_file(Home(home))
    except OSError as error:
        raise storage_problem(Home(home), error) from error
    try:
        reader = Reader.open(home)
    except (LedgerDamaged, UnicodeDecodeError) as error:
        raise _unreadable(error.__cause__ or "its file is missing") from error
    with closing(reader):
        with _reading():
            reader.db.execute("BEGIN")
        yield LedgerSource(reader, note_in_file)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise _unreadable(error) from error


def _unreadable(cause: object) -> LedgerDamaged:
    return LedgerDamaged(f"the database cannot be read ({cause})")
