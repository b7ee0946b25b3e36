import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from ledger.config.env_hint import env_file_hint
from ledger.config.settings import load_settings
from tests.serving import serving
from tests.support import eventually, term_mcp


def run_over_mcp(server, command):
    call = {"name": "terminal_run", "arguments": {"command": command}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    return server.agent.post("/mcp", json=message).json()["result"]["structuredContent"]


def test_one_time_tokens_are_printed_and_then_appear_nowhere(workspace, home):
    with serving(LOG_LEVEL="DEBUG") as server:
        tokens = (server.operator_token, server.auth_token)
        assert server.banner.index(tokens[0]) < server.banner.index(tokens[1])
        (workspace / "notes.txt").write_text("\n".join(tokens))
        result = run_over_mcp(server, f"cat notes.txt; echo {' '.join(tokens)}")
        assert result["status"] == "succeeded"
        server.stranger.get(f"/api/server?token={tokens[0]}")
        assert server.stop() == 0
        stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
        for token in tokens:
            assert token not in server.log() + json.dumps(result)
            assert token.encode() not in stored


def test_a_configured_token_is_not_printed(workspace):
    with serving(OPERATOR_TOKEN="o" * 32) as server:
        assert "o" * 32 not in server.banner
        assert server.operator.get("/api/server").json()["role"] == "operator"
        assert server.log() == ""


def test_a_busy_port_is_explained_before_anything_is_recorded(workspace, home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = term_mcp("serve", "--port", taken.getsockname()[1])
    assert (result.returncode, result.stdout) == (2, "")
    assert "another program is using that port" in result.stderr
    assert not home.exists()


@pytest.mark.parametrize(("flag", "value"), [("--port", "http"), ("--host", "a" * 70)])
def test_a_bad_address_is_explained(workspace, flag, value):
    result = term_mcp("serve", flag, value)
    assert result.returncode == 2
    assert flag[2:].upper() in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_answers_calls_ends_streams_and_records_runs(workspace, number):
    with (
        ThreadPoolExecutor() as pool,
        serving(APPROVAL_MODE="trusted") as server,
        server.operator.stream("GET", "/api/feed") as feed,
        socket.create_connection(("127.0.0.1", server.port)) as stalled,
    ):
        head = f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {server.auth_token}"
        stalled.sendall(f"{head}\r\nContent-Length: 9\r\n\r\n".encode())
        call = pool.submit(run_over_mcp, server, "sleep 600")
        eventually(lambda: server.operator.get("/api/plans?status=running").json()["plans"])
        assert server.stop(number) == 0
        assert call.result()["status"] == "cancelled"
        assert "tick" in feed.read().decode()
        assert server.log() == ""
    assert json.loads(term_mcp("export").stdout)["status"] == "cancelled"


def test_serve_points_to_an_unread_env_file(workspace):
    (workspace / ".env").write_text("APPROVAL_MODE=trusted\n")
    with serving(cwd=workspace) as server:
        assert "--env-file .env" in server.log()
        assert "inspect mode" in server.banner


@pytest.mark.parametrize(
    ("content", "is_ours"),
    [
        (b"APPROVAL_MODE=confirm", True),
        (b"\xef\xbb\xbfexport approval_mode = confirm\r\n", True),
        (b"PORT=1\rAPPROVAL_MODE=confirm\r", True),
        (b"# APPROVAL_MODE=confirm", False),
        (b"PORT=3000\nHOST=0.0.0.0\nDATABASE_URL=x", False),
        (b"\xff\xfe\x00", False),
    ],
)
def test_the_hint_is_only_for_our_settings(workspace, monkeypatch, content, is_ours):
    monkeypatch.chdir(workspace)
    assert env_file_hint(load_settings()) is None
    (workspace / ".env").write_bytes(content)
    assert bool(env_file_hint(load_settings())) == is_ours
    if is_ours:
        assert env_file_hint(load_settings(env_file=workspace / ".env")) is None
