"""The tools. Each is a few calls of the engine, which holds every rule."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from anyio import to_thread

from ledger.clock import wall_clock_ms
from ledger.engine.history.undo import undo_request
from ledger.engine.jobs.inputs import Keys
from ledger.engine.sessions import Session
from ledger.errors import BadInput, Problem, Refusal
from ledger.format.bodies import UndoTerms
from ledger.format.output import Output
from ledger.plan.actions import Approve, Caller, Cancel
from ledger.plan.plan_events import Story
from ledger.store.reader import Reader
from ledger.tasks import task_group
from projections.display.status import UNFINISHED, ShownStatus
from transport.mcp import approval, arguments, excerpts, interactive, replies, wire
from transport.mcp.arguments import (
    NoArguments,
    OutputPage,
    PlanTarget,
    Proposal,
    RunArguments,
    Typing,
    Wait,
)
from transport.mcp.call import Call
from transport.mcp.catalog import MAX_SHOWN_BYTES
from transport.mcp.progress import ProgressNotifier
from transport.mcp.resources import encoded_receipt
from transport.mcp.wire import Json, RpcError

if TYPE_CHECKING:
    from projections.query.history import History

T = TypeVar("T")

_CANCEL_WAIT_S = 5
_LATEST_AMONG_PLANS = 100


async def call_tool(call: Call) -> Json:
    name = call.params.name or ""
    if name not in _TOOLS:
        known = ", ".join(_TOOLS)
        raise RpcError(wire.INVALID_PARAMS, f"There is no tool {name[:80]!r}. Use {known}.")
    tool, kind = _TOOLS[name]
    try:
        given = arguments.parse(call.params.arguments, kind)
        await call.loader.load()
        return await tool(call, given)
    except approval.InputRequired as question:
        return question.result
    except Problem as problem:
        return replies.problem_reply(str(problem))


async def _run(call: Call, given: RunArguments) -> Json:
    engine, story = call.engine, None
    if given.plan_id and (given.command or given.cwd or given.stdin or given.timeout_seconds):
        raise BadInput(
            "Give plan_id to carry on with a plan, or command to make a new one, not both. "
            "Nothing ran. terminal_plan can revise a plan that has not started."
        )
    deadline = _deadline(given)
    if plan_id := approval.plan_of_retry(call):
        story = await engine.story(plan_id)
    elif given.plan_id:
        story = await _named(call, given)
        if given.background or given.interactive:
            _check_manner(story, given)
    had_started = bool(story and story.plan.start)
    with ProgressNotifier(call) as progress:
        story = story or await engine.submit(
            given.request(), call.by, call.session(given.session_id), listener=progress.listener
        )
        plan = story.plan
        only_start = plan.is_interactive or (plan.is_background and not had_started)
        story = await _carry_on(call, story, deadline, progress, only_start=only_start)
        if plan.is_interactive and (had_started or not plan.is_background):
            after = interactive.shown_so_far(call, story)[0]
            story = await interactive.wait_for_prompt(
                call, story, deadline, after=after, lines=0, is_patient=bool(given.wait_seconds)
            )
    output = await engine.output(story)
    if plan.is_interactive:
        interactive.note_shown(call, story, output)
    return replies.run_reply(story, output, engine.live_notes(plan.id))


async def _input(call: Call, given: Typing) -> Json:
    engine, deadline, story = call.engine, _deadline(given), await _named(call, given)
    text, after = given.text or "", interactive.shown_so_far(call, story)[0]
    if text and story.plan.is_interactive:
        story = await interactive.wait_for_first_prompt(call, story)
    if text or given.eof or not story.plan.is_interactive:
        after = (await engine.output(story) or Output()).stdout.total_bytes
        if not approval.plan_of_retry(call):
            story = await engine.type_into(story, Keys(text, bool(given.eof)), call.by)
    with ProgressNotifier(call) as progress:
        story = await _carry_on(call, story, deadline, progress, only_start=True)
        if not interactive.why_not_typed(call, story):
            is_patient, lines = bool(given.wait_seconds), text.count("\n")
            story = await interactive.wait_for_prompt(
                call, story, deadline, after=after, lines=lines, is_patient=is_patient
            )
    return interactive.input_reply(call, story, await engine.output(story), text)


async def _jobs(call: Call, given: NoArguments) -> Json:
    from projections.query.jobs import current_jobs, job_record

    workspace = str(call.engine.settings.workspace_root)
    found = await _in_history(call, lambda past: current_jobs(past, workspace, wall_clock_ms()))
    return replies.json_reply({"jobs": list(map(job_record, found))})


async def _undo(call: Call, given: Wait) -> Json:
    engine, deadline = call.engine, _deadline(given)
    if plan_id := approval.plan_of_retry(call):
        story = await engine.story(plan_id)
    else:
        target = await _named(call, given)
        request = undo_request(UndoTerms((target.plan.id,)))
        story = await engine.submit(request, call.by, Session(_session_id(target)))
    with ProgressNotifier(call) as progress:
        story = await _carry_on(call, story, deadline, progress)
    return replies.run_reply(story, await engine.output(story))


async def _plan(call: Call, given: Proposal) -> Json:
    request, session = given.request(), call.session(given.session_id)
    if given.plan_id:
        session = Session(_session_id(await _named(call, given)))
    story = await call.engine.submit(
        request, call.by, session, start=False, revise=given.plan_id or None
    )
    approval.close_forms(call, story.plan.id)
    return replies.json_reply(replies.plan_fields(story))


async def _approve(call: Call, given: Wait) -> Json:
    deadline, story = _deadline(given), await _named(call, given)
    plan = story.plan
    if plan.awaited and approval.is_open_to(call, story, "tool"):
        command = Approve(Caller("tool", call.by.actor), plan.awaited.approval_id)
        story = await call.engine.act(plan.id, command)
    with ProgressNotifier(call) as progress:
        story = await _carry_on(call, story, deadline, progress, start=False)
    fields = replies.plan_fields(story)
    return replies.json_reply(fields, is_error=replies.is_refused(story.plan))


async def _execute(call: Call, given: Wait) -> Json:
    deadline, story = _deadline(given), await _named(call, given)
    # Progress would turn an HTTP reply into an event, and clients cap those below a full receipt.
    with ProgressNotifier(call, is_wanted=call.peer.transport == "stdio") as progress:
        only_start = _is_job(story) and not story.plan.start
        story = await _carry_on(call, story, deadline, progress, only_start=only_start)
    output = await call.engine.output(story)
    if story.plan.end is None:
        return replies.run_reply(story, output, call.engine.live_notes(story.plan.id))
    receipt = await encoded_receipt(call.engine, story)
    return replies.receipt_reply(receipt, story, output, is_error=replies.is_refused(story.plan))


async def _cancel(call: Call, given: PlanTarget) -> Json:
    engine, stopping = call.engine, []
    if given.plan_id:
        stories = [await _named(call, given)]
    else:
        stories = await _in_session(call, given, UNFINISHED, list)
    for story in stories:
        approval.close_forms(call, story.plan.id)
        with suppress(Refusal):
            stopping.append(await engine.act(story.plan.id, Cancel(call.by)))
    # The caller may ask for the receipt next, so let the processes end first.
    async with task_group() as tasks:
        for story in stopping:
            tasks.start_soon(engine.follow, story, call.by, _CANCEL_WAIT_S)
    fields: Json = {"cancelled": bool(stopping), "plan_ids": [story.plan.id for story in stopping]}
    if not stopping:
        fields["reasons"] = ["Nothing was running or waiting."]
    return replies.json_reply(fields)


async def _receipt(call: Call, given: PlanTarget) -> Json:
    engine = call.engine
    story = await (_named(call, given) if given.plan_id else _in_session(call, given, (), _latest))
    if story is None:
        return replies.json_reply({"receipt": None, "reasons": ["No plan has ended yet."]})
    if story.plan.end is None:
        step = replies.next_step(story.plan)
        raise Refusal("no_receipt", f"Plan {story.plan.id} has no receipt until it ends. {step}")
    receipt = await encoded_receipt(engine, story)
    await engine.record_receipt_read(story.plan.id, call.by, call.session(given.session_id))
    return replies.receipt_reply(receipt, story, await engine.output(story), is_error=False)


async def _output(call: Call, given: OutputPage) -> Json:
    from projections.query.filters import searcher

    engine, story = call.engine, await _named(call, given)
    plan, name = story.plan, given.stream or "stdout"
    output = await engine.output(story)
    if output is None:
        raise Refusal("no_output", f"The output of plan {plan.id} was deleted from the ledger.")
    stream = output.stdout if name == "stdout" else output.stderr
    total_bytes, offset = stream.total_bytes, given.offset or 0
    offset = min(offset, total_bytes) if offset >= 0 else max(0, total_bytes + offset)
    limit = min(given.limit or MAX_SHOWN_BYTES, MAX_SHOWN_BYTES)
    notes = []
    if given.pattern:
        search = searcher(given.pattern)
        page = await to_thread.run_sync(excerpts.matches, stream, offset, limit, search)
        notes += [] if page.text else ["No line matches."]
    else:
        page = excerpts.page(stream, offset, limit)
    return replies.page_reply(plan, name, stream, page, notes)


async def _carry_on(
    call: Call,
    story: Story,
    deadline: float,
    progress: ProgressNotifier,
    *,
    start: bool = True,
    only_start: bool = False,
) -> Story:
    """Take a plan through approval, and with `start` on to its end, until `deadline`.

    With `only_start`, its end is not waited for.
    """
    engine, now = call.engine, asyncio.get_running_loop().time
    try:
        while True:
            if story.plan.awaited:
                # Records an expiry, so that nobody is asked about a request that has lapsed.
                story = await engine.follow(story, call.by, 0, start=False)
            if asked := story.plan.awaited:
                progress.activity = f"Waiting for the user to {replies.how_to_approve(story.plan)}"
                story = await approval.wait_for_answer(
                    call, story, deadline - now(), insist=not start
                )
                progress.activity = "Running"
                if story.plan.status == "pending" or story.plan.awaited == asked:
                    return story
            approval.close_forms(call, story.plan.id)
            story = await engine.follow(
                story,
                call.by,
                0 if only_start else deadline - now(),
                start=start,
                until_asked=True,
                listener=progress.listener,
            )
            if not (start and story.plan.awaited):
                return story
    except asyncio.CancelledError:
        approval.close_forms(call, story.plan.id)
        # A job that has started belongs to no one request.
        if not (_is_job(story) and story.plan.start):
            await call.cancel_if_withdrawn(story.plan.id)
        raise


def _check_manner(story: Story, given: RunArguments) -> None:
    plan = story.plan
    if (given.background and not plan.is_background) or (
        given.interactive and not plan.is_interactive
    ):
        raise BadInput(
            "`background` and `interactive` are part of a plan, so they go with command, not with "
            "plan_id. Nothing was changed. Cancel the plan, and send the command again."
        )


async def _named(call: Call, given: PlanTarget) -> Story:
    if not given.plan_id:
        raise BadInput("Give plan_id, as terminal_run or terminal_plan returned it.")
    story = await call.engine.story(given.plan_id)
    if given.session_id and given.session_id != _session_id(story):
        raise BadInput(f"Plan {story.plan.id} belongs to another session. Leave session_id out.")
    return story


async def _in_session(
    call: Call,
    given: PlanTarget,
    statuses: tuple[ShownStatus, ...],
    choose: Callable[[Iterator[Story]], T],
) -> T:
    """`choose` gets the session's plans, newest first."""
    from projections.query.filters import Filters

    if not (given.session_id or call.shared_session):
        raise BadInput("Give plan_id or session_id, as terminal_run or terminal_plan returned it.")
    session = call.session(given.session_id)
    call.engine.check_session(session)
    filters = Filters(session=session.id, statuses=statuses)
    return await _in_history(call, lambda past: choose(past.plans(filters, newest_first=True)))


