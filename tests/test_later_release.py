"""This release on a ledger that a later one has written to."""

import io
import json
import shutil
from contextlib import closing

import pytest

from ledger.config.policy_file import OperatorPolicy
from ledger.engine import answers
from ledger.errors import LedgerDamaged, Refusal
from ledger.format import codec
from ledger.format.bodies import Private
from ledger.format.events import LEDGER_STREAM, FeaturesRequired
from ledger.plan import actions as c
from ledger.store.reader import Reader, reading
from ledger.store.writer import Writer
from ledger.upkeep import deletion
from ledger.upkeep.backup import back_up
from projections.display.narrative import steps
from projections.display.plan_json import plan_record
from projections.exports.bundle_check import check_bundle
from projections.query.filters import Filters
from projections.query.history import History
from projections.query.policy_replay import PolicyReplay
from projections.query.replay import open_replay
from projections.receipts.proven import prove_plan
from projections.verification import verifier
from projections.verification.verifier import verify_ledger
from tests import later_release
from tests.later_release import FEATURE, NOT_A_PLAN, TEXT, WITH_RECEIPT, annotate, append
from tests.ledger import samples
from tests.ledger.samples import PERSON
from tests.ledger.upkeep.test_deletion import holders
from tests.projections.audited import approve, sql
from tests.projections.exports import stranger
from tests.projections.exports.samples import FORMATS, checked, exported, key_of, parsed
from tests.support import eventually, term_mcp
from tests.transport.mcp.harness import Stdio, story


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    home = tmp_path_factory.mktemp("later") / "home"
    return home, later_release.write(home)


@pytest.fixture
def plans(home, original):
    shutil.copytree(original[0], home)
    return original[1]


def ids(plans, names):
    return {plans[name] for name in names}


def test_it_verifies_and_what_is_unknown_is_reported(home, plans, monkeypatch):
    report = verify_ledger(home)
    assert report.ok, report.error
    assert report.unknown == {
        "plan.starred.v1": 6,
        **dict.fromkeys(("dream.dreamt.v1", "dream.recalled.v1"), 2),
        **dict.fromkeys(("intent.stated.v1", "plan.drafted.v1", "policy.decided.v1"), 1),
        **dict.fromkeys(("run.finished.v1", "run.migrated.v1", "run.disputed.v1"), 1),
        "plan.erased.v1": 1,
    }
    # Every stream is then taken up in its middle.
    monkeypatch.setattr(verifier, "RANGE_EVENTS", 1)
    monkeypatch.setattr(verifier.TreeCheck, "add", lambda *_: True)
    assert verify_ledger(home) == report


@pytest.mark.parametrize("share_safe", [False, True])
def test_both_verifiers_accept_its_bundles_with_the_same_receipts(home, plans, share_safe):
    key, due = str(key_of(home)), ids(plans, WITH_RECEIPT)
    assert {r["id"] for r in parsed(exported(home, "receipts", share_safe))} == due
    for plan_id in (None, *ids(plans, set(plans) - {NOT_A_PLAN})):
        bundle = exported(home, "bundle", share_safe, plan=plan_id)
        report, (is_complete, receipts) = checked(bundle, home), stranger.verify(bundle, key)
        assert report.ok, report.error
        assert report.complete == is_complete == (plan_id is None)
        assert {r["id"] for r in receipts} == (due & {plan_id} if plan_id else due)


def test_every_export_and_query_has_every_plan(home, plans):
    expected = ids(plans, set(plans) - {NOT_A_PLAN})
    for form in set(FORMATS) - {"receipts"}:
        text = exported(home, form).decode()
        assert [name for name in expected if name[:8] not in text] == []
    with reading(home) as reader, open_replay(home) as replay:
        replayed = list(replay.stories(Filters()))
        assert replayed == list(History(reader).plans(Filters()))
        assert {found.plan.id for found in replayed} == expected
        assert replay.tally(Filters()) == replay.tally(Filters(since_ms=0))
        again = PolicyReplay(replay, OperatorPolicy())
        for found in replayed:
            assert plan_record(found) and len(steps(found)) == len(found.events)
            again.differences(found)
            if found.plan.id in ids(plans, WITH_RECEIPT):
                assert prove_plan(reader, found.plan.id).receipt().status == "succeeded"
            else:
                with pytest.raises(Refusal, match="newer"):
                    prove_plan(reader, found.plan.id).receipt()
        assert again.counts.judged == 3


def test_the_commands_read_it_and_add_to_it(plans, workspace):
    for command in (["run", "pwd"], ["show", plans["restricting field"]], ["ledger", "replay"]):
        done = term_mcp(*command)
        assert done.returncode == 0, done.stderr
    assert "newer term-mcp" in done.stdout


def test_a_plan_with_a_restricting_field_is_not_started(home, plans):
    with Writer(home) as writer, pytest.raises(Refusal, match="newer"):
        writer.transact(lambda t: t.act(plans["restricting field"], samples.start(writer.id)))


def test_an_erasure_takes_annotations_too_and_refuses_what_it_does_not_know(home, plans):
    with Writer(home) as writer:
        assert not deletion.erase_from_files(home, plans["annotated"], PERSON).unfinished
        assert [e.private for e in writer.reader.stream(plans["annotated"])[:-1]] == [None] * 8
        with pytest.raises(Refusal, match="newer"):
            deletion.erase_from_files(home, plans["new type after the end"], PERSON)
    assert verify_ledger(home).ok and checked(exported(home, "bundle"), home).ok
    annotate(home, plans["annotated"])
    assert "nothing may annotate an erased plan" in verify_ledger(home).error


