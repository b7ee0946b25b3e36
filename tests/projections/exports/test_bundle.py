import io
import json
import random
import re

import pytest
from msgspec.structs import replace

from ledger.errors import LedgerDamaged, NotFound, Problem
from ledger.format import events as e
from ledger.format import merkle
from ledger.format.bodies import Act, Private
from ledger.format.checkpoint import Signer, to_base64
from ledger.format.codec import ZERO_HASH, event_hash, seal
from ledger.ids import new_id
from ledger.store.writer import Writer
from ledger.upkeep import deletion
from projections import strict_json
from projections.exports import bundle
from projections.exports.bundle_check import check_bundle
from tests.ledger import samples
from tests.projections.exports import stranger
from tests.projections.exports.samples import (
    checked,
    exported,
    joined,
    key_of,
    make_ledger,
    parsed,
    record,
)

SIGNER = Signer("term-mcp/" + "0" * 32, bytes(32))


@pytest.fixture
def plans(home):
    return make_ledger(home)


@pytest.fixture(params=["whole", "whole share-safe", "selection", "selection share-safe"])
def data(request, home, plans):
    statuses = ("succeeded", "denied") if "selection" in request.param else ()
    return exported(home, "bundle", "share-safe" in request.param, statuses=statuses)


def rejected(data, key):
    """The fault that we name. The stranger must find one too."""
    report = check_bundle(io.BytesIO(data), key)
    assert not report.ok and report.error and not report.complete
    with pytest.raises(Exception):  # noqa: B017
        stranger.verify(data, str(key))
    return report


def recounted(lines):
    return joined([*lines[:-1], {"end": {"events": sum("index" in line for line in lines)}}])


def signed_by_its_holder(entries, edit=lambda public: public):
    """A bundle whose chain and signature are sound, whatever its (stream, seq, public) say."""
    created = ("ledger", 0, e.LedgerCreated(format=1, key=str(SIGNER.key)))
    lines, hashes = [], [ZERO_HASH]
    for index, (stream, seq, public) in enumerate([created, *entries]):
        text = edit(seal((public, Private()), index, 1000, stream, seq)[1])
        lines.append({"index": index, "prev": hashes[-1].hex(), "public": text.decode()})
        hashes.append(event_hash(hashes[-1], text))
    leaves = hashes[1:]
    proof = merkle.inclusion_proof(
        index, len(leaves), lambda level, at: merkle.root_of(leaves[at << level : at + 1 << level])
    )
    lines[-1]["proof"] = list(map(to_base64, proof))
    note = SIGNER.sign(len(leaves), merkle.root_of(leaves))
    header = {"format": "term-mcp-bundle/1", "key": str(SIGNER.key), "checkpoint": note}
    return recounted([header, *lines, {}])


def planned(verdict):
    name, proposal = new_id(), samples.propose("ls", verdict, session_id=new_id(), engine=new_id())
    intent = e.IntentStated(session_id=proposal.session_id, channel="stdio")
    publics = (intent, replace(proposal.terms, version=1), proposal.decision)
    return name, [(name, seq, public) for seq, public in enumerate(publics)]


def test_a_whole_bundle_is_complete(home, plans):
    report = checked(exported(home, "bundle"), home)
    assert report.ok and report.complete and not report.share_safe and not report.hmac_checked
    assert (report.plans, report.receipts, report.unfinished_plans) == (13, 12, 1)
    assert report.events == report.checkpoint_size


def test_a_selection_holds_whole_plans_with_one_proof_a_run(home, plans):
    data = exported(home, "bundle", plan=plans.binary[:8])
    events = [line for line in parsed(data) if "index" in line]
    assert {json.loads(line["public"])["stream"] for line in events} == {plans.binary}
    assert ["proof" in line for line in events] == [False, False, False, True, True]
    report = checked(data, home)
    assert (report.ok, report.complete, report.plans, report.receipts) == (True, False, 1, 1)


def test_filters_that_match_nothing_give_an_empty_selection(home, plans):
    report = checked(exported(home, "bundle", grep="no such command"), home)
    assert (report.ok, report.complete, report.events) == (True, False, 0)
    with pytest.raises(NotFound, match="No plan"):
        exported(home, "bundle", plan="zzz")


def test_a_ledger_of_many_tiles_proves_any_plan(home):
    stories = record(home, lambda t, engine: [samples.add_run(t, engine) for _ in range(220)])
    for story in stories[::7]:
        assert checked(exported(home, "bundle", plan=story.plan.id), home).receipts == 1
    assert checked(exported(home, "bundle", statuses=("succeeded",)), home).receipts == 220


def test_plans_that_wait_on_disk_give_the_same_bundle_and_verdict(home, plans, monkeypatch):
    data = exported(home, "bundle")
    report = checked(data, home)
    monkeypatch.setattr("projections.exports.open_plans.PLANS_IN_MEMORY", 0)
    assert exported(home, "bundle") == data and checked(data, home) == report


