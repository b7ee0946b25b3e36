"""Approving, denying, cancelling, pausing and resuming, the same way through every channel."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ledger.config.settings import Settings
from ledger.engine import grants, sessions
from ledger.errors import Refusal
from ledger.format.events import RunPaused
from ledger.plan.actions import (
    Approve,
    Caller,
    Cancel,
    Deny,
    Expire,
    LeaveUnanswered,
    Pause,
    Resume,
)
from ledger.plan.plan_events import Story
from ledger.redaction.redactor import Redactor
from ledger.store.reader import Reader
from ledger.store.transaction import Transaction
from ledger.store.writer import Writer

MAX_ACTOR_CHARACTERS = 200
MAX_REASON_CHARACTERS = 4000

Answer = Approve | Deny | LeaveUnanswered | Cancel | Pause | Resume | Expire


def record(
    transaction: Transaction, plan_id: str, answer: Answer, remember_ms: int | None = None
) -> Story:
    """`answer` has been through `redacted_answer`. `remember_ms` goes with an approval."""
    if isinstance(answer, Approve):
        return grants.approve(transaction, plan_id, answer, remember_ms)
    story = transaction.story(plan_id)
    if isinstance(answer, Resume) and answer.only_own_pause and paused_by_another(story, answer.by):
        raise Refusal("not_allowed", "Someone else paused this plan. Ask them to resume it.")
    return transaction.apply(story, answer)


def record_alone(
    settings: Settings, plan_id: str, answer: Answer, remember_ms: int | None = None
) -> Story:
    """For a process that has no engine, because it runs nothing."""
    with Writer(settings.term_mcp_home) as writer:
        answer = redacted_answer(answer, redactor_for_plan(settings, writer.reader, plan_id))
        return writer.transact(lambda t: record(t, plan_id, answer, remember_ms))


def expire_alone(settings: Settings, plan_ids: list[str]) -> None:
    with Writer(settings.term_mcp_home) as writer:
        writer.commit([partial(record, plan_id=plan_id, answer=Expire()) for plan_id in plan_ids])


def revoke_alone(settings: Settings, grant_id: str, by: Caller) -> None:
    with Writer(settings.term_mcp_home) as writer:
        writer.transact(lambda t: grants.revoke(t, grant_id, by))


def paused_by_another(story: Story, by: Caller) -> bool:
    pauses = [event.public for event in story.events if isinstance(event.public, RunPaused)]
    if story.plan.status != "paused" or not pauses:
        return False
    act = story.private(pauses[-1])
    return act is None or act.actor != by.actor


def redacted_caller(by: Caller, redactor: Redactor) -> Caller:
    return Caller(by.channel, redactor.command(by.actor)[:MAX_ACTOR_CHARACTERS])


def redacted_answer(answer: Answer, redactor: Redactor) -> Answer:
    if isinstance(answer, Deny | Cancel):
        answer = replace(answer, reason=redactor.text(answer.reason)[:MAX_REASON_CHARACTERS])
    if isinstance(answer, Expire):
        return answer
    return replace(answer, by=redacted_caller(answer.by, redactor))


def redactor_for_plan(settings: Settings, reader: Reader, plan_id: str) -> Redactor:
    """An answer can come from anywhere, but the secrets at risk are the plan's workspace's."""
    if workspace := sessions.workspace_of_plan(reader, reader.story(plan_id)):
        settings = replace(settings, workspace_root=Path(workspace))
    return Redactor.for_workspace(settings, reader.home.key_texts())
