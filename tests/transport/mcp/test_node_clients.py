"""The TypeScript SDKs, the Inspector, the conformance suite and DeepSeek Harness's plugin."""

import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import TERM_MCP, eventually, term_mcp
from tests.transport.mcp.harness import TOKEN, approve, only_plan, story, text_of
from tests.transport.mcp.recording import CLIENTS, Relay
from tests.transport.mcp.wire_types import LEGACY, MODERN
from transport.mcp.catalog import TOOLS

NAMES = [tool["name"] for tool in TOOLS]
PROGRAMS = CLIENTS / "node_modules" / ".bin"
IN_BOTH_ERAS = [
    "tools-list",
    "resources-list",
    "prompts-list",
    "dns-rebinding-protection",
    "server-sse-multiple-streams",
]
SCENARIOS = {
    LEGACY: [*IN_BOTH_ERAS, "server-initialize", "ping"],
    MODERN: [
        *IN_BOTH_ERAS,
        "server-stateless",
        "caching",
        "http-header-validation",
        "sep-2164-resource-not-found",
        "input-required-result-unsupported-methods",
    ],
}


@pytest.fixture(autouse=True)
def token(node_modules, home, monkeypatch):
    monkeypatch.setenv("AUTH_TOKEN", TOKEN)


@pytest.fixture
def node(tmp_path):
    def run(*arguments):
        # The Inspector keeps its state under HOME.
        variables = {"HOME": str(tmp_path), "MCP_INSPECTOR_SECRET_STORE": "memory"}
        done = subprocess.run(
            ["node", *arguments],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def address(server):
    return [server.url] if isinstance(server, Relay) else server.command


@pytest.mark.parametrize(
    ("library", "mode", "version"),
    [("sdk", "legacy", None), ("client", "legacy", LEGACY), ("client", "auto", MODERN)],
)
def test_a_typescript_sdk_reads_and_approves(reach, node, workspace, library, mode, version):
    server = reach(APPROVAL_MODE="confirm", APPROVAL_CHANNELS="elicitation,http-elicitation")
    seen = json.loads(node(CLIENTS / "sdk.mjs", library, mode, *address(server)))
    assert (seen.get("version"), seen["tools"], seen["errors"]) == (version, NAMES, [])
    assert seen["read"]["structuredContent"]["stdout"] == "First commit\n"
    assert seen["blocked"]["isError"]
    assert "touch made" in seen["form"]
    assert seen["write"]["structuredContent"]["status"] == "succeeded"
    assert seen["resource"]["contents"][0]["text"] == "# Sample\nhello\n"
    assert (workspace / "made").exists()


def test_the_inspector_accepts_the_catalog_and_runs_a_command(reach, node, era, transport):
    options = [*address(reach()), "--protocol-era", "modern" if era == MODERN else "legacy"]
    if transport == "http":
        options += ["--transport", "http", "--header", f"Authorization: Bearer {TOKEN}"]
    for name in ("WORKSPACE_ROOT", "TERM_MCP_HOME") if transport == "stdio" else ():
        options += ["-e", f"{name}={os.environ[name]}"]

    def inspect(*arguments):
        return json.loads(node(PROGRAMS / "mcp-inspector", "--cli", *options, *arguments))

    assert [t["name"] for t in inspect("--method", "tools/list", "--strict")["tools"]] == NAMES
    call = ["--tool-name", "terminal_run", "--tool-arg", "command=cat README.md"]
    fields = inspect("--method", "tools/call", *call)["structuredContent"]
    assert fields["stdout"] == "# Sample\nhello\n"
    assert story(fields["plan_id"]).plan.intent.channel == transport


def test_the_conformance_scenarios_that_need_no_fixture_tools(serve, opened, node, era):
    # Only then does a legacy client get the session that one scenario asks for.
    relay = opened(Relay(serve(APPROVAL_CHANNELS="http-elicitation"), adds_token=True))
    suite = [PROGRAMS / "conformance", "server", "--url", relay.url, "--spec-version", era]
    baseline = ["--expected-failures", CLIENTS / "conformance-baseline.yml"]
    for scenario in SCENARIOS[era]:
        report = node(*suite, "--scenario", scenario, *baseline)
        assert re.search("Passed: [1-9]", report), report


class Harness:
    def __init__(self, patch_file):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(["node", CLIENTS / "dsh.mjs", patch_file], **pipes)
        self.tools = json.loads(self._process.stdout.readline())

    def call(self, tool, **arguments):
        call = {"name": f"mcp__term__terminal_{tool}", "arguments": arguments}
        print(json.dumps(call), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate(timeout=60)


def test_deepseek_harness_from_our_own_config_entry(reach, opened, transport, tmp_path, workspace):
    server = reach(APPROVAL_MODE="confirm")
    row = term_mcp("config", "dsh", *(["--url", server.url] if transport == "http" else [])).stdout
    assert TOKEN not in row
    if transport == "stdio":
        row = row.replace(json.dumps(TERM_MCP), json.dumps(server.command[0]))
        row = row.replace('["stdio"]', json.dumps(server.command[1:]))
    (tmp_path / "patch.yml").write_text(row)
    harness = opened(Harness(tmp_path / "patch.yml"))
    assert sorted(harness.tools) == sorted(f"mcp__term__{name}" for name in NAMES)

    read = harness.call("run", command="cat README.md")
    plan_id = read["value"]["structuredContent"]["plan_id"]
    receipt = json.loads(term_mcp("export", "--plan", plan_id).stdout)
    assert text_of(read).endswith("--- stdout ---\n" + receipt["stdout"])
    assert json.loads(text_of(harness.call("receipt", plan_id=plan_id))) == receipt
    told = story(plan_id)
    assert told.private(told.plan.intent).actor.startswith("dsh")
    assert "never allowed" in text_of(harness.call("run", command="sudo ls"))

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(harness.call, "run", command="touch first")
        approve(only_plan("pending").request.approval_id)
        assert "status: succeeded" in text_of(writing.result())

    pending = harness.call("run", command="touch second", wait_seconds=0)
    fields = pending["value"]["structuredContent"]
    assert f"term-mcp approve {fields['approval_id']}" in text_of(pending)
    if transport == "stdio":
        (pid,) = server.server_pids()
        os.kill(pid, signal.SIGKILL)
    else:
        server.served.kill()
        assert harness.call("run", command="pwd")["isError"]
        server.served.start()
    approve(fields["approval_id"])
    eventually(lambda: not harness.call("run", plan_id=fields["plan_id"])["isError"], seconds=90)
    assert (workspace / "first").exists()
    assert (workspace / "second").exists()
