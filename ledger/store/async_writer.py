"""The writer behind an event loop. Concurrent appends share one commit."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite

from ledger.clock import wall_clock_ms
from ledger.errors import LedgerDamaged, LedgerUnavailable, Problem
from ledger.store.writer import Work, Writer

# Leaves room for the commit itself within the promised second.
SIGN_AFTER_S = 0.8
QUICK_COMMIT_S = 0.002

T = TypeVar("T")
log = logging.getLogger(__name__)


class _Connection(aiosqlite.Connection):
    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Run a whole transaction in one hop to the connection's thread, not one a statement."""
        result: T = await self._execute(function, *arguments)  # type: ignore[no-untyped-call]
        return result


class AsyncWriter:
    def __init__(self, connection: _Connection, writer: Writer) -> None:
        self.writer = writer
        # Called after each checkpoint, which is the time for work that is off the hot path.
        self.on_signed: Callable[[], None] = lambda: None
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._queue: list[tuple[Work[Any], asyncio.Future[Any]]] = []
        self._draining: asyncio.Task[None] | None = None
        self._sign_timer: asyncio.TimerHandle | None = None
        self._signing_due = False
        self._fatal: Problem | None = None
        self._schedule_signing()

    @classmethod
    async def open(cls, path: Path, clock: Callable[[], int] = wall_clock_ms) -> "AsyncWriter":
        writers: list[Writer] = []

        def connector() -> sqlite3.Connection:
            writers.append(Writer(path, clock))
            return writers[0].reader.db

        connection = _Connection(connector, iter_chunk_size=64)
        await connection
        return cls(connection, writers[0])

    def transact(self, work: Work[T]) -> "asyncio.Future[T]":
        """Resolves once the work's events are on disk. Cancelling it does not undo the work."""
        if self._fatal:
            raise self._fatal.with_traceback(None)
        future: asyncio.Future[T] = self._loop.create_future()
        self._queue.append((work, future))
        self._wake()
        return future

    async def transact_alone(self, work: Work[T]) -> T:
        """For a caller that knows of nobody else whom the event loop should be serving.

        Where the lock is free and the disk is quick, this commits on the loop's own thread: the
        hop to the other and back would cost a third as much as the commit.
        """
        writer = self.writer
        is_quick = writer.last_commit_s < QUICK_COMMIT_S
        if self._draining or self._fatal or not (is_quick and writer.lock.take_if_free()):
            return await self.transact(work)
        try:
            return writer.transact(work)
        finally:
            self._schedule_signing()

    async def close(self) -> None:
        self._fatal = self._fatal or LedgerUnavailable("term-mcp is shutting down. Nothing ran.")
        while self._draining:
            await self._draining
        if self._sign_timer:
            self._sign_timer.cancel()
        try:
            await self._connection.call(self.writer.close)
        finally:
            await self._connection.close()

    def _wake(self) -> None:
        self._draining = self._draining or self._loop.create_task(self._drain())

    async def _drain(self) -> None:
        try:
            while self._queue or self._signing_due:
                if self._queue:
                    batch, self._queue = self._queue, []
                    await self._commit(batch)
                if self._signing_due:
                    await self._sign()
        finally:
            self._draining = None
        self._schedule_signing()

    async def _commit(self, batch: list[tuple[Work[Any], "asyncio.Future[Any]"]]) -> None:
        try:
            results = await self._connection.call(self.writer.commit, [work for work, _ in batch])
        except Problem as problem:
            results = [problem] * len(batch)
        except Exception as bug:
            # The commit was rolled back. Each work tries alone, so that one bug costs one plan.
            if len(batch) > 1:
                for one in batch:
                    await self._commit([one])
                return
            results = [bug]
        for (_, future), result in zip(batch, results, strict=True):
            if future.cancelled():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
        self._schedule_signing()

    def _schedule_signing(self) -> None:
        if self.writer.has_unsigned and not self._sign_timer and not self._fatal:
            self._sign_timer = self._loop.call_later(SIGN_AFTER_S, self._time_to_sign)

    def _time_to_sign(self) -> None:
        self._signing_due = True
        self._wake()

    async def _sign(self) -> None:
        self._signing_due, self._sign_timer = False, None
        try:
            await self._connection.call(self.writer.sign)
        except Problem as problem:
            log.error("%s", problem)
            if isinstance(problem, LedgerDamaged):
                self._fatal = problem
        else:
            self.on_signed()
