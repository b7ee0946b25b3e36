"""Refolding history: the plans of a verified ledger, in the order in which they were asked for.

The whole ledger is verified before the first plan is given out, because a rewritten event shows
only at the checkpoint, far after it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ledger.errors import BadInput, LedgerDamaged
from ledger.format.codec import Event, decode_public
from ledger.plan.lifecycle import CLOSED, Plan, evolve
from ledger.plan.plan_events import Story
from ledger.plan.streams import begins_plan
from projections.display.amounts import Progress
from projections.files.entries import HistoryEntry, entry_of
from projections.files.host_edit import begins_edit, is_selected
from projections.query.filters import Filters
from projections.query.tally import Tally
from projections.verification.ranges import Findings
from projections.verification.source import Source
from projections.verification.sqlite import open_source
from projections.verification.verifier import Report, unreadable, verify

# How many plans may wait behind an open one before the rest of that one is looked up.
_WINDOW_PLANS = 64
_PROGRESS_EVENTS = 16_384


class Replay:
    """A source and the report of its verification."""

    def __init__(
        self, source: Source | None, report: Report, ranges: Sequence[tuple[int, int]] = ()
    ) -> None:
        self._source = source
        self.report = report
        # In order: where each range of events ends, and the latest time that a stream began in it.
        self._ranges = ranges

    @classmethod
    def of(cls, source: Source, progress: Progress | None = None) -> "Replay":
        ranges: list[tuple[int, int]] = []

        def note(end: int, found: Findings) -> None:
            ranges.append((end, found.last_opened_ms))

        return cls(source, verify(source, progress=progress, on_range=note), ranges)

    def stories(
        self, filters: Filters, *, at: int | None = None, progress: Progress | None = None
    ) -> Iterator[Story]:
        """The plans as they stood after event `at`. Raises at once if the ledger is damaged."""
        self.report.require_ok()
        return self.sound_stories(filters, at=at, progress=progress)

    def sound_stories(
        self, filters: Filters, *, at: int | None = None, progress: Progress | None = None
    ) -> Iterator[Story]:
        """As `stories`, but as far as any damage. To be shown with the report, never signed."""
        told = self.sound_entries(filters, at=at, progress=progress)
        return (entry for entry in told if isinstance(entry, Story))

    def sound_entries(
        self, filters: Filters, *, at: int | None = None, progress: Progress | None = None
    ) -> Iterator[Story | HistoryEntry]:
        """As `sound_stories`, with the hosts' edits in their places."""
        told = self._fold(self._start(filters.since_ms), self.end(at), progress)
        return told if filters == Filters() else filter(partial(matches, filters), told)

    def tally(
        self, filters: Filters, *, at: int | None = None, progress: Progress | None = None
    ) -> Tally:
        """The sum of `sound_stories`. Verification has that of the whole ledger already."""
        report = self.report
        if report.tally and filters == Filters() and at is None:
            return report.tally
        tally = Tally()
        for story in self.sound_stories(filters, at=at, progress=progress):
            tally.count(story.plan)
        return tally

    def end(self, at: int | None) -> int:
        """The number of events that a replay up to event `at` folds."""
        report = self.report
        if at is not None and report.ok and at >= report.events:
            raise BadInput(
                f"There is no event {at}: the ledger has {report.events}, numbered from 0."
            )
        return report.sound if at is None else min(at + 1, report.sound)

    def stream(self, name: str, end: int) -> list[Event]:
        """The events of any stream below `end`, which is at most `report.sound`."""
        rows = list(self._source.stream_rows(name, end)) if self._source else []
        return [Event(decode_public(row[3]), row[4]) for row in reversed(rows)]

    def _start(self, since_ms: int | None) -> int:
        """No stream below this index began since then, even if the clock was ever set back."""
        start = 0
        for end, last_opened_ms in self._ranges:
            if since_ms is None or last_opened_ms >= since_ms:
                break
            start = end
        return start

    def _fold(
        self, start: int, end: int, progress: Progress | None
    ) -> Iterator[Story | HistoryEntry]:
        """Folds each plan in passing. A window of them waits, so that they leave in order."""
        window: dict[str, tuple[Plan | None, list[Event]]] = {}
        rows = self._source.rows(start, end) if self._source and start < end else ()
        for index, _, _, data, private in rows:
            public = decode_public(data)
            name = public.stream
            if progress and not index % _PROGRESS_EVENTS:
                progress(index, end)
            if name in window:
                plan, events = window[name]
            elif begins_plan(public):
                plan, events = Plan(name), []
            elif begins_edit(public):
                plan, events = None, []
            else:
                continue
            events.append(Event(public, private))
            plan = plan and evolve(plan, public)
            window[name] = plan, events
            if plan and plan.status not in CLOSED and len(window) <= _WINDOW_PLANS:
                continue
            while window:
                name, (oldest, _) = next(iter(window.items()))
                if oldest and oldest.status not in CLOSED and len(window) <= _WINDOW_PLANS:
                    break
                yield self._whole(*window.pop(name), end)
        for plan, events in window.values():
            yield self._whole(plan, events, end)

    def _whole(self, plan: Plan | None, events: list[Event], end: int) -> Story | HistoryEntry:
        """With whatever came after the events that were seen. An edit has no plan."""
        report, first = self.report, events[0]
        if plan is None:
            # Only its erasure can follow an edit.
            if first.private is None and self._source and self._source.original:
                events = self.stream(first.public.stream, end)
            return entry_of(events, is_proven=events[-1].public.index < report.signed)
        may_be_erased = (report.tally is None or report.tally.erased) and (
            events[0].private is None or not (self._source and self._source.original)
        )
        if plan.status in CLOSED and not may_be_erased and not report.after_end:
            return Story(plan, tuple(events))
        return Story(plan, tuple(events)).then(self.stream(plan.id, end)[len(events) :])


def matches(filters: Filters, entry: Story | HistoryEntry) -> bool:
    return filters.matches(entry) if isinstance(entry, Story) else is_selected(entry, filters)


@contextmanager
def open_replay(home: Path, progress: Progress | None = None) -> Iterator[Replay]:
    """Verify the ledger in `home`, and hold that snapshot of it. Damage is in the report."""
    with ExitStack() as stack:
        try:
            source = stack.enter_context(open_source(home))
        except LedgerDamaged as damage:
            replay = Replay(None, unreadable(damage))
        else:
            replay = Replay.of(source, progress)
        yield replay