async def _in_history(call: Call, query: "Callable[[History], T]") -> T:
    from projections.query.history import History

    def look() -> T:
        with closing(Reader.open(call.engine.settings.term_mcp_home)) as reader:
            return query(History(reader))

    return await to_thread.run_sync(look)


def _latest(stories: Iterator[Story]) -> Story | None:
    """The plan that ended last, among the newest that have ended."""
    ended = islice((story for story in stories if story.plan.end), _LATEST_AMONG_PLANS)
    return max(ended, key=lambda story: story.plan.end.index if story.plan.end else 0, default=None)


def _is_job(story: Story) -> bool:
    return story.plan.is_background or story.plan.is_interactive


def _session_id(story: Story) -> str:
    assert story.plan.intent
    return story.plan.intent.session_id


def _deadline(given: Wait | RunArguments) -> float:
    return asyncio.get_running_loop().time() + arguments.wait_s(given)


_TOOLS: dict[str, tuple[Callable[[Call, Any], Awaitable[Json]], type[NoArguments]]] = {
    "terminal_run": (_run, RunArguments),
    "terminal_output": (_output, OutputPage),
    "terminal_input": (_input, Typing),
    "terminal_jobs": (_jobs, NoArguments),
    "terminal_undo": (_undo, Wait),
    "terminal_plan": (_plan, Proposal),
    "terminal_approve": (_approve, Wait),
    "terminal_execute": (_execute, Wait),
    "terminal_cancel": (_cancel, PlanTarget),
    "terminal_receipt": (_receipt, PlanTarget),
}
