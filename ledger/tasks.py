"""Patterns on top of anyio's task groups."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
from anyio.abc import SocketListener, SocketStream, TaskGroup

from ledger.errors import Problem

if sys.version_info < (3, 11):
    from exceptiongroup import BaseExceptionGroup

T = TypeVar("T")
_ACCEPT_AGAIN_S = 0.1


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises a lone error as itself, so that callers can catch it by its type.

    One fault of the ledger can reach several tasks at once, so the first Problem stands for all.
    """
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        error, *others = group.exceptions
        if others and not all(isinstance(each, Problem) for each in group.exceptions):
            raise
        raise error from error.__cause__


async def first_of(*works: Callable[[], Awaitable[T]]) -> T:
    """Run the works together. The first result or error is the answer; the rest are cancelled."""
    results: list[T] = []

    async def compete(work: Callable[[], Awaitable[T]]) -> None:
        results.append(await work())
        tasks.cancel_scope.cancel()

    async with task_group() as tasks:
        for work in works:
            tasks.start_soon(compete, work)
    return results[0]


async def serve_each(
    listener: SocketListener, serve: Callable[[SocketStream], Coroutine[Any, Any, None]]
) -> None:
    """Until it is cancelled. It then closes the listener."""
    async with listener, task_group() as tasks:
        while True:
            try:
                tasks.start_soon(serve, await listener.accept())
            except anyio.BrokenResourceError:
                # No descriptor is free. The client waits in the backlog.
                await anyio.sleep(_ACCEPT_AGAIN_S)
