"""The lines of `log`, and what `undo` shows before it asks."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from cli.terminal.output import DIM, STATUS_STYLES, YELLOW, paint
from ledger.plan.plan_events import Story
from ledger.text import visible
from projections.display.amounts import counted
from projections.files.choice import Choice
from projections.files.entries import HistoryEntry
from projections.query.filters import Filters

if TYPE_CHECKING:
    from ledger.workspace.undo.undo import UndoPreview

_WHO_WIDTH, _WHAT_WIDTH = 24, 80


def log_lines(entries: Sequence[HistoryEntry], filters: Filters, *, colour: bool) -> Iterator[str]:
    names = [_cut(entry.who or "-", _WHO_WIDTH) for entry in entries]
    who_width, status_width = max(map(len, names)), max(len(entry.status) for entry in entries)
    for entry, who in zip(entries, names, strict=True):
        status = paint(
            f"{entry.status:<{status_width}}", STATUS_STYLES.get(entry.status, YELLOW), colour
        )
        notes = _file_notes(entry)
        notes += ["possibly that path"] * entry.only_possibly_touches(filters)
        notes += ["not yet signed"] * (not entry.is_proven)
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.at_ms // 1000))
        tail = paint(f"  [{', '.join(notes)}]", DIM, colour) if notes else ""
        yield f"{when}  {visible(entry.id[:8])}  {who:<{who_width}}  {status}  {_what(entry)}{tail}"


def undo_lines(choice: Choice, preview: "UndoPreview", *, force: bool) -> Iterator[str]:
    from ledger.workspace.undo import wording

    yield f"In {visible(choice.workspace)}, taking back:"
    for entry in choice.entries:
        yield f"  {entry.id[:8]}  {_what(entry)}"
    yield from (f"    {line}" for line in wording.step_lines(preview))
    yield from wording.gaps(preview)
    yield from choice.cautions()
    if force and (conflicts := wording.conflicts(preview)):
        yield f"{conflicts} What is there now is saved first."


def undo_json(choice: Choice, preview: "UndoPreview", story: Story | None) -> dict[str, Any]:
    from ledger.workspace.undo import wording

    plan = preview.plan
    return {
        "workspace": visible(choice.workspace),
        "entries": [entry.id for entry in choice.entries],
        "steps": [{"path": visible(s.path), "action": wording.verb(s)} for s in plan.steps],
        "conflicts": list(map(visible, plan.conflicts)),
        "open_for_writing": sorted(map(visible, preview.writers)),
        "left": [{"path": visible(path), "cause": cause} for path, cause in plan.left],
        "rebuilt_files_left": len(preview.rebuilt),
        "plan_id": story and story.plan.id,
        "undone": bool(story and story.plan.status == "succeeded"),
    }


def _what(entry: HistoryEntry) -> str:
    if not entry.workspace:
        return "(erased)"
    lead = {"command": "$ ", "undo": "", "edit": "edit: ", "outside": "changed outside: "}
    return lead[entry.kind] + _cut(entry.what, _WHAT_WIDTH)


def _file_notes(entry: HistoryEntry) -> list[str]:
    changed = entry.changed
    files = changed.source if changed else entry.files_without_manifest
    notes = [counted(files, "file")] * bool(files)
    if changed:
        notes += ["git"] * bool(changed.git) + [f"{changed.rebuilt:,} rebuilt"] * bool(
            changed.rebuilt
        )
        notes = notes or ["folders"]
    if notes and entry.kind == "command":
        notes[-1] += " changed while it ran"
    if entry.kind == "outside" and (manifest := entry.manifest()):
        notes += [f"or by {visible(run[:8])} in the background" for run in manifest.during]
    return notes


def _cut(text: str, width: int) -> str:
    shown = visible(text[: width + 1])
    return shown if len(shown) <= width else f"{shown[: width - 1]}…"
