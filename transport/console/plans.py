"""The console's routes for making, steering and answering plans."""

from msgspec import Struct

from ledger.clock import wall_clock_ms
from ledger.engine.answers import paused_by_another
from ledger.engine.request import Request
from ledger.errors import Refusal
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


async def submit(context: RequestContext) -> object:
    given = context.body(_Submission)
    request = Request(
        command=given.command,
        cwd=given.cwd,
        intent=given.intent,
        timeout_seconds=given.timeout_seconds,
    )
    story = await context.engine.submit(request, context.caller, context.session, start=given.start)
    if given.start:
        # Where every slot was taken, this puts it in line.
        await context.engine.follow(story, context.caller, 0)
    return {"id": story.plan.id}


async def show(context: RequestContext) -> object:
    story = await context.story()
    plan, whole = story.plan, bool(context.query("whole"))
    is_ours, output = context.engine.owns(plan.id), await context.engine.output(story)

    def describe(history: History) -> dict[str, object]:
        receipt = prove_plan(history.reader, plan.id).receipt() if has_receipt(plan) else None
        printed = views.printed(plan, output, is_ours=is_ours, whole=whole)
        return views.whole_plan(story, receipt) | printed

    return await context.history(describe) | {"actions": _actions(context, story)}


async def receipt(context: RequestContext) -> object:
    story, share_safe = await context.story(), bool(context.query("share_safe"))
    if story.plan.status not in CLOSED:
        raise Refusal("wrong_status", f"Plan {story.plan.id} has no receipt until it ends.")
    return await context.history(
        lambda history: prove_plan(history.reader, story.plan.id).receipt(share_safe=share_safe)
    )


async def execute(context: RequestContext) -> object:
    # Whoever asks, this server runs only what belongs to its own workspace.
    story = await context.engine.follow(await context.engine.story(context.id), context.caller, 0)
    return {"status": shown_status(story.plan)}


async def pause(context: RequestContext) -> None:
    await context.engine.act((await context.story()).plan.id, Pause(context.caller))


async def resume(context: RequestContext) -> None:
    answer = Resume(context.caller, only_own_pause=context.role != "operator")
    await context.engine.act((await context.story()).plan.id, answer)


async def cancel(context: RequestContext) -> None:
    await context.engine.act((await context.story()).plan.id, Cancel(context.caller))


async def approve(context: RequestContext) -> None:
    answer = context.body(_Answer)
    remember_ms = None if answer.remember is None else duration_ms(answer.remember)
    command = Approve(context.caller, answer.approval_id)
    await context.engine.act((await context.story()).plan.id, command, remember_ms)


async def deny(context: RequestContext) -> None:
    answer = context.body(_Answer)
    command = Deny(context.caller, answer.approval_id, answer.reason)
    await context.engine.act((await context.story()).plan.id, command)


async def revoke(context: RequestContext) -> None:
    await context.engine.revoke(context.id, context.caller)


async def queue(context: RequestContext) -> object:
    is_visible, now_ms = Filters(workspace=context.workspace).matches, wall_clock_ms()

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

    return await context.history(gather)


def _actions(context: RequestContext, story: Story) -> list[str]:
    plan, draft = story.plan, story.private(story.plan.terms)
    if plan.status in CLOSED or draft is None or plan.intent is None:
        return []
    # A plan that an agent made is the agent's to start.
    is_from_here = plan.intent.channel == "console" and original(draft.workspace) == str(
        context.engine.settings.workspace_root
    )
    if plan.status in STARTABLE and is_from_here and not context.engine.owns(plan.id):
        return ["execute", "cancel"]
    if context.role != "operator" and paused_by_another(story, context.caller):
        return ["cancel"]
    return _STEERING.get(plan.status, ["cancel"])
