"""A plan's status, and why it ended as it did, in the words that users see."""

from datetime import datetime, timedelta
from typing import Literal, cast

from ledger.format import events as e
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story

ShownStatus = Literal[
    "planned", "pending_approval", "approved", "running", "paused",
    "succeeded", "failed", "cancelled", "timed_out", "blocked", "denied", "expired", "lost",
]  # fmt: skip

RUNNING: tuple[ShownStatus, ...] = ("running", "paused")
WAITING: tuple[ShownStatus, ...] = ("planned", "pending_approval", "approved")
UNFINISHED = WAITING + RUNNING

_SHOWN = {
    **dict.fromkeys(("new", "stated", "drafted", "judged", "voided", "cleared"), "planned"),
    "pending": "pending_approval",
    "stopping": "running",
}
# For a plan that closed without an outcome: its built-in reason code and what that means.
# The sentences are part of the format, since receipts and bundles carry them.
_ENDINGS: dict[type, tuple[str, str]] = {
    e.ApprovalDenied: ("approval_denied", "Denied"),
    e.ApprovalExpired: ("approval_expired", "The approval was not given, or not used, in time"),
    e.PlanCancelled: ("cancelled_before_start", "Cancelled before it started"),
    e.RunLost: ("run_lost", "The process that ran it ended before it could record the outcome"),
}
_EPOCH = datetime(1970, 1, 1)
_MILLISECOND = timedelta(milliseconds=1)


def shown_status(plan: Plan) -> ShownStatus:
    return cast(ShownStatus, _SHOWN.get(plan.status, plan.status))


def answer_to(plan: Plan) -> e.ApprovalGranted | e.ApprovalDenied | None:
    """How its request for approval was answered, if it was."""
    return plan.end if isinstance(plan.end, e.ApprovalDenied) else plan.approval


def reason_codes(plan: Plan) -> list[str]:
    """Built-in codes, from public bodies alone."""
    codes = list(plan.decision.codes) if plan.decision else []
    if isinstance(plan.end, e.RunFinished):
        codes += plan.end.codes
    elif ending := _ENDINGS.get(type(plan.end)):
        codes.append(ending[0])
    return codes


def ending_reasons(story: Story) -> list[str]:
    """What there is to say about how a plan ended, beyond what policy said."""
    end = story.plan.end
    if isinstance(end, e.RunFinished):
        outcome = story.private(end)
        reasons = list(outcome.reasons if outcome else end.codes)
        for event in story.events if end.status == "cancelled" else ():
            if isinstance(event.public, e.RunCancelRequested):
                reasons.append(attributed(story, "Cancelled", event.public))
        return reasons
    if isinstance(end, e.ApprovalDenied | e.PlanCancelled):
        return [attributed(story, _ENDINGS[type(end)][1], end)]
    return [f"{_ENDINGS[type(end)][1]}."] if type(end) in _ENDINGS else []


def reasons(story: Story) -> list[str]:
    """What policy said, then how the plan ended."""
    ruling = story.private(story.plan.decision)
    return [*ruling.reasons, *ending_reasons(story)] if ruling else reason_codes(story.plan)


def iso_time(at_ms: int) -> str:
    return (_EPOCH + at_ms * _MILLISECOND).isoformat("T", "milliseconds") + "+00:00"


def attributed(
    story: Story,
    what: str,
    event: e.ApprovalDenied | e.PlanCancelled | e.RunCancelRequested | e.QuestionAnswered,
) -> str:
    act = story.private(event)
    text = f"{what} by {act.actor} through {event.channel}" if act else what
    return f"{text}: {act.reason}" if act and act.reason else f"{text}."
