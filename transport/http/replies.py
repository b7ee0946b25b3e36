"""Whole HTTP replies, written straight to ASGI."""

from collections.abc import Sequence

import msgspec
from starlette.types import Send

Headers = Sequence[tuple[bytes, bytes]]
JSON_HEADERS = (
    (b"content-type", b"application/json"),
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
)
_INVALID_REQUEST = -32600


class Rejection(Exception):
    """A request that goes no further."""

    def __init__(self, status: int, code: str, message: str, headers: Headers = ()) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers


async def reply(send: Send, status: int, headers: Headers, body: bytes = b"") -> None:
    length = () if status in (204, 304) else ((b"content-length", b"%d" % len(body)),)
    await send({"type": "http.response.start", "status": status, "headers": [*headers, *length]})
    await send({"type": "http.response.body", "body": body})


async def reject(send: Send, rejection: Rejection) -> None:
    """In the form of a JSON-RPC error, which MCP clients show and anyone else can read."""
    error = {"code": _INVALID_REQUEST, "message": str(rejection), "data": {"code": rejection.code}}
    body = msgspec.json.encode({"jsonrpc": "2.0", "error": error})
    await reply(send, rejection.status, (*JSON_HEADERS, *rejection.headers), body)
