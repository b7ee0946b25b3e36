import csv
import io
import re
import shutil
import sqlite3
from contextlib import closing
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ledger.errors import LedgerDamaged
from ledger.format.codec import event_hash
from ledger.format.output import Changes
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from projections.exports import report_summary
from projections.exports.formats import write_export
from projections.exports.report_chart import MAX_BARS, ActivityBars, chart
from projections.exports.spreadsheet import PRIVATE_COLUMNS, as_text
from projections.query.filters import Filters
from projections.query.history import History
from projections.receipts.proven import prove_plan
from tests.ledger import samples
from tests.projections.exports.samples import (
    FORMATS,
    checked,
    exported,
    make_ledger,
    parsed,
    record,
)


@pytest.fixture
def plans(home):
    return make_ledger(home)


def rows(data):
    return {row["plan_id"]: row for row in csv.DictReader(io.StringIO(data.decode("utf-8-sig")))}


class Page(HTMLParser):
    def __init__(self, data):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(data.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def tamper(home, statement, *values):
    with closing(sqlite3.connect(home / "ledger.db", isolation_level=None)) as db:
        for trigger in ("events_never_change", "events_never_leave"):
            db.execute(f"DROP TRIGGER IF EXISTS {trigger}")
        db.execute(statement, values)


def test_receipts_tell_each_ending(home, plans):
    receipts = {receipt["id"]: receipt for receipt in parsed(exported(home, "receipts"))}
    assert set(vars(plans).values()) - set(receipts) == {plans.pending}
    for name, status, exit_code, approved, last_reason in (
        ("cut", "failed", 2, True, "Judged as read."),
        ("stopped", "cancelled", -15, True, "through cli: Too slow"),
        ("lost", "failed", None, True, "record the outcome."),
        ("denied", "failed", None, False, "through cli: Not today"),
        ("expired", "failed", None, False, "in time."),
        ("blocked", "failed", None, False, "Judged as never."),
    ):
        receipt = receipts[getattr(plans, name)]
        assert (receipt["status"], receipt["exit_code"]) == (status, exit_code)
        assert receipt["approved"] is approved
        assert receipt["policy"]["reasons"][-1].endswith(last_reason)
    assert receipts[plans.cut]["stdout"] == "né\n[... 999 bytes omitted ...]\nFAILED\n"
    assert receipts[plans.pruned]["stdout"] == "[PRUNED]"
    assert receipts[plans.erased]["sharing_redacted"] is True


def test_a_receipt_rebuilt_without_the_projections_is_identical(home, plans):
    def through_the_index():
        with closing(Reader.open(home)) as reader:
            stories = History(reader).plans(Filters())
            return [prove_plan(reader, s.plan.id).receipt() for s in stories if s.plan.end]

    receipts, files = through_the_index(), [exported(home, form) for form in FORMATS]
    (home / "projections.db").unlink()
    assert [exported(home, form) for form in FORMATS] == files
    assert through_the_index() == receipts
    assert [r.signature for r in receipts] == [r["signature"] for r in parsed(files[0])]


@pytest.mark.parametrize("fault", ["missing", "garbled", "newer"])
def test_nothing_is_exported_unless_the_checkpoint_file_agrees(home, plans, tmp_path, fault):
    if fault == "missing":
        (home / "checkpoint").unlink()
    elif fault == "garbled":
        (home / "checkpoint").write_text("not a note\n")
    else:
        later = shutil.copytree(home, tmp_path / "later")
        record(later, samples.add_run)
        shutil.copy(later / "checkpoint", home)
    for form in FORMATS:
        for plan in (None, plans.cut):
            with pytest.raises(LedgerDamaged):
                exported(home, form, plan=plan)


def test_one_plan_is_exported_without_reading_the_rest(home, plans):
    record(home, lambda t, engine: [samples.add_run(t, engine) for _ in range(200)])
    tamper(home, "DELETE FROM events WHERE idx BETWEEN 256 AND 1023")
    assert checked(exported(home, "bundle", plan=plans.cut), home).receipts == 1
    assert not (home / "projections.db").exists()
    assert exported(home, "receipts", plan=plans.cut, statuses=("succeeded",)) == b""


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE events SET public = replace(public, 'failed', 'succeeded') WHERE idx = ?",
        "UPDATE events SET private = private || ' ' WHERE idx = ?",
        "UPDATE events SET private = NULL WHERE idx = ?",
        "UPDATE events SET hash = zeroblob(32) WHERE idx = ?",
        "DELETE FROM events WHERE idx = ?",
        "UPDATE outputs SET stdout = x'6f6b' WHERE idx = ?",
        "DELETE FROM outputs WHERE idx = ?",
        "rechain",
    ],
)
def test_nothing_is_signed_from_a_ledger_that_was_changed(home, plans, statement):
    # Enough that the plan's tile is not among those that the checkpoint's root is rehashed from.
    record(home, lambda t, engine: [samples.add_run(t, engine) for _ in range(50)])
    with closing(Reader.open(home)) as reader:
        index = reader.story(plans.cut).plan.end.index
        head, later = reader.hash_at(index - 1), list(reader.rows(index, 256))
    if statement == "rechain":
        for at, _, _, public, _ in later:
            public = public.replace(b'"failed"', b'"succeeded"')
            head = event_hash(head, public)
            update = "UPDATE events SET public = ?, hash = ? WHERE idx = ?"
            tamper(home, update, public.decode(), head, at)
    else:
        tamper(home, statement, index)
    narrow = [(form, Filters(plan=plans.cut)) for form in ("receipts", "bundle")]
    for form, filters in [*((form, Filters()) for form in FORMATS), *narrow]:
        out = io.BytesIO()
        with pytest.raises(LedgerDamaged):
            write_export(home, out, form, filters)
        assert b'"signature"' not in out.getvalue()


