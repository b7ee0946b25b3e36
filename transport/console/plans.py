"""The console's routes for making, steering and answering plans."""

from msgspec import Struct

from ledger.clock import wall_clock_ms
from ledger.engine import grants
from ledger.engine.request import Request
from ledger.errors import Refusal
from ledger.format.events import RunPaused
from ledger.plan.actions import Approve, Cancel, Deny, Pause, Resume
from ledger.plan.lifecycle import CLOSED, STARTABLE
from ledger.plan.plan_events import Story
from ledger.text import original
from projections.display.status import shown_status
from projections.display.times import duration_ms
from projections.query.filters import Filters
from projections.query.history import History
from projections.receipts.proven import prove_plan
from projections.receipts.receipt import has_receipt
from transport.console import views
from transport.console.request_context import RequestContext

MAX_SHOWN_REQUESTS = 50
_STEERING = {"running": ["pause", "cancel"], "paused": ["resume", "cancel"], "stopping": []}


class _Submission(Struct, frozen=True, forbid_unknown_fields=True):
    command: str
    cwd: str | None = None
    intent: str = ""
    timeout_seconds: float | None = None
    start: bool = False


class _Answer(Struct, frozen=True, forbid_unknown_fields=True):
    # Names the version that the page showed.
    approval_id: str
    remember: str | None = None
    reason: str = ""


async def submit(visit: RequestContext) -> object:
    given = visit.body(_Submission)
    request = Request(
        command=given.command,
        cwd=given.cwd,
        intent=given.intent,
        timeout_seconds=given.timeout_seconds,
    )
    story = await visit.engine.submit(request, visit.caller, visit.session, start=given.start)
    if given.start:
        # Where every slot was taken, this puts it in line.
        await visit.engine.follow(story, visit.caller, 0)
    return {"id": story.plan.id}


async def show(visit: RequestContext) -> object:
    story = await visit.story()
    plan, whole = story.plan, bool(visit.query("whole"))
    is_ours, output = visit.engine.owns(plan.id), await visit.engine.output(story)

    def describe(history: History) -> dict[str, object]:
        receipt = prove_plan(history.reader, plan.id).receipt() if has_receipt(plan) else None
        printed = views.printed(plan, output, is_ours=is_ours, whole=whole)
        return views.whole_plan(story, receipt) | printed

    return await visit.history(describe) | {"actions": _actions(visit, story)}


async def receipt(visit: RequestContext) -> object:
    story, share_safe = await visit.story(), bool(visit.query("share_safe"))
    if story.plan.status not in CLOSED:
        raise Refusal("wrong_status", f"Plan {story.plan.id} has no receipt until it ends.")
    return await visit.history(
        lambda history: prove_plan(history.reader, story.plan.id).receipt(share_safe=share_safe)
    )


async def execute(visit: RequestContext) -> object:
    # Whoever asks, this server runs only what belongs to its own workspace.
    story = await visit.engine.follow(await visit.engine.story(visit.id), visit.caller, 0)
    return {"status": shown_status(story.plan)}


async def pause(visit: RequestContext) -> None:
    await visit.engine.act((await visit.story()).plan.id, Pause(visit.caller))


async def resume(visit: RequestContext) -> None:
    story = await visit.story()
    if not _may_resume(visit, story):
        raise Refusal("not_allowed", "Someone else paused this plan. Ask them to resume it.")
    await visit.engine.act(story.plan.id, Resume(visit.caller))


async def cancel(visit: RequestContext) -> None:
    await visit.engine.act((await visit.story()).plan.id, Cancel(visit.caller))


async def approve(visit: RequestContext) -> None:
    answer = visit.body(_Answer)
    remember_ms = None if answer.remember is None else duration_ms(answer.remember)
    command = Approve(visit.caller, answer.approval_id)
    await visit.engine.approve((await visit.story()).plan.id, command, remember_ms)


async def deny(visit: RequestContext) -> None:
    answer = visit.body(_Answer)
    command = Deny(visit.caller, answer.approval_id, answer.reason)
    await visit.engine.act((await visit.story()).plan.id, command)


async def revoke(visit: RequestContext) -> None:
    name, by = visit.id, visit.caller
    await visit.toolkit.store.transact(lambda transaction: grants.revoke(transaction, name, by))


async def queue(visit: RequestContext) -> object:
    is_visible, now_ms = Filters(workspace=visit.workspace).matches, wall_clock_ms()

    def gather(history: History) -> object:
        waiting = list(filter(is_visible, history.queue(now_ms)))
        return {
            "requests": list(map(views.approval_request, waiting[:MAX_SHOWN_REQUESTS])),
            "more": len(waiting[MAX_SHOWN_REQUESTS:]),
            "remembered": [
                {
                    "id": grant.created.stream,
                    "plan_id": grant.created.plan_id,
                    "command": views.command_line(grant.story),
                    "expires_ms": grant.created.expires_at_ms,
                }
                for grant in history.grants(now_ms)
                if is_visible(grant.story)
            ],
        }

    return await visit.history(gather)


def _actions(visit: RequestContext, story: Story) -> list[str]:
    plan, draft = story.plan, story.private(story.plan.terms)
    if plan.status in CLOSED or draft is None or plan.intent is None:
        return []
    # A plan that an agent made is the agent's to start.
    is_from_here = plan.intent.channel == "console" and original(draft.workspace) == str(
        visit.engine.settings.workspace_root
    )
    if plan.status in STARTABLE and is_from_here and not visit.engine.owns(plan.id):
        return ["execute", "cancel"]
    return _STEERING.get(plan.status, ["cancel"]) if _may_resume(visit, story) else ["cancel"]


def _may_resume(visit: RequestContext, story: Story) -> bool:
    """An agent cannot undo a person's pause."""
    last = story.events[-1].public
    if visit.role == "operator" or not isinstance(last, RunPaused):
        return True
    act = story.private(last)
    return act is not None and act.actor == visit.caller.actor
