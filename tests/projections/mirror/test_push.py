import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from ledger.errors import BadInput, LedgerDamaged, Problem, Refusal
from ledger.format.checkpoint import VerifierKey
from ledger.store import signing
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from ledger.upkeep import deletion
from ledger.upkeep.archive import archive
from projections.mirror import push as pushing
from projections.verification import signed_ledger
from tests.ledger import samples
from tests.postgres import ADMIN
from tests.projections.mirror.conftest import clone, erase, record
from tests.support import ROOT, eventually

SMALL_BATCHES = """
from cli.main import main
from projections.mirror import push
push.BATCH_EVENTS = 50
main()
"""


def assert_same(mirror, home, with_private=False):
    with closing(Reader.open(home)) as reader:
        rows = [(i, h, p, b if with_private else None) for i, _, h, p, b in reader.rows(0, 1 << 40)]
    assert rows == mirror.sql(
        "SELECT idx, hash, convert_to(public::text, 'UTF8'), convert_to(private, 'UTF8') "
        "FROM term_mcp.events LEFT JOIN term_mcp.bodies USING (ledger, idx) ORDER BY idx"
    )
    assert [(report.ok, report.signed) for report in mirror.reports()] == [(True, len(rows))]


@contextmanager
def stuck_push(mirror, *options):
    """A pusher with some batches committed, and the events of its last one sent but not."""
    command = [sys.executable, "-c", SMALL_BATCHES, "ledger", "push", mirror.url(), *options]
    with closing(mirror.connect()) as admin:
        admin.execute("SELECT pg_advisory_lock(1)")
        mirror.sql(
            "CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';"
            "CREATE TRIGGER wait BEFORE INSERT ON term_mcp.bodies EXECUTE FUNCTION wait()"
        )
        with subprocess.Popen([*command, "--with-private"], cwd=ROOT) as pusher:
            try:
                eventually(lambda: mirror.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
                yield pusher
            finally:
                pusher.kill()


@pytest.mark.parametrize(
    "statement", ["SELECT FROM term_mcp.ledgers FOR UPDATE", "LOCK term_mcp.events"]
)
def test_a_wait_for_a_lock_ends_and_names_its_holder(mirror, home, monkeypatch, statement):
    monkeypatch.setattr("projections.mirror.connection.LOCK_WAIT_MS", 50)
    record(home)
    mirror.push()
    record(home)
    with closing(mirror.connect()) as admin, admin.transaction():
        admin.execute(statement)
        with pytest.raises(Problem, match=f"server process {admin.info.backend_pid} of role"):
            mirror.push()
    assert mirror.push().events


def test_pushes_are_incremental_and_idempotent(mirror, home):
    assert mirror.push() is None
    record(home, "echo hunter2")
    assert (mirror.push().events, mirror.push().events) == (7, 0)
    record(home, runs=100)
    pushed = mirror.push()
    assert (pushed.events, pushed.size, pushed.can_rewrite) == (600, 607, False)
    assert_same(mirror, home)
    assert "hunter2" not in str(mirror.history())
    assert len(mirror.history()[2]) == 2


def test_racing_first_pushes_create_the_schema_once(empty, tmp_path):
    homes = [tmp_path / str(number) for number in range(4)]
    for home in homes:
        record(home)
    with ThreadPoolExecutor(4) as pool:
        assert all(p.can_rewrite for p in pool.map(lambda home: empty.push(home, ADMIN), homes))
    assert [report.ok for report in empty.reports()] == [True] * 4
    assert "no witness" in empty.ledgers()[0].warnings[0]


def test_a_machine_cannot_create_the_schema(empty):
    with pytest.raises(BadInput, match="--schema-only"):
        empty.push()
    with pytest.raises(BadInput, match="holds no mirror"):
        empty.ledgers()


def test_racing_pushers_of_a_growing_ledger_are_no_fork(mirror, home):
    def work(_):
        for _ in range(5):
            record(home)
            mirror.push(with_private=True)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert mirror.ledgers()[0].forks == []
    assert_same(mirror, home, with_private=True)


def test_private_bodies_catch_up_and_erasures_follow_them(mirror, home, monkeypatch):
    monkeypatch.setattr(pushing, "BATCH_EVENTS", 4)
    erase(home, record(home, "echo never-sent"))
    leaked = record(home, "echo hunter2 \0 é \udcff")
    mirror.push()
    assert mirror.push(with_private=True).private_bodies == 9
    assert_same(mirror, home, with_private=True)
    assert "hunter2" in str(mirror.history())
    erase(home, leaked)
    mirror.push()
    assert "hunter2" not in str(mirror.history()) and mirror.reports()[0].ok


def test_bodies_wait_for_an_erasure_that_is_not_signed_yet(mirror, home, monkeypatch):
    story = record(home)
    record(home)
    with Writer(home) as writer, monkeypatch.context() as patch:
        writer.transact(lambda t: deletion.erase(t, story.plan.id, samples.PERSON))
        patch.setattr(signed_ledger, "sign_tail", lambda reader: None)
        assert mirror.push(with_private=True).private_bodies == 2
        assert mirror.reports()[0].ok
    mirror.push(with_private=True)
    assert_same(mirror, home, with_private=True)


def test_a_killed_push_resumes_after_its_last_batch(mirror, home):
    record(home, runs=30)
    with stuck_push(mirror):
        pass
    (ledger,) = mirror.ledgers()
    assert (ledger.size, ledger.signed_size) == (150, 0) and "unfinished" in ledger.warnings[0]
    assert mirror.reports()[0].ok and mirror.sql("SELECT * FROM term_mcp.runs") == []
    record(home)
    assert mirror.push(with_private=True).events == 37
    assert_same(mirror, home, with_private=True)


def test_follow_rides_out_a_crash_of_the_server_and_follows_an_archive(mirror, home):
    def held():
        return [ledger.private_size for ledger in mirror.ledgers()]

    record(home, runs=30)
    with stuck_push(mirror, "--follow", "--interval", "0.05s") as pusher:
        mirror.server.stop()
        record(home)
        mirror.server.start()
        eventually(lambda: held() == [187])
        record(home)
        eventually(lambda: held() == [193])
        assert_same(mirror, home, with_private=True)
        archive(home)
        eventually(lambda: held() == [193, 1])
        assert pusher.poll() is None


def rekey(home, monkeypatch):
    """A new ledger, with new keys, under the old one's origin."""
    origin, signer_for = (home / "checkpoint").read_text().split()[0], signing.signer_for
    shutil.rmtree(home)
    monkeypatch.setattr(signing, "signer_for", lambda home, _: signer_for(home, origin))


@pytest.mark.parametrize(
    ("kind", "runs"), [("rolled_back", 0), ("forked", 1), ("forked", 60), ("rekeyed", 3)]
)
def test_what_does_not_extend_the_mirror_is_refused_and_kept(mirror, home, monkeypatch, kind, runs):
    record(home)
    other = clone(home)
    record(home)
    mirror.push()
    before = mirror.history()
    if kind == "rekeyed":
        rekey(other, monkeypatch)
    if runs:
        record(other, "cat other", runs)
    for _ in range(2):
        with pytest.raises(Refusal) as refusal:
            mirror.push(other)
    (ledger,) = mirror.ledgers()
    (fork,) = ledger.forks
    assert refusal.value.code == fork.kind == kind
    notes = [(folder / "checkpoint").read_text() for folder in (home, other)]
    assert [fork.held_note, fork.offered_note] == notes
    assert VerifierKey.parse(fork.offered_key).open(fork.offered_note).origin == ledger.origin
    assert mirror.history() == before
    record(home)
    mirror.push()
    assert_same(mirror, home)


def test_an_unfinished_push_already_binds_the_machine(mirror, home):
    record(home, runs=29)
    other = clone(home)
    record(home)
    record(other, "cat other")
    with stuck_push(mirror):
        pass
    with pytest.raises(Refusal, match="another history"):
        mirror.push(other)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE events SET public = replace(public, 'succeeded', 'failed') WHERE idx > 600",
        "UPDATE events SET private = NULL WHERE idx = 700",
        "UPDATE nodes SET hash = zeroblob(32) WHERE level = 9 AND position = 0",
    ],
)
def test_local_damage_is_neither_pushed_nor_taken_for_a_fork(mirror, home, damage):
    record(home, runs=100)
    mirror.push()
    record(home, runs=100)
    before = mirror.history()
    with closing(sqlite3.connect(home / "ledger.db")) as db:
        db.executescript(f"DROP TRIGGER events_never_change; {damage}")
    with pytest.raises(LedgerDamaged):
        mirror.push(with_private=True)
    assert mirror.history() == before and mirror.ledgers()[0].forks == []


