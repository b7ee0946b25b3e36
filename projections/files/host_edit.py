"""A host's edit among plans: in a replay, in `show` and in exports.

Changes made outside are left to `log` and to complete bundles, since no agent made them.
"""

from typing import Any

from msgspec.structs import replace

from ledger.errors import NotFound
from ledger.format.events import ChangeObserved, PlanErased, Public
from ledger.workspace.manifests import KIND_NAMES, changed_files
from projections.files.entries import HistoryEntry, entry_matches, entry_of
from projections.query.filters import Filters
from projections.query.history import History


def begins_edit(public: Public[Any]) -> bool:
    return type(public) is ChangeObserved and public.cause == "edit"


def find_stream(history: History, prefix: str) -> str:
    """A plan, an edit or an outside change by its id, or else a plan by an approval's."""
    try:
        return history.find_entry(prefix)
    except NotFound:
        return history.find_plan(prefix).plan.id


def is_selected(edit: HistoryEntry, filters: Filters) -> bool:
    """It has no status and makes no connection, so a filter on either leaves it out."""
    return (
        not (filters.statuses or filters.host or filters.awaiting)
        and (filters.since_ms is None or edit.at_ms >= filters.since_ms)
        and (filters.until_ms is None or edit.at_ms < filters.until_ms)
        and entry_matches(edit, filters)
    )


def public_only(edit: HistoryEntry) -> HistoryEntry:
    return entry_of(
        [replace(event, private=None) for event in edit.events], is_proven=edit.is_proven
    )


def is_erased(edit: HistoryEntry) -> bool:
    return any(isinstance(event.public, PlanErased) for event in edit.events)


def changes_of(edit: HistoryEntry) -> dict[str, list[str]]:
    """Its files by kind of change. Empty if it is erased or withheld."""
    changes: dict[str, list[str]] = {kind: [] for kind in KIND_NAMES}
    manifest = edit.manifest()
    for path, kind in changed_files(manifest) if manifest else ():
        changes[KIND_NAMES[kind]].append(path)
    return changes


def edit_record(edit: HistoryEntry) -> dict[str, Any]:
    """As in `log --json`, with its files."""
    return edit.record(Filters()) | {"changes": changes_of(edit), "erased": is_erased(edit)}