def test_another_ledgers_key_is_not_trusted_even_if_the_bundle_names_it(home, plans):
    lines = parsed(exported(home, "bundle"))
    assert "--key" in rejected(joined(lines), SIGNER.key).error
    lines[0]["key"] = str(SIGNER.key)
    assert "signed by another key" in rejected(joined(lines), SIGNER.key).error


def test_a_changed_byte_is_caught_anywhere_but_in_an_hmac(home, data):
    key, chance = key_of(home), random.Random(1)
    unchecked = {
        at
        for match in re.finditer(rb'"signature":"([0-9a-f]{64})"', data)
        for at in range(*match.span(1))
    }
    header_and_end = [*range(0, data.index(b"\n"), 5), *range(len(data) - 22, len(data) - 1)]
    for at in {*header_and_end, *chance.sample(range(len(data) - 1), 200)} - unchecked:
        damaged = bytearray(data)
        damaged[at] ^= 1 << chance.randrange(8)
        # A JSON escape may be written in either case.
        is_same_text = damaged.lower() == data.lower() and b"\\u" in data[at - 5 : at]
        if not is_same_text:
            rejected(bytes(damaged), key)


def test_a_deleted_repeated_or_swapped_line_is_caught(home, data):
    key, lines = key_of(home), parsed(data)
    for at in range(1, len(lines) - 1):
        before, line, after = lines[:at], lines[at], lines[at + 1 :]
        rejected(joined(before + after), key)
        rejected(recounted([*before, line, line, *after]), key)
        rejected(joined([*before, after[0], line, *after[1:]]), key)
        if line.get("index") == 0 or "proof" in line:
            # What is left may be a true selection, but never passes for the whole.
            assert not checked(recounted(before + after), home).complete
        else:
            rejected(recounted(before + after), key)


def test_a_cut_tail_is_caught(home, data):
    key, lines = key_of(home), parsed(data)
    for at in range(1, len(lines) - 1):
        assert "cut short" in rejected(joined(lines[:at]), key).error
        report = check_bundle(io.BytesIO(recounted([*lines[:at], {}])), key)
        assert not report.complete
        assert not report.ok or at == 1 or any("proof" in line for line in lines[at - 2 : at])


def test_a_rechained_history_is_caught(home, plans):
    lines = parsed(exported(home, "bundle", share_safe=True))
    head = ZERO_HASH
    for line in lines:
        if "index" in line:
            line["prev"], line["public"] = (
                head.hex(),
                line["public"].replace('"cli"', '"console"', 1),
            )
            line["public"] = line["public"].replace('["console","console"', '["cli","console"')
            head = event_hash(head, line["public"].encode())
    assert "do not lead to the checkpoint" in rejected(joined(lines), key_of(home)).error


def test_the_changed_event_is_named(home, plans):
    lines = parsed(exported(home, "bundle"))
    lines[2]["public"] = lines[2]["public"].replace('"1.0"', '"1.1"')
    assert rejected(joined(lines), key_of(home)).index == 1


def test_a_forged_type_is_not_mistaken_for_a_newer_release(home, plans):
    forged = exported(home, "bundle").replace(b"approval.denied", b"approval.waived")
    assert "chain is broken" in rejected(forged, key_of(home)).error


def test_an_older_checkpoint_does_not_cover_newer_events(home, plans):
    older = parsed(exported(home, "bundle"))[0]
    record(home, samples.add_run)
    report = rejected(joined([older, *parsed(exported(home, "bundle"))[1:]]), key_of(home))
    assert "beyond the checkpoint" in report.error


def test_each_field_of_a_receipt_is_recomputed(home, data):
    key, lines = key_of(home), parsed(data)
    receipt = next(line["receipt"] for line in lines if "receipt" in line)
    other = {"mode": "trusted", "risk": "high", "status": "failed", "command_sha256": "0" * 64}
    for holder in (receipt, receipt["policy"]):
        for name, value in list(holder.items()):
            if name in ("signature", "policy", "schema_version"):
                continue
            changed = {bool: not value, str: f"{value}x", list: ["x"]}.get(type(value), 7)
            holder[name] = other.get(name, changed)
            assert re.search("differs from|was changed", rejected(joined(lines), key).error)
            holder[name] = value


@pytest.mark.parametrize(
    ("plan", "change", "fault"),
    [
        ("cut", {"stdout": ""}, "was changed"),
        ("cut", {"stdout": "né\n[... 111 bytes omitted ...]\nFAILED\n"}, "`stdout`"),
        ("cut", {"stdout": "[PRUNED]", "stderr": "[PRUNED]"}, "with no pruning"),
        ("binary", {"stdout": "caf\ufffd!"}, "`stdout`"),
        ("silent", {"stdout": "All tests passed"}, "`stdout`"),
    ],
)
def test_missing_or_changed_output_is_caught(home, plans, plan, change, fault):
    lines = parsed(exported(home, "bundle"))
    for line in lines:
        if line.get("receipt", {}).get("id") == getattr(plans, plan):
            line["receipt"].update(change)
    assert fault in rejected(joined(lines), key_of(home)).error


