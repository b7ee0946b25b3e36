"""Passes a command's output to ours from a thread, so that a slow reader holds up no event loop."""

import queue
import sys
import threading
from collections.abc import Callable

from ledger.format.vocabulary import OutputStream
from ledger.text import visible, without_terminal_escapes

# Of about 64 KiB each. Past this, the command waits for the reader, as it would in a shell.
MAX_WAITING_CHUNKS = 256


class Relay:
    def __init__(self, on_failure: Callable[[], object]) -> None:
        self.failure: OSError | None = None
        self._on_failure = on_failure
        self._chunks: queue.Queue[tuple[OutputStream, bytes] | None] = queue.Queue(
            MAX_WAITING_CHUNKS
        )
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._thread.start()

    def write(self, stream: OutputStream, data: bytes) -> None:
        self._chunks.put((stream, data))

    def finish(self) -> None:
        self._chunks.put(None)
        self._thread.join()

    def _drain(self) -> None:
        while chunk := self._chunks.get():
            try:
                if not self.failure:
                    _write(*chunk)
            except OSError as error:
                self.failure = error
                self._on_failure()


def _write(stream: OutputStream, data: bytes) -> None:
    target = sys.stdout if stream == "stdout" else sys.stderr
    if target.isatty():
        text = without_terminal_escapes(data.decode(errors="surrogateescape"))
        data = visible(text, keep="\n\t\r").encode()
    target.buffer.write(data)
    target.buffer.flush()
