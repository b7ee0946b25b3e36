"""Reads of the ledger that may take long. Each has a thread, and ends once nobody waits for it."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from ledger.format.codec import Event
from ledger.store.reader import Reader
from projections.display.amounts import Progress
from projections.query.history import History

T = TypeVar("T")


class _Abandoned(Exception):
    pass


class _StoppableReader(Reader):
    """A search can pass over every plan and yield none, so only its reads can stop it."""

    def __init__(self, opened: Reader, progress: Progress) -> None:
        super().__init__(opened.home, opened.db)
        self._progress = progress

    def events(self, start: int, end: int) -> Iterator[Event]:
        self._progress(0, 0)
        return super().events(start, end)

    def stream(self, name: str, after_index: int = -1, limit: int = -1) -> list[Event]:
        self._progress(0, 0)
        return super().stream(name, after_index, limit)


async def in_thread(work: Callable[[Progress], T]) -> T:
    """Once this is cancelled, the work's next report of progress raises."""
    abandoned = threading.Event()
    result: Future[T] = Future()

    def progress(done: int, total: int) -> None:
        if abandoned.is_set():
            raise _Abandoned

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work(progress))
            except Exception as error:
                result.set_exception(error)

    # Not from a pool, whose threads hold up the exit even while they wait for a lock.
    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    finally:
        abandoned.set()


async def from_history(home: Path, ask: Callable[[History], T]) -> T:
    def work(progress: Progress) -> T:
        with closing(Reader.open(home)) as opened:
            return ask(History(_StoppableReader(opened, progress)))

    return await in_thread(work)
