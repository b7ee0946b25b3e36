"""Reading many plans and then signing their receipts, in turns.

One long loop through SQLite, the decoders and the signing does not fit the processor's caches.
Two short ones take about a fifth less time.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from projections.receipts.proven import ProvenPlan

_BATCH_BYTES = 256 << 10
# About what an event takes besides its private body.
_EVENT_BYTES = 512

T = TypeVar("T", bound=bytes | ProvenPlan)


def read_ahead(items: Iterable[T]) -> Iterator[T]:
    """The same plans and finished lines in the same order, made a batch at a time."""
    batch, held_bytes = [], 0
    for item in items:
        batch.append(item)
        held_bytes += len(item) if isinstance(item, bytes) else _size_bytes(item)
        if held_bytes >= _BATCH_BYTES:
            yield from batch
            batch, held_bytes = [], 0
    yield from batch


def _size_bytes(proven: ProvenPlan) -> int:
    output = proven.output
    printed = output.stdout.total_bytes + output.stderr.total_bytes if output else 0
    return printed + sum(
        [_EVENT_BYTES + len(event.private or b"") for event in proven.story.events]
    )
