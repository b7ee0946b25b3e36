"""A ledger with every event type and every way that a plan can end, and ways to export it."""

import io
import json
from contextlib import closing
from types import SimpleNamespace
from typing import get_args

from msgspec.structs import replace

from ledger.engine import grants, sessions
from ledger.format.bodies import SettingsInForce
from ledger.format.events import SettingsRecorded
from ledger.format.output import Captured, Changes, FolderChanges, Output
from ledger.ids import new_id
from ledger.plan import actions as c
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.store.reader import Reader
from ledger.store.signing import load_signer
from ledger.store.writer import Writer
from ledger.upkeep import deletion
from projections.exports.bundle_check import check_bundle
from projections.exports.formats import Format, write_export
from projections.query.filters import Filters
from tests.ledger import samples
from tests.ledger.samples import AGENT, PERSON, add_plan, add_run

FORMATS = get_args(Format)
START_MS = 1_800_000_000_000
LATIN_1_COMMAND = "cat caf\udce9 café"


def exported(home, form, share_safe=False, **filters):
    out = io.BytesIO()
    write_export(home, out, form, Filters(**filters), share_safe=share_safe)
    return out.getvalue()


def parsed(data):
    return [json.loads(line) for line in data.splitlines()]


def joined(lines):
    return b"".join(json.dumps(line).encode() + b"\n" for line in lines)


def key_of(home):
    with closing(Reader.open(home)) as reader:
        return load_signer(reader).key


def checked(data, home):
    return check_bundle(io.BytesIO(data), key_of(home))


def record(home, work):
    """Run `work(transaction, engine)` in one commit, and sign it."""
    with Writer(home) as writer:
        return writer.transact(lambda transaction: work(transaction, writer.id))


def make_ledger(home):
    """Returns each plan's id under a name for what became of it."""
    stories = {}
    with Writer(home, clock=lambda: START_MS) as writer:
        for part in (_upkept, _runs, _never_run):
            writer.transact(lambda t, part=part: stories.update(part(t, writer.id)))
    return SimpleNamespace(**{name: story.plan.id for name, story in stories.items()})


def _upkept(t, engine):
    recorded = SettingsRecorded(release="1.0", mode="confirm", allow_network=False, sandbox="full")
    t.append(engine, 0, [(recorded, SettingsInForce(settings={"PORT": "8000"}))])
    pruned, erased = add_run(t, engine, "cat old.log"), add_run(t, engine, "echo leaked")
    deletion.prune(t, erased.plan.end.index, PERSON)
    session = sessions.Session(pruned.plan.intent.session_id)
    sessions.record_receipt_read(t, session, AGENT, samples.WORKSPACE, pruned.plan.id)
    between = add_run(t, engine, "true", stdout=b"")
    deletion.erase(t, erased.plan.id, PERSON)
    return {"pruned": pruned, "erased": erased, "silent": between}


def _runs(t, engine):
    def started(command):
        return t.apply(add_plan(t, engine, command), samples.start(engine))

    def finished(story, stdout, stderr, **summary):
        base, output = samples.finish(engine), Output(stdout, stderr)
        outcome = replace(base.outcome, stdout=stdout.digest(), stderr=stderr.digest())
        summary = replace(base.summary, **summary)
        return t.apply(story, replace(base, summary=summary, outcome=outcome, output=output))

    # These three overlap, so that a selection of one has gaps.
    binary, cut, stopped = started(LATIN_1_COMMAND), started("make"), started("sleep 9")
    for command in (c.Pause(PERSON), c.Resume(PERSON), c.Cancel(PERSON, "Too slow")):
        stopped = t.apply(stopped, command)
    nothing, both_ends = Captured(), Captured("né".encode(), 999, b"FAILED\n")
    folders = (FolderChanges("build", 7, 0, 0),)
    changes = Changes(created=("new.txt",), modified=("a.py",), folders=folders, counts=(8, 1, 0))
    return {
        "binary": finished(binary, Captured(b"caf\xe9\0"), Captured(b"\xf0\x9f", 2, b"\x98!")),
        "cut": finished(cut, both_ends, nothing, status="failed", exit_code=2, truncated=True),
        "stopped": finished(
            stopped, nothing, nothing, status="cancelled", exit_code=-15, signal=15
        ),
        "lost": t.apply(started("tail -f log"), c.Lose()),
        "wrote": add_run(t, engine, "touch new.txt", stdout=b"[PRUNED]", changes=changes),
    }


def _never_run(t, engine):
    def asking(command):
        story = add_plan(t, engine, command, "ask")
        return story, story.plan.request.approval_id

    denied, approval_id = asking("rm -r src")
    denied = t.apply(
        denied, c.LeaveUnanswered(c.Caller("elicitation", "host"), approval_id, "empty")
    )
    denied = t.apply(denied, c.Deny(PERSON, approval_id, "Not today"))
    revised, _ = asking("rm a")
    session_id = revised.plan.intent.session_id
    proposal = samples.propose("rm b", "ask", session_id=session_id, engine=engine)
    revised = t.apply(revised, proposal)
    grants.approve(t, revised.plan.id, c.Approve(PERSON, proposal.approval_id), 60_000)
    standing = grants.find(t, proposal, samples.NO_RULES)
    again = replace(proposal, approval_id=new_id(), remembered=standing)
    expired = t.apply(Story(Plan(new_id())), again)
    grants.revoke(t, standing[0][0].stream, PERSON)
    cancelled = t.act(revised.plan.id, c.Cancel(AGENT))
    t.now_ms += 3_600_000
    return {
        "denied": denied,
        "cancelled": cancelled,
        "expired": t.apply(expired, c.Expire()),
        "blocked": add_plan(t, engine, "sudo reboot", "block", workspace="/srv/other"),
        "pending": asking("git push")[0],
    }