def test_a_database_under_another_key_gets_no_signature(home, plans, tmp_path):
    make_ledger(tmp_path / "other")
    for name in ("ledger.db", "checkpoint"):
        (home / name).write_bytes((tmp_path / "other" / name).read_bytes())
    with pytest.raises(LedgerDamaged, match="not this ledger's key"):
        exported(home, "receipts")


def test_new_events_are_signed_first_except_on_a_read_only_copy(home, plans, monkeypatch):
    with Writer(home) as writer:
        new = writer.transact(lambda t: samples.add_run(t, writer.id)).plan.id
        with monkeypatch.context() as patch:
            patch.setattr("os.access", lambda *_: False)
            for form in FORMATS:
                out = io.BytesIO()
                assert write_export(home, out, form).unsigned_events == 6
                assert new[:8].encode() not in out.getvalue()
                assert write_export(home, out, form, Filters(plan=new)).plans == 0
        assert write_export(home, io.BytesIO(), "receipts", Filters(plan=new)).plans == 1


def test_progress_only_moves_forward(home, monkeypatch):
    monkeypatch.setattr("projections.exports.bundle._PROGRESS_EVENTS", 10)
    record(home, lambda t, engine: [samples.add_run(t, engine) for _ in range(20)])
    for filters in (Filters(), Filters(statuses=("succeeded",))):
        seen = []
        report = lambda done, total, seen=seen: seen.append(done / total)  # noqa: E731
        write_export(home, io.BytesIO(), "bundle", filters, progress=report)
        assert seen == sorted(seen) and 0.9 < seen[-1] <= 1


