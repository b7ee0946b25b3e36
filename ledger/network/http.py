"""As much HTTP/1.1 as a proxy needs: a CONNECT, or one plain request for each connection."""

import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from io import BufferedReader

import anyio
from msgspec import Struct

from ledger.network.hosts import Target, parse_target
from ledger.network.sockets import CHUNK_BYTES

MAX_HEAD_BYTES = 1 << 16
HEAD_TIMEOUT_S = 30
TUNNEL_OPEN = b"HTTP/1.1 200 Connection established\r\n\r\n"
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_TOKEN = r"[\w!#$%&'*+.^`|~-]+"
_REQUEST_LINE = re.compile(rf"({_TOKEN}) ([!-~\x80-\xff]+) (HTTP/1\.[01])", re.ASCII)
_FIELD = re.compile(rf"({_TOKEN}):([^\r\0]*)", re.ASCII)
_URL = re.compile(r"http://(?:[^/?#]*@)?([^/?#]*)([^#]*)", re.IGNORECASE)
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})(?:;[^\r\n]*)?\r\n")
_NOT_PASSED_ON = frozenset(
    ("host", "connection", "keep-alive", "upgrade", "proxy-connection", "proxy-authorization")
)


class ProxyRequest(Struct, frozen=True, kw_only=True):
    method: str
    target: Target
    # The host and port as the client wrote them.
    authority: str
    path: str = ""
    version: str = ""
    fields: tuple[str, ...] = ()
    # None for a chunked body.
    body_bytes: int | None = 0

    @property
    def is_tunnel(self) -> bool:
        return self.method == "CONNECT"


async def read_head(sock: socket.socket) -> str:
    """Up to the empty line, and no further. Raises OSError or ValueError if none comes."""
    head = bytearray()
    with anyio.fail_after(HEAD_TIMEOUT_S):
        while len(head) < MAX_HEAD_BYTES:
            await anyio.wait_readable(sock)
            if not (waiting := sock.recv(MAX_HEAD_BYTES - len(head), socket.MSG_PEEK)):
                raise ConnectionError("the connection was closed")
            overlap = head[-2:]
            end = _END_OF_HEAD.search(overlap + waiting)
            head += sock.recv(end.end() - len(overlap) if end else len(waiting))
            if end:
                return head.decode("latin-1")
    raise ValueError(f"its head is over {MAX_HEAD_BYTES:,} bytes")


def parse_request(head: str) -> ProxyRequest:
    """Raises ValueError with words that complete "The request is not valid: "."""
    first, *lines = re.split(r"\r?\n", head.strip("\r\n"))
    if not (line := _REQUEST_LINE.fullmatch(first)):
        raise ValueError("it is not HTTP/1.1")
    method, address, version = line.groups()
    if method == "CONNECT":
        return ProxyRequest(method=method, target=parse_target(address), authority=address)
    if not (url := _URL.match(address)):
        raise ValueError("this is a proxy, which takes CONNECT or a whole http:// URL")
    fields, framing = [], []
    for text in lines:
        if not (field := _FIELD.fullmatch(text)):
            raise ValueError("a header is malformed")
        name = field[1].lower()
        if name in ("content-length", "transfer-encoding"):
            framing.append(f"{name}:{field[2].strip().lower()}")
        if name not in _NOT_PASSED_ON:
            fields.append(text)
    return ProxyRequest(
        method=method,
        target=parse_target(url[1], 80),
        authority=url[1],
        path=url[2] if url[2].startswith("/") else f"/{url[2]}",
        version=version,
        fields=tuple(fields),
        body_bytes=_body_bytes(framing),
    )


def _body_bytes(framing: list[str]) -> int | None:
    """Where a body ends must be beyond doubt, or it could hide a request to another host."""
    stated = " ".join(framing) or "content-length:0"
    if length := re.fullmatch("content-length:([0-9]{1,18})", stated):
        return int(length[1])
    if stated != "transfer-encoding:chunked":
        raise ValueError("the length of its body is unclear")
    return None


def one_request(
    request: ProxyRequest, client: socket.socket, proxy_fields: tuple[str, ...] | None
) -> Iterator[bytes]:
    """What to send on: to the host itself or, with `proxy_fields`, to a further proxy.

    A client may send its next request, for any host, on the same connection. That one is never
    passed on, and the client repeats it on a new connection.
    """
    origin = "" if proxy_fields is None else f"http://{request.authority}"
    first = f"{request.method} {origin}{request.path} {request.version}"
    fields = (f"Host: {request.authority}", *request.fields, *(proxy_fields or ()))
    yield head_of(first, *fields, "Connection: close")
    with client.makefile("rb") as source:
        if request.body_bytes is None:
            yield from _chunked(source)
        else:
            yield from _exactly(source, request.body_bytes)
        # Some servers give up on a client that has stopped writing, so wait until this one has.
        source.read1(CHUNK_BYTES)


def _exactly(source: BufferedReader, count: int) -> Iterator[bytes]:
    while count and (data := source.read1(min(count, CHUNK_BYTES))):
        count -= len(data)
        yield data


def _chunked(source: BufferedReader) -> Iterator[bytes]:
    while size := _CHUNK_SIZE.fullmatch(source.readline(MAX_HEAD_BYTES)):
        if not (count := int(size[1], 16)):
            # Trailers are dropped, as RFC 9112 allows.
            while source.readline(MAX_HEAD_BYTES).strip():
                pass
            yield b"0\r\n\r\n"
            return
        yield b"%x\r\n" % count
        yield from _exactly(source, count)
        source.read(2)
        yield b"\r\n"
    raise ConnectionError("a chunk is malformed")


def head_of(*lines: str) -> bytes:
    return "\r\n".join((*lines, "", "")).encode("latin-1")


def refuse(client: socket.socket, status: HTTPStatus, why: str) -> None:
    body = f"term-mcp: {why}\n".encode()
    head = head_of(
        f"HTTP/1.1 {status.value} {status.phrase}",
        "Content-Type: text/plain; charset=utf-8",
        f"Content-Length: {len(body)}",
        "Connection: close",
    )
    with suppress(OSError):
        client.send(head + body)
        client.shutdown(socket.SHUT_WR)
        # Closing with bytes unread would reset the connection, and the reply could be lost.
        client.recv(CHUNK_BYTES)
