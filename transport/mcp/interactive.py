"""When to reply about an interactive run, and with what."""

from typing import TypeVar

import anyio

from ledger.engine.jobs.prompts import LONG_SILENCE_S, PromptWatch
from ledger.format import events as e
from ledger.format.output import Output
from ledger.plan.plan_events import Story
from projections.display.status import attributed
from transport.mcp import replies
from transport.mcp.call import Call
from transport.mcp.wire import Json

T = TypeVar("T")
POLL_S = 0.015
_RUNS_REMEMBERED = 1024


def shown_so_far(call: Call, story: Story) -> tuple[int, int]:
    return call.loader.shown_bytes.get(story.plan.id, (0, 0))


def note_shown(call: Call, story: Story, output: Output | None) -> None:
    if output and any(totals := (output.stdout.total_bytes, output.stderr.total_bytes)):
        _remember(call.loader.shown_bytes, story, totals)


def _remember(by_plan: dict[str, T], story: Story, value: T) -> None:
    by_plan[story.plan.id] = value
    if len(by_plan) > _RUNS_REMEMBERED:
        del by_plan[next(iter(by_plan))]


async def wait_for_prompt(
    call: Call, story: Story, deadline: float, *, after: int, lines: int, is_patient: bool
) -> Story:
    """Until a prompt follows byte `after` and the echo of `lines` lines, or the run ends or asks.

    Unless `is_patient`, a long silence also ends the wait.
    """
    engine, watch = call.engine, PromptWatch(after, lines)
    while not (story.plan.end or story.plan.awaited) and anyio.current_time() < deadline:
        story = await engine.follow(story, call.by, POLL_S, until_asked=True)
        has_prompt = watch.sees_prompt(await engine.output(story) or Output())
        if has_prompt or (watch.is_silent and not is_patient):
            break
    return story


async def wait_for_first_prompt(call: Call, story: Story) -> Story:
    """The first thing that a run asks for may be a password."""
    if any(_is_input(event.public) for event in story.events):
        return story
    while call.engine.is_preparing(story.plan.id) and not story.plan.end:
        story = await call.engine.follow(story, call.by, POLL_S)
    deadline = anyio.current_time() + LONG_SILENCE_S * bool(story.plan.start)
    return await wait_for_prompt(call, story, deadline, after=0, lines=0, is_patient=True)


def _is_input(event: object) -> bool:
    is_held = isinstance(event, e.QuestionAsked) and event.about == "input"
    return is_held or isinstance(event, e.InputGiven)


def input_reply(call: Call, story: Story, output: Output | None, text: str) -> Json:
    fields = replies.run_fields(
        story, output, call.engine.live_notes(story.plan.id), shown_so_far(call, story)
    )
    note_shown(call, story, output)
    notes, refusal = [], why_not_typed(call, story)
    if replies.holds_input(story.plan):
        fields["status"] = "pending_approval"
    elif refusal:
        notes.append(refusal)
        _remember(call.loader.refusal_shown_at, story, len(story.events))
    elif text[-1:].isprintable() and text and not story.plan.end:
        notes.append("The text did not end in a newline, so Enter was not pressed.")
    if notes:
        fields["reasons"] = [*notes, *fields.get("reasons", ())]
    return replies.fields_reply(fields, is_error=bool(refusal) or replies.is_refused(story.plan))


def why_not_typed(call: Call, story: Story) -> str | None:
    """About the newest input, unless a reply has already said it."""
    publics = [event.public for event in story.events]
    for event in reversed(publics[call.loader.refusal_shown_at.get(story.plan.id, 0) :]):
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
