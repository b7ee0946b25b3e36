import json
import subprocess
import sys

import pytest

from tests.support import TERM_MCP, term_mcp
from tests.transport.mcp.harness import TOKEN, message
from transport.hosts.entries import HOSTS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# DeepSeek Harness's own plugin loads its entry in tests/transport/mcp/test_node_clients.py.
PARSED_HERE = [name for name in HOSTS if name != "dsh"]


def entry(host, *options, **variables):
    done = term_mcp("config", host, *options, **variables)
    assert done.returncode == 0, done.stderr
    assert TOKEN not in done.stdout + done.stderr
    if host == "codex":
        return tomllib.loads(done.stdout)["mcp_servers"]["term"]
    return json.loads(done.stdout)["servers" if host == "vscode" else "mcpServers"]["term"]


@pytest.mark.parametrize("host", PARSED_HERE)
def test_the_entry_starts_the_server_from_anywhere(host, tmp_path, home):
    folder = tmp_path.resolve() / 'my "café" \\ 😀 \x7f #1'
    folder.mkdir()
    found = entry(host, "--mode", "Confirm", cwd=folder, AUTH_TOKEN=TOKEN)
    assert (found["command"], found["env"]["TERM_MCP_HOME"]) == (TERM_MCP, str(home))
    reply = subprocess.check_output(
        [found["command"], *found["args"]],
        input=json.dumps(message("initialize", 1, protocolVersion="2025-11-25")).encode(),
        env=found["env"],
        cwd="/",
    )
    instructions = json.loads(reply)["result"]["instructions"]
    assert str(folder) in instructions
    assert "The mode is confirm" in instructions


def test_the_entry_keeps_the_settings_in_force_with_absolute_paths(workspace, tmp_path):
    (tmp_path / "settings").write_text(f"AUTH_TOKEN={TOKEN}\nAPPROVAL_MODE=trusted\n")
    options = ["--env-file", "settings", "--workspace", "workspace/src"]
    found = entry("cursor", *options, cwd=tmp_path, POLICY_FILE="rules.toml", PORT=9)
    assert found["args"] == ["stdio", "--env-file", str(workspace.parent / "settings")]
    assert found["env"]["WORKSPACE_ROOT"] == str(workspace / "src")
    assert found["env"]["POLICY_FILE"] == str(workspace.parent / "rules.toml")
    assert found["env"]["APPROVAL_MODE"] == "trusted"
    assert "PORT" not in found["env"]


@pytest.mark.parametrize("host", [name for name in PARSED_HERE if HOSTS[name].token])
def test_an_http_entry_names_the_tokens_variable_and_not_its_value(host):
    found = entry(host, "--http", HOST="::", PORT=8123, AUTH_TOKEN=TOKEN)
    assert found[HOSTS[host].url_field] == "http://[::1]:8123/mcp"
    assert "AUTH_TOKEN" in (found.get("bearer_token_env_var") or found["headers"]["Authorization"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["emacs"], "claude-code"),
        (["Claude Desktop", "--http"], "Leave out --http"),
        (["dsh", "--url", "localhost:8000"], "not a URL"),
        (["dsh", "--http", "--mode", "confirm"], "the server decides"),
        (["dsh", "--mode", "yolo"], "inspect, confirm, trusted"),
        (["dsh", "--workspace", "/no/such"], "not a folder"),
        (["dsh", "--workspace", "/"], "overlaps TERM_MCP_HOME"),
    ],
)
def test_an_entry_that_could_not_work_is_refused(workspace, arguments, words):
    done = term_mcp("config", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
