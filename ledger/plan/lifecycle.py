"""The state machine of a plan. Pure: no clock, disk or random source.

    new -> stated -> drafted -> blocked
                             -> cleared ------------------------> running <-> paused
                             -> judged -> pending -> approved --/     \\-> stopping
    pending, approved -> voided -> stated (a revision), or expired, or cancelled
    pending -> denied
    running, paused, stopping -> succeeded, failed, cancelled, timed_out, lost

`stated`, `drafted`, `judged` and `voided` last only between two events of one commit.
A run may ask a person whether to connect to a host, or to take an input. Its status stays the same.
`violation` is the one definition of a legal step: `decide` and every verifier use it.

An event from a later release, unless it is an annotation, ends all decisions on the plan. It may be
a new kind of cancellation or limit, so a run then counts as `stopping`, and its owner can end it.
"""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ledger.errors import Refusal
from ledger.format import events as e
from ledger.format.bodies import Act, Private
from ledger.format.codec import type_name
from ledger.format.events import Entry, Public, only_annotates
from ledger.plan import actions as c

Status = Literal[
    "new", "stated", "drafted", "judged", "voided",
    "cleared", "pending", "approved",
    "running", "paused", "stopping",
    "succeeded", "failed", "cancelled", "timed_out", "blocked", "denied", "expired", "lost",
]  # fmt: skip

STARTABLE = frozenset({"cleared", "approved"})
AWAITING = frozenset({"pending", "approved"})
ACTIVE = frozenset({"running", "paused", "stopping"})
_MAY_ASK = frozenset({"running", "paused"})
CLOSED = frozenset(
    {"succeeded", "failed", "cancelled", "timed_out", "blocked", "denied", "expired", "lost"}
)


class Plan(Struct, frozen=True, gc=False):
    """The fold of a plan's public bodies. The references are to its newest version."""

    id: str
    status: Status = "new"
    # How many events were folded, which is the next `seq`.
    length: int = 0
    intent: e.IntentStated | None = None
    terms: e.PlanDrafted | None = None
    decision: e.PolicyDecided | None = None
    request: e.ApprovalRequested | None = None
    approval: e.ApprovalGranted | None = None
    start: e.RunStarted | None = None
    # The run's question, until it is answered or expires.
    question: e.QuestionAsked | None = None
    # The event that closed the plan.
    end: Public[Any] | None = None
    erasure: e.PlanErased | None = None
    # A later release wrote to this stream, so its state is not ours to know.
    has_unknown: bool = False
    # The features that any of its events requires.
    features: tuple[str, ...] = ()

    @property
    def version(self) -> int:
        return self.terms.version if self.terms else 0

    @property
    def is_background(self) -> bool:
        return self.terms is not None and "background" in self.terms.requires

    @property
    def is_interactive(self) -> bool:
        return self.terms is not None and "interactive" in self.terms.requires

    @property
    def is_undo(self) -> bool:
        return self.terms is not None and "undo" in self.terms.requires

    @property
    def awaited(self) -> e.ApprovalRequested | e.QuestionAsked | None:
        """What waits in the queue for a person's answer."""
        if self.status in _MAY_ASK:
            return self.question
        return self.request if self.status == "pending" else None

    @property
    def deadline_ms(self) -> int | None:
        """When a request, a question, or an approval that nobody has used, expires."""
        waiting = self.approval if self.status == "approved" else self.awaited
        return waiting.expires_at_ms if waiting else None

    def is_overdue(self, now_ms: int) -> bool:
        return self.deadline_ms is not None and now_ms >= self.deadline_ms


_NOT_INTERACTIVE = "it was not started with `interactive`, so it takes no input"
_AFTER_VERDICT: dict[str, Status] = {"run": "cleared", "ask": "judged", "block": "blocked"}


def _decided(plan: Plan, event: e.PolicyDecided) -> Plan:
    status = _AFTER_VERDICT[event.verdict]
    end = event if status == "blocked" else None
    return replace(plan, status=status, length=plan.length + 1, decision=event, end=end)


def _to(status: Status | None) -> Callable[[Plan, Any], Plan]:
    def step(plan: Plan, event: Public[Any]) -> Plan:
        end = event if status in CLOSED else None
        return replace(plan, status=status or plan.status, length=plan.length + 1, end=end)

    return step


