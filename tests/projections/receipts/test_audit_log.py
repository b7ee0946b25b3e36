import asyncio
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.errors import BadInput
from ledger.plan import actions as c
from ledger.upkeep import deletion
from ledger.upkeep.archive import archive
from projections.receipts.audit_log import AuditFile
from tests.ledger import samples
from tests.projections.exports.samples import exported, make_ledger, parsed, record
from tests.support import TERM_MCP, eventually, term_mcp
from transport.app import new_engine


@pytest.fixture
def log(tmp_path):
    return tmp_path.resolve() / "audit.jsonl"


@pytest.fixture
def audit(home, log):
    audit = AuditFile(home, Path(samples.WORKSPACE), log)
    audit.begin()
    return audit


def run(home, *commands):
    return record(home, lambda t, engine: [samples.add_run(t, engine, text) for text in commands])


def logged(log):
    return [receipt["command"] for receipt in parsed(log.read_bytes())]


def test_every_ending_in_this_workspace_is_logged_as_export_gives_it(home, log, audit):
    plans = make_ledger(home)
    audit.catch_up()
    everything = exported(home, "receipts").splitlines()
    ours = [line for line in everything if plans.blocked.encode() not in line]
    assert sorted(log.read_bytes().splitlines()) == sorted(ours) and len(ours) == 11
    assert log.stat().st_mode & 0o777 == 0o600


def test_history_is_not_filled_in_but_a_plan_that_ends_later_is_logged(home, log):
    (old,) = run(home, "old")
    waiting = record(home, lambda t, engine: samples.add_plan(t, engine, "waiting", "ask")).plan
    AuditFile(home, Path(samples.WORKSPACE), log).begin()
    record(home, lambda t, _: t.act(waiting.id, c.Cancel(samples.PERSON)))
    record(home, lambda t, _: deletion.erase(t, old.plan.id, samples.PERSON))
    restarted = AuditFile(home, Path(samples.WORKSPACE), log)
    restarted.begin()
    restarted.catch_up()
    assert logged(log) == ["waiting"]


def test_overlapping_calls_write_each_receipt_once(home, log, audit):
    commands = [f"ls {number}" for number in range(20)]
    with ThreadPoolExecutor(4) as pool:
        calls = []
        for command in commands:
            run(home, command)
            calls += [pool.submit(audit.catch_up) for _ in range(3)]
    assert [call.result() for call in calls] == [None] * 60
    assert logged(log) == commands


@pytest.mark.parametrize("lost_bytes", [0, 1, 50, 1000])
def test_an_interrupted_append_is_made_good(home, log, audit, monkeypatch, lost_bytes):
    run(home, "first")
    audit.catch_up()
    run(home, "second", "third")
    save = AuditFile._save

    def crash_at_the_end(self, position):
        if position.appending_at is None:
            raise KeyboardInterrupt
        save(self, position)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(AuditFile, "_save", crash_at_the_end)
        audit.catch_up()
    os.truncate(log, log.stat().st_size - lost_bytes)
    run(home, "fourth")
    audit.catch_up()
    assert logged(log) == ["first", "second", "third", "fourth"]


def test_rotation_and_a_passing_failure_lose_nothing(home, log, audit, caplog):
    run(home, "first")
    audit.catch_up()
    rotated = log.rename(log.with_suffix(".1"))
    log.symlink_to(rotated)
    run(home, "second")
    audit.catch_up()
    assert "Cannot write AUDIT_LOG" in caplog.text
    log.unlink()
    audit.catch_up()
    assert (logged(rotated), logged(log)) == (["first"], ["second"])


def test_it_goes_on_after_an_archive_or_a_restored_database(home, log, audit, tmp_path):
    run(home, "first")
    shutil.copytree(home, tmp_path / "backup")
    run(home, "second", "third")
    audit.catch_up()
    for name in ("ledger.db-wal", "ledger.db-shm"):
        (home / name).unlink(missing_ok=True)
    for name in ("ledger.db", "checkpoint"):
        shutil.copy(tmp_path / "backup" / name, home)
    run(home, "restored")
    audit.catch_up()
    archive(home)
    run(home, "archived")
    audit.catch_up()
    assert logged(log) == ["first", "second", "third", "restored", "archived"]


@pytest.mark.parametrize("name", ["missing/log", ".", "fifo", "home/ledger.db", "home/log"])
def test_a_path_that_cannot_take_it_stops_start_up(make_settings, tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(BadInput, match="AUDIT_LOG"):
        new_engine(make_settings(AUDIT_LOG=tmp_path / name))


@pytest.mark.anyio
async def test_a_running_engine_logs_before_it_exits(make_settings, log):
    async with new_engine(make_settings(AUDIT_LOG=log)) as engine:
        story = await engine.submit(Request(command="pwd"), samples.AGENT, Session.mint())
        await engine.follow(story, samples.AGENT, 60)
        await asyncio.to_thread(eventually, lambda: log.read_bytes().endswith(b"\n"))
    assert logged(log) == ["pwd"]


def test_several_processes_share_one_log(workspace, log, monkeypatch):
    monkeypatch.setenv("AUDIT_LOG", str(log))
    commands = [f"echo {number}" for number in range(4)]
    runs = [subprocess.Popen([TERM_MCP, "run", command]) for command in commands]
    assert [process.wait() for process in runs] == [0] * 4
    assert sorted(logged(log)) == commands
    assert term_mcp("receipt", "validate", log).returncode == 0


def test_without_the_setting_none_of_it_is_imported():
    code = "import sys, transport.app; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = {name for name in done.stdout.split() if name.startswith("projections.")}
    assert not loaded
