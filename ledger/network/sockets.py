"""Accepting, connecting and relaying, on plain sockets.

Waiting happens on the event loop. Bytes are moved by two threads for each connection, which hold
no lock while the kernel works, so a fast download does not delay the server's other calls.
"""

import fcntl
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import anyio
from anyio import to_thread

from ledger.tasks import task_group

CHUNK_BYTES = 1 << 16
_PIPE_BYTES = 1 << 20
# Pipes count against the user's quota and ours of descriptors, so only a few fast streams get one.
_pipes = threading.Semaphore(8)
CONNECT_TIMEOUT_S = 30
# An address that neither answers nor refuses gets this head start on the next (RFC 8305).
_HEAD_START_S = 0.25
LOOPBACKS = ("127.0.0.1", "::1")

MakeSocket = Callable[[socket.AddressFamily], socket.socket]


class ByteCounts:
    """What one connection has carried. Each count has one thread that writes it."""

    def __init__(self) -> None:
        self.sent_bytes = 0
        self.received_bytes = 0
        # Set once all that the client wrote has been passed on.
        self.sent_all = anyio.Event()


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def waiting_clients(listener: socket.socket) -> Iterator[socket.socket]:
    """Accepts those that have connected to a non-blocking listener, without waiting for more."""
    while True:
        try:
            client, _ = listener.accept()
        except BlockingIOError:
            return
        client.setblocking(False)
        yield client


async def keep_accepting(listener: socket.socket, take_clients: Callable[[], None]) -> None:
    while True:
        await anyio.wait_readable(listener)
        try:
            take_clients()
        except OSError:
            # No descriptor is free. The client waits in the backlog.
            await anyio.sleep(0.1)


async def connect(
    addresses: Sequence[str], port: int, make: MakeSocket = socket.socket
) -> socket.socket:
    """A non-blocking socket to the first address that answers. Raises OSError if none does."""
    with anyio.fail_after(CONNECT_TIMEOUT_S):
        if len(addresses) == 1:
            return await _connect(addresses[0], port, make)
        return await _connect_to_any(addresses, port, make)


async def _connect_to_any(addresses: Sequence[str], port: int, make: MakeSocket) -> socket.socket:
    connected: list[socket.socket] = []
    errors: list[OSError] = []

    async def attempt(address: str, failed: anyio.Event) -> None:
        try:
            connected.append(await _connect(address, port, make))
            tasks.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with task_group() as tasks:
            for address in addresses:
                failed = anyio.Event()
                tasks.start_soon(attempt, address, failed)
                with anyio.move_on_after(_HEAD_START_S):
                    await failed.wait()
        if not connected:
            raise errors[0]
        return connected.pop()
    finally:
        for spare in connected:
            spare.close()


async def _connect(address: str, port: int, make: MakeSocket) -> socket.socket:
    sock = make(family_of(address))
    try:
        sock.setblocking(False)
        with suppress(BlockingIOError):
            sock.connect((address, port))
        await anyio.wait_writable(sock)
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


async def hang_up_of(sock: socket.socket) -> None:
    """Returns when the other end closes, unless it has written first."""
    await anyio.wait_readable(sock)
    with suppress(ConnectionError):
        if sock.recv(1, socket.MSG_PEEK):
            await anyio.sleep_forever()


async def relay(
    client: socket.socket,
    server: socket.socket,
    meter: ByteCounts,
    upload: Iterable[bytes] | None = None,
) -> None:
    """Carry both ways until both have ended. `upload` stands in for all that the client writes."""
    threads, received_all = anyio.CapacityLimiter(2), anyio.Event()

    async def direction(counts: Iterator[int], sink: socket.socket, done: anyio.Event) -> None:
        await to_thread.run_sync(_carry, counts, sink, meter, sink is server, limiter=threads)
        done.set()

    for sock in (client, server):
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sending = _moved(client, server) if upload is None else _sent(upload, server)
    async with task_group() as tasks:
        tasks.start_soon(direction, sending, server, meter.sent_all)
        tasks.start_soon(direction, _moved(server, client), client, received_all)
        try:
            await meter.sent_all.wait()
            await received_all.wait()
        finally:
            # A thread cannot be cancelled, but this makes its blocked call return.
            for sock in (client, server):
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)


def _carry(counts: Iterator[int], sink: socket.socket, meter: ByteCounts, is_upload: bool) -> None:
    """`counts` writes to `sink` as it is read, and yields how many bytes each write took."""
    with suppress(OSError):
        for count in counts:
            if is_upload:
                meter.sent_bytes += count
            else:
                meter.received_bytes += count
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _sent(chunks: Iterable[bytes], sink: socket.socket) -> Iterator[int]:
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            yield (count := sink.send(rest))
            rest = rest[count:]


def _moved(source: socket.socket, sink: socket.socket) -> Iterator[int]:
    while chunk := source.recv(CHUNK_BYTES):
        yield from _sent([chunk], sink)
        if len(chunk) == CHUNK_BYTES and _pipes.acquire(blocking=False):
            try:
                yield from _spliced(source, sink)
            finally:
                _pipes.release()


def _spliced(source: socket.socket, sink: socket.socket) -> Iterator[int]:
    """The rest of a stream, if a pipe is to be had. The kernel then moves it without copying."""
    try:
        reader, writer = os.pipe()
    except OSError:
        return
    try:
        with suppress(PermissionError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        while waiting := os.splice(source.fileno(), writer, _PIPE_BYTES):
            while waiting:
                yield (count := os.splice(reader, sink.fileno(), waiting))
                waiting -= count
    finally:
        os.close(reader)
        os.close(writer)
