"""Whether a ledger is what its checkpoints signed, and every step in it a legal one.

Ranges of events are checked apart (`ranges`), on other cores where that pays
(`workers`). This module joins their findings, with the tree (`tree`).
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path

from msgspec import Struct

from ledger.errors import LedgerDamaged
from ledger.format.checkpoint import VerifierKey
from ledger.format.codec import decode_public
from ledger.format.events import LedgerCreated, Unknown
from ledger.format.merkle import TILE_SIZE
from projections.display.amounts import Progress
from projections.query.tally import Tally
from projections.verification.ranges import (
    Fault,
    Findings,
    check_range,
    stored_hashes,
    stream_publics,
)
from projections.verification.source import Source
from projections.verification.sqlite import LedgerSource, open_source
from projections.verification.tree import TreeCheck

RANGE_EVENTS = 64 * TILE_SIZE
# Below this, starting workers takes longer than it saves.
PARALLEL_FROM_EVENTS = 50_000

# Is told where each range ends and what was found in it, in order and as far as any fault.
OnRange = Callable[[int, Findings], None]


class Report(Struct, frozen=True, kw_only=True, omit_defaults=True):
    ok: bool
    # 0, with `ok`, where there is no ledger.
    events: int
    # On failure: the first index that cannot be trusted, and what is wrong.
    index: int | None = None
    error: str | None = None
    # The hex hash of the last sound event.
    head: str = ""
    key: str = ""
    # Of the sound events, how many a checkpoint vouches for, and how many none does.
    signed: int
    unsigned: int
    # The size of the kept checkpoint, where one was given and the ledger is sound.
    against: int | None = None
    # Types from a later release, checked by their envelopes alone, and how often each occurs.
    unknown: dict[str, int] = {}
    # Events that joined a plan after its end, other than erasures.
    after_end: int = 0
    # The saved contents of files that were checked against their manifests.
    contents: int = 0
    # Every plan, where the ledger is sound.
    tally: Tally | None = None

    @property
    def sound(self) -> int:
        """The number of events, from 0, that passed."""
        return self.events if self.index is None else self.index

    def require_ok(self) -> None:
        if not self.ok:
            raise LedgerDamaged(
                f"The ledger failed verification. {self.error} "
                "`term-mcp ledger replay` shows the part before the damage."
            )


def verify_ledger(
    home: Path, *, against: str | None = None, progress: Progress | None = None
) -> Report:
    """`against` is a signed note that was kept elsewhere. Blocks; damage never raises."""
    try:
        with open_source(home) as source:
            return verify(source, against=against, progress=progress, with_contents=True)
    except LedgerDamaged as damage:
        return unreadable(damage)


def verify(
    source: Source,
    *,
    against: str | None = None,
    progress: Progress | None = None,
    with_contents: bool = False,
    on_range: OnRange = lambda end, found: None,
) -> Report:
    try:
        if size := source.size():
            return _Verification(source, size, against, on_range).report(progress, with_contents)
        if against is not None or source.checkpoints():
            raise LedgerDamaged("a checkpoint was signed, but there are no events")
    except LedgerDamaged as damage:
        return unreadable(damage)
    return Report(ok=True, events=0, signed=0, unsigned=0, tally=Tally())


def unreadable(damage: LedgerDamaged) -> Report:
    error = f"Nothing can be verified: {damage}."
    return Report(ok=False, events=0, index=0, error=error, signed=0, unsigned=0)


class _Verification:
    def __init__(self, source: Source, size: int, against: str | None, on_range: OnRange) -> None:
        self._source, self._size, self._on_range = source, size, on_range
        self._key = _recorded_key(source)
        self._tree = TreeCheck(source, self._key, against) if self._key else None
        self._fault: Fault | None = None
        self._streams_opened = self._after_end = 0
        self._unknown: Counter[str] = Counter()
        self._tally = Tally()
        self._running: set[int] = set()
        self._manifests: list[int] = []

    def report(self, progress: Progress | None, with_contents: bool) -> Report:
        self._check_ranges(progress)
        fault, contents = self._first_fault(), 0
        if (
            with_contents
            and self._manifests
            and isinstance(self._source, LedgerSource)
            and not fault
        ):
            from projections.verification.contents import check_contents

            contents, fault = check_contents(self._source.reader, self._manifests)
        index, error = fault or (None, None)
        sound, tree, ok = self._size if index is None else index, self._tree, index is None
        signed = min(tree.signed_size(), sound) if tree else 0
        return Report(
            ok=ok,
            events=self._size,
            index=index,
            error=error,
            head=self._hash_before(sound).hex(),
            key=str(self._key or ""),
            signed=signed,
            unsigned=sound - signed,
            against=tree.kept.size if ok and tree and tree.kept else None,
            unknown=dict(self._unknown),
            after_end=self._after_end,
            contents=contents,
            tally=self._tally if ok else None,
        )

    def _check_ranges(self, progress: Progress | None) -> None:
        starts = range(0, self._size, RANGE_EVENTS)
        with closing(_findings_from_elsewhere(self._source, starts)) as elsewhere:
            for start in starts:
                end = min(start + RANGE_EVENTS, self._size)
                found = next(elsewhere, None)
                # A worker may see a later snapshot or another ledger, so we recheck any fault.
                if not found or found.fault or found.head != self._hash_before(end):
                    found = check_range(self._source, start, end)
                if not self._fault:
                    self._merge(found)
                    self._on_range(end, found)
                # Past a fault, the tree may still prove the events before it.
                if not (self._tree and self._tree.add(start, found.tiles)):
                    break
                if progress:
                    progress(end, self._size)

    def _merge(self, found: Findings) -> None:
        self._fault = found.fault
        self._streams_opened += found.streams_opened
        self._after_end += found.after_end
        self._unknown.update(found.unknown)
        self._tally.merge(found.tally)
        self._manifests += found.manifests
        self._running.difference_update(found.taken_up)
        self._running.update(found.left_running)

    def _first_fault(self) -> Fault | None:
        """At one index, the fault that is found first is the better explanation."""
        source, size = self._source, self._size
        faults = [self._fault] if self._fault else []
        if not (self._key and self._tree):
            return faults[0] if faults else (0, "Event 0: it does not name the ledger's key.")
        if not source.accepts_key(self._key):
            faults.append((0, "Event 0: it names another key than this ledger's own."))
        sound = self._fault[0] if self._fault else size
        try:
            if not self._fault:
                faults += self._tree.faults(size)
            if source.original:
                faults += source.original.strays(size)
            # Counting tells whether a stream began twice, with no need to remember every name.
            if self._streams_opened != source.count_streams(sound):
                faults += self._reopened(sound)
                faults = faults or [(0, "The database's index of streams is damaged.")]
            # Last, because most other damage upsets this list too.
            if source.original and not faults:
                faults += self._misfiled_runs(source.original.running())
        except LedgerDamaged:
            if not faults:
                raise
        return min(faults, key=lambda fault: fault[0], default=None)

    def _reopened(self, end: int) -> Iterator[Fault]:
        for index, _, _, data, _ in self._source.rows(0, end):
            public = decode_public(data)
            if public.seq == 0 and any(self._source.stream_rows(public.stream, index)):
                yield index, f"Event {index}: it opens stream {public.stream} a second time."
                return

    def _misfiled_runs(self, listed: set[int]) -> Iterator[Fault]:
        for index in listed ^ self._running:
            if not 0 <= index < self._size:
                yield self._size, f"Event {index} is listed as running, but does not exist."
            elif not self._has_unknown(index):
                state = (
                    "listed as running, but is not"
                    if index in listed
                    else "running, but not listed"
                )
                yield index, f"Event {index}: it is {state}."

    def _has_unknown(self, index: int) -> bool:
        """Whether a later release may have started or ended that run, unseen by us."""
        names = [decode_public(row[3]).stream for row in self._source.rows(index, index + 1)]
        publics = (public for name in names for public in stream_publics(self._source, name))
        return any(isinstance(public, Unknown) and not public.annotation for public in publics)

    def _hash_before(self, end: int) -> bytes:
        return b"".join(stored_hashes(self._source, end - 1, end)) if end else b""


def _recorded_key(source: Source) -> VerifierKey | None:
    with suppress(LedgerDamaged, ValueError):
        for row in source.rows(0, 1):
            if isinstance(first := decode_public(row[3]), LedgerCreated):
                return VerifierKey.parse(first.key)
    return None


def _findings_from_elsewhere(
    source: Source, starts: range
) -> Generator[Findings | None, None, None]:
    if isinstance(source, LedgerSource) and starts.stop >= PARALLEL_FROM_EVENTS:
        from projections.verification.workers import findings_from_workers, usable_workers

        if (count := usable_workers()) > 1:
            yield from findings_from_workers(source.reader.home.path, starts, count)
