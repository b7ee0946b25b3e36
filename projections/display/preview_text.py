"""A preview's result, redacted, as every view shows it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ledger.consent.overlay import ChangedFile
from ledger.patches import Patch
from ledger.text import first_few
from projections.files.diffs import Concealment, NetChange, Omission, compare

if TYPE_CHECKING:
    from ledger.consent.preview import Previewed

CAVEAT = (
    "This ran on a throwaway copy, with no network and an empty /tmp. Nothing was changed, and "
    "the real run may differ."
)


def patches(result: "Previewed") -> Iterator[tuple[NetChange, Patch | Omission]]:
    concealment = Concealment(result.redact, result.is_secret)
    for file in result.changes.files:
        kind = "created" if file.old is None else "deleted" if file.new is None else "modified"
        yield NetChange(result.redact(file.path), kind, None, None, ()), _patch(file, concealment)


def _patch(file: ChangedFile, concealment: Concealment) -> Patch | Omission:
    if concealment.is_secret(file.path):
        return "secret"
    return "large" if file.is_too_large else compare(file.path, file.old, file.new, concealment)


def summary(result: "Previewed") -> list[str]:
    """Sentences on how it ended, and on what the diff leaves out."""
    changes, code = result.changes, result.end.exit_code
    stopped = f"It was stopped after {result.timeout_s:g} s."
    sentences = [stopped if code is None else f"It exited with code {code}.", *result.end.notes]
    if changes.folders:
        names = result.redact(first_few(changes.folders, 10))
        sentences.append(f"It also changed {names}, which the diff leaves out.")
    if not changes.is_complete:
        sentences.append("It changed more files than are shown.")
    elif not (changes.files or changes.folders):
        sentences.append("It changed no file in the workspace.")
    return [*sentences, CAVEAT]
