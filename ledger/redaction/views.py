"""What readers make of text that holds terminal escapes and control characters.

Colour inside a secret splits it for a pattern, but not for whoever reads it. So redaction also
searches each view of the text, and maps what it finds there back to the bytes that were printed.
"""

import re
from bisect import bisect_right
from functools import cached_property

from ledger.text import TERMINAL_ESCAPE

# An escape as source code, JSON or `cat -v` spell it.
_BACKSLASHED = rb"\\(?:e|033|x1[bB]|u001[bB])\[[0-9;]*[A-Za-z]"
_WITH_CARET = rb"\^\[\[[0-9;]*[A-Za-z]"
_SPELLED_ESCAPE = _BACKSLASHED + b"|" + _WITH_CARET
_ZERO_WIDTHS = {
    b"\xe2": rb"\xe2(?:\x80[\x8b-\x8f]|\x81\xa0)",
    b"\xef": rb"\xef\xbb\xbf",
    b"\xc2": rb"\xc2[\x80-\x9f\xad]",
}
_ZERO_WIDTH = b"|".join(_ZERO_WIDTHS.values())
_ONE_BYTE_CSI = rb"\xc2\x9b[0-?]*[@-~]"
_CONTROL = rb"[\x01-\x08\x0b-\x1f\x7f]"
_CONTROL_BYTES = bytes((*range(0x01, 0x09), *range(0x0B, 0x20), 0x7F))
# A NUL before a variable or a path parts the records of `env -0` or `find -print0`.
_NUL = rb"\x00(?![A-Z_][A-Z0-9_]*=|\.?/[^\x00])\x00*"
_INVISIBLE = b"|".join((_SPELLED_ESCAPE, _ONE_BYTE_CSI, _ZERO_WIDTH, _CONTROL, _NUL))
_ESCAPE = TERMINAL_ESCAPE.encode()
_COLOUR = rb"\x1b\[[0-9;]*[mK]"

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
_MOVE = rb"\x08|\r(?!\n)|\x1b\[(\d{0,3})([CDG])"
# Skipping ahead to one of these bytes is several times faster than trying each alternative.
_MOVE_OR_UNSEEN = rb"(?=[\x00-\x08\x0b-\x1f\x7f\\^\xc2\xe2\xef])(?:%s|%s|%s)" % (
    _MOVE,
    _ESCAPE,
    _INVISIBLE,
)
_SAMPLE_BYTES = 512

# A pattern to remove, after a byte that every match holds. Looking for one byte costs next to
# nothing, and a pattern that starts with one runs many times faster than a list of alternatives.
Removal = tuple[bytes, bytes]
# `grep --color` also colours what it finds inside another escape, and its output may be searched
# again. So colour goes first, a layer at a time, which makes the escapes around it whole again.
_COLOURS = ((b"\x1b", _COLOUR),) * 3
_INVISIBLES = (
    (b"\\", _BACKSLASHED),
    (b"^", _WITH_CARET),
    (b"\x9b", _ONE_BYTE_CSI),
    *_ZERO_WIDTHS.items(),
    (b"\x00", _NUL),
    (b"", _CONTROL),
)


class View:
    """`data` after each of the removals in turn."""

    def __init__(self, data: bytes, *removals: Removal) -> None:
        self._steps: list[tuple[bytes, bytes]] = []
        for needed, pattern in removals:
            if needed in data and len(rest := _without(pattern, data)) < len(data):
                self._steps.append((pattern, data))
                data = rest
        self.text = data

    def removed_only(self, pattern: bytes) -> bool:
        """Whether nothing went but the matches of this pattern, in one step."""
        return [step[0] for step in self._steps] in ([], [pattern])

    def origin(self, start: int, end: int) -> tuple[int, int]:
        """Where a part of `text` stands in `data`."""
        for gaps, removed in self._gaps:
            start += removed[bisect_right(gaps, start)]
            end += removed[bisect_right(gaps, end - 1)]
        return start, end

    @cached_property
    def _gaps(self) -> list[tuple[list[int], list[int]]]:
        """From the last step back: each gap's place, and the bytes gone after that many gaps."""
        steps = []
        for pattern, data in reversed(self._steps):
            gaps, removed = [], [0]
            for gap in re.finditer(pattern, data):
                gaps.append(gap.start() - removed[-1])
                removed.append(removed[-1] + len(gap[0]))
            steps.append((gaps, removed))
        return steps


