import json
import os
import subprocess

from tests.namespaces import isolated
from tests.support import TERM_MCP, term_mcp


def test_status_warns_of_runs_without_a_full_sandbox_or_the_policy(mirror, workspace, tmp_path):
    def status(*options):
        return term_mcp("fleet", "status", mirror.url("auditor"), *options).stdout

    term_mcp("run", "pwd", SANDBOX="off")
    term_mcp("run", "pwd")
    mirror.push()
    assert "1 of 2 runs in the last 30 days without a full sandbox" in status()
    assert "No run of the last 30 days had an administrator's policy" in status()

    (tmp_path / "etc/term-mcp").mkdir(parents=True)
    (tmp_path / "etc/term-mcp/policy.toml").touch()
    bobs = {**os.environ, "TERM_MCP_HOME": str(tmp_path / "bob"), "APPROVAL_MODE": "trusted"}
    for arguments in (["run", "touch a"], ["undo", "--yes"]):
        subprocess.run([*isolated(tmp_path / "etc"), TERM_MCP, *arguments], env=bobs, check=True)
    mirror.push(tmp_path / "bob", "bob")
    alice, bob = json.loads(status("--json"))
    assert alice["recent_runs"] == {"all": 2, "weakly_confined": 1, "unmanaged": 2}
    assert "2 of 2 runs in the last 30 days without the administrator's" in alice["warnings"][1]
    assert (bob["recent_runs"]["all"], bob["warnings"]) == (2, [])
