"""No interface gives a receipt for a plan whose stored events were edited."""

import json
import sqlite3
from contextlib import closing, suppress

import pytest
from blake3 import blake3
from msgspec.structs import replace

from ledger.errors import LedgerDamaged, LedgerUnavailable, Problem
from ledger.format.checkpoint import parse_note
from ledger.store import written
from ledger.store.reader import reading
from ledger.store.writer import Writer
from projections.receipts.audit_log import AuditFile
from projections.receipts.proven import prove_plan, receipt_of
from projections.verification.verifier import verify_ledger
from tests.ledger import samples
from tests.projections.audited import indexes, rechain, sql
from tests.projections.exports.samples import exported
from tests.support import eventually, term_mcp
from tests.transport.mcp.harness import Stdio, text_of


def replace_in(home, index, column, old, new):
    query = f"UPDATE events SET {column} = replace({column}, ?, ?) WHERE idx = ?"
    sql(home, query, old, new, index)


def public(home, end):
    replace_in(home, end, "public", '"failed"', '"succeeded"')


def private(home, end):
    replace_in(home, end, "private", '"exit_code":1', '"exit_code":0')


def output(home, end):
    sql(home, "UPDATE outputs SET stdout = ? WHERE idx = ?", b"passed\n", end)


def fit_digest(home, end):
    ((body, stored),) = sql(home, "SELECT private, public FROM events WHERE idx = ?", end)
    replace_in(home, end, "public", json.loads(stored)["private"], blake3(body).hexdigest())


def fit_output_digest(home, end):
    ((body,),) = sql(home, "SELECT private FROM events WHERE idx = ?", end)
    old = json.loads(body)["stdout"]["blake3"]
    replace_in(home, end, "private", old, blake3(b"passed\n").hexdigest())


def fit_chain(home, _):
    rechain(home)


def statement(text):
    return lambda home, end: sql(home, text, end)


EDITS = {
    "public body": [public],
    "public body and chain": [public, fit_chain],
    "private body": [private],
    "private body and digest": [private, fit_digest],
    "private body, digest and chain": [private, fit_digest, fit_chain],
    "output": [output],
    "output and all above it": [output, fit_output_digest, fit_digest, fit_chain],
    "earlier event and chain": [
        lambda home, end: replace_in(home, end - 1, "public", '"stdio"', '"cli"'),
        fit_chain,
    ],
    "hash": [statement("UPDATE events SET hash = zeroblob(32) WHERE idx = ?")],
    "private body removed": [statement("UPDATE events SET private = NULL WHERE idx = ?")],
    "output removed": [statement("DELETE FROM outputs WHERE idx = ?")],
    "event removed": [statement("DELETE FROM events WHERE idx = ? - 1")],
    "last event removed": [statement("DELETE FROM events WHERE idx = ?")],
    "event filed elsewhere": [statement("UPDATE events SET stream = 'other' WHERE idx = ?")],
}


def edit(home, name):
    end = indexes(home, "run.finished")[-1]
    for step in EDITS[name]:
        step(home, end)


def failed_run(transaction, engine):
    story = transaction.apply(samples.add_plan(transaction, engine), samples.start(engine))
    return transaction.apply(story, samples.finish(engine, b"FAILED\n", "failed", 1)).plan.id


def as_another_process(monkeypatch):
    monkeypatch.setattr(written, "_newer", set())
    monkeypatch.setattr(written, "_older", set())


def receipts_given(home, plan_id, log):
    """The names of the interfaces that gave one."""
    given = set()
    with suppress(Problem), reading(home) as reader:
        prove_plan(reader, plan_id)
        given.add("proof")
    for form in ("receipts", "bundle"):
        for share_safe in (False, True):
            for filters in ({}, {"plan": plan_id}):
                with suppress(Problem):
                    if b'"signature"' in exported(home, form, share_safe, **filters):
                        given.add(f"{form} {share_safe} {list(filters)}")
    log.catch_up()
    return given | ({"AUDIT_LOG"} if (home.parent / "audit.log").read_bytes() else set())


@pytest.fixture
def log(home):
    audit = AuditFile(home, samples.WORKSPACE, home.parent / "audit.log")
    audit.begin()
    return audit


