"""Extending the tree and signing it. Whatever writes here runs under the write lock.

The database commits a checkpoint before the file gets it, so after a crash the file may be older.
It is never newer, and never missing once the ledger has grown past its first event.
"""

import sqlite3
from collections.abc import Iterator

from ledger.errors import LedgerDamaged
from ledger.files import atomic_file
from ledger.format import merkle
from ledger.format.checkpoint import BadCheckpoint, Checkpoint, Signer, VerifierKey
from ledger.format.codec import ZERO_HASH, event_hash
from ledger.store.home import Home, read_key
from ledger.store.reader import ARCHIVE_ADVICE, Reader, Row


def signer_for(home: Home, origin: str) -> Signer:
    return Signer(origin, bytes.fromhex(read_key(home.signing_key).decode()))


def load_signer(reader: Reader) -> Signer:
    recorded = reader.genesis().key
    signer = signer_for(reader.home, recorded.partition("+")[0])
    if str(signer.key) != recorded:
        raise LedgerDamaged(f"{reader.home.signing_key} is not this ledger's key. {ARCHIVE_ADVICE}")
    return signer


def read_note_file(home: Home) -> str | None:
    try:
        return home.checkpoint.read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return None


def write_note_file(home: Home, note: str) -> None:
    if read_note_file(home) != note:
        with atomic_file(home.checkpoint) as file:
            file.write(note.encode())


def last_signed(reader: Reader, key: VerifierKey) -> Checkpoint:
    """The newest checkpoint, once it and the file's copy are shown to describe this database."""
    in_file, in_database = read_note_file(reader.home), reader.note()
    signed = _open(reader, key, in_database, "The database's checkpoint")
    if reader.size() < signed.size:
        raise LedgerDamaged(f"Signed events from {reader.size()} on are gone. {ARCHIVE_ADVICE}")
    if in_file is None and reader.size() > 1:
        raise LedgerDamaged(f"{reader.home.checkpoint} is missing. {ARCHIVE_ADVICE}")
    if in_file is not None and in_file != in_database:
        _open(reader, key, in_file, "The checkpoint file", most=signed.size)
    return signed


def check_heads(reader: Reader, heads: dict[str, tuple[int, bytes]]) -> None:
    """Hold the database against the head that each writer recorded after its last commit."""
    for owner, (size, head) in heads.items():
        stored = reader.hash_at(size - 1)
        # In a copy of a folder that was in use, a head may lie beyond the copied database.
        if stored != head and (stored is not None or reader.home.is_alive(owner)):
            raise rewritten(size)


def rewritten(size: int) -> LedgerDamaged:
    return LedgerDamaged(f"Events up to {size - 1} were removed or rewritten. {ARCHIVE_ADVICE}")


def chained_rows(reader: Reader, start: int, previous: bytes) -> Iterator[Row]:
    """The rows from `start` on, each shown to follow from the one before."""
    for index, row in enumerate(reader.rows(start, reader.size()), start):
        previous = event_hash(previous, row[3])
        if row[0] != index or row[2] != previous:
            raise LedgerDamaged(f"The chain is broken at event {index}. {ARCHIVE_ADVICE}")
        yield row


def sign_extension(db: sqlite3.Connection, reader: Reader, signer: Signer, signed_size: int) -> str:
    """Store the nodes of the events after `signed_size` and a checkpoint over all of them."""
    start = signed_size - signed_size % merkle.TILE_SIZE
    edge = [reader.subtree(*place) for place in merkle.complete_subtrees(0, start)]
    frontier = merkle.Frontier(start // merkle.TILE_SIZE, edge)
    leaves = reader.leaves(start, signed_size)
    size = signed_size
    for row in chained_rows(reader, signed_size, reader.hash_at(signed_size - 1) or ZERO_HASH):
        size += 1
        leaves.append(row[2])
        if len(leaves) == merkle.TILE_SIZE:
            nodes = frontier.add_tile(merkle.root_of(leaves))
            db.executemany("INSERT INTO nodes VALUES (?, ?, ?)", nodes)
            leaves = []
    note = signer.sign(size, frontier.root(leaves))
    db.execute("DELETE FROM checkpoint")
    db.execute("INSERT INTO checkpoint VALUES (?)", (note,))
    return note


def _open(
    reader: Reader, key: VerifierKey, note: str, name: str, most: int | None = None
) -> Checkpoint:
    try:
        checkpoint = key.open(note)
        if most is not None and checkpoint.size > most:
            raise BadCheckpoint(f"covers {checkpoint.size} events, but the database signed {most}")
        if merkle.range_root(0, checkpoint.size, reader.subtree) != checkpoint.root:
            raise BadCheckpoint("describes a different history")
    except BadCheckpoint as fault:
        raise LedgerDamaged(f"{name} {fault}. {ARCHIVE_ADVICE}") from fault
    return checkpoint
