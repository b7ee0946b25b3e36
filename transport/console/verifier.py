"""The console's one verification of the whole ledger, which no request waits for."""

import asyncio
from pathlib import Path

from msgspec import Struct

from ledger.clock import wall_clock_ms
from ledger.errors import Problem
from ledger.text import visible
from projections.verification.verifier import verify_ledger
from transport.console.threads import in_thread


class Result(Struct, frozen=True):
    at_ms: int
    events: int
    error: str | None


class Verifier:
    def __init__(self, home: Path) -> None:
        self.result: Result | None = None
        self._home = home
        self._task: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self) -> None:
        if not self.is_running:
            self._task = asyncio.create_task(self._verify())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _verify(self) -> None:
        began_ms = wall_clock_ms()
        self.result = Result(began_ms, 0, "It did not finish. Run `term-mcp ledger verify`.")
        try:
            report = await in_thread(lambda progress: verify_ledger(self._home, progress=progress))
            events, error = report.events, report.error
        except Problem as problem:
            events, error = 0, str(problem)
        self.result = Result(began_ms, events, error and visible(error))
