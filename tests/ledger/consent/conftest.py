from contextlib import AsyncExitStack

import pytest

from ledger.engine.engine import open_engine
from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.plan.actions import Approve
from tests.ledger.samples import AGENT, PERSON

HOUR_MS = 3_600_000


class Desk:
    """An agent's server in confirm mode, and the person who answers it."""

    def __init__(self, engine):
        self.engine = engine

    async def submit(self, command, revise=None, session=None, **details):
        request, session = Request(command=command, **details), session or Session.mint()
        return await self.engine.submit(request, AGENT, session, start=False, revise=revise)

    async def is_covered(self, command, **details):
        return (await self.submit(command, **details)).plan.status == "approved"

    async def approve(self, story, *prefixes, remember_ms=HOUR_MS):
        approval = Approve(PERSON, story.plan.request.approval_id, prefixes)
        return await self.engine.act(story.plan.id, approval, remember_ms if prefixes else None)

    async def grant(self, command, *prefixes, **details):
        return await self.approve(await self.submit(command, **details), *prefixes)

    async def finish(self, story):
        return await self.engine.follow(story, AGENT, 60)


@pytest.fixture
async def desks(make_settings):
    async with AsyncExitStack() as stack:

        async def another(**variables):
            settings = make_settings(**{"APPROVAL_MODE": "confirm", **variables})
            return Desk(await stack.enter_async_context(open_engine(settings)))

        yield another


@pytest.fixture
async def desk(desks):
    return await desks()
