"""Tells a person's answer from whatever else reaches the keyboard.

An answer is a whole line, such as `y` and Enter. It begins after a pause, with its question already
on the screen, and holds nothing pasted. So type-ahead, a word that starts with `y`, a held key and
a paste are all just text. Every key that changes something goes through `AnswerLine`.
"""

import codecs
import os
import re
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import anyio
from msgspec import Struct

# A key that comes sooner than this after a question, or after another key, was not meant for it.
PAUSE_S = 0.5
ENTER, ESCAPE = "\n", "\x1b"
_BACKSPACES = ("\x7f", "\b")
_ERASE_LINE = "\x15"
_MAX_LINE_CHARACTERS = 4096
_MARK_PASTES, _STOP_MARKING_PASTES = "\x1b[?2004h", "\x1b[?2004l"
_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"
_KEY = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1bO.|\r\n|.", re.DOTALL)
_UNFINISHED_KEY = re.compile(r"\x1b\[[0-?]*\Z")


class Key(Struct, frozen=True):
    text: str
    # It was pasted, or it is an Enter that more input followed at once.
    is_pasted: bool = False


class Keyboard:
    """Splits what a terminal sends into keys. A key or a paste may span several reads."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._is_pasting = False

    async def read(self) -> list[Key] | None:
        """None once the terminal is gone."""
        try:
            await anyio.wait_readable(self._descriptor)
        finally:
            # uvloop makes what it watches non-blocking, and our output shares the terminal.
            os.set_blocking(self._descriptor, True)
        data = b""
        # While a terminal is being closed, a read fails. Afterwards it finds the end.
        with suppress(OSError):
            data = os.read(self._descriptor, 4096)
        return self._keys(data) if data else None

    def _keys(self, data: bytes) -> list[Key]:
        text = self._unfinished + self._decoder.decode(data)
        cut = _UNFINISHED_KEY.search(text)
        self._unfinished = cut[0] if cut else ""
        parts, keys = _KEY.findall(text.removesuffix(self._unfinished)), []
        for place, part in enumerate(parts, 1):
            if part in (_PASTE_START, _PASTE_END):
                self._is_pasting = part == _PASTE_START
            elif part in ("\r", "\n", "\r\n"):
                keys.append(Key(ENTER, self._is_pasting or place < len(parts)))
            else:
                keys.append(Key(part, self._is_pasting))
        return keys


class AnswerLine:
    """The line that is being typed, and whether it could be an answer."""

    def __init__(self, now_s: float) -> None:
        self.text = ""
        self.is_deliberate = False
        self._quiet_since_s = now_s

    def interrupt(self, now_s: float) -> None:
        """The question has changed, or a key did something else. What is typed so far is text."""
        self.is_deliberate = False
        self._quiet_since_s = now_s

    def is_quiet(self, now_s: float) -> bool:
        return now_s - self._quiet_since_s >= PAUSE_S

    def press(self, key: Key, now_s: float) -> str | None:
        """The line in lower case, if this key ends one that is deliberate."""
        if not self.text:
            self.is_deliberate = self.is_quiet(now_s)
        self.is_deliberate &= not key.is_pasted
        self._quiet_since_s = now_s
        if key.text != ENTER:
            self.text = edited(self.text, key)
            return None
        line, self.text = self.text, ""
        return line.strip().lower() if self.is_deliberate else None


def edited(text: str, key: Key) -> str:
    if key.text in _BACKSPACES:
        return text[:-1]
    if key.text in (ESCAPE, _ERASE_LINE):
        return ""
    return (text + (key.text if key.text.isprintable() else " "))[:_MAX_LINE_CHARACTERS]


@contextmanager
def single_keys(screen: TextIO) -> Iterator[Keyboard]:
    """Meanwhile the terminal sends each key at once, echoes none, and marks pastes."""
    keyboard = sys.stdin.fileno()
    saved = termios.tcgetattr(keyboard)
    # Type-ahead is kept, since without its start the rest of a word could pass for an answer.
    tty.setcbreak(keyboard, termios.TCSANOW)
    try:
        print(_MARK_PASTES, end="", file=screen, flush=True)
        yield Keyboard(keyboard)
    finally:
        # The terminal may have been closed, and termios does not report that as an OSError.
        with suppress(termios.error, OSError):
            termios.tcsetattr(keyboard, termios.TCSAFLUSH, saved)
            print(_STOP_MARKING_PASTES, end="", file=screen, flush=True)
