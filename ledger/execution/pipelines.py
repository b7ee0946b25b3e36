"""Starts the programs of calls that have been judged, and records how they ended."""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from ledger.execution import git_guard
from ledger.execution.streams import Sink, Streams
from ledger.format.bodies import StageEnd
from ledger.policy.classify import Prefix, ResolvedCommand
from ledger.policy.paths import resolve
from ledger.policy.policy import CheckedScript
from ledger.policy.programs.rule import Argv, GitCall
from ledger.sandbox.spawn import Redirect, Runner, Spawn
from ledger.shell.ast import Refused, too_large

MAX_HELD_BYTES = 16 << 20
# A loop or xargs can start any number of programs; the record keeps the first ones and the last.
MAX_RECORDED_STAGES = 256
MAX_RECORDED_CHARACTERS = 1 << 19
TIMED_OUT = 124


class Stopped(Exception):
    """The run was cancelled, or timed out."""


class Wrapping(Struct, frozen=True):
    """A real wrapper around every program below it. They share timeout's one limit."""

    argv: Argv
    deadline: float | None


def wrappings(prefixes: Sequence[Prefix]) -> tuple[Wrapping, ...]:
    return tuple(
        Wrapping(prefix.argv, time.monotonic() + prefix.seconds if prefix.seconds else None)
        for prefix in prefixes
        if prefix.seconds != 0
    )


