"""List and control the plans that are under way, whichever process owns them."""

from typing import Annotated

import typer

from cli import context
from cli.terminal.output import JsonFlag, print_json, say
from ledger.clock import wall_clock_ms
from ledger.plan.actions import Cancel, Pause, Resume
from ledger.text import visible

PlanId = Annotated[str, typer.Argument(metavar="ID", help="A plan's id, or its first digits.")]


def jobs(as_json: JsonFlag = False) -> None:
    """List the plans that run or wait, in every workspace.

    Example: term-mcp jobs
    """
    from projections.query.jobs import current_jobs, job_record

    with context.history() as history:
        records = list(map(job_record, current_jobs(history, None, wall_clock_ms())))
    if as_json:
        return print_json(records)
    for job in records:
        ways = "".join(f", {way}" for way in ("background", "interactive") if way in job)
        line = f"{job['plan_id'][:8]}  {job['status']}{ways}  $ {job.get('command', '')}"
        print(visible(f"{line}  in {job.get('cwd', '')}"))
    return None if records else say("Nothing runs or waits.")


def cancel(
    plan: PlanId,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Tell the agent why.")] = "",
) -> None:
    """Stop a running plan, or withdraw one that has not started.

    Example: term-mcp cancel 3f2a91c4 --reason "wrong branch"
    """
    story = context.answer(_resolve(plan), Cancel(context.operator(), reason))
    verb = "Stopping" if story.plan.status == "stopping" else "Cancelled"
    say(f"{verb} plan {story.plan.id}.")


def pause(plan: PlanId) -> None:
    """Freeze a running plan's processes. Paused time counts toward its timeout.

    Example: term-mcp pause 3f2a91c4
    """
    story = context.answer(_resolve(plan), Pause(context.operator()))
    say(f"Paused plan {story.plan.id}.")


def resume(plan: PlanId) -> None:
    """Let a paused plan go on.

    Example: term-mcp resume 3f2a91c4
    """
    story = context.answer(_resolve(plan), Resume(context.operator()))
    say(f"Resumed plan {story.plan.id}.")


def _resolve(prefix: str) -> str:
    with context.history() as history:
        return history.find_plan(prefix).plan.id
