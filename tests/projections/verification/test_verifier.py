"""Tampering of every kind, each found at the right index by one process and by several."""

import os
import random
import shutil
import threading

import pytest

from ledger.format import events as e
from ledger.format.bodies import Act, Intent
from ledger.format.merkle import TILE_SIZE
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from ledger.upkeep import deletion
from projections.verification import verifier, workers
from projections.verification.sqlite import open_source
from projections.verification.verifier import verify, verify_ledger
from tests.ledger.samples import PERSON, add_plan, add_run
from tests.projections import audited
from tests.projections.audited import BEGAN_MS, Mirror, forge, forge_unknown, indexes, rechain, sql

ACT = Act(actor="mallory")


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    home = tmp_path_factory.mktemp("pristine")
    return home, audited.build(home, runs=150)


@pytest.fixture
def plans(pristine, home):
    shutil.copytree(pristine[0], home)
    return pristine[1]


@pytest.fixture
def copies(pristine, home):
    """Each turn of the loop has a fresh copy in `home`, and its own seeded generator."""

    def turns(count):
        for seed in range(count):
            shutil.rmtree(home, ignore_errors=True)
            shutil.copytree(pristine[0], home)
            yield random.Random(seed)

    return turns


@pytest.fixture(autouse=True)
def short_ranges(monkeypatch):
    monkeypatch.setattr(verifier, "RANGE_EVENTS", TILE_SIZE)


def in_parallel(monkeypatch):
    monkeypatch.setattr(verifier, "PARALLEL_FROM_EVENTS", 0)
    monkeypatch.setattr(workers, "usable_workers", lambda: 2)


def size(home):
    return sql(home, "SELECT count(*) FROM events")[0][0]


def assert_fails(home, index, words, **options):
    report = verify_ledger(home, **options)
    assert (report.ok, report.index) == (False, index), report
    assert words in report.error
    return report


def change_byte(home, table, column, where, chance):
    ((value, kind),) = sql(home, f"SELECT {column}, typeof({column}) FROM {table} WHERE {where}")
    changed = bytearray(value)
    changed[chance.randrange(len(changed))] ^= chance.randrange(1, 256)
    update = f"UPDATE {table} SET {column} = CAST(? AS {kind.decode()}) WHERE {where}"
    sql(home, update, bytes(changed))


def test_a_sound_ledger_passes_with_its_head_and_its_plans(home, plans):
    seen = []
    report = verify_ledger(home, progress=lambda done, total: seen.append((done, total)))
    ((head,),) = sql(home, "SELECT hash FROM events ORDER BY idx DESC LIMIT 1")
    events = size(home)
    assert events > 3 * TILE_SIZE
    assert (report.ok, report.events, report.head) == (True, events, head.hex())
    assert (report.signed, report.unsigned, report.unknown) == (events, 0, {})
    assert report.tally.statuses == {
        "succeeded": 154,
        "cancelled": 2,
        **dict.fromkeys(("blocked", "denied", "expired", "failed", "lost", "running"), 1),
        "pending_approval": 1,
    }
    assert (report.tally.approvals, report.tally.erased) == ({"cli": 2, "grant": 1}, 1)
    assert seen[0] == (TILE_SIZE, events) and seen[-1] == (events, events)


def test_the_length_of_a_range_changes_nothing(home, plans, monkeypatch):
    report = verify_ledger(home)
    monkeypatch.setattr(verifier, "RANGE_EVENTS", 64 * TILE_SIZE)
    assert verify_ledger(home) == report


@pytest.mark.parametrize("events", [1, TILE_SIZE - 1, TILE_SIZE, TILE_SIZE + 1, 2 * TILE_SIZE])
def test_a_checkpoint_holds_at_any_size(home, events):
    opened = e.SettingsRecorded(release="1", mode="inspect", allow_network=False, sandbox="full")
    with Writer(home) as writer:
        writer.transact(lambda t: [t.append(str(n), 0, [(opened, ACT)]) for n in range(1, events)])
        kept = writer.sign()
        assert verify_ledger(home, against=kept).signed == events
        writer.transact(lambda t: add_run(t, writer.id))
        report = verify_ledger(home, against=kept)
        assert (report.ok, report.against, report.unsigned) == (True, events, 6)
    assert verify_ledger(home, against=kept).unsigned == 0


