"""The console's routes for making, steering and answering plans."""

from msgspec import Struct
from msgspec.structs import replace

from ledger.clock import wall_clock_ms
from ledger.consent.preview import run_preview
from ledger.engine.answers import paused_by_another
from ledger.engine.engine import Engine
from ledger.engine.request import Request
from ledger.errors import LedgerDamaged, NotFound
from ledger.plan.actions import Approve, Cancel, Deny, Pause, Resume
from ledger.plan.lifecycle import ACTIVE, CLOSED, STARTABLE
from ledger.plan.plan_events import Story
from ledger.text import original, visible
from projections.display.amounts import Progress
from projections.display.status import shown_status
from projections.display.times import duration_ms
from projections.query.filters import Filters
from projections.query.history import History
from projections.receipts.proven import ProvenPlan
from transport.console import views
from transport.console.listing import listed_plans, proven_plan
from transport.console.request_context import RequestContext
from transport.console.threads import in_thread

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
    prefixes: tuple[str, ...] = ()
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
    if given.start and story.plan.status == "pending":
        context.starter.start_when_approved(context.engine, story, context.caller)
    elif given.start:
        # Where every slot was taken, this puts it in line.
        await context.engine.follow(story, context.caller, 0)
    return {"id": story.plan.id}


async def show(context: RequestContext) -> object:
    proven = await _proven(context)
    story, plan, output = proven.story, proven.story.plan, proven.output
    is_ours = context.owns(plan.id)
    if plan.status in ACTIVE and isinstance(context.opened, Engine):
        output = await context.opened.output(story)
    whole = bool(context.query("whole"))

    def describe(_: Progress) -> dict[str, object]:
        printed = views.printed(plan, output, whole=whole)
        return views.whole_plan(proven, is_ours=is_ours) | printed

    return await in_thread(describe) | {"actions": _actions(context, story)}


async def receipt(context: RequestContext) -> object:
    proven, share_safe = await _proven(context), bool(context.query("share_safe"))
    return await in_thread(lambda _: proven.receipt(share_safe=share_safe))


async def execute(context: RequestContext) -> object:
    # Whoever asks, this server runs only what belongs to its own workspace.
    story = await context.engine.follow(await context.engine.story(context.id), context.caller, 0)
    return {"status": shown_status(story.plan)}


async def pause(context: RequestContext) -> None:
    await context.engine.act(await context.plan_id(), Pause(context.caller))


async def resume(context: RequestContext) -> None:
    answer = Resume(context.caller, only_own_pause=context.role != "operator")
    await context.engine.act(await context.plan_id(), answer)


async def cancel(context: RequestContext) -> None:
    await context.engine.act(await context.plan_id(), Cancel(context.caller))


async def approve(context: RequestContext) -> None:
    answer = context.body(_Answer)
    remember_ms = None if answer.remember is None else duration_ms(answer.remember)
    command = Approve(context.caller, answer.approval_id, answer.prefixes)
    await context.engine.act(await context.plan_id(), command, remember_ms)


async def preview(context: RequestContext) -> object:
    approval_id, story = context.body(_Answer).approval_id, (await _proven(context)).story
    result = await run_preview(context.engine.settings, story, approval_id, context.caller)
    return await in_thread(lambda _: views.previewed(result))


async def deny(context: RequestContext) -> None:
    answer = context.body(_Answer)
    command = Deny(context.caller, answer.approval_id, answer.reason)
    await context.engine.act(await context.plan_id(), command)


async def revoke(context: RequestContext) -> None:
    await context.engine.revoke(context.id, context.caller)


async def queue(context: RequestContext) -> object:
    everywhere, now_ms = Filters(workspace=context.workspace), wall_clock_ms()
    pending = replace(everywhere, awaiting=True)

    def gather(history: History) -> object:
        found, has_more = listed_plans(history, pending, MAX_SHOWN_REQUESTS, newest_first=False)
        damage = next((entry.damage for entry in found if entry.damage), None)
        sound = (entry.story for entry in found if entry.story and not entry.damage)
        waiting = [s for s in sound if s.plan.awaited and not s.plan.is_overdue(now_ms)]
        try:
            grants = [grant for grant in history.grants(now_ms) if everywhere.matches(grant.story)]
        except (LedgerDamaged, NotFound) as fault:
            grants, damage = [], str(fault)
        return {
            "requests": list(map(views.approval_request, waiting)),
            "more": has_more,
            # Nothing is recorded when a grant runs out, so the page is told when to ask again.
            "valid_ms": min((g.created.expires_at_ms - now_ms for g in grants), default=None),
            "remembered": list(map(views.grant_row, grants)),
            "damage": damage and visible(damage),
        }

    return await context.history(gather)


async def _proven(context: RequestContext) -> ProvenPlan:
    plan_id = await context.plan_id()
    return await context.history(lambda history: proven_plan(history.reader, plan_id))


def _actions(context: RequestContext, story: Story) -> list[str]:
    plan, draft = story.plan, story.private(story.plan.terms)
    if plan.status in CLOSED or not (draft and plan.intent and isinstance(context.opened, Engine)):
        return []
    # A plan that an agent made is the agent's to start.
    is_from_here = plan.intent.channel == "console" and original(draft.workspace) == str(
        context.settings.workspace_root
    )
    is_on_its_way = context.owns(plan.id) or context.starter.will_start(plan.id)
    if plan.status in STARTABLE and is_from_here and not is_on_its_way:
        return ["execute", "cancel"]
    if context.role != "operator" and paused_by_another(story, context.caller):
        return ["cancel"]
    return _STEERING.get(plan.status, ["cancel"])
