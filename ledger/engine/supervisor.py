"""Knows which plans this process is running, and notices runs that no living process owns."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ledger.engine.history.agent_undo import AgentUndo
from ledger.engine.history.saving import heartbeat
from ledger.engine.jobs.inputs import Typist
from ledger.engine.outcome.output import Listener
from ledger.engine.planning import Runnable
from ledger.engine.records import Submission
from ledger.engine.run import Run
from ledger.engine.services import Services
from ledger.format.events import RunStarted
from ledger.format.output import Output
from ledger.plan.actions import Caller
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story


class Launch:
    """One attempt to run a plan, from its wait for a free slot to its outcome."""

    def __init__(
        self, what: Submission | Plan, runnable: Runnable, by: Caller, listener: Listener | None
    ) -> None:
        self.what = what
        self.plan_id = what.plan_id if isinstance(what, Submission) else what.id
        self.runnable = runnable
        self.is_job = runnable.script.decision.is_job
        self.by = by
        self.listener = listener
        self.run: Run | AgentUndo | None = None
        # Every call makes such events, and anyio's would cost a tenth of a `pwd`.
        self.ended = asyncio.Event()
        self._result: Story | Exception | None = None
        self._has_result = asyncio.Event()

    def report_start(self, result: Story | Exception) -> bool:
        """Only the first report counts, and returns True."""
        is_first = self._result is None
        if is_first:
            self._result = result
            self._has_result.set()
        return is_first

    async def started(self) -> Story:
        """Returns once the start is on disk, or once the plan turns out not to be ours to start."""
        await self._has_result.wait()
        if isinstance(self._result, Exception):
            raise self._result
        assert self._result
        return self._result


class Supervisor:
    def __init__(self, services: Services) -> None:
        # Jobs have slots of their own, so that servers and REPLs never hold up a command.
        self.slots = {
            is_job: asyncio.Semaphore(services.settings.max_processes) for is_job in (False, True)
        }
        self.is_stopping = False
        self._services = services
        self._launches: dict[str, Launch] = {}

    def owns(self, plan_id: str) -> bool:
        return plan_id in self._launches

    def has_room(self, runnable: Runnable) -> bool:
        # The semaphore would not yet count a launch that was added in this turn of the loop.
        is_job = runnable.script.decision.is_job
        taken = sum(launch.is_job == is_job for launch in self._launches.values())
        return taken < self._services.settings.max_processes and not self.is_stopping

    def add(self, launch: Launch) -> None:
        self._launches[launch.plan_id] = launch

    def remove(self, launch: Launch) -> None:
        del self._launches[launch.plan_id]
        launch.ended.set()

    @contextmanager
    def steering(self, launch: Launch, story: Story) -> Iterator[Run | AgentUndo]:
        """The plan's run, which follows each pause, resume and cancel that any process records."""
        services, runnable = self._services, launch.runnable
        run = launch.run = (
            AgentUndo(services, launch.plan_id, runnable.undo, runnable.max_output_bytes)
            if runnable.undo
            else Run(services, launch.plan_id, runnable, launch.listener)
        )
        decision = runnable.script.decision
        may_write_anywhere = decision.writes and not (decision.background or runnable.undo)
        with (
            services.watcher.watch(story) as watch,
            heartbeat(services, launch.plan_id) if may_write_anywhere else nullcontext(),
        ):
            watch.on_change = run.steer
            try:
                run.steer(watch.story)
                if self.is_stopping:
                    run.stop("server_stopped")
                yield run
            finally:
                watch.on_change = None

    def live_output(self, plan_id: str) -> Output | None:
        launch = self._launches.get(plan_id)
        return launch.run.output() if launch and launch.run else None

    def live_notes(self, plan_id: str) -> list[str]:
        launch = self._launches.get(plan_id)
        return launch.run.live_notes() if launch and isinstance(launch.run, Run) else []

    def typist(self, plan_id: str) -> Typist | None:
        launch = self._launches.get(plan_id)
        return launch.run.typist if launch and isinstance(launch.run, Run) else None

    async def stop_all(self) -> None:
        self.is_stopping = True
        launches = list(self._launches.values())
        for launch in launches:
            if launch.run:
                launch.run.stop("server_stopped")
        for launch in launches:
            await launch.ended.wait()

    def is_orphan(self, start: RunStarted) -> bool:
        """Whether this run's outcome will never be recorded."""
        if start.engine == self._services.engine_id:
            return not self.owns(start.stream)
        return not self._services.reader.home.is_alive(start.engine)

    def has_orphans(self) -> bool:
        starts = (event.public for event in self._services.reader.running())
        return any(isinstance(start, RunStarted) and self.is_orphan(start) for start in starts)

    async def close_orphans(self) -> bool:
        """Record them as lost. Returns whether there were any."""
        store = self._services.store
        lost = await store.transact(store.writer.close_lost_runs, self.owns)
        for story in lost:
            self._services.watcher.publish(story)
        return bool(lost)
