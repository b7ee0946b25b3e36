"""Tells open pages that the ledger has changed, and how many requests wait for an answer.

However many pages are open, one task looks; with none open, nothing does.
"""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import suppress

from ledger.clock import wall_clock_ms
from ledger.engine.engine import Engine
from ledger.errors import Problem, Refusal
from ledger.plan.actions import Expire
from ledger.plan.plan_events import Story
from ledger.store.polling import ChangePoller
from ledger.text import original, visible
from projections.query.history import History
from transport.console.threads import from_history

LOOK_EVERY_S = 0.25
KEEP_ALIVE_S = 15
_RETRY_MS = 5000


class ChangeFeed:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._listeners: set[asyncio.Event] = set()
        self._looking: asyncio.Task[None] | None = None
        self._is_stopped = False
        self._tick = 0
        # By workspace.
        self._waiting: Counter[str] = Counter()
        self._problem: str | None = None
        # When the count goes out of date, even if nothing is appended.
        self._recount_at_ms: float = 0

    async def beats(self, workspace: str | None) -> AsyncGenerator[object, None]:
        changed = asyncio.Event()
        self._listeners.add(changed)
        if self._looking is None or self._looking.done():
            self._recount_at_ms = 0
            self._looking = asyncio.create_task(self._look())
        try:
            while not self._is_stopped:
                changed.clear()
                waiting = self._waiting[workspace] if workspace else self._waiting.total()
                yield {"tick": self._tick, "waiting": waiting, "problem": self._problem}
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(changed.wait(), KEEP_ALIVE_S)
        finally:
            self._listeners.discard(changed)

    async def stop(self) -> None:
        self._is_stopped = True
        self._tell()
        if self._looking:
            self._looking.cancel()
            await asyncio.wait([self._looking])

    async def _look(self) -> None:
        poller = ChangePoller(self._engine.settings.term_mcp_home, LOOK_EVERY_S)
        version = None
        counting: asyncio.Task[None] | None = None
        try:
            while self._listeners:
                # Apart from the ticks, since the first count may have to index the whole ledger.
                if wall_clock_ms() >= self._recount_at_ms and (not counting or counting.done()):
                    self._recount_at_ms = math.inf
                    counting = asyncio.create_task(self._count())
                try:
                    version, before = await poller.next_version(), version
                except Problem as problem:
                    self._report(self._waiting, problem)
                else:
                    if version != before:
                        self._tick += 1
                        self._recount_at_ms = 0
                        self._tell()
        finally:
            if counting:
                counting.cancel()
            await poller.aclose()

    async def _count(self) -> None:
        home = self._engine.settings.term_mcp_home
        try:
            stories = await from_history(home, History.with_deadline)
            now_ms = wall_clock_ms()
            standing = [story for story in stories if not story.plan.is_overdue(now_ms)]
            pending = (story for story in standing if story.plan.status == "pending")
            self._report(Counter(map(_workspace, pending)), None)
            deadlines = [story.plan.deadline_ms or math.inf for story in standing]
            for story in stories:
                if story.plan.is_overdue(now_ms):
                    with suppress(Refusal):
                        await self._engine.act(story.plan.id, Expire())
        except Problem as problem:
            self._report(self._waiting, problem)
            deadlines = [wall_clock_ms() + _RETRY_MS]
        self._recount_at_ms = min([self._recount_at_ms, *deadlines])

    def _report(self, waiting: Counter[str], problem: Problem | None) -> None:
        report = (waiting, visible(str(problem)) if problem else None)
        if report != (self._waiting, self._problem):
            self._waiting, self._problem = report
            self._tell()

    def _tell(self) -> None:
        for listener in self._listeners:
            listener.set()


def _workspace(story: Story) -> str:
    draft = story.private(story.plan.terms)
    return original(draft.workspace) if draft else ""
