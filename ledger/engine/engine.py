"""The one path: intent, plan, policy, approval, process, outcome. Every interface calls this.

    story = await engine.submit(request, by, session)  # recorded, and started if cleared
    story = await engine.follow(story, by, wait_s=45)   # through approval to its outcome

Cancelling `follow` leaves the plan as it is. To stop a plan, `act` with a Cancel.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ledger.clock import wall_clock_ms
from ledger.config.policy_file import load_operator_policy
from ledger.config.settings import Settings, check_workspace
from ledger.engine import grants, sessions
from ledger.engine.reasons import MAX_REASON_CHARACTERS, redacted_reason
from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.errors import LedgerUnavailable, NotFound, Problem, Refusal
from ledger.format.output import Output
from ledger.ids import new_id
from ledger.plan.actions import (
    Action,
    Approve,
    Caller,
    Cancel,
    Deny,
    Expire,
    Propose,
)
from ledger.plan.lifecycle import ACTIVE, CLOSED, STARTABLE, Plan
from ledger.plan.plan_events import Story
from ledger.store.transaction import Transaction

if TYPE_CHECKING:
    from ledger.engine.run import Listener
    from ledger.engine.services import Services
    from ledger.engine.supervisor import Supervisor

MAX_ACTOR_CHARACTERS = 200
_REMEMBERED_SESSIONS = 1024
# How often a waiter checks that the process running its plan is still there.
_OWNER_CHECK_S = 0.25

log = logging.getLogger(__name__)


class Engine:
    """Creating one checks the settings and the policy file. The ledger opens at first use."""

    def __init__(
        self,
        settings: Settings,
        *,
        clock: Callable[[], int] = wall_clock_ms,
        on_settled: Callable[[], None] | None = None,
    ) -> None:
        """`on_settled` runs in a thread after each checkpoint, and at the end."""
        check_workspace(settings)
        self.settings = settings
        self._operator_policy = load_operator_policy(settings)
        self._workspace = str(settings.workspace_root)
        self._clock = clock
        self._on_settled = on_settled
        self._runs: Supervisor | None = None
        self._opening = asyncio.Lock()
        self._closing = False
        self._chores: set[asyncio.Task[Any]] = set()
        self._known_sessions: set[str] = set()

    async def __aenter__(self) -> "Engine":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def toolkit(self) -> "Services":
        return (await self._open()).toolkit

    async def submit(
        self,
        request: Request,
        by: Caller,
        session: Session,
        *,
        start: bool = True,
        revise: str | None = None,
        listener: "Listener | None" = None,
    ) -> Story:
        """Record a plan, or a new version of `revise`, whatever policy says of it.

        With `start`, a plan that needs no approval starts in the same commit. A caller that is
        cancelled here never learns the plan's id, so the plan is cancelled too.
        """
        runs = await self._open()
        by = self._clean(by)
        plan_id = (await self.story(revise)).plan.id if revise else new_id()
        propose, prepared = runs.prepare(request, by, session.id)

        def record(transaction: Transaction) -> Story:
            if session.id not in self._known_sessions:
                sessions.enter(transaction, session, by, self._workspace)
            story = transaction.story(plan_id) if revise else Story(Plan(plan_id))
            return transaction.apply(story, _with_grant(transaction, propose))

        try:
            story = await runs.record(plan_id, record, prepared, by if start else None, listener)
        except asyncio.CancelledError:
            if not revise:
                self._chore(self.act(plan_id, Cancel(by, "The request was cancelled.")))
            raise
        if len(self._known_sessions) >= _REMEMBERED_SESSIONS:
            self._known_sessions.clear()
        self._known_sessions.add(session.id)
        return story

    async def follow(
        self,
        story: Story,
        by: Caller,
        wait_s: float,
        *,
        start: bool = True,
        listener: "Listener | None" = None,
    ) -> Story:
        """Carry a plan on from wherever it stands, for up to `wait_s`, and never run it twice.

        Without `start`, wait only while it is pending.
        """
        if story.plan.status in CLOSED:
            return story
        runs = await self._open()
        watcher, loop = runs.toolkit.watcher, asyncio.get_running_loop()
        deadline = loop.time() + wait_s
        watch = watcher.hold(story if runs.owns(story.plan.id) else await self.story(story.plan.id))
        try:
            while True:
                story = watch.story
                plan = story.plan
                if plan.status in CLOSED or self._closing:
                    return story
                if watch.error:
                    raise watch.error
                if plan.is_overdue(self._clock()):
                    await self.act(plan.id, Expire())
                elif not start and plan.status != "pending":
                    return story
                elif plan.status in STARTABLE and not runs.owns(plan.id):
                    await runs.start(story, self._clean(by), listener)
                elif plan.status in ACTIVE and runs.is_orphan(plan) and await runs.close_lost():
                    continue
                elif (remaining_s := deadline - loop.time()) <= 0:
                    return story
                else:
                    await watch.changed(min(remaining_s, self._next_check_s(plan)))
        finally:
            watcher.release(watch)

    async def act(self, plan_id: str, command: Action) -> Story:
        """Deny, cancel, pause, resume and the like, on any plan in the ledger."""
        toolkit = await self.toolkit()
        if isinstance(command, Deny | Cancel):
            reason = toolkit.redactor.text(command.reason)[:MAX_REASON_CHARACTERS]
            if reason and command.by.channel == "console":
                # Only the console answers for other workspaces, which have other secrets.
                reason = await asyncio.to_thread(redacted_reason, self.settings, plan_id, reason)
            command = replace(command, by=self._clean(command.by), reason=reason)
        story = await toolkit.store.transact(lambda transaction: transaction.act(plan_id, command))
        return toolkit.watcher.publish(story)

    async def approve(
        self, plan_id: str, command: Approve, remember_ms: int | None = None
    ) -> Story:
        toolkit = await self.toolkit()
        command = replace(command, by=self._clean(command.by))
        story = await toolkit.store.transact(
            lambda transaction: grants.approve(transaction, plan_id, command, remember_ms)
        )
        return toolkit.watcher.publish(story)

    async def story(self, plan_id: str) -> Story:
        """A plan of this workspace. One of any other is not found."""
        reader = (await self.toolkit()).reader
        story = reader.story(plan_id)
        if sessions.workspace_of_plan(reader, story) != self._workspace:
            raise NotFound(f"There is no plan {plan_id[:80]}. Check the id.")
        return story

    async def check_session(self, session: Session) -> None:
        reader = (await self.toolkit()).reader
        if not session.is_ours and sessions.workspace_of(reader, session.id) != self._workspace:
            raise sessions.unknown_session(session.id)

    async def output(self, story: Story) -> Output | None:
        """Live output if this process runs the plan, else the stored. None if erased or pruned."""
        runs = await self._open()
        if story.plan.status in CLOSED:
            return runs.toolkit.reader.output(story)
        return runs.live_output(story.plan.id) or runs.toolkit.reader.output(
            runs.toolkit.reader.caught_up(story)
        )

    def owns(self, plan_id: str) -> bool:
        """Whether this process is running the plan, or holding it until a slot is free."""
        return self._runs is not None and self._runs.owns(plan_id)

    async def record_receipt_read(self, plan_id: str, by: Caller, session: Session) -> None:
        store, by = (await self.toolkit()).store, self._clean(by)
        await store.transact(
            lambda transaction: sessions.record_receipt_read(
                transaction, session, by, self._workspace, plan_id
            )
        )

    async def stop(self) -> None:
        """Stop every run and record it, then release the waiters. Pending plans stay pending."""
        async with self._opening:
            if self._runs:
                await self._runs.stop_all()
            self._closing = True
        if self._runs:
            for watch in self._runs.toolkit.watcher.watches.values():
                watch.wake()

    async def close(self) -> None:
        await self.stop()
        while self._chores:
            await asyncio.wait(self._chores)
        runs, self._runs = self._runs, None
        if runs:
            runs.toolkit.store.on_signed = lambda: None
            await runs.toolkit.resources.aclose()
            if self._on_settled:
                await asyncio.to_thread(self._on_settled)

    async def _open(self) -> "Supervisor":
        if self._runs:
            return self._runs
        async with self._opening:
            if self._closing:
                raise LedgerUnavailable("term-mcp is shutting down. Nothing ran.")
            if self._runs is None:
                # A host waits for the tool list at every launch, and may never call a tool.
                from ledger.engine.services import open_toolkit
                from ledger.engine.supervisor import Supervisor

                toolkit = await open_toolkit(self.settings, self._operator_policy, self._clock)
                toolkit.store.on_signed = self._after_checkpoint
                self._runs = Supervisor(toolkit, self.settings)
            return self._runs

    def _after_checkpoint(self) -> None:
        assert self._runs
        if self._runs.has_orphans():
            self._chore(self._runs.close_lost())
        if self._on_settled:
            self._chore(asyncio.to_thread(self._on_settled))

    def _chore(self, work: Coroutine[Any, Any, Any]) -> None:
        async def attempt() -> None:
            try:
                await work
            except (Refusal, NotFound):
                log.debug("A plan had ended before it could be tidied away.")
            except Problem as problem:
                log.error("%s", problem)

        task = asyncio.create_task(attempt())
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    def _clean(self, by: Caller) -> Caller:
        assert self._runs
        return Caller(
            by.channel, self._runs.toolkit.redactor.command(by.actor)[:MAX_ACTOR_CHARACTERS]
        )

    def _next_check_s(self, plan: Plan) -> float:
        if plan.deadline_ms is not None:
            # The wall clock jumps when a laptop sleeps, so never trust it for long.
            return min(1, max(1, plan.deadline_ms - self._clock()) / 1000)
        return _OWNER_CHECK_S


def _with_grant(transaction: Transaction, propose: Propose) -> Propose:
    if propose.decision.verdict != "ask":
        return propose
    remembered = grants.find(transaction, propose.terms, propose.draft, propose.ruling)
    return replace(propose, remembered=remembered)
