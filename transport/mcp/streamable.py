"""MCP's Streamable HTTP transport, as an ASGI application.

The shell in `transport.http` has checked the token, the origin and the size of each request, and
left its body in `scope["state"]["body"]`.
"""

import asyncio
import logging
import secrets
import time
from base64 import b64decode
from functools import partial

import anyio
from msgspec import Raw
from starlette.types import Receive, Scope, Send

from ledger.tasks import first_of
from transport.app import EngineLoader
from transport.http import replies
from transport.mcp import wire
from transport.mcp.call import Call, Peer
from transport.mcp.dispatcher import Dispatcher, withdrawn_id
from transport.mcp.wire import Message, RpcError, RpcRequest

Headers = dict[bytes, bytes]

_SESSION = b"mcp-session-id"
_VERSION = b"mcp-protocol-version"
_JSON = (b"content-type", b"application/json")
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]
_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}

log = logging.getLogger(__name__)


class _Refused(RpcError):
    """A request that never reaches the dispatcher."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(wire.INVALID_REQUEST, message)
        self.status = status


class _Exchange:
    """Holds one request's messages until the connection takes them."""

    def __init__(self, *, can_stream: bool) -> None:
        self.early: list[bytes] = []
        self.reply: bytes | None = None
        self.error_code: int | None = None
        self.is_finished = False
        self.changed = asyncio.Event()
        self._can_stream = can_stream

    def send(self, data: bytes) -> None:
        if self._can_stream:
            self.early.append(data)
            self.changed.set()

    def finish(self, reply: bytes | None, error_code: int | None = None) -> None:
        self.reply, self.error_code, self.is_finished = reply, error_code, True
        self.changed.set()


class _Sessions:
    """Only a legacy client that will be shown forms has one: its answers come in other requests.

    Any other client gets none, and so carries on across a restart of the server.
    """

    def __init__(self, most: int, timeout_s: float) -> None:
        self._most = most
        self._timeout_s = timeout_s
        self._peers: dict[bytes, Peer] = {}
        self._used_at: dict[bytes, float] = {}

    def open(self, peer: Peer) -> bytes | None:
        for name in [name for name in self._peers if self._has_lapsed(name)]:
            self.close(name)
        if len(self._peers) >= self._most:
            log.warning("MAX_CONCURRENT_SESSIONS is reached, so a new client gets no forms.")
            return None
        name = secrets.token_urlsafe(24).encode()
        self._peers[name], self._used_at[name] = peer, time.monotonic()
        return name

    def find(self, name: bytes) -> Peer:
        if name not in self._peers or self._has_lapsed(name):
            raise _Refused(404, "This MCP session has ended. Send initialize for a new one.")
        self.touch(name)
        return self._peers[name]

    def touch(self, name: bytes) -> None:
        if name in self._used_at:
            self._used_at[name] = time.monotonic()

    def close(self, name: bytes) -> None:
        del self._peers[name], self._used_at[name]

    def _has_lapsed(self, name: bytes) -> bool:
        idle_s = time.monotonic() - self._used_at[name]
        return idle_s > self._timeout_s and not self._peers[name].calls


