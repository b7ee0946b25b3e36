"""Walks a script without running it, to find every stage that it could start.

It assumes that each `cd` succeeds, leaves globs as written, and puts `{}` for what only the run can
know. The interpreter holds the run to that picture.
"""

from functools import partial

from ledger.policy import builtins
from ledger.policy.classify import (
    ClassifiedStage,
    Classifier,
    ResolvedCommand,
    child_shell,
    refused,
)
from ledger.policy.globs import check_start
from ledger.policy.programs.find import Find
from ledger.policy.programs.rule import Argv
from ledger.policy.programs.xargs import Xargs
from ledger.policy.wrappers import InlineScript
from ledger.shell.ast import (
    UNKNOWN,
    Command,
    Group,
    Loop,
    Refused,
    Script,
    Simple,
    too_large,
    unsupported,
)
from ledger.shell.budget import COMMAND_STEPS, Budget
from ledger.shell.parser import parse
from ledger.shell.state import Shell

MAX_INLINED = 4
# Their scripts are read a character at a time.
_SCRIPTED = ("read.sed", "read.awk")


class Planner:
    def __init__(self, examiner: Classifier, work: Budget, literal_globs: bool) -> None:
        self.findings: list[ClassifiedStage] = []
        # For each command of the outermost script, by identity: what was found in it.
        self.by_command: dict[int, list[ClassifiedStage]] = {}
        self._examiner = examiner
        self._glob = None if literal_globs else partial(check_start, examiner.paths, work)
        self._inlined = 0

    def script(self, script: Script, shell: Shell, fed: bool = False) -> None:
        """`fed` says that its input is a pipe or a file, which only one pipeline can have."""
        if fed and sum(not _is_builtin(pipeline.commands[0]) for pipeline in script) > 1:
            raise _shared_input()
        shell.is_planning = True
        for pipeline in script:
            forks = len(pipeline.commands) > 1 or pipeline.after == "||"
            for index, command in enumerate(pipeline.commands):
                self._command(command, shell.copy() if forks else shell, fed or index > 0)

    def _command(self, command: Command, shell: Shell, fed: bool) -> None:
        shell.work.spend(COMMAND_STEPS + (len(shell.variables) + len(shell.exported)) // 4)
        start = len(self.findings)
        if command.redirections:
            shell.work.spend(COMMAND_STEPS // 2 * len(command.redirections))
            fed = fed or any(redirection.fd == 0 for redirection in command.redirections)
        if isinstance(command, Simple):
            try:
                call = self._examiner.simple(command, shell, self._glob, expanded=False)
            except Refused as refusal:
                if refusal.code == "too_large":
                    raise
                argv = tuple(word for word in command.words if isinstance(word, str))
                call = ResolvedCommand((), [refused(argv, refusal)], {})
            if command.assignments:
                shell.work.spend_on_text(0, len(command.assignments))
            self._call(call, shell, fed)
        else:
            found: list[ClassifiedStage] = []
            self._examiner.redirects(command.redirections, shell, self._glob, found)
            self._add(found, shell)
        if not self._inlined:
            self.by_command.setdefault(id(command), []).extend(self.findings[start:])
        if isinstance(command, Group):
            self.script(command.body, shell.copy() if command.subshell else shell, fed)
        elif isinstance(command, Simple):
            return
        elif fed:
            raise _shared_input()
        elif isinstance(command, Loop):
            for value in shell.fields(command.words, self._glob):
                builtins.assign(shell, command.name, value)
                self.script(command.body, shell)
        else:
            self.script(command.condition, shell)
            self.script(command.otherwise, shell.copy())
            self.script(command.body, shell)

    def _call(self, call: ResolvedCommand, shell: Shell, fed: bool) -> None:
        self._add(call.findings, shell)
        ours = call.ours
        if ours is None:
            if call.argv and call.is_builtin and call.argv != ("exit", UNKNOWN):
                builtins.apply(shell, call.argv)
            return
        self._inlined += 1
        check_depth(self._inlined)
        if isinstance(ours, InlineScript):
            self.script(parse(ours.source, shell.work)[0], child_shell(shell, call), fed)
        elif isinstance(ours, Xargs):
            self._started(ours.planned_command, child_shell(shell, call))
        elif isinstance(ours, Find):
            for action in ours.actions:
                start = len(self.findings)
                if action.how != "print":
                    self._started(action.argv, child_shell(shell, call))
                for finding in self.findings[start:] if action.in_folder else ():
                    finding.cwd = UNKNOWN
        self._inlined -= 1

    def _started(self, argv: Argv, shell: Shell) -> None:
        self._command(Simple([], list(argv), []), shell, False)

    def _add(self, findings: list[ClassifiedStage], shell: Shell) -> None:
        self.findings += findings
        for finding in findings:
            finding.cwd, argv = shell.cwd, finding.stage.argv
            characters = sum(map(len, argv))
            shell.work.spend_on_text(characters, len(argv))
            if finding.stage.rule in _SCRIPTED:
                shell.work.spend(characters)


def check_depth(inlined: int) -> None:
    if inlined > MAX_INLINED:
        raise too_large(f"It nests over {MAX_INLINED} of xargs, find and `sh -c`")


def _is_builtin(command: Command) -> bool:
    if not isinstance(command, Simple):
        return False
    return not command.words or command.words[0] in (*builtins.BUILTINS, "echo", "printf")


def _shared_input() -> Refused:
    return unsupported(
        "A pipe or `<` into a loop, an `if` or a list of commands",
        "Pipe into one command, or use `xargs -I{} sh -c '...'`.",
    )
