"""The signed part of a ledger, read so that each event is proven before anyone sees it.

A tile of stored hashes is trusted once its root leads to the checkpoint's, so proving an event
costs one tile and O(log n) nodes, wherever it stands.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path

from msgspec import Struct

from ledger.errors import LedgerDamaged, LedgerUnavailable
from ledger.format import merkle
from ledger.format.checkpoint import BadCheckpoint, VerifierKey, parse_note
from ledger.format.codec import ZERO_HASH, Event, event_hash
from ledger.format.events import LEDGER_STREAM, OutputsPruned
from ledger.format.merkle import TILE_LEVEL, TILE_SIZE
from ledger.format.output import Output
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.plan.streams import missing_body
from ledger.store import signing
from ledger.store.home import read_key
from ledger.store.reader import Reader, checked_event, reading

_CACHED_TILES = 8
_CACHED_NODES = 256


class Proven(Struct, frozen=True, gc=False):
    event: Event
    # The hash of the event before, and this one's public body as stored.
    previous: bytes
    public: bytes


class SignedLedger:
    """Use it inside one `reader.snapshot()`, as that snapshot's first read."""

    def __init__(self, reader: Reader, key: VerifierKey) -> None:
        self.reader = reader
        self.key = key
        self.checkpoint = signing.last_signed(reader, key)
        self.note = reader.note()
        self._stored_node = lru_cache(_CACHED_NODES)(reader.subtree)
        self._tile = lru_cache(_CACHED_TILES)(self._tile_levels)
        self._leaves = lru_cache(_CACHED_TILES)(self._proven_leaves)

    def span(self, start: int, end: int) -> Iterator[Proven]:
        previous = (self.reader.leaves(start - 1, start) or [ZERO_HASH])[0]
        expected = start
        for index, _, _, public, private in self.reader.rows(start, end):
            leaf = self._leaves(expected >> TILE_LEVEL)[expected % TILE_SIZE]
            if not isinstance(public, bytes) or event_hash(previous, public) != leaf:
                break
            yield Proven(checked_event(index, public, private), previous, public)
            previous, expected = leaf, expected + 1
        if expected != end:
            raise _damaged(f"Event {expected} is not the one that was signed")

    def stream(self, name: str) -> list[Event]:
        """The signed events of any stream."""
        events: list[Event] = []
        for stored in self.reader.stream(name):
            index = stored.public.index
            if index < self.checkpoint.size:
                events += (proven.event for proven in self.span(index, index + 1))
        return events

    def story(self, plan_id: str) -> Story:
        """A plan as far as it is signed, which may be no events at all."""
        story = Story(Plan(plan_id)).then(self.stream(plan_id))
        require_bodies(story.events)
        return story

    def unsigned_events(self) -> int:
        return self.reader.size() - self.checkpoint.size

    def proof(self, index: int) -> list[bytes]:
        return merkle.inclusion_proof(index, self.checkpoint.size, self._subtree)

    @cached_property
    def pruning(self) -> OutputsPruned | None:
        """The pruning that reached furthest."""
        publics = (event.public for event in self.stream(LEDGER_STREAM))
        prunings = (public for public in publics if isinstance(public, OutputsPruned))
        return max(prunings, key=lambda pruning: pruning.before_index, default=None)

    def is_pruned(self, plan: Plan) -> bool:
        return bool(plan.end and self.pruning and plan.end.index < self.pruning.before_index)

    def output(self, story: Story) -> Output | None:
        output, plan = self.reader.output(story), story.plan
        if output is None and not (plan.erasure or plan.has_unknown or self.is_pruned(plan)):
            raise _unexplained(f"The output of plan {plan.id}")
        return output

    @cached_property
    def receipt_key(self) -> bytes:
        return read_key(self.reader.home.receipt_key)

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
            raise _damaged(f"An event between {start} and {end - 1} is missing")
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
            raise _damaged(f"Events {start} to {last} do not lead to the signed checkpoint")
        return leaves


@contextmanager
def signed_ledger(home: Path, *, sign_first: bool = False) -> Iterator[SignedLedger | None]:
    """None where nothing was ever recorded. `sign_first` does nothing on a read-only copy."""
    with reading(home) as reader:
        if not reader.size() and not reader.home.checkpoint.exists():
            yield None
            return
        if sign_first:
            sign_tail(reader)
        key = trusted_key(reader)
        with reader.snapshot():
            yield SignedLedger(reader, key)


def trusted_key(reader: Reader) -> VerifierKey:
    """The key file, unlike the first event, cannot be replaced by rewriting the database.

    An auditor's copy has no key files. It is held to the key that it names, and signs nothing.
    """
    home = reader.home
    if any(os.access(key, os.R_OK) for key in (home.signing_key, home.receipt_key)):
        return signing.load_signer(reader).key
    try:
        return VerifierKey.parse(reader.genesis().key)
    except ValueError as error:
        raise _damaged("Event 0 does not name the ledger's key") from error


def require_bodies(events: Iterable[Event]) -> None:
    """Of one stream."""
    if (index := missing_body(events)) is not None:
        raise _unexplained(f"The private body of event {index}")


def _damaged(fault: str) -> LedgerDamaged:
    return LedgerDamaged(f"{fault}. Run `term-mcp ledger verify`.")


def _unexplained(what: str) -> LedgerDamaged:
    return LedgerDamaged(
        f"{what} is gone, and no signed event says why. If an erasure or a pruning has just "
        "happened, try again; otherwise run `term-mcp ledger verify`."
    )


def sign_tail(reader: Reader, through: int | None = None) -> None:
    """Have the events up to index `through`, or all, signed if they are not. Appends nothing."""
    # A bad note is reported by the reads that follow. A full disk leaves what is signed.
    with suppress(BadCheckpoint, LedgerUnavailable):
        home, last = reader.home, reader.size() - 1 if through is None else through
        is_behind = parse_note(reader.note())[0].size <= last
        if is_behind and os.access(home.path, os.W_OK) and home.signing_key.exists():
            from ledger.store.writer import Writer

            with Writer(home.path, only_to_sign=True) as writer:
                writer.sign()