def _answers_request(plan: Plan, event: Any) -> str | None:
    asked = plan.question if plan.start else plan.request
    if asked and event.approval_id == asked.approval_id:
        return None
    return "it names no open question" if plan.start else "it names another version's approval"


def _may_restate(plan: Plan, event: e.IntentStated) -> str | None:
    if plan.intent is None or event.session_id == plan.intent.session_id:
        return None
    return "a revision must come from the plan's own session"


def _may_draft(plan: Plan, event: e.PlanDrafted) -> str | None:
    return None if event.version == plan.version + 1 else "its version is out of order"


def _may_grant(plan: Plan, event: e.ApprovalGranted) -> str | None:
    if plan.is_overdue(event.at_ms):
        return "the request had expired"
    if plan.request and event.channel not in (*plan.request.channels, "grant"):
        return f"it can be approved only through {', '.join(plan.request.channels)}"
    if (event.channel == "grant") != (event.grant_id is not None):
        return "a remembered approval must name its grant"
    return _answers_request(plan, event)


def _may_ask(plan: Plan, event: e.QuestionAsked) -> str | None:
    if event.about == "input" and not plan.is_interactive:
        return _NOT_INTERACTIVE
    return "its run has a question open already" if plan.question else None


def _may_take_input(plan: Plan, event: e.InputGiven) -> str | None:
    if not plan.is_interactive:
        return _NOT_INTERACTIVE
    return "it needed approval, and so does each input" if plan.request else None


def _may_answer(plan: Plan, event: e.QuestionAnswered) -> str | None:
    if event.approved and plan.is_overdue(event.at_ms):
        return "the question had expired"
    if event.approved and plan.question and event.channel not in plan.question.channels:
        return f"it can be approved only through {', '.join(plan.question.channels)}"
    return _answers_request(plan, event)


def _question_closed(plan: Plan, event: Public[Any]) -> Plan:
    return replace(plan, length=plan.length + 1, question=None)


def _may_expire(plan: Plan, event: e.ApprovalExpired | e.QuestionExpired) -> str | None:
    return _answers_request(plan, event) if plan.is_overdue(event.at_ms) else "it was not yet due"


def _may_start(plan: Plan, event: e.RunStarted) -> str | None:
    if plan.approval and plan.is_overdue(event.at_ms):
        return "the approval had expired"
    if plan.terms and event.sandbox != plan.terms.sandbox:
        return f"it was planned for a {plan.terms.sandbox} sandbox, not a {event.sandbox} one"
    return None


def _may_erase(plan: Plan, event: e.PlanErased) -> str | None:
    if plan.erasure:
        return "it is erased already"
    return None if len(event.indexes) == plan.length else "erasure takes a whole plan"


Guard = Callable[[Plan, Any], str | None]
_PENDING = frozenset({"pending"})

# Event type -> the statuses it may follow, its further condition, and the state after it.
STEPS: dict[type, tuple[frozenset[str], Guard | None, Callable[[Plan, Any], Plan]]] = {
    e.IntentStated: (
        frozenset({"new", "cleared", "voided"}),
        _may_restate,
        lambda plan, event: Plan(
            plan.id,
            "stated",
            plan.length + 1,
            event,
            plan.terms,
            has_unknown=plan.has_unknown,
            features=plan.features,
        ),
    ),
    e.PlanDrafted: (
        frozenset({"stated"}),
        _may_draft,
        lambda plan, event: replace(plan, status="drafted", length=plan.length + 1, terms=event),
    ),
    e.PolicyDecided: (frozenset({"drafted"}), None, _decided),
    e.ApprovalRequested: (
        frozenset({"judged"}),
        None,
        lambda plan, event: replace(plan, status="pending", length=plan.length + 1, request=event),
    ),
    e.ApprovalGranted: (
        _PENDING,
        _may_grant,
        lambda plan, event: replace(
            plan, status="approved", length=plan.length + 1, approval=event
        ),
    ),
    e.ApprovalDenied: (_PENDING, _answers_request, _to("denied")),
    e.ApprovalUnanswered: (_PENDING | _MAY_ASK, _answers_request, _to(None)),
    e.ApprovalExpired: (AWAITING, _may_expire, _to("expired")),
    e.ApprovalVoided: (AWAITING, _answers_request, _to("voided")),
    e.PlanCancelled: (STARTABLE | AWAITING, None, _to("cancelled")),
    e.RunStarted: (
        STARTABLE,
        _may_start,
        lambda plan, event: replace(plan, status="running", length=plan.length + 1, start=event),
    ),
    e.RunPaused: (frozenset({"running"}), None, _to("paused")),
    e.RunResumed: (frozenset({"paused"}), None, _to("running")),
    e.RunCancelRequested: (frozenset({"running", "paused"}), None, _to("stopping")),
    e.QuestionAsked: (
        _MAY_ASK,
        _may_ask,
        lambda plan, event: replace(plan, length=plan.length + 1, question=event),
    ),
    e.QuestionAnswered: (_MAY_ASK, _may_answer, _question_closed),
    e.QuestionExpired: (_MAY_ASK, _may_expire, _question_closed),
    e.InputGiven: (_MAY_ASK, _may_take_input, _to(None)),
    e.RunFinished: (
        ACTIVE,
        None,
        lambda plan, event: replace(plan, status=event.status, length=plan.length + 1, end=event),
    ),
    e.RunLost: (ACTIVE, None, _to("lost")),
    e.FeaturesRequired: (
        frozenset({"drafted", "judged"}) | STARTABLE | AWAITING | ACTIVE,
        None,
        lambda plan, event: replace(
            plan, length=plan.length + 1, features=plan.features + event.requires
        ),
    ),
    e.PlanErased: (
        CLOSED,
        _may_erase,
        lambda plan, event: replace(plan, length=plan.length + 1, erasure=event),
    ),
}


