"""The network of one server's writes and project code.

Commands see one interface, the loopback, so the kernel lets nothing out. The ways out are sockets
on it that the server listens on: the proxy's port, and one for each listed service of the host. If
the server stops serving them, there is no network. Each connection that they accept is attributed
to a run at once, while its client is most likely to still hold it.
"""

import errno
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import anyio
from anyio.abc import TaskGroup

from ledger.network import http, sockets
from ledger.network.forwarding import Forwarder
from ledger.network.hosts import PROXY_PORT
from ledger.network.loopback import Loopback
from ledger.network.owners import SocketTable, tree_holds
from ledger.network.proxy import Proxy
from ledger.network.traffic import Link, Traffic

MAX_CONNECTIONS = 256
# How long a finished run waits for what its commands wrote to be passed on.
_DELIVERY_S = 2
_TOO_MANY = f"Over {MAX_CONNECTIONS} connections were open at once, so further ones were refused."

log = logging.getLogger(__name__)


class PrivateNetwork:
    def __init__(
        self,
        loopback: Loopback,
        tasks: TaskGroup,
        proxy: Proxy | None,
        local_ports: Sequence[int],
        forward_ports: Sequence[int],
    ) -> None:
        """Cancel `tasks`, and wait for them, before `close`."""
        self._loopback = loopback
        self._tasks = tasks
        self._proxy = proxy
        self._forward_ports = forward_ports
        self._forwarding: list[anyio.CancelScope] = []
        self._runs: list[Traffic] = []
        self._open_links = 0
        self._listeners: dict[socket.socket, int] = {}
        self._table = SocketTable(loopback)
        try:
            for port in (PROXY_PORT, *local_ports) if proxy else ():
                self._listen(port)
            if forward_ports:
                self._check_table()
        except BaseException:
            self.close()
            raise
        for listener in self._listeners:
            tasks.start_soon(
                sockets.keep_accepting, listener, partial(self._take_clients, listener)
            )

    def attach(self, traffic: Traffic) -> None:
        """Before the run's first process starts."""
        if not self._runs:
            for port in self._forward_ports:
                self._forwarding.append(scope := anyio.CancelScope())
                self._tasks.start_soon(self._forward, port, scope)
        self._runs.append(traffic)

    async def detach(self, traffic: Traffic) -> None:
        """Once its last process has ended. After this, `traffic` has its final sums."""
        # A connection still in a backlog would otherwise pass for a later run's.
        for listener in self._listeners:
            with suppress(OSError):
                self._take_clients(listener)
        self._runs.remove(traffic)
        while self._forwarding and not self._runs:
            self._forwarding.pop().cancel()
        if traffic.links:
            await _end_links(traffic)

    def close(self) -> None:
        self._table.close()
        for listener in self._listeners:
            listener.close()

    def _listen(self, port: int) -> None:
        for address in sockets.LOOPBACKS:
            try:
                self._listeners[self._loopback.listen(address, port)] = port
            except OSError as error:
                # A machine may have no IPv6.
                if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    raise OSError(
                        f"port {port} cannot be opened on it ({error.strerror})"
                    ) from error

    def _check_table(self) -> None:
        """Without it, no port would ever be seen to need forwarding."""
        with self._loopback.listen(sockets.LOOPBACKS[0], 0) as listener:
            if not self._table.listener(*listener.getsockname()):
                raise OSError("the kernel lacks the module tcp_diag")

    def _take_clients(self, listener: socket.socket) -> None:
        port = self._listeners[listener]
        for client in sockets.waiting_clients(listener):
            link = Link(self._holders(partial(self._table.other_end, client)))
            if self._open_links >= MAX_CONNECTIONS:
                if port == PROXY_PORT:
                    http.refuse(client, HTTPStatus.SERVICE_UNAVAILABLE, _TOO_MANY)
                client.close()
                for run in link.runs:
                    run.warn("too_many_connections", _TOO_MANY)
                continue
            link.carries_data = port != PROXY_PORT
            self._open_links += 1
            for run in link.runs:
                run.links.add(link)
            self._tasks.start_soon(self._serve, client, link, port)

    def _holders(self, find_inode: Callable[[], int]) -> list[Traffic]:
        """The run that holds a socket or, if none is found to, all that may have."""
        runs = [(run, leader) for run in self._runs if (leader := run.leader())]
        if len(runs) > 1 and (inode := find_inode()):
            for run, leader in reversed(runs):
                if tree_holds(leader, inode):
                    return [run]
        return [run for run, _ in runs]

    async def _serve(self, client: socket.socket, link: Link, port: int) -> None:
        assert self._proxy
        try:
            with client, link.scope, suppress(OSError):
                if port == PROXY_PORT:
                    await self._proxy.serve(client, link, self._loopback.make)
                else:
                    await self._proxy.serve_local(client, link, port)
        except Exception:
            log.exception("The proxy dropped a connection.")
        finally:
            self._open_links -= 1
            for run in list(link.runs):
                run.count(link)
            link.sent_all.set()
            link.ended.set()

    async def _forward(self, port: int, scope: anyio.CancelScope) -> None:
        with scope:
            await Forwarder(port, self._loopback, self._table, self._warn_of_port).run()

    def _warn_of_port(self, inode: int, text: str) -> None:
        for run in self._holders(lambda: inode):
            run.warn("port_taken", text)


async def _end_links(traffic: Traffic) -> None:
    """No connection outlives its run, but what a command wrote before it ended still arrives."""
    with anyio.move_on_after(_DELIVERY_S):
        for link in list(traffic.links):
            if link.carries_data and not (link.uncertain and link.received_bytes):
                await link.sent_all.wait()
    ending = []
    for link in list(traffic.links):
        if len(link.runs) > 1:
            traffic.count(link)
        else:
            link.scope.cancel()
            ending.append(link)
    for link in ending:
        await link.ended.wait()