def test_no_ledger_is_an_empty_one_and_makes_no_file(home):
    report = verify_ledger(home)
    assert (report.ok, report.events) == (True, 0)
    assert not home.exists()


@pytest.mark.parametrize("column", ["stream", "hash", "public", "private"])
def test_a_changed_byte_in_an_event(home, copies, column):
    for chance in copies(25):
        (index,) = chance.choice(sql(home, f"SELECT idx FROM events WHERE {column} NOT NULL"))
        change_byte(home, "events", column, f"idx = {index}", chance)
        assert_fails(home, index, f"Event {index}: ")


def test_a_changed_byte_in_an_output(home, copies):
    for chance in copies(10):
        (index,) = chance.choice(sql(home, "SELECT idx FROM outputs"))
        change_byte(home, "outputs", "stdout", f"idx = {index}", chance)
        report = assert_fails(home, index, "output was changed")
        assert report.signed == index


def test_a_changed_byte_in_a_node(home, copies):
    for chance in copies(10):
        level, position = chance.choice(sql(home, "SELECT level, position FROM nodes"))
        change_byte(home, "nodes", "hash", f"(level, position) = ({level}, {position})", chance)
        assert_fails(home, position << level, "node of the tree")


def test_a_changed_byte_in_either_checkpoint(home, copies):
    for chance in copies(20):
        change_byte(home, "checkpoint", "note", "1", chance)
        assert_fails(home, size(home), "The database's checkpoint")
    for chance in copies(20):
        note = bytearray((home / "checkpoint").read_bytes())
        note[chance.randrange(len(note))] ^= chance.randrange(1, 256)
        (home / "checkpoint").write_bytes(note)
        assert_fails(home, size(home), "The checkpoint file")


def test_a_deleted_inserted_moved_or_swapped_event(home, copies):
    def delete(index):
        sql(home, "DELETE FROM events WHERE idx = ?", index)

    def move(index):
        sql(home, "UPDATE events SET idx = ? WHERE idx = ?", (1 << 63) - 1, index)

    def insert(index):
        sql(home, "UPDATE events SET idx = -idx - 1 WHERE idx >= ?", index)
        sql(home, "UPDATE events SET idx = -idx WHERE idx < 0")
        copy = "SELECT ?, stream, hash, public, private FROM events WHERE idx = ?"
        sql(home, f"INSERT INTO events {copy}", index, index - 1)

    def swap(index):
        sql(home, "UPDATE events SET idx = -idx WHERE idx IN (?, ?)", index, index + 1)
        sql(home, "UPDATE events SET idx = ? + idx WHERE idx < 0", 2 * index + 1)

    for edit in (delete, move, insert, swap):
        for turn, chance in enumerate(copies(8)):
            # Erased events are left alone: moving their erasure leaves them unexplained.
            index = (TILE_SIZE - 1, TILE_SIZE)[turn] if turn < 2 else chance.randrange(20, 800)
            edit(index)
            if turn % 2 and edit is not move:
                rechain(home)
            assert_fails(home, index, f"Event {index}: ")


@pytest.mark.parametrize("cut", [1, 2, 40, 400])
def test_a_cut_tail(home, plans, cut):
    with Writer(home) as writer:
        writer.transact(lambda t: [add_run(t, writer.id) for _ in range(70)])
    left = size(home) - cut
    sql(home, "DELETE FROM events WHERE idx >= ?", left)
    assert_fails(home, left, f"events from {left} on were removed")