def evolve(plan: Plan, event: Public[Any]) -> Plan:
    if step := STEPS.get(type(event)):
        plan = step[2](plan, event)
    else:
        is_understood = only_annotates(event) and plan.length and not plan.has_unknown
        plan = replace(plan, length=plan.length + 1, has_unknown=not is_understood)
    return replace(plan, status="stopping") if plan.has_unknown and plan.status in ACTIVE else plan


def violation(plan: Plan, event: Public[Any]) -> str | None:
    """Why `event` cannot come next in this plan, or None if it can."""
    if event.seq != plan.length:
        return f"its seq is {event.seq} where {plan.length} comes next"
    if plan.has_unknown:
        return None
    step = STEPS.get(type(event))
    if step and plan.status in step[0]:
        return step[1](plan, event) if step[1] else None
    if only_annotates(event) and plan.length:
        return "nothing may annotate an erased plan" if plan.erasure else None
    if isinstance(event, e.Unknown):
        return None
    return f"{type_name(event)} cannot follow the status {plan.status}"


def decide(plan: Plan, command: c.Action, now_ms: int, engine: str = "") -> list[Entry]:
    """The events that `command` causes when `engine` asks. Raises Refusal if it can cause none."""
    if plan.has_unknown and not is_always_allowed(plan, command, now_ms, engine):
        raise Refusal(
            "newer_release",
            f"Plan {plan.id} holds events from a newer term-mcp. Upgrade to act on it.",
        )
    entries = _entries(plan, command, now_ms)
    if any(event.requires for event, _ in entries):
        entries = _with_features_announced(plan, entries)
    state = plan
    for event, _ in entries:
        event = replace(event, at_ms=now_ms, seq=state.length)
        if fault := violation(state, event):
            in_order = event.is_annotation or state.status in STEPS[type(event)][0]
            raise _refusal(plan, command, fault, in_order=in_order)
        state = evolve(state, event)
    return entries


def is_always_allowed(plan: Plan, command: c.Action, now_ms: int, engine: str) -> bool:
    """Whatever a later release has written, an owner can stop its run and record the outcome."""
    if isinstance(command, c.Expire):
        return not plan.is_overdue(now_ms)
    is_owner = plan.start is not None and plan.start.engine == engine
    return is_owner and plan.status in ACTIVE and isinstance(command, c.Cancel | c.Finish | c.Lose)


def _with_features_announced(plan: Plan, entries: list[Entry]) -> list[Entry]:
    """Put a FeaturesRequired at the first place that allows one, from each new feature's use on."""
    announced: list[Entry] = []
    state, owed = plan, set[str]()
    for entry in entries:
        event = entry[0]
        owed |= set(event.requires).difference(state.features)
        if owed and state.status in STEPS[e.FeaturesRequired][0]:
            required = e.FeaturesRequired(requires=tuple(sorted(owed)))
            announced.append((required, Private()))
            state, owed = evolve(state, required), set()
        announced.append(entry)
        state = evolve(state, event)
    return announced


