"""`term-mcp run`: the whole path, from a terminal."""

import asyncio
import math
import os
import sys
import termios
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from cli import context
from cli.terminal import event_loop
from cli.terminal.output import print_json, say
from cli.terminal.relay import Relay
from cli.terminal.review import review_text
from ledger.config.settings import Settings
from ledger.engine.engine import Engine
from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.errors import LedgerDamaged, LedgerUnavailable, Problem, Refusal
from ledger.files import read_user_bytes
from ledger.format.events import RunFinished
from ledger.plan.actions import Approve, Cancel, Deny
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.text import visible
from projections.display.approval_view import review
from projections.display.status import ending_reasons, reasons
from projections.receipts.proven import receipt_of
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
    )

    raise typer.Exit(event_loop.run(partial(_run, settings, request, json), settings))


async def _run(
    settings: Settings, request: Request, wants_receipt: bool, stop: asyncio.Event
) -> int:
    opened, terminal = AsyncExitStack(), None
    try:
        terminal = _Terminal(await opened.enter_async_context(new_engine(settings)), wants_receipt)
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


def exit_code_for(plan: Plan) -> int:
    end = plan.end
    if plan.status in ("timed_out", "cancelled"):
        return TIMED_OUT if plan.status == "timed_out" else CANCELLED
    if not isinstance(end, RunFinished):
        return NO_OUTCOME if plan.start else REFUSED
    if "stage_refused" in end.codes:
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
        relay = Relay(partial(asyncio.get_running_loop().call_soon_threadsafe, stop.set))
        try:
            story = await self._follow(request, stop, relay)
        finally:
            await asyncio.to_thread(relay.finish)
        if relay.failure:
            raise relay.failure
        if self._wants_receipt and story.plan.end:
            print_json(await receipt_of(self._engine.reader, story.plan.id))
        blocked = story.plan.status == "blocked"
        for reason in reasons(story) if blocked else ending_reasons(story):
            say(f"term-mcp: {'blocked: ' * blocked}{visible(reason)}")
        return exit_code_for(story.plan)

    async def _follow(self, request: Request, stop: asyncio.Event, relay: Relay) -> Story:
        engine, by = self._engine, self._by
        listener = None if self._wants_receipt else relay.write
        story = await engine.submit(request, by, Session.mint(), listener=listener)

        async def cancel_when_stopped() -> None:
            await stop.wait()
            reason = "Its output could not be written." if relay.failure else "Interrupted."
            with suppress(Refusal):
                await engine.act(story.plan.id, Cancel(by, reason))

        if story.plan.status == "pending":
            answered = engine.follow(story, by, math.inf, start=False)
            story = await _with_help(answered, cancel_when_stopped(), self._ask(story))
        self.may_have_run = True
        ended = engine.follow(story, by, math.inf, listener=listener)
        return await _with_help(ended, cancel_when_stopped())

    async def _ask(self, story: Story) -> None:
        shown = review(story)
        if not (sys.stdin.isatty() and sys.stderr.isatty() and "cli" in shown.channels):
            how = f"Run `term-mcp approve {shown.approval_id[:8]}` in another terminal"
            if "cli" not in shown.channels:
                how = f"Answer through {' or '.join(shown.channels)}"
            say(f"term-mcp: waiting for approval {shown.approval_id}. {how}.")
            return
        say(review_text(shown))
        answer = (await _read_line("Run it? [y/N] ")).strip().lower()
        # Someone else may have answered first, and `follow` reports how that went.
        with suppress(Refusal):
            if answer in ("y", "yes"):
                await self._engine.act(shown.plan_id, Approve(self._by, shown.approval_id))
            else:
                await self._engine.act(shown.plan_id, Deny(self._by, shown.approval_id))


async def _with_help(
    work: Coroutine[None, None, Story], *helpers: Coroutine[None, None, None]
) -> Story:
    """The result of `work`, or the first failure of it or of a helper that runs beside it."""
    main = asyncio.create_task(work)
    pending: set[asyncio.Task[Any]] = {main, *map(asyncio.create_task, helpers)}
    try:
        while not main.done():
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        return main.result()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


async def _read_line(prompt: str) -> str:
    keyboard, running = sys.stdin.fileno(), asyncio.get_running_loop()
    # What was typed before the question cannot be an answer to it.
    termios.tcflush(keyboard, termios.TCIFLUSH)
    print(prompt, end="", file=sys.stderr, flush=True)
    ready = asyncio.Event()
    running.add_reader(keyboard, ready.set)
    try:
        await ready.wait()
        return os.read(keyboard, 1024).decode(errors="replace")
    finally:
        running.remove_reader(keyboard)
        # Watching it made the terminal non-blocking, for our output too.
        os.set_blocking(keyboard, True)
