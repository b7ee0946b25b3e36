"""Tool results. Some hosts show a model only the text and others only the structured form, so
each is complete alone."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from ledger.format.events import QuestionAsked, RunFinished
from ledger.format.output import Captured, Output
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.text import storable, visible
from projections.display.status import ending_reasons, iso_time, reasons, shown_status
from transport.mcp.catalog import MAX_SHOWN_BYTES
from transport.mcp.excerpts import Excerpt, Page, excerpts, excerpts_as_drawn
from transport.mcp.wire import Json, encode

# A model may poll a long run many times, and gets the whole excerpt when it ends.
MAX_LIVE_BYTES = 4000

_RUN_STATUS = {"lost": "failed", "paused": "running", "planned": "running", "approved": "running"}
_REFUSED = frozenset({"blocked", "denied", "expired", "cancelled", "timed_out", "lost"})
_REFUSAL_CODES = frozenset({"stage_refused", "launch_failed", "files_not_saved"})
_CHANGED_NAMES = 10
_STREAMS = ("stdout", "stderr")
_REDRAWN = (
    "Of a line with carriage returns, only the last frame is shown, as on a terminal. "
    "terminal_output has them all."
)
_NEXT = {
    "blocked": "Nothing ran, and the same command would be blocked again. Change it as the "
    "reasons say, or tell the user what you need.",
    "denied": "Nothing ran. Follow the reason, or ask the user; do not work around the denial.",
    "expired": "Nothing ran. If the user still wants it, send the command again.",
    "timed_out": "If it needs longer, send the command again with a larger timeout_seconds.",
    "lost": "It may have run in part or in full. Check its effects before you send it again.",
}
_WAITING = {
    "paused": "A person paused it.",
    "stopping": "It is being cancelled.",
    "cleared": "It waits for its turn.",
    "approved": "It is approved, and waits for its turn.",
}


def problem_reply(message: str) -> Json:
    """No structured form: clients would check it against the tool's output schema."""
    return {"content": [{"type": "text", "text": storable(message)}], "isError": True}


def json_reply(fields: Json, *, is_error: bool = False) -> Json:
    return reply(encode(fields).decode(), fields, is_error=is_error)


def reply(text: str, structured: object, *, is_error: bool = False) -> Json:
    content = [{"type": "text", "text": text}]
    return {"content": content, "structuredContent": structured, "isError": is_error}


def labelled(fields: Json, bodies: tuple[str, ...]) -> str:
    """A line for each field, then the `bodies`. Output comes last, so it cannot pose as a field."""
    lines = []
    for name, value in fields.items():
        if name == "reasons":
            lines += [f"reason: {visible(reason)}" for reason in value]
        elif name == "changes":
            lines.append(f"changes: {visible(encode(value).decode())}")
        elif name not in bodies:
            lines.append(f"{name}: {value}")
    for name in bodies:
        if body := fields.get(name):
            lines[-1] = lines[-1].removesuffix("\n")
            lines += (f"--- {name} ---", body)
    return "\n".join(lines)


def is_refused(plan: Plan) -> bool:
    """A command that ran and exited with an error is not refused."""
    end = plan.end
    is_failed_undo = plan.status == "failed" and plan.is_undo
    return (
        plan.status in _REFUSED
        or is_failed_undo
        or (isinstance(end, RunFinished) and not _REFUSAL_CODES.isdisjoint(end.codes))
    )


def holds_input(plan: Plan) -> bool:
    return isinstance(plan.awaited, QuestionAsked) and plan.awaited.about == "input"


def run_status(plan: Plan) -> str:
    status = shown_status(plan)
    return _RUN_STATUS.get(status, status)


def run_reply(story: Story, output: Output | None, live_notes: Sequence[str] = ()) -> Json:
    return fields_reply(run_fields(story, output, live_notes), is_error=is_refused(story.plan))


def fields_reply(fields: Json, *, is_error: bool) -> Json:
    return reply(labelled(fields, _STREAMS), fields, is_error=is_error)


