"""What planning can tell the approver without running anything."""

import os

from ledger.config.settings import Settings
from ledger.config.source_tree import REBUILT_MARKS, is_rebuilt
from ledger.consent import heredocs
from ledger.files import file_stamp, within
from ledger.format.bodies import Forecast, written_paths
from ledger.format.codec import map_text
from ledger.policy.policy import CheckedScript
from ledger.redaction.redactor import Redactor
from ledger.text import storable
from ledger.workspace.layout import parents

MAX_NAMED_UNSAVED = 8


def forecast(
    command: str, script: CheckedScript, settings: Settings, redactor: Redactor
) -> Forecast:
    stages, rules = script.decision.stages, script.policy.rules
    # No prefix can cover an undo.
    asks = (script.line and rules.decide(stage.kind, stage)[0] == "ask" for stage in stages)
    short_command, writes = heredocs.as_diffs(command, script, redactor)
    unsaved = [path for path in written_paths(stages) if not _is_saved(path, settings)]
    return Forecast(
        asking=tuple(position for position, does in enumerate(asks) if does),
        saves_files=settings.save_files,
        not_saved=tuple(map(redactor.command, unsaved[:MAX_NAMED_UNSAVED])),
        short_command=short_command,
        heredocs=tuple(writes.values()),
        edits=tuple(at for at in writes if stages[at].paths[0] not in unsaved),
    )


def why_untrue(shown: Forecast, now: Forecast) -> str | None:
    """How starting the plan now would lose more than its approver was told, as a clause."""
    if shown.saves_files and not now.saves_files:
        return "it was approved as something that could be undone, and SAVE_FILES is off here"
    writes = {write.stage: write for write in map_text(now.heredocs, storable)}
    for write in shown.heredocs:
        current = writes.get(write.stage)
        if current is None or not heredocs.removed_lines(current) <= heredocs.removed_lines(write):
            return f"{write.path} has changed since its diff was shown"
    return None


def _is_saved(path: str, settings: Settings) -> bool:
    workspace = str(settings.workspace_root)
    if not within(path, workspace):
        return False
    relative = os.path.relpath(path, workspace)
    for folder in (*parents(relative), relative):
        marks = [mark for mark in REBUILT_MARKS if os.path.exists(f"{workspace}/{folder}/{mark}")]
        if is_rebuilt(os.path.basename(folder), marks):
            return False
    stamp = file_stamp(path)
    return not (stamp and stamp[1] > settings.max_saved_file_bytes and os.path.isfile(path))
