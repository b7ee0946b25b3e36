"""The net change of some entries, file by file, with the entries that made each change."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Literal

from msgspec import Struct

from ledger.format.manifest import FileChange, FileState, is_a_folder
from ledger.patches import Patch, Version, patch
from ledger.workspace.layout import inside_git, is_chosen, through_rebuilt_folder
from ledger.workspace.manifests import KIND_NAMES, kind_of_change, rebuilt_paths, true_changes
from ledger.workspace.store import ContentMissing, FileStore
from ledger.workspace.undo.plan import by_path
from projections.files.entries import HistoryEntry

MAX_DIFFED_BYTES = 16 << 20
# Git looks this far for a NUL.
_BINARY_WITHIN_BYTES = 8000

Omission = Literal["binary", "large", "secret", "not_saved", "expired", "permissions"]
OMISSIONS: dict[Omission, str] = {
    "binary": "it is binary",
    "large": "it is too large to compare",
    "secret": "it is a secret file",
    "not_saved": "its content was not saved, so it cannot be restored",
    "expired": "its content has expired",
    "permissions": "only its permissions changed",
}


class NetChange(Struct, frozen=True):
    path: str
    # created, modified or deleted.
    kind: str
    before: FileState | None
    after: FileState | None
    # The ids of the entries that changed it, oldest first.
    entries: tuple[str, ...]
    # One of those is an outside change.
    was_changed_outside: bool = False


class NetChanges(Struct, frozen=True):
    files: tuple[NetChange, ...]
    # A patch can hold none of git's own files.
    git_files: int
    # How many files changed in each rebuilt folder.
    rebuilt: dict[str, int]
    is_complete: bool

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.git_files or self.rebuilt)


class Concealment(Struct, frozen=True):
    """For every reader but the person at their own terminal."""

    redact: Callable[[str], str]
    # Takes a path relative to the workspace.
    is_secret: Callable[[str], bool]


def net_changes(
    entries: Iterable[HistoryEntry], store: FileStore, paths: Sequence[str] = ()
) -> NetChanges:
    """`paths` are files, folders or globs, relative to the workspace."""
    is_wanted = partial(is_chosen, paths)
    changes: list[FileChange] = []
    made_by: dict[tuple[str, int], HistoryEntry] = {}
    rebuilt_files: set[str] = set()
    is_complete = True
    for entry in entries:
        if (manifest := entry.manifest()) is None:
            continue
        for change in true_changes(manifest, store):
            if is_wanted(change.path):
                changes.append(change)
                made_by[change.path, change.step] = entry
        rebuilt_files.update(filter(is_wanted, rebuilt_paths(manifest)))
        is_complete &= manifest.complete
    files, git_files = [], 0
    for path, chain in by_path(changes).items():
        before, after = chain[0].before, chain[-1].after
        if (kind := kind_of_change(before, after)) is None:
            continue
        if inside_git(path) is None:
            makers = [made_by[path, change.step] for change in chain]
            ids = tuple(dict.fromkeys(entry.id for entry in makers))
            is_outside = any(entry.kind == "outside" for entry in makers)
            files.append(NetChange(path, KIND_NAMES[kind], before, after, ids, is_outside))
        else:
            git_files += 1
    rebuilt = Counter(sorted(map(through_rebuilt_folder, rebuilt_files)))
    return NetChanges(tuple(files), git_files, dict(rebuilt), is_complete)


def patch_of(
    change: NetChange, store: FileStore, concealment: Concealment | None = None
) -> Patch | Omission:
    states = [None if is_a_folder(state) else state for state in (change.before, change.after)]
    present = [state for state in states if state]
    if concealment and (any(s.keyed for s in present) or concealment.is_secret(change.path)):
        return "secret"
    if not all(state.blake3 for state in present):
        return "not_saved"
    if any(state.size > MAX_DIFFED_BYTES for state in present):
        return "large"
    try:
        old, new = (
            Version.of(store.content(s), is_link=s.kind == "link", permissions=s.mode)
            if s
            else None
            for s in states
        )
    except ContentMissing:
        return "expired"
    return compare(change.path, old, new, concealment)


def compare(
    path: str, old: Version | None, new: Version | None, concealment: Concealment | None = None
) -> Patch | Omission:
    """For contents from anywhere. The caller leaves out the files that it knows to be secret."""
    if old == new:
        return "permissions"
    if any(version and b"\0" in version.data[:_BINARY_WITHIN_BYTES] for version in (old, new)):
        return "binary"
    if concealment is None:
        return patch(path, old, new)
    # Whole contents are redacted, because a hunk may hold only the middle of a key.
    old, new = (version and _redacted(version, concealment.redact) for version in (old, new))
    return "secret" if old == new else patch(concealment.redact(path), old, new)


def notes(changes: NetChanges) -> Iterator[str]:
    """Sentences on what changed besides the files."""
    for folder, count in changes.rebuilt.items():
        yield f"{count:,} changed in {folder}/, which a tool rebuilds: not saved, not restorable."
    if changes.git_files:
        yield f"{changes.git_files:,} of git's own files changed, which undo restores."
    if not changes.is_complete:
        yield "Part of the workspace could not be examined, so changes may be missing."


def _redacted(version: Version, redact: Callable[[str], str]) -> Version:
    return version._replace(data=redact(version.data.decode(errors="replace")).encode())
