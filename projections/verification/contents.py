"""Whether the store still has, unchanged, every content that a manifest names."""

from collections.abc import Iterable
from contextlib import closing

from ledger.errors import LedgerDamaged, Problem
from ledger.format.codec import decode_private
from ledger.format.events import ChangeEvent
from ledger.store.reader import Reader
from ledger.workspace.manifests import saved_contents
from ledger.workspace.retention import expired_before
from ledger.workspace.store import ContentMissing, FileStore, saved_files
from projections.verification.ranges import Fault

_ADVICE = "Restore files.db from a backup, or give those contents up with `term-mcp ledger prune`"


def check_contents(reader: Reader, indexes: Iterable[int]) -> tuple[int, Fault | None]:
    """How many contents are sound, and the first fault. `indexes` are those of the manifests."""
    home, first = reader.home, expired_before(reader)
    kept = [index for index in indexes if index >= first]
    # An auditor's copy has neither the keys nor the saved files.
    if not kept or not (home.saved_files.exists() or home.signing_key.exists()):
        return 0, None
    checked: set[tuple[str, bool]] = set()
    index = kept[0]
    try:
        with saved_files(home) as store:
            for index in kept:
                if fault := _check_manifest(reader, store, index, checked):
                    return len(checked), (index, f"Event {index}: {fault}. {_ADVICE}.")
    except Problem as unusable:
        return len(checked), (index, f"Event {index}: its contents cannot be checked. {unusable}")
    return len(checked), None


def _check_manifest(
    reader: Reader, store: FileStore, index: int, checked: set[tuple[str, bool]]
) -> str | None:
    (event,) = reader.events(index, index + 1)
    if event.private is None or not isinstance(event.public, ChangeEvent):
        return None
    for digest, keyed in saved_contents(decode_private(event.public, event.private)) - checked:
        try:
            store.read(digest, keyed=keyed)
        except LedgerDamaged:
            return f"the saved content {digest[:12]} that it names was changed"
        except ContentMissing:
            if _is_explained_by_now(reader, index):
                return None
            return f"the saved content {digest[:12]} is missing, and neither erased nor expired"
        checked.add((digest, keyed))
    return None


def _is_explained_by_now(reader: Reader, index: int) -> bool:
    """The store is newer than the snapshot of the ledger that is being verified."""
    with closing(Reader.open(reader.home.path)) as now:
        return index < expired_before(now) or next(now.events(index, index + 1)).private is None
