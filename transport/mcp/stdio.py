"""MCP on standard input and output: one message a line, and nothing else on stdout.

This uses asyncio itself, because the tool list must not wait for anyio's import. A server loads
anyio and the engine when it is first idle.
"""

import asyncio
import codecs
import os
import re
import stat
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from transport.app import EngineLoader
from transport.mcp import wire
from transport.mcp.call import Peer
from transport.mcp.dispatcher import Dispatcher

# Past either limit we stop reading, so a client that does not read cannot fill our memory.
MAX_CALLS = 256
MAX_UNSENT_BYTES = 4 << 20
# After the end of input, for calls in flight. Hosts send SIGTERM after 2 s.
GRACE_S = 1.5
# At the very end, for the reader to take the last replies.
FLUSH_S = 5
FLUSH_AFTER_SIGNAL_S = 0.2
IDLE_S = 0.1

_READ_BYTES = 1 << 16
_EDGE_BYTES = 256
_ID = rb'"id"\s*:\s*(-?[1-9]\d{0,17}|0|"[ !#-\[\]-~]*")\s*'
# SDKs write the id before the params or last of all.
_ID_AT_START = rb'\s*\{\s*(?:"\w+"\s*:\s*"[^"\\]*"\s*,\s*)*' + _ID + b","
_ID_AT_END = rb"[,{]\s*" + _ID + rb"\}\s*$"


async def serve(loader: EngineLoader, stop: asyncio.Event) -> None:
    """Until the input ends, the reader leaves or `stop` is set. Closes the engine."""
    connection = _StdioPeer(loader, stop)
    signalled = asyncio.create_task(stop.wait())
    loading = asyncio.create_task(_load_when_idle(loader, connection))
    try:
        await _either([connection.ended, signalled])
        if calls := connection.dispatcher.tasks:
            await _either([asyncio.create_task(asyncio.wait(set(calls))), signalled], GRACE_S)
    finally:
        connection.end_input()
        loading.cancel()
        await loader.stop()
        if calls := connection.dispatcher.tasks:
            await asyncio.wait(calls, timeout=GRACE_S)
        await loader.aclose()
        await connection.close(FLUSH_AFTER_SIGNAL_S if stop.is_set() else FLUSH_S)
        signalled.cancel()


async def _load_when_idle(loader: EngineLoader, connection: "_StdioPeer") -> None:
    """The first call then finds everything ready, and the host's first questions do not wait."""
    reads = -1
    while reads != (reads := connection.reads):
        await asyncio.sleep(IDLE_S)
    await loader.load_ahead("transport.mcp.tools")


async def _either(futures: Iterable["asyncio.Future[Any]"], timeout_s: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)


class _Lines:
    """Splits input into lines. Of one that is too long, it keeps only the two ends."""

    def __init__(self, max_bytes: int, refuse: Callable[[bytes], None]) -> None:
        self._max_bytes = max_bytes
        self._refuse = refuse
        self._buffer = bytearray()
        self._searched = 0
        self._is_too_long = False

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take(self) -> bytearray | None:
        """The next whole line, without the space around it."""
        buffer = self._buffer
        while (end := buffer.find(b"\n", self._searched)) >= 0:
            line = buffer[:end].strip()
            del buffer[: end + 1]
            was_too_long, self._is_too_long, self._searched = self._is_too_long, False, 0
            if was_too_long or len(line) > self._max_bytes:
                self._refuse(bytes(line[:_EDGE_BYTES] + line[-_EDGE_BYTES:]))
            elif line := line.removeprefix(codecs.BOM_UTF8):
                return line
        if len(buffer) > self._max_bytes + _EDGE_BYTES:
            self._is_too_long = True
            del buffer[_EDGE_BYTES:-_EDGE_BYTES]
        self._searched = len(buffer)
        return None