class McpEndpoint:
    """At shutdown, `engine.stop()` makes every call in flight answer."""

    def __init__(self, loader: EngineLoader) -> None:
        settings = loader.settings
        self._dispatcher = Dispatcher(loader)
        self._sessions = _Sessions(settings.max_concurrent_sessions, settings.session_timeout)
        self._may_show_forms = "http-elicitation" in settings.approval_channels
        # The legacy requests in flight that have no session, with all we know of their sender.
        self._sessionless: dict[Peer, tuple[str, bytes | None]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        message = None
        try:
            if scope["path"].rstrip("/") != "/mcp":
                raise _Refused(404, "MCP is at /mcp, over Streamable HTTP.")
            if scope["method"] == "DELETE" and _SESSION in headers:
                self._sessions.find(headers[_SESSION])
                self._sessions.close(headers[_SESSION])
                await _respond(send, 200, None)
                return
            if scope["method"] != "POST":
                raise _Refused(405, "Send each MCP message to this address with POST.")
            if b"json" not in headers.get(b"content-type", b"json").lower():
                raise _Refused(415, "Send the header Content-Type: application/json.")
            message = wire.parse(scope["state"]["body"])
            await self._serve(message, headers, scope, receive, send)
        except RpcError as error:
            status = error.status if isinstance(error, _Refused) else 400
            request_id = message.id if isinstance(message, RpcRequest) else error.request_id
            allowed = [(b"allow", b"POST")] if status == 405 else []
            await _respond(send, status, wire.error_message(request_id, error), *allowed)

    async def _serve(
        self,
        message: Message | list[Raw],
        headers: Headers,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        request = message if isinstance(message, RpcRequest) else None
        is_modern = _check_headers(request, headers)
        is_greeting = _is_greeting(request) and not is_modern
        session = None if is_modern or is_greeting else headers.get(_SESSION)
        peer = self._sessions.find(session) if session else _lone_peer(headers)
        accepted = headers.get(b"accept", b"*/*")
        exchange = _Exchange(can_stream=b"text/event-stream" in accepted or b"/*" in accepted)
        self._dispatcher.dispatch(message, peer, exchange)
        if is_greeting and peer.has_forms and self._may_show_forms:
            opened = self._sessions.open(peer)
            await _respond(send, 200, exchange.reply, *([(_SESSION, opened)] if opened else []))
            return
        if not (is_modern or session):
            sender = ((scope.get("client") or ("",))[0], headers.get(b"user-agent"))
            if request and (withdrawn := withdrawn_id(request)) is not None:
                self._withdraw(sender, withdrawn)
            self._sessionless[peer] = sender
        # Closing the connection is how a modern client cancels. A legacy one says so.
        deliver = partial(_deliver, exchange, send, is_modern=is_modern)
        try:
            if is_modern and not exchange.is_finished:
                await first_of(deliver, partial(_withdraw_on_disconnect, receive, peer))
            else:
                await deliver()
        finally:
            self._sessionless.pop(peer, None)
            if session:
                self._sessions.touch(session)

    def _withdraw(self, sender: tuple[str, bytes | None], request_id: wire.Id) -> None:
        """Ids are unique only within a client. Where two could be meant, both go on."""
        calls: list[Call] = [
            peer.calls[request_id]
            for peer, other in self._sessionless.items()
            if other == sender and request_id in peer.calls
        ]
        if len(calls) == 1:
            calls[0].withdraw()


def _lone_peer(headers: Headers) -> Peer:
    peer = Peer("http", _text(headers, b"user-agent") or "")
    peer.version = _text(headers, _VERSION) or peer.version
    return peer


def _is_greeting(request: RpcRequest | None) -> bool:
    return request is not None and request.id is not None and request.method == "initialize"


def _check_headers(request: RpcRequest | None, headers: Headers) -> bool:
    """Whether the message is modern. Gateways route on its headers, so they must match it."""
    version = _text(headers, _VERSION)
    is_modern = version == wire.MODERN or bool(request and request.is_modern())
    if request and request.id is not None and is_modern:
        mirrored = {_VERSION: wire.modern_meta(request).version, b"mcp-method": request.method}
        if field := _NAMED_BY.get(request.method):
            mirrored[b"mcp-name"] = getattr(request.params, field)
        for name, value in mirrored.items():
            given = _text(headers, name)
            if (_unwrapped(given) if given and name == b"mcp-name" else given) != value:
                fault = "is missing" if given is None else "differs from the request's body"
                raise RpcError(wire.HEADER_MISMATCH, f"The header {name.decode()} {fault}.")
    elif version and version not in wire.VERSIONS and not _is_greeting(request):
        raise wire.unsupported_version(version)
    return is_modern


def _text(headers: Headers, name: bytes) -> str | None:
    value = headers.get(name)
    return None if value is None else value.strip().decode("latin-1")


def _unwrapped(value: str) -> str:
    if not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return b64decode(value.removeprefix("=?base64?")[:-2], validate=True).decode()
    except ValueError:
        raise RpcError(wire.HEADER_MISMATCH, "The header mcp-name is not valid Base64.") from None


async def _withdraw_on_disconnect(receive: Receive, peer: Peer) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    for call in peer.calls.values():
        call.withdraw()
    # The delivery ends once the calls have.
    await anyio.sleep_forever()


async def _deliver(exchange: _Exchange, send: Send, *, is_modern: bool) -> None:
    """As plain JSON, unless something must be said before the reply."""
    if exchange.is_finished and exchange.reply is None:
        await _respond(send, 202, None)
        return
    await exchange.changed.wait()
    if exchange.reply and not exchange.early:
        await _respond(send, _status(exchange.error_code, is_modern), exchange.reply)
        return
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
    while True:
        await exchange.changed.wait()
        exchange.changed.clear()
        is_last, messages, exchange.early = exchange.is_finished, exchange.early, []
        messages += [exchange.reply] if exchange.reply else []
        body = b"".join(b"event: message\ndata: %b\n\n" % message for message in messages)
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})
        if is_last:
            return


def _status(error_code: int | None, is_modern: bool) -> int:
    if error_code in (wire.INVALID_REQUEST, wire.UNSUPPORTED_VERSION):
        return 400
    # To a legacy client, 404 would say that its session has ended.
    return 404 if is_modern and error_code == wire.METHOD_NOT_FOUND else 200


async def _respond(
    send: Send, status: int, body: bytes | None, *headers: tuple[bytes, bytes]
) -> None:
    await replies.reply(send, status, (*headers, _JSON) if body else headers, body or b"")
