"""The approval queue, and remembered approvals."""

import sys
from typing import Annotated

import typer

from cli import context
from cli.terminal.output import JsonFlag, print_json, say
from cli.terminal.review import named, one_line, review_text, time_left
from ledger.clock import wall_clock_ms
from ledger.consent import prefixes
from ledger.engine import answers
from ledger.errors import BadInput
from ledger.format.bodies import Forecast
from ledger.plan.actions import Approve, Deny
from ledger.text import storable, visible
from projections.display.approval_view import review
from projections.display.times import duration_ms

ApprovalId = Annotated[
    str, typer.Argument(metavar="ID", help="An approval's id, or its first digits.")
]


def approvals(
    watch: Annotated[
        bool, typer.Option("--watch", help="Stay open, and answer each request as it comes.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """List the commands and connections that wait for a person, from every server on this ledger.

    Example: term-mcp approvals --watch
    """
    if watch:
        if json or not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise BadInput("--watch needs a terminal. In a script, use `approvals --json` alone.")
        from cli.terminal.approval_watch import watch_queue

        return watch_queue()
    now_ms = wall_clock_ms()
    with context.history() as history:
        queue, overdue = history.queue(now_ms), history.overdue(now_ms)
    if overdue:
        answers.expire_alone(context.settings(), [story.plan.id for story in overdue])
    if json:
        return print_json([review(story) for story in queue])
    for story in queue:
        print(review_text(review(story)))
        print(f"  Expires in {time_left(story.plan.deadline_ms or 0, now_ms)}\n")
    how = (
        "Answer with `term-mcp approve ID [--remember 1h [--prefix WORDS]]` or "
        "`term-mcp deny ID --reason TEXT`."
    )
    return say(how if queue else "Nothing waits for approval.")


def approve(
    approval: ApprovalId,
    remember: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Also approve the very same command for this long."),
    ] = None,
    prefix: Annotated[
        list[str] | None,
        typer.Option(metavar="WORDS", help="Remember every command that begins with these words."),
    ] = None,
) -> None:
    """Approve one version of a plan. It starts in the process that is asked to run it.

    Example: term-mcp approve 9c1d07be --remember 1h --prefix "git commit"
    """
    remember_ms = None if remember is None else duration_ms(remember)
    with context.history() as history:
        plan_id, approval_id = history.find_approval(approval)
    given = Approve(context.operator(), approval_id, tuple(prefix or ()))
    story = context.answer(plan_id, given, remember_ms)
    shown, forecast = review(story, approval_id), story.private(story.plan.request) or Forecast()
    say(f"Approved {named(shown)}")
    for text in given.prefixes:
        chosen = prefixes.chosen(storable(text), shown.stages, shown.workspace, forecast.edits)
        say(visible(prefixes.reach([chosen], shown.workspace)))
    if remember_ms:
        say(f"Remembered for {time_left(remember_ms, 0)}. `term-mcp grants` lists it.")


def deny(
    approval: ApprovalId,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Tell the agent why.")] = "",
) -> None:
    """Deny a request. The plan closes, and the agent hears the reason.

    Example: term-mcp deny 9c1d07be --reason "use the staging database"
    """
    with context.history() as history:
        plan_id, approval_id = history.find_approval(approval)
    story = context.answer(plan_id, Deny(context.operator(), approval_id, reason))
    say(f"Denied {named(review(story, approval_id))}")


def grants(json: JsonFlag = False) -> None:
    """List the remembered approvals in force.

    Example: term-mcp grants --json
    """
    now_ms = wall_clock_ms()
    with context.history() as history:
        standing = history.grants(now_ms)
    if json:
        return print_json([grant.summary() for grant in standing])
    for grant in standing:
        shown, left = grant.summary(), time_left(grant.created.expires_at_ms, now_ms)
        print(f"{shown['grant_id'][:8]}  {one_line(shown['command'])}")
        print(visible(f"          in {shown['cwd']}, from {grant.actor}, for another {left}"))
    how = "End one with `term-mcp revoke ID`."
    return say(how if standing else "No approval is remembered.")


def revoke(
    grant: Annotated[str, typer.Argument(metavar="ID", help="A grant's id, or its first digits.")],
) -> None:
    """End a remembered approval. Its command asks again from now on.

    Example: term-mcp revoke 5e80a2f1
    """
    with context.history() as history:
        grant_id = history.find_grant(grant)
    answers.revoke_alone(context.settings(), grant_id, context.operator())
    say(f"Revoked grant {grant_id[:8]}.")
