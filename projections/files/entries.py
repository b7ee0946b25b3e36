"""One kind of entry for all that happened in a workspace: commands, edits, undos, outside changes.

with open_timeline(home) as timeline:
    for entry in timeline.entries(filters):  # newest first, each proven
        entry.kind, entry.who, entry.what, entry.manifest()
"""

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from ledger.errors import NotFound
from ledger.format.codec import Event, decode_private
from ledger.format.events import ChangeEvent, ChangeObserved, RunFinished
from ledger.format.manifest import Manifest
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.text import first_few, storable
from ledger.workspace.batches import recorded_event
from ledger.workspace.layout import is_git_data
from ledger.workspace.manifests import net_kinds
from projections.display.amounts import Progress
from projections.display.status import iso_time, shown_status
from projections.query.filters import Filters, searcher
from projections.query.history import History
from projections.verification.signed_ledger import SignedLedger, require_bodies, signed_ledger

EntryKind = Literal["command", "undo", "edit", "outside"]
_NAMES_SHOWN = 3


class HistoryEntry(Struct, frozen=True, kw_only=True):
    """Text is in stored form, and empty once erased."""

    id: str
    kind: EntryKind
    at_ms: int
    # Empty for an outside change, which is attributed to nobody.
    who: str
    # A plan's, or `recorded`.
    status: str
    what: str
    workspace: str
    session_id: str
    # Its `source`, `git` and `rebuilt` count the changed files. None where none is on record.
    changed: ChangeEvent | None
    # Set instead for a run of 0.1.0, which has no manifest and counted all files together.
    files_without_manifest: int = 0
    # False where its newest events are not yet signed. Show no mark of trust then.
    is_proven: bool
    events: tuple[Event, ...]

    def manifest(self) -> Manifest | None:
        """None if it changed nothing, or is erased."""
        data = self.changed and self.events[self.changed.seq].private
        return decode_private(self.changed, data) if self.changed and data else None

    def story(self) -> Story:
        """Of a command or an undo."""
        return Story(Plan(self.id)).then(self.events)

    def only_possibly_touches(self, filters: Filters) -> bool:
        """0.1.0 summed up large changes by folder, so its records cannot always say."""
        if not (filters.path and self.files_without_manifest):
            return False
        return filters.path_match(self.story()) == "possible"

    def record(self, filters: Filters) -> dict[str, Any]:
        changed = self.changed
        return {
            "id": self.id,
            "kind": self.kind,
            "at": iso_time(self.at_ms),
            "who": self.who,
            "status": self.status,
            "what": self.what,
            "workspace": self.workspace,
            "session_id": self.session_id or None,
            "files_changed": changed.source if changed else self.files_without_manifest,
            "git_files_changed": changed.git if changed else 0,
            "rebuilt_files_changed": changed.rebuilt if changed else 0,
            "proven": self.is_proven,
            "path_only_possible": self.only_possibly_touches(filters),
        }


def entry_of(events: list[Event], *, is_proven: bool) -> HistoryEntry:
    """From all the events of a plan, an edit or an outside change."""
    first = events[0].public
    if isinstance(first, ChangeObserved):
        manifest = decode_private(first, events[0].private) if events[0].private else None
        return HistoryEntry(
            id=first.stream,
            kind=first.cause,
            at_ms=first.happened_at_ms,
            who=manifest.actor if manifest else "",
            status="recorded",
            what=_describe(manifest) if manifest else "",
            workspace=manifest.workspace if manifest else "",
            session_id=first.session_id,
            changed=first,
            is_proven=is_proven,
            events=tuple(events),
        )
    story = Story(Plan(first.stream)).then(events)
    plan, changed = story.plan, recorded_event(events)
    intent, draft = story.private(plan.intent), story.private(plan.terms)
    counted = plan.end.files_changed if isinstance(plan.end, RunFinished) else None
    return HistoryEntry(
        id=plan.id,
        kind="undo" if plan.is_undo else "command",
        at_ms=first.at_ms,
        who=intent.actor if intent else "",
        status=shown_status(plan),
        what=draft.command if draft else "",
        workspace=draft.workspace if draft else "",
        session_id=plan.intent.session_id if plan.intent else "",
        changed=changed,
        files_without_manifest=0 if changed else counted or 0,
        is_proven=is_proven,
        events=story.events,
    )


class WorkspaceTimeline:
    def __init__(self, ledger: SignedLedger | None, progress: Progress | None = None) -> None:
        self._ledger = ledger
        self.history = History(ledger.reader, progress) if ledger else None

    def entries(self, filters: Filters, *, only_writes: bool = False) -> Iterator[HistoryEntry]:
        """Lazily, newest first. With `only_writes`, those that changed a file."""
        if self.history is None:
            return
        stories = self.history.plans(filters, newest_first=True, only_writes=only_writes)
        proven = (self._proven(list(story.events)) for story in stories)
        plans = (e for e in proven if not only_writes or e.changed or e.files_without_manifest)
        names = () if filters.statuses or filters.host else self.history.observed_changes(filters)
        observed = (self._proven(self.history.reader.stream(name)) for name in names)
        matching = (entry for entry in observed if entry_matches(entry, filters))
        yield from heapq.merge(plans, matching, key=lambda entry: -entry.at_ms)

    def changing_after(self, entry: HistoryEntry, filters: Filters) -> Iterator[HistoryEntry]:
        """The plans that ended after it, the last first. One may have waited long for approval."""
        if self.history and entry.changed:
            for story in self.history.plans_changing_after(entry.changed.index, filters):
                yield self._proven(list(story.events))

    def find(self, prefix: str) -> HistoryEntry:
        """By the beginning of its id, in any workspace."""
        if self.history is None:
            raise NotFound(f"Nothing is recorded yet, so no id begins {prefix[:80]!r}.")
        return self._proven(self.history.reader.stream(self.history.find_entry(prefix)))

    def _proven(self, events: list[Event]) -> HistoryEntry:
        assert self._ledger
        signed = self._ledger.stream(events[0].public.stream)
        require_bodies(events)
        return entry_of(events, is_proven=len(signed) == len(events))


@contextmanager
def open_timeline(home: Path, progress: Progress | None = None) -> Iterator[WorkspaceTimeline]:
    """Blocks, so from an event loop use a thread."""
    with signed_ledger(home, sign_first=True) as ledger:
        yield WorkspaceTimeline(ledger, progress)


def entry_matches(entry: HistoryEntry, filters: Filters) -> bool:
    if (
        not entry.id.startswith(filters.plan or "")
        or not entry.session_id.startswith(filters.session or "")
        or (filters.workspace and entry.workspace != storable(filters.workspace))
        or (filters.grep and not searcher(filters.grep)(entry.what))
    ):
        return False
    manifest = entry.manifest() if filters.path else None
    return not filters.path or bool(manifest and filters.touches(manifest))


def _describe(manifest: Manifest) -> str:
    paths = [path for path, _ in net_kinds(manifest.files) if not is_git_data(path)]
    paths = paths or [f"{c.path}/" for c in manifest.files if not is_git_data(c.path)]
    names = first_few(paths, _NAMES_SHOWN)
    return f"{manifest.tool} {names or ('git' if manifest.files else 'rebuilt folders')}".strip()