class Screen:
    """The lines of `data` in which the cursor moves, as a terminal leaves them."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.text = b"\n".join(_cells(line) for line, _ in self._moving_lines)

    def origin(self, start: int, end: int) -> tuple[int, int]:
        origins = self._origins[start:end]
        return min(origins), max(origins) + 1

    @cached_property
    def _moving_lines(self) -> list[tuple[bytes, int]]:
        lines, start = [], 0
        for line in self._data.split(b"\n"):
            if _steps_sideways(line) or b"\r" in line.rstrip(b"\r"):
                lines.append((line, start))
            start += len(line) + 1
        return lines

    @cached_property
    def _origins(self) -> list[int]:
        origins: list[int] = []
        for line, start in self._moving_lines:
            origins += (*_draw(line, start)[1], start + len(line))
        return origins


def views_of(data: bytes) -> tuple[list[View], list[View | Screen]]:
    """The text joined up as a person or a model would, and as a reply and a terminal show it."""
    joined = [View(data, *_COLOURS, (b"\x1b", _ESCAPE), *_INVISIBLES)]
    has_escapes = b"\x1b" in data
    if joined[0].removed_only(_COLOUR):
        return joined, []
    shown: list[View | Screen] = [View(data, (b"\x1b", _ESCAPE))] if has_escapes else []
    if _is_binary(data):
        return joined, shown
    if b"\x08" in data or (has_escapes and re.search(rb"\x1b[^\[\]]", data)):
        # A backspace takes back a character, and a stray ESC takes none with it.
        whole_escapes = (b"\x1b", rb"(?=\x1b[\[\](])" + _ESCAPE)
        retyped = (b"\x08", rb"[^\x00-\x1f]\x08")
        joined.append(View(data, *_COLOURS, whole_escapes, retyped, *_INVISIBLES))
    if _steps_sideways(data) or data.count(b"\r") > data.count(b"\r\n"):
        shown.append(Screen(data))
    return joined, shown


def command_views(data: bytes) -> list[View]:
    patterns = (_UNSEEN_IN_COMMAND, rb"\w\x08|" + _UNSEEN_IN_COMMAND)
    return [View(data, (b"", pattern)) for pattern in patterns[: 1 + (b"\x08" in data)]]


def _without(pattern: bytes, data: bytes) -> bytes:
    if pattern is _CONTROL:
        return data.translate(None, _CONTROL_BYTES)
    return re.sub(pattern, b"", data)


def _is_binary(data: bytes) -> bool:
    """Binary data is full of what looks like moves of the cursor, which are slow to follow."""
    ends = (data[:_SAMPLE_BYTES], data[-_SAMPLE_BYTES:])
    return all(
        (end.decode(errors="replace").count("\ufffd") + end.count(0)) * 4 > len(end) for end in ends
    )


def _steps_sideways(text: bytes) -> bool:
    return b"\x08" in text or (b"\x1b" in text and bool(re.search(rb"\x1b\[\d{0,3}[CDG]", text)))


def _cells(line: bytes) -> bytes:
    """A progress bar only goes back to the start of its line, which is quick to follow."""
    frames = View(line, (b"\x1b", _COLOUR)).text
    if len(View(frames, *_INVISIBLES).text) < len(frames) - frames.count(b"\r"):
        return _draw(line, 0)[0]
    cells = b""
    for frame in reversed(frames.split(b"\r")):
        if len(frame) > len(cells):
            cells += frame[len(cells) :]
    return cells


def _draw(line: bytes, offset: int) -> tuple[bytes, list[int]]:
    """The line's cells, and where each one's byte stands in the data."""
    cells, column, done = bytearray(), 0, 0
    origins: list[int] = []
    for control in re.finditer(_MOVE_OR_UNSEEN, line + b"\r"):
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
