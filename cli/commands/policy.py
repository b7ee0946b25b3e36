"""`policy check` and `policy show`."""

import textwrap
from collections.abc import Sequence
from typing import Annotated

import typer

from cli import context
from cli.terminal.output import JsonFlag, print_json
from ledger.config.boundary import Boundary
from ledger.config.policy_file import load_operator_policy
from ledger.config.secret_files import SECRET_FILES
from ledger.config.settings import Settings, check_workspace
from ledger.format.codec import map_text
from ledger.policy.decision import Decision
from ledger.policy.verdict import KINDS, TABLE
from ledger.text import storable, visible
from projections.display.stages import stage_text


def check(
    command: Annotated[str, typer.Argument(help="The command line, quoted as one argument.")],
    cwd: Annotated[str | None, typer.Option(help="A folder in the workspace.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds.")] = None,
    json: JsonFlag = False,
) -> None:
    """Print a command's verdict, rule and stages. Nothing runs and nothing is recorded.

    Exits with 1 if the command is blocked.

    Example: term-mcp policy check "git diff --stat | tail -1"
    """
    import asyncio

    decision = asyncio.run(_decide(context.settings(), command, cwd, timeout))
    if json:
        print_json(map_text(decision, storable))
    else:
        _say("verdict", f"{decision.verdict} ({decision.kind}, risk {decision.risk})")
        _say("rule", decision.rule)
        for reason in decision.reasons:
            _say("reason", reason)
        for stage in decision.stages:
            if text := stage_text(stage):
                _say("stage", f"{text}  [{stage.kind}: {stage.rule}]")
    if decision.verdict == "block":
        raise typer.Exit(1)


def show(json: JsonFlag = False) -> None:
    """Print the mode, the operator's rules and the built-in ones.

    Example: term-mcp policy show
    """
    from ledger.policy.programs.git import GIT_READS
    from ledger.policy.programs.reads import READS
    from ledger.policy.programs.writes import CHANGES

    settings = context.settings()
    operator = load_operator_policy(settings)
    boundary = Boundary(settings, operator)
    facts = {
        "workspace": (str(settings.workspace_root),),
        "policy_file": (str(settings.policy_file),) if operator.text else (),
        "readable": tuple(map(str, operator.readable)),
        "writable": tuple(map(str, operator.writable)),
        "secret_files": (*SECRET_FILES, *operator.secret_files),
        "protected": tuple(map(str, boundary.protected)),
        "pass_variables": operator.pass_variables,
        "allowed_hosts": tuple(map(str, operator.allowed_hosts)),
        "forward_ports": tuple(map(str, operator.forward_ports)),
    }
    verdicts = {kind: TABLE[kind][settings.approval_mode] for kind in KINDS}
    if not settings.allow_network:
        verdicts["network"] = "block"
    rules = [(rule, rule.programs.split()) for rule in (*READS, *CHANGES)]
    rules += [(r, [f"git {n.replace('.', ' ')}" for n in r.programs.split()]) for r in GIT_READS]
    if json:
        shown = {
            "mode": settings.approval_mode,
            "allow_network": settings.allow_network,
            "verdicts": verdicts,
            **facts,
            "workspace": str(settings.workspace_root),
            "policy_file": "".join(facts["policy_file"]) or None,
            "forward_ports": operator.forward_ports,
            "operator_rules": operator.rules,
            "rules": [{"id": r.id, "kind": r.kind, "programs": names} for r, names in rules],
        }
        print_json(map_text(shown, storable))
        return
    _say("mode", settings.approval_mode)
    _say("network", settings.network_word)
    _say("verdicts", ", ".join(f"{kind}: {verdict}" for kind, verdict in verdicts.items()))
    for name, values in facts.items():
        _say_list(name.replace("_", " "), values)
    for own in operator.rules:
        flags = f" with {' or '.join(own.flags)}" if own.flags else ""
        _say(own.id, f"{own.action} {' '.join((own.program, *own.subcommand))}{flags}")
    for kind in KINDS:
        names = [name for rule, programs in rules if rule.kind == kind for name in programs]
        _say_list(kind, ["any other program or option"] if kind == "project" else sorted(names))


async def _decide(
    settings: Settings, command: str, cwd: str | None, timeout: float | None
) -> Decision:
    from ledger.policy.policy import Policy
    from ledger.sandbox.sandbox import Sandbox

    check_workspace(settings)
    operator = load_operator_policy(settings)
    boundary = Boundary(settings, operator)
    sandbox = await Sandbox.open(settings, boundary)
    try:
        policy = Policy(settings, operator, boundary, sandbox.environment, sandbox.level)
        return policy.judge(command, cwd=cwd, timeout_seconds=timeout).decision
    finally:
        await sandbox.close()


def _say(label: str, text: str) -> None:
    print(f"{label:<15}{visible(text)}")


def _say_list(label: str, items: Sequence[str]) -> None:
    lines = textwrap.wrap(
        ", ".join(items) or "none", 84, break_long_words=False, break_on_hyphens=False
    )
    for index, line in enumerate(lines):
        _say("" if index else label, line)
