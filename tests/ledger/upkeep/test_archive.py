import os
import signal
import subprocess
import sys
from base64 import b64decode
from contextlib import closing, suppress
from itertools import count

import pytest

from ledger.errors import LedgerUnavailable, NotFound, Problem, Refusal
from ledger.format.checkpoint import parse_note
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from ledger.upkeep.archive import archive
from tests.ledger import samples
from tests.support import ROOT

KEYS = ("signing.key", "receipt.key")
# Archives, and dies before the Nth rename or removal.
KILLED = """
import os, sys
from pathlib import Path
from ledger.upkeep.archive import archive
left = int(sys.argv[2])
def die(event, _):
    global left
    if event in ("os.rename", "os.rmdir") and (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(die)
archive(Path(sys.argv[1]))
"""


def record(home):
    with Writer(home) as writer:
        writer.transact(lambda t: samples.add_run(t, writer.id))
        return parse_note(writer.sign())[0]


def cited(home):
    with Writer(home) as writer:
        previous = writer.reader.genesis().previous
    return previous and (*previous[:2], b64decode(previous[2]))


def test_the_new_ledger_cites_the_old_under_new_keys(home):
    last = record(home)
    keys = [(home / name).read_bytes() for name in KEYS]
    for name in ("policy.toml", ".env"):
        (home / name).write_text("# mine\n")
    folder = archive(home)
    assert cited(home) == (last.origin, last.size, last.root)
    assert [(folder / name).read_bytes() for name in KEYS] == keys
    assert not {(home / name).read_bytes() for name in KEYS} & set(keys)
    assert (home / "policy.toml").read_text() == (home / ".env").read_text() == "# mine\n"
    assert folder.stat().st_mode & 0o777 == 0o700
    assert record(folder).origin == last.origin != record(home).origin
    assert archive(home) != folder


@pytest.mark.parametrize("name", ["ledger.db", "checkpoint", *KEYS])
@pytest.mark.parametrize("content", [None, b"", b"\xff garbage" * 999])
def test_a_damaged_ledger_is_set_aside_as_it_is(home, name, content):
    last = record(home)
    (home / name).unlink()
    if content is not None:
        (home / name).write_bytes(content)
    kept = archive(home) / name
    assert (kept.read_bytes() if kept.exists() else None) == content
    assert cited(home) == (last.origin, last.size, last.root)


def test_a_rolled_back_database_is_cited_at_the_size_it_had_signed(home):
    record(home)
    older = (home / "ledger.db").read_bytes()
    last = record(home)
    (home / "ledger.db").write_bytes(older)
    archive(home)
    assert cited(home)[1] == last.size


def test_with_nothing_legible_nothing_is_cited(home):
    record(home)
    for name in ("ledger.db", "checkpoint"):
        (home / name).write_text("garbage")
    archive(home)
    assert cited(home) is None


def test_it_refuses_a_ledger_in_use_and_a_folder_without_one(home):
    with pytest.raises(NotFound):
        archive(home)
    assert not home.exists()
    with Writer(home), pytest.raises(Refusal, match="Stop every server"):
        archive(home)
    assert not (home / "archive").exists()


def test_a_kill_at_any_step_loses_nothing(tmp_path):
    interrupted = 0
    for step in count():
        home = tmp_path / str(step)
        record(home)
        # An open reader keeps the later events in the WAL, which must travel with the database.
        with closing(Reader.open(home)):
            last = record(home)
            command = [sys.executable, "-c", KILLED, home, str(step)]
            code = subprocess.run(command, cwd=ROOT, check=False).returncode
        with suppress(Problem):
            Reader.open(home).close()
        if (home / "archiving").exists():
            interrupted += 1
            with pytest.raises(LedgerUnavailable, match="interrupted"):
                Writer(home)
        if (home / "archiving").exists() or not (home / "archive").exists():
            archive(home)
        (name,) = os.listdir(home / "archive")
        with Writer(home / "archive" / name) as old:
            assert parse_note(old.sign())[0] == last
        assert cited(home) == (last.origin, last.size, last.root)
        if code != -signal.SIGKILL:
            break
    assert code == 0 and interrupted > 10