def test_erase_makes_no_claim_about_a_table_that_it_does_not_know(home, plans):
    sql(home, f"CREATE TABLE dreams AS SELECT '{TEXT}'")
    done = term_mcp("ledger", "erase", plans["annotated"], "--yes")
    assert done.returncode == 1 and "dreams" in done.stderr and "no longer" not in done.stdout


def test_a_feature_required_of_writers_leaves_only_reading_and_ending_runs(home, tmp_path):
    with Writer(home) as writer:
        closed = writer.transact(lambda t: samples.add_run(t, writer.id, "echo hunter2")).plan
        running = writer.transact(
            lambda t: t.apply(samples.add_plan(t, writer.id), samples.start(writer.id))
        ).plan
        append(home, LEDGER_STREAM, "features.required.v1", requires=FEATURE)
        with Writer(home) as other:
            for attempt in (
                lambda: writer.transact(lambda t: samples.add_plan(t, writer.id)),
                lambda: other.transact(lambda t: t.act(running.id, c.Cancel(PERSON))),
                lambda: deletion.erase_from_files(home, closed.id, PERSON),
                lambda: deletion.prune_from_files(home, closed.end.at_ms + 1, PERSON, print),
                lambda: back_up(home, tmp_path / "copy", lambda *_: None),
            ):
                with pytest.raises(Refusal, match="time_travel"):
                    attempt()
        for action in (c.Cancel(PERSON), samples.finish(writer.id, status="cancelled")):
            writer.transact(lambda t, action=action: t.act(running.id, action))
    assert holders(home, "hunter2") and not (tmp_path / "copy").exists()
    assert [r["status"] for r in parsed(exported(home, "receipts"))] == ["succeeded", "cancelled"]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [("run.halted.v1", {}), ("run.cancel_requested.v1", {"channel": "websocket"})],
)
def test_an_owner_stops_its_run_and_records_the_outcome(home, workspace, kind, fields):
    with closing(Stdio(APPROVAL_MODE="trusted", COMMAND_TIMEOUT=120)) as client:
        plan_id = client.fields("run", command="sleep 100", wait_seconds=0)["plan_id"]
        eventually(lambda: story(plan_id).plan.start and not verify_ledger(home).unsigned)
        append(home, plan_id, kind, later_release.ACT, **fields)
        assert eventually(lambda: story(plan_id).plan.end).status == "cancelled"
    assert verify_ledger(home).ok


def test_an_annotation_neither_lifts_a_pause_nor_ends_a_grant(home):
    with Writer(home) as writer:

        def begin(t):
            asked = approve(t, samples.add_plan(t, writer.id, "make", "ask"), remember_ms=60_000)
            return t.apply(t.apply(asked, samples.start(writer.id)), c.Pause(PERSON)).plan.id

        plan_id = writer.transact(begin)
        (grant,) = History(writer.reader).grants(0)
        for stream in (plan_id, grant.created.stream):
            annotate(home, stream)
        assert History(writer.reader).grants(0)[0].created == grant.created
        resume = c.Resume(samples.AGENT, only_own_pause=True)
        with pytest.raises(Refusal, match="Someone else paused"):
            writer.transact(lambda t: answers.record(t, plan_id, resume))


def test_a_receipt_that_cannot_be_recomputed_is_never_accepted(home, plans):
    lines = exported(home, "bundle", plan=plans["new class"]).splitlines(keepends=True)
    receipt = exported(home, "receipts").splitlines()[0]
    forged = b"".join([*lines[:-1], b'{"receipt":%s}\n' % receipt, lines[-1]])
    assert "Upgrade" in check_bundle(io.BytesIO(forged), key_of(home)).error


@pytest.mark.parametrize(
    "fields",
    [{"channel": "Free text"}, {"channel": "cli\n"}, {"channel": 7}, {"requires": "x"}, {}],
    ids=repr,
)
def test_a_malformed_event_does_not_pass_for_a_new_one(fields):
    envelope = {"type": "run.paused.v1", "index": 1, "at_ms": 1, "stream": "s", "seq": 1}
    with pytest.raises(LedgerDamaged, match="malformed"):
        codec.decode_public(json.dumps({**envelope, "private": "", **fields}).encode())


def test_a_plan_announces_each_known_feature_once(home, monkeypatch):
    monkeypatch.setattr(codec, "FEATURES", frozenset(FEATURE))
    required = [(FeaturesRequired(requires=tuple(FEATURE)), Private())]
    with Writer(home) as writer:
        writer.transact(lambda t: t.extend(LEDGER_STREAM, required))
        plan_id = later_release.add_run_with_feature(writer)
    with closing(Reader.open(home)) as reader:
        names = [codec.type_name(event.public) for event in reader.stream(plan_id)]
        assert prove_plan(reader, plan_id).receipt().status == "succeeded"
    assert names[1:4] == ["plan.drafted.v1", "features.required.v1", "policy.decided.v1"]
    assert names.count("features.required.v1") == 1 and verify_ledger(home).unknown == {}
