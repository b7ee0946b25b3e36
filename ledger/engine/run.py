"""One started plan: its processes, its timeout, and the outcome that they make."""

import asyncio
import logging
import math
import time
from contextlib import nullcontext
from typing import Literal

from anyio import move_on_after, to_thread
from msgspec.structs import replace

from ledger.engine.connections import RunConnections
from ledger.engine.history.saving import changes_after, save_before
from ledger.engine.history.undo import Ending
from ledger.engine.history.unsaved import may_reach, unsaved_note
from ledger.engine.jobs.hidden_processes import hidden_processes_note
from ledger.engine.jobs.idleness import IdleWatch
from ledger.engine.jobs.inputs import Typist
from ledger.engine.jobs.leftovers import leftovers_note
from ledger.engine.outcome.notes import denial_note, hidden_files_note
from ledger.engine.outcome.output import Listener, RunOutput
from ledger.engine.planning import Runnable
from ledger.engine.proposal import redacted
from ledger.engine.services import Services
from ledger.errors import Problem
from ledger.execution.execute import Execution, execute
from ledger.format.bodies import Outcome
from ledger.format.events import RunFinished, RunStatus
from ledger.format.output import Changes, Output
from ledger.format.vocabulary import OutputStream
from ledger.plan.actions import Finish
from ledger.plan.plan_events import Story
from ledger.sandbox.git.unlisted_repositories import GitFilesBefore
from ledger.sandbox.launcher.wire import GRACE_SECONDS

StopCause = Literal["timeout", "cancelled", "server_stopped"]
_LEFTOVER_GRACE_S = 0.5
_MIN_CATCH_UP_S, _MAX_CATCH_UP_S = 0.01, 0.5
_WAY_BACK = "If it is yours, read it over and rename it back once no command is running."

log = logging.getLogger(__name__)