def test_no_private_body_can_be_dropped_alone(home, plans):
    key, lines = key_of(home), parsed(exported(home, "bundle"))
    for line in lines:
        if private := line.pop("private", None):
            rejected(joined(lines), key)
            line["private"] = private


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda data: data + b'{"end":{"events":0}}\n', "follows the end line"),
        (lambda data: data[:-1] + b" {}\n", "trailing"),
        (lambda data: data.replace(b'{"index":1,', b'{"index":0,"index":1,'), "twice"),
        (lambda data: data.replace(b'{"allowed":', b'{"allowed":false,"allowed":'), "twice"),
        (lambda data: data.replace(b'{"end":', b'{"end":{"events":1},"\\u0065nd":'), "twice"),
        (lambda data: data.replace(b'{"index":1,', b'{"index":1,"note":"x",'), "unknown field"),
        (lambda data: data.replace(b'{"end":', b'{"end":' + b"[" * 100_000), "nested|not JSON"),
        (lambda data: data.replace(b"bundle/1", b"bundle/2"), "Upgrade"),
        (lambda data: data.decode().encode("utf-16"), "UTF-8"),
        (lambda data: json.dumps(parsed(data), indent=2).encode(), "one JSON object a line"),
        (lambda data: b"\n", "empty"),
    ],
)
def test_a_malformed_bundle_gets_its_cause(home, plans, edit, fault):
    assert re.search(fault, rejected(edit(exported(home, "bundle")), key_of(home)).error)


def test_a_bundle_survives_windows_and_another_json_writer(home, data):
    lines = (json.dumps(line, sort_keys=True).encode() for line in parsed(data))
    resaved = b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines)
    assert checked(resaved, home) == checked(data, home) and checked(data, home).ok


def test_a_line_past_the_limit_is_neither_read_nor_written(home, plans, monkeypatch):
    record(home, lambda t, engine: samples.add_run(t, engine, stdout=b"x" * 5000))
    data = exported(home, "bundle")
    for module in (strict_json, bundle):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 4096)
    assert "over the limit" in checked(data, home).error
    with pytest.raises(Problem, match="--share-safe"):
        exported(home, "bundle")


def test_a_signed_history_must_still_be_legal():
    name, asked = planned("ask")
    started = e.RunStarted(channel="stdio", engine=new_id(), sandbox="full", backend="bubblewrap")
    assert check_bundle(io.BytesIO(signed_by_its_holder(asked)), SIGNER.key).ok
    report = rejected(signed_by_its_holder([*asked, (name, 3, started)]), SIGNER.key)
    assert report.index == 4 and "cannot follow" in report.error
    assert "not whole" in rejected(signed_by_its_holder(asked[1:]), SIGNER.key).error
    assert (
        "receipt is missing"
        in rejected(signed_by_its_holder(planned("block")[1]), SIGNER.key).error
    )
    twice = signed_by_its_holder(
        asked, lambda p: p.replace(b'"verdict"', b'"verdict":"run","verdict"')
    )
    assert "twice" in rejected(twice, SIGNER.key).error


def test_streams_outside_plans_are_gapless_and_begin_once():
    name, asked = planned("run")
    opened, read = (name, 0, e.SessionOpened(channel="cli")), e.ReceiptRead(plan_id=name)
    for entries, is_legal in (
        ([opened, (name, 1, read)], True),
        ([opened, (name, 2, read)], False),
        ([(name, 0, read)], False),
        ([opened, opened], False),
        ([opened, *asked], False),
    ):
        assert check_bundle(io.BytesIO(signed_by_its_holder(entries)), SIGNER.key).ok == is_legal


def test_events_of_a_later_release_are_proven_and_reported(home):
    class Noted(e.Public[Act], frozen=True, kw_only=True, tag="plan.noted.v9"):
        pass

    def work(t, engine):
        closed, cleared = samples.add_run(t, engine).plan, samples.add_plan(t, engine).plan
        for stream, seq in ((closed.id, closed.length), (cleared.id, 3), (new_id(), 0)):
            t.append(stream, seq, [(Noted(), Act(actor="later"))])

    record(home, work)
    report = checked(exported(home, "bundle"), home)
    assert (report.ok, report.complete, report.unknown_events) == (True, True, 3)


def test_an_erasure_that_is_not_signed_yet_stops_a_bundle_of_a_copy(home, plans, monkeypatch):
    with Writer(home) as writer:
        writer.transact(lambda t: deletion.erase(t, plans.cut, samples.PERSON))
        with monkeypatch.context() as patch:
            patch.setattr("os.access", lambda *_: False)
            for filters in ({}, {"plan": plans.cut}):
                with pytest.raises(LedgerDamaged, match="try again"):
                    exported(home, "bundle", **filters)
        assert checked(exported(home, "bundle"), home).complete
