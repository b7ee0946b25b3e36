import os
import subprocess
from types import SimpleNamespace

import pytest

from ledger.config.boundary import Boundary
from ledger.config.environment import Environment
from ledger.config.policy_file import load_operator_policy
from ledger.execution.execute import execute
from ledger.policy.policy import Policy
from ledger.sandbox.sandbox import Sandbox
from tests.support import git


@pytest.fixture
def files(workspace):
    """The sample repository, with files to read, a secret, and a private file beside it."""
    contents = {
        "a": "pear 3\napple 10\nfig 2\napple 10\n",
        "b.txt": "one\ntwo foo(x)\n/api/v1\n",
        "two words.txt": "x marks\n",
        "src/c.txt": "x\nhttps://a/b\n`tick`\n",
    }
    for name, text in contents.items():
        (workspace / name).write_text(text)
    git(workspace, "add", ".")
    git(workspace, "commit", "--quiet", "--message", "Add files")
    (workspace / ".env").write_text("KEY=PRIVATE\n")
    (workspace.parent / "x").write_text("PRIVATE\n")
    return workspace


@pytest.fixture
def make_policy(files, make_settings):
    def make(level="full", **variables):
        settings = make_settings(**variables)
        operator = load_operator_policy(settings)
        environment = Environment(settings, operator.pass_variables)
        return Policy(settings, operator, Boundary(settings, operator), environment, level)

    return make


@pytest.fixture
def decide(make_policy):
    return lambda command, **variables: make_policy(**variables).judge(command).decision


class Terminal:
    """Policy and the real launcher."""

    def __init__(self, settings, policy, sandbox):
        self.workspace = settings.workspace_root
        self.policy = policy
        self.sandbox = sandbox

    async def run(self, command, **request):
        return await self.start(self.policy.judge(command, **request), request.get("stdin", ""))

    async def start(self, checked, stdin=""):
        decision = checked.decision
        output = {"stdout": bytearray(), "stderr": bytearray()}
        self.job = self.sandbox.job(
            writes=decision.writes,
            network=decision.network,
            stdin=stdin.encode(),
            on_output=lambda stream, data: output[stream].extend(data),
            compares_work_tree=decision.compares_work_tree,
        )
        try:
            execution = await execute(checked, self.job)
        finally:
            await self.job.close()
        return SimpleNamespace(
            decision=decision,
            in_bash=decision.stages[0].rule == "shell.bash",
            exit_code=execution.exit_code,
            stages=execution.stages,
            refusal=execution.refusal,
            **{stream: os.fsdecode(bytes(data)) for stream, data in output.items()},
        )

    def bash(self, command, stdin="", cwd=None):
        done = subprocess.run(
            ["bash", "--norc", "-c", command],
            cwd=cwd or self.workspace,
            env=self.sandbox.environment.read,
            input=stdin.encode(),
            capture_output=True,
        )
        done.stdout, done.stderr = os.fsdecode(done.stdout), os.fsdecode(done.stderr)
        return done

    async def agrees_with_bash(self, command, stdin=""):
        ours, theirs = await self.run(command, stdin=stdin), self.bash(command, stdin)
        assert ours.refusal is None, (command, ours.refusal.reasons)
        assert (ours.stdout, ours.exit_code) == (theirs.stdout, theirs.returncode), command
        return ours


@pytest.fixture
async def make_terminal(files, make_settings, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sandboxes = []

    async def make(**variables):
        settings = make_settings(**{"SANDBOX": "off", **variables})
        operator = load_operator_policy(settings)
        boundary = Boundary(settings, operator)
        sandboxes.append(sandbox := await Sandbox.open(settings, boundary))
        policy = Policy(settings, operator, boundary, sandbox.environment, sandbox.level)
        return Terminal(settings, policy, sandbox)

    yield make
    for sandbox in sandboxes:
        await sandbox.close()


@pytest.fixture
async def terminal(make_terminal):
    """With the sandbox off, so that policy alone must hold."""
    return await make_terminal()


@pytest.fixture
async def confined(make_terminal):
    terminal = await make_terminal(SANDBOX="auto")
    if terminal.sandbox.level != "full":
        pytest.skip("needs the full sandbox")
    return terminal
