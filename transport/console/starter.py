"""Starts the plans that were sent with Run, once they are approved, wherever that happens."""

import logging
import math

import anyio

from ledger.engine.engine import Engine
from ledger.errors import Problem
from ledger.plan.actions import Caller
from ledger.plan.plan_events import Story
from ledger.tasks import task_group

log = logging.getLogger(__name__)


class ApprovedRunStarter:
    def __init__(self) -> None:
        self._plan_ids: set[str] = set()
        self._send, self._receive = anyio.create_memory_object_stream[tuple[Engine, Story, Caller]](
            math.inf
        )

    def start_when_approved(self, engine: Engine, story: Story, by: Caller) -> None:
        self._plan_ids.add(story.plan.id)
        self._send.send_nowait((engine, story, by))

    def will_start(self, plan_id: str) -> bool:
        return plan_id in self._plan_ids

    async def run(self) -> None:
        with self._send, self._receive:
            async with task_group() as tasks:
                async for waiting in self._receive:
                    tasks.start_soon(self._carry_on, *waiting)

    async def _carry_on(self, engine: Engine, story: Story, by: Caller) -> None:
        try:
            answered = await engine.follow(story, by, math.inf, start=False)
            # Run was pressed for this version. A revision is its author's to start.
            if answered.plan.version == story.plan.version:
                await engine.follow(answered, by, 0)
        except Exception as error:
            # One plan's fault must not end the server.
            log.error("Plan %s: %s", story.plan.id, error, exc_info=not isinstance(error, Problem))
        finally:
            self._plan_ids.discard(story.plan.id)
