from typing import get_args

import pytest
from msgspec.structs import replace

from ledger.errors import Refusal
from ledger.format import events as e
from ledger.format.bodies import Endpoint
from ledger.format.events import FilesChanged
from ledger.format.manifest import Manifest
from ledger.plan import actions as c
from ledger.plan.lifecycle import CLOSED, Plan, Status, decide, evolve, violation
from tests.ledger.samples import (
    AGENT,
    APPROVAL_TIMEOUT_MS,
    PERSON,
    ask,
    ask_for_input,
    finish,
    give_input,
    interactive,
    propose,
    start,
)

ENGINE = "engine"
LATE_MS = 3 * APPROVAL_TIMEOUT_MS


def approval_id(plan):
    asked = plan.question or plan.request
    return asked.approval_id if asked else "none"


def proposing(verdict):
    return lambda plan: propose("ls", verdict, session_id="session", engine=ENGINE)


COMMANDS = {
    "read": proposing("run"),
    "write": proposing("ask"),
    "forbidden": proposing("block"),
    "approve": lambda plan: c.Approve(PERSON, approval_id(plan)),
    "deny": lambda plan: c.Deny(PERSON, approval_id(plan)),
    "decline": lambda plan: c.LeaveUnanswered(AGENT, approval_id(plan), "decline"),
    "expire": lambda plan: c.Expire(),
    "start": lambda plan: start(ENGINE, plan.version),
    "pause": lambda plan: c.Pause(PERSON),
    "resume": lambda plan: c.Resume(PERSON),
    "cancel": lambda plan: c.Cancel(PERSON),
    "ask": lambda plan: ask(),
    "type": lambda plan: give_input(),
    "connect": lambda plan: c.Connect(Endpoint(host="example.org", port=443)),
    "record": lambda plan: c.RecordChanges(FilesChanged(), Manifest(workspace="/project")),
    "succeed": lambda plan: finish(ENGINE),
    "fail": lambda plan: finish(ENGINE, status="failed", exit_code=1),
    "time_out": lambda plan: finish(ENGINE, status="timed_out", exit_code=-15),
    "preview": lambda plan: c.Preview(PERSON, approval_id(plan)),
    "lose": lambda plan: c.Lose(),
    "erase": lambda plan: c.Erase(PERSON, tuple(range(plan.length))),
}
ROUTES = {
    "new": "",
    "cleared": "read",
    "pending": "write",
    "approved": "write approve",
    "running": "write approve start",
    "paused": "read start pause",
    "stopping": "read start cancel",
    "succeeded": "read start succeed",
    "failed": "read start fail",
    "timed_out": "read start time_out",
    "cancelled": "write cancel",
    "blocked": "forbidden",
    "denied": "write deny",
    "expired": "write expire",
    "lost": "read start lose",
}
PROPOSALS = {"read": "cleared", "write": "pending", "forbidden": "blocked"}
ENDINGS = {"succeed": "succeeded", "fail": "failed", "time_out": "timed_out", "lose": "lost"}
# Any pair that is not here must be refused, except that `expire` is then a no-op.
ALLOWED = {
    "new": PROPOSALS,
    "cleared": {**PROPOSALS, "start": "running", "cancel": "cancelled"},
    "pending": {
        **PROPOSALS,
        "approve": "approved",
        "deny": "denied",
        "decline": "pending",
        "preview": "pending",
        "expire": "expired",
        "cancel": "cancelled",
    },
    "approved": {**PROPOSALS, "start": "running", "expire": "expired", "cancel": "cancelled"},
    "running": {
        **ENDINGS,
        "pause": "paused",
        "cancel": "stopping",
        "ask": "running",
        "connect": "running",
        "record": "running",
    },
    "paused": {
        **ENDINGS,
        "resume": "running",
        "cancel": "stopping",
        "ask": "paused",
        "connect": "paused",
        "record": "paused",
    },
    "stopping": {**ENDINGS, "cancel": "stopping", "connect": "stopping", "record": "stopping"},
    **{status: {"erase": status} for status in CLOSED},
    "lost": {"erase": "lost", "record": "lost"},
}


def after(plan, command, now_ms=0):
    for public, _ in decide(plan, command, now_ms):
        plan = evolve(plan, replace(public, at_ms=now_ms, seq=plan.length))
    return plan


def step(plan, name):
    return after(plan, COMMANDS[name](plan), LATE_MS if name == "expire" else 0)


def reach(route):
    plan = Plan("plan")
    for name in route.split():
        plan = step(plan, name)
    return plan


@pytest.mark.parametrize("verdict", ["run", "ask"])
def test_only_an_interactive_run_takes_input_and_one_that_was_approved_only_by_asking(verdict):
    plan = after(Plan("plan"), interactive(proposing(verdict)(None)))
    plan = step(step(plan, "approve") if verdict == "ask" else plan, "start")
    assert after(plan, ask_for_input()).awaited.about == "input"
    if verdict == "run":
        assert step(plan, "type").length == plan.length + 1
    else:
        with pytest.raises(Refusal, match="and so does each input"):
            step(plan, "type")
    for command in (give_input(), ask_for_input()):
        with pytest.raises(Refusal, match="takes no input"):
            after(reach("read start"), command)


