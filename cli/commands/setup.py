"""`doctor` and `demo`."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from cli import context
from cli.terminal.output import BOLD, GREEN, RED, YELLOW, JsonFlag, paint, print_json, uses_colour
from cli.terminal.progress import progress_bar
from ledger.errors import BadInput
from ledger.text import storable, visible

if TYPE_CHECKING:
    from cli.checks.demo import Demo
    from cli.checks.doctor import Check
    from ledger.plan.plan_events import Story


def doctor(
    connectivity: Annotated[
        bool, typer.Option("--connectivity", help="Also send DeepSeek a one-token request.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Check the settings, keys, ledger and sandbox, and try a real server. Each fault has its fix.

    Adds nothing to the ledger. Exits with 1 if a check fails; a warning is no failure.

    Example: term-mcp doctor
    """
    import uvloop
    from msgspec.structs import replace

    from cli.checks.doctor import Check, check_python, examine

    command = (sys.executable, os.path.abspath(sys.argv[0]))
    try:
        settings = context.settings()
    except BadInput as problem:
        checks = [check_python(), Check("settings", "failed", str(problem))]
    else:
        with progress_bar("Verifying") as bar:
            checks = uvloop.run(examine(settings, command, connectivity=connectivity, progress=bar))
    ok = all(check.status != "failed" for check in checks)
    if json:
        print_json({"ok": ok, "checks": [replace(c, detail=storable(c.detail)) for c in checks]})
    else:
        _print_checks(checks)
    if not ok:
        raise typer.Exit(1)


def demo(json: JsonFlag = False) -> None:
    """Run, refuse, approve, undo, cancel and time out real commands, then audit them.

    Uses a scratch workspace and ledger, and none of your settings.

    Example: term-mcp demo
    """
    import uvloop

    from cli.checks.demo import demonstrate

    result, stories = uvloop.run(demonstrate())
    if json:
        print_json(result)
    else:
        _print_demo(result, stories)
    if not result.ok:
        raise typer.Exit(1)


def _print_checks(checks: list["Check"]) -> None:
    width = max(len(check.name) for check in checks)
    for check in checks:
        style = {"ok": GREEN, "warning": YELLOW, "failed": RED}[check.status]
        status = paint(f"{check.status:<8}", style, uses_colour(sys.stdout))
        print(f"{status} {check.name:<{width}}  {visible(check.detail)}")


def _print_demo(result: "Demo", stories: list["Story"]) -> None:
    from cli.terminal.timeline import Timeline

    ledger, bundle = result.ledger, result.bundle
    timeline = Timeline(last_index=ledger.events, brief=True)

    def heading(text: str) -> None:
        print(f"{timeline.paint(text, BOLD)}\n")

    heading("1. Real commands and an undo, in a scratch workspace, in confirm mode")
    for scene in result.scenes:
        print(f"  {scene.name:<10}{scene.status:<11}$ {scene.command}")
    heading("\n2. What an auditor reads: term-mcp ledger replay")
    for story in stories:
        print(*timeline.lines(story), "", sep="\n")
    print(f"Verified {ledger.events} events, up to the head {ledger.head[:16]}.")
    heading("\n3. A forgery, and term-mcp ledger verify")
    print(f"  In a copy, event {result.tampered_index} was changed from timed_out to succeeded.")
    print(f"  Caught. {result.tampered.error}" if result.tampered.error else "  NOT caught.")
    heading("\n4. Proof for a stranger: term-mcp export --share-safe --format bundle")
    proven = f"{bundle.events} events and {bundle.receipts} receipts verify by the public key alone"
    print(f"  {bundle.error or f'{proven}, and show no command, path or name.'}\n")
    if result.ok:
        print("The scratch folder is deleted. Next: term-mcp connect HOST")
    else:
        print("Something did not go as it should. `term-mcp doctor` may say why.")
