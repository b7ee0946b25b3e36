"""Keeps the redacted head and tail of one output stream, in flat memory."""

from ledger.format.output import Captured
from ledger.redaction.redactor import Redactor
from ledger.redaction.stream import OVERLAP_BYTES, WINDOW_BYTES

_MAX_CONTINUATION_BYTES = 3
# A stream is a flood once this much of it has needed the slow rules of redaction.
FLOOD_BYTES = 128 * 1024
# After a gap, this much is redacted only to learn what a secret at the tail's start belongs to.
_LEAD_IN_BYTES = WINDOW_BYTES + OVERLAP_BYTES


class Capture:
    """Redaction comes before the cut, so a secret that straddles the cut leaves no half behind."""

    def __init__(self, redactor: Redactor, max_bytes: int) -> None:
        self._stream = redactor.stream()
        self._head_limit = max_bytes // 2
        self._tail_limit = max_bytes - self._head_limit
        self._head = bytearray()
        self._tail = bytearray()
        self._total_bytes = 0
        # The end of a flood, not redacted yet, and how much before it was dropped unread.
        self._unread = bytearray()
        self._dropped_bytes = 0

    def feed(self, raw: bytes, *, may_skip: bool = False) -> bytes:
        """Returns the bytes that have now been redacted, for live output.

        With `may_skip`, the middle of a flood, which would not be kept, is not redacted either.
        """
        is_flood = self._stream.examined_bytes > FLOOD_BYTES
        if not (may_skip and is_flood and len(self._head) == self._head_limit):
            return self._catch_up() + self._keep(self._stream.feed(raw))
        self._unread += raw
        excess = max(0, len(self._unread) - self._tail_limit - _LEAD_IN_BYTES)
        del self._unread[:excess]
        self._dropped_bytes += excess
        return b""

    def finish(self) -> bytes:
        """Returns what `feed` held back."""
        return self._catch_up() + self._keep(self._stream.finish())

    def snapshot(self) -> Captured:
        """Until `finish`, it ends with what can safely be shown of the unfinished line."""
        self._catch_up()
        unfinished, count = self._stream.unfinished(), self._stream.secret_count
        if self._total_bytes == len(self._head) + len(self._tail):
            return Captured(b"".join((self._head, self._tail, unfinished)), redacted=count)
        head = bytes(memoryview(self._head)[: _end_of_last_character(self._head)])
        tail = bytes(memoryview(self._tail)[_start_of_first_character(self._tail) :])
        return Captured(head, self._total_bytes - len(head) - len(tail), tail + unfinished, count)

    def _catch_up(self) -> bytes:
        if not self._unread:
            return b""
        unread = bytes(self._unread)
        self._unread.clear()
        if self._dropped_bytes:
            lead_in = self._stream.finish() + self._stream.feed(unread[:_LEAD_IN_BYTES])
            self._total_bytes += self._dropped_bytes + len(lead_in)
            self._tail.clear()
            self._dropped_bytes, unread = 0, unread[_LEAD_IN_BYTES:]
        return self._keep(self._stream.feed(unread))

    def _keep(self, redacted: bytes) -> bytes:
        self._total_bytes += len(redacted)
        room = self._head_limit - len(self._head)
        if len(redacted) <= room:
            self._head += redacted
            return redacted
        view = memoryview(redacted)
        self._head += view[:room]
        self._tail += view[max(room, len(view) - self._tail_limit) :]
        # A bytearray drops its start without moving the rest.
        del self._tail[: -self._tail_limit]
        return redacted


def _is_continuation(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def _end_of_last_character(data: bytearray) -> int:
    for present in range(1, min(_MAX_CONTINUATION_BYTES, len(data)) + 1):
        byte = data[-present]
        if not _is_continuation(byte):
            needed = 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
            return len(data) - present if present < needed else len(data)
    return len(data)


def _start_of_first_character(data: bytearray) -> int:
    start = 0
    while start < min(_MAX_CONTINUATION_BYTES, len(data)) and _is_continuation(data[start]):
        start += 1
    return start
