"""Plans and edits as CSV, one a row, in a form that a spreadsheet shows and never runs."""

import csv
import re
from codecs import BOM_UTF8, getwriter
from collections.abc import Iterable
from typing import BinaryIO

from ledger.format.events import RunFinished
from ledger.plan.plan_events import Story
from ledger.text import visible
from projections.display.connections import destination_line, destinations_of
from projections.display.status import answer_to, iso_time, reason_codes, reasons, shown_status
from projections.files.entries import HistoryEntry
from projections.files.host_edit import changes_of, is_erased

PUBLIC_COLUMNS = (
    "asked_at", "plan_id", "session_id", "status", "exit_code", "signal", "duration_ms",
    "started_at", "finished_at", "channel", "version", "mode", "kind", "risk", "verdict",
    "reason_codes", "answer_channel", "sandbox", "output_truncated", "files_changed", "erased",
    "first_index", "last_index", "connections", "sent_bytes", "received_bytes",
)  # fmt: skip
PRIVATE_COLUMNS = (
    "command", "cwd", "workspace", "actor", "intent", "rule", "reasons", "answered_by",
    "changed_paths", "destinations",
)  # fmt: skip
# Excel holds 32,767 characters in a cell, and reads what is left over as further rows.
MAX_CELL_CHARACTERS = 30_000
_FORMULA = re.compile(r"[ \"]*[-=+@\uff0d\uff1d\uff0b\uff20]|'")
# Where the list separator is a semicolon, a cell also begins after each of those.
_SEMICOLON_BEFORE_FORMULA = re.compile(r";(?=\"*[-=+@'])")


def write_csv(out: BinaryIO, entries: Iterable[Story | HistoryEntry], *, share_safe: bool) -> int:
    """Returns the number of plans."""
    # Without the mark, Excel takes UTF-8 for the system's code page.
    out.write(BOM_UTF8)
    writer = csv.writer(getwriter("utf-8")(out))
    writer.writerow(columns := PUBLIC_COLUMNS if share_safe else PUBLIC_COLUMNS + PRIVATE_COLUMNS)
    count = 0
    for story in entries:
        if isinstance(story, HistoryEntry):
            writer.writerow(map(_edit_cells(story).get, columns))
            continue
        texts = () if share_safe else map(as_text, _private_cells(story))
        writer.writerow((*_public_cells(story), *texts))
        count += 1
    return count


def as_text(value: str) -> str:
    text = visible(value[: MAX_CELL_CHARACTERS + 1])
    if _FORMULA.match(text):
        text = f"'{text}"
    if ";" in text:
        text = _SEMICOLON_BEFORE_FORMULA.sub(";'", text)
    return text if len(text) <= MAX_CELL_CHARACTERS else text[:MAX_CELL_CHARACTERS] + " [cut]"


def _edit_cells(edit: HistoryEntry) -> dict[str, object]:
    paths = [path for paths in changes_of(edit).values() for path in paths]
    return {
        "asked_at": iso_time(edit.at_ms),
        "plan_id": edit.id,
        "session_id": edit.session_id,
        "status": edit.status,
        "kind": edit.kind,
        "files_changed": edit.changed and edit.changed.source + edit.changed.rebuilt,
        "erased": str(is_erased(edit)).lower(),
        "first_index": edit.events[0].public.index,
        "last_index": edit.events[-1].public.index,
        "workspace": as_text(edit.workspace),
        "actor": as_text(edit.who),
        "changed_paths": as_text(" | ".join(paths)),
    }


def _public_cells(story: Story) -> tuple[object, ...]:
    plan, first = story.plan, story.events[0].public
    intent, terms, decision, end = plan.intent, plan.terms, plan.decision, plan.end
    ran = end if isinstance(end, RunFinished) else None
    answer = answer_to(plan)
    return (
        iso_time(first.at_ms),
        plan.id,
        intent and intent.session_id,
        shown_status(plan),
        *((ran.exit_code, ran.signal, ran.duration_ms) if ran else (None,) * 3),
        plan.start and iso_time(plan.start.at_ms),
        end and iso_time(end.at_ms),
        intent and intent.channel,
        plan.version,
        terms and terms.mode,
        *((decision.kind, decision.risk, decision.verdict) if decision else (None,) * 3),
        " ".join(reason_codes(plan)),
        answer and answer.channel,
        terms and terms.sandbox,
        ran and str(ran.truncated).lower(),
        ran and ran.files_changed,
        str(plan.erasure is not None).lower(),
        first.index,
        story.events[-1].public.index,
        *((ran.connections, ran.sent_bytes, ran.received_bytes) if ran else (None,) * 3),
    )


def _private_cells(story: Story) -> tuple[str, ...]:
    plan, end = story.plan, story.plan.end
    intent, draft = story.private(plan.intent), story.private(plan.terms)
    ruling = story.private(plan.decision)
    if not (intent and draft and ruling):
        return ("",) * len(PRIVATE_COLUMNS)
    answer = story.private(answer_to(plan))
    outcome = story.private(end) if isinstance(end, RunFinished) and end.files_changed else None
    paths: tuple[str, ...] = ()
    if changes := outcome and outcome.changes:
        folders = (f"{folder.path}/" for folder in changes.folders)
        paths = (*changes.created, *changes.modified, *changes.deleted, *folders)
    return (
        draft.command,
        draft.cwd,
        draft.workspace,
        intent.actor,
        intent.why,
        ruling.rule,
        " ".join(reasons(story)),
        answer.actor if answer else "",
        " | ".join(paths),
        " | ".join(map(destination_line, destinations_of(story))),
    )
