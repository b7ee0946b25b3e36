"""Which plans and edits an export holds. Each is shown to be what the checkpoint signed."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from ledger.plan.plan_events import Story
from ledger.plan.streams import begins_plan
from projections.display.amounts import Progress
from projections.files.entries import HistoryEntry, entry_of
from projections.files.host_edit import find_stream, is_selected
from projections.query.filters import Filters
from projections.query.history import History
from projections.verification.signed_ledger import SignedLedger, require_bodies

if TYPE_CHECKING:
    from projections.query.replay import Replay

EVERYTHING = Filters()
# Roughly the share of an export's time that verifying takes.
VERIFYING_PERCENT = 25


class Exported(Struct, frozen=True):
    plans: int
    # Left out: this copy of the ledger could not be signed, or they came after the signature.
    unsigned_events: int
    edits: int = 0


def selected(
    ledger: SignedLedger, filters: Filters, progress: Progress | None
) -> Iterable[Story | HistoryEntry]:
    """Plans and edits, in order. One is proven alone; for more, the whole ledger is verified."""
    if filters.plan:
        name = find_stream(History(ledger.reader), filters.plan)
        if not begins_plan(ledger.reader.stream(name, limit=1)[0].public):
            require_bodies(events := ledger.stream(name))
            edits = [entry_of(events, is_proven=True)] if events else []
            return [edit for edit in edits if is_selected(edit, filters)]
        story = ledger.story(name)
        # Even an export without output vouches for the plan, so changed output must stop it.
        ledger.output(story)
        return [story] if story.events and replace(filters, plan=None).matches(story) else []
    folding = phase(progress, VERIFYING_PERCENT, 100)
    last = ledger.checkpoint.size - 1
    return verified(ledger, progress).sound_entries(filters, at=last, progress=folding)


def verified(ledger: SignedLedger, progress: Progress | None) -> "Replay":
    from projections.query.replay import Replay
    from projections.verification.sqlite import LedgerSource

    # `SignedLedger` has already held the checkpoint file against this snapshot.
    replay = Replay.of(LedgerSource(ledger.reader), phase(progress, 0, VERIFYING_PERCENT))
    replay.report.require_ok()
    return replay


def phase(progress: Progress | None, from_percent: int, to_percent: int) -> Progress | None:
    """Progress through one part of a job, reported as progress through the whole."""
    if progress is None:
        return None
    share = to_percent - from_percent
    return lambda done, total: progress(from_percent * total + share * done, 100 * total)
