"""`forward_ports`: a command's server also opens on the host's loopback, for the user's browser.

A port is held on the host only while a command listens on it. So an idle term-mcp takes none from
the user's own servers, and several can share one policy file.
"""

import errno
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup

from ledger.network import sockets
from ledger.network.loopback import Loopback
from ledger.network.owners import SocketTable
from ledger.network.sockets import LOOPBACKS
from ledger.tasks import task_group

POLL_INTERVAL_S = 0.05
MAX_CONNECTIONS = 128


class Forwarder:
    def __init__(
        self, port: int, loopback: Loopback, table: SocketTable, warn: Callable[[int, str], None]
    ) -> None:
        """`warn` takes the inode of the command's listening socket, and a sentence for it."""
        self._port = port
        self._loopback = loopback
        self._table = table
        self._warn = warn
        self._connections = 0

    async def run(self) -> None:
        """Until it is cancelled."""
        warned_inode = 0
        while True:
            await anyio.sleep(POLL_INTERVAL_S)
            if not (inode := self._listener_inside()):
                continue
            with ExitStack() as opened:
                try:
                    listeners = self._listen_outside(opened)
                except OSError as error:
                    if warned_inode != (warned_inode := inode):
                        self._warn(inode, self._why_not(error))
                    continue
                await self._forward(listeners)

    def _listener_inside(self) -> int:
        return max(self._table.listener(address, self._port) for address in LOOPBACKS)

    def _listen_outside(self, opened: ExitStack) -> list[socket.socket]:
        """On both addresses of `localhost`, since a browser may try either."""
        listeners: list[socket.socket] = []
        for address in LOOPBACKS:
            try:
                listener = socket.create_server(
                    (address, self._port), family=sockets.family_of(address)
                )
            except OSError as error:
                if listeners and error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    break
                raise
            listeners.append(opened.enter_context(listener))
            listener.setblocking(False)
        return listeners

    def _why_not(self, error: OSError) -> str:
        cause = "is taken" if error.errno == errno.EADDRINUSE else "cannot be opened"
        return (
            f"Port {self._port} of `forward_ports` {cause} on this machine, so the user's browser "
            "does not reach this server. Other commands do. It is forwarded once the port is free."
        )

    async def _forward(self, listeners: list[socket.socket]) -> None:
        """While a command listens, and until the last connection has closed."""
        async with task_group() as tasks:
            for listener in listeners:
                take = partial(self._take_clients, listener, tasks)
                tasks.start_soon(sockets.keep_accepting, listener, take)
            while self._connections or self._listener_inside():
                await anyio.sleep(POLL_INTERVAL_S)
            tasks.cancel_scope.cancel()

    def _take_clients(self, listener: socket.socket, tasks: TaskGroup) -> None:
        for client in sockets.waiting_clients(listener):
            if self._connections >= MAX_CONNECTIONS:
                client.close()
                continue
            self._connections += 1
            tasks.start_soon(self._carry, client)

    async def _carry(self, client: socket.socket) -> None:
        try:
            with client, suppress(OSError):
                server = await sockets.connect(LOOPBACKS, self._port, self._loopback.make)
                with server:
                    await sockets.relay(client, server, sockets.ByteCounts())
        finally:
            self._connections -= 1