def run_fields(
    story: Story,
    output: Output | None,
    live_notes: Sequence[str],
    since: tuple[int, int] | None = None,
) -> Json:
    """Where a plan stands. `output` is None if it was erased or pruned. `since` skips its start."""
    plan, end = story.plan, story.plan.end
    assert plan.intent
    fields: Json = {"status": run_status(plan)}
    if isinstance(end, RunFinished) and end.exit_code is not None:
        fields["exit_code"] = end.exit_code
    fields["plan_id"] = plan.id
    fields["session_id"] = plan.intent.session_id
    if end:
        fields["receipt_id"] = plan.id
    elif plan.awaited:
        fields["approval_id"] = plan.awaited.approval_id
    notes, steps = [*_notes(story), *live_notes], [next_step(plan)]
    if output is None:
        notes.append("Its output has been deleted from the ledger.")
    elif plan.start:
        is_read = bool(plan.decision and not plan.decision.writes)
        most_bytes = MAX_SHOWN_BYTES if end or since else MAX_LIVE_BYTES
        output = output.since(since) if since else output
        shown = excerpts_as_drawn(output, most_bytes, is_read=is_read)
        fields["stdout"], fields["stderr"] = shown[0].text, shown[1].text
        if omitted_bytes := shown[0].omitted_bytes + shown[1].omitted_bytes:
            fields["omitted_bytes"] = omitted_bytes
            steps.append(_how_to_read_on(shown, since or (0, 0)))
        if redacted := output.stdout.redacted + output.stderr.redacted:
            fields["redacted"] = redacted
        if shown[0].redrawn_bytes or shown[1].redrawn_bytes:
            notes.append(_REDRAWN)
    if plan.decision and plan.decision.writes and (changes := _changes(story)):
        fields["changes"] = changes
    if notes:
        fields["reasons"] = notes
    if step := " ".join(steps).strip():
        fields["next"] = step
    return fields


def page_reply(plan: Plan, name: str, stream: Captured, page: Page, notes: list[str]) -> Json:
    fields: Json = {
        "status": run_status(plan) if plan.start or plan.end else shown_status(plan),
        "plan_id": plan.id,
        "stream": name,
        "offset": page.offset,
        "next_offset": page.next_offset,
        "total_bytes": stream.total_bytes,
        "output": page.text,
    }
    if stream.omitted_bytes:
        fields["omitted_bytes"] = stream.omitted_bytes
        notes.append(
            f"{stream.omitted_bytes} bytes from offset {len(stream.head)} were not kept, and "
            "cannot be read or searched."
        )
    if notes:
        fields["reasons"] = notes
    if page.next_offset < stream.total_bytes:
        fields["next"] = f"For more, repeat this call with offset {page.next_offset}."
    elif plan.end is None:
        fields["next"] = next_step(plan)
    return reply(labelled(fields, ("output",)), fields)


def plan_fields(story: Story) -> Json:
    plan = story.plan
    assert plan.intent and plan.terms and plan.decision
    draft, ruling = story.private(plan.terms), story.private(plan.decision)
    fields: Json = {
        "schema_version": "1.0",
        "id": plan.id,
        "session_id": plan.intent.session_id,
        "version": plan.version,
        "command": draft and draft.command,
        "cwd": draft and draft.cwd,
        "mode": plan.terms.mode,
        "status": "planned" if plan.status == "pending" else shown_status(plan),
        "created_at": iso_time(story.events[0].public.at_ms),
        "approved_at": plan.approval and iso_time(plan.approval.at_ms),
        "policy": {
            "allowed": plan.decision.verdict != "block",
            "risk": plan.decision.risk,
            "requires_approval": plan.decision.verdict == "ask",
            "reasons": reasons(story),
            "argv": ruling.words if ruling else (),
        },
        "limits": draft
        and {
            "timeout_seconds": draft.timeout_ms / 1000 or None,
            "max_output_bytes": draft.max_output_bytes,
        },
    }
    if plan.request:
        fields["approval_id"] = plan.request.approval_id
    if step := next_step(plan):
        fields["next"] = step
    return fields


