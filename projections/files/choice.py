"""Which entries a `diff` or an `undo` means, from what the person named."""

from collections.abc import Iterator

from msgspec import Struct

from ledger.errors import BadInput, Refusal
from ledger.format.bodies import UndoTerms
from ledger.format.manifest import Manifest
from ledger.text import first_few, original, visible
from ledger.workspace.undo.git_refs import unexplained_refs
from projections.files.entries import HistoryEntry, WorkspaceTimeline
from projections.query.filters import Filters

_IDS_SHOWN = 10


class Choice(Struct, frozen=True):
    workspace: str
    # Oldest first.
    entries: tuple[HistoryEntry, ...]
    # Files, folders or globs, relative to the workspace. With none, every path.
    paths: tuple[str, ...] = ()
    # In the range, but not known to be an agent's work.
    passed_over: tuple[HistoryEntry, ...] = ()
    # The id of a newer entry that was passed over, since it changed only rebuilt folders.
    not_undoable: str = ""

    def undo_terms(self, *, force: bool = False) -> UndoTerms:
        return UndoTerms(tuple(entry.id for entry in self.entries), self.paths, force)

    def require_changes(self) -> None:
        if not any(entry.changed for entry in self.entries):
            raise Refusal(
                "nothing_to_undo",
                f"No command, edit or undo that matches changed a file in {self.workspace}. "
                "`term-mcp log --writes` lists the changes on record.",
            )

    def cautions(self) -> Iterator[str]:
        """What a person should know before they undo it."""
        if passed := [entry.id[:8] for entry in self.passed_over]:
            names = first_few(passed, _IDS_SHOWN)
            yield f"Left alone: outside changes, and those during background runs ({names})."
        for entry in self.entries:
            if (manifest := entry.manifest()) is None:
                continue
            name = entry.id[:8]
            if manifest.background or entry.status == "lost":
                yield f"These changed while {name} ran, and some may be a person's edits."
            elif manifest.overlapped:
                yield f"Another run wrote while {name} ran, so some changes may be its own."
            if entry.kind == "command" and (refs := unexplained_refs(entry.story(), manifest)):
                names = visible(first_few(refs, _IDS_SHOWN))
                yield f"{name} has no git command, so a person may have changed {names}."
        if self.not_undoable:
            yield f"The newer {self.not_undoable[:8]} changed only rebuilt folders, and stays."


def choose(
    timeline: WorkspaceTimeline, prefix: str | None, filters: Filters, *, to_undo: bool
) -> Choice:
    """One entry by its id, a range by `since` or `session`, or else the newest change.

    `filters.workspace` is where the person is. An id may name an entry of another.
    """
    assert filters.workspace
    is_range = filters.since_ms is not None or bool(filters.session)
    if prefix is not None:
        if is_range:
            raise BadInput("Give an id for one entry, or --since or --session for several.")
        entry = timeline.find(prefix)
        workspace = original(entry.workspace) or filters.workspace
        _require_manifest(entry)
        return Choice(workspace, (entry,), filters.wanted_paths(workspace))

    def is_left_alone(entry: HistoryEntry, manifest: Manifest) -> bool:
        return to_undo and (entry.kind == "outside" or manifest.background)

    def can_be_newest(entry: HistoryEntry) -> bool:
        if not (entry.changed and (manifest := entry.manifest())) or is_left_alone(entry, manifest):
            return False
        return bool(manifest.files if to_undo else entry.changed.source or filters.path)

    chosen, passed_over, not_undoable = [], [], ""
    for entry in timeline.entries(filters, only_writes=True):
        if (manifest := entry.manifest()) is None:
            continue
        if is_left_alone(entry, manifest):
            passed_over.append(entry)
        elif is_range:
            chosen.append(entry)
        elif can_be_newest(entry):
            later = filter(can_be_newest, timeline.changing_after(entry, filters))
            chosen, passed_over = [next(later, entry)], []
            break
        else:
            not_undoable = not_undoable or entry.id
    paths, left_alone = filters.wanted_paths(filters.workspace), tuple(passed_over[::-1])
    return Choice(filters.workspace, tuple(chosen[::-1]), paths, left_alone, not_undoable)


def _require_manifest(entry: HistoryEntry) -> None:
    name = entry.id[:8]
    if not entry.workspace:
        raise Refusal("erased", f"{name} was erased, and its changes with it.")
    if entry.files_without_manifest:
        raise Refusal(
            "not_saved",
            f"{name} ran under term-mcp 0.1.0, which saved no contents. "
            f"`term-mcp show {name}` names the files that it changed.",
        )
    if entry.status in ("running", "paused"):
        raise Refusal(
            "wrong_status",
            f"{name} is still running. Let it end, or run `term-mcp cancel {name}`.",
        )
