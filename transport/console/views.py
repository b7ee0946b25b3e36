"""Plans as the page shows them. All text is spelled out here, so none can hide or reorder."""

from typing import Literal

from msgspec import Struct

from ledger.consent.preview import Previewed, why_not
from ledger.format import events as e
from ledger.format.output import Captured, Output
from ledger.plan.lifecycle import ACTIVE, CLOSED, STARTABLE, Plan
from ledger.plan.plan_events import Story
from ledger.text import without_terminal_escapes
from projections.display import narrative, preview_text
from projections.display.amounts import duration
from projections.display.approval_view import review, review_lines
from projections.display.status import answer_to, ending_reasons, reasons, shown_status
from projections.query.history import Grant
from projections.receipts.proven import ProvenPlan
from projections.receipts.receipt import Receipt, has_receipt
from transport.console.diff_view import file_view
from transport.console.listing import Listed
from transport.console.text import plain, readable

ERASED = "(erased)"
# This much of each stream is shown until the user asks for all of it.
_HEAD_CHARACTERS, _TAIL_CHARACTERS = 8000, 40_000
_ROW_CHARACTERS = 300

# A colour of the page, or `later` or `skipped` for a step that has not happened.
State = Literal["good", "live", "wait", "bad", "stop", "calm", "later", "skipped"]
Standing = tuple[State, str, str]
_VERDICTS: dict[str, tuple[State, str]] = {
    "run": ("good", "Allowed"),
    "ask": ("good", "Ask a person"),
    "block": ("stop", "Blocked"),
}
_ENDED: dict[str, State] = {"succeeded": "good", "cancelled": "calm"}


class StepView(Struct, frozen=True):
    name: str
    state: State
    summary: str
    detail: str


def command_line(story: Story) -> str:
    draft = story.private(story.plan.terms)
    return readable(draft.command[:_ROW_CHARACTERS]) if draft else _absent(story)


def row(entry: Listed, *, is_ours: bool) -> dict[str, object]:
    """`is_ours` says that this server runs the plan, or will."""
    damage, story = entry.damage and readable(entry.damage), entry.story
    if story is None:
        return {"id": readable(entry.id), "status": "damaged", "damage": damage}
    plan = story.plan
    draft, intent = story.private(plan.terms), story.private(plan.intent)
    ran = plan.end if isinstance(plan.end, e.RunFinished) and not damage else None
    return {
        "id": plan.id,
        "at_ms": story.events[0].public.at_ms,
        "status": "damaged" if damage else _status(plan, entry.is_proven, is_ours),
        "damage": damage,
        "command": command_line(story),
        "workspace": readable(draft.workspace) if draft else _absent(story),
        "actor": readable(intent.actor) if intent else _absent(story),
        "session": plan.intent and plan.intent.session_id,
        "exit_code": ran and ran.exit_code,
        "duration_ms": ran and ran.duration_ms,
        "files_changed": ran and _source_files(ran),
    }


def _source_files(end: e.RunFinished) -> int | None:
    """0.1.0 did not count them apart from git's own and rebuilt ones."""
    return end.files_changed if end.source_changed is None else end.source_changed


def grant_row(grant: Grant) -> dict[str, object]:
    summary, plan = grant.summary(), grant.story.plan
    intent = grant.story.private(plan.intent)
    return {
        "id": grant.created.stream,
        "plan_id": grant.created.plan_id,
        "command": readable(summary["command"][:_ROW_CHARACTERS]),
        "folder": readable(summary["cwd"]),
        "actor": readable(intent.actor) if intent else _absent(grant.story),
        "session": plan.intent and plan.intent.session_id,
        "expires_ms": grant.created.expires_at_ms,
    }


def _absent(story: Story) -> str:
    return ERASED if story.plan.erasure else "(missing)"


def _status(plan: Plan, is_proven: bool, is_ours: bool) -> str:
    """An outcome is not stated as fact until a checkpoint covers it."""
    if _is_queued(plan, is_ours):
        return "queued"
    return "unproven" if plan.end and not is_proven else shown_status(plan)


def _is_queued(plan: Plan, is_ours: bool) -> bool:
    return is_ours and plan.status in STARTABLE


def approval_request(story: Story) -> dict[str, object]:
    shown, request = review(story), story.plan.awaited
    assert request
    return {
        "id": shown.approval_id,
        "plan_id": shown.plan_id,
        "session": shown.session_id,
        "risk": shown.risk,
        "command": plain(shown.summary[:_ROW_CHARACTERS]),
        "channels": shown.channels,
        "is_from_run": story.plan.start is not None,
        "can_remember": shown.can_remember,
        "can_preview": why_not(story) is None,
        "prefixes": shown.prefixes,
        "asked_ms": request.at_ms,
        "expires_ms": request.expires_at_ms,
        "lines": review_lines(shown, spell=readable),
    }


def previewed(result: Previewed) -> dict[str, object]:
    output, patches = result.end.output, preview_text.patches(result)
    return {
        "summary": list(map(readable, preview_text.summary(result))),
        "files": [file_view(change.path, change.kind, patch) for change, patch in patches],
        "stdout": _stream(output.stdout, whole=False)[0],
        "stderr": _stream(output.stderr, whole=False)[0],
    }


