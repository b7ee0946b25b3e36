import random
from contextlib import closing

import pytest

from ledger.engine import sessions
from ledger.errors import BadInput, LedgerDamaged
from ledger.format.merkle import TILE_SIZE
from ledger.plan import actions as c
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from ledger.upkeep import deletion
from projections.display.status import shown_status
from projections.query.filters import Filters
from projections.query.history import History
from projections.query.replay import Replay, open_replay
from projections.verification import verifier
from tests.ledger.samples import PERSON, add_plan, finish, start
from tests.projections import audited
from tests.projections.audited import Mirror, forge_unknown, indexes, sql

ALL = Filters()


@pytest.fixture
def plans(home):
    return audited.build(home, runs=100)


def looked_up(home, filters=ALL):
    with closing(Reader.open(home)) as reader:
        return list(History(reader).plans(filters))


def replayed(home, filters=ALL, **options):
    with open_replay(home) as replay:
        return list(replay.stories(filters, **options))


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        (ALL, 113),
        (Filters(statuses=("denied", "lost")), 2),
        (Filters(grep="^make"), 2),
        (Filters(grep="hunter2"), 0),
        (Filters(path="src"), 1),
    ],
)
def test_each_plan_comes_whole_and_in_the_order_asked(home, plans, filters, count):
    stories = replayed(home, filters)
    assert stories == looked_up(home, filters)
    with open_replay(home) as replay:
        assert len(stories) == replay.tally(filters).plans == count


@pytest.mark.parametrize("seed", range(3))
def test_plans_that_interleave_at_random(home, seed):
    chance, session, waiting = random.Random(seed), sessions.Session.mint(), []

    def step(t):
        if chance.random() < 0.35 or not waiting:
            waiting.append(add_plan(t, writer.id, session=session).plan.id)
            return
        plan = t.story(waiting.pop(chance.randrange(len(waiting)))).plan
        if plan.end:
            deletion.erase(t, plan.id, PERSON)
            return
        ending = finish(writer.id, b"x") if plan.start else start(writer.id)
        t.act(plan.id, chance.choice((ending, ending, c.Cancel(PERSON))))
        waiting.append(plan.id)

    with Writer(home) as writer:
        writer.transact(lambda t: [step(t) for _ in range(900)])
    assert replayed(home) == looked_up(home)
    with open_replay(home) as replay:
        assert replay.tally(ALL) == replay.tally(ALL, at=replay.report.events - 1)


def test_since_skips_no_plan_although_the_clock_was_set_back(home, monkeypatch):
    monkeypatch.setattr(verifier, "RANGE_EVENTS", TILE_SIZE)
    now = [0]
    with Writer(home, lambda: now[0]) as writer:
        for now[0], plans in ((100, 70), (300, 1), (200, 140), (400, 70)):
            writer.transact(lambda t, n=plans: [add_plan(t, writer.id) for _ in range(n)])
    counts = [len(replayed(home, Filters(since_ms=ms))) for ms in (100, 200, 300, 400, 401)]
    assert counts == [281, 211, 71, 70, 0]


def test_the_state_at_a_past_index(home, plans):
    revised = Filters(plan=plans["revised"])
    statuses = [
        shown_status(replayed(home, revised, at=index)[0].plan)
        for index in indexes(home, "", plans["revised"])[3:]
    ]
    assert statuses == [
        *("pending_approval", "planned", "planned", "planned", "planned"),
        *("pending_approval", "approved", "running", "succeeded"),
    ]
    assert replayed(home, at=0) == []
    with pytest.raises(BadInput, match="There is no event 9999"):
        replayed(home, at=9999)


def test_a_later_release_may_add_to_a_closed_plan(home, plans):
    forge_unknown(home, plans["blocked"])
    (story,) = replayed(home, Filters(plan=plans["blocked"]))
    assert story.plan.has_unknown and len(story.events) == 4


def test_a_damaged_ledger_gives_stories_only_to_who_asks_for_the_sound_part(home, plans):
    index = indexes(home, "run.finished")[50]
    expected = replayed(home, at=index - 1)
    sql(home, "UPDATE outputs SET stdout = x'00' WHERE idx = ?", index)
    with open_replay(home) as replay:
        with pytest.raises(LedgerDamaged, match=f"Event {index}: its output was changed"):
            replay.stories(Filters(plan=plans["blocked"]))
        assert list(replay.sound_stories(ALL)) == expected
        assert replay.tally(ALL).plans == len(expected)


def test_an_unreadable_ledger_has_no_sound_part(home, plans):
    (home / "ledger.db").write_bytes(b"junk" * 2000)
    with open_replay(home) as replay:
        assert (replay.report.ok, list(replay.sound_stories(ALL))) == (False, [])


def test_a_mirror_replays_public_bodies(home, plans):
    stories = list(Replay.of(Mirror(home)).stories(ALL))
    assert stories == [story.public_only() for story in looked_up(home)]
