"""Shortens a line that a program drew again and again to its last frame."""

import re

from ledger.text import TERMINAL_ESCAPE

# A read may be printing a file whose lines end in a carriage return. It counts as redrawing only
# with this many frames that are mostly alike.
MIN_FRAMES_OF_A_READ = 100

# A carriage return that is not part of a line's end, or a move to the first column.
_RETURN = rb"\r(?!\r*\n)|\x1b\[[01]?G"
_ERASE = rb"\x1b\[[02]?K"


def may_redraw(data: bytes) -> bool:
    return b"\r" in data or b"\x1b" in data


def last_frames(data: bytes, *, is_read: bool) -> tuple[bytes, int]:
    """The shortened bytes, and the offset of the first that was left out, or their length."""
    pieces: list[bytes] = []
    done, first_cut = 0, len(data)
    find = re.compile(_RETURN).search if may_redraw(data) else None
    while find and (move := find(data, done)):
        start = data.rfind(b"\n", done, move.start()) + 1 or done
        end = data.find(b"\n", move.end()) + 1 or len(data)
        line = data[start:end].rstrip(b"\r\n")
        frames = [frame for frame in re.split(_RETURN, line) if _draws(frame)]
        if len(frames) > 1 and (not is_read or _look_redrawn(frames)):
            pieces += (data[done:start], frames[-1], b"\n" * data.endswith(b"\n", 0, end))
            first_cut = min(first_cut, start)
        else:
            pieces.append(data[done:end])
        done = end
    return b"".join((*pieces, data[done:])) if pieces else data, first_cut


def _draws(frame: bytes) -> bool:
    return bool(re.sub(TERMINAL_ESCAPE.encode(), b"", frame) or re.search(_ERASE, frame))


def _look_redrawn(frames: list[bytes]) -> bool:
    wordings = {re.sub(rb"[^A-Za-z]+", b"", frame) for frame in frames}
    return len(frames) >= MIN_FRAMES_OF_A_READ and len(wordings) * 10 <= len(frames)
