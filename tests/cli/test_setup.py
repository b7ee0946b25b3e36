import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest

from cli.checks.doctor import examine
from ledger.store.reader import Reader
from tests.support import term_mcp
from tests.transport.deepseek import answer, deepseek


def doctor(*arguments, **variables):
    """Each check's name -> "status: detail"."""
    done = term_mcp("doctor", "--json", *arguments, **variables)
    report = json.loads(done.stdout)
    failed = any(check["status"] == "failed" for check in report["checks"])
    assert (done.returncode, report["ok"], done.stderr) == (int(failed), not failed, "")
    return {check["name"]: f"{check['status']}: {check['detail']}" for check in report["checks"]}


def events_in(home):
    with closing(Reader.open(home)) as reader:
        return reader.size()


def test_doctor_on_a_new_machine_checks_everything_and_makes_no_ledger(workspace, home):
    checks = doctor(HOME=home.with_name("user"))
    assert " ".join(checks) == (
        "python shell programs settings workspace policy keys ledger sandbox layout tools stdio"
    )
    assert [name for name in checks if not checks[name].startswith("ok")] in ([], ["sandbox"])
    assert not home.exists()


def test_doctor_verifies_the_ledger_and_adds_nothing_to_it_or_the_audit_log(workspace, home):
    log = workspace.parent / "audit.log"
    term_mcp("run", "pwd", AUDIT_LOG=log)
    before = events_in(home), log.read_text()
    done = term_mcp("doctor", AUDIT_LOG=log, AUTH_TOKEN="t" * 32)
    assert done.returncode == 0
    assert f"ok ledger {before[0]} events verified" in " ".join(done.stdout.split())
    assert (events_in(home), log.read_text()) == before and "t" * 32 not in done.stdout


def test_doctor_names_open_keys_and_a_damaged_ledger_with_their_fixes(workspace, home):
    term_mcp("run", "pwd")
    (home / "receipt.key").chmod(0o644)
    with closing(sqlite3.connect(home / "ledger.db")) as db, db:
        db.execute("DELETE FROM outputs")
    checks = doctor()
    assert checks["keys"].startswith("failed") and f"chmod 600 {home}/receipt.key" in checks["keys"]
    assert checks["ledger"].startswith("failed") and "ledger replay" in checks["ledger"]


@pytest.mark.parametrize(
    ("variables", "name", "status", "fix"),
    [
        ({"APPROVAL_MODE": "yolo"}, "settings", "failed", "Use one of inspect"),
        ({"AUDIT_LOG": "/absent/audit.log"}, "settings", "failed", "Name a file"),
        ({"WORKSPACE_ROOT": "/absent"}, "workspace", "failed", "Set WORKSPACE_ROOT"),
        ({"POLICY_FILE": "/absent.toml"}, "policy", "failed", "Check its path"),
        ({"TERM_MCP_HOME": "/dev/null/home"}, "ledger", "failed", "set TERM_MCP_HOME"),
        ({"SANDBOX": "off"}, "sandbox", "warning", "SANDBOX=auto"),
    ],
)
def test_doctor_gives_each_fault_its_fix(workspace, variables, name, status, fix):
    found = doctor(**variables)[name]
    assert found.startswith(status) and fix in found


def test_doctor_names_missing_programs(workspace, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    (programs / "pwd").symlink_to(shutil.which("pwd"))
    checks = doctor(PATH=programs, SANDBOX="off")
    assert checks["shell"].startswith("warning") and "workspace: cat, ls" in checks["programs"]


def test_doctor_points_to_settings_left_in_the_workspace_then_to_their_permissions(workspace):
    (workspace / ".env").write_text(f"APPROVAL_MODE=confirm\nAUTH_TOKEN={'t' * 32}\n")
    (workspace / ".env").chmod(0o644)
    assert "--env-file .env" in doctor(cwd=workspace)["settings"]
    assert "chmod 600" in doctor("--env-file", ".env", cwd=workspace)["settings"]


def test_the_round_trip_runs_under_the_operators_policy(workspace, home):
    home.mkdir()
    (home / "policy.toml").write_text('[[rule]]\naction = "deny"\nprogram = "pwd"\n')
    assert doctor()["stdio"].startswith("failed: pwd did not succeed")


@pytest.mark.anyio
async def test_a_server_that_dies_is_reported_with_its_last_words(make_settings):
    command = (sys.executable, "-c", "raise SystemExit('no module named x')")
    checks = await examine(make_settings(), command, connectivity=False, progress=print)
    (stdio,) = (check for check in checks if check.name == "stdio")
    assert stdio.status == "failed" and "initialize. no module named x" in stdio.detail


def test_doctor_calls_the_advisor_only_when_asked(workspace):
    with deepseek(answer("OK"), 402) as api:
        assert "advisor" not in doctor(**api.variables) and not api.requests
        assert doctor("--connectivity", **api.variables)["advisor"].startswith("ok")
        assert "balance" in doctor("--connectivity", **api.variables)["advisor"]


def test_the_demo_really_does_each_thing_and_leaves_nothing(tmp_path, home):
    temp, cache = tmp_path / "temp", tmp_path / "cache"
    temp.mkdir()
    done = term_mcp("demo", "--json", TMPDIR=temp, XDG_CACHE_HOME=cache, APPROVAL_MODE="yolo")
    demo = json.loads(done.stdout)
    assert done.returncode == 0 and demo["ok"]
    statuses = [scene["status"] for scene in demo["scenes"]]
    assert statuses == ["succeeded", "blocked", *["succeeded"] * 3, "cancelled", "timed_out"]
    assert demo["ledger"]["ok"] and demo["ledger"]["tally"]["files_changed"] == 3
    assert (demo["tampered"]["ok"], demo["tampered"]["index"]) == (False, demo["tampered_index"])
    assert demo["bundle"]["share_safe"] and demo["bundle"]["receipts"] == 7
    assert not home.exists() and not os.listdir(temp) and not list(cache.glob("*/*"))


def test_the_demo_tells_the_story():
    done = term_mcp("demo")
    assert (done.returncode, done.stderr) == (0, "")
    for told in (
        "Approved by demo operator",
        "Deleted:   notes.txt",
        "Created:   notes.txt",
        "Caught. Event",
        "receipts",
    ):
        assert told in done.stdout
