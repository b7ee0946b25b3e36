"""The four formats of `export`. Each streams, and holds only what the checkpoint vouches for."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from ledger.plan.plan_events import Story
from ledger.store.reader import no_ledger
from projections.display.amounts import Progress
from projections.exports.bundle import write_bundle
from projections.exports.read_ahead import read_ahead
from projections.exports.selection import EVERYTHING, Exported, selected
from projections.files.entries import HistoryEntry
from projections.files.host_edit import public_only
from projections.query.filters import Filters
from projections.receipts.proven import proven_in
from projections.receipts.receipt import has_receipt
from projections.verification.signed_ledger import SignedLedger, signed_ledger

Format = Literal["receipts", "bundle", "csv", "html"]


def write_export(
    home: Path,
    out: BinaryIO,
    form: Format,
    filters: Filters = EVERYTHING,
    *,
    share_safe: bool = False,
    progress: Progress | None = None,
) -> Exported:
    """Blocks: from an event loop, use a thread."""
    if form == "bundle":
        return write_bundle(home, out, filters, share_safe=share_safe, progress=progress)
    with signed_ledger(home, sign_first=True) as ledger:
        if ledger is None:
            raise no_ledger(home)
        edits = 0

        def prepared(entry: Story | HistoryEntry) -> Story | HistoryEntry:
            nonlocal edits
            if isinstance(entry, Story):
                return entry.public_only() if share_safe else entry
            edits += 1
            return public_only(entry) if share_safe else entry

        entries = selected(ledger, filters, progress)
        if form == "csv":
            from projections.exports.spreadsheet import write_csv

            plans = write_csv(out, map(prepared, entries), share_safe=share_safe)
        elif form == "html":
            from projections.exports.report import write_report

            chosen = map(prepared, entries)
            plans = write_report(out, ledger, chosen, filters, share_safe=share_safe)
        else:
            stories = (entry for entry in entries if isinstance(entry, Story))
            plans = _write_receipts(out, ledger, stories, share_safe)
        return Exported(plans, ledger.unsigned_events(), edits)


def _write_receipts(
    out: BinaryIO, ledger: SignedLedger, stories: Iterable[Story], share_safe: bool
) -> int:
    count, closed = 0, (story for story in stories if has_receipt(story.plan))
    for proven in read_ahead(proven_in(ledger, story, share_safe=share_safe) for story in closed):
        out.write(msgspec.json.encode(proven.receipt()) + b"\n")
        count += 1
    return count
