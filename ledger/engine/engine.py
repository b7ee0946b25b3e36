"""The one path, which every interface calls: intent, plan, policy, approval, process, outcome.

    async with open_engine(settings) as engine:
        story = await engine.submit(request, by, session)  # recorded, and started if cleared
        story = await engine.follow(story, by, wait_s=45)  # through approval to its outcome

`submit`, `follow` and `_run` below are that path, in order. A run has a task of its own, so no
caller's cancellation can come between a start on disk and the outcome that closes it. Cancelling
`follow` leaves the plan as it is; to stop a plan, `act` with a Cancel.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from ledger.clock import wall_clock_ms
from ledger.config.settings import Settings
from ledger.engine import answers, grants, records, sessions
from ledger.engine.history import edits
from ledger.engine.history.saving import HistoryUpkeep
from ledger.engine.history.undo import Ending, record_ending
from ledger.engine.jobs import inputs
from ledger.engine.jobs.live_sharing import sharing_output
from ledger.engine.outcome.output import Listener
from ledger.engine.planning import Planning, StalePlan
from ledger.engine.records import Recorder, Submission
from ledger.engine.request import Request
from ledger.engine.services import Services, open_services
from ledger.engine.sessions import Session
from ledger.engine.supervisor import Launch, Supervisor
from ledger.errors import LedgerUnavailable, NotFound, Problem, Refusal
from ledger.format.events import QuestionAsked
from ledger.format.output import Output
from ledger.ids import new_id
from ledger.plan.actions import Caller, Cancel, Expire
from ledger.plan.lifecycle import ACTIVE, CLOSED, STARTABLE, Plan
from ledger.plan.plan_events import Story
from ledger.redaction.redactor import Redactor
from ledger.store.live_output import read_live_output
from ledger.tasks import task_group

# How often a waiter checks that the process running its plan is still there.
_OWNER_CHECK_S = 0.25
_OUTCOME_RETRY_DELAYS_S = (0.05, 0.25, 1.0)

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, services: Services, tasks: TaskGroup) -> None:
        self.id = services.engine_id
        self.settings = services.settings
        self.sandbox_level = services.sandbox.level
        # A read-only view of the ledger, for projections.
        self.reader = services.reader
        self._services = services
        self._store, self._watcher = services.store, services.watcher
        self._planning = Planning(services)
        self._recorder = Recorder(services)
        self._supervisor = Supervisor(services)
        self._upkeep = HistoryUpkeep(services)
        self._tasks = tasks
        self._workspace = str(services.settings.workspace_root)
        self._is_stopped = False

    async def submit(
        self,
        request: Request,
        by: Caller,
        session: Session,
        *,
        start: bool = True,
        revise: str | None = None,
        listener: Listener | None = None,
    ) -> Story:
        """Intent, plan and policy: record a plan, or a new version of `revise`, even if blocked.

        With `start`, a plan that needs no approval starts in the same commit. A caller that is
        cancelled here never learns the plan's id, so the plan is cancelled too.
        """
        by = self._redacted(by)
        plan_id = (await self.story(revise)).plan.id if revise else new_id()
        if request.undo:
            # It may name a run whose server has died, and whose changes nobody has recorded yet.
            await self._close_any_orphans()
            await self._upkeep.record_lost_changes()
        propose, runnable = self._planning.judge(request, by, session.id)
        submission = Submission(plan_id, bool(revise), session, propose)
        is_cleared = propose.decision.verdict == "run" and not self.owns(plan_id)
        try:
            if start and is_cleared and self._supervisor.has_room(runnable):
                story = await self._launch(Launch(submission, runnable, by, listener)).started()
            else:
                story = await self._store.transact(self._recorder.propose, submission)
                if propose.draft.redacted and story.plan.end is None:
                    self._planning.keep_unredacted(story.plan, request)
        except anyio.get_cancelled_exc_class():
            if not revise:
                self._tidy(partial(self._withdraw, plan_id, by))
            raise
        self._recorder.note_committed(submission)
        self._services.notifier.tell(story)
        return self._watcher.publish(story)

    async def follow(
        self,
        story: Story,
        by: Caller,
        wait_s: float,
        *,
        start: bool = True,
        until_asked: bool = False,
        listener: Listener | None = None,
    ) -> Story:
        """Approval and start: carry a plan on for up to `wait_s`, and never run it twice.

        Without `start`, wait only while it is pending, or while its run's present question is open.
        With `until_asked`, stop waiting when its run has a question for a person.
        """
        if story.plan.status in CLOSED:
            return story
        deadline, question = anyio.current_time() + wait_s, story.plan.question
        if not self.owns(story.plan.id):
            story = await self.story(story.plan.id)
        with self._watcher.watch(story) as watch:
            while True:
                story, plan = watch.story, watch.story.plan
                if plan.status in CLOSED or self._is_stopped:
                    return story
                if watch.error:
                    raise watch.error
                if plan.is_overdue(self._services.clock()):
                    await self.act(plan.id, Expire())
                elif _ends_wait(plan, question, start=start, until_asked=until_asked):
                    return story
                elif plan.status in STARTABLE and not self.owns(plan.id):
                    await self._start_recorded(story, self._redacted(by), listener)
                elif self._is_orphan(plan) and await self._supervisor.close_orphans():
                    continue
                elif (remaining_s := deadline - anyio.current_time()) <= 0:
                    return story
                else:
                    await watch.changed(min(remaining_s, self._next_check_s(plan)))

    async def _run(self, launch: Launch) -> None:
        """Process and outcome. The start is on disk before the process exists."""
        async with self._supervisor.slots[launch.is_job]:
            if isinstance(launch.what, Plan) and self._supervisor.is_stopping:
                launch.report_start(await self.story(launch.plan_id))
                return
            story, is_ours = await self._store.transact(
                self._recorder.start, launch.what, launch.by
            )
            launch.report_start(self._watcher.publish(story))
            if not is_ours:
                return
            self._planning.forget_unredacted(story.plan)
            with (
                self._supervisor.steering(launch, story) as run,
                sharing_output(self._tasks, self.reader, launch.plan_id, run.output),
            ):
                # Around a run that may write, this also saves the files and finds what changed.
                ending = await run.execute()
                # Nobody hears the outcome before it is on disk.
                self._watcher.publish(await self._record_outcome(launch.plan_id, ending))
        if launch.runnable.script.decision.writes:
            self._keep_up()

    async def act(
        self, plan_id: str, answer: answers.Answer, remember_ms: int | None = None
    ) -> Story:
        """Approve, deny, cancel, pause or resume a plan of any workspace in the ledger."""
        redactor, reader = self._services.redactor, self.reader
        if sessions.workspace_of_plan(reader, reader.story(plan_id)) != self._workspace:
            redactor = answers.redactor_for_plan(self.settings, reader, plan_id)
        redactor.refresh()
        answer = answers.redacted_answer(answer, redactor)
        story = await self._store.transact(answers.record, plan_id, answer, remember_ms)
        return self._watcher.publish(story)

    async def type_into(self, story: Story, keys: inputs.Keys, by: Caller) -> Story:
        """Record an input, or the question whether to allow it. The run's owner then types it."""
        plan_id, redactor = story.plan.id, self._services.redactor
        inputs.check_takes_input(story.plan, self.settings)
        printed, typist = await self.output(story) or Output(), self._supervisor.typist(plan_id)
        offer = inputs.offer(keys, self._redacted(by), printed, redactor, typist)
        story = await self._store.transact(inputs.record, plan_id, offer, self.settings)
        self._services.notifier.tell(story)
        return self._watcher.publish(story)

    def is_asked_for_secret(self, plan_id: str) -> bool:
        """Whether the terminal of a run in this process is reading a password."""
        typist = self._supervisor.typist(plan_id)
        return typist is not None and typist.is_asked_for_secret

    def is_preparing(self, plan_id: str) -> bool:
        """Whether an interactive run in this process still saves files or starts its sandbox."""
        typist = self._supervisor.typist(plan_id)
        return typist is not None and not typist.has_process

    async def revoke(self, grant_id: str, by: Caller) -> None:
        await self._store.transact(grants.revoke, grant_id, self._redacted(by))

    async def story(self, plan_id: str) -> Story:
        """A plan of this workspace. One of any other is not found."""
        story = self.reader.story(plan_id)
        if sessions.workspace_of_plan(self.reader, story) != self._workspace:
            raise NotFound(f"There is no plan {plan_id[:80]}. Check the id.")
        return story

    async def output(self, story: Story) -> Output | None:
        """Live output, whichever process runs the plan, or the stored. None if erased or pruned."""
        if story.plan.status in CLOSED:
            return self.reader.output(story)
        live = self._supervisor.live_output(story.plan.id)
        if live is None and story.plan.status in ACTIVE:
            live = await to_thread.run_sync(read_live_output, self.reader.home, story.plan.id)
        return live or self.reader.output(self.reader.caught_up(story))

    def live_notes(self, plan_id: str) -> list[str]:
        """What the outcome of a run in this process would explain, if it ended now."""
        return self._supervisor.live_notes(plan_id)

    def owns(self, plan_id: str) -> bool:
        """Whether this process is running the plan, or holding it until a slot is free."""
        return self._supervisor.owns(plan_id)

    def check_session(self, session: Session) -> None:
        if (
            not session.is_ours
            and sessions.workspace_of(self.reader, session.id) != self._workspace
        ):
            raise sessions.unknown_session(session.id)

    async def record_receipt_read(self, plan_id: str, by: Caller, session: Session) -> None:
        await self._store.transact(
            sessions.record_receipt_read, session, self._redacted(by), self._workspace, plan_id
        )

    async def note_edit(self, edit: edits.Edit) -> None:
        """Save the files that a host is about to edit, or record what it has made of them."""
        self._services.redactor.refresh()
        if due := await to_thread.run_sync(edits.save_edit, self._services.tracker, edit):
            await self._store.transact(edits.record_edit, edit, self._workspace, due)

    def redactor(self) -> Redactor:
        """Brought up to date. It also remembers the secrets of files that have since gone."""
        self._services.redactor.refresh()
        return self._services.redactor

    async def stop(self) -> None:
        """Stop every run and record it, then release the waiters. Pending plans stay pending."""
        await self._supervisor.stop_all()
        self._keep_up()
        self._is_stopped = True
        for watch in self._watcher.watches.values():
            watch.wake()

    def save_ahead(self) -> None:
        """For a server: begin the first save now, so that the first write need not wait for it."""
        if self.settings.approval_mode != "inspect":
            self._services.sandbox.expect_writes()
            self._tidy(partial(self._upkeep.save_ahead, lambda: self._supervisor.is_stopping))

    def after_checkpoint(self, on_settled: Callable[[], None] | None) -> None:
        # A signature can finish during the shutdown, when the reader is already closed.
        if self._is_stopped:
            return
        # This runs in the task that commits, which must outlive a read that fails.
        self._tidy(self._close_any_orphans)
        if on_settled:
            self._tidy(partial(to_thread.run_sync, on_settled))
        self._keep_up()

    async def _close_any_orphans(self) -> None:
        if self._supervisor.has_orphans():
            await self._supervisor.close_orphans()

    def _keep_up(self) -> None:
        if self._upkeep.take_turn():
            self._tidy(self._upkeep.keep_up)

    async def _start_recorded(self, story: Story, by: Caller, listener: Listener | None) -> None:
        """Start a plan that was recorded earlier: now, or in its turn if every slot is taken."""
        plan = story.plan
        if self._supervisor.is_stopping:
            raise LedgerUnavailable("term-mcp is shutting down. The plan has not started.")
        try:
            runnable = self._planning.judge_again(story)
        except StalePlan as stale:
            if not self._may_start_elsewhere(plan):
                cancel = Cancel(by, stale.reason)
                self._watcher.publish(await self._store.transact(records.close_stale, plan, cancel))
            raise
        must_wait = not self._supervisor.has_room(runnable)
        launch = self._launch(Launch(plan, runnable, by, listener))
        if must_wait:
            # From here on, a failure reaches whoever follows the plan through its watch.
            launch.report_start(story)
        await launch.started()

    def _launch(self, launch: Launch) -> Launch:
        self._supervisor.add(launch)
        self._tasks.start_soon(self._run_to_its_end, launch, name="run")
        return launch

    async def _run_to_its_end(self, launch: Launch) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await self._run(launch)
        except Exception as error:
            if not launch.report_start(error):
                is_bug = not isinstance(error, Problem)
                log.error("Plan %s: %s", launch.plan_id, error, exc_info=is_bug)
                if watch := self._watcher.watches.get(launch.plan_id):
                    watch.fail(error)
        finally:
            self._supervisor.remove(launch)

    async def _record_outcome(self, plan_id: str, ending: Ending) -> Story:
        delays_s = iter(_OUTCOME_RETRY_DELAYS_S)
        while True:
            try:
                return await self._store.transact(record_ending, plan_id, ending)
            except LedgerUnavailable as error:
                if (delay_s := next(delays_s, None)) is None:
                    raise LedgerUnavailable(
                        f"Plan {plan_id} ran, but its outcome could not be recorded, so it is "
                        f"withheld and the run counts as lost. {error}"
                    ) from error
                await anyio.sleep(delay_s)

    async def _withdraw(self, plan_id: str, by: Caller) -> None:
        """Queued behind the plan's own commit, so the plan exists by the time this runs."""
        cancel = Cancel(by, "The request was cancelled.")
        self._watcher.publish(await self._store.transact(answers.record, plan_id, cancel))

    def _tidy(self, work: Callable[[], Awaitable[object]]) -> None:
        """Do work that nobody waits for. The engine does not close before it is done."""

        async def attempt() -> None:
            try:
                with anyio.CancelScope(shield=True):
                    await work()
            except (Refusal, NotFound):
                log.debug("A plan had ended before it could be tidied away.")
            except Exception as error:
                log.error("%s", error, exc_info=not isinstance(error, Problem))

        if not self._is_stopped:
            self._tasks.start_soon(attempt)

    def _may_start_elsewhere(self, plan: Plan) -> bool:
        """The process that planned it may have other settings, or know its secrets."""
        assert plan.decision
        planner = plan.decision.engine
        return planner != self._services.engine_id and self.reader.home.is_alive(planner)

    def _is_orphan(self, plan: Plan) -> bool:
        return plan.status in ACTIVE and bool(plan.start and self._supervisor.is_orphan(plan.start))

    def _redacted(self, by: Caller) -> Caller:
        return answers.redacted_caller(by, self._services.redactor)

    def _next_check_s(self, plan: Plan) -> float:
        if plan.deadline_ms is not None:
            # The wall clock jumps when a laptop sleeps, so never trust it for long.
            return min(1, max(1, plan.deadline_ms - self._services.clock()) / 1000)
        return _OWNER_CHECK_S


def _ends_wait(
    plan: Plan, question: QuestionAsked | None, *, start: bool, until_asked: bool
) -> bool:
    if plan.status == "pending":
        return False
    if start:
        return until_asked and plan.awaited is not None
    return plan.awaited is None or plan.awaited != question


@asynccontextmanager
async def open_engine(
    settings: Settings,
    *,
    clock: Callable[[], int] = wall_clock_ms,
    on_settled: Callable[[], None] | None = None,
    one_run: bool = False,
) -> AsyncIterator[Engine]:
    """`on_settled` runs in a thread after each checkpoint, the last one included.

    With `one_run`, nothing is set up that only a second run would use.
    """
    try:
        async with (
            open_services(settings, clock, one_run=one_run) as services,
            task_group() as tasks,
        ):
            engine = Engine(services, tasks)
            services.store.on_signed = partial(engine.after_checkpoint, on_settled)
            try:
                yield engine
            finally:
                with anyio.CancelScope(shield=True):
                    await engine.stop()
    finally:
        if on_settled:
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(on_settled)
