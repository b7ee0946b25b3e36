"""Keeps the redacted head and tail of one output stream, in flat memory."""

from ledger.format.output import Captured
from ledger.redaction.redactor import Redactor
from ledger.redaction.stream import OVERLAP_BYTES, WINDOW_BYTES

_MAX_CONTINUATION_BYTES = 3
# A stream is a flood once this much of it has needed the slow rules of redaction, and it still
# arrives in pieces of more than a slice.
FLOOD_BYTES = 64 * 1024
_SLICE_BYTES = 8 * 1024
# After a gap, this much is redacted only to learn what a secret at the tail's start belongs to.
_LEAD_IN_BYTES = WINDOW_BYTES + OVERLAP_BYTES


class Capture:
    """Redaction comes before the cut, so a secret that straddles the cut leaves no half behind."""

    def __init__(self, redactor: Redactor, max_bytes: int) -> None:
        self._redactor = redactor
        self._stream = redactor.stream()
        self._head_limit = max_bytes // 2
        self._tail_limit = max_bytes - self._head_limit
        self._head = bytearray()
        self._tail = bytearray()
        self._total_bytes = 0
        # A flood's ends, not redacted yet, and how much was dropped between them and where.
        self._unread = bytearray()
        self._dropped_bytes = 0
        self._dropped_at = 0

    def feed(self, raw: bytes, *, may_skip: bool = False) -> bytes:
        """Returns the bytes that have now been redacted, for live output.

        With `may_skip`, a flood is put aside for `work_off`, less the middle that is never kept.
        """
        is_flood = self._stream.examined_bytes > FLOOD_BYTES and len(raw) > _SLICE_BYTES
        if not (self._unread or (may_skip and is_flood)):
            return self._keep(self._stream.feed(raw))
        self._unread += raw
        if not self._dropped_bytes:
            self._dropped_at = self._head_limit - len(self._head)
        excess = len(self._unread) - self._dropped_at - _LEAD_IN_BYTES - self._tail_limit
        if excess > 0:
            del self._unread[self._dropped_at : self._dropped_at + excess]
            self._dropped_bytes += excess
        return b""

    def learn_new_secrets(self) -> None:
        self._redactor.update(self._stream)

    def work_off(self) -> bool:
        """Redact one slice of what was put aside, so that other work can go on between slices."""
        if self._dropped_bytes and not self._dropped_at:
            # The line before the gap may end in half a secret, so it goes too.
            lead_in = self._stream.finish() + self._stream.feed(self._take(_LEAD_IN_BYTES))
            self._total_bytes += self._dropped_bytes + len(lead_in)
            self._dropped_bytes, self._head_limit = 0, len(self._head)
            self._tail.clear()
        elif self._unread:
            size = min(_SLICE_BYTES, self._dropped_at) if self._dropped_bytes else _SLICE_BYTES
            self._dropped_at -= size
            self._keep(self._stream.feed(self._take(size)))
        return bool(self._unread)

    def finish(self) -> bytes:
        """Returns what `feed` held back."""
        self._catch_up()
        return self._keep(self._stream.finish())

    def snapshot(self) -> Captured:
        """Until `finish`, it ends with what can safely be shown of the unfinished line."""
        self._catch_up()
        unfinished, count = self._stream.unfinished(), self._stream.secret_count
        if self._total_bytes == len(self._head) + len(self._tail):
            return Captured(b"".join((self._head, self._tail, unfinished)), redacted=count)
        head = bytes(memoryview(self._head)[: _end_of_last_character(self._head)])
        tail = bytes(memoryview(self._tail)[_start_of_first_character(self._tail) :])
        return Captured(head, self._total_bytes - len(head) - len(tail), tail + unfinished, count)

    def _catch_up(self) -> None:
        while self.work_off():
            pass

    def _take(self, size: int) -> bytes:
        taken = bytes(self._unread[:size])
        del self._unread[:size]
        return taken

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
