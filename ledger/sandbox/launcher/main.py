"""The launcher: starts pipelines, relays their output, and kills them all when the server goes.

A shared launcher serves many reads at once. An exclusive one serves one job at a time.
"""

from __future__ import annotations

import marshal
import os
import select
import time

from ledger.sandbox.launcher.confine import canary, confine
from ledger.sandbox.launcher.covers import refresh_caches
from ledger.sandbox.launcher.limits import Meter
from ledger.sandbox.launcher.reuse import lasting_state
from ledger.sandbox.launcher.start import (
    CANNOT_RUN,
    CAUGHT_SIGNALS,
    Starter,
    complaint,
    input_from,
)
from ledger.sandbox.launcher.terminal import VARIABLES, PseudoTerminal
from ledger.sandbox.launcher.tree import has_children, living, name_of, send, with_descendants
from ledger.sandbox.launcher.wire import (
    BYE,
    CAPTURED,
    CHUNK_BYTES,
    CLEAR,
    CLEARED,
    CLOSE,
    END,
    GRACE_SECONDS,
    LEFTOVERS,
    LENGTH_BYTES,
    LIMIT,
    LINGER,
    PAUSE,
    READY,
    RESUME,
    RUN,
    SECRET,
    STDERR,
    STDOUT,
    STOP,
    TIME,
    TYPE,
    report,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any
else:
    import _signal as signal

# Output is buffered this long, so that a short command's output and exit arrive together.
HOLD_SECONDS = 0.01
RETRY_SECONDS = 0.05
SWEEP_SECONDS = 1.0
# Jobs are measured this often, or less often where measuring would exceed its share of time.
ALARM_SECONDS = 0.1
MAX_ALARM_SECONDS = 0.5
MEASURING_SHARE = 0.02
# Enough reads to empty the largest pipe, but a child that writes for ever cannot hold us.
MAX_DRAIN_READS = 17
MAX_PAUSE_ROUNDS = 20


class LaunchedJob:
    def __init__(self, job_id: int, meter: Meter) -> None:
        self.id = job_id
        self.meter = meter
        self.began = time.monotonic()
        # The limit that it passed.
        self.exceeded: str | None = None
        self.stdin: int | None = None
        # By kind of report: the read end and the write end.
        self.pipes: dict[int, tuple[int, int]] = {}
        # The pids of the current pipeline that have not ended, each with its place in it.
        self.running: dict[int, int] = {}
        self.exit_codes: list[int] = []
        self.groups: set[int] = set()
        self.stopping = False
        self.lingers = False
        self.deadline = 0.0


class Launcher:
    def __init__(
        self, channel: int, setup: dict[str, Any], terminal: PseudoTerminal | None
    ) -> None:
        self._channel = channel
        self._shared: bool = setup["shared"]
        self._temp: str = setup["environment"]["TMPDIR"]
        self._limits: dict[str, Any] = setup["limits"]
        self._overlays: int | None = setup.get("overlays")
        self._state_at_start = lasting_state(self._limits["memory_folders"])
        self._terminal = terminal
        self._asks_for_secret = False
        self._starter = Starter(setup["environment"] | (VARIABLES if terminal else {}), terminal)
        self._jobs: dict[int, LaunchedJob] = {}
        self._job_of_pid: dict[int, LaunchedJob] = {}
        self._outputs: dict[int, tuple[LaunchedJob, int]] = {}
        self._timers: dict[Callable[[], None], float] = {}
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._wakeup, wakeup_write = os.pipe()
        os.set_blocking(wakeup_write, False)
        signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False)
        self._is_alarm_set = False
        signal.signal(signal.SIGALRM, self._on_alarm)
        self._poller = select.poll()
        self._poller.register(channel, select.POLLIN)
        self._poller.register(self._wakeup, select.POLLIN)

    def serve(self, leaks: list[str]) -> None:
        try:
            self._say(READY, " ".join(leaks).encode())
            while True:
                self._turn()
        except (EOFError, ConnectionError):
            pass
        finally:
            try:
                self._kill_everything()
                self._say(BYE)
            except ConnectionError:
                pass

    def _say(self, kind: int, body: bytes = b"") -> None:
        self._outbox += report(0, kind, body)
        self._flush()

    def _turn(self) -> None:
        timeout_ms = None
        if self._timers:
            timeout_ms = max(0, min(self._timers.values()) - time.monotonic()) * 1000
        ready = [fd for fd, _ in self._poller.poll(timeout_ms)]
        # Pipes first: what follows may close one, and open another under the same number.
        for fd in ready:
            if fd in self._outputs:
                self._relay(fd)
        if self._wakeup in ready:
            os.read(self._wakeup, 256)
            self._reap()
        if self._channel in ready:
            self._receive()
        if self._timers:
            now = time.monotonic()
            for action in [action for action, due in self._timers.items() if due <= now]:
                self._timers.pop(action, None)
                action()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers.setdefault(action, time.monotonic() + seconds)

    def _receive(self) -> None:
        data = os.read(self._channel, CHUNK_BYTES)
        if not data:
            raise EOFError
        inbox = self._inbox
        inbox += data
        while len(inbox) >= LENGTH_BYTES:
            end = LENGTH_BYTES + int.from_bytes(inbox[:LENGTH_BYTES], "little")
            if len(inbox) < end:
                break
            verb, job_id, *arguments = marshal.loads(inbox[LENGTH_BYTES:end])
            del inbox[:end]
            if verb == RUN:
                self._run(job_id, *arguments)
            elif verb == TYPE:
                self._type(*arguments)
            elif verb == CLEAR:
                self._clear()
            elif job := self._jobs.get(job_id):
                self._control(verb, job)

    def _run(
        self, job_id: int, spawns: list[Any], capture: bool, stdin: bytes, seconds_left: float
    ) -> None:
        job = self._jobs.get(job_id) or LaunchedJob(job_id, Meter(self._limits, self._temp))
        job.deadline = time.monotonic() + seconds_left
        self._jobs[job_id] = job
        if not self._is_alarm_set:
            self._set_alarm(ALARM_SECONDS)
        job.exit_codes = [CANNOT_RUN] * len(spawns)
        links: list[int] = []
        try:
            if stdin:
                job.stdin = input_from(stdin, self._temp)
            stdout = self._pipe(job, CAPTURED if capture else STDOUT)
            if self._terminal:
                source = stderr = stdout
            else:
                source, stderr = self._starter.null, self._pipe(job, STDERR)
            source = source if job.stdin is None else job.stdin
            for place, spawn in enumerate(spawns):
                sink, next_source = stdout, source
                if place < len(spawns) - 1:
                    next_source, sink = os.pipe()
                    links += (sink, next_source)
                pid = self._starter.start(spawn, source, sink, stderr)
                job.running[pid] = place
                job.groups.add(pid)
                self._job_of_pid[pid] = job
                source = next_source
                while len(links) > 1:
                    os.close(links.pop(0))
        except OSError as error:
            self._outbox += report(job_id, STDERR, complaint("cannot start a process", error))
        for fd in links:
            os.close(fd)
        if not job.running:
            self._finish(job)

    def _set_alarm(self, seconds: float) -> None:
        self._is_alarm_set = True
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def _on_alarm(self, *_: object) -> None:
        """Kill what is overdue or over a limit, even if the server is suspended or stalled.

        A signal gets through while `_flush` waits for that server. It can come between any two
        steps, so this only marks a job, and `_finish` reports the mark.
        """
        self._is_alarm_set = False
        now, time_used = time.monotonic(), time.process_time()
        for job in list(self._jobs.values()):
            if not job.exceeded and now - job.began > ALARM_SECONDS / 2:
                job.exceeded = job.meter.exceeded(self._members(job))
            if not job.exceeded and job.deadline <= now and self._members(job):
                job.exceeded = TIME
            if job.exceeded or job.deadline <= now:
                self._kill_at_once(job)
        if self._jobs:
            pause = (time.process_time() - time_used) / MEASURING_SHARE
            self._set_alarm(min(max(pause, ALARM_SECONDS), MAX_ALARM_SECONDS))

    def _kill_at_once(self, job: LaunchedJob) -> None:
        # A fork cannot slip past a signal to a whole group, or to a whole namespace.
        for group in list(job.groups):
            send(-group, signal.SIGKILL)
        if os.getpid() == 1 and not self._shared:
            send(-1, signal.SIGKILL)
        self._signal(job, signal.SIGKILL)

    def _pipe(self, job: LaunchedJob, kind: int) -> int:
        # We keep the write end too, so a child that closes its own costs no wake-up.
        if kind not in job.pipes:
            terminal = self._terminal
            reader, _ = job.pipes[kind] = (
                (terminal.ours, terminal.theirs) if terminal else os.pipe()
            )
            os.set_blocking(reader, False)
            self._outputs[reader] = (job, kind)
            self._poller.register(reader, select.POLLIN)
        return job.pipes[kind][1]

    def _relay(self, fd: int) -> bool:
        """Pass on one chunk. True if there may be more."""
        try:
            data = os.read(fd, CHUNK_BYTES)
        except BlockingIOError:
            return False
        job, kind = self._outputs[fd]
        if self._terminal:
            # A program may turn the echo off just before its prompt, or just after.
            self._report_secret()
            self._after(RETRY_SECONDS, self._report_secret)
        self._outbox += report(job.id, kind, data)
        if len(self._outbox) >= CHUNK_BYTES:
            self._flush()
        else:
            self._after(HOLD_SECONDS, self._flush)
        return len(data) == CHUNK_BYTES or bool(self._terminal and data)

    def _type(self, keys: bytes = b"") -> None:
        if self._terminal and self._terminal.type(keys):
            self._after(RETRY_SECONDS, self._type)

    def _report_secret(self) -> None:
        if self._terminal and self._terminal.asks_for_secret() != self._asks_for_secret:
            self._asks_for_secret = not self._asks_for_secret
            for job_id in self._jobs:
                self._outbox += report(job_id, SECRET, b"1" * self._asks_for_secret)
            self._after(0, self._flush)

    def _flush(self) -> None:
        # This blocks while the server is behind, which in turn blocks the commands that write.
        while self._outbox:
            del self._outbox[: os.write(self._channel, self._outbox)]
        self._timers.pop(self._flush, None)

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self._timers.pop(self._sweep, None)
                break
            if pid == 0:
                if self._shared:
                    self._after(SWEEP_SECONDS if self._job_of_pid else 0, self._sweep)
                break
            if job := self._job_of_pid.pop(pid, None):
                job.exit_codes[job.running.pop(pid)] = os.waitstatus_to_exitcode(status)
                if not job.running and not job.stopping:
                    self._finish(job)
        # A stopped job ends with its last process, so that each has the whole grace period.
        for job in [job for job in self._jobs.values() if job.stopping or job.lingers]:
            if job.exit_codes and not job.running and not self._members(job):
                self._finish(job)

    def _finish(self, job: LaunchedJob) -> None:
        for fd, _ in self._poller.poll(0):
            if fd in self._outputs and self._outputs[fd][0] is job:
                for _ in range(MAX_DRAIN_READS):
                    if not self._relay(fd):
                        break
        # Scratch files outlast their writer, which may have ended between two measures.
        if not job.exceeded and not (self._shared and time.monotonic() - job.began < HOLD_SECONDS):
            job.exceeded = job.meter.exceeded([])
        if job.exceeded:
            self._outbox += report(job.id, LIMIT, job.exceeded.encode())
        elif not job.stopping and (names := self._leftovers(job)):
            self._outbox += report(job.id, LEFTOVERS, b"\n".join(names))
        self._outbox += report(job.id, END, " ".join(map(str, job.exit_codes)).encode())
        self._flush()
        # A read leaves nothing behind. Project code may leave a server for its next stage.
        leftover = signal.SIGKILL if self._shared or job.stopping else 0
        job.groups = {group for group in job.groups if send(-group, leftover) and not leftover}
        job.exit_codes = []
        if self._shared and job.stdin is None:
            self._forget(job)
        elif CAPTURED in job.pipes:
            self._close_pipe(*job.pipes.pop(CAPTURED))

    def _leftovers(self, job: LaunchedJob) -> list[bytes]:
        may_have_any = any(send(-g, 0) for g in job.groups) if self._shared else has_children()
        return list(filter(None, map(name_of, self._members(job)))) if may_have_any else []

    def _close_pipe(self, reader: int, writer: int) -> None:
        self._poller.unregister(reader)
        del self._outputs[reader]
        os.close(reader)
        os.close(writer)

    def _forget(self, job: LaunchedJob) -> None:
        self._jobs.pop(job.id, None)
        for ends in job.pipes.values():
            self._close_pipe(*ends)
        if job.stdin is not None:
            os.close(job.stdin)

    def _control(self, verb: int, job: LaunchedJob) -> None:
        if verb == STOP:
            job.stopping = True
            self._signal(job, signal.SIGTERM, signal.SIGCONT)
            self._after(GRACE_SECONDS, lambda: self._kill(job))
        elif verb == PAUSE:
            # Again until nothing is new, since a process may fork between the look and the signal.
            seen: set[int] = set()
            for _ in range(MAX_PAUSE_ROUNDS):
                if seen >= (members := set(self._signal(job, signal.SIGSTOP))):
                    break
                seen |= members
        elif verb == RESUME:
            self._signal(job, signal.SIGCONT)
        elif verb == LINGER:
            job.lingers, job.exit_codes = True, [0]
            self._reap()
        elif verb == CLOSE and job.exit_codes:
            job.stopping = True
            self._kill(job)
        elif verb == CLOSE:
            self._forget(job)

    def _kill(self, job: LaunchedJob) -> None:
        if job.id not in self._jobs:
            return
        if self._signal(job, signal.SIGKILL):
            self._after(RETRY_SECONDS, lambda: self._kill(job))
        self._reap()

    def _signal(self, job: LaunchedJob, *numbers: int) -> list[int]:
        members = self._members(job)
        for number in numbers:
            for member in members:
                send(member, number)
        return members

    def _members(self, job: LaunchedJob | None) -> list[int]:
        """Every process that belongs to no other job; without /proc, the job's groups."""
        processes = living()
        if not processes:
            return [-group for group in job.groups if send(-group, 0)] if job else []
        others = {g for other in self._jobs.values() if other is not job for g in other.groups}
        me = os.getpid()
        roots = [p for p in processes if p.parent == me and not others & {p.pid, p.group}]
        return with_descendants(roots, processes)

    def _sweep(self) -> None:
        """Kill what a finished read left outside its process group."""
        if any(job.stopping for job in self._jobs.values()):
            self._after(SWEEP_SECONDS, self._sweep)
            return
        for pid in self._members(None):
            send(pid, signal.SIGKILL)

    def _clear(self) -> None:
        self._kill_everything()
        self._say(CLEARED)
        state = lasting_state(self._limits["memory_folders"])
        if state is None or state != self._state_at_start:
            raise EOFError
        if self._overlays is not None:
            refresh_caches(self._overlays)
        self._say(READY)

    def _kill_everything(self) -> None:
        jobs, self._jobs = list(self._jobs.values()), {}
        for group in [group for job in jobs for group in job.groups]:
            send(-group, signal.SIGKILL)
        try:
            while True:
                if os.waitpid(-1, os.WNOHANG)[0] == 0:
                    self._sweep()
                    time.sleep(0.001)
        except ChildProcessError:
            pass
        for reader in self._outputs:
            self._relay(reader)
        for job in jobs:
            self._forget(job)


def main(channel: int, setup: dict[str, Any]) -> None:
    os.set_inheritable(channel, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals():
        if number in CAUGHT_SIGNALS:
            signal.signal(number, lambda *_: None)
        elif signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    terminal = PseudoTerminal() if setup.get("terminal") else None
    confine(setup)
    leaks = canary(*setup["canary"]) if "canary" in setup else []
    Launcher(channel, setup, terminal).serve(leaks)
    os._exit(0)
