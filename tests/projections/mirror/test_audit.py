from contextlib import suppress

import pytest

from ledger.errors import Refusal
from ledger.format.bodies import Act
from ledger.format.events import RunStarted
from ledger.format.output import Changes
from ledger.plan import actions as c
from ledger.store import signing
from ledger.store.home import Home
from ledger.store.writer import Writer
from projections.mirror.audit import audit
from projections.mirror.connection import snapshot
from projections.mirror.fleet import mirrored_ledgers
from projections.query.filters import Filters
from projections.query.replay import open_replay
from tests.ledger import samples
from tests.projections.mirror.conftest import clone, erase, record

# Each edit, and the index at which trust must end. The ledger has 32 events, a checkpoint after
# each of 7, 13, 19, 25 and 32, and the plan at 26 to 30 erased.
EDITS = {
    "UPDATE events SET public = replace(public::text, 'succeeded', 'failed')::json": 6,
    "UPDATE events SET public = (public::text || ' ')::json WHERE idx = 9": 9,
    "UPDATE events SET hash = sha256(hash) WHERE idx = 9": 9,
    "UPDATE events SET ledger = gen_random_uuid() WHERE idx = 9": 9,
    "UPDATE events SET idx = 99 WHERE idx = 9": 9,
    "DELETE FROM events WHERE idx = 31": 31,
    "INSERT INTO events SELECT ledger, -1, hash, public FROM events WHERE idx = 1": 32,
    "INSERT INTO events SELECT ledger, 32, hash, public FROM events WHERE idx = 1": 32,
    "UPDATE bodies SET private = private || ' ' WHERE idx = 9": 9,
    "DELETE FROM bodies WHERE idx = 9": 9,
    "DELETE FROM bodies WHERE idx = 31": 31,
    "INSERT INTO bodies SELECT ledger, idx, private FROM kept WHERE idx = 27": 27,
    "INSERT INTO bodies SELECT ledger, 40, private FROM kept WHERE idx = 27": 32,
    "UPDATE checkpoints SET note = replace(note, E'\\n32\\n', E'\\n31\\n')": 25,
    "UPDATE checkpoints SET note = 'x' || note WHERE size = 19": 13,
    "UPDATE checkpoints SET size = 20 WHERE size = 19": 13,
    "UPDATE checkpoints SET note = (SELECT offered_note FROM forks) WHERE size = 19": 13,
    "DELETE FROM checkpoints WHERE size = 32": 25,
    "UPDATE ledgers SET key = left(key, -44) || repeat('A', 44)": 0,
    "UPDATE ledgers SET size = 31": 25,
    "UPDATE ledgers SET signed_size = 25": 25,
    "UPDATE ledgers SET signed_size = 0": 0,
    "UPDATE ledgers SET signed_size = 1e15": 32,
    "UPDATE ledgers SET private_size = 0": 0,
    "UPDATE ledgers SET private_size = 1e15": 32,
    "UPDATE forks SET offered_note = replace(offered_note, E'\\n19\\n', E'\\n18\\n')": 32,
    "UPDATE forks SET held_note = ''": 32,
    "UPDATE forks SET offered_key = ''": 32,
}


def test_every_edited_row_fails_at_its_index(mirror, home):
    for number in range(5):
        if number == 2:
            other = clone(home)
            record(other)
        story = record(home)
        if number < 4:
            mirror.push(with_private=True)
    with Writer(home) as writer:
        private = next(writer.reader.rows(27, 28))[4].decode()
    erase(home, story)
    mirror.push(with_private=True)
    with suppress(Refusal):
        mirror.push(other)
    assert mirror.reports()[0].ok
    found = {}
    with mirror.connect() as admin:
        admin.execute("SET search_path = term_mcp; SET session_replication_role = replica")
        admin.execute("CREATE TEMP TABLE kept (ledger uuid, idx bigint, private text)")
        admin.execute("INSERT INTO kept SELECT id, 27, %s FROM ledgers", (private,))
        for edit in EDITS:
            with admin.transaction(force_rollback=True):
                admin.execute(edit)
                found[edit] = audit(admin, mirrored_ledgers(admin)[0]).report.index
    assert found == EDITS