class PipelineRunner:
    def __init__(self, judgement: CheckedScript, runner: Runner) -> None:
        self.ends: list[StageEnd] = []
        self.last_exit_code = 0
        self._recorded_characters = 0
        self._runner = runner
        self._examiner = judgement.policy.examiner
        self._writes = judgement.decision.writes
        self._is_confined = judgement.policy.terms.sandbox_level != "none"
        self._temporary_files: list[str] = []

    def check_running(self) -> None:
        if self._runner.stopped:
            raise Stopped

    async def pipeline(
        self,
        calls: Sequence[ResolvedCommand],
        cwd: str,
        streams: Streams,
        around: tuple[Wrapping, ...],
    ) -> tuple[int, ...]:
        try:
            spawns = []
            for index, call in enumerate(calls):
                inherited = streams.redirects(first=index == 0, last=index == len(calls) - 1)
                spawns.append(await self._spawn(call, cwd, inherited, around))
            exit_codes = await self._run(spawns, streams.runner_stdout)
        finally:
            while self._temporary_files:
                with suppress(OSError):
                    os.unlink(self._temporary_files.pop())
        for call, exit_code in zip(calls, exit_codes, strict=True):
            self.record(call.argv, cwd, exit_code)
        return exit_codes

    def record(self, argv: Argv, cwd: str, exit_code: int) -> None:
        self.last_exit_code = exit_code
        is_full = self._recorded_characters > MAX_RECORDED_CHARACTERS
        if is_full or len(self.ends) >= MAX_RECORDED_STAGES:
            self.ends.pop()
        self._recorded_characters += sum(map(len, argv))
        self.ends.append(StageEnd(argv, cwd, exit_code))

    async def open(self, redirects: Sequence[Redirect], cwd: str, streams: Streams) -> bool:
        """Create, empty or try the files as a shell would, from inside the sandbox."""
        if not any(isinstance(r.target, str) and r.target != "/dev/null" for r in redirects):
            return True
        return await self._helper("true", cwd, streams, redirects) == 0

    async def read_input(self, cwd: str, streams: Streams) -> bytes:
        if isinstance(streams.source, bytes):
            return streams.source
        held = bytearray()
        await self._helper("cat", cwd, Streams(streams.source, held, streams.err))
        return bytes(held)

    async def write(self, sink: Sink, text: str, cwd: str) -> None:
        data = os.fsencode(text)
        if isinstance(sink, int):
            self._runner.emit("stdout" if sink == 1 else "stderr", data)
        elif isinstance(sink, bytearray):
            _hold(sink, data)
        elif sink != "/dev/null":
            await self._helper("cat", cwd, Streams(data, sink))

    async def _helper(
        self, name: str, cwd: str, streams: Streams, own: Sequence[Redirect] = ()
    ) -> int:
        redirects = (*streams.redirects(first=True, last=True), *own)
        program = self._examiner.system_program(name) or f"/bin/{name}"
        spawn = Spawn(program=program, argv=(name,), cwd=cwd, redirects=redirects)
        return (await self._run([spawn], streams.runner_stdout))[0]

    async def _run(self, spawns: list[Spawn], stdout: Sink) -> tuple[int, ...]:
        self.check_running()
        if not isinstance(stdout, bytearray):
            return (await self._runner.pipeline(spawns)).exit_codes
        end = await self._runner.pipeline(spawns, capture_bytes=MAX_HELD_BYTES + 1 - len(stdout))
        _hold(stdout, end.captured)
        return end.exit_codes

    async def _spawn(
        self,
        call: ResolvedCommand,
        cwd: str,
        inherited: list[Redirect],
        around: tuple[Wrapping, ...],
    ) -> Spawn:
        for root in call.follows:
            real = resolve(cwd, root)
            if os.path.isdir(real):
                check = self._examiner.paths.check_links_below
                await asyncio.to_thread(check, real, lambda: self._runner.stopped)
        program, argv = call.program, call.argv
        variables = (*self._path_variables(call), *call.variables.items())
        if call.git:
            argv, guards = await self._guard_git(call, cwd)
            variables += guards
        for wrapping in reversed(around + wrappings(call.prefixes) if call.prefixes else around):
            limit: Argv = ()
            if wrapping.deadline:
                limit = (f"{max(wrapping.deadline - time.monotonic(), 0.001):.3f}",)
            argv = (*wrapping.argv, *limit, program, *argv[1:])
            program = wrapping.argv[0]
        redirects = (*inherited, *call.redirects)
        return Spawn(program=program, argv=argv, cwd=cwd, variables=variables, redirects=redirects)

    def _path_variables(self, call: ResolvedCommand) -> tuple[tuple[str, str], ...]:
        """`which` answers for project code. Other reads may start helpers, so not the project's."""
        name = os.path.basename(call.program)
        as_project_code = not call.is_read or name in ("env", "printenv")
        if name == "which" or (as_project_code and call.virtualenv):
            activated = (("VIRTUAL_ENV", call.virtualenv),) if call.virtualenv else ()
            return (*activated, ("PATH", self._examiner.search_path(call)))
        if as_project_code or "PATH" in call.variables or not self._writes:
            return ()
        return (("PATH", self._examiner.environment.read["PATH"]),)

    async def _guard_git(
        self, call: ResolvedCommand, cwd: str
    ) -> tuple[Argv, tuple[tuple[str, str], ...]]:
        git = call.git
        assert git
        folder = resolve(cwd, git.folder)
        probed = b""
        if git.subcommand in git_guard.READS_WORK_TREE:
            probed = await self._probe_git(call, git, cwd)
        argv, variables = git_guard.harmless(call.argv, git, folder, probed, self._examiner.paths)
        if git.subcommand == "diff" and not self._is_confined:
            scratch = self._examiner.environment.scratch
            if copy := await asyncio.to_thread(git_guard.copy_index, folder, scratch):
                self._temporary_files.append(copy)
                variables += (("GIT_INDEX_FILE", copy),)
        return argv, variables

    async def _probe_git(self, call: ResolvedCommand, git: GitCall, cwd: str) -> bytes:
        """The probe doubles the cost of a git read, so the usual answer is kept."""
        usual = self._examiner.usual_git_probes
        is_usual = (
            not (self._writes or call.variables)
            and (cwd, git.subcommand_index) == (self._examiner.paths.workspace, 1)
            and git_guard.adds_nothing_to_probe(cwd)
        )
        if is_usual and call.program in usual:
            return usual[call.program]
        probe = Spawn(
            program=call.program,
            argv=(*call.argv[: git.subcommand_index], *git_guard.PROBE),
            cwd=cwd,
            variables=tuple(call.variables.items()),
            redirects=(Redirect(0, "read", "/dev/null"), Redirect(2, "append", "/dev/null")),
        )
        probed = bytearray()
        (exit_code,) = await self._run([probe], probed)
        # 1 is no match. 128 is a fault, which the real call will meet and report.
        if exit_code not in (0, 1, 128):
            self.check_running()
            raise Refused("project_code", "git could not list its configuration. Try again.")
        if is_usual and exit_code != 128:
            usual[call.program] = bytes(probed)
        return bytes(probed)


def _hold(held: bytearray, data: bytes) -> None:
    held += data
    if len(held) > MAX_HELD_BYTES:
        raise too_large("Over 16 MiB flowed into or out of a loop, a group, xargs or find -exec")