def _entries(plan: Plan, command: c.Action, now_ms: int) -> list[Entry]:
    match command:
        case c.Propose():
            return _proposal(plan, command, now_ms)
        case c.Start(by=by):
            if command.version != plan.version:
                raise _revised(plan)
            started = e.RunStarted(
                channel=by.channel,
                engine=command.engine,
                sandbox=command.sandbox,
                backend=command.backend,
            )
            return [(started, Act(actor=by.actor))]
        case c.Finish():
            if plan.start and plan.start.engine != command.engine:
                raise Refusal("not_owner", f"Only the process that started {plan.id} can end it.")
            return [(command.summary, command.outcome)]
        case c.Approve() | c.Deny() | c.LeaveUnanswered():
            return [_answer(plan, command, now_ms)]
        case c.Preview():
            return [_preview(plan, command)]
        case c.Expire():
            if (asked := plan.question or plan.request) and plan.is_overdue(now_ms):
                expired = e.QuestionExpired if plan.question else e.ApprovalExpired
                return [(expired(approval_id=asked.approval_id), Private())]
            return []
        case c.Ask():
            question = e.QuestionAsked(
                approval_id=command.approval_id,
                expires_at_ms=now_ms + command.timeout_ms,
                channels=command.channels,
                about=command.about,
            )
            return [(question, command.question)]
        case c.GiveInput(channel, input_id, given):
            return [(e.InputGiven(input_id=input_id, channel=channel), given)]
        case c.Connect(endpoint, grant_id):
            if plan.status not in ACTIVE:
                raise Refusal("wrong_status", f"Plan {plan.id} is not running.")
            return [(e.ConnectionAllowed(grant_id=grant_id), endpoint)]
        case c.RecordChanges(event, manifest):
            if plan.status not in ACTIVE and plan.status != "lost":
                raise Refusal("wrong_status", f"Plan {plan.id} is neither running nor lost.")
            return [(event, manifest)]
        case c.Pause(by):
            return [(e.RunPaused(channel=by.channel), Act(actor=by.actor))]
        case c.Resume(by):
            return [(e.RunResumed(channel=by.channel), Act(actor=by.actor))]
        case c.Cancel(by, reason):
            if plan.status == "stopping":
                return []
            kind = e.RunCancelRequested if plan.status in ACTIVE else e.PlanCancelled
            return [(kind(channel=by.channel), Act(actor=by.actor, reason=reason))]
        case c.Lose():
            return [(e.RunLost(), Private())]
        case c.Erase(by, indexes):
            return [(e.PlanErased(indexes=indexes, channel=by.channel), Act(actor=by.actor))]


def _proposal(plan: Plan, command: c.Propose, now_ms: int) -> list[Entry]:
    by, approval_id = command.by, command.approval_id
    entries: list[Entry] = []
    if plan.request and plan.status in AWAITING:
        voided = e.ApprovalVoided(approval_id=plan.request.approval_id, channel=by.channel)
        entries.append((voided, Act(actor=by.actor)))
    entries += [
        (e.IntentStated(session_id=command.session_id, channel=by.channel), command.intent),
        (replace(command.terms, version=plan.version + 1), command.draft),
        (command.decision, command.ruling),
    ]
    if command.decision.verdict != "ask":
        return entries
    expires_at_ms = now_ms + command.approval_timeout_ms
    request = e.ApprovalRequested(
        approval_id=approval_id, expires_at_ms=expires_at_ms, channels=command.channels
    )
    entries.append((request, command.forecast))
    if command.remembered:
        (first, grantor), *others = command.remembered
        granted = e.ApprovalGranted(
            approval_id=approval_id,
            channel="grant",
            expires_at_ms=min(expires_at_ms, *(g.expires_at_ms for g, _ in command.remembered)),
            grant_id=first.stream,
            other_grant_ids=tuple(grant.stream for grant, _ in others),
            requires=("grants",) if others else (),
        )
        entries.append((granted, Act(actor=grantor)))
    return entries


