"""Writes a golden ledger: `python -m tests.golden fixtures/ledger-VERSION`.

It holds every event type: a test fails until a new type is written in `later_additions`.
A released fixture is never written again: it stands for what users have stored.
"""

import itertools
import shutil
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from ledger.engine import grants, sessions
from ledger.format.bodies import (
    Act,
    Endpoint,
    Forecast,
    HeredocWrite,
    Origin,
    Private,
    SettingsInForce,
    Stage,
    UndoTerms,
)
from ledger.format.events import (
    FEATURES,
    LEDGER_STREAM,
    ChangeObserved,
    FeaturesRequired,
    FilesChanged,
    FilesExpired,
    SettingsRecorded,
)
from ledger.format.manifest import FileChange, FileState, Manifest, RebuiltFolder
from ledger.format.output import Captured, Changes, FolderChanges, Output
from ledger.ids import new_id
from ledger.plan import actions as c
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.store.writer import Writer
from ledger.upkeep import deletion
from ledger.version import VERSION
from tests.ledger.samples import (
    AGENT,
    APPROVAL_TIMEOUT_MS,
    NO_RULES,
    PERSON,
    WORKSPACE,
    add_plan,
    add_run,
    ask,
    ask_for_input,
    finish,
    give_input,
    interactive,
    long_text,
    propose,
    start,
)
from tests.support import term_mcp

KEPT_FILES = ("ledger.db", "checkpoint", "signing.key", "receipt.key")
FIRST_MS = 1_798_761_600_000


def steps(transaction, story, *commands):
    for command in commands:
        story = transaction.apply(story, command)
    return story


def approval_id(story):
    return story.plan.request.approval_id


def opening(t, engine, session):
    terms = SettingsRecorded(release=VERSION, mode="confirm", allow_network=False, sandbox="full")
    in_force = SettingsInForce(settings={"COMMAND_TIMEOUT": "20", "SANDBOX": "auto"})
    t.append(engine, 0, [(terms, in_force)])
    # Enough for the tree to have a stored node.
    for number in range(40):
        add_run(t, engine, f"cat {number}.txt", session=session)
    deletion.prune(t, t.size, PERSON)
    deletion.erase(t, add_run(t, engine, "echo erase-me", session=session).plan.id, PERSON)


def runs(t, engine, session):
    read = add_run(t, engine, "cat café caf\udce9", b"caf\xe9\0\n", session=session, why="Compare")
    sessions.record_receipt_read(t, session, AGENT, WORKSPACE, read.plan.id)
    changes = Changes(
        created=("a.o",),
        modified=("Makefile",),
        deleted=("old",),
        folders=(FolderChanges("build", 2000, 0, 0),),
        counts=(2001, 1, 1),
        overlapped=True,
    )
    add_run(t, engine, "make all", changes=changes, session=session)
    output = Output(Captured(b"head\n", 5000, b"tail\n"), Captured(b"FAILED\n"))
    end = finish(engine, status="failed", exit_code=1)
    end = replace(
        end,
        output=output,
        summary=replace(end.summary, truncated=True),
        outcome=replace(end.outcome, stdout=output.stdout.digest(), stderr=output.stderr.digest()),
    )
    step = propose("cat big.log", session_id=session.id, engine=engine)
    origin = Origin(recipe_id="analyze-logs", recipe_sha256="ab" * 32)
    step = replace(step, intent=replace(step.intent, origin=origin))
    steps(t, Story(Plan(new_id())), step, start(engine), end)
    stopped = finish(engine, status="cancelled", exit_code=-15)
    stopped = replace(stopped, summary=replace(stopped.summary, signal=15))
    controls = c.Pause(PERSON), c.Resume(PERSON), c.Cancel(PERSON, "Enough")
    steps(t, add_plan(t, engine, "tail log", session=session), start(engine), *controls, stopped)
    steps(t, add_plan(t, engine, "du .", session=session), start(engine), c.Lose())
    add_plan(t, engine, "sudo id", "block", session=session)


def approvals(t, engine, session):
    def asking(command):
        return add_plan(t, engine, command, "ask", session=session)

    def proposal(command):
        return propose(command, "ask", session_id=session.id, engine=engine)

    story = asking("rm -r src")
    declined = c.LeaveUnanswered(
        c.Caller("elicitation", AGENT.actor), approval_id(story), "decline"
    )
    story = steps(t, story, declined, proposal("rm -r build"))
    steps(t, story, c.Deny(PERSON, approval_id(story), "Use make clean"))
    steps(t, asking("touch a"), c.Cancel(AGENT))
    story = asking("npm test")
    story = grants.approve(t, story.plan.id, c.Approve(PERSON, approval_id(story)), 3_600_000)
    steps(t, story, start(engine), finish(engine))
    again = proposal("npm test")
    grant = grants.find(t, again, NO_RULES)
    steps(t, Story(Plan(new_id())), replace(again, remembered=grant), start(engine), finish(engine))
    grants.revoke(t, grant[0][0].stream, PERSON)
    return asking("touch late")