def test_a_signed_run_without_its_approval_fails(mirror, home):
    with Writer(home) as writer:
        plan = writer.transact(lambda t: samples.add_plan(t, writer.id, "rm a", "ask")).plan
        start = RunStarted(channel="cli", engine=writer.id, sandbox="full", backend="bubblewrap")
        writer.transact(lambda t: t.append(plan.id, plan.length, [(start, Act(actor="me"))]))
    mirror.push()
    (report,) = mirror.reports()
    assert report.index == 6 and "not a legal step" in report.error


def test_a_fork_sent_past_the_client_fails_and_leaves_the_past_proven(mirror, home):
    record(home)
    mirror.push()
    (ledger,) = mirror.ledgers()
    record(home)
    note = signing.signer_for(Home(home), ledger.origin).sign(13, bytes(32))
    with mirror.connect("alice") as alice, Writer(home) as writer:
        alice.execute("SELECT term_mcp.add_checkpoint(%s, %s)", (ledger.id, note))
        for index, _, stored, public, _ in writer.reader.rows(7, 13):
            row = (ledger.id, index, stored, public.decode())
            alice.execute("INSERT INTO term_mcp.events VALUES (%s, %s, %s, %s)", row)
    assert [(report.ok, report.signed) for report in mirror.reports()] == [(False, 7)]


@pytest.mark.parametrize("at", [None, 1000])
def test_the_mirror_folds_to_the_same_stories_as_the_ledger(mirror, home, at):
    first = record(home)
    with Writer(home) as writer:
        waiting = writer.transact(lambda t: samples.add_plan(t, writer.id, "rm a", "ask"))
    for _ in range(3):
        record(home, runs=150)
        mirror.push(with_private=True)
    with Writer(home) as writer:
        writer.transact(lambda t: t.act(waiting.plan.id, c.Cancel(samples.PERSON)))
    erase(home, first)
    mirror.push(with_private=True)
    with open_replay(home) as local, snapshot(mirror.url("auditor")) as connection:
        mirrored = audit(connection, mirror.ledgers()[0])
        assert mirrored.report == local.report
        assert list(mirrored.stories(Filters(), at=at)) == list(local.stories(Filters(), at=at))


def test_the_view_has_bytes_and_names_hosts_only_with_private_bodies(mirror, home):
    with Writer(home) as writer:
        writer.transact(lambda t: samples.add_connected_run(t, writer.id))
    query = "SELECT connections, sent_bytes, destinations::json -> 0 ->> 'host' FROM term_mcp.runs"
    mirror.push()
    assert mirror.sql(query, role="auditor") == [(3, 114_000, None)]
    mirror.push(with_private=True)
    assert mirror.sql(query, role="auditor") == [(3, 114_000, "files.example.org")]


def test_the_view_has_a_row_for_each_run(mirror, home):
    command = "printf '\\u0000' é"
    changes = Changes(created=("a",), counts=(1, 0, 0))
    with Writer(home) as writer:

        def work(t):
            samples.add_plan(t, writer.id, "sudo ls", "block")
            samples.add_run(t, writer.id, f"{command}\0", changes=changes)
            return t.apply(samples.add_plan(t, writer.id), samples.start(writer.id))

        started_ms = writer.transact(work).plan.start.at_ms
        mirror.push(with_private=True)
    query = (
        "SELECT status, exit_code, files_changed, kind, approved_through, command, workspace, "
        "machine, extract(epoch FROM started_at) * 1000 FROM term_mcp.runs ORDER BY status"
    )
    rest = (samples.WORKSPACE, "alice", started_ms)
    assert mirror.sql(query, role="auditor") == [
        ("running", None, None, "read", None, "ls", *rest),
        ("succeeded", 0, 1, "write", "cli", f"{command}\ufffd", *rest),
    ]
    record(home)
    mirror.push()
    rows = mirror.sql(query, role="auditor")
    assert rows[0][0] == "lost" and sum(row[5] is None for row in rows) == 1
