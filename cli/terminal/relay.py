"""Passes a command's output to ours from a thread, so that a slow reader holds up no event loop."""

import queue
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio import from_thread, to_thread

from ledger.format.vocabulary import OutputStream
from ledger.tasks import task_group
from ledger.text import visible, without_terminal_escapes

# A chunk is about 64 KiB. Past this, the command waits for the reader, as it would in a shell.
MAX_WAITING_CHUNKS = 256


class Relay:
    def __init__(self) -> None:
        self.failure: OSError | None = None
        self._chunks: queue.Queue[tuple[OutputStream, bytes] | None] = queue.Queue(
            MAX_WAITING_CHUNKS
        )

    def write(self, stream: OutputStream, data: bytes) -> None:
        self._chunks.put((stream, data))

    def drain(self, on_failure: Callable[[], object]) -> None:
        while chunk := self._chunks.get():
            try:
                if not self.failure:
                    _write(*chunk)
            except OSError as error:
                self.failure = error
                from_thread.run_sync(on_failure)

    def end(self) -> None:
        self._chunks.put(None)


@asynccontextmanager
async def relaying(on_failure: Callable[[], object]) -> AsyncIterator[Relay]:
    """At the end, all that was written has been passed on, or `failure` says why not."""
    relay = Relay()
    async with task_group() as tasks:
        tasks.start_soon(to_thread.run_sync, relay.drain, on_failure)
        try:
            yield relay
        finally:
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(relay.end)


def _write(stream: OutputStream, data: bytes) -> None:
    target = sys.stdout if stream == "stdout" else sys.stderr
    if target.isatty():
        text = without_terminal_escapes(data.decode(errors="surrogateescape"))
        data = visible(text, keep="\n\t\r").encode()
    target.buffer.write(data)
    target.buffer.flush()
