"""What needs no token: `/health` and the console's files. All of it is served from memory."""

from pathlib import Path

import msgspec
from starlette.types import Receive, Scope, Send

from ledger.version import VERSION
from transport.http.replies import JSON_HEADERS, Headers, Rejection, reply

_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".svg": b"image/svg+xml",
}
_PAGE_HEADERS = (
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        b"require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
)


class PublicFiles:
    def __init__(self, folder: Path) -> None:
        health = msgspec.json.encode({"status": "ok", "version": VERSION})
        self._files: dict[str, tuple[Headers, bytes]] = {"/health": (JSON_HEADERS, health)}
        for path in folder.rglob("*"):
            if path.suffix in _TYPES:
                headers = ((b"content-type", _TYPES[path.suffix]), *_PAGE_HEADERS)
                url = "/" if path.name == "index.html" else f"/static/{path.relative_to(folder)}"
                self._files[url] = (headers, path.read_bytes())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = self._files.get(scope["path"])
        if found is None:
            raise Rejection(404, "not_found", "Nothing is here. MCP is at /mcp, the console at /.")
        if scope["method"] not in ("GET", "HEAD"):
            allow = ((b"allow", b"GET, HEAD"),)
            raise Rejection(405, "wrong_method", "This path takes GET. MCP is at /mcp.", allow)
        await reply(send, 200, *found)
