"""Runs a judged script as bash would, asking policy again just before each command starts."""

import asyncio
import os
import shlex
import time
from collections.abc import Sequence
from functools import partial

from msgspec import Struct, structs

from ledger.execution.matches_plan import is_cleared
from ledger.execution.pipelines import TIMED_OUT, PipelineRunner, Stopped, Wrapping, wrappings
from ledger.execution.streams import Streams
from ledger.format.bodies import StageEnd
from ledger.policy import builtins, globs
from ledger.policy.classify import ClassifiedStage, Lookup, ResolvedCommand, child_shell, refused
from ledger.policy.decision import Decision
from ledger.policy.paths import resolve
from ledger.policy.planner import check_depth
from ledger.policy.policy import CheckedScript
from ledger.policy.programs.find import Action, Find
from ledger.policy.programs.rule import Argv
from ledger.policy.programs.xargs import UnmatchedQuote, Xargs, batches
from ledger.policy.wrappers import InlineScript
from ledger.sandbox.spawn import Runner
from ledger.shell.ast import (
    Command,
    Group,
    Loop,
    Pipeline,
    Refused,
    Script,
    Simple,
)
from ledger.shell.budget import for_decision
from ledger.shell.parser import parse
from ledger.shell.state import Globber, Shell, as_shell_status

REFUSED = 126
NOT_FOUND = 127
_QUICK_CHARACTERS = 4096


class Execution(Struct, frozen=True):
    # -N if the last stage died of signal N.
    exit_code: int
    stages: tuple[StageEnd, ...]
    # Set if the run ended because a stage, once expanded, was stricter than the plan.
    refusal: Decision | None = None


class _Context(Struct, frozen=True):
    streams: Streams = Streams()
    around: tuple[Wrapping, ...] = ()
    # Inside xargs, find or `sh -c`: what the plan found in that command, and how deep we are.
    cleared: Sequence[ClassifiedStage] = ()
    inlined: int = 0
    # Where a failure is being tested for, `set -e` does not apply.
    tested: bool = False
    in_loop: bool = False


class _Exit(Exception):
    """Leaves the nearest subshell with its `status`."""


class _Continue(Exception):
    pass


class _Break(Exception):
    pass


class _Stricter(Exception):
    def __init__(self, findings: list[ClassifiedStage]) -> None:
        self.findings = findings


_OUTERMOST = _Context()


async def interpret(judgement: CheckedScript, runner: Runner) -> Execution:
    decision = judgement.decision
    if decision.verdict == "block":
        return Execution(REFUSED, (), decision)
    starter = PipelineRunner(judgement, runner)
    shell = Shell(decision.cwd, judgement.environment)
    try:
        exit_code = await _Interpreter(judgement, starter).subshell(judgement.script, shell)
        return Execution(exit_code, tuple(starter.ends))
    except Stopped:
        return Execution(starter.last_exit_code or -15, tuple(starter.ends))
    except Refused as refusal:
        findings = [refused((), refusal)]
    except _Stricter as stricter:
        findings = stricter.findings
    late = judgement.policy.decide(findings, decision.cwd, 0, decision.words)
    reason = "The run stopped here: once its arguments were known, a stage went beyond the plan."
    if late.verdict != "block":
        reason += " Plan it again with its folder and arguments written out."
    late = structs.replace(
        late,
        verdict="block",
        risk="blocked",
        codes=("changed_at_start", *late.codes),
        reasons=(reason, *late.reasons),
        timeout_ms=decision.timeout_ms,
    )
    return Execution(REFUSED, tuple(starter.ends), late)


