"""Proving stored events, so that nothing is decided or reported from a row that was edited.

An event is proven if this process wrote it, if it leads to the signed checkpoint, or if it lies on
a chain from there that passes through each head that a writer recorded outside the database.

Rows past every head pass too. A crash, a power cut, a backup and release 0.1.0 all leave such rows,
and nothing tells theirs from a stranger's: only the folder's permissions keep strangers out.

A tile of stored hashes is trusted once its root leads to the checkpoint's, so proving an event
costs one tile and O(log n) nodes, wherever it stands.
"""

import sqlite3
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import BinaryIO

from ledger.clock import wall_clock_ms
from ledger.errors import LedgerDamaged
from ledger.format import merkle
from ledger.format.checkpoint import VerifierKey
from ledger.format.codec import ZERO_HASH, Event, decode_public, event_hash
from ledger.format.events import GrantEvent, only_annotates
from ledger.format.merkle import TILE_LEVEL, TILE_SIZE
from ledger.store import signing
from ledger.store.home import Home
from ledger.store.reader import Reader, Row
from ledger.store.written import was_written_here

_CACHED_TILES = 8
_CACHED_NODES = 256
_REMEMBERED_STREAMS = 1024


class SignedRows:
    """The rows that the checkpoint covers. Make it as the first read of a `reader.snapshot()`."""

    def __init__(self, reader: Reader, key: VerifierKey) -> None:
        self.reader = reader
        self.key = key
        self.checkpoint = signing.last_signed(reader, key)
        self.note = reader.note()
        self._stored_node = lru_cache(_CACHED_NODES)(reader.subtree)
        self._tile = lru_cache(_CACHED_TILES)(self._tile_levels)
        self._leaves = lru_cache(_CACHED_TILES)(self._proven_leaves)

    def rows(self, start: int, end: int) -> Iterator[tuple[Row, bytes]]:
        """Each row, and the hash of the one before."""
        previous = (self.reader.leaves(start - 1, start) or [ZERO_HASH])[0]
        expected = start
        for row in self.reader.rows(start, end):
            leaf, public = self.leaf(expected), row[3]
            if not isinstance(public, bytes) or event_hash(previous, public) != leaf:
                break
            yield row, previous
            previous, expected = leaf, expected + 1
        if expected != end:
            raise damaged(f"Event {expected} is not the one that was signed")

    def leaf(self, index: int) -> bytes:
        return self._leaves(index >> TILE_LEVEL)[index % TILE_SIZE]

    def proof(self, index: int) -> list[bytes]:
        return merkle.inclusion_proof(index, self.checkpoint.size, self._subtree)

    def _subtree(self, level: int, position: int) -> bytes:
        if level >= TILE_LEVEL:
            return self._stored_node(level, position)
        tile, offset = divmod(position, TILE_SIZE >> level)
        return self._tile(tile)[1][level][offset]

    def _tile_levels(self, tile: int) -> tuple[list[bytes], list[list[bytes]]]:
        """A tile's stored hashes, and its complete subtrees from the leaves up."""
        start = tile * TILE_SIZE
        end = min(start + TILE_SIZE, self.checkpoint.size)
        leaves = self.reader.leaves(start, end)
        if len(leaves) != end - start:
            raise damaged(f"An event between {start} and {end - 1} is missing")
        levels = [list(map(merkle.leaf_hash, leaves))]
        while len(row := levels[-1]) > 1:
            levels.append(list(map(merkle.node_hash, row[::2], row[1::2])))
        return leaves, levels

    def _proven_leaves(self, tile: int) -> list[bytes]:
        # The proof of a tile's first leaf takes in every other leaf of the tile.
        leaves, start = self._tile(tile)[0], tile * TILE_SIZE
        size, root = self.checkpoint.size, self.checkpoint.root
        if not merkle.is_included(leaves[0], start, size, self.proof(start), root):
            last = start + len(leaves) - 1
            raise damaged(f"Events {start} to {last} do not lead to the signed checkpoint")
        return leaves


class ProvingReader(Reader):
    """Its streams hold only proven events. Those that this process wrote cost nothing more."""

    def __init__(self, home: Home, db: sqlite3.Connection, machine: BinaryIO | None = None) -> None:
        super().__init__(home, db, machine)
        self._signed: SignedRows | None = None
        # By stream: its last event, and the ledger's size when that was shown to be the last.
        self._known_ends: dict[str, tuple[int, int]] = {}

    def stream(self, name: str, after_index: int = -1, limit: int = -1) -> list[Event]:
        events = super().stream(name, after_index, limit)
        if foreign := [event.public for event in events if not was_written_here(event.public)]:
            spans = [(public.index, public.index + 1) for public in foreign]
            for public, row in zip(foreign, self._proven_rows(spans), strict=True):
                if decode_public(row[3]) != public:
                    raise damaged(f"Event {public.index} changed while it was read")
        last = next((e.public for e in reversed(events) if not only_annotates(e.public)), None)
        if isinstance(last, GrantEvent) and limit < 0 and last.expires_at_ms > wall_clock_ms():
            self.require_no_later_event(name, events[-1].public.index)
        return events

    def require_no_later_event(self, name: str, last: int) -> None:
        """A stream that permits something must not have lost the event that took that back.

        No hash covers the column that streams are found by, so every later row is looked at.
        """
        known_last, known_size = self._known_ends.get(name, (last, 0))
        if known_last > last:
            raise damaged(f"Event {known_last} is missing from its stream")
        start = max(last + 1, known_size)
        size, text = max(start, self.size()), name.encode()
        for index, stream, _, public, _ in self._proven_rows([(start, size)] * (start < size)):
            if text in public and decode_public(public).stream == name:
                if stream != text:
                    raise damaged(f"Event {index} is missing from its stream")
                # Another process has added it since the stream was read.
                return
        if len(self._known_ends) >= _REMEMBERED_STREAMS:
            self._known_ends.clear()
        self._known_ends[name] = last, size

    def _proven_rows(self, spans: list[tuple[int, int]]) -> Iterator[Row]:
        """The rows of spans of indexes that are in order and do not overlap."""
        if not spans:
            return
        # A head is recorded after its commit, so one read now cannot be ahead of the snapshot.
        heads, key = self.home.recorded_heads(), self._key
        signed, self._signed = self._signed, None
        if signed and signed.note != self.note():
            signed = None
        with self.snapshot():
            signed = signed or SignedRows(self, key)
            covered = signed.checkpoint.size
            for start, end in spans:
                if start < covered:
                    yield from (row for row, _ in signed.rows(start, min(end, covered)))
            if spans[-1][1] > covered:
                signing.check_heads(self, heads)
                for row in signing.chained_rows(self, covered, signed.leaf(covered - 1)):
                    if any(start <= row[0] < end for start, end in spans):
                        yield row
        # After a fault it is not kept, since it may have cached the damage.
        self._signed = signed

    @cached_property
    def _key(self) -> VerifierKey:
        return signing.load_signer(self).key


def damaged(fault: str) -> LedgerDamaged:
    return LedgerDamaged(f"{fault}. Run `term-mcp ledger verify`.")
