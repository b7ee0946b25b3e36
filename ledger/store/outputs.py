"""Storing output so that the ledger grows with what is new in it, and not with repeats.

A large stream is cut into pieces, and each piece is stored once, however many outputs have it.
`ledger.store.schema` has the tables. Reading needs none of this: `outputs` gives whole streams.
"""

import re
import sqlite3
from collections.abc import Iterator

from blake3 import blake3

from ledger.store.schema import add_piece_tables, has_piece_tables

# The index of an outcome, its stdout and its stderr.
OutputRow = tuple[int, bytes, bytes]

LARGE_STREAM_BYTES = 16 << 10
# Smaller pieces would share more, and take longer to store.
_MIN_PIECE_BYTES, _MAX_PIECE_BYTES = 32 << 10, 48 << 10
_SCAN_BYTES = 1024
# Any odd number without a pattern serves. A change here only costs sharing with older output.
_MIXER, _MIXER_BYTES = 0x9E3779B97F4A7C15F39CC0605CEDC835, 16
# One place in 4,096 of the mixed bytes.
_CUT = re.compile(rb"\x5a[\x00-\x0f]")


def insert_output(db: sqlite3.Connection, row: OutputRow) -> None:
    index, stdout, stderr = row
    if len(stdout) < LARGE_STREAM_BYTES and len(stderr) < LARGE_STREAM_BYTES:
        db.execute("INSERT INTO outputs VALUES (?, ?, ?)", row)
        return
    if not has_piece_tables(db):
        add_piece_tables(db)
    cells = _store_stream(db, index, "stdout", stdout), _store_stream(db, index, "stderr", stderr)
    db.execute("INSERT INTO output_rows VALUES (?, ?, ?)", (index, *cells))


def rows_table(db: sqlite3.Connection) -> str:
    """The table to measure and delete in, since the view would put every stream together first."""
    return "output_rows" if has_piece_tables(db) else "outputs"


def _store_stream(db: sqlite3.Connection, index: int, name: str, data: bytes) -> bytes | int:
    """Returns what stands for it in `output_rows`."""
    if len(data) < LARGE_STREAM_BYTES:
        return data
    parts = [(index, name, at, _piece_id(db, piece)) for at, piece in enumerate(_pieces(data))]
    db.executemany("INSERT INTO output_parts VALUES (?, ?, ?, ?)", parts)
    return len(data)


def _piece_id(db: sqlite3.Connection, piece: bytes) -> int | None:
    # The bytes are compared too, so that a damaged piece never spoils a new output.
    values = blake3(piece).digest(8), piece
    found = db.execute("SELECT id FROM pieces WHERE digest = ? AND data = ?", values).fetchone()
    if found:
        return int(found[0])
    return db.execute("INSERT INTO pieces (digest, data) VALUES (?, ?)", values).lastrowid


def _pieces(data: bytes) -> Iterator[bytes]:
    # Older SQLite ends joined text at a NUL, so a stream with one stays a single piece.
    if b"\0" in data:
        yield data
        return
    start = 0
    while start < len(data):
        end = _piece_end(data, start)
        yield data[start:end]
        start = end


def _piece_end(data: bytes, start: int) -> int:
    """The bytes just before a cut decide it, so cuts move along with the text after an insertion.

    Multiplying the text, as one long number, mixes each byte with those before it. That is a
    rolling hash without a loop over the bytes in Python.
    """
    last = min(start + _MAX_PIECE_BYTES, len(data))
    for at in range(start + _MIN_PIECE_BYTES, last, _SCAN_BYTES):
        window = data[at - _MIXER_BYTES : at + _SCAN_BYTES]
        product = int.from_bytes(window, "little") * _MIXER
        mixed = product.to_bytes(len(window) + _MIXER_BYTES, "little")
        if cut := _CUT.search(mixed, _MIXER_BYTES, len(window)):
            return at - _MIXER_BYTES + cut.start()
    return last
