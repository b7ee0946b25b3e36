"""Makes a batch's manifest and its event, and reads what a manifest says."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ledger.errors import Refusal
from ledger.format.events import ChangeEvent, ChangeObserved, FilesChanged
from ledger.format.manifest import FileChange, FileState, Manifest, RebuiltFolder, is_a_folder
from ledger.plan.actions import RecordChanges
from ledger.store.transaction import Transaction
from ledger.text import original
from ledger.workspace.attribution import NO_END_MS, Cause
from ledger.workspace.batches import recorded_event, with_original_path
from ledger.workspace.layout import OUTER_GIT_PREFIX, is_git_data, through_rebuilt_folder
from ledger.workspace.store import ContentMissing, FileStore

CREATED, MODIFIED, DELETED = range(3)
KIND_NAMES = ("created", "modified", "deleted")


class Record(Struct, frozen=True):
    """A manifest with its event, which is ready for its stream."""

    stream: str
    event: ChangeEvent
    manifest: Manifest

    @property
    def is_empty(self) -> bool:
        return not (self.manifest.files or self.manifest.rebuilt)


def _record(transaction: Transaction, due: Record) -> None:
    """Several processes may find the same batch due. Only the first records it."""
    if due.is_empty:
        return
    if isinstance(due.event, ChangeObserved):
        if not transaction.read().stream(due.stream, limit=1):
            transaction.append(due.stream, 0, [(due.event, due.manifest)])
    elif not recorded_event((story := transaction.story(due.stream)).events):
        # A plan that a later release has written to takes none, but still needs its outcome.
        with suppress(Refusal):
            transaction.apply(story, RecordChanges(due.event, due.manifest))


def record_all(transaction: Transaction, records: Iterable[Record]) -> None:
    for due in records:
        _record(transaction, due)


def make_record(
    cause: Cause, workspace: str, files: list[FileChange], rebuilt: list[FileChange]
) -> Record:
    names: defaultdict[str, tuple[list[str], ...]] = defaultdict(lambda: ([], [], []))
    for path, kind in net_kinds(rebuilt):
        folder, _, name = path.rpartition("/")
        names[folder][kind].append(name)
    has_outer_git = any(change.path.startswith(OUTER_GIT_PREFIX) for change in files)
    manifest = Manifest(
        workspace=workspace,
        git_folder=original(cause.git_folder) if has_outer_git else "",
        files=tuple(files),
        rebuilt=tuple(RebuiltFolder(path, *map(tuple, kinds)) for path, kinds in names.items()),
        complete=not cause.incomplete,
        overlapped=cause.overlapped,
        background=cause.background,
        during=cause.during,
        actor=original(cause.actor),
        tool=original(cause.tool),
    )
    of_git = [is_git_data(path) for path, _ in net_kinds(files)]
    source, git = of_git.count(False), of_git.count(True)
    in_rebuilt = sum(len(folder.names) for folder in manifest.rebuilt)
    if cause.kind == "run":
        changed = FilesChanged(source=source, git=git, rebuilt=in_rebuilt)
        return Record(cause.stream, changed, manifest)
    is_dated = cause.kind == "outside" and cause.until_ms < NO_END_MS
    observed = ChangeObserved(
        cause=cause.kind,
        source=source,
        git=git,
        rebuilt=in_rebuilt,
        session_id=cause.session_id,
        changed_at_ms=cause.until_ms if is_dated else 0,
    )
    return Record(cause.stream, observed, manifest)


def with_redacted_paths(
    changes: list[FileChange], redact: Callable[[str], str], save: Callable[[str], str] | None
) -> list[FileChange]:
    """An event holds no secret, but an undo needs the true path, so `save` keeps that elsewhere."""
    together = "\n".join(change.path for change in changes)
    if redact(together) == together:
        return changes
    return [
        change
        if (shown := redact(change.path)) == change.path
        else replace(change, path=shown, true_path=save(change.path) if save else "")
        for change in changes
    ]


def true_changes(manifest: Manifest, store: FileStore) -> Iterator[FileChange]:
    """The changes of a stored manifest, under the paths that the file system knows."""
    for change in manifest.files:
        if not change.true_path:
            yield with_original_path(change)
            continue
        try:
            path = store.read(change.true_path, keyed=True).decode(errors="surrogateescape")
            yield replace(change, path=path)
        except ContentMissing:
            yield with_original_path(change)


def rebuilt_paths(manifest: Manifest) -> Iterator[str]:
    """The changed files in rebuilt folders, under the paths that the file system knows."""
    return (original(f"{each.path}/{name}") for each in manifest.rebuilt for name in each.names)


def net_kinds(changes: Iterable[FileChange]) -> Iterator[tuple[str, int]]:
    """Each file that was created, modified or deleted in the end. Folders are not counted.

    The changes to one path must be in order.
    """
    ends: dict[tuple[str, str], tuple[FileState | None, FileState | None]] = {}
    for change in changes:
        key = change.path, change.true_path
        ends[key] = ends[key][0] if key in ends else change.before, change.after
    for (path, _), (before, after) in ends.items():
        if (kind := kind_of_change(before, after)) is not None:
            yield path, kind


def kind_of_change(before: FileState | None, after: FileState | None) -> int | None:
    was_file, is_file = (bool(state and not is_a_folder(state)) for state in (before, after))
    if was_file != is_file:
        return CREATED if is_file else DELETED
    # Two states without a content can be equal although the file changed.
    return MODIFIED if before and is_file and (before != after or not before.blake3) else None


def changed_files(manifest: Manifest) -> Iterator[tuple[str, int]]:
    """Every changed file with its kind of change, rebuilt ones included."""
    yield from net_kinds(manifest.files)
    for folder in manifest.rebuilt:
        for kind, names in enumerate((folder.created, folder.modified, folder.deleted)):
            yield from ((f"{folder.path}/{name}", kind) for name in names)


def saved_contents(manifest: Manifest) -> set[tuple[str, bool]]:
    """The digest of each content that the manifest relies on, and whether it is keyed."""
    states = (state for change in manifest.files for state in (change.before, change.after))
    contents = {(state.blake3, state.keyed) for state in states if state and state.blake3}
    return contents | {(change.true_path, True) for change in manifest.files if change.true_path}


def unrestorable(manifest: Manifest) -> list[str]:
    """The files, and the rebuilt folders, that lost a content which was not saved."""
    files = (c.path for c in manifest.files if c.before and not c.before.is_restorable)
    folders = (
        f"{folder.path}/" for folder in manifest.rebuilt if folder.modified or folder.deleted
    )
    return list(dict.fromkeys((*files, *(f"{through_rebuilt_folder(f)}/" for f in folders))))
