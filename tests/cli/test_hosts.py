import json
import subprocess
import sys

import pytest

from tests.support import TERM_MCP, term_mcp
from tests.transport.mcp.harness import TOKEN, message
from transport.hosts.known import HOSTS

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
    (servers,) = json.loads(done.stdout).values()
    if host == "opencode" and "command" in (found := servers["term"]):
        return {
            "command": found["command"][0],
            "args": found["command"][1:],
            "env": found["environment"],
        }
    return servers["term"]


@pytest.mark.parametrize("host", PARSED_HERE)
def test_an_entry_with_a_workspace_starts_the_server_from_anywhere(host, tmp_path, home):
    folder = tmp_path.resolve() / 'my "café" \\ 😀 \x7f #1'
    folder.mkdir()
    found = entry(host, "--mode", "Confirm", "--workspace", ".", cwd=folder, AUTH_TOKEN=TOKEN)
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


@pytest.mark.parametrize(("host", "project"), [("gemini", "."), ("cursor", "${workspaceFolder}")])
def test_an_entry_follows_the_host_and_a_shared_one_names_no_path(host, project, tmp_path):
    assert entry(host, cwd="/")["env"]["WORKSPACE_ROOT"] == project
    shared = entry(host, "--shared", "--mode", "confirm", POLICY_FILE=tmp_path / "rules.toml")
    assert shared["env"] == {"WORKSPACE_ROOT": project, "APPROVAL_MODE": "confirm"}
    assert "/" not in json.dumps(shared)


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
        (["dsh", "--shared", "--workspace", "."], "names no path"),
        (["claude-desktop", "--shared"], "is in no project"),
        (["dsh", "--mode", "yolo"], "inspect, confirm, trusted"),
        (["dsh", "--workspace", "/no/such"], "not a folder"),
        (["dsh", "--workspace", "/"], "overlaps TERM_MCP_HOME"),
    ],
)
def test_an_entry_that_could_not_work_is_refused(workspace, arguments, words):
    done = term_mcp("config", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


@pytest.mark.parametrize("host", ["cursor", "vscode"])
def test_a_path_that_a_host_is_bound_to_expand_is_refused(host, tmp_path):
    for name in ("$plain", "${userHome}"):
        (tmp_path / name).mkdir()
    assert entry(host, "--workspace", tmp_path / "$plain")["env"]["WORKSPACE_ROOT"].endswith(
        "/$plain"
    )
    done = term_mcp("config", host, "--workspace", tmp_path / "${userHome}")
    assert (done.returncode, done.stdout) == (2, "") and "as a variable" in done.stderr