def test_a_rechained_history_leaves_nothing_to_trust(home, plans):
    index = indexes(home, "run.finished")[70]
    edit = "replace(public, '\"exit_code\":0', '\"exit_code\":1')"
    sql(home, f"UPDATE events SET public = {edit} WHERE idx = ?", index)
    rechain(home)
    report = assert_fails(home, 0, "signs a different history")
    assert f"events {TILE_SIZE} to {2 * TILE_SIZE - 1}" in report.error
    # A later, plainer fault must not make the rewritten part look proven.
    sql(home, "UPDATE events SET private = '{}' WHERE idx = 800")
    assert assert_fails(home, 800, "private body").signed == 0


def test_a_kept_checkpoint_bounds_a_rewrite(home, plans):
    kept, signed = (home / "checkpoint").read_text(), size(home)
    with Writer(home) as writer:
        writer.transact(lambda t: add_run(t, writer.id))
    edit = "replace(public, '\"duration_ms\":2', '\"duration_ms\":3')"
    sql(home, f"UPDATE events SET public = {edit} WHERE idx >= ?", signed)
    rechain(home)
    assert assert_fails(home, signed, "different history", against=kept).signed == signed


def test_only_a_kept_checkpoint_shows_a_rollback_or_a_fork(home, plans, pristine):
    def grow():
        with Writer(home) as writer:
            writer.transact(lambda t: add_run(t, writer.id))
            return writer.sign()

    kept = grow()
    shutil.rmtree(home)
    shutil.copytree(pristine[0], home)
    assert verify_ledger(home).ok
    assert_fails(home, size(home), "removed or rolled back", against=kept)
    grow(), grow()
    assert verify_ledger(home).ok
    assert_fails(home, 0, "The kept checkpoint signs a different history", against=kept)
    shutil.rmtree(home)
    assert_fails(home, 0, "there are no events", against=kept)
    grow()
    assert_fails(home, 0, "The kept checkpoint was signed by another key", against=kept)


def test_a_history_signed_again_by_another_key(home, plans, tmp_path):
    audited.build(tmp_path / "forged")
    for name in ("ledger.db", "checkpoint"):
        shutil.copy(tmp_path / "forged" / name, home)
    assert_fails(home, 0, "another key")


def test_the_checkpoint_file_may_be_older_but_not_newer_or_missing(home, plans):
    file = home / "checkpoint"
    older, older_size = file.read_text(), size(home)
    with Writer(home) as writer:
        writer.transact(lambda t: add_run(t, writer.id))
    newer = file.read_text()
    file.write_text(older)
    assert verify_ledger(home).signed == size(home) > older_size
    file.unlink()
    assert_fails(home, size(home), "checkpoint file is missing")
    file.write_text(newer)
    sql(home, "UPDATE checkpoint SET note = ?", older)
    assert_fails(home, size(home), "newer than the database's")


