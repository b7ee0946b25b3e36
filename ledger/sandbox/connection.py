"""The server's end of one launcher."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol, cast

from ledger.errors import Problem
from ledger.sandbox.launcher import tree, wire
from ledger.text import visible

INTERPRETER = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
INTERPRETER_LIBRARY = f"{os.path.dirname(os.path.dirname(INTERPRETER))}/lib"
PYTHON = (INTERPRETER, "-I", "-S", "-B", "-X", "utf8")
START_SECONDS = 30
# How long a launcher may overrun a request to stop or to exit before it is killed.
PATIENCE_SECONDS = 10
_MODULES = ("wire", "tree", "terminal", "start", "limits", "covers", "confine", "reuse", "main")
# The code arrives over the channel already compiled. That is faster than a script, needs no
# readable file, and cannot be changed by a command while the server runs.
_BOOTSTRAP = """\
import marshal, sys
channel = int(sys.argv[2])
with open(channel, "rb", closefd=False) as file:
    modules, setup = marshal.loads(file.read(int.from_bytes(file.read(4), "little")))
for name, code in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main(channel, setup)
"""


class LauncherFailed(Problem):
    code = "launcher_failed"

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The command's launcher failed: {cause}. Run the command again; if this repeats, "
            "`term-mcp doctor` checks the sandbox."
        )
        self.cause = cause


class ReportListener(Protocol):
    def reported(self, kind: int, body: bytes) -> None: ...

    def lost(self, problem: LauncherFailed) -> None: ...


class Connection(asyncio.Protocol):
    def __init__(self, wrapper: Sequence[str], inherited: Sequence[int] = ()) -> None:
        """Make a launcher's process, under the `wrapper` command if there is one."""
        loop = asyncio.get_running_loop()
        self.listeners: dict[int, ReportListener] = {}
        self.problem: LauncherFailed | None = None
        # What the canary got at, if the launcher was given one.
        self.leaks: list[str] = []
        # Set where the launcher is wanted for another job. Called when the present one is over.
        self.on_release: Callable[[], None] | None = None
        # Done once the launcher's process has been reaped.
        self.gone: asyncio.Future[None] = loop.create_future()
        self._process, self._socket = _spawn(wrapper, inherited)
        self.pid = self._process.pid
        self._transport: asyncio.Transport | None = None
        self._answered = asyncio.Event()
        self._has_no_commands = asyncio.Event()
        self._partial = b""
        self._retired = False
        self._hung_up = False
        self._said_goodbye = False
        self._deadline = loop.call_later(START_SECONDS, self.abort)

    async def start(self, setup: dict[str, Any]) -> None:
        """Wait until the launcher is confined and ready."""
        try:
            await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket)
            self.send(_compiled_modules(), setup)
            await self._answered.wait()
        except BaseException:
            self.abort()
            self.connection_lost(None)
            raise
        if self.problem:
            raise self.problem

    def send(self, *fields: object) -> None:
        if self._transport and not self._hung_up and not self._transport.is_closing():
            self._transport.write(wire.request(*fields))
            self._wake()

    def release(self, job_id: int) -> None:
        self.listeners.pop(job_id, None)
        if self._retired:
            self.retire()
        elif on_release := self.on_release:
            self.on_release = None
            on_release()

    async def end_processes(self, *, may_reuse: bool) -> None:
        """Have the launcher kill all that still runs, and wait for the last output."""
        if self.problem:
            return
        self._has_no_commands.clear()
        if may_reuse and self.on_release:
            self._answered.clear()
            self._set_deadline()
            self.send(wire.CLEAR, 0)
        else:
            self.hang_up()
        await self._has_no_commands.wait()

    async def is_ready(self) -> bool:
        await self._answered.wait()
        return not (self.problem or self._hung_up)

    def retire(self) -> None:
        """Let the launcher exit once its jobs are closed."""
        self._retired = True
        if not self.listeners:
            self.hang_up()

    def hang_up(self) -> None:
        """Have the launcher kill what still runs, send the last output, and exit."""
        if not self._answered.is_set():
            self.abort()
        elif self._transport and not self._hung_up and not self._transport.is_closing():
            self._hung_up = True
            self._wake()
            self._set_deadline()
            try:
                self._transport.write_eof()
            except OSError:
                self._transport.abort()

    def abort(self) -> None:
        """Kill the launcher and its commands from outside, for when it cannot do so itself."""
        if self._process.returncode is not None:
            return
        # Not yet reaped, so the number still names our launcher and the session that it leads.
        leader = self._process.pid
        processes = tree.living()
        roots = [process for process in processes if process.session == leader]
        for pid in (*tree.with_descendants(roots, processes), leader):
            tree.send(pid, signal.SIGKILL)

    def abort_if_suspended(self) -> None:
        """For a launcher that was woken, and has been suspended again."""
        if any(p.group == self._process.pid and p.is_suspended for p in tree.living()):
            self.abort()

    def _set_deadline(self) -> None:
        self._deadline.cancel()
        self._deadline = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self.abort)

    def _wake(self) -> None:
        """A suspended launcher would hear no request. Its commands are in groups of their own."""
        if self._process.returncode is None:
            tree.send(-self._process.pid, signal.SIGCONT)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        data = self._partial + data
        start = 0
        while (body := start + wire.REPORT_HEAD_BYTES) <= len(data):
            length, job_id, kind = wire.report_head(data[start:body])
            if body + length > len(data):
                break
            start = body + length
            if listener := self.listeners.get(job_id):
                listener.reported(kind, data[body:start])
            elif kind == wire.READY:
                self.leaks = data[body:start].decode().split()
                self._deadline.cancel()
                self._answered.set()
            elif kind == wire.CLEARED:
                self._has_no_commands.set()
            elif kind == wire.BYE:
                # Its commands are gone, so nobody need wait while the launcher itself ends.
                self._said_goodbye = True
                cast(asyncio.Transport, self._transport).abort()
        self._partial = data[start:]

    def connection_lost(self, exc: Exception | None) -> None:
        if self.problem:
            return
        self._deadline.cancel()
        if not self._said_goodbye:
            self.abort()
        silent = "the server is shutting down" if self._said_goodbye else "it was killed"
        self.problem = LauncherFailed(self._last_words() or silent)
        self._answered.set()
        self._has_no_commands.set()
        for listener in list(self.listeners.values()):
            listener.lost(self.problem)
        self._reap(0.001)

    def _last_words(self) -> str:
        assert self._process.stderr
        with self._process.stderr as stderr:
            os.set_blocking(stderr.fileno(), False)
            lines = (stderr.read() or b"").decode(errors="replace").splitlines()
        return visible(lines[-1][:500].rstrip(".")) if lines else ""

    def _reap(self, wait_seconds: float) -> None:
        if self._process.poll() is None:
            self._wake()
            asyncio.get_running_loop().call_later(wait_seconds, self._reap, wait_seconds * 1.5)
        else:
            self.gone.set_result(None)


def python_variables() -> dict[str, str]:
    """Some builds of Python need this. The variable's other folders could lie in the workspace."""
    needs_library = INTERPRETER_LIBRARY in os.environ.get("LD_LIBRARY_PATH", "")
    return {"LD_LIBRARY_PATH": INTERPRETER_LIBRARY} if needs_library else {}


def _spawn(
    wrapper: Sequence[str], inherited: Sequence[int]
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    python = [*PYTHON, "-c", _BOOTSTRAP, "term-mcp-launcher"]
    try:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [*wrapper, *python, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[*inherited, theirs.fileno()],
                env=python_variables(),
                cwd="/",
                start_new_session=True,
            )
    except OSError as error:
        raise LauncherFailed(str(error)) from error
    return process, ours


@cache
def _compiled_modules() -> list[tuple[str, Any]]:
    names = [f"ledger.sandbox.launcher.{name}" for name in _MODULES]
    return [(name, cast(Any, find_spec(name)).loader.get_code(name)) for name in names]
