"""Checking one range of events, apart from every other range.

A range starts from the stored hash before it, which the range before it checks. It looks up the
earlier events of any stream that it continues, so its memory depends on its length alone.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, reduce
from itertools import islice
from typing import Any

from blake3 import blake3
from msgspec import Struct, field

from ledger.errors import LedgerDamaged
from ledger.format import events as e
from ledger.format import merkle
from ledger.format.codec import ZERO_HASH, decode_private, decode_public
from ledger.format.events import FORMAT, LEDGER_STREAM, Public, only_annotates
from ledger.format.output import matches_digest
from ledger.plan.lifecycle import ACTIVE, CLOSED, Plan
from ledger.plan.streams import State, Stream, advance, erased_by, opened_by, resumed_after
from ledger.store.reader import Row
from projections.query.tally import Tally
from projections.verification.source import NO_END, Source

# The start of the year 9999: a later time could not be shown.
LAST_MS = 253_370_764_800_000
_BATCH_ROWS = 256
_NO_OUTPUT = (NO_END, b"", b"")
_CITING = frozenset(
    {e.FilesChanged, e.ChangeObserved, e.ApprovalGranted, e.PlanErased, e.Unknown, e.LedgerCreated}
)

# The first index that cannot be trusted, and a sentence that says why.
Fault = tuple[int, str]


class Findings(Struct):
    """The counts stop at the fault. The tiles go on, for as long as the rows do."""

    fault: Fault | None = None
    # The root of each whole tile of stored hashes, and the last of those hashes.
    tiles: list[bytes] = []
    head: bytes = b""
    streams_opened: int = 0
    # The latest time at which one of those began.
    last_opened_ms: int = -1
    unknown: dict[str, int] = {}
    # Events that joined a plan after its end, other than erasures.
    after_end: int = 0
    tally: Tally = field(default_factory=Tally)
    # The starts of the runs that were active as the range took them up, and as it left them.
    taken_up: list[int] = []
    left_running: list[int] = []
    # The events whose private bodies are manifests.
    manifests: list[int] = []


def check_range(source: Source, start: int, end: int) -> Findings:
    """`start` is a multiple of the tile size."""
    found, leaves = Findings(), list[bytes]()
    check = _Range(source, found)
    try:
        check.run(start, end, leaves)
    except LedgerDamaged as fault:
        index = start + len(leaves)
        found.fault = index, f"Event {index}: {fault}."
        leaves += stored_hashes(source, index, end)
    check.set_down_all()
    whole = range(0, len(leaves) - merkle.TILE_SIZE + 1, merkle.TILE_SIZE)
    found.tiles = [merkle.root_of(leaves[at : at + merkle.TILE_SIZE]) for at in whole]
    found.head = leaves[-1] if len(leaves) == end - start else b""
    return found


def stored_hashes(source: Source, start: int, end: int) -> list[bytes]:
    """Up to the first that is missing or cannot be read."""
    hashes: list[bytes] = []
    with suppress(LedgerDamaged):
        for index, _, stored, _, _ in source.rows(start, end):
            if index != start + len(hashes) or type(stored) is not bytes:
                break
            hashes.append(stored)
    return hashes


def stream_publics(source: Source, name: str, end: int = NO_END) -> Iterator[Public[Any]]:
    """Newest first. A malformed one is left out: the range that holds it reports it."""
    for row in source.stream_rows(name, end):
        with suppress(LedgerDamaged):
            yield decode_public(row[3])


class _Range:
    """Raises LedgerDamaged with words that complete "Event N: ..."."""

    def __init__(self, source: Source, found: Findings) -> None:
        self._source = source
        self._found = found
        self._is_original = source.original is not None
        # Every stream met so far, but for plans that have ended.
        self._open: dict[str, State] = {}
        self._last_erasure: Public[Any] | None = None
        self._outputs: Iterator[tuple[int, bytes, bytes]] = iter(())
        # The next stored output, which waits for its event.
        self._output = _NO_OUTPUT

    def run(self, start: int, end: int, leaves: list[bytes]) -> None:
        """Appends to `leaves` the hash of each event that passes."""
        source = self._source
        if source.original:
            self._outputs = source.original.outputs(start, end)
            self._output = next(self._outputs, _NO_OUTPUT)
        head = b"".join(stored_hashes(source, start - 1, start)) if start else ZERO_HASH
        rows = iter(source.rows(start, end))
        # Two short loops over a batch stay in the processor's caches, where one long one does not.
        while batch := list(islice(rows, _BATCH_ROWS)):
            digests, fault = _hash_rows(batch, start + len(leaves), head)
            self._fold(batch, digests, leaves)
            if fault:
                raise LedgerDamaged(fault)
            head = leaves[-1]
        if start + len(leaves) != end:
            raise LedgerDamaged("it is missing")

    def _fold(self, rows: list[Row], digests: list[str | None], leaves: list[bytes]) -> None:
        states, count = self._open, self._found.tally.count
        for (index, stream, stored, data, private), digest in zip(rows, digests, strict=False):
            public = decode_public(data)
            name, kind = public.stream, type(public)
            if public.index != index or name.encode() != stream or not 0 <= public.at_ms < LAST_MS:
                raise LedgerDamaged(_envelope_fault(public, index, stream))
            if digest != public.private:
                self._check_absence(public, private)
            if kind is e.RunFinished or index == self._output[0]:
                self._check_output(public, private)
            before = states.get(name) or self._take_up(public)
            try:
                state = states[name] = advance(before, public)
            except LedgerDamaged:
                # A stream that was resumed in its middle may hold an unknown event further back.
                state = states[name] = advance(self._refold(public), public)
            if kind in _CITING:
                self._check_citation(before, public)
            if type(state) is Plan and state.status in CLOSED:
                count(state)
                del states[name]
            leaves.append(stored)

    def set_down_all(self) -> None:
        for plan in self._open.values():
            if isinstance(plan, Plan):
                self._found.tally.count(plan)
                if plan.start and plan.status in ACTIVE:
                    self._found.left_running.append(plan.start.index)

    def _take_up(self, public: Public[Any]) -> State:
        """The stream as it stood before this event."""
        if public.seq == 0:
            self._found.streams_opened += 1
            if public.at_ms > self._found.last_opened_ms:
                self._found.last_opened_ms = public.at_ms
            return opened_by(public)
        # A session can be very long, and its newest event says all that the rules need.
        newest = next(stream_publics(self._source, public.stream, public.index), None)
        state = (newest and resumed_after(newest)) or self._refold(public)
        if isinstance(state, Plan):
            self._found.tally.count(state, -1)
            if state.start and state.status in ACTIVE:
                self._found.taken_up.append(state.start.index)
            self._found.after_end += state.end is not None and type(public) is not e.PlanErased
        return state

    def _refold(self, public: Public[Any]) -> State:
        earlier = list(stream_publics(self._source, public.stream, public.index))[::-1]
        return reduce(advance, earlier, opened_by(earlier[0] if earlier else public))

    def _check_citation(self, before: State, public: Public[Any]) -> None:
        """What the fold cannot see, because it lies outside the event's stream."""
        if isinstance(public, e.ApprovalGranted):
            for name in public.grant_ids:
                in_grant = stream_publics(self._source, name, public.index)
                grant = next((p for p in in_grant if not only_annotates(p)), None)
                is_beyond_us = before.has_unknown or isinstance(grant, e.Unknown)
                if not is_beyond_us and not _covers(grant, before, public):
                    raise LedgerDamaged(f"it cites grant {name}, which was not in force")
        elif isinstance(public, e.PlanErased):
            rows: list[Row] = list(self._source.stream_rows(before.id, public.index))
            if set(public.indexes) != {row[0] for row in rows}:
                raise LedgerDamaged("it lists events that are not its plan's")
            if self._is_original and any(row[4] is not None for row in rows):
                raise LedgerDamaged("a private body that it erased is still stored")
        elif isinstance(public, e.LedgerCreated) and public.format != FORMAT:
            raise LedgerDamaged(f"it names format {public.format}, which needs a newer term-mcp")
        elif isinstance(public, e.ChangeEvent):
            self._found.manifests.append(public.index)
        elif isinstance(public, e.Unknown):
            self._found.unknown[public.name] = self._found.unknown.get(public.name, 0) + 1

    def _check_absence(self, public: Public[Any], private: bytes | None) -> None:
        if private is not None:
            raise LedgerDamaged("its private body was changed")
        erasure = self._last_erasure
        if not self._is_original or (erasure and _erases(erasure, public)):
            return
        for later in stream_publics(self._source, public.stream):
            if _erases(later, public):
                self._last_erasure = later
                return
        raise LedgerDamaged("its private body is missing, and no erasure lists it")

    def _check_output(self, public: Public[Any], private: bytes | None) -> None:
        index, stdout, stderr = self._output
        if is_stored := index == public.index:
            self._output = next(self._outputs, _NO_OUTPUT)
        if not self._is_original or type(public) is e.Unknown:
            return
        outcome = None
        if private is not None and type(public) is e.RunFinished:
            outcome = decode_private(public, private)
        if not (outcome and (outcome.stdout or outcome.stderr)):
            if is_stored:
                raise LedgerDamaged("an output is stored for it that no outcome vouches for")
        elif not is_stored:
            if public.index >= self._pruned_before:
                raise LedgerDamaged("its output is missing, and was neither erased nor pruned")
        elif not (
            matches_digest(stdout, outcome.stdout) and matches_digest(stderr, outcome.stderr)
        ):
            raise LedgerDamaged("its output was changed")

    @cached_property
    def _pruned_before(self) -> int:
        publics = stream_publics(self._source, LEDGER_STREAM)
        return max((p.before_index for p in publics if isinstance(p, e.OutputsPruned)), default=0)


