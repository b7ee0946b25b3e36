"""A ledger with every kind of story in it, and the means to tamper with one."""

import itertools
import sqlite3
from contextlib import closing

from msgspec.structs import replace

from ledger.engine import grants, sessions
from ledger.format.bodies import Private
from ledger.format.codec import ZERO_HASH, event_hash, seal
from ledger.format.events import RunLost
from ledger.format.output import Changes
from ledger.ids import new_id
from ledger.plan import actions as c
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.store.writer import Writer
from ledger.upkeep import deletion
from tests.ledger import samples
from tests.ledger.samples import AGENT, PERSON, WORKSPACE, add_plan, add_run, finish, start

BEGAN_MS = 1_800_000_000_000
WROTE = Changes(created=("notes.txt",), modified=("src/app.py",), counts=(1, 1, 0))


def approve(transaction, story, remember_ms=None):
    command = c.Approve(PERSON, story.plan.request.approval_id)
    return grants.approve(transaction, story.plan.id, command, remember_ms)


def run_to_end(transaction, engine, story, **outcome):
    story = transaction.apply(story, start(engine, story.plan.version))
    return transaction.apply(story, finish(engine, **outcome))


def add_remembered(transaction, engine, command, session):
    """A plan that the grant for `command` approves."""
    proposal = samples.propose(command, "ask", session_id=session.id, engine=engine)
    grant = grants.find(transaction, proposal, samples.NO_RULES)
    return transaction.apply(Story(Plan(new_id())), replace(proposal, remembered=grant))


def build(home, runs=0):
    """Returns plan ids by name. `runs` plain runs stand between the first and last steps."""
    now = [BEGAN_MS]
    session, plans = sessions.Session.mint(), {}

    def begin(t):
        def ask(name, command):
            plans[name] = add_plan(t, engine, command, "ask", session, why=f"To be {name}")
            return plans[name]

        plans["pruned"] = add_run(t, engine, "cat old.log", b"old\n", session=session)
        deletion.prune(t, t.size, PERSON)
        plans["erased"] = add_run(t, engine, "echo hunter2", b"hunter2\n", session=session)
        plans["blocked"] = add_plan(t, engine, "sudo ls", "block", session)
        for name in ("denied", "expired", "cancelled", "revised", "pending"):
            ask(name, f"rm {name}.txt")
        run_to_end(t, engine, approve(t, ask("granting", "make test"), remember_ms=60_000))
        for name in ("stopped", "lost", "running"):
            plans[name] = t.apply(
                add_plan(t, engine, f"sleep {name}", "run", session), start(engine)
            )
        sessions.record_receipt_read(t, session, AGENT, WORKSPACE, plans["pruned"].plan.id)

    def end(t):
        ids = {name: story.plan.id for name, story in plans.items()}
        approval_id = plans["denied"].plan.request.approval_id
        t.act(ids["denied"], c.LeaveUnanswered(AGENT, approval_id, "decline"))
        t.act(ids["denied"], c.Deny(PERSON, approval_id, "not that file"))
        t.act(ids["cancelled"], c.Cancel(AGENT))
        revision = samples.propose("touch notes.txt", "ask", session_id=session.id, engine=engine)
        run_to_end(t, engine, approve(t, t.act(ids["revised"], revision)), changes=WROTE)
        plans["remembered"] = add_remembered(t, engine, "make test", session)
        run_to_end(t, engine, plans["remembered"], status="failed", exit_code=2)
        grants.revoke(t, plans["remembered"].plan.approval.grant_id, PERSON)
        for command in (c.Pause(PERSON), c.Resume(PERSON), c.Cancel(PERSON, "too slow")):
            t.act(ids["stopped"], command)
        t.act(ids["stopped"], finish(engine, b"so far\n", "cancelled", -15))
        t.act(ids["lost"], c.Lose())
        sessions.record_receipt_read(t, session, AGENT, WORKSPACE, ids["lost"])
        deletion.erase(t, ids["erased"], PERSON)

    with Writer(home, lambda: now[0]) as writer:
        engine = writer.id
        writer.transact(begin)
        writer.transact(
            lambda t: [
                add_run(t, engine, f"cat {n}", b"%d\n" % n, session=session) for n in range(runs)
            ]
        )
        writer.transact(end)
        now[0] += samples.APPROVAL_TIMEOUT_MS
        writer.transact(lambda t: t.act(plans["expired"].plan.id, c.Expire()))
    return {name: story.plan.id for name, story in plans.items()}


def sql(home, statement, *values):
    """As someone with the file would run it: without the triggers."""
    with closing(sqlite3.connect(home / "ledger.db")) as db, db:
        db.text_factory = bytes
        db.execute("PRAGMA synchronous = OFF")
        for trigger in ("events_only_append", "events_never_change", "events_never_leave"):
            db.execute(f"DROP TRIGGER IF EXISTS {trigger}")
        return db.execute(statement, values).fetchall()


def indexes(home, kind, stream="%"):
    query = "SELECT idx FROM events WHERE public LIKE ? AND stream LIKE ? ORDER BY idx"
    return [index for (index,) in sql(home, query, f'{{"type":"{kind}%', stream)]


def rechain(home):
    rows = sql(home, "SELECT idx, public FROM events ORDER BY idx")
    hashes = itertools.accumulate((public for _, public in rows), event_hash, initial=ZERO_HASH)
    with closing(sqlite3.connect(home / "ledger.db")) as db, db:
        updates = zip(list(hashes)[1:], (index for index, _ in rows), strict=True)
        db.executemany("UPDATE events SET hash = ? WHERE idx = ?", updates)


def forge(home, stream, public, private=None, *, seq=None, at_ms=BEGAN_MS, tag=None):
    """Append an event that is well hashed, whether or not it is legal. Returns its index."""
    ((index, head),) = sql(home, "SELECT idx + 1, hash FROM events ORDER BY idx DESC LIMIT 1")
    if seq is None:
        ((seq,),) = sql(home, "SELECT count(*) FROM events WHERE stream = ?", stream)
    event, data = seal((public, private or Private()), index, at_ms, stream, seq)
    if tag:
        data = data.replace(type(public).__struct_config__.tag.encode(), tag.encode())
    values = index, stream, event_hash(head, data), data.decode(), event.private.decode()
    sql(home, "INSERT INTO events VALUES (?, ?, ?, ?, ?)", *values)
    return index


def forge_unknown(home, stream):
    return forge(home, stream, RunLost(), tag="run.teleported.v1")


class Mirror:
    """The least that a source can be: public bodies in a list."""

    original = None

    def __init__(self, home):
        self.all = sql(home, "SELECT idx, stream, hash, public, NULL FROM events")
        self.note = (home / "checkpoint").read_text()

    def size(self):
        return len(self.all)

    def rows(self, start, end):
        return self.all[start:end]

    def stream_rows(self, name, end):
        return [row for row in reversed(self.all[:end]) if row[1] == name.encode()]

    def count_streams(self, end):
        return len({row[1] for row in self.all[:end]})

    def checkpoints(self):
        return [("The mirror's checkpoint", self.note)]

    def accepts_key(self, key):
        return True
