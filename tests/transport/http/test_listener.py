import asyncio
from contextlib import asynccontextmanager, closing, suppress

import pytest

from transport.http import listener
from transport.http.replies import reply

pytestmark = pytest.mark.anyio

TIMEOUT_S = 0.5
GET = b"GET / HTTP/1.1\r\n\r\n"


@asynccontextmanager
async def connected(monkeypatch, reply_after_s=0):
    async def app(scope, receive, send):
        await asyncio.sleep(reply_after_s)
        await reply(send, 200, (), b"done")

    monkeypatch.setattr(listener, "HEAD_TIMEOUT_S", TIMEOUT_S)
    stop = asyncio.Event()
    with listener.bind("127.0.0.1", 0) as bound:
        reader, writer = await asyncio.open_connection(*bound.getsockname())
        serving = asyncio.create_task(listener.listen(app, bound, stop.wait))
        try:
            with closing(writer):
                yield reader, writer
        finally:
            stop.set()
            await serving


@pytest.mark.parametrize(
    ("answered", "unfinished"),
    [
        (b"", b""),
        (b"", b"GET / HTTP/1.1\r\nX: "),
        (GET, b"GET /"),
        (GET, b"\r\n"),
        (b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n", b"a"),
    ],
)
async def test_a_connection_that_brings_no_request_is_closed(monkeypatch, answered, unfinished):
    async with connected(monkeypatch) as (reader, writer):
        if answered:
            writer.write(answered)
            await reader.readuntil(b"done")
        writer.write(unfinished)
        assert await asyncio.wait_for(reader.read(), 20) == b""


async def test_trickling_headers_gains_no_time(monkeypatch):
    async with connected(monkeypatch) as (reader, writer):
        writer.write(b"GET / HTTP/1.1\r\nX: ")
        for _ in range(200):
            writer.write(b"a")
            with suppress(asyncio.TimeoutError, ConnectionError):
                await asyncio.wait_for(reader.read(), TIMEOUT_S / 5)
            if reader.at_eof() or writer.is_closing():
                return
        pytest.fail("The connection is still open.")


async def test_a_slow_reply_and_an_idle_connection_outlast_the_timeout(monkeypatch):
    async with connected(monkeypatch, reply_after_s=1.5 * TIMEOUT_S) as (reader, writer):
        for idle_s in (1.5 * TIMEOUT_S, 0):
            writer.write(GET)
            assert (await reader.readuntil(b"done")).startswith(b"HTTP/1.1 200")
            await asyncio.sleep(idle_s)
