"""The reason that a person gives for a denial or a cancel, as it is stored."""

from pathlib import Path

from msgspec.structs import replace

from ledger.config.settings import Settings
from ledger.store.reader import reading
from ledger.text import original

MAX_REASON_CHARACTERS = 4000


def redacted_reason(settings: Settings, plan_id: str, reason: str) -> str:
    """Free of the secrets of the plan's own workspace, wherever the answer is given from."""
    if not reason:
        return ""
    from ledger.redaction.redactor import Redactor

    with reading(settings.term_mcp_home) as reader:
        story = reader.story(plan_id)
    if draft := story.private(story.plan.terms):
        settings = replace(settings, workspace_root=Path(original(draft.workspace)))
    redactor = Redactor.for_workspace(settings, reader.home.key_texts())
    return redactor.text(reason)[:MAX_REASON_CHARACTERS]