class _StdioPeer:
    """Works on the descriptors themselves: asyncio's pipe transports refuse plain files."""

    def __init__(self, loader: EngineLoader, stop: asyncio.Event) -> None:
        self.dispatcher = Dispatcher(loader)
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.reads = 0
        self._stop = stop
        self._peer = Peer("stdio")
        loader.connection = self._peer.session
        self._max_bytes = loader.settings.max_request_bytes
        self._lines = _Lines(self._max_bytes, self._refuse_long)
        self._unsent = bytearray()
        self._flushed = asyncio.Event()
        self._is_reading = False
        self._is_held_back = False
        self._is_exhausted = False
        self._input, self._output = _take_standard_streams()
        self._was_blocking = {fd: os.get_blocking(fd) for fd in (self._input, self._output)}
        self._can_poll_input = _can_poll(self._input)
        os.set_blocking(self._output, not _can_poll(self._output))
        self._set_reading(True)

    def send(self, data: bytes) -> None:
        is_waiting = bool(self._unsent)
        self._unsent += data
        self._unsent += b"\n"
        if not is_waiting and not self._write():
            self._loop.add_writer(self._output, self._write_more)

    def finish(self, reply: bytes | None, error_code: int | None = None) -> None:
        if reply:
            self.send(reply)
        self._go_on()

    def end_input(self) -> None:
        self._set_reading(False)
        if not self.ended.done():
            self.ended.set_result(None)

    async def close(self, flush_s: float) -> None:
        if self._unsent:
            self._flushed.clear()
            await _either([asyncio.create_task(self._flushed.wait())], flush_s)
            self._loop.remove_writer(self._output)
        # A terminal shares this flag with the shell that started us.
        for fd, was_blocking in self._was_blocking.items():
            os.set_blocking(fd, was_blocking)

    def _read(self) -> None:
        try:
            data = os.read(self._input, _READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.reads += 1
        self._is_exhausted = not data
        # The last line may lack its line break.
        self._lines.feed(data or b"\n")
        self._dispatch()

    def _dispatch(self) -> None:
        while not self.ended.done():
            if len(self._peer.calls) >= MAX_CALLS or len(self._unsent) > MAX_UNSENT_BYTES:
                self._is_held_back = True
                self._set_reading(False)
            elif line := self._lines.take():
                self.dispatcher.receive(line, self._peer, self)
                continue
            elif self._is_exhausted:
                self.end_input()
            else:
                self._set_reading(True)
            return

    def _go_on(self) -> None:
        if self._is_held_back:
            self._is_held_back = False
            self._loop.call_soon(self._dispatch)

    def _set_reading(self, is_wanted: bool) -> None:
        if not self._can_poll_input:
            if is_wanted:
                self._loop.call_soon(self._read)
        elif is_wanted and not self._is_reading:
            self._loop.add_reader(self._input, self._read)
        elif self._is_reading and not is_wanted:
            self._loop.remove_reader(self._input)
        self._is_reading = is_wanted

    def _write(self) -> bool:
        """Whether nothing is left to send."""
        try:
            while self._unsent:
                del self._unsent[: os.write(self._output, self._unsent)]
        except BlockingIOError:
            return False
        except OSError:
            # Nobody can hear a reply any more.
            self._unsent.clear()
            self._stop.set()
        return True

    def _write_more(self) -> None:
        if self._write():
            self._loop.remove_writer(self._output)
            self._flushed.set()
            self._go_on()

    def _refuse_long(self, ends: bytes) -> None:
        """With the request's id where it can be seen, or the client would wait for ever."""
        found = re.match(_ID_AT_START, ends) or re.search(_ID_AT_END, ends)
        error = wire.RpcError(
            wire.INVALID_REQUEST,
            f"The message is over MAX_REQUEST_BYTES, {self._max_bytes:,} bytes. Nothing ran. "
            "Send it in smaller parts, or raise that setting.",
        )
        self.send(wire.error_message(msgspec.json.decode(found[1]) if found else None, error))


def _take_standard_streams() -> tuple[int, int]:
    """Move the protocol to descriptors that no child inherits and no stray print can reach."""
    streams = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return streams


def _can_poll(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(fd)
