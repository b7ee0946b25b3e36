"""Writing a bundle: events, proofs and receipts that anyone with the verifier key can check."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import UNSET

from ledger.errors import Problem
from ledger.format.checkpoint import to_base64
from ledger.format.codec import Event
from ledger.format.merkle import TILE_SIZE
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.plan.streams import begins_plan, missing_body
from ledger.store.reader import no_ledger
from projections.display.amounts import Progress
from projections.exports import bundle_lines as lines
from projections.exports.open_plans import OpenPlans
from projections.exports.selection import (
    EVERYTHING,
    VERIFYING_PERCENT,
    Exported,
    phase,
    selected,
    verified,
)
from projections.files.host_edit import begins_edit
from projections.query.filters import Filters
from projections.receipts.proven import proven_in
from projections.receipts.receipt import has_receipt
from projections.strict_json import MAX_LINE_BYTES
from projections.verification.signed_ledger import (
    SignedLedger,
    require_bodies,
    signed_ledger,
)

_PROGRESS_EVENTS = 8192
_encode = msgspec.json.Encoder().encode


def write_bundle(
    home: Path,
    out: BinaryIO,
    filters: Filters = EVERYTHING,
    *,
    share_safe: bool = False,
    progress: Progress | None = None,
) -> Exported:
    """Every signed event, or with filters the whole of each plan and edit that matches.

    Blocks: from an event loop, use a thread. If it raises, `out` lacks the last line, so what
    was written does not verify.
    """
    with signed_ledger(home, sign_first=True) as ledger, closing(OpenPlans()) as unfinished:
        if ledger is None:
            raise no_ledger(home)
        size = ledger.checkpoint.size
        if filters == EVERYTHING:
            may_be_unknown = bool(verified(ledger, progress).report.unknown)
            runs: Iterable[tuple[int, int]] = [(0, size)]
            writing = phase(progress, VERIFYING_PERCENT, 100)
        else:
            runs, may_be_unknown = _runs(ledger, filters, phase(progress, 0, 50))
            writing = phase(progress, 50, 100)
        out.write(_encode(lines.Header(lines.BUNDLE_FORMAT, str(ledger.key), ledger.note)) + b"\n")
        plans, events = _Plans(ledger, unfinished, may_be_unknown), 0
        for start, end in runs:
            for proven in ledger.span(start, end):
                index, private = proven.event.public.index, proven.event.private
                due = plans.add(proven.event)
                line = lines.EventLine(
                    index,
                    proven.previous.hex(),
                    proven.public.decode(),
                    UNSET if share_safe or private is None else private.decode(),
                    list(map(to_base64, ledger.proof(index))) if index == end - 1 else UNSET,
                )
                out.write(_encode(line) + b"\n")
                if due:
                    out.write(_receipt_line(ledger, due, share_safe))
                events += 1
                if writing and not events % _PROGRESS_EVENTS:
                    writing(index, size)
        for story in unfinished:
            require_bodies(story.events)
        out.write(_encode(lines.EndLine(lines.Count(events))) + b"\n")
        return Exported(plans.count, ledger.unsigned_events(), plans.edits)


class _Plans:
    """Folds plans as their events pass, and holds each only until its receipt is due."""

    def __init__(self, ledger: SignedLedger, unfinished: OpenPlans, may_be_unknown: bool) -> None:
        self._ledger, self._open, self._may_be_unknown = ledger, unfinished, may_be_unknown
        self.count = self.edits = 0

    def add(self, event: Event) -> Story | None:
        public = event.public
        story = self._open.take(public)
        if begins_plan(public):
            story = Story(Plan(public.stream))
            self.count += 1
        if story is None:
            self.edits += begins_edit(public)
            return None
        story = story.then((event,))
        # A closed plan without its bodies has one more event to come: its erasure.
        if has_receipt(story.plan) and missing_body(story.events) is None:
            # An unknown event after the end takes the receipt away, as in every other interface.
            whole = self._ledger.story(public.stream) if self._may_be_unknown else story
            return story if has_receipt(whole.plan) else None
        self._open.put(story)
        return None


def _runs(
    ledger: SignedLedger, filters: Filters, progress: Progress | None
) -> tuple[Iterator[tuple[int, int]], bool]:
    """The chosen events as ranges of consecutive indexes, and whether any is unknown.

    Choosing takes one bit an event.
    """
    has_unknown = False
    tiles: defaultdict[int, int] = defaultdict(int)
    for story in selected(ledger, filters, progress):
        publics = [event.public for event in story.events]
        if isinstance(story, Story):
            has_unknown |= story.plan.has_unknown
            if ledger.pruning and ledger.is_pruned(story.plan):
                publics.append(ledger.pruning)
        for public in publics:
            tiles[public.index // TILE_SIZE] |= 1 << public.index % TILE_SIZE
    indexes = (
        tile * TILE_SIZE + bit
        for tile in sorted(tiles)
        for bit in range(TILE_SIZE)
        if tiles[tile] >> bit & 1
    )
    groups = groupby(enumerate(indexes), key=lambda pair: pair[1] - pair[0])
    runs = ((start := next(run)[1], start + 1 + sum(1 for _ in run)) for _, run in groups)
    return runs, has_unknown


def _receipt_line(ledger: SignedLedger, story: Story, share_safe: bool) -> bytes:
    proven = proven_in(ledger, story, share_safe=share_safe)
    output = proven.output
    beside = map(lines.beside_receipt, (output.stdout, output.stderr) if output else ())
    line = _encode(lines.ReceiptLine(proven.receipt(), *beside)) + b"\n"
    if len(line) >= MAX_LINE_BYTES:
        raise Problem(
            f"The receipt of plan {story.plan.id} is over a bundle's limit of "
            f"{MAX_LINE_BYTES >> 20} MiB a line. Use --share-safe, or filter that plan out."
        )
    return line
