from datetime import datetime

import pytest

from ledger.errors import BadInput, NotFound
from ledger.format.output import Changes, FolderChanges
from ledger.plan.actions import Approve
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from projections.display.times import duration_ms, moment_ms
from projections.query import index
from projections.query.filters import Filters, parse_filters
from projections.query.history import History
from tests.ledger.samples import PERSON, add_plan, add_run, propose

DAY_MS = 86_400_000
FIRST_DAY_MS = round(datetime(2026, 3, 1, 12).timestamp() * 1000)
EDITS = Changes(
    modified=("src/app.py",), folders=(FolderChanges("build", 9, 0, 0),), counts=(9, 1, 0)
)


@pytest.fixture
def history(home):
    """Four plans, a day apart."""
    now_ms = FIRST_DAY_MS
    with Writer(home, lambda: now_ms) as writer:
        for work in (
            lambda t: add_run(t, writer.id, "ls", why="Look around"),
            lambda t: add_run(t, writer.id, "make all", changes=EDITS),
            lambda t: add_plan(t, writer.id, "sudo ls", "block", workspace="/srv/other"),
            lambda t: add_plan(t, writer.id, "rm x", "ask"),
        ):
            writer.transact(work)
            now_ms += DAY_MS
    return History(Reader.open(home))


def commands(history, filters=None, **options):
    stories = history.plans(filters or Filters(), **options)
    return [story.private(story.plan.terms).command for story in stories]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ({}, ["ls", "make all", "sudo ls", "rm x"]),
        ({"since": "2026-03-03"}, ["sudo ls", "rm x"]),
        ({"until": "2026-03-02"}, ["ls", "make all"]),
        ({"until": "2026-03-02T12:00"}, ["ls"]),
        ({"workspace": "/srv/other/"}, ["sudo ls"]),
        ({"status": "Blocked, pending-approval"}, ["sudo ls", "rm x"]),
        ({"grep": "^ls|^rm"}, ["ls", "rm x"]),
        ({"grep": "around"}, ["ls"]),
        ({"path": "./src/app.py"}, ["make all"]),
        ({"path": "/srv/project/src"}, ["make all"]),
        ({"path": "*.py"}, ["make all"]),
        ({"path": "build/out.o"}, ["make all"]),
        ({"path": "src/app"}, []),
        ({"session": "zz"}, []),
    ],
)
def test_filters(history, typed, expected):
    assert commands(history, parse_filters(**typed)) == expected


def test_ids_by_their_beginnings(history):
    (story,) = history.queue(FIRST_DAY_MS)
    plan, approval_id = story.plan, story.plan.request.approval_id
    assert history.find_plan(plan.id[:8].upper()) == history.find_plan(approval_id[:8]) == story
    assert history.find_approval(approval_id[:8]) == (plan.id, approval_id)
    assert commands(history, Filters(plan=plan.id[:8])) == ["rm x"]
    assert commands(history, Filters(session=plan.intent.session_id)) == ["rm x"]
    for text in ("", "%", plan.intent.session_id):
        with pytest.raises(NotFound):
            history.find_plan(text)


def test_an_ambiguous_beginning_is_refused(home):
    with Writer(home) as writer:
        stories = writer.transact(lambda t: [add_run(t, writer.id) for _ in range(17)])
    digits = [story.plan.id[0] for story in stories]
    with pytest.raises(BadInput, match="More than one"):
        History(Reader.open(home)).find_plan(max(digits, key=digits.count))


def test_paging_across_batches_misses_nothing(home, monkeypatch):
    monkeypatch.setattr(index, "_BATCH_EVENTS", 97)
    names = [f"ls {number}" for number in range(300)]
    with Writer(home) as writer:
        stories = writer.transact(lambda t: [add_run(t, writer.id, name) for name in names])
    history = History(Reader.open(home))
    assert commands(history, Filters(statuses=("succeeded",))) == names
    beyond = stories[200].events[0].public.index
    assert commands(history, newest_first=True, beyond_index=beyond) == names[199::-1]
    assert sum(count for _, _, count in history.activity(0)) == 300


def test_the_index_follows_a_plan_that_it_has_seen(history, home):
    (story,) = history.queue(FIRST_DAY_MS)
    with Writer(home, lambda: story.plan.request.at_ms) as writer:
        writer.transact(
            lambda t: t.act(story.plan.id, Approve(PERSON, story.plan.request.approval_id))
        )
    assert history.queue(FIRST_DAY_MS) == []
    statuses = sorted(status for _, status, _ in history.activity(0))
    assert statuses == ["approved", "blocked", "succeeded", "succeeded"]


def test_a_lost_garbled_or_foreign_index_changes_no_answer(history, home, tmp_path):
    expected = commands(history)
    with Writer(tmp_path / "other") as writer:
        writer.transact(lambda t: add_run(t, writer.id, "pwd"))
    assert commands(History(Reader.open(tmp_path / "other"))) == ["pwd"]
    path = home / "projections.db"
    assert b"make" not in path.read_bytes() and b"/srv" not in path.read_bytes()
    for content in (b"", b"junk" * 4096, (tmp_path / "other" / path.name).read_bytes()):
        path.write_bytes(content)
        assert commands(history) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2h", datetime(2026, 3, 10, 10, 30)),
        ("1h 30m ago", datetime(2026, 3, 10, 11, 0)),
        ("Yesterday", datetime(2026, 3, 9)),
        ("2026-01-31", datetime(2026, 1, 31)),
        ("2026-01-31 09:30", datetime(2026, 1, 31, 9, 30)),
        ("2026-01-31T09:30:00Z", datetime.fromisoformat("2026-01-31T10:30:00+01:00")),
    ],
)
def test_times_as_people_type_them(text, expected):
    assert moment_ms(text, datetime(2026, 3, 10, 12, 30)) == expected.timestamp() * 1000


@pytest.mark.parametrize("text", ["01/02/2026", "2", "2 fortnights", "2026-13-01", "-1h"])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(BadInput, match="not a time"):
        moment_ms(text, datetime.now())
    with pytest.raises(BadInput, match="not a duration"):
        duration_ms(text)


@pytest.mark.parametrize("typed", [{"grep": "foo("}, {"status": "done"}])
def test_a_bad_filter_names_the_fix(typed):
    with pytest.raises(BadInput, match=r"backslash|succeeded"):
        parse_filters(**typed)


def test_a_revision_does_not_hide_the_earlier_command(history, home):
    (story,) = history.queue(FIRST_DAY_MS)
    revision = propose("rm y", "ask", session_id=story.plan.intent.session_id, engine="engine")
    with Writer(home, lambda: story.plan.request.at_ms) as writer:
        writer.transact(lambda t: t.act(story.plan.id, revision))
    for pattern in ("rm x", "rm y"):
        assert commands(history, Filters(grep=pattern)) == ["rm y"]
