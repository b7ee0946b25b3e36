"""Runs a line that policy has cleared: directly if it is plain, or else in bash."""

import os
import shlex

from msgspec import Struct

from ledger.config.environment import Environment
from ledger.execution.git_guard import probe
from ledger.execution.guards import install_guard
from ledger.execution.plain import PlainRun
from ledger.format.bodies import StageEnd
from ledger.policy.decision import Decision
from ledger.policy.line import BashLine
from ledger.policy.policy import BeyondPlan, CheckedScript
from ledger.sandbox.spawn import Redirect, Runner, Spawn
from ledger.shell.ast import Refused

REFUSED = 126
# Linux takes no longer argument than 128 KiB, so a longer line reaches bash on a descriptor.
_MAX_ARGUMENT_BYTES = 120_000
_READS_LINE = 'IFS= read -rd "" -u 99; exec 99<&-; eval "unset REPLY; $REPLY"'
# Bash would leave at once with status 0, also where the command before the `&` then fails.
_WAITS_FOR_LAST = "trap 'wait ${!-} || exit $?' EXIT; "


class Execution(Struct, frozen=True):
    # -N if the last stage died of signal N.
    exit_code: int
    stages: tuple[StageEnd, ...]
    # Set if the run ended because a stage, once expanded, was stricter than the plan.
    refusal: Decision | None = None


async def execute(checked: CheckedScript, runner: Runner) -> Execution:
    decision, line = checked.decision, checked.line
    if line is None or decision.verdict == "block":
        return Execution(REFUSED, (), decision)
    run = PlainRun(checked, runner)
    try:
        if isinstance(line, BashLine):
            (code,) = (await runner.pipeline([await _bash(checked, line, runner)])).exit_codes
            return Execution(code, (StageEnd(("bash",), decision.cwd, code),))
        return Execution(await run.run(line), tuple(run.ends))
    except (BeyondPlan, Refused) as cause:
        return Execution(REFUSED, tuple(run.ends), checked.policy.stopped(decision, cause))


async def _bash(checked: CheckedScript, line: BashLine, runner: Runner) -> Spawn:
    environment = checked.policy.environment
    text = _WAITS_FOR_LAST * line.ends_in_ampersand + line.text
    variables: tuple[tuple[str, str], ...] = ()
    if not checked.decision.writes:
        home = environment.read_home
        if line.guarded and not os.path.isdir(home):
            # A cleaner of old files has come by. Starting the launcher makes the folder again.
            await runner.pipeline([])
        folders = [install_guard(home, *guarded) for guarded in sorted(line.guarded.items())]
        variables = (("PATH", ":".join((*folders, environment.read["PATH"]))),)
        top, git = str(environment.workspace), line.guarded.get("git")
        if git and not await probe(runner, git, ("git",), top, home):
            # git's guard need not look for filters in this folder.
            variables += (("TERM_MCP_NO_FILTERS", top),)
        text = _preamble(line, environment) + text
    redirects: tuple[Redirect, ...] = ()
    if len(data := os.fsencode(text)) > _MAX_ARGUMENT_BYTES:
        text, redirects = _READS_LINE, (Redirect(99, "data", data),)
    argv = ("bash", "--noprofile", "--norc", "-fc" if checked.literal_globs else "-c", "--", text)
    program, cwd = line.bash or "/bin/bash", checked.decision.cwd
    return Spawn(program=program, argv=argv, cwd=cwd, variables=variables, redirects=redirects)


def _preamble(line: BashLine, environment: Environment) -> str:
    """It shares the first line of the text, so that bash's messages keep their line numbers."""
    text = "".join(f"enable -n '{name}'; " for name in sorted(line.disabled_builtins))
    for name, real in line.lookups.items():
        lookup = f'PATH={shlex.quote(environment.project["PATH"])} {real} "$@"'
        if name == "command":
            lookup = f'case ${{1-}} in -[vV]) {lookup};; *) {real} "$@";; esac'
        text += f"{name}() {{ {lookup}; }}; "
    return text