def test_the_table_covers_every_resting_status_and_every_command():
    assert set(ROUTES) == set(get_args(Status)) - {"stated", "drafted", "judged", "voided"}
    assert {type(make(Plan("plan"))) for make in COMMANDS.values()} == set(get_args(c.Action))


@pytest.mark.parametrize("status", ROUTES)
def test_every_status_against_every_command(status):
    plan = reach(ROUTES[status])
    assert plan.status == status
    outcomes = {}
    for name in COMMANDS:
        try:
            outcomes[name] = step(plan, name).status
        except Refusal as refusal:
            assert plan.id in str(refusal)
    assert outcomes == {"expire": status, **ALLOWED[status]}


@pytest.mark.parametrize("route", ["write", "write approve"])
def test_an_old_approval_never_covers_a_revision(route):
    first = reach(route)
    second = step(first, "write")
    assert (second.status, second.version, second.approval) == ("pending", 2, None)
    with pytest.raises(Refusal, match="revised"):
        decide(second, c.Approve(PERSON, approval_id(first)), 0)
    with pytest.raises(Refusal, match="revised"):
        decide(step(second, "approve"), start(ENGINE, version=1), 0)


@pytest.mark.parametrize("ending", ["approve", "deny", "expire"])
def test_a_run_asks_one_question_at_a_time_and_each_is_answered_once(ending):
    asking = reach("write approve start ask decline")
    assert asking.awaited is asking.question and asking.deadline_ms == APPROVAL_TIMEOUT_MS
    with pytest.raises(Refusal, match="open already"):
        step(asking, "ask")
    answered = step(asking, ending)
    assert (answered.status, answered.awaited, answered.deadline_ms) == ("running", None, None)
    for later in (answered, step(answered, "ask"), step(asking, "cancel"), step(asking, "fail")):
        with pytest.raises(Refusal, match="no longer waits"):
            decide(later, COMMANDS["approve"](asking), 0)


def test_a_question_is_approved_only_in_time_and_through_its_channels():
    asking = reach("read start ask")
    with pytest.raises(Refusal, match="expired"):
        decide(asking, COMMANDS["approve"](asking), APPROVAL_TIMEOUT_MS)
    with pytest.raises(Refusal, match="only through cli, console"):
        decide(asking, c.Approve(AGENT, approval_id(asking)), 0)


def test_a_request_and_an_unused_approval_each_last_the_timeout():
    pending = reach("write")
    approve = COMMANDS["approve"](pending)
    assert decide(pending, c.Expire(), APPROVAL_TIMEOUT_MS - 1) == []
    with pytest.raises(Refusal, match="expired"):
        decide(pending, approve, APPROVAL_TIMEOUT_MS)
    approved = after(pending, approve, 1000)
    assert after(approved, start(ENGINE), APPROVAL_TIMEOUT_MS + 999).status == "running"
    with pytest.raises(Refusal, match="expired"):
        decide(approved, start(ENGINE), APPROVAL_TIMEOUT_MS + 1000)


@pytest.mark.parametrize("channel", ["tool", "stdio", "http", "http-elicitation", "grant"])
def test_only_the_requested_channels_approve(channel):
    plan = reach("write")
    with pytest.raises(Refusal, match="not approved"):
        decide(plan, c.Approve(c.Caller(channel, "agent"), approval_id(plan)), 0)


def test_a_start_keeps_the_sandbox_level_that_was_approved():
    with pytest.raises(Refusal, match="full sandbox"):
        decide(reach("write approve"), replace(start(ENGINE), sandbox="none"), 0)


def test_only_the_owner_writes_the_outcome():
    with pytest.raises(Refusal, match="Only the process"):
        decide(reach("read start"), finish("another"), 0)


def test_a_revision_comes_from_the_same_session():
    with pytest.raises(Refusal, match="own session"):
        decide(reach("write"), propose(session_id="other", engine=ENGINE), 0)


def test_a_plan_is_erased_whole_and_once():
    closed = reach("read start succeed")
    with pytest.raises(Refusal, match="whole"):
        decide(closed, c.Erase(PERSON, (0,)), 0)
    with pytest.raises(Refusal, match="already"):
        step(step(closed, "erase"), "erase")


def test_an_unknown_event_is_legal_but_forbids_decisions():
    plan = reach("write")
    unknown = e.Unknown(name="approval.delegated.v1", seq=plan.length)
    assert violation(plan, unknown) is None
    for name in COMMANDS:
        with pytest.raises(Refusal, match="newer"):
            step(evolve(plan, unknown), name)