def test_csv_has_a_row_for_every_plan(home, plans):
    table = rows(exported(home, "csv"))
    assert set(table) == set(vars(plans).values())
    wrote, denied = table[plans.wrote], table[plans.denied]
    assert (wrote["files_changed"], wrote["changed_paths"]) == ("9", "new.txt | a.py | build/")
    assert (denied["answer_channel"], denied["answered_by"]) == ("cli", samples.PERSON.actor)
    assert table[plans.stopped]["exit_code"] == "-15"
    assert table[plans.binary]["command"] == "cat caf\\xe9 café"
    assert (table[plans.erased]["erased"], table[plans.erased]["command"]) == ("true", "")
    assert table[plans.pending]["status"] == "pending_approval"
    public = {
        name: {column: cell for column, cell in row.items() if column not in PRIVATE_COLUMNS}
        for name, row in table.items()
    }
    assert rows(exported(home, "csv", share_safe=True)) == public


def test_no_cell_is_a_formula_under_either_list_separator(home):
    texts = ("=1+1", "+1", "-1", "@SUM(1)", " =1", "\t=1", "ls\n=1", "ls;=1", 'ls;"=1', 'a",=1')
    record(home, lambda t, engine: [samples.add_run(t, engine, text, why=text) for text in texts])
    text = exported(home, "csv").decode("utf-8-sig")
    assert len(text.splitlines()) == len(texts) + 1
    for separator in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    assert as_text("ls -l; rm -r x") == "ls -l; rm -r x"
    assert len(as_text("\0" * 100_000)) < 32_767


def test_the_report_tells_what_happened(home, plans):
    text = Page(exported(home, "html")).text
    for said in (
        "13Plans5Succeeded4Failed or stopped3Refused3Approved9File changes",
        "sudo reboot",
        "Denied by operator@example.invalid through cli: Not today",
        "Approved by a remembered approval",
        "new.txt/srv/project1",
        "build//srv/project7",
        "class read, erased",
    ):
        assert said in text
    assert "leaked" not in text


def test_in_the_report_text_stays_text_and_nothing_is_loaded(home):
    text = '</code></style><script>alert(1)</script><img src=x onerror="y">\u202e\x1b[2J'
    changes = Changes(created=(text,), counts=(1, 0, 0))

    def work(t, engine):
        samples.add_run(t, engine, text, changes=changes, why=text, workspace=f"/{text}")
        samples.add_plan(t, engine, text, "block")

    record(home, work)
    data = exported(home, "html", grep="<script>|<img")
    page = Page(data)
    assert not page.tags & {"script", "img", "link", "a", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert not re.search(rb"url\(|@import|\x1b|\xe2\x80\xae", data)
    assert '<img src=x onerror="y">\\u202e\\e[2J' in page.text


def test_the_report_bounds_its_tables_and_says_so(home, monkeypatch):
    for name in ("MAX_PLAN_ROWS", "MAX_LISTED_ROWS"):
        monkeypatch.setattr(report_summary, name, 5)

    def work(t, engine):
        for number in range(60):
            changes = Changes(modified=(f"file{number}", "hot"), counts=(0, 2, 0))
            samples.add_run(t, engine, f"edit-{number} {'x' * 20_000}", changes=changes)

    record(home, work)
    data = exported(home, "html")
    text = Page(data).text
    assert "The newest 5 of 60 plans" in text and "The newest 5 of 60 requests" in text
    assert "edit-55" in text and "edit-54" not in text and "more characters" in text
    assert "120 changes in 60 runs. The 50 paths" in text and "hot/srv/project60" in text
    assert len(data) < 60_000


@given(st.lists(st.integers(0, 12).flatmap(lambda n: st.integers(0, 10**n)), min_size=1))
def test_the_chart_counts_every_plan_in_few_bars(offsets):
    timeline = ActivityBars()
    for offset in offsets:
        timeline.add(1_800_000_000_000 + offset, "succeeded")
    drawn = chart(timeline)[1]
    assert sum(map(int, re.findall(r"(\d+) succeeded", drawn))) == len(offsets)
    assert drawn.count("<div title") <= MAX_BARS
    assert max(map(float, re.findall(r"height:([\d.]+)%", drawn))) <= 100