def receipt_reply(encoded: bytes, story: Story, output: Output | None, *, is_error: bool) -> Json:
    text = encoded
    if output and len(encoded) > MAX_SHOWN_BYTES:
        fields, shown = msgspec.json.decode(encoded), excerpts(output, MAX_SHOWN_BYTES)
        # The signature covers the whole output, so it would not fit these excerpts.
        del fields["signature"]
        fields["stdout"], fields["stderr"] = shown[0].text, shown[1].text
        fields["next"] = f"This text is shortened. {how_to_export(story.plan)}"
        text = encode(fields)
    return reply(text.decode(), msgspec.Raw(encoded), is_error=is_error)


def how_to_export(plan: Plan) -> str:
    return (
        f"terminal_output reads the output, and `term-mcp export --plan {plan.id}` gives the "
        "user the signed receipt."
    )


def how_to_approve(plan: Plan) -> str:
    assert plan.awaited
    channels, ways = plan.awaited.channels, []
    if "cli" in channels:
        ways.append(f"run `term-mcp approve {plan.awaited.approval_id}` in their own terminal")
    if "console" in channels:
        ways.append("approve it in the term-mcp console")
    if "tool" in channels:
        ways.append("allow your call of terminal_approve")
    return " or ".join(ways) or "answer the form that terminal_approve opens"


def next_step(plan: Plan) -> str:
    if plan.end:
        return _NEXT.get(plan.status, "")
    again = f'call terminal_run with plan_id "{plan.id}"'
    if plan.status == "pending":
        return (
            f"Nothing has run, and only a person can approve it. Ask the user to "
            f"{how_to_approve(plan)}. Then {again}, which waits for the answer; do not send the "
            "command again."
        )
    if holds_input(plan):
        return (
            f"Ask the user to {how_to_approve(plan)}. Then call terminal_input with this plan_id "
            "and no text, for the new output; do not send the text again."
        )
    if plan.awaited:
        return f"Ask the user to {how_to_approve(plan)}. Then {again}."
    if plan.start is None:
        return f"It has not started. To go on, {again}."
    if plan.is_interactive:
        return "terminal_input types into it, or with no text waits; terminal_cancel stops it."
    if plan.is_background:
        return "It goes on by itself. terminal_output shows its output; terminal_cancel stops it."
    return f"To wait for it, {again}. terminal_output shows its output; terminal_cancel stops it."


def _changes(story: Story) -> Json:
    """Counts and the first names of source files, and counts alone for the rest."""
    from ledger.workspace.batches import recorded_event
    from ledger.workspace.layout import is_git_data
    from ledger.workspace.manifests import KIND_NAMES, net_kinds, unrestorable

    changed = recorded_event(story.events)
    if not (changed and (manifest := story.private(changed))):
        return {}
    files = [(path, kind) for path, kind in net_kinds(manifest.files) if not is_git_data(path)]
    fields: Json = dict(Counter(KIND_NAMES[kind] for _, kind in files))
    fields["files"] = [path for path, _ in files[:_CHANGED_NAMES]]
    fields |= {"git": changed.git, "rebuilt": changed.rebuilt}
    fields["not_saved"] = unrestorable(manifest)[:_CHANGED_NAMES]
    return {name: value for name, value in fields.items() if value}


def _notes(story: Story) -> list[str]:
    plan = story.plan
    if plan.status in ("blocked", "pending"):
        return reasons(story)
    if holds_input(plan):
        return ["An input is held until a person approves it. It has not been typed."]
    if plan.awaited and (question := story.private(plan.question)):
        return [f"Its connection to {question.subject} is held until a person approves it."]
    if plan.end is None:
        return [_WAITING[plan.status]] if plan.status in _WAITING else []
    is_plain = (
        isinstance(plan.end, RunFinished) and plan.status == "succeeded" and not plan.end.codes
    )
    return [] if is_plain else ending_reasons(story)


def _how_to_read_on(shown: tuple[Excerpt, Excerpt], since: tuple[int, int]) -> str:
    places = [
        f'stream "{name}" and offset {start + excerpt.omitted_from}'
        for name, excerpt, start in zip(_STREAMS, shown, since, strict=True)
        if excerpt.omitted_bytes
    ]
    return f"For the omitted part, call terminal_output with a pattern, or {', or '.join(places)}."
