"""Several engines on one ledger, with restarts, against a model of what may happen."""

import asyncio
import shutil
from contextlib import ExitStack, closing, suppress

from anyio.from_thread import start_blocking_portal
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)
from msgspec import Struct

from ledger.engine.engine import open_engine
from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.errors import Refusal
from ledger.plan.actions import Approve, Cancel, Deny
from ledger.store.reader import Reader
from projections.query.history import History
from projections.verification.verifier import verify_ledger
from tests.ledger.samples import AGENT, APPROVAL_TIMEOUT_MS, PERSON

ENGINES = 3
an_engine = st.integers(0, ENGINES - 1)


class Expected(Struct):
    plan_id: str
    session: Session
    # One for each version; a version's command writes its own number to the log.
    approval_ids: list[str]
    number: int
    deadline_ms: int
    status: str = "pending"


class Engines(RuleBasedStateMachine):
    plans = Bundle("plans")

    def __init__(self, engine_settings):
        super().__init__()
        self.settings = engine_settings
        shutil.rmtree(engine_settings.term_mcp_home, ignore_errors=True)
        self.log = engine_settings.workspace_root / "log"
        self.log.write_text("")
        self.opened = ExitStack()
        self.portal = self.opened.enter_context(start_blocking_portal())
        self.now_ms = 1_800_000_000_000
        self.holders = [self.opened.enter_context(ExitStack()) for _ in range(ENGINES)]
        self.engines = [self.new_engine(number) for number in range(ENGINES)]
        self.model, self.ran, self.numbers = [], [], iter(range(1000))

    def new_engine(self, number):
        opening = open_engine(self.settings, clock=lambda: self.now_ms)
        return self.holders[number].enter_context(self.portal.wrap_async_context_manager(opening))

    def wait(self, call):
        return self.portal.call(lambda: call)

    def status(self, plan):
        is_overdue = plan.status in ("pending", "approved") and self.now_ms >= plan.deadline_ms
        return "expired" if is_overdue else plan.status

    def accepts(self, call):
        with suppress(Refusal):
            return self.wait(call)
        return None

    def propose(self, engine, session, revise=None):
        number = next(self.numbers)
        request = Request(command=f"echo {number} >> log")
        return number, self.accepts(
            self.engines[engine].submit(request, AGENT, session, revise=revise)
        )

    @rule(target=plans, engine=an_engine)
    def plan(self, engine):
        session = Session.mint()
        number, story = self.propose(engine, session)
        ids, deadline_ms = [story.plan.request.approval_id], self.now_ms + APPROVAL_TIMEOUT_MS
        self.model.append(Expected(story.plan.id, session, ids, number, deadline_ms))
        return self.model[-1]

    @rule(plan=plans, engine=an_engine)
    def revise(self, plan, engine):
        number, story = self.propose(engine, plan.session, plan.plan_id)
        assert bool(story) == (self.status(plan) in ("pending", "approved"))
        if story:
            plan.approval_ids.append(story.plan.request.approval_id)
            plan.number, plan.status = number, "pending"
            plan.deadline_ms = self.now_ms + APPROVAL_TIMEOUT_MS

    @rule(
        plan=plans, engine=an_engine, newest=st.booleans(), answer=st.sampled_from([Approve, Deny])
    )
    def answer(self, plan, engine, newest, answer):
        approval_id = plan.approval_ids[-1 if newest else 0]
        story = self.accepts(self.engines[engine].act(plan.plan_id, answer(PERSON, approval_id)))
        assert bool(story) == (
            self.status(plan) == "pending" and approval_id == plan.approval_ids[-1]
        )
        if story:
            plan.status = "approved" if answer is Approve else "denied"
            plan.deadline_ms = self.now_ms + APPROVAL_TIMEOUT_MS

    @rule(plan=plans, engine=an_engine)
    def cancel(self, plan, engine):
        story = self.accepts(self.engines[engine].act(plan.plan_id, Cancel(PERSON)))
        assert bool(story) == (self.status(plan) in ("pending", "approved"))
        if story:
            plan.status = "cancelled"

    @rule(plan=plans, approve_first=st.booleans())
    def all_engines_try_to_run(self, plan, approve_first):
        if approve_first:
            self.answer(plan, 0, True, Approve)
        if self.status(plan) == "approved":
            plan.status = "succeeded"
            self.ran.append(str(plan.number))
        wait_s = 0 if self.status(plan) == "pending" else 60

        async def attempt(engine):
            return (
                await engine.follow(await engine.story(plan.plan_id), AGENT, wait_s)
            ).plan.status

        async def race():
            return await asyncio.gather(*map(attempt, self.engines))

        assert self.wait(race()) == [self.status(plan)] * ENGINES

    @rule(engine=an_engine)
    def restart(self, engine):
        self.holders[engine].close()
        self.engines[engine] = self.new_engine(engine)

    @rule(share=st.sampled_from([0.25, 0.5, 1]))
    def time_passes(self, share):
        self.now_ms += round(APPROVAL_TIMEOUT_MS * share)

    @rule()
    def delete_the_projections(self):
        (self.settings.term_mcp_home / "projections.db").unlink(missing_ok=True)

    @invariant()
    def only_approved_versions_ran_and_each_once(self):
        assert self.log.read_text().split() == self.ran

    @invariant()
    def the_queue_is_the_fold_of_the_events(self):
        with closing(Reader.open(self.settings.term_mcp_home)) as reader:
            queue = [story.plan.request.approval_id for story in History(reader).queue(self.now_ms)]
        assert queue == [p.approval_ids[-1] for p in self.model if self.status(p) == "pending"]

    def teardown(self):
        self.opened.close()
        assert not self.model or verify_ledger(self.settings.term_mcp_home).ok


def test_engines_share_a_ledger(make_settings):
    engine_settings = make_settings(APPROVAL_MODE="confirm", SANDBOX="off")
    run_state_machine_as_test(
        lambda: Engines(engine_settings), settings=settings(max_examples=20, stateful_step_count=40)
    )
