"""The parts of a command's output that fit in a reply.

Offsets count the bytes that the command printed, those that the ledger did not keep included.
"""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ledger.format.output import Captured, Output, omission_marker
from ledger.text import without_terminal_escapes
from transport.mcp.redraws import last_frames, may_redraw

_MARKER_BYTES = 64
# A cut moves at most this far to fall between lines.
_LINE_SEARCH_BYTES = 400
_MAX_MATCH_CHARACTERS = 500
_MAX_CHARACTER_BYTES = 4


class Excerpt(Struct, frozen=True, gc=False):
    text: str = ""
    omitted_bytes: int = 0
    omitted_from: int = 0
    # Earlier frames of redrawn lines. They do not count as omitted.
    redrawn_bytes: int = 0


class Page(Struct, frozen=True):
    text: str
    offset: int
    next_offset: int


def excerpts(output: Output, most_bytes: int) -> tuple[Excerpt, Excerpt]:
    """The head and tail of stdout and of stderr. What one does not need goes to the other."""
    for_stderr = max(most_bytes // 2, most_bytes - _shown_bytes(output.stdout))
    for_stdout = most_bytes - min(for_stderr, _shown_bytes(output.stderr))
    return _ends(output.stdout, for_stdout), _ends(output.stderr, for_stderr)


def excerpts_as_drawn(output: Output, most_bytes: int, *, is_read: bool) -> tuple[Excerpt, Excerpt]:
    """The same, with only the last frame of each redrawn line."""
    streams = (output.stdout, output.stderr)
    if not any(may_redraw(stream.head) or may_redraw(stream.tail) for stream in streams):
        return excerpts(output, most_bytes)
    drawn, first_cuts = [], []
    for stream in streams:
        head, first_cut = last_frames(stream.head, is_read=is_read)
        drawn.append(replace(stream, head=head, tail=last_frames(stream.tail, is_read=is_read)[0]))
        first_cuts.append(first_cut)
    stdout, stderr = (
        replace(
            excerpt,
            # Offsets after the first frame that was left out are no longer the stream's.
            omitted_from=min(excerpt.omitted_from, first_cuts[number]),
            redrawn_bytes=streams[number].total_bytes - drawn[number].total_bytes,
        )
        for number, excerpt in enumerate(excerpts(Output(*drawn), most_bytes))
    )
    return stdout, stderr


def page(stream: Captured, offset: int, limit: int) -> Page:
    """From the first kept byte at or after `offset`. A page stops at the gap, if there is one."""
    for base, data, start in _kept_from(stream, offset):
        start = _character_start(data, start)
        end = _character_start(data, start + max(limit, _MAX_CHARACTER_BYTES))
        text = _text(data[start:end])
        if base > offset:
            text = omission_marker(base - offset).lstrip() + text
        return Page(text, min(offset, base + start), base + end)
    return Page("", offset, stream.total_bytes)


def matches(stream: Captured, offset: int, limit: int, search: Callable[[str], Any]) -> Page:
    """The lines that match, each after its offset."""
    found: list[str] = []
    for position, line in _lines(stream, offset):
        if match := search(line):
            shown = f"{position}: {_around(line, match.start())}\n"
            limit -= len(shown.encode())
            if limit < 0 and found:
                return Page("".join(found), offset, position)
            found.append(shown)
    return Page("".join(found), offset, stream.total_bytes)


def _shown_bytes(stream: Captured) -> int:
    return len(stream.head) + len(stream.tail) + (_MARKER_BYTES if stream.omitted_bytes else 0)


def _ends(stream: Captured, most_bytes: int) -> Excerpt:
    if _shown_bytes(stream) <= most_bytes:
        text = without_terminal_escapes(stream.text())
        return Excerpt(text, stream.omitted_bytes, len(stream.head))
    half = (most_bytes - _MARKER_BYTES) // 2
    first, last = stream.head, stream.tail if stream.omitted_bytes else stream.head
    end, start = _character_start(first, half), _character_start(last, max(0, len(last) - half))
    if end < len(first):
        end = first.rfind(b"\n", max(0, end - _LINE_SEARCH_BYTES), end) + 1 or end
    if start:
        start = last.find(b"\n", start, min(start + _LINE_SEARCH_BYTES, len(last) - 1)) + 1 or start
    omitted_bytes = stream.total_bytes - end - (len(last) - start)
    text = _text(first[:end]) + omission_marker(omitted_bytes) + _text(last[start:])
    return Excerpt(text, omitted_bytes, end)


def _kept_from(stream: Captured, offset: int) -> Iterator[tuple[int, bytes, int]]:
    """Each kept part that reaches past `offset`: its own offset, its bytes, where to start."""
    for base, data in ((0, stream.head), (len(stream.head) + stream.omitted_bytes, stream.tail)):
        if data and offset < base + len(data):
            yield base, data, max(0, offset - base)


def _lines(stream: Captured, offset: int) -> Iterator[tuple[int, str]]:
    for base, data, start in _kept_from(stream, offset):
        while start < len(data):
            end = data.find(b"\n", start) + 1 or len(data)
            yield base + start, _text(data[start:end]).rstrip("\r\n")
            start = end


def _around(line: str, position: int) -> str:
    if len(line) <= _MAX_MATCH_CHARACTERS:
        return line
    start = max(0, position - _MAX_MATCH_CHARACTERS // 4)
    end = start + _MAX_MATCH_CHARACTERS
    return "..." * (start > 0) + line[start:end] + "..." * (end < len(line))


def _character_start(data: bytes, position: int) -> int:
    """`position`, moved back to where its UTF-8 character begins."""
    if position >= len(data):
        return len(data)
    for start in range(position, max(-1, position - _MAX_CHARACTER_BYTES), -1):
        if data[start] & 0xC0 != 0x80:
            return start if data[start] >= 0xC0 else position
    return position


def _text(data: bytes) -> str:
    return without_terminal_escapes(data.decode(errors="replace"))
