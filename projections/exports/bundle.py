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
from ledger.format.codec import ZERO_HASH, Event, decode_public
from ledger.format.merkle import TILE_SIZE
from ledger.plan.lifecycle import Plan, evolve
from ledger.plan.plan_events import Story
from ledger.plan.streams import begins_plan, missing_body
from ledger.store.reader import no_ledger
from projections.display.amounts import Progress
from projections.exports import bundle_lines as lines
from projections.exports.open_plans import OpenPlans
from projections.exports.read_ahead import read_ahead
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
from projections.receipts.proven import ProvenPlan, proven_in
from projections.receipts.receipt import has_receipt
from projections.strict_json import MAX_LINE_BYTES
from projections.verification.signed_ledger import (
    SignedLedger,
    require_bodies,
    signed_ledger,
)

_PROGRESS_EVENTS = 8192
_encode = msgspec.json.Encoder().encode

# An event, the hash before it, its public body as stored, and whether it ends a run of indexes.
_ToWrite = tuple[Event, bytes, bytes, bool]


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
        if filters == EVERYTHING:
            may_be_unknown = bool(verified(ledger, progress).report.unknown)
            events, writing = _all_events(ledger), phase(progress, VERIFYING_PERCENT, 100)
        else:
            runs, may_be_unknown = _runs(ledger, filters, phase(progress, 0, 50))
            events, writing = _events_in(ledger, runs), phase(progress, 50, 100)
        out.write(_encode(lines.Header(lines.BUNDLE_FORMAT, str(ledger.key), ledger.note)) + b"\n")
        plans = _Plans(ledger, unfinished, may_be_unknown)
        for line in read_ahead(_lines(ledger, events, plans, share_safe, writing)):
            out.write(line if isinstance(line, bytes) else _receipt_line(line))
        for story in unfinished:
            require_bodies(story.events)
        out.write(_encode(lines.EndLine(lines.Count(plans.events))) + b"\n")
        return Exported(plans.count, ledger.unsigned_events(), plans.edits)


class _Plans:
    """Folds plans as their events pass, and holds each only until its receipt is due.

    Verifying or choosing the plans has shown that their steps are legal.
    """

    def __init__(self, ledger: SignedLedger, unfinished: OpenPlans, may_be_unknown: bool) -> None:
        self._ledger, self._open, self._may_be_unknown = ledger, unfinished, may_be_unknown
        self.count = self.edits = self.events = 0

    def add(self, event: Event) -> Story | None:
        public = event.public
        self.events += 1
        story = self._open.take(public)
        if begins_plan(public):
            story = Story(Plan(public.stream))
            self.count += 1
        if story is None:
            self.edits += begins_edit(public)
            return None
        story = Story(evolve(story.plan, public), (*story.events, event))
        # A closed plan without its bodies has one more event to come: its erasure.
        if has_receipt(story.plan) and missing_body(story.events) is None:
            # An unknown event after the end takes the receipt away, as in every other interface.
            whole = self._ledger.story(public.stream) if self._may_be_unknown else story
            return story if has_receipt(whole.plan) else None
        self._open.put(story)
        return None


def _lines(
    ledger: SignedLedger,
    events: Iterable[_ToWrite],
    plans: _Plans,
    share_safe: bool,
    progress: Progress | None,
) -> Iterator[bytes | ProvenPlan]:
    """The line of each event, and after it any plan whose receipt is then due."""
    for event, previous, public, ends_run in events:
        index, private = event.public.index, event.private
        line = lines.EventLine(
            index,
            previous.hex(),
            public.decode(),
            UNSET if share_safe or private is None else private.decode(),
            list(map(to_base64, ledger.proof(index))) if ends_run else UNSET,
        )
        yield _encode(line) + b"\n"
        if due := plans.add(event):
            yield proven_in(ledger, due, share_safe=share_safe)
        if progress and not plans.events % _PROGRESS_EVENTS:
            progress(index, ledger.checkpoint.size)


def _all_events(ledger: SignedLedger) -> Iterator[_ToWrite]:
    """Of a ledger that has just been verified, so that they need no second proof."""
    previous, size = ZERO_HASH, ledger.checkpoint.size
    for index, _, stored, public, private in ledger.reader.rows(0, size):
        yield Event(decode_public(public), private), previous, public, index == size - 1
        previous = stored


def _events_in(ledger: SignedLedger, runs: Iterable[tuple[int, int]]) -> Iterator[_ToWrite]:
    for start, end in runs:
        for proven in ledger.span(start, end):
            yield proven.event, proven.previous, proven.public, proven.event.public.index == end - 1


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


def _receipt_line(proven: ProvenPlan) -> bytes:
    output = proven.output
    beside = map(lines.beside_receipt, (output.stdout, output.stderr) if output else ())
    line = _encode(lines.ReceiptLine(proven.receipt(), *beside)) + b"\n"
    if len(line) >= MAX_LINE_BYTES:
        raise Problem(
            f"The receipt of plan {proven.story.plan.id} is over a bundle's limit of "
            f"{MAX_LINE_BYTES >> 20} MiB a line. Use --share-safe, or filter that plan out."
        )
    return line
