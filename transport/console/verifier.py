"""The console's one verification of the whole ledger, which no request waits for."""

import logging
from pathlib import Path

import anyio
from msgspec import Struct

from ledger.clock import wall_clock_ms
from ledger.errors import Problem
from ledger.text import visible
from projections.verification.verifier import verify_ledger
from transport.console.change_feed import ChangeFeed
from transport.console.threads import in_thread

log = logging.getLogger(__name__)


class Result(Struct, frozen=True):
    at_ms: int
    took_ms: int
    events: int
    error: str | None


class Verifier:
    def __init__(self, home: Path, feed: ChangeFeed) -> None:
        self.result: Result | None = None
        self.is_running = False
        self._home = home
        self._feed = feed
        self._is_wanted = anyio.Event()
        self._verified_changes = 0

    @property
    def is_current(self) -> bool:
        """False once anything was committed, since an edit looks the same as an append."""
        return not self.is_running and self._verified_changes == self._feed.changes

    def start(self) -> None:
        """One that is under way may have passed a recent change, so another follows it."""
        self.is_running = True
        self._is_wanted.set()

    async def run(self) -> None:
        while True:
            await self._is_wanted.wait()
            self._is_wanted, self._verified_changes = anyio.Event(), self._feed.changes
            self.result = await self._verify()
            self.is_running = self._is_wanted.is_set()
            self._feed.announce_verification()

    async def _verify(self) -> Result:
        began_ms = wall_clock_ms()
        try:
            report = await in_thread(lambda progress: verify_ledger(self._home, progress=progress))
            events, error = report.events, report.error
        except Problem as problem:
            events, error = 0, str(problem)
        except Exception:
            # A fault in the verifier must not take the server's runs down with it.
            log.exception("Verification did not finish.")
            events, error = 0, "It did not finish. Run `term-mcp ledger verify`."
        return Result(began_ms, wall_clock_ms() - began_ms, events, error and visible(error))
