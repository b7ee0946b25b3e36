"""Checking one range of events, apart from every other range.

A range starts from the stored hash before it, which the range before it checks. It looks up the
earlier events of any stream that it continues, so its memory depends on its length alone.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from blake3 import blake3
from msgspec import Struct, field

from ledger.errors import LedgerDamaged
from ledger.format import events as e
from ledger.format import merkle
from ledger.format.codec import ZERO_HASH, decode_private, decode_public, type_name
from ledger.format.events import FORMAT, LEDGER_STREAM, Public
from ledger.format.output import matches_digest
from ledger.plan.lifecycle import ACTIVE, CLOSED, STEPS, Plan, evolve, violation
from ledger.store.reader import Row
from projections.query.tally import Tally
from projections.verification.source import NO_END, Source

# The start of the year 9999: a later time could not be shown.
LAST_MS = 253_370_764_800_000
_BATCH_ROWS = 256
_NO_OUTPUT = (NO_END, b"", b"")
_CITING = frozenset({e.ApprovalGranted, e.PlanErased, e.Unknown})
# Outside plans: event type -> the types that it may follow in its stream. None is the start.
_FOLLOWS: dict[type, tuple[type | None, ...]] = {
    e.LedgerCreated: (None,),
    e.OutputsPruned: (e.LedgerCreated, e.OutputsPruned),
    e.SettingsRecorded: (None,),
    e.SessionOpened: (None,),
    e.ReceiptRead: (e.SessionOpened, e.ReceiptRead),
    e.GrantCreated: (None, e.GrantCreated, e.GrantRevoked),
    e.GrantRevoked: (e.GrantCreated,),
}

# The first index that cannot be trusted, and a sentence that says why.
Fault = tuple[int, str]


class Findings(Struct):
    """The counts stop at the fault. The tiles go on, for as long as the rows do."""

    fault: Fault | None = None
    # The root of each whole tile of stored hashes, and the last of those hashes.
    tiles: list[bytes] = []
    head: bytes = b""
    streams_opened: int = 0
    unknown: dict[str, int] = {}
    tally: Tally = field(default_factory=Tally)
    # The starts of the runs that were active as the range took them up, and as it left them.
    taken_up: list[int] = []
    left_running: list[int] = []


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
        self._open_plans: dict[str, Plan] = {}
        self._newest: dict[str, Public[Any]] = {}
        self._last_erasure: e.PlanErased | None = None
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
        plans, count = self._open_plans, self._found.tally.count
        for (index, stream, stored, data, private), digest in zip(rows, digests, strict=False):
            public = decode_public(data)
            name, kind = public.stream, type(public)
            if public.index != index or name.encode() != stream or not 0 <= public.at_ms < LAST_MS:
                raise LedgerDamaged(_envelope_fault(public, index, stream))
            if digest != public.private:
                self._check_absence(public, private)
            if kind is e.RunFinished or index == self._output[0]:
                self._check_output(public, private)
            plan = plans.get(name) or (self._take_up(public) if kind in STEPS else None)
            if plan is None:
                self._check_outside_plan(public)
            else:
                if fault := violation(plan, public):
                    raise LedgerDamaged(f"it is not a legal step of plan {name}, as {fault}")
                if kind in _CITING:
                    self._check_citation(plan, public)
                plan = plans[name] = evolve(plan, public)
                if plan.status in CLOSED:
                    count(plans.pop(name))
            leaves.append(stored)

    def set_down_all(self) -> None:
        for plan in self._open_plans.values():
            self._found.tally.count(plan)
            if plan.start and plan.status in ACTIVE:
                self._found.left_running.append(plan.start.index)

    def _take_up(self, public: Public[Any]) -> Plan:
        """The plan as it stood before this event."""
        plan = Plan(public.stream)
        if public.seq == 0 and type(public) is e.IntentStated and public.index:
            self._found.streams_opened += 1
            return plan
        for earlier in reversed(list(stream_publics(self._source, public.stream, public.index))):
            if violation(plan, earlier):
                raise LedgerDamaged("its stream is not a plan's")
            plan = evolve(plan, earlier)
        self._found.tally.count(plan, -1)
        if plan.start and plan.status in ACTIVE:
            self._found.taken_up.append(plan.start.index)
        return plan

    def _check_outside_plan(self, public: Public[Any]) -> None:
        name, is_first = public.stream, public.index == 0
        is_creation = isinstance(public, e.LedgerCreated)
        if is_first != is_creation or (is_first and name != LEDGER_STREAM):
            raise LedgerDamaged("the first event, and no other, must create the ledger")
        before = self._newest_before(name, public.index) if public.seq else None
        if public.seq != (seq := before.seq + 1 if before else 0):
            raise LedgerDamaged(f"its seq is {public.seq} where {seq} comes next")
        if isinstance(public, e.Unknown):
            self._note_unknown(public)
        elif (type(before) if before else None) not in (*_FOLLOWS[type(public)], e.Unknown):
            place = f"follow {type_name(before)}" if before else "open a stream"
            raise LedgerDamaged(f"{type_name(public)} cannot {place}")
        if isinstance(public, e.LedgerCreated) and public.format != FORMAT:
            raise LedgerDamaged(f"it names format {public.format}, which needs a newer term-mcp")
        if isinstance(public, e.OutputsPruned) and public.before_index > public.index:
            raise LedgerDamaged("it prunes outputs that did not exist yet")
        self._found.streams_opened += public.seq == 0
        self._newest[name] = public

    def _newest_before(self, name: str, index: int) -> Public[Any] | None:
        known = self._newest.get(name)
        # After an unknown type, the stream may have gone on as a plan.
        if known and not isinstance(known, e.Unknown):
            return known
        return next(stream_publics(self._source, name, index), None)

    def _note_unknown(self, public: e.Unknown) -> None:
        self._found.unknown[public.name] = self._found.unknown.get(public.name, 0) + 1

    def _check_citation(self, plan: Plan, public: Public[Any]) -> None:
        """What the lifecycle cannot see, because it lies outside the plan's fold."""
        if isinstance(public, e.ApprovalGranted) and public.grant_id is not None:
            grant = self._newest_before(public.grant_id, public.index)
            if not isinstance(grant, e.Unknown) and not _covers(grant, plan, public):
                raise LedgerDamaged(f"it cites grant {public.grant_id}, which was not in force")
        elif isinstance(public, e.PlanErased):
            rows: list[Row] = list(self._source.stream_rows(plan.id, public.index))
            if set(public.indexes) != {row[0] for row in rows}:
                raise LedgerDamaged("it lists events that are not its plan's")
            if self._is_original and any(row[4] is not None for row in rows):
                raise LedgerDamaged("a private body that it erased is still stored")
        elif isinstance(public, e.Unknown):
            self._note_unknown(public)

    def _check_absence(self, public: Public[Any], private: bytes | None) -> None:
        if private is not None:
            raise LedgerDamaged("its private body was changed")
        erasure = self._last_erasure
        if not self._is_original or (erasure and _erases(erasure, public)):
            return
        for later in stream_publics(self._source, public.stream):
            if isinstance(later, e.PlanErased) and _erases(later, public):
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


def _covers(grant: Public[Any] | None, plan: Plan, approval: e.ApprovalGranted) -> bool:
    return (
        isinstance(grant, e.GrantCreated)
        and approval.at_ms < approval.expires_at_ms <= grant.expires_at_ms
        and (plan.request is None or grant.channel in plan.request.channels)
    )


def _erases(erasure: e.PlanErased, public: Public[Any]) -> bool:
    return erasure.stream == public.stream and public.index in erasure.indexes


def _envelope_fault(public: Public[Any], index: int, stream: bytes) -> str:
    if public.index != index:
        return f"its body says that it is event {public.index}"
    if public.stream.encode() != stream:
        return "it is filed under another stream than its body names"
    return "its time is not a date"
