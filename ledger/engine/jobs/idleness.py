"""Tells the workspace's history when an interactive run waits at its prompt.

People go on working beside an open REPL. Their changes must not count as its own, and must be saved
before an input can overwrite them. So input is typed only once the history has caught up.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from anyio import move_on_after

from ledger.engine.history.saving import mark_idle
from ledger.engine.jobs.inputs import Typist
from ledger.engine.jobs.prompts import ends_in_prompt
from ledger.engine.services import Services
from ledger.plan.plan_events import Story
from ledger.tasks import task_group

IDLE_AFTER_S = 1.0
_KEPT_BYTES = 256


class IdleWatch:
    def __init__(self, services: Services, plan_id: str, typist: Typist) -> None:
        self._services = services
        self._plan_id = plan_id
        self._typist = typist
        self._story: Story | None = None
        # The end of what it has printed since the last input.
        self._printed = b""
        self._has_news = asyncio.Event()
        self._is_over = False

    def follow(self, story: Story) -> None:
        self._story = story
        self._has_news.set()

    def see(self, printed: bytes) -> None:
        self._printed = (self._printed + printed)[-_KEPT_BYTES:]
        self._has_news.set()

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """A run that is idle when the block ends stays so for its last scan."""
        async with task_group() as tasks:
            tasks.start_soon(self._type_and_wait)
            try:
                yield
            finally:
                self._is_over = True
                self._has_news.set()

    async def _type_and_wait(self) -> None:
        while not self._is_over:
            self._has_news.clear()
            if self._story and self._typist.follow(self._story):
                self._printed = b""
            with move_on_after(IDLE_AFTER_S if ends_in_prompt(self._printed) else math.inf):
                await self._has_news.wait()
            if not self._has_news.is_set():
                await mark_idle(self._services, self._plan_id, True)
                await self._has_news.wait()
                if not self._is_over:
                    await mark_idle(self._services, self._plan_id, False)