def later_additions(t, engine, session):
    """The types and features that came after 0.1.0."""
    required = [(FeaturesRequired(requires=tuple(sorted(FEATURES))), Private())]
    t.extend(LEDGER_STREAM, required)
    plan = add_plan(t, engine, "ls src", session=session).plan
    t.append(plan.id, plan.length, required)
    steps(t, t.story(plan.id), start(engine), finish(engine))
    run_with_questions(t, engine, session)
    run_by_prefixes(t, engine, session)
    run_with_input(t, engine, session)
    # Two outputs that share pieces, and a binary one.
    for stdout in (long_text(1200), long_text(1201), bytes(range(32, 127)) * 180 + b"\0"):
        add_run(t, engine, "cat long.txt", stdout, session=session)


def run_by_prefixes(t, engine, session):
    def proposal():
        command = "make && ninja && cat > a.txt <<END\nnew\nEND"
        asked = propose(command, "ask", session_id=session.id, engine=engine)
        stages = [Stage(argv=(name,), kind="project", rule="project") for name in ("make", "ninja")]
        written = {"paths": (f"{WORKSPACE}/a.txt",), "unread": (0,)}
        stages.append(Stage(argv=(">", "a.txt"), kind="write", rule="write.redirect", **written))
        heredoc = HeredocWrite(stage=2, path="a.txt", is_new=True, diff="@@ -0,0 +1 @@\n+new\n")
        forecast = Forecast(asking=(0, 1, 2), saves_files=True, heredocs=(heredoc,), edits=(2,))
        return replace(asked, ruling=replace(asked.ruling, stages=tuple(stages)), forecast=forecast)

    first, again = proposal(), proposal()
    story = steps(t, Story(Plan(new_id())), first, c.Preview(PERSON, first.approval_id))
    approval = c.Approve(PERSON, first.approval_id, ("make", "ninja", "cat >"))
    grants.approve(t, story.plan.id, approval, 1000)
    again = replace(again, remembered=grants.find(t, again, NO_RULES))
    steps(t, Story(Plan(new_id())), again, start(engine), finish(engine))


def run_with_questions(t, engine, session):
    held = ask()
    story = steps(
        t,
        add_plan(t, engine, "curl example.org", session=session),
        *(start(engine), ask("late.example.org:443", timeout_ms=0), c.Expire(), held),
        c.LeaveUnanswered(AGENT, held.approval_id, "decline"),
    )
    story = grants.approve(t, story.plan.id, c.Approve(PERSON, held.approval_id), 1000)
    steps(t, story, c.Connect(Endpoint(host="example.org", port=443)), finish(engine))


def run_with_input(t, engine, session):
    held, repl = ask_for_input(), propose("python3", session_id=session.id, engine=engine)
    steps(
        t,
        Story(Plan(new_id())),
        *(interactive(repl), start(engine), give_input()),
        *(held, c.Approve(PERSON, held.approval_id), finish(engine)),
    )


def file_history(t, engine, session):
    """Its contents have expired, so the ledger needs no store beside it."""
    old, new = (FileState("file", 0o644, 4, digest * 32) for digest in ("ab", "cd"))
    manifest = Manifest(
        workspace=WORKSPACE,
        files=(FileChange("a.txt", 1, old, new),),
        rebuilt=(RebuiltFolder("node_modules/x", created=("index.js",)),),
    )
    changed = c.RecordChanges(FilesChanged(source=1, rebuilt=1), manifest)
    story = add_plan(t, engine, "npm install", session=session)
    steps(t, story, start(engine), changed, finish(engine))
    steps(t, add_plan(t, engine, "make", session=session), start(engine), c.Lose(), changed)
    undo = propose("term-mcp undo", session_id=session.id, engine=engine)
    undo = replace(
        undo,
        terms=replace(undo.terms, requires=("undo",)),
        draft=replace(undo.draft, undo=UndoTerms((story.plan.id,))),
    )
    steps(t, Story(Plan(new_id())), undo, start(engine), finish(engine))
    for cause in ("edit", "outside"):
        t.extend(name := new_id(), [(ChangeObserved(cause=cause, source=1), manifest)])
    deletion.erase(t, name, PERSON)
    t.extend(LEDGER_STREAM, [(FilesExpired(before_index=t.size), Act(actor="term-mcp"))])


def write_ledger(home):
    clock, session = itertools.count(FIRST_MS, APPROVAL_TIMEOUT_MS), sessions.Session.mint()
    with Writer(home, lambda: next(clock)) as writer:
        writer.transact(lambda t: opening(t, writer.id, session))
        writer.transact(lambda t: runs(t, writer.id, session))
        late = writer.transact(lambda t: approvals(t, writer.id, session))
        writer.transact(lambda t: t.act(late.plan.id, c.Expire()))
        writer.transact(lambda t: add_plan(t, writer.id, "cat README.md", session=session))
        writer.transact(lambda t: later_additions(t, writer.id, session))
        writer.transact(lambda t: file_history(t, writer.id, session))
        deletion.compact(writer)


def write(target):
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch) / "home"
        write_ledger(home)
        for name in KEPT_FILES:
            shutil.copy(home / name, target)
        for name, form in (("receipts.jsonl", "receipts"), ("bundle.jsonl", "bundle")):
            term_mcp(
                "export", "--format", form, "-o", target / name, TERM_MCP_HOME=home
            ).check_returncode()


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
