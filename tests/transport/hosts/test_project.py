"""What a server makes of the folder and the session that its host started it in."""

from contextlib import closing

import pytest

from tests.transport.mcp.harness import Stdio
from tests.transport.mcp.wire_types import MODERN


@pytest.mark.parametrize("folder", ["user", ".", "/"])
@pytest.mark.parametrize("ledger", ["user/state", "../elsewhere"])
def test_a_host_in_a_home_folder_gets_a_refusal_and_a_live_server(
    folder, ledger, tmp_path, monkeypatch
):
    (users := tmp_path / "users").mkdir()
    (users / "user").mkdir()
    monkeypatch.chdir(users / folder)
    places = {"HOME": users / "user", "TERM_MCP_HOME": users / ledger}
    with closing(Stdio(WORKSPACE_ROOT=".", **places)) as server:
        assert "start it in a project's folder" in server.greeted["instructions"]
        assert "start it in a project's folder" in server.refusal("run", command="ls")
        assert "no project" in server.ask("resources/list")["error"]["message"]
        assert server.result("tools/list")["tools"]
    assert not (users / ledger).exists()


def test_a_home_folder_that_was_named_as_the_workspace_is_one(workspace):
    with closing(Stdio(HOME=workspace)) as server:
        assert server.fields("run", command="ls")["status"] == "succeeded"


def test_calls_share_a_session_only_where_the_host_names_one(workspace):
    def session(server, client="other", **meta):
        meta["io.modelcontextprotocol/clientInfo"] = {"name": client, "version": "1"}
        call = {"name": "terminal_run", "arguments": {"command": "pwd"}, "_meta": meta}
        return server.result("tools/call", **call)["structuredContent"]["session_id"]

    with closing(Stdio(MODERN, CLAUDE_CODE_SESSION_ID="one")) as server:
        assert session(server, "claude-code") == session(server, sessionId="one")
        assert session(server, sessionId="two") != session(server, sessionId="one")
        assert session(server) != session(server)
        assert session(server, sessionId=7) != session(server, sessionId=7)
