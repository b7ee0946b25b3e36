"""No wait for a lock is endless or silent, and two machines never share a ledger."""

import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from ledger.errors import LedgerUnavailable
from ledger.sandbox.home.overlays import Overlays
from ledger.store import home as home_module
from ledger.store import machine, reader
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from projections.query.filters import Filters
from projections.query.history import History
from tests.ledger.samples import add_run
from tests.support import term_mcp

FLOCK = "import fcntl; file = open(sys.argv[1], 'a'); fcntl.flock(file, fcntl.LOCK_EX)"
SQLITE = "import sqlite3; db = sqlite3.connect(sys.argv[1]); db.execute('BEGIN IMMEDIATE')"


@contextmanager
def holder(code, path, *, suspended=False):
    program = f"import sys; {code}; print(flush=True); sys.stdin.read()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program, path], stdin=pipe, stdout=pipe) as child:
        try:
            child.stdout.readline()
            if suspended:
                child.send_signal(signal.SIGSTOP)
            yield child.pid
        finally:
            child.kill()


def record(writer):
    return writer.transact(lambda t: add_run(t, writer.id))


@pytest.fixture
def writer(home, monkeypatch):
    for name, seconds in (("QUIET_WAIT_S", 0.02), ("SUSPENDED_WAIT_S", 0.05), ("LOCK_WAIT_S", 0.1)):
        monkeypatch.setattr(home_module, name, seconds)
    monkeypatch.setattr(reader, "BUSY_TIMEOUT_S", 0.1)
    with Writer(home) as opened:
        record(opened)
        yield opened


def test_a_command_names_a_suspended_holder_and_gives_up(home, workspace):
    Writer(home).close()
    with holder(FLOCK, home / "ledger.lock", suspended=True) as pid:
        result = term_mcp("run", "pwd")
    assert result.returncode and not result.stdout
    assert "Waiting for it" in result.stderr and f"kill -CONT {pid}" in result.stderr


def test_every_use_of_the_write_lock_gives_up_and_works_again_afterwards(home, writer):
    with holder(FLOCK, home / "ledger.lock") as pid:
        for use in (lambda: record(writer), writer.sign, lambda: Reader.open(home)):
            with pytest.raises(LedgerUnavailable, match=rf"Process {pid} \(.*ledger\.lock"):
                use()
    assert record(writer).plan.status == "succeeded"


def test_the_lock_of_the_tools_caches_gives_up(tmp_path, writer):
    on_folder = FLOCK.replace("open(sys.argv[1], 'a')", "__import__('os').open(sys.argv[1], 0)")
    with holder(on_folder, tmp_path) as pid, pytest.raises(LedgerUnavailable, match=f" {pid} "):
        Overlays(str(tmp_path)).request([])


def test_the_lock_of_the_index_gives_up(home, writer):
    with (
        holder(FLOCK, home / "projections.lock") as pid,
        pytest.raises(LedgerUnavailable, match=f"Process {pid} "),
    ):
        next(History(writer.reader).plans(Filters()))


def test_another_program_with_the_database_locked_is_named(home, writer):
    with (
        holder(SQLITE, home / "ledger.db") as pid,
        pytest.raises(LedgerUnavailable, match=f"Process {pid} "),
    ):
        record(writer)


def test_a_second_machine_waits_until_the_first_has_closed_the_ledger(home, tmp_path, monkeypatch):
    Writer(home).close()
    (tmp_path / "boot_id").write_text("another kernel\n")
    with closing(Reader.open(home)):
        monkeypatch.setattr(machine, "_BOOT_ID", tmp_path / "boot_id")
        for opening in (Writer, Reader.open):
            with pytest.raises(LedgerUnavailable, match="Another machine"):
                opening(home)
    with Writer(home) as taken_over:
        assert record(taken_over).plan.end
        assert "Another machine" in term_mcp("ledger", "verify").stderr


def test_the_deepest_mount_says_whether_a_folder_is_shared(tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text(
        "/dev/sda1 / ext4 rw 0 0\n"
        "auto.home /net/my\\040home autofs rw 0 0\n"
        "files:/export /net/my\\040home nfs4 rw,vers=4.2 0 0\n"
        "tmpfs /net/my\\040home/local tmpfs rw 0 0\n"
    )
    monkeypatch.setattr("ledger.files._MOUNTS", tmp_path / "mounts")
    folders = ("/net/my home/.term-mcp", "/net/my home/local/x", "/net/my homework")
    assert list(map(machine.network_file_system, folders)) == ["nfs4", None, None]