def test_a_damaged_mirror_is_not_blamed_on_the_machine(mirror, home):
    record(home)
    mirror.push()
    mirror.sql("UPDATE term_mcp.events SET hash = sha256(hash)")
    with pytest.raises(Problem, match="fleet verify"):
        mirror.push()
    assert mirror.ledgers()[0].forks == []


def test_an_archive_starts_a_successor(mirror, home):
    record(home)
    mirror.push()
    record(home)
    folder = archive(home)
    mirror.push()
    old, new = mirror.ledgers()
    assert (old.succeeded_by, new.succeeds) == (new.origin, old.origin)
    assert "last 6 were never pushed" in old.warnings[0]
    mirror.push(folder)
    assert [ledger.warnings for ledger in mirror.ledgers()] == [[], []]


@pytest.mark.parametrize("runs", [0, 1])
def test_archiving_does_not_hide_a_rollback_or_a_fork(mirror, home, runs):
    record(home)
    other = clone(home)
    record(home)
    mirror.push()
    if runs:
        record(other)
    archive(other)
    mirror.push(other)
    assert "not the history" in mirror.ledgers()[0].warnings[0]


def test_another_role_cannot_pose_as_a_successor(mirror, home):
    record(home)
    mirror.push()
    archive(home)
    mirror.push(role="bob")
    alices, bobs = mirror.ledgers()
    assert (alices.succeeded_by, bobs.succeeds) == (None, None)
    assert "never pushed" in bobs.warnings[0]