def _hash_rows(rows: list[Row], first: int, head: bytes) -> tuple[list[str | None], str | None]:
    """The private digests of the rows that carry on the chain, and why the next one does not.

    These are `codec.event_hash` and `codec.private_digest`, on one hasher: making a new one takes
    as long as hashing a body.
    """
    hasher = blake3()
    reset, update, digest = hasher.reset, hasher.update, hasher.digest
    digests: list[str | None] = []
    try:
        for expected, (index, _, stored, public, private) in enumerate(rows, first):
            if index != expected:
                return digests, "it is missing"
            reset()
            update(head + public)
            if (head := digest()) != stored:
                return digests, "its hash does not follow from its body and the event before"
            if private is None:
                digests.append(None)
            else:
                reset()
                update(private)
                digests.append(digest().hex())
    except TypeError:
        return digests, "one of its bodies is not text"
    return digests, None


def _covers(grant: Public[Any] | None, plan: State, approval: e.ApprovalGranted) -> bool:
    request = None if isinstance(plan, Stream) else plan.request
    return (
        isinstance(grant, e.GrantCreated | e.PrefixGranted)
        and approval.at_ms < approval.expires_at_ms <= grant.expires_at_ms
        and (request is None or grant.channel in request.channels)
    )


def _erases(erasure: Public[Any], public: Public[Any]) -> bool:
    is_later = erasure.stream == public.stream and erasure.index > public.index
    return is_later and public.index in erased_by(erasure)


def _envelope_fault(public: Public[Any], index: int, stream: bytes) -> str:
    if public.index != index:
        return f"its body says that it is event {public.index}"
    if public.stream.encode() != stream:
        return "it is filed under another stream than its body names"
    return "its time is not a date"
