"""Tells open pages that the ledger has changed, and how many requests wait for an answer.

However many pages are open, one task looks; with none open, nothing does.
"""

import logging
import math
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path

import anyio

from ledger.clock import wall_clock_ms
from ledger.engine.engine import Engine
from ledger.errors import LedgerDamaged, Problem, Refusal
from ledger.plan.actions import Expire
from ledger.plan.plan_events import Story
from ledger.store.polling import ChangePoller
from ledger.tasks import first_of
from ledger.text import original, visible
from projections.query.history import History
from transport.console.threads import from_history

LOOK_EVERY_S = 0.25
KEEP_ALIVE_S = 15
_RETRY_MS = 5000

log = logging.getLogger(__name__)


class ChangeFeed:
    def __init__(self, home: Path, engine: Engine | LedgerDamaged) -> None:
        # Grows whenever the ledger has changed, or may have while nobody looked.
        self.changes = 0
        self._home = home
        self._engine = engine
        self._pages = self._verifications = 0
        self._has_pages, self._news = anyio.Event(), anyio.Event()
        self._is_stopped = False
        # By workspace.
        self._waiting: Counter[str] = Counter()
        self._problem: str | None = None

    async def beats(self, workspace: str | None) -> AsyncGenerator[object, None]:
        self._pages += 1
        self._has_pages.set()
        try:
            while not self._is_stopped:
                news, tick = self._news, self.changes + self._verifications
                waiting = self._waiting[workspace] if workspace else self._waiting.total()
                yield {"tick": tick, "waiting": waiting, "problem": self._problem}
                with anyio.move_on_after(KEEP_ALIVE_S):
                    await news.wait()
        finally:
            self._pages -= 1

    def announce_verification(self) -> None:
        self._verifications += 1
        self._tell()

    async def run(self) -> None:
        """Until it is cancelled, which also ends every page's stream."""
        try:
            while True:
                await self._has_pages.wait()
                try:
                    # Counting goes on apart, since it may first have to index the whole ledger.
                    await first_of(self._look_while_pages_are_open, self._keep_count)
                except Exception:
                    log.exception("The console could not follow the ledger.")
                    await anyio.sleep(_RETRY_MS / 1000)
                if not self._pages:
                    self._has_pages = anyio.Event()
        finally:
            self._is_stopped = True
            self._tell()

    async def _look_while_pages_are_open(self) -> None:
        known = object()
        async with aclosing(ChangePoller(self._home, LOOK_EVERY_S)) as poller:
            while self._pages:
                try:
                    version = await poller.next_version()
                except Problem as problem:
                    version = str(problem)
                    self._report(self._waiting, problem)
                if known != version:
                    known, self.changes = version, self.changes + 1
                    self._tell()

    async def _keep_count(self) -> None:
        while True:
            counted, valid_until_ms = self.changes, await self._count()
            while counted == self.changes and wall_clock_ms() < valid_until_ms:
                with anyio.move_on_after(LOOK_EVERY_S):
                    await self._news.wait()

    async def _count(self) -> float:
        """Returns when the count goes out of date, even if nothing is appended."""
        if isinstance(self._engine, LedgerDamaged):
            self._report(self._waiting, self._engine)
            return math.inf
        try:
            stories = await from_history(self._home, History.with_deadline)
            now_ms = wall_clock_ms()
            standing = [story for story in stories if not story.plan.is_overdue(now_ms)]
            pending = (story for story in standing if story.plan.awaited)
            self._report(Counter(map(_workspace, pending)), None)
            for story in stories:
                if story.plan.is_overdue(now_ms):
                    with suppress(Refusal):
                        await self._engine.act(story.plan.id, Expire())
        except Problem as problem:
            self._report(self._waiting, problem)
            return wall_clock_ms() + _RETRY_MS
        return min((story.plan.deadline_ms or math.inf for story in standing), default=math.inf)

    def _report(self, waiting: Counter[str], problem: Problem | None) -> None:
        report = (waiting, visible(str(problem)) if problem else None)
        if report != (self._waiting, self._problem):
            self._waiting, self._problem = report
            self._tell()

    def _tell(self) -> None:
        self._news.set()
        self._news = anyio.Event()


def _workspace(story: Story) -> str:
    draft = story.private(story.plan.terms)
    return original(draft.workspace) if draft else ""
