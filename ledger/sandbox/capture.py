"""Keeps the redacted head and tail of one output stream, in flat memory."""

from ledger.format.output import Captured
from ledger.redaction.redactor import Redactor

_MAX_CONTINUATION_BYTES = 3


class Capture:
    """Redaction comes before the cut, so a secret that straddles the cut leaves no half behind."""

    def __init__(self, redactor: Redactor, max_bytes: int) -> None:
        self._stream = redactor.stream()
        self._head_limit = max_bytes // 2
        self._tail_limit = max_bytes - self._head_limit
        self._head = bytearray()
        self._tail = bytearray()
        self._total_bytes = 0

    def feed(self, raw: bytes) -> bytes:
        """Returns the bytes that have now been redacted, for live output."""
        return self._keep(self._stream.feed(raw))

    def finish(self) -> bytes:
        """Returns the unfinished last line, which `feed` held back."""
        return self._keep(self._stream.finish())

    def snapshot(self) -> Captured:
        if self._total_bytes == len(self._head) + len(self._tail):
            return Captured(b"".join((self._head, self._tail)))
        head = bytes(memoryview(self._head)[: _end_of_last_character(self._head)])
        tail = bytes(memoryview(self._tail)[_start_of_first_character(self._tail) :])
        return Captured(head, self._total_bytes - len(head) - len(tail), tail)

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
