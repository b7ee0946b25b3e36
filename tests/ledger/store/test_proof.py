"""No decision rests on a stored event that was edited, removed or filed under another name."""

from contextlib import closing, suppress

import pytest

from ledger.errors import LedgerDamaged
from ledger.plan.actions import Cancel
from ledger.store.writer import Writer
from tests.ledger import samples
from tests.projections.audited import approve, indexes, rechain, sql
from tests.projections.receipts.test_proven import as_another_process, fit_digest, replace_in
from tests.support import term_mcp
from tests.transport.mcp.harness import Stdio, text_of


def other_command(home):
    drafted = indexes(home, "plan.drafted")[0]
    replace_in(home, drafted, "private", "touch a", "touch b")
    fit_digest(home, drafted)


def file_elsewhere(home, kind):
    sql(home, "UPDATE events SET stream = 'other' WHERE idx = ?", indexes(home, kind)[0])


def hide_cancel(home):
    file_elsewhere(home, "plan.cancelled")


def disguise_cancel(home):
    (index,) = indexes(home, "plan.cancelled")
    ((stream,),) = sql(home, "SELECT stream FROM events WHERE idx = ?", index)
    hide_cancel(home)
    replace_in(home, index, "public", stream.decode(), "other")


@pytest.mark.parametrize("is_signed", [True, False], ids=["signed", "unsigned"])
@pytest.mark.parametrize("is_rechained", [True, False], ids=["rechained", "plain"])
@pytest.mark.parametrize("edit", [other_command, hide_cancel, disguise_cancel])
def test_an_edited_plan_does_not_start(home, monkeypatch, edit, is_rechained, is_signed):
    def approved(transaction):
        return approve(transaction, samples.add_plan(transaction, writer.id, "touch a", "ask"))

    with suppress(LedgerDamaged), Writer(home) as writer, Writer(home) as starter:
        plan_id = writer.transact(approved).plan.id
        if edit is not other_command:
            writer.transact(lambda t: t.act(plan_id, Cancel(samples.PERSON, "No.")))
        writer.transact(lambda t: samples.add_run(t, writer.id))
        if is_signed:
            writer.sign()
        edit(home)
        if is_rechained:
            rechain(home)
        as_another_process(monkeypatch)
        with pytest.raises(LedgerDamaged):
            starter.transact(lambda t: t.act(plan_id, samples.start(starter.id)))
    assert indexes(home, "run.started", plan_id) == []


@pytest.mark.parametrize("prefix", [(), ("--prefix", "touch")])
def test_a_revoked_grant_cannot_be_brought_back(home, workspace, prefix):
    with closing(Stdio(APPROVAL_MODE="confirm")) as client:
        asked = client.fields("run", command="touch a", wait_seconds=0)
        term_mcp("approve", asked["approval_id"], "--remember", "1h", *prefix).check_returncode()
        assert client.fields("run", command="touch a")["status"] == "succeeded"
        (workspace / "a").unlink()
        (created,) = indexes(home, "grant.prefix_granted" if prefix else "grant.created")
        ((grant,),) = sql(home, "SELECT stream FROM events WHERE idx = ?", created)
        assert term_mcp("revoke", grant.decode()).returncode == 0
        file_elsewhere(home, "grant.revoked")
        assert "ledger verify" in text_of(client.tool("run", command="touch a"))
    assert not (workspace / "a").exists()
