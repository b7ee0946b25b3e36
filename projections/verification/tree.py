"""Rebuilding the Merkle tree and holding checkpoints and stored nodes against it."""

from collections.abc import Iterator
from hashlib import sha256

from ledger.format import merkle
from ledger.format.checkpoint import BadCheckpoint, Checkpoint, VerifierKey
from ledger.format.merkle import TILE_SIZE
from projections.verification.ranges import Fault, stored_hashes
from projections.verification.source import NO_END, Source

KEPT = "The kept checkpoint"


class TreeCheck:
    def __init__(self, source: Source, key: VerifierKey, against: str | None) -> None:
        self._source = source
        self._frontier = merkle.Frontier()
        self._refused: list[str] = []
        self._claims: dict[str, Checkpoint] = {}
        # The root that the stored hashes give at each size that a checkpoint claims.
        self._roots: dict[int, bytes] = {0: sha256().digest()}
        self._nodes = 0
        self._first_bad_node: int | None = None
        own = source.checkpoints()
        for name, note in own + ([] if against is None else [(KEPT, against)]):
            try:
                self._claims[name] = key.open(note)
            except BadCheckpoint as fault:
                self._refused.append(f"{name} {fault}.")
        self.newest = self._claims.get(own[0][0]) if own else None
        self.kept = self._claims.get(KEPT)
        self._take_roots()

    def add(self, start: int, tiles: list[bytes]) -> bool:
        """Add the tiles from event `start` on. False once a gap has put the tree out of reach."""
        if start != self._frontier.tiles * TILE_SIZE:
            return False
        original = self._source.original
        for tile in tiles:
            nodes = self._frontier.add_tile(tile)
            if original and self.newest and self._frontier.tiles * TILE_SIZE <= self.newest.size:
                self._nodes += len(nodes)
                for level, position, node in nodes:
                    if self._first_bad_node is None and original.node(level, position) != node:
                        self._first_bad_node = position << level
            self._take_roots()
        return True

    def signed_size(self, below: int = NO_END) -> int:
        """How many of the stored hashes a checkpoint vouches for."""
        held = (c.size for c in self._claims.values() if self._holds(c) and c.size < below)
        return max(held, default=0)

    def faults(self, size: int) -> Iterator[Fault]:
        """For a chain of `size` events that is sound in itself."""
        signed = self.signed_size()
        for name, claim in self._claims.items():
            if claim.size > size:
                gone = f"events from {size} on were removed or rolled back"
                yield size, f"{name} covers {claim.size} events, so {gone}."
            elif not self._holds(claim):
                yield self._rewritten(name, claim)
            elif self.newest and name != KEPT and claim.size > self.newest.size:
                yield signed, f"{name} is newer than the database's, which was rolled back."
        for refusal in self._refused:
            yield (0 if refusal.startswith(KEPT) else signed), refusal
        if not (self.newest and self._holds(self.newest)):
            return
        if (index := self._first_bad_node) is not None:
            yield (
                index,
                f"A node of the tree over the events from {index} on is missing or changed.",
            )
        elif self._source.original and self._source.original.count_nodes() != self._nodes:
            yield signed, "The tree has a node that no checkpoint covers."

    def _holds(self, claim: Checkpoint) -> bool:
        return self._roots.get(claim.size) == claim.root

    def _rewritten(self, name: str, claim: Checkpoint) -> Fault:
        """A root tells that something below it changed, never what. Only a smaller one can."""
        index = self.signed_size(below=claim.size)
        error = f"{name} signs a different history: events {index} to {claim.size - 1} were "
        error += "rewritten, in whole or in part."
        if (node := self._first_bad_node) is not None:
            error += f" The stored tree first disagrees in events {node} to {node + TILE_SIZE - 1}."
        return index, error

    def _take_roots(self) -> None:
        start = self._frontier.tiles * TILE_SIZE
        for claim in self._claims.values():
            if claim.size and start <= claim.size < start + TILE_SIZE:
                rest = stored_hashes(self._source, start, claim.size)
                if start + len(rest) == claim.size:
                    self._roots[claim.size] = self._frontier.root(rest)
