"""The question that `term-mcp run` asks on its own terminal."""

import os
import sys
import time
from contextlib import suppress

import anyio

from cli.terminal.keyboard import ENTER, PAUSE_S, AnswerLine, Key, Keyboard, single_keys
from cli.terminal.output import say
from cli.terminal.review import LABEL_WIDTH, heading, wrapped_lines
from projections.display.approval_view import Review, review_lines

_NO = {"n": "n", "no": "n"}
_ANSWERS = {"y": "y", "yes": "y", "": "n", **_NO}
_END_OF_INPUT = "\x04"
_CLEAR_ROW = "\r\x1b[K"
_ECHOED_CHARACTERS = 12


async def answer_to(shown: Review) -> str:
    """y, n, or p to remember its prefixes too. It asks only after the request's last screenful."""
    size = os.get_terminal_size(sys.stderr.fileno())
    # A terminal that was never given a size reports zero.
    columns, page = size.columns or 80, max(1, (size.lines or 24) - 2)
    lines = wrapped_lines(review_lines(shown), columns - 2)
    rows = [heading(shown), *(f"  {label:<{LABEL_WIDTH}}{text}" for label, text in lines)]
    with single_keys(sys.stderr) as keyboard:
        prompt = _Prompt(keyboard)
        try:
            while True:
                say(_CLEAR_ROW + "\n".join(rows[:page]))
                if not (rows := rows[page:]):
                    verb = "Allow" if shown.is_question else "Run"
                    if not shown.prefixes:
                        return await prompt.ask(f"{verb} it? [y/N] ", _ANSWERS)
                    question = f"(p: yes, and remember the prefix for 1h) {verb} it? [y/N] "
                    return await prompt.ask(question, {**_ANSWERS, "p": "p"})
                more = f"{len(rows)} more lines. Enter shows them, n denies: "
                if await prompt.ask(more, {"": "more", **_NO}) == "n":
                    return "n"
        except OSError:
            # A terminal that has been closed is a no, which must still be recorded.
            return "n"
        finally:
            with suppress(OSError):
                print(_CLEAR_ROW, end="", file=sys.stderr, flush=True)


class _Prompt:
    def __init__(self, keyboard: Keyboard) -> None:
        self._keyboard = keyboard
        self._line = AnswerLine(time.monotonic())

    async def ask(self, question: str, answers: dict[str, str]) -> str:
        """Other text is dropped, and the question asked again. The end of input is a no."""
        line = self._line
        line.interrupt(time.monotonic())
        while True:
            # The question shows only once an answer would count.
            is_open = bool(line.text) or line.is_quiet(time.monotonic())
            shown = question + line.text[-_ECHOED_CHARACTERS:] if is_open else ""
            print(_CLEAR_ROW + shown, end="", file=sys.stderr, flush=True)
            for key in await self._keys(None if is_open else PAUSE_S / 5):
                if key.text == _END_OF_INPUT and not key.is_pasted:
                    return "n"
                was_typed = key.text == ENTER and line.text
                answer = line.press(key, time.monotonic())
                if answer is not None and answer in answers:
                    return answers[answer]
                if was_typed and not key.is_pasted:
                    say(f"{_CLEAR_ROW}That is not an answer, so nothing was done.")

    async def _keys(self, wait_s: float | None) -> list[Key]:
        with anyio.move_on_after(wait_s):
            keys = await self._keyboard.read()
            return [Key(_END_OF_INPUT)] if keys is None else keys
        return []
