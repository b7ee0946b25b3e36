"""A run has timed out only if its limit stopped something."""

import json
import signal
import subprocess
import time

import pytest

from tests.support import TERM_MCP, eventually


@pytest.mark.parametrize(
    ("line", "suspended_s", "status"),
    [
        ("sh job.sh 0.3", 5.3, "succeeded"),
        ("sh job.sh 30 | true", 5.3, "timed_out"),
        ("sh job.sh 30", 0, "timed_out"),
    ],
    ids=["in_time", "killed_by_the_launcher", "handles_sigterm"],
)
def test_the_status_is_what_happened(workspace, monkeypatch, line, suspended_s, status):
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    (workspace / "job.sh").write_text("trap 'exit 0' TERM; touch up; sleep $1 & wait")
    command = [TERM_MCP, "run", "--timeout", "4", "--json", line]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        eventually((workspace / "up").exists)
        process.send_signal(signal.SIGSTOP)
        time.sleep(suspended_s)
        process.send_signal(signal.SIGCONT)
        assert json.loads(process.stdout.read())["status"] == status