@pytest.mark.parametrize("is_signed", [True, False], ids=["signed", "unsigned"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edited_plan_has_no_receipt(home, log, monkeypatch, name, is_signed):
    with suppress(LedgerDamaged), Writer(home) as writer:
        plan_id = writer.transact(lambda t: failed_run(t, writer.id))
        if is_signed:
            writer.sign()
        edit(home, name)
        given = receipts_given(home, plan_id, log)
        as_another_process(monkeypatch)
        given |= receipts_given(home, plan_id, log)
    # Nor once its writer has gone.
    assert given | receipts_given(home, plan_id, log) == set()
    assert not verify_ledger(home).ok


def test_without_an_edit_every_interface_gives_one(home, log, monkeypatch):
    with Writer(home) as writer:
        plan_id = writer.transact(lambda t: failed_run(t, writer.id))
        as_another_process(monkeypatch)
        assert len(receipts_given(home, plan_id, log)) == 10


def test_a_process_needs_no_checkpoint_for_its_own_plan(home, monkeypatch):
    with Writer(home) as writer, reading(home) as reader:
        plan_id = writer.transact(lambda t: failed_run(t, writer.id))
        own = prove_plan(reader, plan_id).receipt()
        assert parse_note(reader.note())[0].size == 1
        as_another_process(monkeypatch)
        with monkeypatch.context() as read_only:
            read_only.setattr("os.access", lambda *_: False)
            with pytest.raises(LedgerUnavailable, match="no receipt until a checkpoint"):
                prove_plan(reader, plan_id).receipt()
        assert prove_plan(reader, plan_id).receipt() == own


@pytest.mark.anyio
async def test_an_unproven_story_gets_no_receipt(home):
    with suppress(LedgerDamaged), Writer(home) as writer, reading(home) as reader:
        story = writer.transact(lambda t: samples.add_run(t, writer.id))
        replace_in(home, indexes(home, "plan.drafted")[0], "public", "confirm", "inspect")
        edited = replace(reader.story(story.plan.id), output=story.output)
        with pytest.raises(LedgerDamaged, match="event 3"):
            await receipt_of(reader, story.plan.id, edited)
    assert edited.plan.terms.mode == "inspect"


def test_a_server_refuses_its_own_plan_once_it_is_edited(home, workspace):
    with closing(Stdio()) as client, closing(sqlite3.connect(":memory:")) as sound:
        plan_id = client.fields("run", command="cat README.md absent")["plan_id"]
        eventually(lambda: not verify_ledger(home).unsigned)
        with closing(sqlite3.connect(home / "ledger.db")) as db:
            db.backup(sound)
            for name in EDITS:
                edit(home, name)
                for tool, more in (("execute", {"wait_seconds": 0}), ("receipt", {})):
                    result = client.tool(tool, plan_id=plan_id, **more)
                    assert "signature" not in json.dumps(result), (name, tool)
                assert "error" in client.ask("resources/read", uri=f"ledger:///receipts/{plan_id}")
                if name == "public body":
                    event = f"Event {indexes(home, 'run.finished')[-1]} "
                    assert event in text_of(result)
                    shown = term_mcp("show", plan_id)
                    assert (shown.returncode, shown.stdout) == (1, "") and event in shown.stderr
                sound.backup(db)
        assert "signature" in json.dumps(client.tool("receipt", plan_id=plan_id))
        client.process.terminate()
        # The server's own work between calls may meet an edit too, and logs that.
        assert b"Traceback" not in client.process.stderr.read()


def test_no_tool_reports_an_edited_outcome(home, workspace):
    with closing(Stdio()) as first, closing(Stdio()) as second:
        plan_id = first.fields("run", command="cat README.md absent")["plan_id"]
        assert second.fields("run", plan_id=plan_id)["status"] == "failed"
        eventually(lambda: not verify_ledger(home).unsigned)
        edit(home, "public body")
        for client in (first, second):
            for tool in ("run", "execute", "cancel"):
                result = client.tool(tool, plan_id=plan_id)
                assert "succeeded" not in json.dumps(result) and "ledger verify" in text_of(result)
