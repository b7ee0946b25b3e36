"""Runs a command's asynchronous work."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import uvloop

from ledger.config.settings import Settings

T = TypeVar("T")


def run(main: Callable[[asyncio.Event], Awaitable[T]], settings: Settings) -> T:
    """`main` gets an event that SIGINT, SIGTERM and SIGHUP set, so that it can end in order."""
    logging.basicConfig(level=settings.log_level, format="term-mcp: %(levelname)s %(message)s")
    # At DEBUG it would log each statement's arguments.
    logging.getLogger("aiosqlite").setLevel(logging.WARNING)

    async def until_done() -> T:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        return await main(stop)

    return uvloop.run(until_done())
