"""What readers make of text that holds terminal escapes and control characters.

Colour inside a secret splits it for a pattern, but not for whoever reads it. So redaction also
searches each view of the text, and maps what it finds there back to the bytes that were printed.
"""

import re
from bisect import bisect_right
from functools import cached_property

from ledger.text import TERMINAL_ESCAPE

# An escape as source code, JSON or `cat -v` spell it.
_SPELLED_ESCAPE = rb"(?:\\(?:e|033|x1[bB]|u001[bB])|\^\[)\[[0-9;]*[A-Za-z]"
_ZERO_WIDTH = rb"\xe2\x80[\x8b-\x8f]|\xe2\x81\xa0|\xef\xbb\xbf|\xc2[\x80-\x9f\xad]"
_CONTROL = rb"[\x01-\x08\x0b-\x1f\x7f]"
# A NUL before a variable or a path parts the records of `env -0` or `find -print0`.
_NUL = rb"\x00(?![A-Z_][A-Z0-9_]*=|\.?/[^\x00])\x00*"
_INVISIBLE = b"|".join((_SPELLED_ESCAPE, rb"\xc2\x9b[0-?]*[@-~]", _ZERO_WIDTH, _CONTROL, _NUL))
_ESCAPE = TERMINAL_ESCAPE.encode()

# Text that this does not match has no view but itself.
HAS_VIEWS = b"|".join((rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r[^\n]", _SPELLED_ESCAPE, _ZERO_WIDTH))
# None of these can end a shell word and leave the next one whole, so none can hide a command.
ESCAPE_IN_COMMAND = b"|".join(
    (
        rb"\x1b(?:\[\??(?:\d+(?:;\d+)*)?[A-Za-z]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\(B)",
        _SPELLED_ESCAPE.replace(rb"[0-9;]*", rb"(?:\d+(?:;\d+)*)?"),
    )
)
_UNSEEN_IN_COMMAND = b"|".join((ESCAPE_IN_COMMAND, _ZERO_WIDTH, _CONTROL, _NUL))
# Skipping ahead to one of these bytes is several times faster than trying each alternative.
_FIRST_BYTE = rb"(?=[\x00-\x08\x0b-\x1f\x7f\\^\xc2\xe2\xef])(?:%s)"
_UNSEEN = _FIRST_BYTE % (_ESCAPE + b"|" + _INVISIBLE)
_MOVE = rb"\x08|\r(?!\n)|\x1b\[(\d{0,3})([CDG])"


class View:
    """`data` without whatever `unseen` matches."""

    def __init__(self, data: bytes, unseen: bytes) -> None:
        self._data = data
        self._unseen = re.compile(unseen)
        self.text = self._unseen.sub(b"", data)

    def origin(self, start: int, end: int) -> tuple[int, int]:
        """Where a part of `text` stands in `data`."""
        gaps, removed = self._gaps
        return start + removed[bisect_right(gaps, start)], end + removed[
            bisect_right(gaps, end - 1)
        ]

    @cached_property
    def _gaps(self) -> tuple[list[int], list[int]]:
        """Each gap's place in `text`, and how many bytes are gone after that many gaps."""
        gaps, removed = [], [0]
        for gap in self._unseen.finditer(self._data):
            gaps.append(gap.start() - removed[-1])
            removed.append(removed[-1] + len(gap[0]))
        return gaps, removed


class Screen:
    """The lines of `data` in which the cursor moves, as a terminal leaves them."""

    def __init__(self, data: bytes) -> None:
        self._origins: list[int] = []
        drawn, start = [], 0
        for line in data.split(b"\n"):
            if re.search(_MOVE, line.rstrip(b"\r")):
                cells, origins = _draw(line, start)
                drawn.append(cells)
                self._origins += (*origins, start + len(line))
            start += len(line) + 1
        self.text = b"\n".join(drawn)

    def origin(self, start: int, end: int) -> tuple[int, int]:
        origins = self._origins[start:end]
        return min(origins), max(origins) + 1


def joined_views(data: bytes) -> list[View]:
    """Without all that takes no room on a screen, as a person or a model would join it up."""
    views = [View(data, _UNSEEN)]
    if re.search(rb"\x08|\x1b[^\[\]]", data) and not _is_binary(data):
        # A backspace takes back a character, and a stray ESC takes none with it.
        views.append(View(data, rb"[^\x00-\x1f]\x08|(?=\x1b[\[\](])%s|%s" % (_ESCAPE, _INVISIBLE)))
    return views


def other_views(data: bytes) -> list[View | Screen]:
    """As a reply shows it, and as a terminal does."""
    views: list[View | Screen] = [View(data, _ESCAPE)] if b"\x1b" in data else []
    moves = re.search(_MOVE, data) and not _is_binary(data)
    return [*views, Screen(data)] if moves else views


def command_views(data: bytes) -> list[View]:
    patterns = (_UNSEEN_IN_COMMAND, rb"\w\x08|" + _UNSEEN_IN_COMMAND)
    return [View(data, pattern) for pattern in patterns[: 1 + (b"\x08" in data)]]


def _is_binary(data: bytes) -> bool:
    """Binary data is full of what looks like moves of the cursor, which are slow to follow."""
    return data.decode(errors="replace").count("\ufffd") * 4 > len(data)


def _draw(line: bytes, offset: int) -> tuple[bytes, list[int]]:
    """The line's cells, and where each one's byte stands in the data."""
    cells, column, done = bytearray(), 0, 0
    origins: list[int] = []
    for control in re.finditer(_FIRST_BYTE % b"|".join((_MOVE, _ESCAPE, _INVISIBLE)), line + b"\r"):
        if width := control.start() - done:
            cells[column : column + width] = line[done : done + width]
            origins[column : column + width] = range(offset + done, offset + done + width)
        count, done = int(control[1] or 1), control.end()
        column += width
        if control[0] == b"\r" or control[2] == b"G":
            column = count - 1
        elif control[0] == b"\x08" or control[2] == b"D":
            column -= count
        elif control[2] == b"C":
            column += count
        column = max(0, min(column, len(cells)))
    return bytes(cells), origins
