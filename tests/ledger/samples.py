"""Lifecycle commands, and plans written straight to a ledger with no process behind them."""

from msgspec.structs import replace

from ledger.config.policy_file import OperatorPolicy
from ledger.engine import sessions
from ledger.format.bodies import (
    Destination,
    Draft,
    Endpoint,
    Input,
    Intent,
    Outcome,
    Question,
    Ruling,
    Stage,
    StageEnd,
)
from ledger.format.events import PlanDrafted, PolicyDecided, RunFinished
from ledger.format.output import Captured, Output
from ledger.ids import new_id
from ledger.plan import actions as c
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.policy.verdict import VerdictRules

NO_RULES = VerdictRules(
    mode="confirm",
    allow_network=False,
    network_limit=None,
    sandbox_level="full",
    sandbox_choice="auto",
    operator_policy=OperatorPolicy(),
)
AGENT = c.Caller("stdio", "test-agent 1.0")
PERSON = c.Caller("cli", "operator@example.invalid")
WORKSPACE = "/srv/project"
APPROVAL_TIMEOUT_MS = 900_000
_JUDGED = {"run": ("read", "low"), "ask": ("write", "high"), "block": ("never", "blocked")}


def propose(command="ls", verdict="run", *, session_id, engine, why="", workspace=WORKSPACE):
    kind, risk = _JUDGED[verdict]
    argv = tuple(command.split())
    stage = Stage(argv=argv, kind=kind, rule=argv[0], program=f"/usr/bin/{argv[0]}")
    return c.Propose(
        by=AGENT,
        session_id=session_id,
        intent=Intent(actor=AGENT.actor, why=why),
        terms=PlanDrafted(version=0, mode="confirm", sandbox="full"),
        draft=Draft(
            command=command,
            cwd=workspace,
            workspace=workspace,
            timeout_ms=20_000,
            max_output_bytes=1 << 20,
        ),
        decision=PolicyDecided(
            verdict=verdict,
            kind=kind,
            risk=risk,
            codes=(kind,),
            engine=engine,
            writes=kind == "write",
        ),
        ruling=Ruling(rule=argv[0], reasons=(f"Judged as {kind}.",), words=argv, stages=(stage,)),
        approval_id=new_id(),
        approval_timeout_ms=APPROVAL_TIMEOUT_MS,
        channels=("cli", "console", "elicitation"),
    )


def interactive(proposal):
    terms = replace(proposal.terms, requires=("background", "interactive"))
    draft = replace(proposal.draft, background=True, interactive=True, timeout_ms=0)
    return replace(proposal, terms=terms, draft=draft)


def give_input(text="y\n"):
    return c.GiveInput(AGENT.channel, new_id(), Input(actor=AGENT.actor, text=text, prompt="Go?"))


def ask_for_input():
    return replace(ask(), about="input", question=Question(input=give_input().input))


def start(engine, version=1):
    return c.Start(by=AGENT, version=version, engine=engine, sandbox="full", backend="bubblewrap")


def ask(subject="example.org:443", timeout_ms=APPROVAL_TIMEOUT_MS):
    return c.Ask(
        about="connection",
        question=Question(subject=subject),
        approval_id=new_id(),
        timeout_ms=timeout_ms,
        channels=("cli", "console"),
    )


def long_text(lines):
    return b"".join(b"This is line %d of a long text.\n" % number for number in range(lines))


def finish(engine, stdout=b"", status="succeeded", exit_code=0, changes=None):
    output = Output(Captured(stdout))
    return c.Finish(
        engine=engine,
        summary=RunFinished(
            status=status,
            exit_code=exit_code,
            duration_ms=2,
            files_changed=sum(changes.counts) if changes else None,
        ),
        outcome=Outcome(
            stages=(StageEnd(("ls",), WORKSPACE, exit_code),),
            stdout=output.stdout.digest(),
            changes=changes,
        ),
        output=output,
    )


def add_plan(transaction, engine, command="ls", verdict="run", session=None, **details):
    """A plan as far as its verdict takes it. Its session is new unless given."""
    session = session or sessions.Session.mint()
    sessions.enter(transaction, session, AGENT, details.get("workspace", WORKSPACE))
    proposal = propose(command, verdict, session_id=session.id, engine=engine, **details)
    return transaction.apply(Story(Plan(new_id())), proposal)


def add_run(transaction, engine, command="ls", stdout=b"README.md\n", changes=None, **details):
    """A plan that ran to its end. With `changes`, it was a write that a person approved."""
    story = add_plan(transaction, engine, command, "ask" if changes else "run", **details)
    if changes:
        story = transaction.apply(story, c.Approve(PERSON, story.plan.request.approval_id))
    story = transaction.apply(story, start(engine))
    return transaction.apply(story, finish(engine, stdout, changes=changes))


def add_connected_run(transaction, engine):
    """A run that reached one host, after asking, and was refused another."""
    held, host = ask("files.example.org:443"), "files.example.org"
    amounts = {"sent_bytes": 114_000, "received_bytes": 900}
    destinations = (
        Destination(host=host, port=443, result="connected", connections=2, **amounts),
        Destination(host="refused.example.net", port=80, result="not_listed", connections=1),
    )
    end = finish(engine)
    summary = replace(end.summary, connections=3, codes=("connection_not_listed",), **amounts)
    outcome = replace(end.outcome, destinations=destinations, reasons=("Not refused.example.net.",))
    story = add_plan(transaction, engine, "make upload")
    for action in (
        *(start(engine), held, c.Approve(PERSON, held.approval_id)),
        c.Connect(Endpoint(host=host, port=443)),
        replace(end, summary=summary, outcome=outcome),
    ):
        story = transaction.apply(story, action)
    return story
