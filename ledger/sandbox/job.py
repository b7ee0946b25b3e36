"""One command's processes, from its first pipeline until nothing of it is left."""

import asyncio
import math
import signal
import time
from collections.abc import Awaitable, Callable, Sequence

from ledger.format.manifest import Manifest
from ledger.format.vocabulary import OutputStream
from ledger.sandbox.connection import PATIENCE_SECONDS, Connection, LauncherFailed
from ledger.sandbox.git.nested_repositories import NestedRepositories
from ledger.sandbox.git.unlisted_repositories import GitFilesBefore
from ledger.sandbox.launcher import wire
from ledger.sandbox.protection import Protection
from ledger.sandbox.spawn import PipelineEnd, Spawn
from ledger.workspace.tracker import Tracker

# How long after SIGKILL was due a launcher may still be suspended.
SUSPENDED_SECONDS = 0.5


class Job:
    """A `Runner` that can be stopped and paused. It runs one pipeline at a time."""

    def __init__(
        self,
        job_id: int,
        connect: Callable[[], Awaitable[Connection]],
        *,
        shared: bool,
        stdin: bytes,
        on_output: Callable[[OutputStream, bytes], None],
        describe_limit: Callable[[str], str],
        protect: Callable[[Callable[[], None]], Protection] | None,
    ) -> None:
        self.stopped = False
        # Whether the sandbox itself stopped it. A note then says why.
        self.was_cut_short = False
        # What the sandbox did to the run, by code, in words for the caller. Whole after `close`.
        self.notes: dict[str, str] = {}
        # The names of the processes that were still running when its last pipeline ended.
        self.leftovers: list[str] = []
        # Whether its terminal is reading a password.
        self.asks_for_secret = False
        # By `time.monotonic`. Past it the launcher kills the job unasked.
        self.deadline = math.inf
        # Whether that deadline killed a process, or kept one from starting.
        self.is_overdue = False
        # Told at once of each protected path that is set aside.
        self.on_set_aside: Callable[[str], None] | None = None
        # The workspace's history and this run's name in it, if its changes are kept.
        self.history: tuple[Tracker, str] | None = None
        # Stands in for that history, where the workspace could not be scanned before the run.
        self.git_files_before: GitFilesBefore | None = None
        self._id = job_id
        self._connect = connect
        self._shared = shared
        self._unsent_stdin = stdin
        self._has_stdin = bool(stdin)
        self._unsent_keys = b""
        self._on_output = on_output
        self._describe_limit = describe_limit
        self._protect = protect
        self._protection: Protection | None = None
        self._nested: NestedRepositories | None = None
        self._connection: Connection | None = None
        # How many processes the pipeline in flight has.
        self._running = 0
        self._idle: asyncio.Event | None = None
        self._end: asyncio.Future[tuple[int, ...]] | None = None
        self._resumed: asyncio.Event | None = None
        self._backstop: asyncio.TimerHandle | None = None
        self._captured = bytearray()
        self._capture_bytes = 0

    async def pipeline(self, spawns: Sequence[Spawn], *, capture_bytes: int = 0) -> PipelineEnd:
        if self._connection is None and not self.stopped:
            if self._protect and not self._protection:
                self._protection = self._protect(self._cut_short)
                self._protection.on_set_aside = self.on_set_aside
                if self.history:
                    git, before = self._protection.git, self.git_files_before
                    self._nested = NestedRepositories(git, *self.history, before)
            self._connection = await self._connect()
            self._connection.listeners[self._id] = self
            if self._protection:
                self._protection.leader = self._connection.pid
            if self.stopped:
                await self.close()
        while self._resumed:
            await self._resumed.wait()
        if not self.stopped and time.monotonic() >= self.deadline:
            self.stopped = self.is_overdue = True
        if self.stopped or self._connection is None:
            return PipelineEnd((-signal.SIGTERM.value,) * len(spawns))
        if self._connection.problem:
            raise self._connection.problem
        self._captured.clear()
        self._capture_bytes = capture_bytes
        if self._protection:
            spawns = [self._protection.git.adapt(spawn) for spawn in spawns]
        plain = [_plain(spawn) for spawn in spawns]
        seconds_left = self.deadline - time.monotonic()
        self._connection.send(
            wire.RUN, self._id, plain, capture_bytes > 0, self._unsent_stdin, seconds_left
        )
        self._unsent_stdin = b""
        self.type(b"")
        return PipelineEnd(await self._ending(len(spawns)), bytes(self._captured))

    async def linger(self) -> None:
        """Wait for the processes that the pipelines have left running. The job is not shared."""
        if self.leftovers and self._connection and not (self.stopped or self._connection.problem):
            self._tell(wire.LINGER)
            await self._ending(1)

    def type(self, keys: bytes) -> None:
        """Keys that come before there is a terminal wait for it."""
        self._unsent_keys += keys
        if self._connection and self._unsent_keys:
            self._connection.send(wire.TYPE, self._id, self._unsent_keys)
            self._unsent_keys = b""

    def notes_so_far(self) -> dict[str, str]:
        return self._protection.notes_so_far() if self._protection else {}

    def leader(self) -> int | None:
        """The process above all of the job's, for as long as the job has it."""
        connection = self._connection
        return connection.pid if connection and self._id in connection.listeners else None

    def emit(self, stream: OutputStream, data: bytes) -> None:
        self._on_output(stream, data)

    def end_output(self) -> None:
        """A job that wrote waits for the garbage collector, and its output must not wait too."""
        self._on_output = lambda stream, data: None

    def stop(self) -> None:
        """SIGTERM to the whole tree, then SIGKILL after a short grace. Nothing more starts."""
        if not self.stopped:
            self.stopped = True
            self._let_go()
            self._tell(wire.STOP)
            self._arm_backstop()

    def pause(self) -> None:
        if not self.stopped and not self._resumed:
            self._resumed = asyncio.Event()
            self._tell(wire.PAUSE)

    def resume(self) -> None:
        if self._resumed:
            self._tell(wire.RESUME)
            self._let_go()

    async def close(self) -> None:
        """Kill whatever is left of the job, and wait until it is gone."""
        try:
            await self._end_processes()
        finally:
            if self._nested:
                await self._nested.stop_watching()
            if self._protection and not self._protection.has_ended:
                self.notes |= self._protection.end()

    async def vet_changes(self, manifest: Manifest | None) -> None:
        """After `close`: vet the repositories among what the run changed, and add to `notes`."""
        if self._protection and self._nested:
            await self._nested.vet(manifest)
            self.notes |= self._protection.set_aside_notes()

    async def _end_processes(self) -> None:
        self.stopped = True
        self._let_go()
        connection = self._connection
        if connection is None or self._id not in connection.listeners:
            return
        try:
            if not self._shared:
                await connection.end_processes(may_reuse=not self._running)
            elif self._running:
                self._tell(wire.CLOSE)
                self._arm_backstop()
                self._idle = asyncio.Event()
                await self._idle.wait()
        finally:
            if self._shared and self._has_stdin:
                self._tell(wire.CLOSE)
            connection.release(self._id)

    def reported(self, kind: int, body: bytes) -> None:
        if kind == wire.END:
            self._settle(tuple(map(int, body.split())))
        elif kind == wire.LIMIT and body.decode() == wire.TIME:
            self.stopped = self.is_overdue = True
        elif kind == wire.LIMIT:
            self.stopped = self.was_cut_short = True
            limit = body.decode()
            if limit in (wire.MEMORY, wire.TASKS, wire.SCRATCH):
                self.notes[limit] = self._describe_limit(limit)
        elif kind == wire.LEFTOVERS:
            self.leftovers = body.decode(errors="replace").split("\n")
        elif kind == wire.SECRET:
            self.asks_for_secret = bool(body)
        elif kind == wire.CAPTURED:
            self._captured += body[: self._capture_bytes - len(self._captured)]
        else:
            self._on_output("stdout" if kind == wire.STDOUT else "stderr", body)

    def lost(self, problem: LauncherFailed) -> None:
        self._settle((-signal.SIGKILL.value,) * self._running if self.stopped else problem)

    def _ending(self, processes: int) -> "asyncio.Future[tuple[int, ...]]":
        self._running, self.leftovers = processes, []
        self._end = asyncio.get_running_loop().create_future()
        return self._end

    def _cut_short(self) -> None:
        self.was_cut_short = True
        self.stop()

    def _settle(self, result: tuple[int, ...] | LauncherFailed) -> None:
        self._running = 0
        if self._backstop:
            self._backstop.cancel()
        if self._idle:
            self._idle.set()
        if self._end is None or self._end.done():
            return
        if isinstance(result, tuple):
            self._end.set_result(result)
        else:
            self._end.set_exception(result)

    def _tell(self, verb: int) -> None:
        if self._connection:
            self._connection.send(verb, self._id)

    def _let_go(self) -> None:
        if self._resumed:
            self._resumed.set()
            self._resumed = None

    def _arm_backstop(self) -> None:
        # Below the full level, a command can freeze its own launcher.
        if self._running and self._connection and not self._backstop:
            self._backstop = asyncio.get_running_loop().call_later(
                wire.GRACE_SECONDS + SUSPENDED_SECONDS, self._press, self._connection
            )

    def _press(self, connection: Connection) -> None:
        """A launcher that is only slow gets more time, since other reads may share it."""
        connection.abort_if_suspended()
        self._backstop = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, connection.abort)


def _plain(spawn: Spawn) -> tuple[object, ...]:
    redirects = [(redirect.fd, redirect.action, redirect.target) for redirect in spawn.redirects]
    return spawn.program, spawn.argv, spawn.cwd, spawn.variables, redirects
