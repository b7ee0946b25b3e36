"""Runs a plain line without a shell, asking policy again just before each command starts."""

import os
from collections.abc import Sequence
from contextlib import suppress

from anyio import to_thread

from ledger.execution import git_guard
from ledger.format.bodies import Stage, StageEnd
from ledger.policy.classify import ClassifiedStage
from ledger.policy.line import PlainCommand, PlainLine
from ledger.policy.policy import CheckedScript
from ledger.sandbox.spawn import Redirect, Runner, Spawn
from ledger.shell.ast import Redirection

# The record keeps the first stages and the last, since globs can make each of them long.
MAX_RECORDED_STAGES = 256
MAX_RECORDED_CHARACTERS = 1 << 19
# The launcher reports a program that is not there, on the command's own stderr.
_NO_PROGRAM = "/dev/absent"


class PlainRun:
    def __init__(self, checked: CheckedScript, runner: Runner) -> None:
        self.ends: list[StageEnd] = []
        self._recorded_characters = 0
        self._runner, self._policy = runner, checked.policy
        self._paths, self._environment = self._policy.paths, self._policy.environment
        self._cwd, self._writes = checked.decision.cwd, checked.decision.writes
        self._literal_globs = checked.literal_globs
        self._temporary_files: list[str] = []
        self._variables: tuple[tuple[str, str], ...] = ()

    async def run(self, line: PlainLine) -> int:
        status = 0
        for after, commands in line.pipelines:
            if self._runner.stopped:
                return status or -15
            if after == ";" or (after == "&&") == (status == 0):
                try:
                    status = await self._pipeline(commands)
                finally:
                    while self._temporary_files:
                        with suppress(OSError):
                            os.unlink(self._temporary_files.pop())
        return status

    async def _pipeline(self, commands: Sequence[PlainCommand]) -> int:
        cwd, judge, stages = self._cwd, self._policy.judge_again, []
        for planned in commands:
            if any(word.globs for word in planned.command.words):
                # A glob on a large tree would hold up the event loop.
                stages.append(await to_thread.run_sync(judge, planned, cwd, self._literal_globs))
            else:
                stages.append(judge(planned, cwd, self._literal_globs))
        if stages[0].stage.argv[0] == "cd":
            exit_codes: Sequence[int] = [self._change_folder(stages[0].stage.argv[1])]
        else:
            pairs = zip(stages, commands, strict=True)
            spawns = [await self._spawn(found, one.command.redirections) for found, one in pairs]
            exit_codes = (await self._runner.pipeline(spawns)).exit_codes
        for found, exit_code in zip(stages, exit_codes, strict=True):
            is_full = self._recorded_characters > MAX_RECORDED_CHARACTERS
            if is_full or len(self.ends) >= MAX_RECORDED_STAGES:
                self.ends.pop()
            self._recorded_characters += sum(map(len, found.stage.argv))
            self.ends.append(StageEnd(found.stage.argv, cwd, exit_code))
        return exit_codes[-1]

    def _change_folder(self, target: str) -> int:
        try:
            os.stat(os.path.join(self._cwd, target, "."))
        except OSError as error:
            self._runner.emit("stderr", os.fsencode(f"term-mcp: cd: {target}: {error.strerror}\n"))
            return 1
        self._variables = (("OLDPWD", self._cwd),)
        self._cwd = self._paths.resolve(self._cwd, target)
        return 0

    async def _spawn(self, found: ClassifiedStage, redirections: Sequence[Redirection]) -> Spawn:
        for root in found.effects.follows:
            if os.path.isdir(real := self._paths.resolve(self._cwd, root)):
                check = self._paths.check_links_below
                await to_thread.run_sync(check, real, lambda: self._runner.stopped)
        stage = found.stage
        argv, variables = stage.argv, self._variables + self._search_path(stage)
        if found.effects.replacement:
            argv = (*found.effects.replacement, *argv[1:])
        if (git := found.effects.git) and stage.kind == "read" and stage.program:
            folder = self._paths.resolve(self._cwd, git.folder)
            probed, start = b"", argv[: git.subcommand_index]
            if git.subcommand in git_guard.READS_WORK_TREE:
                may_reuse = not self._writes and self._cwd == self._paths.workspace
                home = self._environment.read_home if may_reuse else None
                probed = await git_guard.probe(self._runner, stage.program, start, self._cwd, home)
            argv, guards = git_guard.harmless(argv, git, folder, probed, self._paths)
            variables += guards
            if git.subcommand == "diff" and self._policy.sandbox_level == "none":
                scratch = self._environment.scratch
                if copy := await to_thread.run_sync(git_guard.copy_index, folder, scratch):
                    self._temporary_files.append(copy)
                    variables += (("GIT_INDEX_FILE", copy),)
        # A script's $0 is the path that it was started by.
        is_relative = stage.program == f"{self._cwd}/{argv[0]}" and "/" in argv[0]
        return Spawn(
            program=argv[0] if is_relative else stage.program or _NO_PROGRAM,
            argv=argv,
            cwd=self._cwd,
            variables=variables,
            redirects=tuple(map(_redirect, redirections)),
        )

    def _search_path(self, stage: Stage) -> tuple[tuple[str, str], ...]:
        """`which` looks where project code does. Other reads start no helper of the project's."""
        name = os.path.basename(stage.program)
        if name == "which":
            return (("PATH", self._environment.project["PATH"]),)
        is_read = stage.kind in ("read", "long") and name not in ("env", "printenv")
        narrows = is_read and self._writes
        return (("PATH", self._environment.read["PATH"]),) if narrows else ()


def _redirect(redirection: Redirection) -> Redirect:
    fd, action, text = redirection.fd, redirection.action, redirection.target.text
    if action == "duplicate":
        return Redirect(fd, action, int(text))
    return Redirect(fd, action, os.fsencode(text) if action == "data" else text)
