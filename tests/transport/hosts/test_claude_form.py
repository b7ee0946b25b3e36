"""Claude Code's own approval form, on a real screen."""

import json
import shutil
import sys

from tests.ledger.sandbox.harness import lacking
from tests.support import ROOT
from tests.transport.hosts.real import Machine, program_of, run_step


def test_the_form_shows_the_command_and_an_answer_in_the_console_closes_it(tmp_path, workspace):
    if not shutil.which("tmux"):
        lacking("tmux")
    machine = Machine(tmp_path.resolve(), "claude-code")
    known = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": ["none"]},
        "projects": {str(workspace): {"hasTrustDialogAccepted": True}},
    }
    machine.write(machine.home / ".claude.json", json.dumps(known))
    machine.term_mcp("/", "connect", "claude-code", "--yes")
    screens = tmp_path / "screens.json"
    person = [
        sys.executable,
        "-m",
        "tests.transport.hosts.person",
        screens,
        program_of("claude-code"),
    ]
    machine.variables["PYTHONPATH"] = str(ROOT)
    _, (result,) = machine.lead(workspace, [run_step("rm src/app.py", intent="Tidy up")], person)
    asking, answered = json.loads(screens.read_text())
    form = asking[asking.index("requests your input") :]
    assert "rm src/app.py" in form
    assert "Run this command" not in answered
    assert "succeeded" in result and not (workspace / "src/app.py").exists()
