"""Asks a person through the host's own form, which MCP calls elicitation.

Only an accepted form whose `approve` is true approves, and only one where it is false denies.
Hosts decline forms that they never showed and accept empty ones, so every other answer leaves
the plan in the queue.
"""

import hmac
import logging
from functools import partial
from typing import Any, Literal

import anyio
import msgspec
from msgspec import Raw, Struct

from ledger.engine.engine import Engine
from ledger.engine.grants import ONE_KEY_MS
from ledger.errors import Problem, Refusal
from ledger.format.events import ApprovalUnanswered
from ledger.format.vocabulary import ApprovalChannel
from ledger.plan.actions import Approve, Caller, Deny, LeaveUnanswered
from ledger.plan.plan_events import Story
from ledger.store.home import Home, read_key
from ledger.tasks import first_of
from projections.display.approval_view import review
from transport.mcp import wire
from transport.mcp.call import Call, OpenForm
from transport.mcp.wire import Json, RpcError

MAX_OPEN_FORMS = 256

_FORM_KEY = "approval"

log = logging.getLogger(__name__)


class InputRequired(Exception):
    """Ends a modern call. The client shows the form, then repeats the call with the answer."""

    def __init__(self, result: Json) -> None:
        self.result = result


class _FormAnswer(Struct):
    action: str = "cancel"
    content: dict[str, Any] | None = None


def is_open_to(call: Call, story: Story, channel: ApprovalChannel) -> bool:
    """Both the settings that the plan was made under and ours must allow the channel."""
    request = story.plan.awaited
    is_allowed = channel in call.engine.settings.approval_channels
    return is_allowed and request is not None and channel in request.channels


def plan_of_retry(call: Call) -> str | None:
    """The plan that this call has made already, if it is a repeat with a form's answer."""
    return _unseal(call)[0] if _is_retry(call) else None


async def wait_for_answer(call: Call, story: Story, wait_s: float, *, insist: bool) -> Story:
    """Ask, where the host can, and wait until the plan's request or question is answered.

    A host that closes the form ends the wait, so that the agent can tell its user. Unless
    `insist`, later calls then wait for the other channels and do not open the form again.
    """
    assert story.plan.awaited
    approval_id = story.plan.awaited.approval_id
    by = Caller(call.peer.form_channel, call.by.actor)
    can_ask = call.has_forms and is_open_to(call, story, call.peer.form_channel)
    answer = (call.params.input_responses or {}).get(_FORM_KEY)
    if can_ask and answer and _is_retry(call) and _unseal(call)[1] == approval_id:
        return await _record(call.engine, story.plan.id, by, approval_id, answer)
    was_closed = any(
        isinstance(event.public, ApprovalUnanswered) and event.public.approval_id == approval_id
        for event in story.events
    )
    should_ask = can_ask and (insist or not was_closed)
    # This loads part of rich, which a session with no approval has no use for.
    from transport.mcp.form import form_for

    form = form_for(review(story), call.by.actor) if should_ask else None
    if form is None:
        return await call.engine.follow(story, call.by, wait_s, start=False)
    if call.is_modern:
        raise InputRequired(
            {
                "resultType": "input_required",
                "inputRequests": {_FORM_KEY: {"method": "elicitation/create", "params": form}},
                "requestState": _seal(call, story.plan.id, approval_id),
            }
        )
    forms = call.peer.forms
    if approval_id not in forms:
        close_forms(call, story.plan.id)
        if len(forms) >= MAX_OPEN_FORMS:
            del forms[next(iter(forms))]
        forms[approval_id] = OpenForm(story.plan.id, by, anyio.Event())
        call.outlet.send(wire.request_message("elicitation/create", form, approval_id))
    return await _wait_beside_form(call, story, forms[approval_id], wait_s)


def close_forms(call: Call, plan_id: str) -> None:
    """Take a plan's forms off the screen, now that no answer could count."""
    forms = call.peer.forms
    for approval_id in [name for name, form in forms.items() if form.plan_id == plan_id]:
        del forms[approval_id]
        params = {"requestId": approval_id, "reason": "The plan no longer waits for this form."}
        call.outlet.send(wire.request_message("notifications/cancelled", params))


async def settle(engine: Engine, form: OpenForm, approval_id: str, answer: Raw) -> None:
    """Record a legacy client's answer, whether or not a call still waits for it."""
    try:
        await _record(engine, form.plan_id, form.by, approval_id, answer)
    except Problem as problem:
        log.error("A form's answer was not recorded. %s", problem)
    finally:
        form.settled.set()


async def _wait_beside_form(call: Call, story: Story, form: OpenForm, wait_s: float) -> Story:
    async def answered_here() -> Story:
        await form.settled.wait()
        return await call.engine.story(story.plan.id)

    answered_elsewhere = partial(call.engine.follow, story, call.by, wait_s, start=False)
    return await first_of(answered_here, answered_elsewhere)


async def _record(engine: Engine, plan_id: str, by: Caller, approval_id: str, raw: Raw) -> Story:
    try:
        answer = msgspec.json.decode(raw, type=_FormAnswer)
    except wire.UNREADABLE:
        answer = _FormAnswer()
    content = (answer.action == "accept" and answer.content) or {}
    verdict, reason = content.get("approve"), content.get("reason")
    try:
        if verdict is True:
            story = await engine.story(plan_id)
            is_ticked = content.get("remember") is True and story.plan.status == "pending"
            offered = review(story).prefixes if is_ticked else ()
            approval = Approve(by, approval_id, offered)
            return await engine.act(plan_id, approval, ONE_KEY_MS if offered else None)
        if verdict is False:
            reason = reason if isinstance(reason, str) else ""
            return await engine.act(plan_id, Deny(by, approval_id, reason))
        actions: dict[str, Literal["empty", "decline"]] = {"accept": "empty", "decline": "decline"}
        unanswered = LeaveUnanswered(by, approval_id, actions.get(answer.action, "cancel"))
        return await engine.act(plan_id, unanswered)
    except Refusal as refusal:
        log.info("A form was answered too late. %s", refusal)
        return await engine.story(plan_id)


def _is_retry(call: Call) -> bool:
    return call.is_modern and call.params.request_state is not None


def _seal(call: Call, plan_id: str, approval_id: str) -> str:
    """Ties a form to one version of one plan, and to the client and the call that got it.

    The approval's own deadline and single use are the state's too.
    """
    arguments = msgspec.json.decode(call.params.arguments)
    bound = (plan_id, approval_id, call.by, call.params.name, arguments)
    key = read_key(Home(call.engine.settings.term_mcp_home).receipt_key)
    seal = hmac.digest(key, b"form\n" + msgspec.json.encode(bound, order="sorted"), "sha256")
    return f"{plan_id}.{approval_id}.{seal.hex()}"


def _unseal(call: Call) -> tuple[str, str]:
    state = call.params.request_state or ""
    plan_id, approval_id, *_ = *state.split("."), ""
    if not hmac.compare_digest(state.encode(), _seal(call, plan_id, approval_id).encode()):
        raise RpcError(
            wire.INVALID_PARAMS,
            "The requestState was not issued for this call. Nothing was approved. Repeat the "
            "call unchanged, or leave requestState out.",
        )
    return plan_id, approval_id
