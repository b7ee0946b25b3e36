"""`approvals --watch`: the live queue, answered with one key."""

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from rich.cells import chop_cells
from rich.console import Console, Group
from rich.text import Text

from cli import context
from cli.terminal.review import LABEL_WIDTH, heading, one_line, time_left
from ledger.clock import wall_clock_ms
from ledger.errors import Problem
from ledger.plan.actions import Approve, Deny
from ledger.plan.plan_events import Story
from ledger.store.reader import Reader
from ledger.text import visible
from projections.display.approval_view import Review, review, review_lines
from projections.query.history import History

REMEMBER_MS = 3_600_000
_POLL_S = 0.1
# A key pressed this soon after a request appeared was meant for the one before it.
_SETTLE_S = 0.4
_FRAME_ROWS = 5
_KEYS = "y approve  r remember 1h  n deny  m deny with reason  tab next  q quit"
_STYLES = {"Command": "bold", "Stdin": "bold", "Risk": "yellow"}


class QueueView:
    def __init__(self, console: Console) -> None:
        self.is_done = False
        self._by = context.operator()
        self._console = console
        self._queue: list[Story] = []
        self._shown: Review | None = None
        self._shown_at_s = 0.0
        self._deadline_ms = 0
        self._rows: list[Text] = []
        self._rows_width = 0
        self._top = 0
        self._has_seen_all = False
        self._reason: str | None = None
        self._message = ""

    def set_queue(self, queue: list[Story]) -> None:
        self._queue = queue
        # While a reason is being typed, its request stays, so no letter can answer another.
        if self._position() is None and self._reason is None:
            self._show(0)

    def press(self, keys: str) -> None:
        if self._reason is not None:
            self._type(keys)
        elif keys == "q":
            self.is_done = True
        elif keys in ("\t", "\x1b[C", "\x1b[D"):
            self._show((self._position() or 0) + (-1 if keys == "\x1b[D" else 1))
        elif step := {" ": self._page(), "b": -self._page(), "\x1b[B": 1, "\x1b[A": -1}.get(keys):
            self._top = max(0, min(self._top + step, len(self._rows) - self._page()))
        elif keys in ("y", "r", "n", "m") and time.monotonic() - self._shown_at_s >= _SETTLE_S:
            self._answer(keys)

    def frame(self) -> Group:
        title = Text(f" term-mcp approvals: {len(self._queue)} waiting ", style="reverse")
        if self._shown is None:
            body = [Text("Nothing waits for approval. New requests appear here.", style="dim")]
            return Group(title, Text(), *body, Text(), self._line(self._message), Text("q quit"))
        left = time_left(self._deadline_ms, wall_clock_ms())
        place = f"{(self._position() or 0) + 1} of {len(self._queue)}"
        body = self._body(self._shown)[self._top : self._top + self._page()]
        below = len(self._rows) - self._top - len(body)
        self._has_seen_all |= below == 0
        body += [Text()] * (self._page() - len(body))
        footer = _KEYS if self._reason is None else f"Reason (enter denies): {self._reason}"
        return Group(
            title,
            self._line(f"{heading(self._shown)} ({place}), expires in {left}", "bold cyan"),
            *body,
            self._line(
                f"{below} more lines below: space scrolls, b goes back" if below else "",
                "bold yellow",
            ),
            self._line(self._message),
            Text(visible(footer), style="dim" if self._reason is None else "", no_wrap=True),
        )

    def _position(self) -> int | None:
        ids = [story.plan.request and story.plan.request.approval_id for story in self._queue]
        shown = self._shown and self._shown.approval_id
        return ids.index(shown) if shown in ids else None

    def _show(self, position: int) -> None:
        story = self._queue[position % len(self._queue)] if self._queue else None
        self._shown = review(story) if story else None
        self._deadline_ms = (story.plan.deadline_ms or 0) if story else 0
        self._shown_at_s = time.monotonic()
        self._rows_width = self._top = 0
        self._has_seen_all = False

    def _page(self) -> int:
        return max(1, self._console.height - _FRAME_ROWS)

    def _body(self, shown: Review) -> list[Text]:
        if self._rows_width != self._console.width:
            self._rows_width, self._rows, style = self._console.width, [], ""
            for label, text in review_lines(shown):
                style = _STYLES.get(label, "") if label else style
                for part in chop_cells(text, max(10, self._rows_width - LABEL_WIDTH)) or [""]:
                    self._rows.append(
                        Text.assemble((label.ljust(LABEL_WIDTH), "dim"), (part, style))
                    )
                    label = ""
        return self._rows

    def _line(self, text: str, style: str = "") -> Text:
        return Text(visible(text), style=style, no_wrap=True, overflow="ellipsis")

    def _type(self, keys: str) -> None:
        assert self._reason is not None
        typed, enter, _ = keys.replace("\r", "\n").partition("\n")
        if keys == "\x1b":
            self._reason = None
            return
        for key in "" if typed.startswith("\x1b") else typed:
            self._reason = self._reason[:-1] if key in "\x7f\b" else self._reason + key
        if enter:
            reason, self._reason = self._reason, None
            self._answer("n", reason)

    def _answer(self, key: str, reason: str = "") -> None:
        shown = self._shown
        if shown is None:
            return
        if key == "m":
            self._reason = ""
        elif key != "n" and not self._has_seen_all:
            self._has_seen_all = True
            self._message = f"You have not seen all of it. Scroll, or press {key} again."
        else:
            try:
                if key == "n":
                    context.answer(shown.plan_id, Deny(self._by, shown.approval_id, reason))
                else:
                    remember_ms = REMEMBER_MS if key == "r" else None
                    context.answer(shown.plan_id, Approve(self._by, shown.approval_id), remember_ms)
                self._message = (
                    f"{'Denied' if key == 'n' else 'Approved'}: {one_line(shown.command)}"
                )
            except Problem as problem:
                self._message = str(problem)


def watch_queue() -> None:
    console = Console(highlight=False)
    view = QueueView(console)
    drawn: object = None
    with suppress(KeyboardInterrupt), _single_keys() as keyboard, console.screen() as screen:
        for queue in _queues():
            view.set_queue(queue)
            frame = view.frame()
            if (picture := (console.size, frame.renderables)) != drawn:
                screen.update(frame)
                drawn = picture
            if select.select([keyboard], [], [], _POLL_S)[0]:
                if not (keys := os.read(keyboard, 4096)):
                    return
                view.press(keys.decode(errors="replace"))
            if view.is_done:
                return


def _queues() -> Iterator[list[Story]]:
    """The queue as it stands, each time it is asked for. The ledger may not exist yet."""
    home = context.settings().term_mcp_home
    while True:
        with closing(Reader.open(home)) as reader:
            version, queue = None, list[Story]()
            identity = _identity(reader)
            while identity == _identity(reader):
                if version != (version := reader.data_version()):
                    queue = History(reader).queue(wall_clock_ms())
                yield [story for story in queue if not story.plan.is_overdue(wall_clock_ms())]
                if not reader.size():
                    break


def _identity(reader: Reader) -> int | None:
    with suppress(FileNotFoundError):
        return reader.home.database.stat().st_ino
    return None


@contextmanager
def _single_keys() -> Iterator[int]:
    keyboard = sys.stdin.fileno()
    saved = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    try:
        yield keyboard
    finally:
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, saved)
