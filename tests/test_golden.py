"""What an earlier release stored must open, whole, in this one."""

import json
import shutil
from contextlib import closing

import pytest

from ledger.format.codec import TYPES, type_name
from ledger.format.events import FEATURES, Unknown
from ledger.store.reader import Reader
from ledger.store.schema import has_piece_tables
from tests.golden import KEPT_FILES
from tests.support import ROOT, term_mcp

NEWEST = "ledger-0.2.0"


@pytest.fixture(autouse=True, params=sorted(ROOT.glob("fixtures/ledger-*")), ids=lambda p: p.name)
def golden(request, home):
    home.mkdir(mode=0o700)
    for name in KEPT_FILES:
        shutil.copy(request.param / name, home)
    return request.param


def stdout(*arguments):
    result = term_mcp(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_this_release_understands_every_event(home):
    with closing(Reader.open(home)) as reader:
        publics = [event.public for event in reader.events(0, reader.size())]
    assert len(publics) > 256 and not any(isinstance(public, Unknown) for public in publics)


def test_the_newest_has_every_type_and_feature(golden, home):
    with closing(Reader.open(home)) as reader:
        publics = [event.public for event in reader.events(0, reader.size())]
        has_pieces = has_piece_tables(reader.db)
    has_all_types = {type_name(public) for public in publics} == set(TYPES)
    has_all_features = {name for public in publics for name in public.requires} == set(FEATURES)
    assert (has_all_types, has_all_features, has_pieces) == (golden.name == NEWEST,) * 3


def test_it_verifies_and_replays():
    assert json.loads(stdout("ledger", "verify", "--json"))["unsigned"] == 0
    plans = [json.loads(line) for line in stdout("ledger", "replay", "--json").splitlines()]
    assert [plan["status"] for plan in plans[41:53]] == [
        *("succeeded", "succeeded", "failed", "cancelled", "lost", "blocked"),
        *("denied", "cancelled", "succeeded", "succeeded", "expired", "planned"),
    ]
    timeline = stdout("ledger", "replay")
    assert "cat café caf\\xe9" in timeline and "Use make clean" in timeline
    assert "erase-me" not in timeline


def test_its_receipts_are_the_same_to_the_byte(golden):
    assert stdout("export") == (golden / "receipts.jsonl").read_text()


def test_its_bundle_still_verifies(golden):
    assert "complete" in stdout("verify", golden / "bundle.jsonl").lower()


def test_it_takes_new_events_and_still_extends_its_checkpoint(golden, workspace):
    assert stdout("run", "cat README.md") == "# Sample\nhello\n"
    stdout("ledger", "verify", "--against", golden / "checkpoint")
    assert stdout("export").startswith((golden / "receipts.jsonl").read_text())
