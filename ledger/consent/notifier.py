"""Tells the desktop that a request waits, or that something else needs the person.

It names programs but none of their arguments. A desktop keeps its notifications and may show them
while locked, and redaction cannot know every secret.
"""

import logging
import os
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from ledger.plan.plan_events import Story
from ledger.tasks import task_group
from ledger.text import visible

# Requests that come sooner than this after a notification share the next one.
PAUSE_S = 2
_PATIENCE_S = 5
_SHOWN_CHARACTERS = 120
_TITLE = "term-mcp: approval needed"
_APPLE_SCRIPT = "on run a\ndisplay notification (item 2 of a) with title (item 1 of a)\nend run"

log = logging.getLogger(__name__)


class Notifier:
    def __init__(self, search_path: str, *, is_on: bool) -> None:
        """`search_path` has no folder of the workspace, since the program runs unconfined."""
        self._search_path = search_path
        self._is_on = is_on
        self._due: list[Story] = []
        self._warnings: dict[str, str] = {}
        self._has_due = anyio.Event()

    def warn(self, subject: str, text: str) -> None:
        if self._is_on:
            self._warnings[f"term-mcp: {subject}"] = text
            self._has_due.set()

    def tell(self, story: Story) -> None:
        """Does nothing unless the plan's newest event asks a person."""
        if self._is_on and story.events[-1].public is story.plan.awaited:
            self._due.append(story)
            self._has_due.set()

    async def run(self) -> None:
        while True:
            await self._has_due.wait()
            due, self._due, self._has_due = self._due, [], anyio.Event()
            others = f"\n{len(due) - 1} more came before it." * (len(due) > 1)
            if due:
                await self._send(_TITLE, _text(due[-1]) + others)
            while self._warnings:
                await self._send(*self._warnings.popitem())
            await anyio.sleep(PAUSE_S)

    async def _send(self, title: str, text: str) -> None:
        import html

        if sys.platform == "darwin":
            name, arguments = "osascript", ["-e", _APPLE_SCRIPT, title, text]
        else:
            # The desktop reads markup in the body, and notify-send itself reads backslashes.
            body = html.escape(text, quote=False).replace("\\", "\\\\")
            name, arguments = "notify-send", ["--app-name=term-mcp", "--", title, body]
        if (program := shutil.which(name, path=self._search_path)) is None:
            return
        # Hosts pass a server few variables. By this one, notify-send finds the session's bus.
        variables = {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}", **os.environ}
        try:
            with anyio.move_on_after(_PATIENCE_S):
                await anyio.run_process(
                    [program, *arguments], stdin=subprocess.DEVNULL, env=variables, check=False
                )
        except OSError as error:
            log.debug("The desktop was not notified: %s", error)


@asynccontextmanager
async def open_notifier(search_path: str, *, is_on: bool) -> AsyncIterator[Notifier]:
    notifier = Notifier(search_path, is_on=is_on)
    async with task_group() as tasks:
        tasks.start_soon(notifier.run)
        yield notifier
        tasks.cancel_scope.cancel()


def _text(story: Story) -> str:
    plan = story.plan
    intent, draft = story.private(plan.intent), story.private(plan.terms)
    ruling = story.private(plan.decision)
    assert intent and draft and ruling and plan.awaited
    started = (s for s in ruling.stages if s.argv and s.program and 0 not in s.patterns)
    programs = ", ".join(dict.fromkeys(os.path.basename(stage.argv[0]) for stage in started))
    question = story.private(story.question(plan.awaited.approval_id))
    asks = "asks to run"
    if question:
        asks = "asks to type into" if question.input else "asks for a connection from"
    lines = (
        f"{intent.actor}, in {os.path.basename(draft.workspace)},",
        f"{asks} {programs or 'a command'}.",
        f"Answer {plan.awaited.approval_id[:8]} with `term-mcp approvals --watch`.",
    )
    cut = (line[:_SHOWN_CHARACTERS] + "…" * (len(line) > _SHOWN_CHARACTERS) for line in lines)
    return "\n".join(map(visible, cut))
