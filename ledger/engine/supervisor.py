"""The runs that this process owns, from the start event to the outcome.

Each has a task of its own, so no caller's cancellation can come between a start on disk and the
outcome that closes it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec import Struct

from ledger.config.settings import Settings
from ledger.engine import grants
from ledger.engine.proposal import proposal, redacted_folder, ruling_for
from ledger.engine.request import Request
from ledger.engine.run import Listener, Run, record_finish
from ledger.engine.services import Services
from ledger.errors import LedgerUnavailable, Problem, Refusal
from ledger.format.codec import map_text
from ledger.format.events import RunStarted
from ledger.format.output import Output
from ledger.plan.actions import Caller, Finish, Propose, Start
from ledger.plan.lifecycle import STARTABLE, Plan
from ledger.plan.plan_events import Story
from ledger.policy.policy import CheckedScript
from ledger.store.transaction import Transaction
from ledger.store.writer import Work
from ledger.text import storable

# Plans whose exact text is only in memory. Past this many, the oldest must be made again.
MAX_REDACTED_PLANS = 256
_OUTCOME_RETRY_DELAYS_S = (0.05, 0.25, 1.0)

T = TypeVar("T")
log = logging.getLogger(__name__)


class Prepared(Struct, frozen=True):
    request: Request
    judgement: CheckedScript
    max_output_bytes: int
    is_redacted: bool


class Supervisor:
    def __init__(self, toolkit: Services, settings: Settings) -> None:
        self.toolkit = toolkit
        self._settings = settings
        self._id = toolkit.store.writer.id
        self._slots = asyncio.Semaphore(settings.max_processes)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._live: dict[str, Run] = {}
        self._exact: dict[tuple[str, int], Request] = {}
        self._stopping = False

    def owns(self, plan_id: str) -> bool:
        return plan_id in self._tasks

    def live_output(self, plan_id: str) -> Output | None:
        run = self._live.get(plan_id)
        return run.output() if run else None

    def prepare(self, request: Request, by: Caller, session_id: str) -> tuple[Propose, Prepared]:
        judgement = self._judge(request)
        propose = proposal(
            request,
            judgement.decision,
            by=by,
            session_id=session_id,
            engine=self._id,
            settings=self._settings,
            sandbox=self.toolkit.sandbox.level,
            redactor=self.toolkit.redactor,
        )
        draft = propose.draft
        return propose, Prepared(request, judgement, draft.max_output_bytes, draft.redacted)

    async def record(
        self,
        plan_id: str,
        propose: Work[Story],
        prepared: Prepared,
        starter: Caller | None,
        listener: Listener | None,
    ) -> Story:
        """Commit a proposal, and with it the start if nothing stands in the way."""
        is_free = self._has_room() and not (self._stopping or self.owns(plan_id))
        if starter and is_free and prepared.judgement.decision.verdict == "run":
            return await self._launch(plan_id, propose, prepared, starter, listener)
        story = await self.toolkit.store.transact(propose)
        if prepared.is_redacted and story.plan.end is None:
            self._exact[plan_id, story.plan.version] = prepared.request
            if len(self._exact) > MAX_REDACTED_PLANS:
                del self._exact[next(iter(self._exact))]
        return self.toolkit.watcher.publish(story)

    async def start(self, story: Story, by: Caller, listener: Listener | None) -> None:
        """Start a recorded plan, now or in its turn. Losing the race for it is no error."""
        if self._stopping:
            raise LedgerUnavailable("term-mcp is shutting down. The plan has not started.")
        plan_id, version = story.plan.id, story.plan.version
        prepared = self._prepare_again(story)

        def current(transaction: Transaction) -> Story:
            return transaction.story(plan_id)

        must_wait = not self._has_room()
        started = self._launch(plan_id, current, prepared, by, listener, version)
        if must_wait:
            # Whoever follows the plan hears of a failure through its watch.
            started.cancel()
        else:
            await started

    def is_orphan(self, plan: Plan) -> bool:
        return plan.start is not None and self._is_orphan(plan.start)

    def has_orphans(self) -> bool:
        starts = (event.public for event in self.toolkit.reader.running())
        return any(isinstance(start, RunStarted) and self._is_orphan(start) for start in starts)

    async def close_lost(self) -> bool:
        store = self.toolkit.store
        lost = await store.transact(lambda t: store.writer.close_lost_runs(t, self.owns))
        for story in lost:
            self.toolkit.watcher.publish(story)
        return bool(lost)

    async def stop_all(self) -> None:
        self._stopping = True
        for run in self._live.values():
            run.stop("server_stopped")
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    def _transact(self, work: Work[T]) -> Awaitable[T]:
        store = self.toolkit.store
        return store.transact_alone(work) if len(self._tasks) == 1 else store.transact(work)

    def _has_room(self) -> bool:
        # The semaphore would not yet count a task that was made in this turn of the loop.
        return len(self._tasks) < self._settings.max_processes

    def _is_orphan(self, start: RunStarted) -> bool:
        if start.engine == self._id:
            return not self.owns(start.stream)
        return not self.toolkit.reader.home.is_alive(start.engine)

    def _judge(self, request: Request) -> CheckedScript:
        self.toolkit.redactor.refresh()
        return self.toolkit.policy.judge(
            request.command,
            cwd=request.cwd,
            stdin=request.stdin,
            timeout_seconds=request.timeout_seconds,
            literal_globs=request.literal_globs,
        )

    def _prepare_again(self, story: Story) -> Prepared:
        """Judge a recorded plan afresh. It may run only on the terms that were recorded."""
        plan, settings = story.plan, self._settings
        draft, recorded = story.private(plan.terms), story.private(plan.decision)
        assert plan.terms and plan.decision
        if draft is None or recorded is None:
            raise _stale(plan, "its private text is missing from the ledger")
        request = self._exact.get((plan.id, plan.version))
        if request is None and draft.redacted:
            raise _stale(plan, "it holds a secret that only the process that planned it knew")
        request = request or Request.from_draft(draft)
        judgement = self._judge(request)
        now, then = judgement.decision, plan.decision
        ruling = map_text(ruling_for(now, self.toolkit.redactor), storable)
        workspace = str(settings.workspace_root)
        comparisons = {
            "mode": (plan.terms.mode, settings.approval_mode),
            "network setting": (plan.terms.allow_network, settings.allow_network),
            "sandbox level": (plan.terms.sandbox, self.toolkit.sandbox.level),
            "workspace": (draft.workspace, storable(workspace)),
            "verdict": (then.verdict, then.verdict if now.verdict == "run" else now.verdict),
            "class": ((then.kind, then.writes, then.network), (now.kind, now.writes, now.network)),
            "folder": (
                draft.cwd,
                storable(redacted_folder(now.cwd, workspace, self.toolkit.redactor)),
            ),
            "list of programs and arguments": (
                [(stage.program, stage.argv) for stage in recorded.stages],
                [(stage.program, stage.argv) for stage in ruling.stages],
            ),
            "list of files, once links are followed,": (
                [stage.paths for stage in recorded.stages],
                [stage.paths for stage in ruling.stages],
            ),
        }
        for name, (planned, current) in comparisons.items():
            if planned != current:
                raise _stale(plan, f"its {name} has changed since it was planned")
        return Prepared(request, judgement, draft.max_output_bytes, draft.redacted)

    def _launch(
        self,
        plan_id: str,
        fold: Work[Story],
        prepared: Prepared,
        by: Caller,
        listener: Listener | None,
        version: int | None = None,
    ) -> "asyncio.Future[Story]":
        """Resolves when the start is on disk, or when the plan turns out not to be startable."""
        sandbox = self.toolkit.sandbox

        def begin(transaction: Transaction) -> tuple[Story, bool]:
            story = fold(transaction)
            plan = story.plan
            is_ready = plan.status in STARTABLE and not plan.is_overdue(transaction.now_ms)
            if not is_ready or self._stopping or version not in (None, plan.version):
                return story, False
            if revocation := grants.revocation(transaction, plan):
                return transaction.apply(story, revocation), False
            start = Start(
                by=by,
                version=plan.version,
                engine=self._id,
                sandbox=sandbox.level,
                backend=sandbox.backend,
            )
            return transaction.apply(story, start), True

        loop = asyncio.get_running_loop()
        started: asyncio.Future[Story] = loop.create_future()
        self._tasks[plan_id] = loop.create_task(
            self._own(plan_id, begin, prepared, listener, started)
        )
        return started

    async def _own(
        self,
        plan_id: str,
        begin: Callable[[Transaction], tuple[Story, bool]],
        prepared: Prepared,
        listener: Listener | None,
        started: "asyncio.Future[Story]",
    ) -> None:
        watcher = self.toolkit.watcher
        try:
            async with self._slots:
                story, is_ours = await self._transact(begin)
                if not started.done():
                    started.set_result(story)
                if is_ours:
                    self._exact.pop((plan_id, story.plan.version), None)
                    story = await self._execute(story, prepared, listener)
            watcher.publish(story)
        except Exception as error:
            if not started.done():
                started.set_exception(error)
                return
            log.error("Plan %s: %s", plan_id, error, exc_info=not isinstance(error, Problem))
            if watch := watcher.watches.get(plan_id):
                watch.fail(error)
        finally:
            del self._tasks[plan_id]

    async def _execute(self, story: Story, prepared: Prepared, listener: Listener | None) -> Story:
        plan_id, watcher = story.plan.id, self.toolkit.watcher
        run = Run(
            self.toolkit, prepared.judgement, prepared.request.stdin, prepared.max_output_bytes
        )
        run.listener = listener
        watch = watcher.hold(story)
        self._live[plan_id] = run
        try:
            watch.on_change = run.steer
            run.steer(watch.story)
            if self._stopping:
                run.stop("server_stopped")
            finish = await run.execute(self._id)
            return watcher.publish(await self._record_outcome(plan_id, finish))
        finally:
            watch.on_change = None
            del self._live[plan_id]
            watcher.release(watch)

    async def _record_outcome(self, plan_id: str, finish: Finish) -> Story:
        delays_s = iter(_OUTCOME_RETRY_DELAYS_S)
        while True:
            try:
                return await self._transact(lambda t: record_finish(t, plan_id, finish))
            except LedgerUnavailable as error:
                if (delay_s := next(delays_s, None)) is None:
                    raise LedgerUnavailable(
                        f"Plan {plan_id} ran, but its outcome could not be recorded, so it is "
                        f"withheld and the run counts as lost. {error}"
                    ) from error
                await asyncio.sleep(delay_s)


def _stale(plan: Plan, cause: str) -> Refusal:
    return Refusal(
        "plan_stale", f"Plan {plan.id} was not started: {cause}. Submit the command again."
    )
