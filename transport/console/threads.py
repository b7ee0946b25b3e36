"""Reads of the ledger that may take long. Each has a thread, and ends once nobody waits for it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import anyio
from anyio import from_thread, to_thread

from ledger.format.codec import Event
from ledger.store.reader import Reader, reading
from projections.display.amounts import Progress
from projections.query.history import History

T = TypeVar("T")


class _StoppableReader(Reader):
    """A search can pass over every plan and yield none, so only its reads can stop it."""

    def events(self, start: int, end: int) -> Iterator[Event]:
        from_thread.check_cancelled()
        return super().events(start, end)

    def stream(self, name: str, after_index: int = -1, limit: int = -1) -> list[Event]:
        from_thread.check_cancelled()
        return super().stream(name, after_index, limit)


async def in_thread(work: Callable[[Progress], T]) -> T:
    """Once this is cancelled, the work's next report of progress raises."""

    def progress(done: int, total: int) -> None:
        from_thread.check_cancelled()

    # With a limiter of its own, slow searches cannot use up the threads that the engine needs.
    limiter = anyio.CapacityLimiter(1)
    return await to_thread.run_sync(work, progress, abandon_on_cancel=True, limiter=limiter)


async def from_history(home: Path, ask: Callable[[History], T]) -> T:
    def work(progress: Progress) -> T:
        with reading(home) as opened:
            return ask(History(_StoppableReader(opened.home, opened.db)))

    return await in_thread(work)
