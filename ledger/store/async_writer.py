"""The writer behind an event loop. Transactions that arrive together share one commit."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio
from anyio import to_thread

from ledger.clock import wall_clock_ms
from ledger.errors import LedgerDamaged, LedgerUnavailable, Problem
from ledger.store.transaction import Transaction
from ledger.store.writer import Work, Writer
from ledger.tasks import task_group

# Leaves room for the commit itself within the promised second.
SIGN_AFTER_S = 0.8
QUICK_COMMIT_S = 0.002

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)


class _Batch:
    def __init__(self) -> None:
        self.works: list[Work[Any]] = []
        # For each work, what it returned or raised.
        self.results: list[Any] = []
        self.committed = asyncio.Event()


class AsyncWriter:
    """One task commits and signs, so a caller that is cancelled never interrupts either."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        # Called after each checkpoint, which is the time for work that no caller waits for.
        self.on_signed: Callable[[], None] = lambda: None
        self._batch = _Batch()
        self._wake = asyncio.Event()
        self._has_unsigned = asyncio.Event()
        self._is_signing_due = False
        self._is_closing = False
        self._damage: LedgerDamaged | None = None
        # A limiter of its own, so that a commit never queues behind other threads' work.
        self._thread = anyio.CapacityLimiter(1)

    async def transact(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Returns once the work's events are on disk. Cancelling it does not undo the work."""
        if self._damage:
            raise self._damage.with_traceback(None)
        if self._is_closing:
            raise LedgerUnavailable("term-mcp is shutting down. Nothing ran.")
        batch, position = self._batch, len(self._batch.works)
        batch.works.append(lambda transaction: work(transaction, *args, **kwargs))
        self._wake.set()
        await batch.committed.wait()
        result: T = batch.results[position]
        if isinstance(result, Exception):
            raise result
        return result

    async def commit_until_closed(self) -> None:
        with anyio.CancelScope(shield=True):
            while self._batch.works or not self._is_closing:
                if self.writer.has_unsigned and not self._is_signing_due:
                    self._has_unsigned.set()
                if self._is_signing_due:
                    await self._sign()
                elif self._batch.works:
                    batch, self._batch = self._batch, _Batch()
                    batch.results = await self._commit(batch.works)
                    batch.committed.set()
                else:
                    self._wake.clear()
                    await self._wake.wait()

    async def schedule_signing(self) -> None:
        while not self._damage:
            await self._has_unsigned.wait()
            await anyio.sleep(SIGN_AFTER_S)
            self._has_unsigned.clear()
            self._is_signing_due = True
            self._wake.set()

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()

    async def _commit(self, works: list[Work[Any]]) -> list[Any]:
        writer = self.writer
        try:
            # A lone commit on a quick disk takes less time than handing it to a thread and back.
            is_quick = len(works) == 1 and writer.last_commit_s < QUICK_COMMIT_S
            if is_quick and writer.lock.take_if_free():
                return writer.commit(works)
            return await to_thread.run_sync(writer.commit, works, limiter=self._thread)
        except Exception as error:
            if isinstance(error, Problem) or len(works) == 1:
                return [error] * len(works)
        # A bug rolled the commit back. Each work tries alone, so that it costs only its own plan.
        return [(await self._commit([work]))[0] for work in works]

    async def _sign(self) -> None:
        self._is_signing_due = False
        try:
            await to_thread.run_sync(self.writer.sign, limiter=self._thread)
        except Problem as problem:
            log.error("%s", problem)
            if isinstance(problem, LedgerDamaged):
                self._damage = problem
        else:
            self.on_signed()


@asynccontextmanager
async def open_writer(
    path: Path, clock: Callable[[], int] = wall_clock_ms
) -> AsyncIterator[AsyncWriter]:
    """At the end, what is queued is committed, and everything is signed."""
    store = AsyncWriter(await to_thread.run_sync(Writer, path, clock))
    try:
        async with task_group() as tasks:
            tasks.start_soon(store.commit_until_closed)
            tasks.start_soon(store.schedule_signing)
            try:
                yield store
            finally:
                store.close()
                tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(store.writer.close)
