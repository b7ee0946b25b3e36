"""A ledger as a release after this one might write it, made without this release's codec."""

import json
import os

from blake3 import blake3
from msgspec.structs import replace

from ledger.engine import sessions
from ledger.ids import new_id
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.store.writer import Writer
from tests.ledger import samples
from tests.ledger.samples import WORKSPACE
from tests.projections.audited import BEGAN_MS, sql

ACT = {"actor": "later"}
FEATURE = ["time_travel"]
TEXT = "text of a later release"


def append(home, stream, tag, body=None, /, **fields):
    """Returns the event's index."""
    ((index, head),) = sql(home, "SELECT idx + 1, hash FROM events ORDER BY idx DESC LIMIT 1")
    ((seq,),) = sql(home, "SELECT count(*) FROM events WHERE stream = ?", stream)
    private = json.dumps({"salt": os.urandom(16).hex(), **(body or {})})
    envelope = {"type": tag, "index": index, "at_ms": BEGAN_MS, "stream": stream, "seq": seq}
    public = json.dumps({**envelope, "private": blake3(private.encode()).hexdigest(), **fields})
    row = index, stream, blake3(head + public.encode()).digest(), public, private
    sql(home, "INSERT INTO events VALUES (?, ?, ?, ?, ?)", *row)
    return index


def annotate(home, stream):
    append(home, stream, "plan.starred.v1", {"note": TEXT}, annotation=True)


def erase(home, stream, **fields):
    listed = [index for (index,) in sql(home, "SELECT idx FROM events WHERE stream = ?", stream)]
    sql(home, "UPDATE events SET private = NULL WHERE stream = ?", stream)
    append(home, stream, "plan.erased.v1", ACT, indexes=listed, channel="cli", **fields)


class _Plans:
    def __init__(self, home):
        self.home, self.engine, self.session, self.ids = home, new_id(), new_id(), {}
        settings = {"settings": {"COMMAND_TIMEOUT": "20", "SANDBOX": "auto"}}
        terms = {"release": "9.0", "mode": "confirm", "allow_network": False, "sandbox": "full"}
        append(home, self.engine, "settings.recorded.v1", settings, **terms)
        place = {**ACT, "workspace": WORKSPACE}
        append(home, self.session, "session.opened.v1", place, channel="websocket")

    def add(self, name, intent=(), draft=(), decision=(), stage=()):
        """A plan as far as its verdict. Each argument holds fields that differ in that part."""
        home, plan = self.home, self.ids.setdefault(name, new_id())
        asked = {"session_id": self.session, "channel": "stdio", **dict(intent)}
        append(home, plan, "intent.stated.v1", ACT, **asked)
        body = {"command": f"ls {name}", "cwd": WORKSPACE, "workspace": WORKSPACE}
        body |= {"timeout_ms": 1000, "max_output_bytes": 1000, "colour": "blue"}
        terms = {"version": 1, "mode": "confirm", "sandbox": "full", **dict(draft)}
        append(home, plan, "plan.drafted.v1", body, **terms)
        stages = [{"argv": ["ls"], "kind": "read", "rule": "ls", **dict(stage)}]
        ruling = {"rule": "ls", "reasons": ["Reads."], "words": ["ls"], "stages": stages}
        verdict = {"verdict": "run", "kind": "read", "risk": "low", "codes": ["read_only"]}
        verdict |= {"engine": self.engine, **dict(decision)}
        append(home, plan, "policy.decided.v1", ruling, **verdict)
        return plan

    def run(self, plan, meanwhile=lambda: None, status="succeeded"):
        start = {"channel": "stdio", "engine": self.engine, "sandbox": "full", "backend": "none"}
        index = append(self.home, plan, "run.started.v1", ACT, **start)
        meanwhile()
        if status:
            append(self.home, plan, "run.finished.v1", status=status, exit_code=0, duration_ms=1)
        else:
            sql(self.home, "INSERT INTO running VALUES (?)", index)
        return plan


# The plans that this release can still give a receipt for, and the stream that it sees no plan in.
WITH_RECEIPT = {"informational field", "new channel", "new class in a stage", "annotated", "erased"}
NOT_A_PLAN = "begins with a feature"


def write(home):
    """Returns each plan's id by what is new in it."""
    Writer(home).close()
    plans = _Plans(home)
    add, run = plans.add, plans.run
    run(add("informational field", draft={"priority": 3}))
    run(add("new channel", intent={"channel": "websocket"}))
    run(add("new class in a stage", stage={"kind": "gpu"}))
    annotate(home, annotated := add("annotated"))
    annotate(home, run(annotated, lambda: annotate(home, annotated)))
    annotate(home, erased := run(add("erased")))
    erase(home, erased)
    add("restricting field", draft={"requires": FEATURE, "before_year": 1990})
    run(add("new class", decision={"kind": "gpu"}))
    run(add("new status"), status="hibernated")
    moved = add("new type while running")
    run(moved, lambda: append(home, moved, "run.migrated.v1", ACT))
    append(home, run(add("new type after the end")), "run.disputed.v1", ACT)
    erase(home, run(add("erased in a new way")), requires=FEATURE)
    run(add(NOT_A_PLAN, intent={"requires": FEATURE}), status=None)
    for stream in (new_id(), forgotten := new_id()):
        append(home, stream, "dream.dreamt.v1", {"text": TEXT})
        append(home, stream, "dream.recalled.v1", {"text": TEXT})
    erase(home, forgotten)
    for stream in (plans.session, "ledger"):
        annotate(home, stream)
    append(home, plans.session, "receipt.read.v1", ACT, plan_id=annotated)
    with Writer(home) as writer:
        writer.sign()
    return plans.ids


def add_run_with_feature(writer):
    """Through this release's own writer, for a test that has taught it FEATURE. Returns the id."""

    def requiring(public):
        return replace(public, requires=tuple(FEATURE))

    def work(t):
        session, end = sessions.Session.mint(), samples.finish(writer.id, b"out\n")
        sessions.enter(t, session, samples.AGENT, WORKSPACE)
        asked = samples.propose(session_id=session.id, engine=writer.id)
        story = t.apply(Story(Plan(new_id())), replace(asked, terms=requiring(asked.terms)))
        story = t.apply(story, samples.start(writer.id))
        return t.apply(story, replace(end, summary=requiring(end.summary))).plan.id

    return writer.transact(work)
