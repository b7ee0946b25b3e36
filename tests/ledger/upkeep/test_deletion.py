import random
import sqlite3
from contextlib import closing

import pytest

from ledger.engine import grants
from ledger.errors import LedgerUnavailable, Refusal
from ledger.plan import actions as c
from ledger.store.pruning import OldOutputs, outputs_before
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from ledger.upkeep import deletion
from tests.ledger import samples
from tests.ledger.samples import PERSON


def holders(home, text):
    return [p.name for p in home.rglob("*") if p.is_file() and text.encode() in p.read_bytes()]


def add_run(writer, command, stdout=b"out\n", **details):
    return writer.transact(lambda t: samples.add_run(t, writer.id, command, stdout, **details))


def erase(writer, story):
    return writer.transact(lambda t: deletion.erase(t, story.plan.id, PERSON))


@pytest.fixture
def writer(home):
    with Writer(home) as opened:
        yield opened


def test_erasure_takes_one_whole_plan_and_lists_it(writer):
    secret, other = add_run(writer, "echo hunter2", b"hunter2"), add_run(writer, "ls")
    done = erase(writer, secret)
    after = writer.reader.story(secret.plan.id)
    assert after.plan.erasure.index == done.index
    assert after.plan.erasure.indexes == tuple(e.public.index for e in secret.events)
    assert [e.private for e in after.events[:-1]] == [None] * len(secret.events)
    assert writer.reader.output(after) is None
    assert writer.reader.output(writer.reader.story(other.plan.id)).stdout.head == b"out\n"
    assert erase(writer, secret) == deletion.Erasure(done.index, was_erased_already=True)


def test_a_failed_deletion_takes_its_event_with_it(writer):
    story = add_run(writer, "ls")
    writer.reader.db.execute(
        "CREATE TEMP TRIGGER fail BEFORE DELETE ON outputs BEGIN SELECT missing(); END"
    )
    with pytest.raises(LedgerUnavailable):
        erase(writer, story)
    assert writer.reader.story(story.plan.id).events == story.events


def test_an_open_plan_is_erased_only_once_it_has_expired(home):
    now = [1000]
    with Writer(home, lambda: now[0]) as writer:
        story = writer.transact(lambda t: samples.add_plan(t, writer.id, "touch a", "ask"))
        with pytest.raises(Refusal, match="term-mcp cancel"):
            erase(writer, story)
        assert writer.reader.story(story.plan.id).events == story.events
        now[0] += samples.APPROVAL_TIMEOUT_MS
        erase(writer, story)
        plan = writer.reader.story(story.plan.id).plan
        assert (plan.status, plan.erasure.indexes[-1]) == ("expired", plan.end.index)


@pytest.mark.parametrize("revised", [False, True])
def test_erasure_revokes_only_the_grants_made_from_that_plan(writer, revised):
    def approved(remember_ms):
        def work(t):
            plan = samples.add_plan(t, writer.id, "touch a", "ask").plan
            grants.approve(t, plan.id, c.Approve(PERSON, plan.request.approval_id), remember_ms)
            if revised:
                session = plan.intent.session_id
                t.act(plan.id, samples.propose("rm b", "ask", session_id=session, engine=writer.id))
            return t.act(plan.id, c.Cancel(PERSON))

        return writer.transact(work)

    source, twin = approved(60_000), approved(None)
    assert erase(writer, twin).revoked_grants == ()
    (name,) = erase(writer, source).revoked_grants
    assert grants.standing(writer.reader.stream(name)) is None


def test_no_file_holds_erased_text_however_rows_were_moved(home, writer):
    """Without the rewrite, this order of erasures leaves copies behind despite secure_delete."""
    chance = random.Random(3)
    markers = [f"<marker{n}>" for n in range(400)]

    def fill(t):
        return [
            samples.add_run(t, writer.id, f"echo {m}", m.encode() * chance.randint(1, 120), why=m)
            for m in markers
        ]

    plans = list(zip(markers, writer.transact(fill), strict=True))
    chance.shuffle(plans)
    with Writer(home) as server, closing(Reader.open(home)) as reader:
        for batch in (plans[:300], plans[300:]):
            assert reader.size() and holders(home, batch[0][0])
            writer.commit([lambda t, s=s: deletion.erase(t, s.plan.id, PERSON) for _, s in batch])
            deletion.compact(writer)
            add_run(server, "ls")
            stored = b"".join(p.read_bytes() for p in home.rglob("*") if p.is_file())
            assert [marker for marker, _ in batch if marker.encode() in stored] == []


def test_a_reader_delays_the_rewrite_and_a_second_try_finishes_it(home, writer):
    story = add_run(writer, "echo hunter2")
    with closing(Reader.open(home)) as reader:
        with reader.snapshot():
            reader.size()
            erase(writer, story)
            with pytest.raises(LedgerUnavailable, match="still reading"):
                deletion.compact(writer, patience_s=0.1)
            assert holders(home, "hunter2")
        deletion.compact(writer)
        assert holders(home, "hunter2") == []


def test_a_rewrite_that_fails_says_so(writer):
    writer.reader.db.set_authorizer(
        lambda action, *_: sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_ATTACH else 0
    )
    with pytest.raises(LedgerUnavailable, match="could not be rewritten"):
        deletion.compact(writer)


def test_prune_gives_space_back_and_spares_newer_output_after_a_clock_change(home):
    now = [0]
    with Writer(home, lambda: now[0]) as writer:
        stories = []
        for now[0] in (100, 200, 300, 150):
            stories.append(add_run(writer, "cat big", b"x" * 500_000))
        old = outputs_before(writer.reader, 300)
        assert old == OldOutputs(stories[1].plan.end.index + 1, 2, 1_000_000)
        writer.transact(lambda t: deletion.prune(t, old.before_index, PERSON))
        deletion.compact(writer)
        outputs = [writer.reader.output(writer.reader.story(s.plan.id)) for s in stories]
        assert [output is None for output in outputs] == [True, True, False, False]
        assert sum(p.stat().st_size for p in home.glob("ledger.db*")) < 1_200_000
        assert outputs_before(writer.reader, 300).runs == 0
