"""The checks that every request passes before any route sees it.

A guarded route finds `role`, `address` and the whole `body` in `scope["state"]`. Its `receive`
has only the disconnect left to give.
"""

import math
import time
from collections.abc import Mapping

import anyio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ledger.config.settings import Settings
from transport.http.access import Access
from transport.http.rate import RateLimit
from transport.http.replies import Rejection, reject, reply

BODY_TIMEOUT_S = 30
_MAX_ADDRESS_BYTES = 64


class Guard:
    """`guarded` is keyed by the first part of the path. All other paths go to `public`."""

    def __init__(self, settings: Settings, guarded: Mapping[str, ASGIApp], public: ASGIApp) -> None:
        self._settings = settings
        self._guarded = guarded
        self._public = public
        self._access = Access(settings)
        self._rate = RateLimit(settings.rate_limit_per_minute)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Of a repeated header the last counts, which is the one that a proxy adds.
        headers: dict[bytes, bytes] = dict(scope["headers"])
        route = self._guarded.get(scope["path"][1:].partition("/")[0])
        try:
            self._check_host(headers)
            if route is None:
                return await self._public(scope, receive, send)
            if (origin := headers.get(b"origin")) is not None:
                self._check_origin(origin)
                send = _readable_from(origin, send)
                if scope["method"] == "OPTIONS":
                    return await _allow_preflight(headers, send)
            self._admit(scope, headers)
            body = await self._read_body(headers, receive)
            if body is not None:
                scope["state"]["body"] = body
                await route(scope, receive, send)
        except Rejection as rejection:
            await reject(send, rejection)

    def _check_host(self, headers: dict[bytes, bytes]) -> None:
        if not self._access.allows_host(headers.get(b"host", b"").decode("latin-1")):
            raise Rejection(
                403,
                "unknown_host",
                "This server does not answer to the name in the Host header. Use its address, or "
                "list the URL that you use, without a path, in ALLOWED_ORIGINS.",
            )

    def _check_origin(self, origin: bytes) -> None:
        if not self._access.allows_origin(origin.decode("latin-1")):
            raise Rejection(
                403,
                "unknown_origin",
                "Pages from this origin may not call the server. If the page is yours, list its "
                "exact origin in ALLOWED_ORIGINS.",
            )

    def _admit(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        role = self._access.role(headers.get(b"authorization", b""))
        address = self._address(scope, headers)
        # Counted by role too, so that a busy agent cannot lock out the operator beside it.
        if wait_s := math.ceil(self._rate.wait_s((address, role), time.monotonic())):
            raise Rejection(
                429,
                "rate_limited",
                f"More than {self._settings.rate_limit_per_minute} requests a minute came from "
                f"this address. Wait {wait_s} s, or raise RATE_LIMIT_PER_MINUTE.",
                ((b"retry-after", b"%d" % wait_s),),
            )
        if role is None:
            raise Rejection(
                401,
                "unauthorized",
                "The token is missing or wrong. Send `Authorization: Bearer TOKEN` with AUTH_TOKEN "
                "or OPERATOR_TOKEN. Those that `term-mcp serve` prints change at each start.",
                ((b"www-authenticate", b'Bearer realm="term-mcp"'),),
            )
        scope["state"].update(role=role, address=address)

    def _address(self, scope: Scope, headers: dict[bytes, bytes]) -> str:
        if self._settings.trust_proxy:
            # Only the last entry is the proxy's word; the client can write the others.
            forwarded = headers.get(b"x-forwarded-for", b"").rpartition(b",")[2].strip()
            if forwarded:
                return forwarded[:_MAX_ADDRESS_BYTES].decode("latin-1")
        return str(scope["client"][0]) if scope["client"] else "unknown"

    async def _read_body(self, headers: dict[bytes, bytes], receive: Receive) -> bytes | None:
        """None if the client left first."""
        most = self._settings.max_request_bytes
        declared, size, parts = int(headers.get(b"content-length", 0)), 0, []
        # One deadline for the whole body, so that trickling it gains no time.
        with anyio.move_on_after(BODY_TIMEOUT_S) as wait:
            while max(declared, size) <= most:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                parts.append(message["body"])
                size += len(parts[-1])
                if size <= most and not message.get("more_body"):
                    return b"".join(parts)
        if wait.cancelled_caught:
            raise Rejection(
                408,
                "request_timeout",
                f"The request's body did not arrive within {BODY_TIMEOUT_S} s, so nothing was "
                "done. Check its Content-Length, and send it again.",
                ((b"connection", b"close"),),
            )
        raise Rejection(
            413,
            "request_too_large",
            f"The request is over the limit of {most:,} bytes. Send less, or raise "
            "MAX_REQUEST_BYTES.",
        )


def _readable_from(origin: bytes, send: Send) -> Send:
    allowed = (
        (b"access-control-allow-origin", origin),
        (b"access-control-expose-headers", b"mcp-session-id, retry-after, www-authenticate"),
        (b"vary", b"origin"),
    )

    async def send_with_permission(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *allowed]}
        await send(message)

    return send_with_permission


async def _allow_preflight(headers: dict[bytes, bytes], send: Send) -> None:
    allowed = (
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"600"),
    )
    await reply(send, 204, allowed)