OUTPUT = "(SELECT idx FROM outputs LIMIT 1 OFFSET 99)"
ERASED = "(SELECT max(idx) FROM events WHERE private IS NULL)"
SIZE = "(SELECT count(*) FROM events)"
EDITS = {
    "body removed": ("UPDATE events SET private = NULL WHERE idx = 300", 300, "no erasure"),
    "hash a number": ("UPDATE events SET hash = 7 WHERE idx = 300", 300, "hash"),
    "stream a blob": ("UPDATE events SET stream = CAST(stream AS BLOB) WHERE idx = 300", 300, ""),
    "row before 0": ("INSERT INTO events VALUES (-1, 'x', x'', '', '')", 0, "before event 0"),
    "first removed": ("DELETE FROM events WHERE idx = 0", 0, "missing"),
    "all removed": ("DELETE FROM events", 0, "no events"),
    "output removed": (f"DELETE FROM outputs WHERE idx = {OUTPUT}", OUTPUT, "output is missing"),
    "output moved": (f"UPDATE outputs SET idx = idx + 1 WHERE idx = {OUTPUT}", OUTPUT, "missing"),
    "stderr added": (f"UPDATE outputs SET stderr = x'41' WHERE idx = {OUTPUT}", OUTPUT, "changed"),
    "output a number": (f"UPDATE outputs SET stdout = 1 WHERE idx = {OUTPUT}", OUTPUT, "changed"),
    "output added": ("INSERT INTO outputs VALUES (1, x'41', x'')", 1, "no outcome vouches"),
    "output unerased": (f"INSERT INTO outputs VALUES ({ERASED}, x'41', x'')", ERASED, "vouches"),
    "output beyond": ("INSERT INTO outputs VALUES (9999, x'41', x'')", SIZE, "does not exist"),
    "output below": ("INSERT INTO outputs VALUES (-1, x'41', x'')", SIZE, "does not exist"),
    "node removed": ("DELETE FROM nodes WHERE (level, position) = (8, 2)", 512, "node"),
    "node added": ("INSERT INTO nodes VALUES (8, 3, x'00')", SIZE, "no checkpoint covers"),
    "no checkpoint": ("DELETE FROM checkpoint", SIZE, "not a signed checkpoint"),
    "two checkpoints": ("INSERT INTO checkpoint SELECT * FROM checkpoint", SIZE, "not a signed"),
    "run unlisted": ("DELETE FROM running", "(SELECT idx FROM running)", "not listed"),
    "run listed": ("INSERT INTO running VALUES (300)", 300, "listed as running"),
    "run beyond": ("INSERT INTO running VALUES (-4)", SIZE, "does not exist"),
    **{
        f"no {table}": (f"DROP TABLE {table}", 0, f"no such table: {table}")
        for table in ("events", "outputs", "nodes", "running", "checkpoint")
    },
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_tables(home, plans, edit):
    statement, where, words = EDITS[edit]
    ((index,),) = sql(home, f"SELECT {where}")
    sql(home, statement)
    assert_fails(home, index, words)


@pytest.mark.parametrize("content", [None, b"", b"not a database" * 100])
def test_a_database_that_is_gone(home, plans, content):
    database = home / "ledger.db"
    database.unlink() if content is None else database.write_bytes(content)
    assert_fails(home, 0, "Nothing can be verified")
    if content is None:
        (home / "checkpoint").unlink()
        assert_fails(home, 0, "though its keys are there")


def test_no_damage_to_the_file_crashes_it_or_passes_with_other_contents(home, copies):
    def contents():
        reader = Reader.open(home)
        tables = ("events", "outputs", "nodes", "checkpoint", "running")
        rows = [reader.db.execute(f"SELECT * FROM {table}").fetchall() for table in tables]
        reader.close()
        return rows

    failures, sound = 0, None
    for turn, chance in enumerate(copies(120)):
        sound = sound or contents()
        data = bytearray((home / "ledger.db").read_bytes())
        # The schema, the head of a page, or anywhere.
        page = chance.randrange(len(data) // 4096) * 4096
        places = (chance.randrange(2800, 4096), page + chance.randrange(24), page + 4000)
        data[places[turn % 3]] ^= chance.randrange(1, 256)
        (home / "ledger.db").write_bytes(data)
        if verify_ledger(home).ok:
            assert contents() == sound
        else:
            failures += 1
    assert failures > 60


def granted(home, plan_id, **fields):
    reader = Reader.open(home)
    request = reader.story(plan_id).plan.request
    reader.close()
    fields = {"channel": "cli", "expires_at_ms": BEGAN_MS + 1000, **fields}
    return e.ApprovalGranted(approval_id=request.approval_id, **fields)


def test_an_illegal_step_in_a_plan(home, copies, pristine):
    plans = pristine[1]
    started = e.RunStarted(channel="cli", engine="x", sandbox="full", backend="none")
    restated = e.IntentStated(session_id="s", channel="cli")
    for plan, public, options, words in (
        ("pending", started, {}, "cannot follow the status pending"),
        ("blocked", started, {}, "cannot follow the status blocked"),
        ("granting", started, {}, "cannot follow the status succeeded"),
        ("pending", e.PlanCancelled(channel="cli"), {"seq": 5}, "seq is 5 where 4"),
        ("pending", e.PlanCancelled(channel="cli"), {"at_ms": 1 << 62}, "not a date"),
        ("pending", e.GrantRevoked(channel="cli"), {}, "cannot follow"),
        ("denied", restated, {"seq": 0}, "a second time"),
        ("pruned", restated, {"seq": 0}, "a second time"),
        ("blocked", e.PlanErased(indexes=(1, 2, 3), channel="cli"), {}, "not its plan's"),
    ):
        for _ in copies(1):
            assert_fails(home, forge(home, plans[plan], public, ACT, **options), words)


def test_a_reopened_stream_is_named_before_the_faults_that_follow_it(home, plans):
    restated = e.IntentStated(session_id="s", channel="cli")
    index = forge(home, plans["denied"], restated, Intent(actor="mallory"), seq=0)
    forge(home, plans["denied"], e.RunLost(), seq=1)
    assert_fails(home, index, "a second time")


def test_an_erasure_must_take_effect(home, plans):
    listed = tuple(indexes(home, "", plans["blocked"]))
    index = forge(home, plans["blocked"], e.PlanErased(indexes=listed, channel="cli"), ACT)
    assert_fails(home, index, "still stored")
    sql(
        home,
        "UPDATE events SET private = NULL WHERE stream = ? AND idx < ?",
        plans["blocked"],
        index,
    )
    assert verify_ledger(home).unsigned == 1


def test_an_illegal_event_outside_a_plan(home, copies):
    read = e.ReceiptRead(plan_id="p")
    for stream, public, options, words in (
        ("session", read, {"seq": 9}, "seq is 9 where 3"),
        ("session", e.SessionOpened(channel="cli"), {"seq": 0}, "a second time"),
        ("session", e.RunLost(), {}, "run.lost.v1 cannot follow receipt.read.v1"),
        ("new", read, {}, "cannot open a stream"),
        ("new", e.RunLost(), {}, "run.lost.v1 cannot open a stream"),
        ("new", e.LedgerCreated(format=1, key=""), {}, "must create the ledger"),
        ("ledger", e.OutputsPruned(before_index=1 << 40), {}, "did not exist yet"),
        ("ledger", read, {}, "cannot follow outputs.pruned.v1"),
    ):
        for _ in copies(1):
            ((session,),) = sql(home, "SELECT stream FROM events WHERE idx = 1")
            name = session.decode() if stream == "session" else stream
            assert_fails(home, forge(home, name, public, ACT, **options), words)


@pytest.mark.parametrize(
    ("grant", "is_in_force"),
    [
        ([], False),
        ([{}], True),
        ([{"expires_at_ms": BEGAN_MS}], False),
        ([{"channel": "tool"}], False),
        ([{}, None], False),
        ([{}, None, {}], True),
    ],
)
def test_a_remembered_approval_needs_a_grant_in_force(home, plans, grant, is_in_force):
    for fields in grant:
        terms = {"plan_id": "p", "channel": "cli", "expires_at_ms": BEGAN_MS + 5000}
        given = None if fields is None else e.GrantCreated(**terms | fields)
        forge(home, "g", given or e.GrantRevoked(channel="cli"), ACT)
    approval = granted(home, plans["pending"], channel="grant", grant_id="g")
    index = forge(home, plans["pending"], approval, ACT)
    if is_in_force:
        assert verify_ledger(home).ok
    else:
        assert_fails(home, index, "cites grant g, which was not in force")


def test_a_grant_for_a_connection_approves_no_plan(home, plans):
    terms = {"plan_id": "p", "channel": "cli", "expires_at_ms": BEGAN_MS + 5000}
    forge(home, "g", e.ConnectionGranted(**terms, approval_id="q"), ACT)
    approval = granted(home, plans["pending"], channel="grant", grant_id="g")
    assert_fails(home, forge(home, plans["pending"], approval, ACT), "cites grant g")


def test_unknown_types_verify_by_their_envelope_and_are_reported(home, plans):
    for stream in (plans["running"], plans["denied"], "ledger", "new", "new"):
        forge_unknown(home, stream)
    # To the release that wrote it, that event may have ended the run.
    sql(home, "DELETE FROM running")
    report = verify_ledger(home)
    assert (report.ok, report.unknown, report.unsigned) == (True, {"run.teleported.v1": 5}, 5)
    assert_fails(home, forge(home, "new", e.RunLost(), seq=7, tag="other.v1"), "seq is 7")


def test_accents_and_names_that_are_not_utf8(home):
    with Writer(home) as writer:
        writer.transact(lambda t: add_run(t, writer.id, "cat café \udcff.txt", b"\xff\x00"))
    assert verify_ledger(home).ok


def test_a_read_only_copy_without_keys(home, plans, monkeypatch):
    for name in ("signing.key", "receipt.key", "ledger.lock"):
        (home / name).unlink()
    before = sorted(os.listdir(home))
    # Root may write anywhere, so the folder's mode alone would not make it read-only.
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    assert verify_ledger(home).ok
    assert sorted(os.listdir(home)) == before


def test_a_source_of_public_bodies_alone(home, plans):
    mirror = Mirror(home)
    assert verify(mirror) == verify_ledger(home)
    mirror.all[300] = (*mirror.all[300][:4], b"{}")
    assert verify(mirror).index == 300


def test_workers_do_all_the_work_and_import_nothing_from_the_current_folder(
    home, plans, monkeypatch, tmp_path
):
    alone = verify_ledger(home)
    for package in ("ledger", "projections", "msgspec"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    in_parallel(monkeypatch)
    monkeypatch.setattr(verifier, "check_range", None)
    reports = []
    thread = threading.Thread(target=lambda: reports.append(verify_ledger(home)))
    thread.start()
    thread.join()
    assert reports == [alone]


@pytest.mark.parametrize("edit", ["body removed", "output removed", "node removed", "run unlisted"])
def test_workers_find_what_one_process_does(home, plans, monkeypatch, edit):
    sql(home, EDITS[edit][0])
    alone = verify_ledger(home)
    in_parallel(monkeypatch)
    assert verify_ledger(home) == alone


@pytest.mark.parametrize("interpreter", ["/no/such/python", shutil.which("false")])
def test_it_goes_on_alone_when_workers_fail(home, plans, monkeypatch, interpreter):
    alone = verify_ledger(home)
    in_parallel(monkeypatch)
    monkeypatch.setattr("sys.executable", interpreter)
    assert verify_ledger(home) == alone


@pytest.mark.parametrize("has_workers", [False, True])
def test_writing_erasing_and_pruning_after_the_snapshot(home, plans, monkeypatch, has_workers):
    before = verify_ledger(home)
    if has_workers:
        in_parallel(monkeypatch)
        monkeypatch.setattr(verifier, "check_range", None)
    with open_source(home) as source:
        source.size()
        with Writer(home) as writer:
            writer.transact(lambda t: deletion.erase(t, plans["revised"], PERSON))
            writer.transact(lambda t: deletion.prune(t, t.size, PERSON))
        assert verify(source) == before
    assert verify_ledger(home).tally.erased == 2


def test_it_stays_right_beside_a_busy_writer(home):
    def write():
        with Writer(home) as writer:
            for _ in range(60):
                story = writer.transact(lambda t: add_run(t, writer.id))
                writer.transact(lambda t: add_plan(t, writer.id, "rm x", "ask"))
                writer.sign()
                writer.transact(lambda t, story=story: deletion.erase(t, story.plan.id, PERSON))

    thread = threading.Thread(target=write)
    thread.start()
    errors = set()
    while thread.is_alive():
        errors.add(verify_ledger(home).error)
    assert errors == {None}
    assert verify_ledger(home).tally.erased == 60
