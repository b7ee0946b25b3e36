"""The listening socket, and uvicorn on it."""

import asyncio
import errno
import logging
import socket
from collections.abc import Awaitable, Callable

import anyio
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ledger.errors import BadInput
from ledger.tasks import first_of

MAX_HEAD_BYTES = 64 * 1024
HEAD_TIMEOUT_S = 30
# Longer than clients keep an idle connection, so that neither side sends into a closing one.
_KEEP_ALIVE_S = 120
# At shutdown: how long replies get to finish, and then how long their handlers get to notice.
_GRACE_S = 1


def bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # Of a name with both kinds of address, clients most often try the IPv4 one.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            fault = "another program is using that port. Stop it, or choose another with --port"
        elif number == errno.EACCES:
            fault = "this user may not open that port. Choose one above 1023 with --port"
        else:
            fault = f"{error}. Give --host or HOST an address of this machine, such as 127.0.0.1"
        raise BadInput(f"Cannot listen on {host}, port {port}: {fault}.") from error


async def listen(
    app: ASGIApp, bound: socket.socket, until_stopped: Callable[[], Awaitable[None]]
) -> None:
    """Serve while `until_stopped()` runs."""
    config = uvicorn.Config(
        app,
        http=_BoundedProtocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        # A careless client could put its token in a URL.
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=2 * _GRACE_S,
    )
    logging.getLogger("uvicorn.error").setLevel(max(logging.WARNING, logging.root.level))
    config.load()
    # Not `Server.serve`, which would take the signals and wake ten times a second.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([bound])

    async def drop_connections_after_grace() -> None:
        await anyio.sleep(_GRACE_S)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await anyio.sleep_forever()

    try:
        await until_stopped()
    finally:
        with anyio.CancelScope(shield=True):
            await first_of(server.shutdown, drop_connections_after_grace)


class _BoundedProtocol(HttpToolsProtocol):
    """uvicorn itself would wait for ever for headers, and buffer them at any size."""

    # Since the last headers or piece of a body, so that trailers count too.
    _head_bytes = 0
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_head_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEAD_BYTES} bytes.")
        # Any byte stops uvicorn's idle timer, even one of a body that was refused already.
        if self.cycle is None or self.cycle.response_complete:
            self._start_head_timer()

    def on_headers_complete(self) -> None:
        self._stop_head_timer()
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def _start_head_timer(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)

    def _stop_head_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
