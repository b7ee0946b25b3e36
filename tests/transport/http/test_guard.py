import asyncio
import socket
from contextlib import closing

import pytest

from ledger.config.settings import load_settings
from tests.serving import serving
from transport.http import guard, listener, rate
from transport.http.access import Access, with_tokens
from transport.http.rate import RateLimit

PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
FRIEND = "https://tools.example.invalid"
GUARDED = ("/mcp", "/mcp/", "/api/server", "/api/nothing", "/%61pi/server", "/api")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    places = {name: tmp_path_factory.mktemp(name) for name in ("TERM_MCP_HOME", "WORKSPACE_ROOT")}
    with serving(**places, ALLOWED_ORIGINS=FRIEND, MAX_REQUEST_BYTES=2048) as server:
        yield server


def ping(client, **headers):
    return client.post("/mcp", json=PING, headers=headers)


def code(response):
    return response.status_code, response.json()["error"]["data"]["code"]


def test_health_and_the_page_need_no_token(server):
    assert server.stranger.get("/health").json()["status"] == "ok"
    assert server.stranger.head("/health").status_code == 200
    policy = server.stranger.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert code(server.stranger.get("/static/%2e%2e/api.py")) == (404, "not_found")
    assert code(server.stranger.post("/")) == (405, "wrong_method")


def test_both_tokens_reach_mcp(server):
    assert ping(server.agent).json()["result"] == {}
    assert ping(server.operator).json()["result"] == {}
    assert ping(server.stranger, Authorization=f"bearer  {server.auth_token}").is_success


@pytest.mark.parametrize("path", GUARDED)
def test_nothing_else_is_a_token(server, path):
    token = server.operator_token
    for wrong in ("", "Bearer", token, f"Basic {token}", f"Bearer {token[:-1]}", b"Bearer \xff"):
        response = server.stranger.get(path, headers={"Authorization": wrong})
        assert code(response) == (401, "unauthorized")
        assert response.headers["www-authenticate"].startswith("Bearer")
    elsewhere = server.stranger.get(
        path, params={"access_token": token}, headers={"Cookie": f"token={token}"}
    )
    assert elsewhere.status_code == 401


def test_origins_are_exact(server):
    for origin in (FRIEND, server.url, f"http://localhost:{server.port}"):
        response = ping(server.agent, Origin=origin)
        assert response.is_success
        assert response.headers["access-control-allow-origin"] == origin
    near = (f"{FRIEND}.example", f"{FRIEND}:8443", FRIEND.replace("https", "http"))
    for origin in (*near, "null", "", "http://localhost", f"http://127.0.0.1:{server.port + 1}"):
        response = ping(server.agent, Origin=origin)
        assert code(response) == (403, "unknown_origin")
        assert "access-control-allow-origin" not in response.headers


def test_only_a_listed_origin_passes_a_preflight(server):
    asking = {"Origin": FRIEND, "Access-Control-Request-Headers": "authorization"}
    allowed = server.stranger.options("/mcp", headers=asking)
    assert allowed.headers["access-control-allow-headers"] == "authorization"
    assert server.stranger.options("/mcp", headers={**asking, "Origin": "null"}).status_code == 403


def test_a_foreign_host_name_is_refused_everywhere(server):
    for host in ("rebound.example.invalid", "localhost.example.invalid", "a@localhost", ""):
        for path in ("/", "/health", "/mcp", "/api/server"):
            assert code(server.operator.get(path, headers={"Host": host})) == (403, "unknown_host")
    for host in ("LOCALHOST:9", "[::1]:80", "192.0.2.7", "tools.example.invalid"):
        assert ping(server.agent, Host=host).is_success


def test_a_default_port_in_a_listed_origin_is_left_out_as_browsers_do():
    access = Access(with_tokens(load_settings({"ALLOWED_ORIGINS": f"{FRIEND}:443", "PORT": 80})))
    assert access.allows_origin(FRIEND)
    assert access.allows_origin("http://localhost")


def test_a_body_is_limited_whether_or_not_it_declares_its_size(server):
    body = b'{"jsonrpc":"2.0","id":1,"method":"ping"}'.ljust(2048)
    assert server.agent.post("/mcp", content=iter([body[:9], body[9:]])).is_success
    for large in (body + b" ", iter([body, b" "]), b" " * 20_000_000):
        assert code(server.agent.post("/mcp", content=large)) == (413, "request_too_large")
    assert ping(server.agent).is_success


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nHost: localhost\r\nX: ",
        b"GET / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: ",
    ],
)
def test_endless_headers_are_cut_off(server, start):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(start)
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                connection.sendall(b"a" * 65_536)
    assert ping(server.agent).is_success


def test_a_busy_agent_is_limited_and_the_operator_is_not(workspace):
    with serving(RATE_LIMIT_PER_MINUTE=2) as server:
        for client, status in ((server.stranger, 401), (server.agent, 200), (server.operator, 200)):
            replies = [ping(client, **{"X-Forwarded-For": f"192.0.2.{n}"}) for n in range(3)]
            assert [reply.status_code for reply in replies] == [status, status, 429]
            assert 0 < int(replies[-1].headers["retry-after"]) <= 30
        assert server.stranger.get("/health").is_success


def test_behind_a_proxy_only_its_own_entry_counts(workspace):
    with serving(RATE_LIMIT_PER_MINUTE=1, TRUST_PROXY="true") as server:
        chains = ("192.0.2.1", "192.0.2.2", "192.0.2.3, 192.0.2.1")
        replies = [ping(server.agent, **{"X-Forwarded-For": chain}) for chain in chains]
    assert [reply.status_code for reply in replies] == [200, 200, 429]


def test_an_allowance_returns_evenly_and_does_not_pile_up():
    limit = RateLimit(2)
    waits = [limit.wait_s("a", now_s) for now_s in (0, 0, 0, 15, 30, 30, 999, 999, 999)]
    assert waits == pytest.approx([0, 0, 30, 15, 0, 30, 0, 0, 30])


def test_only_the_quietest_caller_is_forgotten(monkeypatch):
    monkeypatch.setattr(rate, "MAX_CALLERS", 2)
    limit = RateLimit(1)
    assert [bool(limit.wait_s(name, 0)) for name in "abacab"] == [0, 0, 1, 0, 1, 0]


@pytest.mark.anyio
@pytest.mark.parametrize(
    "framing", [b"Content-Length: 9\r\n\r\n{", b"Transfer-Encoding: chunked\r\n\r\n"]
)
async def test_a_body_that_stalls_is_given_up(monkeypatch, framing):
    monkeypatch.setattr(guard, "BODY_TIMEOUT_S", 0.2)
    settings, stop = with_tokens(load_settings()), asyncio.Event()
    app = guard.Guard(settings, {"mcp": pytest.fail}, pytest.fail)
    head = (
        f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {settings.auth_token}\r\n"
    )
    with listener.bind("127.0.0.1", 0) as bound:
        reader, writer = await asyncio.open_connection(*bound.getsockname())
        listening = asyncio.create_task(listener.listen(app, bound, stop.wait))
        with closing(writer):
            writer.write(head.encode() + framing)
            until_closed = await asyncio.wait_for(reader.read(), 20)
        stop.set()
        await listening
    assert until_closed.startswith(b"HTTP/1.1 408") and b"did not arrive" in until_closed
