"""When to reply about an interactive run, and with what.

Nothing tells us that a program waits for input. A line that it leaves unfinished is taken for a
prompt, and a silence for a program that has none.
"""

import anyio

from ledger.format import events as e
from ledger.format.output import Output
from ledger.plan.plan_events import Story
from projections.display.status import attributed
from transport.mcp import replies
from transport.mcp.call import Call
from transport.mcp.wire import Json

POLL_S = 0.015
PROMPT_SILENCE_S = 0.05
LONG_SILENCE_S = 3.0
_RUNS_REMEMBERED = 1024


def shown_so_far(call: Call, story: Story) -> tuple[int, int]:
    return call.loader.shown_bytes.get(story.plan.id, (0, 0))


def note_shown(call: Call, story: Story, output: Output | None) -> None:
    shown = call.loader.shown_bytes
    if output and any(totals := (output.stdout.total_bytes, output.stderr.total_bytes)):
        shown[story.plan.id] = totals
    if len(shown) > _RUNS_REMEMBERED:
        del shown[next(iter(shown))]


async def wait_for_prompt(
    call: Call, story: Story, deadline: float, *, after: int, lines: int, is_patient: bool
) -> Story:
    """Until a prompt follows byte `after` and the echo of `lines` lines, or the run ends or asks.

    Unless `is_patient`, a long silence also ends the wait.
    """
    engine, size, changed_at = call.engine, 0, anyio.current_time()
    while not (story.plan.end or story.plan.awaited) and anyio.current_time() < deadline:
        story = await engine.follow(story, call.by, POLL_S, until_asked=True)
        new = (await engine.output(story) or Output()).stdout.since(after)
        now = anyio.current_time()
        if new.total_bytes != size:
            size, changed_at = new.total_bytes, now
        silence_s = now - changed_at
        if silence_s >= LONG_SILENCE_S and not is_patient:
            break
        if silence_s >= PROMPT_SILENCE_S and _ends_in_prompt(new.stored(), lines):
            break
    return story


def input_reply(call: Call, story: Story, output: Output | None, text: str) -> Json:
    fields = replies.run_fields(
        story, output, call.engine.live_notes(story.plan.id), shown_so_far(call, story)
    )
    note_shown(call, story, output)
    notes, refusal = [], why_not_typed(story)
    if replies.holds_input(story.plan):
        fields["status"] = "pending_approval"
    elif refusal:
        notes.append(refusal)
    elif text[-1:].isprintable() and text and not story.plan.end:
        notes.append("The text did not end in a newline, so Enter was not pressed.")
    if notes:
        fields["reasons"] = [*notes, *fields.get("reasons", ())]
    return replies.fields_reply(fields, is_error=bool(refusal) or replies.is_refused(story.plan))


def _ends_in_prompt(printed: bytes, lines: int) -> bool:
    return printed[-1:] not in (b"", b"\n", b"\r") and printed.count(b"\n") >= lines


def why_not_typed(story: Story) -> str | None:
    """About the newest input."""
    publics = [event.public for event in story.events]
    for event in reversed(publics):
        if isinstance(event, e.InputGiven):
            break
        if isinstance(event, e.QuestionAsked) and event.about == "input":
            closings = (e.QuestionAnswered, e.QuestionExpired)
            closing = next((p for p in publics[event.seq :] if isinstance(p, closings)), None)
            if isinstance(closing, e.QuestionAnswered):
                denial = attributed(story, "The last input was not typed. Denied", closing)
                return None if closing.approved else denial
            is_open = closing is None and story.plan.awaited
            return None if is_open else "The last input was not typed: nobody approved it in time."
    return None