def _preview(plan: Plan, command: c.Preview) -> Entry:
    request, by = plan.request, command.by
    if request is None or plan.status != "pending":
        raise _refusal(plan, command, "", in_order=False)
    if request.approval_id != command.approval_id:
        raise _revised(plan)
    # A preview runs code that nobody has approved, so it takes a channel that could approve it.
    if by.channel not in request.channels:
        fault = f"it can be answered only through {', '.join(request.channels)}"
        raise _refusal(plan, command, fault, in_order=True)
    return e.PlanPreviewed(approval_id=command.approval_id, channel=by.channel), Act(actor=by.actor)


def _answer(plan: Plan, command: c.Approve | c.Deny | c.LeaveUnanswered, now_ms: int) -> Entry:
    request, by = plan.request, command.by
    if plan.start and not (request and request.approval_id == command.approval_id):
        return _answer_to_question(plan, command)
    # Consent covers the version that the approver saw, never a later one.
    if request is None or request.approval_id != command.approval_id:
        if plan.version > 1:
            raise _revised(plan)
        raise Refusal("no_such_approval", f"Plan {plan.id} never asked for that approval.")
    names: dict[str, Any] = {"approval_id": command.approval_id, "channel": by.channel}
    if isinstance(command, c.Deny):
        return e.ApprovalDenied(**names), Act(actor=by.actor, reason=command.reason)
    if isinstance(command, c.LeaveUnanswered):
        return e.ApprovalUnanswered(**names, action=command.action), Act(actor=by.actor)
    # An unused approval lasts as long as its request could have.
    expires_at_ms = now_ms + request.expires_at_ms - request.at_ms
    return e.ApprovalGranted(**names, expires_at_ms=expires_at_ms), Act(actor=by.actor)


def _answer_to_question(plan: Plan, command: c.Approve | c.Deny | c.LeaveUnanswered) -> Entry:
    by = command.by
    if plan.awaited is None or plan.awaited.approval_id != command.approval_id:
        raise Refusal(
            "no_such_approval",
            f"Plan {plan.id} no longer waits for that answer. Nothing was changed. "
            f"`term-mcp show {plan.id[:8]}` tells its story.",
        )
    names: dict[str, Any] = {"approval_id": command.approval_id, "channel": by.channel}
    if isinstance(command, c.LeaveUnanswered):
        return e.ApprovalUnanswered(**names, action=command.action), Act(actor=by.actor)
    reason = command.reason if isinstance(command, c.Deny) else ""
    answered = e.QuestionAnswered(**names, approved=isinstance(command, c.Approve))
    return answered, Act(actor=by.actor, reason=reason)


_STATE_WORDS = {
    "new": "does not exist",
    "cleared": "has not started",
    "pending": "is waiting for approval",
    "approved": "is approved and has not started",
    "running": "is running",
    "paused": "is paused",
    "stopping": "is being cancelled",
    "succeeded": "has succeeded",
    "failed": "has failed",
    "timed_out": "has timed out",
    "expired": "has expired",
}
_VERBS = {
    c.Propose: "revised",
    c.Approve: "approved",
    c.Preview: "previewed",
    c.Deny: "denied",
    c.LeaveUnanswered: "answered",
    c.Start: "started",
    c.Pause: "paused",
    c.Resume: "resumed",
    c.Cancel: "cancelled",
    c.Ask: "put to a person",
    c.GiveInput: "typed into",
    c.Erase: "erased",
}


def _refusal(plan: Plan, command: c.Action, fault: str, *, in_order: bool) -> Refusal:
    verb = _VERBS.get(type(command), "closed")
    if in_order:
        return Refusal("not_allowed", f"Plan {plan.id} was not {verb}: {fault}.")
    state = _STATE_WORDS.get(plan.status, f"was {plan.status}")
    if plan.status in CLOSED and isinstance(command, c.Propose | c.Start | c.Approve):
        fix = "To run the command, make a new plan."
    elif isinstance(command, c.Erase):
        fix = f"Let it end, or run `term-mcp cancel {plan.id[:8]}`."
    else:
        fix = f"`term-mcp show {plan.id[:8]}` tells its story."
    return Refusal("wrong_status", f"Plan {plan.id} {state}, so it cannot be {verb}. {fix}")


def _revised(plan: Plan) -> Refusal:
    return Refusal(
        "plan_revised",
        f"Plan {plan.id} was revised and is now at version {plan.version}. Nothing was changed. "
        f"Review it with `term-mcp show {plan.id[:8]}`, then answer that version.",
    )
