"""`term-mcp run`: the whole path, from a terminal."""

import asyncio
import math
import os
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
import typer
from msgspec.structs import replace

from cli import context
from cli.terminal import event_loop
from cli.terminal.conversation import InteractiveTerminal
from cli.terminal.output import print_json, say
from cli.terminal.relay import Relay, relaying
from cli.terminal.review import named
from ledger.config.settings import Settings
from ledger.engine.engine import Engine
from ledger.engine.grants import ONE_KEY_MS
from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.errors import BadInput, LedgerDamaged, LedgerUnavailable, Problem, Refusal
from ledger.files import read_user_bytes
from ledger.format.events import RunFinished
from ledger.plan.actions import Approve, Cancel, Deny
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.tasks import task_group
from ledger.text import visible
from projections.display.approval_view import review
from projections.display.status import ending_reasons, reasons
from transport.app import new_engine

TIMED_OUT, NO_OUTCOME, REFUSED, CANCELLED = 124, 125, 126, 130


def run(
    command: Annotated[str, typer.Argument(help="One command line, in quotes.")],
    cwd: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where to run, within the workspace.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Instead of COMMAND_TIMEOUT.")
    ] = None,
    intent: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record.")] = "",
    stdin: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The command's input; - passes on ours.")
    ] = None,
    background: Annotated[
        bool,
        typer.Option("--background", help="For a server: run until its last process ends."),
    ] = False,
    interactive: Annotated[
        bool, typer.Option("--interactive", "-i", help="Give it a terminal, and type into it.")
    ] = False,
    json: Annotated[
        bool, typer.Option("--json", help="Print the receipt, not the output.")
    ] = False,
) -> None:
    """Plan, judge, approve, run and record a command.

    Exits with the command's code, 124 on timeout, 125 if it has no outcome, 126 if refused, and
    130 if cancelled.

    Example: term-mcp run "git log --oneline -3"
    """
    settings = context.settings()
    if _has_terminal() and "cli" in settings.approval_channels:
        # The question comes on this terminal, where the person is.
        settings = replace(settings, desktop_notifications=False)
    if interactive and (json or str(stdin) == "-"):
        raise BadInput("--interactive uses our input and output. Leave out --json and --stdin -.")
    data = b""
    if stdin is not None:
        source = Path("/dev/stdin") if str(stdin) == "-" else stdin
        data = read_user_bytes(source, "input", settings.max_request_bytes)
    request = Request(
        command=command,
        cwd=cwd,
        stdin=data.decode(errors="surrogateescape"),
        intent=intent,
        timeout_seconds=timeout,
        background=background,
        interactive=interactive,
    )

    raise typer.Exit(event_loop.run(partial(_run, settings, request, json), settings))


async def _run(
    settings: Settings, request: Request, wants_receipt: bool, stop: asyncio.Event
) -> int:
    opened, terminal = AsyncExitStack(), None
    try:
        engine = await opened.enter_async_context(new_engine(settings, one_run=True))
        terminal = _Terminal(engine, wants_receipt)
        return await terminal.report(request, stop)
    except (LedgerUnavailable, LedgerDamaged, Refusal) as problem:
        # Exit 1 would pass for the command's own, and a script may retry a refusal.
        may_have_run = terminal and terminal.may_have_run and not isinstance(problem, Refusal)
        problem.exit_code = NO_OUTCOME if may_have_run else REFUSED
        raise
    finally:
        try:
            await opened.aclose()
        except Problem as problem:
            say(f"term-mcp: The newest events are not signed yet. {visible(str(problem))}")


def _has_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def exit_code_for(plan: Plan) -> int:
    end = plan.end
    if plan.status in ("timed_out", "cancelled"):
        return TIMED_OUT if plan.status == "timed_out" else CANCELLED
    if not isinstance(end, RunFinished):
        return NO_OUTCOME if plan.start else REFUSED
    if not {"stage_refused", "files_not_saved"}.isdisjoint(end.codes):
        return REFUSED
    if end.exit_code is None:
        return NO_OUTCOME
    return 128 + end.signal if end.signal else end.exit_code


class _Terminal:
    def __init__(self, engine: Engine, wants_receipt: bool) -> None:
        self._engine = engine
        self._wants_receipt = wants_receipt
        self._by = context.operator()
        self.may_have_run = False

    async def report(self, request: Request, stop: asyncio.Event) -> int:
        async with relaying(on_failure=stop.set) as relay:
            story = await self._follow(request, stop, relay)
        if relay.failure:
            raise relay.failure
        if self._wants_receipt and story.plan.end:
            from projections.receipts.proven import receipt_of

            print_json(await receipt_of(self._engine.reader, story.plan.id))
        blocked = story.plan.status == "blocked"
        for reason in reasons(story) if blocked else ending_reasons(story):
            say(f"term-mcp: {'blocked: ' * blocked}{visible(reason)}")
        return exit_code_for(story.plan)

    async def _follow(self, request: Request, stop: asyncio.Event, relay: Relay) -> Story:
        engine, by = self._engine, self._by
        listener = None if self._wants_receipt or request.interactive else relay.write
        conversation = InteractiveTerminal(engine, by, relay) if request.interactive else None
        story = await engine.submit(request, by, Session.mint(), listener=listener)

        async def cancel_when_stopped() -> None:
            await stop.wait()
            reason = "Its output could not be written." if relay.failure else "Interrupted."
            with suppress(Refusal):
                await engine.act(story.plan.id, Cancel(by, reason))

        async with task_group() as helpers:
            helpers.start_soon(cancel_when_stopped)
            if conversation:
                helpers.start_soon(conversation.carry_on, story)
            elif story.plan.is_background and not story.plan.end:
                say(f"term-mcp: Plan {story.plan.id[:8]} lasts as long as this command does.")
            while True:
                if story.plan.awaited:
                    async with task_group() as asking:
                        asking.start_soon(self._ask, story)
                        story = await engine.follow(story, by, math.inf, start=False)
                        asking.cancel_scope.cancel()
                self.may_have_run = True
                story = await engine.follow(
                    story, by, math.inf, until_asked=True, listener=listener
                )
                if not story.plan.awaited:
                    break
            helpers.cancel_scope.cancel()
        if conversation:
            await conversation.show_new_output(story)
        return story

    async def _ask(self, story: Story) -> None:
        shown = review(story)
        if not (_has_terminal() and "cli" in shown.channels):
            how = f"Run `term-mcp approve {shown.approval_id[:8]}` in another terminal"
            if "cli" not in shown.channels:
                how = f"Answer through {' or '.join(shown.channels)}"
            what = f" to connect to {visible(shown.connection)}" if shown.connection else ""
            what = " of an input" if shown.input else what
            say(f"term-mcp: waiting for approval {shown.approval_id}{what}. {how}.")
            return
        from cli.terminal.question import answer_to

        letter = await answer_to(shown)
        is_yes, prefixes = letter != "n", shown.prefixes * (letter == "p")
        approval = Approve(self._by, shown.approval_id, prefixes)
        answer = approval if is_yes else Deny(self._by, shown.approval_id)
        # Someone else may have answered first, and `follow` reports how that went.
        with anyio.CancelScope(shield=True), suppress(Refusal):
            await self._engine.act(shown.plan_id, answer, ONE_KEY_MS if prefixes else None)
            say(f"{'Approved' if is_yes else 'Denied'} {named(shown)}")
