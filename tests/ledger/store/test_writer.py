import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from ledger.errors import LedgerDamaged, LedgerUnavailable, Refusal
from ledger.format.bodies import Private
from ledger.format.events import Public
from ledger.plan.actions import Cancel
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from projections.verification.verifier import verify_ledger
from tests.ledger.samples import PERSON, add_plan, add_run, start
from tests.support import ROOT


def fill(home, runs=3):
    with Writer(home) as writer:
        return writer.transact(lambda t: [add_run(t, writer.id) for _ in range(runs)])


def edit(home, *statements):
    with closing(sqlite3.connect(home / "ledger.db")) as db, db:
        for statement in statements:
            db.execute(statement)


def test_the_folder_and_its_files_are_private(home):
    fill(home)
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert {path.stat().st_mode & 0o077 for path in home.iterdir()} == {0}


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM events WHERE idx = 2",
        "UPDATE events SET public = '{}' WHERE idx = 2",
        "UPDATE events SET private = '{}' WHERE idx = 2",
        "INSERT OR REPLACE INTO events VALUES (2, 's', x'00', '{}', '{}')",
        "INSERT INTO events VALUES (999, 's', x'00', '{}', '{}')",
    ],
)
def test_the_database_takes_only_appends(home, statement):
    fill(home)
    with pytest.raises(sqlite3.IntegrityError):
        edit(home, statement)


def test_processes_that_open_a_new_ledger_at_once_make_one_chain(home):
    program = (
        "import sys, pathlib; from tests.ledger.store.test_writer import fill; "
        "print(flush=True); sys.stdin.read(); fill(pathlib.Path(sys.argv[1]), 50)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [
        subprocess.Popen([sys.executable, "-c", program, home], cwd=ROOT, **pipes) for _ in range(4)
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 4
    report = verify_ledger(home)
    assert (report.ok, report.events) == (True, 1 + 4 * 50 * 6)


def cut_tail(home):
    edit(home, "DROP TRIGGER events_never_leave", "DELETE FROM events WHERE idx > 16")


def roll_back_database(home):
    shutil.copy(home / "ledger.db", home / "old")
    fill(home)
    shutil.move(home / "old", home / "ledger.db")


DAMAGE = {
    "cut tail": cut_tail,
    "older database": roll_back_database,
    "no database": lambda home: (home / "ledger.db").unlink(),
    "empty database": lambda home: (home / "ledger.db").write_bytes(b""),
    "not a database": lambda home: (home / "ledger.db").write_bytes(b"x" * 8192),
    "no checkpoint": lambda home: (home / "checkpoint").unlink(),
    "garbled checkpoint": lambda home: (home / "checkpoint").write_bytes(b"\xff"),
    "no key": lambda home: (home / "signing.key").unlink(),
    "another key": lambda home: (home / "signing.key").write_text("ab" * 32),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_ledger_is_never_extended(home, damage):
    fill(home)
    DAMAGE[damage](home)
    with pytest.raises(LedgerDamaged, match="ledger archive"):
        Writer(home)


def test_a_checkpoint_file_left_behind_by_a_crash_is_brought_up_to_date(home):
    fill(home)
    older = (home / "checkpoint").read_text()
    fill(home)
    newer = (home / "checkpoint").read_text()
    (home / "checkpoint").write_text(older)
    Writer(home).close()
    assert (home / "checkpoint").read_text() == newer != older


def test_an_open_writer_notices_a_cut_tail(home):
    fill(home)
    with Writer(home) as writer:
        cut_tail(home)
        with pytest.raises(LedgerDamaged, match="removed"):
            writer.transact(lambda t: add_run(t, writer.id))


def test_an_open_writer_never_commits_to_a_replaced_file(home):
    fill(home)
    with Writer(home) as writer:
        shutil.copy(home / "ledger.db", home / "copy")
        shutil.move(home / "copy", home / "ledger.db")
        with pytest.raises(LedgerUnavailable, match="replaced"):
            writer.transact(lambda t: add_run(t, writer.id))


def test_a_refusal_leaves_the_rest_of_its_commit_alone(home):
    with Writer(home) as writer:
        done = writer.transact(lambda t: add_run(t, writer.id))
        before, refusal, later = writer.commit(
            [
                lambda t: add_run(t, writer.id),
                lambda t: t.act(done.plan.id, Cancel(PERSON)),
                lambda t: add_run(t, writer.id),
            ]
        )
        assert isinstance(refusal, Refusal)
        for story in (before, later):
            assert writer.reader.story(story.plan.id).plan == story.plan


def test_the_next_writer_closes_only_dead_owners_runs(home):
    def begin(writer):
        return writer.transact(lambda t: t.apply(add_plan(t, writer.id), start(writer.id))).plan.id

    with Writer(home) as alive:
        kept = begin(alive)
        with Writer(home) as dead:
            orphan = begin(dead)
        with Writer(home) as later:
            statuses = [later.reader.story(name).plan.status for name in (kept, orphan)]
    assert statuses == ["running", "lost"]


def test_a_later_releases_event_is_kept_and_freezes_only_its_own_plan(home):
    class Delegated(Public[Private], frozen=True, kw_only=True, tag="approval.delegated.v1"):
        level: int

    with Writer(home) as writer:
        plan = writer.transact(lambda t: add_plan(t, writer.id, "rm x", "ask")).plan
        writer.transact(lambda t: t.append(plan.id, plan.length, [(Delegated(level=2), Private())]))
        with pytest.raises(Refusal, match="newer"):
            writer.transact(lambda t: t.act(plan.id, Cancel(PERSON)))
    fill(home)
    assert verify_ledger(home).ok


def test_reading_where_nothing_was_recorded_creates_nothing(home):
    assert Reader.open(home).size() == 0
    assert not home.exists()
