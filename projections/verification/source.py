"""What the verifier and the replay need from a store of events.

Every answer comes from one snapshot and is taken as unchecked. A method raises LedgerDamaged where
the store cannot be read.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol

from ledger.format.checkpoint import VerifierKey
from ledger.store.reader import Row

# Above any index, and within what a database takes for an integer.
NO_END = (1 << 63) - 1


class Original(Protocol):
    """The parts that only the ledger itself has, and no mirror."""

    def outputs(self, start: int, end: int) -> Iterator[tuple[int, bytes, bytes]]:
        """Index, stdout and stderr, in order."""

    def node(self, level: int, position: int) -> bytes | None: ...

    def count_nodes(self) -> int: ...

    def running(self) -> set[int]: ...

    def strays(self, size: int) -> Iterator[tuple[int, str]]:
        """What is amiss that reading `size` rows cannot show: where trust ends, and why."""


class Source(Protocol):
    @property
    def original(self) -> Original | None:
        """None for a mirror. There any private body may be absent; those present are checked."""

    def size(self) -> int:
        """One more than the highest index."""

    def rows(self, start: int, end: int) -> Iterable[Row]:
        """In order, lazily. Stream, hash and both bodies are bytes."""

    def stream_rows(self, name: str, end: int) -> Iterable[Row]:
        """The rows of one stream below `end`, newest first. The caller may stop early."""

    def count_streams(self, end: int) -> int:
        """How many different streams the rows below `end` have."""

    def checkpoints(self) -> list[tuple[str, str]]:
        """Newest first: a name, such as "The mirror's checkpoint", and the signed note."""

    def accepts_key(self, key: VerifierKey) -> bool:
        """False if the key that event 0 names is known to be the wrong one."""