class Run:
    def __init__(
        self, services: Services, plan_id: str, runnable: Runnable, listener: Listener | None
    ) -> None:
        self._services = services
        self._plan_id = plan_id
        self._script = runnable.script
        self._decision = decision = runnable.script.decision
        self._output = RunOutput(
            services.redactor, runnable.max_output_bytes, listener, is_job=decision.is_job
        )
        self._has_whole_network = decision.network and not services.settings.network_limit
        self._job = services.sandbox.job(
            writes=decision.writes,
            network=self._has_whole_network,
            stdin=runnable.stdin.encode(errors="surrogateescape"),
            on_output=self._receive_on_terminal if decision.interactive else self._output.receive,
            background=decision.background,
            terminal=decision.interactive,
            compares_work_tree=decision.compares_work_tree,
        )
        self.typist = Typist(self._job) if decision.interactive else None
        self._idle_watch = IdleWatch(services, plan_id, self.typist) if self.typist else None
        self._connections: RunConnections | None = None
        if decision.writes:
            self._job.history = services.tracker, plan_id
            self._connections = RunConnections(
                services, plan_id, self._job, has_network=decision.network
            )
        if decision.background:
            self._job.on_set_aside = self._tell_of_set_aside
        self._timer: asyncio.TimerHandle | None = None
        self._paused = False
        self._cause: StopCause | None = None
        self._over = False
        # Built-in code -> what to tell the caller.
        self._notes: dict[str, str] = {}

    def output(self) -> Output:
        return self._output.snapshot()

    def live_notes(self) -> list[str]:
        """A dev server has no outcome for hours, so its refusals are explained as they come."""
        notes = self._connections.notes() if self._connections and not self._over else {}
        notes |= self._job.notes_so_far()
        return list(map(self._services.redactor.text, notes.values()))

    def steer(self, story: Story) -> None:
        """Make the processes do what the ledger now says."""
        status = story.plan.status
        if status not in ("running", "paused"):
            self.stop("cancelled")
        elif self._paused != (status == "paused") and not self._over:
            self._paused = not self._paused
            if self._paused:
                self._job.pause()
            else:
                self._job.resume()
        if self._idle_watch and not (self._cause or self._over):
            self._idle_watch.follow(story)

    def stop(self, cause: StopCause) -> None:
        if self._cause is None and not self._over:
            self._cause = cause
            self._job.stop()

    async def execute(self) -> Ending:
        writes = self._decision.writes
        if writes and not await self._save_files():
            return Ending(self._finish(None, 0, None, None))
        began, began_ns = time.monotonic(), time.time_ns()
        async with self._idle_watch.watching() if self._idle_watch else nullcontext():
            execution = await self._run_line()
        duration_ms = round((time.monotonic() - began) * 1000)
        if not writes:
            if paths := self._services.sandbox.stand_ins.read_since(began):
                has_succeeded = execution is not None and execution.exit_code == 0
                self._notes |= hidden_files_note(
                    paths, self._decision, self.output(), has_succeeded=has_succeeded
                )
            return Ending(self._finish(execution, duration_ms, None, None))
        try:
            record, changed = await changes_after(self._services, self._plan_id)
        except Problem as problem:
            record, changed = None, Changes(complete=False)
            self._notes["changes_not_listed"] = (
                f"It ran, but its changes could not be listed: {problem} Once they can be, "
                "`term-mcp log` shows them as an outside change, which a person can undo."
            )
        await self._job.vet_changes(record.manifest if record else None)
        self._notes |= self._job.notes
        if await self._note_changes_elsewhere(began_ns):
            changed = replace(changed, complete=False)
        finish = self._finish(execution, duration_ms, changed, record.event.source if record else 0)
        return Ending(finish, [record] if record else [])

    def _receive_on_terminal(self, stream: OutputStream, data: bytes) -> None:
        assert self.typist and self._idle_watch
        self._idle_watch.see(data)
        is_screen = stream == "stdout"
        self._output.receive(stream, self.typist.without_password_echo(data) if is_screen else data)

    def _tell_of_set_aside(self, told: str) -> None:
        """The file may be the person's, and the run's reply is hours away and not for them."""
        log.warning(
            "During a background run, %s. %s", self._services.redactor.text(told), _WAY_BACK
        )
        self._services.notifier.warn(
            "protected file set aside",
            f"One appeared during a background run, and now ends in .set-aside. {_WAY_BACK}",
        )

    def _reach_limit(self, due: float) -> None:
        """If we were suspended, the report that the command ended in time may still be unread."""
        wait_s = min(max(time.monotonic() - due, _MIN_CATCH_UP_S), _MAX_CATCH_UP_S)
        self._timer = asyncio.get_running_loop().call_later(wait_s, self.stop, "timeout")

    async def _save_files(self) -> bool:
        try:
            was_scanned = await save_before(
                self._services, self._plan_id, self._decision, lambda: bool(self._cause)
            )
        except Problem as problem:
            self._over = True
            await self._job.close()
            if not self._cause:
                self._notes["files_not_saved"] = str(problem)
            return False
        if not was_scanned:
            root = self._services.tracker.root
            self._job.git_files_before = await to_thread.run_sync(GitFilesBefore, root)
        return True

    async def _run_line(self) -> Execution | None:
        timeout_s = self._decision.timeout_ms / 1000 or math.inf
        due = time.monotonic() + timeout_s
        if self._decision.timeout_ms:
            self._timer = asyncio.get_running_loop().call_later(timeout_s, self._reach_limit, due)
        self._job.deadline = due + GRACE_SECONDS
        try:
            if self._connections:
                await self._connections.attach()
            execution = await execute(self._script, self._job)
            if self._decision.background:
                await self._job.linger()
            if self._job.is_overdue:
                # We were suspended, and the launcher kept the limit for us.
                self.stop("timeout")
            if self._timer:
                self._timer.cancel()
            note = {} if self._decision.background else leftovers_note(self._job.leftovers)
            if note and not await self._leftovers_end():
                self._notes |= note
            return execution
        except Problem as problem:
            self._notes["launch_failed"] = str(problem)
            return None
        except OSError as error:
            self._notes["launch_failed"] = (
                f"The command's sandbox could not be set up: {error}. Check that TMPDIR and "
                "XDG_CACHE_HOME have room, then run it again."
            )
            return None
        finally:
            self._over = True
            if self._timer:
                self._timer.cancel()
            await self._job.close()
            self._notes |= self._job.notes
            if self._connections:
                await self._connections.detach()
                self._notes |= self._connections.notes()
            self._job.end_output()
            await self._output.finish()

    async def _leftovers_end(self) -> bool:
        """A child such as the `tee` of `> >(tee log)` ends by itself, just after its parent."""
        if self._decision.writes and not self._job.stopped:
            with move_on_after(_LEFTOVER_GRACE_S):
                await self._job.linger()
                return True
        return False

    async def _note_changes_elsewhere(self, began_ns: int) -> bool:
        """Whether the run may have changed files of the user's that were not saved."""
        sandbox = self._services.sandbox
        self._notes |= sandbox.home.take_notes()
        folders, workspace = sandbox.writable, str(sandbox.environment.workspace)
        if not (folders and may_reach(self._decision, folders, workspace)):
            return False
        if note := await to_thread.run_sync(unsaved_note, folders, workspace, began_ns):
            self._notes["writable_not_saved"] = note
        return bool(note)

    def _finish(
        self,
        execution: Execution | None,
        duration_ms: int,
        changed: Changes | None,
        source: int | None,
    ) -> Finish:
        output = self.output()
        exit_code = execution.exit_code if execution else None
        status = self._status(execution, output)
        destinations = self._connections.destinations() if self._connections else ()
        outcome = Outcome(
            stages=execution.stages if execution else (),
            reasons=tuple(self._notes.values()),
            changes=changed,
            destinations=destinations,
        )
        outcome = replace(
            # Expanded arguments can come from files, and nobody approves an outcome.
            redacted(outcome, self._services.redactor.text),
            stdout=output.stdout.digest(),
            stderr=output.stderr.digest(),
        )
        summary = RunFinished(
            status=status,
            exit_code=exit_code,
            signal=-exit_code if exit_code and exit_code < 0 else None,
            duration_ms=duration_ms,
            truncated=bool(output.stdout.omitted_bytes or output.stderr.omitted_bytes),
            codes=tuple(self._notes),
            files_changed=sum(changed.counts) if changed else None,
            source_changed=source,
        )
        if destinations:
            summary = replace(
                summary,
                connections=sum(to.connections for to in destinations),
                sent_bytes=sum(to.sent_bytes for to in destinations),
                received_bytes=sum(to.received_bytes for to in destinations),
            )
        return Finish(
            engine=self._services.engine_id, summary=summary, outcome=outcome, output=output
        )

    def _status(self, execution: Execution | None, output: Output) -> RunStatus:
        decision = self._decision
        if self._cause == "timeout":
            self._notes["timed_out"] = (
                f"Stopped at its limit of {decision.timeout_ms / 1000:g} s. "
                "Ask for a longer timeout if it needs one."
            )
            # A tool that retries a download says why long before it gives up.
            self._note_denial(output, has_succeeded=False)
            return "timed_out"
        if self._cause == "server_stopped":
            self._notes["server_stopped"] = "Stopped because term-mcp shut down."
        if self._cause:
            return "cancelled"
        if execution is None or self._job.was_cut_short:
            return "failed"
        if execution.refusal:
            self._notes["stage_refused"] = " ".join(execution.refusal.reasons)
            return "failed"
        self._note_denial(output, has_succeeded=execution.exit_code == 0)
        if self._services.sandbox.backend == "bubblewrap":
            self._notes |= hidden_processes_note(decision.stages, output.stderr)
        return "failed" if execution.exit_code else "succeeded"

    def _note_denial(self, output: Output, *, has_succeeded: bool) -> None:
        # The proxy's own word on what happened beats a guess from the output.
        if not any(code.startswith("connection_") for code in self._notes):
            self._notes |= denial_note(
                self._services.sandbox,
                self._decision,
                output,
                network=self._has_whole_network,
                has_succeeded=has_succeeded,
            )