class _Interpreter:
    def __init__(self, judgement: CheckedScript, starter: PipelineRunner) -> None:
        self._judgement = judgement
        self._examiner = judgement.policy.examiner
        self._starter = starter

    async def subshell(self, script: Script, shell: Shell, context: _Context = _OUTERMOST) -> int:
        try:
            return await self._script(script, shell, structs.replace(context, in_loop=False))
        except _Exit:
            return shell.status

    async def _script(self, script: Script, shell: Shell, context: _Context) -> int:
        for index, pipeline in enumerate(script, 1):
            if pipeline.after != ";" and (pipeline.after == "&&") != (shell.status == 0):
                continue
            tested = pipeline.negated or (index < len(script) and script[index].after != ";")
            inner = structs.replace(context, tested=True) if tested else context
            started = time.monotonic()
            status = await self._pipeline(pipeline, shell, inner)
            shell.status = int(status == 0) if pipeline.negated else status
            if pipeline.timed:
                minutes, seconds = divmod(time.monotonic() - started, 60)
                report = f"\nreal\t{minutes:.0f}m{seconds:.3f}s\n"
                await self._starter.write(context.streams.err, report, shell.cwd)
            if status and "errexit" in shell.options and not inner.tested and _can_exit(pipeline):
                raise _Exit
        return shell.status if script else 0

    async def _pipeline(self, pipeline: Pipeline, shell: Shell, context: _Context) -> int:
        commands = pipeline.commands
        if len(commands) == 1:
            return await self._command(commands[0], shell, context)
        self._start_afresh(shell)
        shells = [shell.copy() for _ in commands]
        calls = [
            await self._examine(command, own, context) if isinstance(command, Simple) else None
            for command, own in zip(commands, shells, strict=True)
        ]
        statuses: list[int] = []
        source, outer = context.streams.source, context.streams
        while (start := len(statuses)) < len(commands):
            programs: list[ResolvedCommand] = []
            for call in calls[start:]:
                if not (call and call.program and call.ours is None):
                    break
                programs.append(call)
            held = bytearray()
            is_last = start + (len(programs) or 1) == len(commands)
            streams = Streams(source, outer.out if is_last else held, outer.err)
            if programs:
                statuses += await self._starter.pipeline(
                    programs, shell.cwd, streams, context.around
                )
            else:
                inner = structs.replace(context, streams=streams, in_loop=False)
                try:
                    status = await self._command(
                        commands[start], shells[start], inner, calls[start]
                    )
                except _Exit:
                    status = shells[start].status
                statuses.append(status)
            source = bytes(held)
        if "pipefail" in shell.options and not statuses[-1]:
            return as_shell_status(next(filter(None, reversed(statuses)), 0))
        return statuses[-1]

    async def _command(
        self, command: Command, shell: Shell, context: _Context, call: ResolvedCommand | None = None
    ) -> int:
        if any(w.deadline and w.deadline <= time.monotonic() for w in context.around):
            shell.status = TIMED_OUT
            raise _Exit
        self._start_afresh(shell)
        if isinstance(command, Simple):
            call = call or await self._examine(command, shell, context)
            return await self._call(call, shell, context, self._cleared(command, context))
        found: list[ClassifiedStage] = []
        redirects = self._examiner.redirects(command.redirections, shell, self._glob(shell), found)
        self._check(found, shell.cwd, self._cleared(command, context))
        if not await self._starter.open(redirects, shell.cwd, context.streams):
            return 1
        context = structs.replace(context, streams=context.streams.redirected(redirects))
        if isinstance(command, Group):
            if command.subshell:
                return await self.subshell(command.body, shell.copy(), context)
            return await self._script(command.body, shell, context)
        if isinstance(command, Loop):
            return await self._loop(command, shell, structs.replace(context, in_loop=True))
        failed = await self._script(command.condition, shell, structs.replace(context, tested=True))
        return await self._script(command.otherwise if failed else command.body, shell, context)

    async def _loop(self, loop: Loop, shell: Shell, context: _Context) -> int:
        status = 0
        for value in await asyncio.to_thread(shell.fields, loop.words, self._glob(shell)):
            await self._breathe()
            builtins.assign(shell, loop.name, value)
            try:
                status = await self._script(loop.body, shell, context)
            except _Continue:
                status = shell.status = 0
            except _Break:
                return 0
        return status

    def _start_afresh(self, shell: Shell) -> None:
        shell.work.renew()
        self._examiner.paths.look_again()

    async def _examine(self, simple: Simple, shell: Shell, context: _Context) -> ResolvedCommand:
        self._starter.check_running()
        examine = self._examiner.simple
        literal = [word for word in simple.words if isinstance(word, str)]
        if len(literal) == len(simple.words) and sum(map(len, literal)) < _QUICK_CHARACTERS:
            glob = self._glob(shell) if simple.redirections else None
            call = examine(simple, shell, glob, expanded=context.inlined > 0)
        else:
            # A glob on a large tree, or a long line from xargs, would hold up the event loop.
            expanded = context.inlined > 0 or len(literal) < len(simple.words)
            glob = self._glob(shell)
            call = await asyncio.to_thread(examine, simple, shell, glob, expanded=expanded)
        self._check(call.findings, shell.cwd, self._cleared(simple, context))
        if call.argv and "xtrace" in shell.options:
            trace = f"+ {shlex.join(call.argv)}\n"
            await self._starter.write(context.streams.err, trace, shell.cwd)
        return call

    def _cleared(self, command: Command, context: _Context) -> Sequence[ClassifiedStage]:
        return context.cleared if context.inlined else self._judgement.cleared.get(id(command), ())

    def _check(
        self, findings: list[ClassifiedStage], cwd: str, cleared: Sequence[ClassifiedStage]
    ) -> None:
        for finding in findings:
            if not is_cleared(finding, cwd, cleared, self._judgement.policy.terms):
                raise _Stricter([finding])

    def _glob(self, shell: Shell) -> Globber:
        if self._judgement.literal_globs:
            return None
        names = ("LC_ALL", "LC_COLLATE", "LANG")
        collation = next(filter(None, map(shell.environment.get, names)), "")
        return partial(globs.expand, self._examiner.paths, collation)

    async def _breathe(self) -> None:
        """A loop of builtins never waits, so it must let a cancel or a timeout through."""
        await asyncio.sleep(0)
        self._starter.check_running()

    async def _call(
        self,
        call: ResolvedCommand,
        shell: Shell,
        context: _Context,
        cleared: Sequence[ClassifiedStage],
    ) -> int:
        starter, cwd = self._starter, shell.cwd
        if call.program and call.ours is None:
            return (await starter.pipeline([call], cwd, context.streams, context.around))[0]
        if not await starter.open(call.redirects, cwd, context.streams):
            return 1
        streams = context.streams.redirected(call.redirects)
        if not call.argv:
            return 0
        check_depth(context.inlined)
        around = context.around + wrappings(call.prefixes)
        inner = _Context(streams, around, cleared, context.inlined + 1)
        ours = call.ours
        if isinstance(ours, InlineScript):
            script = parse(ours.source, for_decision(ours.source))[0]
            return await self.subshell(script, child_shell(shell, call), inner)
        if isinstance(ours, Xargs):
            status = await self._xargs(ours, call, child_shell(shell, call), inner)
        elif isinstance(ours, Find) and call.program:
            return await self._find(ours, call, child_shell(shell, call), inner)
        elif isinstance(ours, Lookup):
            status = await self._look_up(ours, call, shell, streams)
        elif call.is_builtin:
            status = await self._builtin(call.argv, shell, streams)
            if context.in_loop and call.argv[0] in ("break", "continue"):
                raise _Break if call.argv[0] == "break" else _Continue
        else:
            await starter.write(streams.err, f"{call.argv[0]}: command not found\n", cwd)
            status = NOT_FOUND
        starter.record(call.argv, cwd, status)
        return status

    async def _builtin(self, argv: Argv, shell: Shell, streams: Streams) -> int:
        if failure := builtins.failure(shell, argv):
            await self._starter.write(streams.err, failure, shell.cwd)
            return 1
        builtins.apply(shell, argv)
        if argv == ("cd", "-"):
            await self._starter.write(streams.out, shell.cwd + "\n", shell.cwd)
        elif argv[0] == "exit":
            shell.status = int(argv[1]) % 256 if argv[1:] else shell.status
            raise _Exit
        return 0

    async def _look_up(
        self, lookup: Lookup, call: ResolvedCommand, shell: Shell, streams: Streams
    ) -> int:
        found = []
        for name in lookup.names:
            path = self._examiner.search(name, call, shell)
            found.append(bool(path))
            if path:
                line = f"{name} is {path}\n" if lookup.in_words else f"{path}\n"
                await self._starter.write(streams.out, line, shell.cwd)
            elif lookup.in_words:
                await self._starter.write(streams.err, f"{name}: not found\n", shell.cwd)
        return int(not (all if lookup.in_words else any)(found or [True]))

    async def _start(self, argv: Argv, shell: Shell, context: _Context) -> int:
        """One of the command lines that xargs or find builds."""
        await self._breathe()
        script = [Pipeline([Simple([], list(argv), [])])]
        return await self.subshell(script, shell.copy(), context)

    async def _xargs(
        self, xargs: Xargs, call: ResolvedCommand, shell: Shell, context: _Context
    ) -> int:
        text = os.fsdecode(await self._starter.read_input(shell.cwd, context.streams))
        context = structs.replace(context, streams=context.streams.without_input())
        say = partial(self._starter.write, context.streams.err, cwd=shell.cwd)
        result = 0
        try:
            for argv in xargs.command_lines(text):
                if xargs.verbose:
                    await say(" ".join(argv) + "\n")
                status = await self._start(argv, shell, context)
                if status < 0 or status == 255:
                    return 125 if status < 0 else 124
                if status == NOT_FOUND and not self._examiner.search(argv[0], call, shell):
                    return status
                result = 123 if status else result
        except UnmatchedQuote:
            await say("xargs: unmatched quote; use -0 or -d '\\n' for names that hold quotes\n")
            return 1
        return result

    async def _find(
        self, find: Find, call: ResolvedCommand, shell: Shell, context: _Context
    ) -> int:
        held = bytearray()
        listing = structs.replace(call, argv=find.listing, redirects=(), prefixes=())
        streams = Streams("/dev/null", held, context.streams.err)
        (status,) = await self._starter.pipeline([listing], shell.cwd, streams, context.around)
        batched: list[list[list[str]]] = [[] for _ in find.actions]
        for name in os.fsdecode(bytes(held)).split("\0")[:-1]:
            for action, batch in zip(find.actions, batched, strict=True):
                if action.how == "batch":
                    batch.append([name])
                elif await self._act(action, name, shell, context):
                    break
        for action, batch in zip(find.actions, batched, strict=True):
            for argv in batches(action.argv[:-1], batch):
                if await self._start(argv, shell, context):
                    status = status or 1
        return status

    async def _act(self, action: Action, name: str, shell: Shell, context: _Context) -> int:
        if action.how == "print":
            await self._starter.write(context.streams.out, name + action.argv[0], shell.cwd)
            return 0
        if action.in_folder:
            folder, base = os.path.split(name.rstrip("/"))
            shell, name = structs.replace(shell, cwd=resolve(shell.cwd, folder)), f"./{base}"
            self._examiner.paths.check(folder, shell.cwd, "list", named=False)
        return await self._start(tuple(w.replace("{}", name) for w in action.argv), shell, context)


def _can_exit(pipeline: Pipeline) -> bool:
    """A group, a loop or an `if` leaves `set -e` to the commands inside it."""
    first, *others = pipeline.commands
    return (
        bool(others) or isinstance(first, Simple) or (isinstance(first, Group) and first.subshell)
    )