def whole_plan(proven: ProvenPlan, *, is_ours: bool) -> dict[str, object]:
    story, plan = proven.story, proven.story.plan
    receipt = proven.receipt() if proven.is_proven and has_receipt(plan) else None
    draft = story.private(plan.terms)
    # Once a plan has asked or started, policy's reasons are stale, so only its ending is explained.
    is_past_policy = plan.start or plan.request
    return {
        "id": plan.id,
        "status": _status(plan, proven.is_proven, is_ours),
        "command": plain(draft.command) if draft else ERASED,
        "stops_ms": plan.start.at_ms + draft.timeout_ms
        if plan.status == "paused" and plan.start and draft and draft.timeout_ms
        else None,
        "steps": _steps(story, receipt, is_ours),
        "reasons": list(map(readable, ending_reasons(story) if is_past_policy else reasons(story))),
        "review": approval_request(story) if plan.awaited else None,
        "files_changed": _source_files(plan.end) if isinstance(plan.end, e.RunFinished) else None,
        "signature": receipt and receipt.signature,
        "events": narrative.steps(story),
    }


def printed(plan: Plan, output: Output | None, *, whole: bool) -> dict[str, object]:
    is_live = plan.status in ACTIVE
    if output is None:
        return {"output_note": f"The output was {'erased' if plan.erasure else 'pruned'}."}
    if not (output.stdout.stored() or output.stderr.stored()):
        return {"output_note": "It printed nothing." if isinstance(plan.end, e.RunFinished) else ""}
    stdout, stdout_clipped = _stream(output.stdout, whole)
    stderr, stderr_clipped = _stream(output.stderr, whole)
    clipped = stdout_clipped or stderr_clipped
    return {"output": {"stdout": stdout, "stderr": stderr, "clipped": clipped, "live": is_live}}


def _stream(captured: Captured, whole: bool) -> tuple[str, bool]:
    text = without_terminal_escapes(captured.text()).replace("\r\n", "\n")
    hidden = len(text) - _HEAD_CHARACTERS - _TAIL_CHARACTERS
    if whole or hidden <= 0:
        return plain(text), False
    gap = f"\n[... {hidden:,} characters not shown ...]\n"
    return plain(text[:_HEAD_CHARACTERS] + gap + text[-_TAIL_CHARACTERS:]), True


def _steps(story: Story, receipt: Receipt | None, is_ours: bool) -> list[StepView]:
    plan = story.plan
    assert plan.intent and plan.terms and plan.decision
    intent, draft = story.private(plan.intent), story.private(plan.terms)
    ruling, decision = story.private(plan.decision), plan.decision
    limit = f"up to {duration(draft.timeout_ms)}" if draft and draft.timeout_ms else "no time limit"
    limit = f"{limit}, in {_folder(story)}" if draft else ""
    risk = "" if decision.risk == "blocked" else f"{decision.risk} risk, "
    rule = f"rule {ruling.rule}" if ruling and ruling.rule else f"class {decision.kind}"
    standings: dict[str, Standing] = {
        "Intent": (
            "good",
            f"From {plan.intent.channel}",
            intent.why or intent.actor if intent else "",
        ),
        "Plan": ("good", f"Version {plan.version}", limit),
        "Policy": (*_VERDICTS[decision.verdict], risk + rule),
        "Approval": _approval(story),
        "Process": _process(plan, is_ours),
        "Receipt": _receipt(plan, receipt),
    }
    return [
        StepView(name, state, summary, readable(detail[:_ROW_CHARACTERS]))
        for name, (state, summary, detail) in standings.items()
    ]


def _folder(story: Story) -> str:
    draft = story.private(story.plan.terms)
    assert draft
    is_root = draft.cwd == draft.workspace
    return "the workspace" if is_root else draft.cwd.removeprefix(f"{draft.workspace}/")


def _approval(story: Story) -> Standing:
    plan = story.plan
    if plan.request is None:
        return "skipped", "Not asked" if plan.status == "blocked" else "Not needed", ""
    if plan.status == "pending":
        return "wait", "Waiting", f"through {', '.join(plan.request.channels)}"
    if plan.status == "expired":
        return "calm", "Expired", "never used" if plan.approval else "never answered"
    answer = answer_to(plan)
    if answer is None:
        return "calm", "Withdrawn", ""
    act = story.private(answer)
    giver = f"by {act.actor}" if act else f"through {answer.channel}"
    if plan.status == "denied":
        return "stop", "Denied", giver
    return "good", "Remembered" if answer.channel == "grant" else "Approved", giver


def _process(plan: Plan, is_ours: bool) -> Standing:
    if _is_queued(plan, is_ours):
        return "wait", "Waiting for a slot", "MAX_PROCESSES commands are running"
    if plan.start is None:
        return ("skipped", "Never started", "") if plan.status in CLOSED else ("later", "", "")
    sandbox, end = f"sandbox {plan.start.sandbox}", plan.end
    if not isinstance(end, e.RunFinished):
        state: State = "bad" if end else "wait" if plan.status == "paused" else "live"
        return state, plan.status.capitalize(), sandbox
    summary = "Did not exit" if end.exit_code is None else f"Exit code {end.exit_code}"
    detail = f"{duration(end.duration_ms)}, {sandbox}"
    return _ENDED.get(end.status, "bad"), f"Signal {end.signal}" if end.signal else summary, detail


def _receipt(plan: Plan, receipt: Receipt | None) -> Standing:
    if receipt is None or plan.end is None:
        return "later", "", ""
    return "good", "Signed", f"{receipt.status}, event {plan.end.index:,}"
