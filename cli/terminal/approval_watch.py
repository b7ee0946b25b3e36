"""`approvals --watch`: the live queue, answered with a letter and Enter."""

import sys
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from itertools import islice

import anyio
from anyio import to_thread
from rich.console import Console, Group
from rich.text import Text

from cli import context
from cli.terminal.keyboard import ENTER, ESCAPE, AnswerLine, Key, Keyboard, edited, single_keys
from cli.terminal.review import LABEL_WIDTH, heading, named, time_left, wrapped_lines
from ledger.clock import wall_clock_ms
from ledger.engine.grants import ONE_KEY_MS
from ledger.errors import Problem
from ledger.plan.actions import Approve, Deny
from ledger.plan.plan_events import Story
from ledger.store.polling import ChangePoller
from ledger.store.reader import reading
from ledger.tasks import first_of
from ledger.text import visible
from projections.display.approval_view import review, review_lines
from projections.query.history import History

_POLL_S = 0.1
# How long a request that ended elsewhere stays on the screen.
_LINGER_S = 5
_FRAME_ROWS = 5
_PREVIEW_LINES = 5000
_ANSWERS = {
    "y": "approves",
    "r": "approves, and remembers for an hour,",
    "p": "approves, and remembers the prefix for an hour,",
    "v": "previews, on a throwaway copy,",
    "n": "denies",
    "m": "asks for a reason to deny",
}
_KEYS = "y approve, r remember, {}v preview, n deny, m reason; Enter. tab, q quit"
_TURNS = {"\t": 1, "\x1b[C": 1, "\x1b[D": -1}
_STYLES = {"Command": "bold", "Stdin": "bold", "Risk": "yellow"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan", "F": "bold", "#": "yellow"}


class _ShownRequest:
    """One request, and how much of it has been on the screen."""

    def __init__(self, story: Story) -> None:
        self.story = story
        self.review = review(story)
        self.deadline_ms = story.plan.deadline_ms or 0
        self.is_seen = False
        self.ended_at_s: float | None = None
        self._preview: list[str] = []
        self._rows: list[Text] = []
        self._columns = self._top = self._seen_rows = 0

    def show_preview(self, lines: list[str]) -> None:
        """Above the request, which is wrapped anew at the next frame."""
        self._preview, self._columns = lines, 0

    def scroll(self, rows: int, page: int) -> None:
        # Keys can come faster than frames, and must not skip what was never drawn.
        furthest = len(self._rows) if self.is_seen else self._seen_rows
        self._top = max(0, min(self._top + rows, len(self._rows) - page, furthest))

    def draw(self, columns: int, page: int) -> tuple[list[Text], int]:
        """The rows to show, and the number below them."""
        if self._columns != columns:
            self._wrap(columns)
        rows = self._rows[self._top : self._top + page]
        self._seen_rows = max(self._seen_rows, self._top + len(rows))
        self.is_seen |= self._seen_rows == len(self._rows)
        return rows + [Text()] * (page - len(rows)), len(self._rows) - self._top - len(rows)

    def _wrap(self, columns: int) -> None:
        self._columns, self._rows, self._top, self._seen_rows, field = columns, [], 0, 0, ""
        preview = (("" if number else "Preview", line) for number, line in enumerate(self._preview))
        for label, text in wrapped_lines([*preview, *review_lines(self.review)], columns):
            field = label or field
            is_diff = field in ("Diff", "Preview")
            style = _DIFF_STYLES.get(text[:1], "") if is_diff else _STYLES.get(field, "")
            self._rows.append(Text.assemble((label.ljust(LABEL_WIDTH), "dim"), (text, style)))


class QueueView:
    def __init__(self, console: Console) -> None:
        self.is_done = False
        self._by = context.operator()
        self._console = console
        self._queue: list[Story] = []
        self._shown: _ShownRequest | None = None
        self._line = AnswerLine(time.monotonic())
        self._reason: str | None = None
        self._message = self._answered_id = ""
        self._previewed: _ShownRequest | None = None
        self._wants_preview = anyio.Event()

    def set_queue(self, queue: list[Story]) -> None:
        """A request that ends elsewhere stays a while, so that no answer meant for it hits another.

        One that was revised stays until the person goes on, since its new version looks like it.
        """
        # The queue may have been read just before our own answer.
        queue = [story for story in queue if _approval_id(story) != self._answered_id]
        self._queue, shown, now_s = queue, self._shown, time.monotonic()
        if shown is None:
            if queue:
                self._show(0)
        elif self._position() is None:
            shown.ended_at_s = shown.ended_at_s or now_s
            is_typing = self._line.text or self._reason is not None
            was = shown.story.plan
            is_revised = any(s.plan.id == was.id and s.plan.version != was.version for s in queue)
            if not (is_revised or is_typing) and now_s - shown.ended_at_s > _LINGER_S:
                self._show(0)

    def press(self, key: Key) -> None:
        if self._reason is not None:
            return self._type_reason(key, self._reason)
        if not (self._line.text or key.is_pasted) and self._navigate(key.text):
            return self._line.interrupt(time.monotonic())
        typed = self._line.text
        answer = self._line.press(key, time.monotonic())
        if answer and answer in _ANSWERS:
            self._answer(answer)
        elif typed and key.text == ENTER:
            self._message = "That was not an answer, so nothing was done."
        return None

    async def make_previews(self, redraw: Callable[[], None]) -> None:
        """One at a time, while keys and the queue go on."""
        while True:
            await self._wants_preview.wait()
            from cli.terminal.preview_lines import preview_lines
            from ledger.consent.preview import run_preview

            shown = self._previewed
            assert shown
            try:
                approval_id = shown.review.approval_id
                result = await run_preview(context.settings(), shown.story, approval_id, self._by)
                lines = islice(preview_lines(result, colour=False), _PREVIEW_LINES + 1)
                kept = [line.expandtabs() for line in lines]
                cut = ["# `term-mcp preview` shows the rest."] * (len(kept) > _PREVIEW_LINES)
                shown.show_preview(kept + cut)
                self._message = f"Previewed {named(shown.review)}"
            except Problem as problem:
                self._message = str(problem)
            self._wants_preview = anyio.Event()
            redraw()

    def frame(self) -> Group:
        title = _row(f" term-mcp approvals: {len(self._queue)} waiting ", "reverse")
        shown, position = self._shown, self._position()
        if shown is None:
            nothing = _row("Nothing waits for approval. New requests appear here.", "dim")
            return Group(title, Text(), nothing, Text(), _row(self._message), self._footer())
        if position is None:
            state = _row(f"No longer waiting (tab goes on): {named(shown.review)}", "bold red")
        else:
            left = time_left(shown.deadline_ms, wall_clock_ms())
            place = f"{position + 1} of {len(self._queue)}"
            state = _row(f"{heading(shown.review)} ({place}), expires in {left}", "bold cyan")
        body, below = shown.draw(self._console.width, self._page())
        more = f"{below} more lines below: space scrolls, b goes back" if below else ""
        hints = _row(more, "bold yellow"), _row(self._message), self._footer()
        return Group(title, state, *body, *hints)

    def _footer(self) -> Text:
        line, room = self._line, self._console.width // 2
        if self._reason is not None:
            return _row(f"Reason (Enter denies): {self._reason[-room:]}")
        if self._shown and line.is_deliberate and (does := _ANSWERS.get(line.text.lower())):
            return _row(f"Enter {does} {named(self._shown.review)}", "bold")
        if line.text:
            return _row(f"Not an answer (Esc clears it): {line.text[-room:]}")
        if self._shown is None:
            return _row("q quit", "dim")
        return _row(_KEYS.format("p prefix, " * bool(self._shown.review.prefixes)), "dim")

    def _navigate(self, key: str) -> bool:
        """Whether the key is one that moves about."""
        page, position = self._page(), self._position()
        if key == "q":
            self.is_done = True
        elif key in _TURNS:
            self._show(0 if position is None else position + _TURNS[key])
        elif self._shown and (rows := {" ": page, "b": -page, "\x1b[B": 1, "\x1b[A": -1}.get(key)):
            self._shown.scroll(rows, page)
        else:
            return False
        return True

    def _position(self) -> int | None:
        ids = list(map(_approval_id, self._queue))
        shown = self._shown.review.approval_id if self._shown else ""
        return ids.index(shown) if shown in ids else None

    def _show(self, position: int, message: str = "") -> None:
        queue = self._queue
        self._shown = _ShownRequest(queue[position % len(queue)]) if queue else None
        # What was said of the last request must not be read as said of this one.
        self._message = message
        self._line.interrupt(time.monotonic())

    def _page(self) -> int:
        return max(0, self._console.height - _FRAME_ROWS)

    def _type_reason(self, key: Key, reason: str) -> None:
        self._line.interrupt(time.monotonic())
        self._reason = None if key.text == ESCAPE else edited(reason, key)
        if key == Key(ENTER):
            self._reason = None
            self._answer("n", reason.strip())

    def _answer(self, letter: str, reason: str = "") -> None:
        shown, position = self._shown, self._position()
        if shown is None or position is None:
            self._message = "Nothing was done, since no request on the screen is waiting."
        elif letter == "m":
            self._reason = ""
        elif letter == "v":
            if not self._wants_preview.is_set():
                self._previewed = shown
                self._wants_preview.set()
            self._message = "A preview is running."
        elif letter == "p" and not shown.review.prefixes:
            self._message = "No prefix is offered for this request, so nothing was done."
        elif letter != "n" and not shown.is_seen:
            self._message = "You have not seen all of it, so nothing was done. Space scrolls."
        else:
            request, by = shown.review, self._by
            try:
                if letter == "n":
                    context.answer(request.plan_id, Deny(by, request.approval_id, reason))
                else:
                    approval = Approve(by, request.approval_id, request.prefixes * (letter == "p"))
                    context.answer(request.plan_id, approval, None if letter == "y" else ONE_KEY_MS)
            except Problem as problem:
                self._message = str(problem)
                return
            self._answered_id = _approval_id(self._queue.pop(position))
            self._show(position, f"{'Denied' if letter == 'n' else 'Approved'} {named(request)}")


def _approval_id(story: Story) -> str:
    assert story.plan.awaited
    return story.plan.awaited.approval_id


def _row(text: str, style: str = "") -> Text:
    return Text(visible(text), style=style, no_wrap=True, overflow="ellipsis")


def watch_queue() -> None:
    console = Console(highlight=False)
    view = QueueView(console)
    drawn: object = None
    with (
        suppress(KeyboardInterrupt),
        single_keys(sys.stdout) as keyboard,
        console.screen() as screen,
    ):

        def redraw() -> None:
            nonlocal drawn
            frame = view.frame()
            if (picture := (console.size, frame.renderables)) != drawn:
                screen.update(frame)
                drawn = picture

        follow = partial(_follow_queue, view, redraw)
        keys = partial(_take_keys, view, redraw, keyboard)
        anyio.run(first_of, follow, keys, partial(view.make_previews, redraw))


async def _follow_queue(view: QueueView, redraw: Callable[[], None]) -> None:
    home = context.settings().term_mcp_home

    def read_queue() -> list[Story]:
        with reading(home) as reader:
            return History(reader).queue(wall_clock_ms())

    known, queue = object(), list[Story]()
    async with aclosing(ChangePoller(home, _POLL_S)) as poller:
        while True:
            if known != (version := await poller.next_version()):
                known, queue = version, await to_thread.run_sync(read_queue, abandon_on_cancel=True)
            view.set_queue([story for story in queue if not story.plan.is_overdue(wall_clock_ms())])
            redraw()


async def _take_keys(view: QueueView, redraw: Callable[[], None], keyboard: Keyboard) -> None:
    while not view.is_done and (keys := await keyboard.read()) is not None:
        for key in keys:
            view.press(key)
        redraw()
