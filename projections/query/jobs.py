"""The plans that run or wait now."""

from itertools import islice
from typing import Any

from ledger.plan.plan_events import Story
from projections.display.status import RUNNING, WAITING, iso_time, shown_status
from projections.query.filters import Filters
from projections.query.history import History

MAX_JOBS = 100
_COMMAND_CHARACTERS = 200


def current_jobs(history: History, workspace: str | None, now_ms: int) -> list[Story]:
    """Newest first, with runs before the plans that wait."""

    def is_current(story: Story) -> bool:
        plan = story.plan
        if plan.request and not plan.start:
            return not plan.is_overdue(now_ms)
        owner = plan.start or plan.decision
        return owner is not None and history.reader.home.is_alive(owner.engine)

    found = (
        story
        for statuses in (RUNNING, WAITING)
        for story in history.plans(
            Filters(workspace=workspace, statuses=statuses), newest_first=True
        )
    )
    return list(islice(filter(is_current, found), MAX_JOBS))


def job_record(story: Story) -> dict[str, Any]:
    """What does not apply is left out."""
    plan, draft = story.plan, story.private(story.plan.terms)
    command = draft.command if draft else ""
    record = {
        "plan_id": plan.id,
        "status": shown_status(plan),
        "command": command[:_COMMAND_CHARACTERS] + "…" * (len(command) > _COMMAND_CHARACTERS),
        "cwd": draft and draft.cwd,
        "background": plan.is_background,
        "interactive": plan.is_interactive,
        "since": iso_time((plan.start or story.events[0].public).at_ms),
        "approval_id": plan.awaited and plan.awaited.approval_id,
    }
    return {name: value for name, value in record.items() if value}
