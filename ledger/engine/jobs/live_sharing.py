"""The owner's side of `ledger.store.live_output`."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import anyio
import msgspec
from anyio.abc import SocketStream, TaskGroup

from ledger.errors import Problem
from ledger.format.output import Output
from ledger.store.live_output import PATIENCE_S, REQUEST, socket_address
from ledger.store.reader import Reader
from ledger.tasks import serve_each

# Most commands have ended by then, and so pay for no more than a timer.
SHARE_AFTER_S = 0.1

log = logging.getLogger(__name__)


@contextmanager
def sharing_output(
    tasks: TaskGroup, reader: Reader, plan_id: str, output: Callable[[], Output]
) -> Iterator[None]:
    scopes: list[anyio.CancelScope] = []

    def current() -> Output:
        return output()

    def begin() -> None:
        scopes.append(anyio.CancelScope())
        tasks.start_soon(_serve, scopes[0], reader, plan_id, current, name="live output")

    timer = asyncio.get_running_loop().call_later(SHARE_AFTER_S, begin)
    try:
        yield
    finally:
        timer.cancel()
        for scope in scopes:
            scope.cancel()
        # The cancellation leaves a reference cycle, which must not keep the output in memory.
        output = Output


async def _serve(
    scope: anyio.CancelScope, reader: Reader, plan_id: str, output: Callable[[], Output]
) -> None:
    home = reader.home
    try:
        home.live.mkdir(mode=0o700, exist_ok=True)
        _clear_dead_sockets(reader)
        with socket_address(home, plan_id) as address, anyio.CancelScope(shield=True):
            listener = await anyio.create_unix_listener(address)
        with scope:
            await serve_each(listener, partial(_answer, output))
    except Exception as error:
        # The run matters more than those who watch it.
        is_bug = not isinstance(error, OSError | sqlite3.Error | Problem)
        log.warning("Plan %s has no live output elsewhere: %s", plan_id, error, exc_info=is_bug)
    finally:
        with suppress(OSError):
            (home.live / plan_id).unlink()


def _clear_dead_sockets(reader: Reader) -> None:
    """A run's start is on record before its socket exists, so the sockets are listed first."""
    names = set(os.listdir(reader.home.live))
    for name in names - {start.public.stream for start in reader.running()}:
        (reader.home.live / name).unlink(missing_ok=True)


async def _answer(output: Callable[[], Output], asker: SocketStream) -> None:
    async with asker:
        with (
            anyio.move_on_after(PATIENCE_S),
            suppress(anyio.EndOfStream, anyio.BrokenResourceError),
        ):
            if len(request := await asker.receive(REQUEST.size)) == REQUEST.size:
                await asker.send(msgspec.msgpack.encode(output().since(REQUEST.unpack(request))))
