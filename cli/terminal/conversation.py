"""Joins our own terminal, or our input, to an interactive run. It goes a line at a time."""

import os
import select
import termios
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from cli.terminal.relay import Relay
from ledger.engine.engine import Engine
from ledger.engine.jobs.inputs import MAX_LINE_BYTES, Keys
from ledger.engine.jobs.prompts import PromptWatch, has_words, prompts_for_password, split_at_answer
from ledger.errors import Refusal
from ledger.format.output import Output
from ledger.plan.actions import Caller
from ledger.plan.plan_events import Story

POLL_S = 0.02
_STDIN = 0
_LOCAL_FLAGS, _KEYS = 3, 6
_CTRL_C = b"\x03"


class InteractiveTerminal:
    def __init__(self, engine: Engine, by: Caller, relay: Relay) -> None:
        self._engine, self._by, self._relay = engine, by, relay
        self._is_by_hand = os.isatty(_STDIN)
        self._shown = (0, 0)
        # Our terminal has shown these keys already, so the run's own echo of them is dropped.
        self._echo = ""
        self._unsent = b""
        self._has_sent_end = False
        # Input that came ahead of its prompt, and the wait for that prompt.
        self._ahead: deque[Keys] = deque()
        self._watch: PromptWatch | None = None
        self._typed_at_byte = 0
        self._expects_prompt = True

    async def carry_on(self, story: Story) -> None:
        """Until the run ends, or this is cancelled."""
        with _restoring_modes(self._is_by_hand) as modes:
            while not story.plan.end:
                story = await self._engine.follow(story, self._by, POLL_S)
                output = await self.show_new_output(story)
                is_ready = story.plan.status == "running"
                # While a question is open, the keys belong to its answer.
                if not is_ready or story.plan.awaited or self._engine.is_preparing(story.plan.id):
                    self._watch = None
                    continue
                is_secret = self._engine.is_asked_for_secret(story.plan.id)
                is_secret |= prompts_for_password(output)
                if modes:
                    _set_modes(modes, echo=not is_secret)
                if keys := self._next_keys(output):
                    self._echo += keys.text * (self._is_by_hand and not is_secret)
                    try:
                        story = await self._engine.type_into(story, keys, self._by)
                    except Refusal as refusal:
                        if keys.text:
                            self._relay.write("stderr", f"term-mcp: {refusal}\n".encode())

    async def show_new_output(self, story: Story) -> Output:
        """Returns all of the output so far."""
        output = await self._engine.output(story) or Output()
        new = output.since(self._shown)
        self._shown = max(self._shown, (output.stdout.total_bytes, output.stderr.total_bytes))
        if text := new.stdout.text():
            echoed = len(os.path.commonprefix([text, self._echo]))  # noqa: RUF071
            self._echo = self._echo[echoed:] if echoed == len(text) else ""
            self._relay.write("stdout", text[echoed:].encode())
            # A pipe stays at its end, whereas each prompt needs a Ctrl-D of its own.
            self._has_sent_end &= text.endswith("\n")
        if text := new.stderr.text():
            self._relay.write("stderr", text.encode())
        return output

    def _next_keys(self, output: Output) -> Keys | None:
        """Words wait for their prompt, since only that can show them to be a password."""
        if (self._is_by_hand or not self._ahead) and (keys := self._read()):
            if keys.by_hand and keys.text.endswith(_CTRL_C.decode()):
                # As on any terminal, it drops what was typed ahead.
                self._ahead.clear()
                keys = replace(keys, text=_CTRL_C.decode())
            self._ahead.append(keys)
        # The wait begins only once there is a process, and the last input is approved.
        watch = self._watch = self._watch or PromptWatch(self._typed_at_byte, 0)
        has_prompt = watch.sees_prompt(output)
        is_early = self._expects_prompt and not (has_prompt or watch.is_overdue)
        if not self._ahead or (is_early and has_words(self._ahead[0].text)):
            return None
        keys = self._ahead.popleft()
        text, rest = split_at_answer(keys.text, output)
        if rest:
            self._ahead.appendleft(replace(keys, text=rest))
        self._watch, self._typed_at_byte = None, output.stdout.total_bytes
        self._expects_prompt = has_prompt or is_early or bool(rest)
        return replace(keys, text=text, eof=keys.eof and not rest)

    def _read(self) -> Keys | None:
        if self._has_sent_end or not select.select([_STDIN], [], [], 0)[0]:
            return None
        data = os.read(_STDIN, MAX_LINE_BYTES + 1)
        if self._is_by_hand:
            return Keys(os.fsdecode(data), eof=not data, by_hand=True)
        # Redaction needs whole lines.
        held, self._has_sent_end = self._unsent + data, not data
        end = held.rfind(b"\n") + 1 if data and len(self._unsent) <= MAX_LINE_BYTES else len(held)
        self._unsent = held[end:]
        return Keys(os.fsdecode(held[:end]), eof=not data) if end or not data else None


@contextmanager
def _restoring_modes(is_terminal: bool) -> Iterator[list[Any] | None]:
    modes = termios.tcgetattr(_STDIN) if is_terminal else None
    try:
        yield modes
    finally:
        if modes:
            with suppress(termios.error):
                termios.tcsetattr(_STDIN, termios.TCSANOW, modes)


def _set_modes(usual: list[Any], *, echo: bool) -> None:
    """Ctrl-C ends a line and so goes to the program. The quit key takes over cancelling the run."""
    modes, keys = list(usual), list(usual[_KEYS])
    keys[termios.VINTR], keys[termios.VEOL] = keys[termios.VQUIT], _CTRL_C
    keys[termios.VQUIT] = bytes([os.fpathconf(_STDIN, "PC_VDISABLE")])
    modes[_KEYS] = keys
    if not echo:
        modes[_LOCAL_FLAGS] &= ~termios.ECHO
    termios.tcsetattr(_STDIN, termios.TCSANOW, modes)
