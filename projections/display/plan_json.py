"""One plan as a flat record: what `ledger replay --json` and `show --json` print."""

from typing import Any

import msgspec

from ledger.format.events import RunFinished
from ledger.plan.plan_events import Story
from projections.display.connections import destinations_of
from projections.display.status import iso_time, reasons, shown_status


def plan_record(story: Story) -> dict[str, Any]:
    """Of its newest version. What did not happen, or is erased or withheld, is None."""
    plan, first, last = story.plan, story.events[0].public, story.events[-1].public
    ran = plan.end if isinstance(plan.end, RunFinished) else None
    intent, draft = story.private(plan.intent), story.private(plan.terms)
    ruling, approver = story.private(plan.decision), story.private(plan.approval)
    outcome = story.private(ran)
    changes = outcome and outcome.changes
    return {
        "plan_id": plan.id,
        "session_id": plan.intent and plan.intent.session_id,
        "status": shown_status(plan),
        "version": plan.version,
        "first_index": first.index,
        "last_index": last.index,
        "asked_at": iso_time(first.at_ms),
        "actor": intent and intent.actor,
        "channel": plan.intent and plan.intent.channel,
        "intent": intent and intent.why,
        "command": draft and draft.command,
        "stdin": draft and draft.stdin,
        "cwd": draft and draft.cwd,
        "workspace": draft and draft.workspace,
        "mode": plan.terms and plan.terms.mode,
        "verdict": plan.decision and plan.decision.verdict,
        "risk": plan.decision and plan.decision.risk,
        "rule": ruling and ruling.rule,
        "reasons": reasons(story),
        "approval_id": plan.request and plan.request.approval_id,
        "approved_by": approver and approver.actor,
        "approval_channel": plan.approval and plan.approval.channel,
        "sandbox": plan.start and plan.start.sandbox,
        "started_at": plan.start and iso_time(plan.start.at_ms),
        "ended_at": plan.end and iso_time(plan.end.at_ms),
        "duration_ms": ran and ran.duration_ms,
        "exit_code": ran and ran.exit_code,
        "signal": ran and ran.signal,
        "files_changed": ran and ran.files_changed,
        "changes": changes and msgspec.structs.asdict(changes),
        "destinations": list(map(msgspec.structs.asdict, destinations_of(story))),
        "erased": plan.erasure is not None,
    }
