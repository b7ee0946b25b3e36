"""Checking a bundle offline, against a key that the caller trusts. Nothing in it is trusted."""

import pickle
import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any, BinaryIO

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import replace

from ledger.errors import LedgerDamaged, Problem
from ledger.format import events as e
from ledger.format import merkle
from ledger.format.checkpoint import BadCheckpoint, Checkpoint, VerifierKey, from_base64, to_base64
from ledger.format.codec import (
    ZERO_HASH,
    Event,
    decode_private,
    decode_public,
    event_hash,
    private_digest,
)
from ledger.format.output import Captured, Output, matches_digest
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.plan.streams import (
    State,
    Stream,
    advance,
    erased_by,
    is_only_in_plans,
    missing_body,
    opened_by,
)
from projections import strict_json
from projections.exports import bundle_lines as lines
from projections.exports.open_plans import OpenPlans
from projections.receipts.receipt import PRUNED, Receipt, full_receipt, has_receipt
from projections.strict_json import Malformed

_PROGRESS_LINES = 8192
# The types that 0.1.0 knows in a plan. An earlier release that exports a plan with any other cannot
# give its receipt, so that one may be absent.
_IN_EVERY_RELEASE = frozenset({
    e.IntentStated, e.PlanDrafted, e.PolicyDecided, e.ApprovalRequested, e.ApprovalGranted,
    e.ApprovalDenied, e.ApprovalUnanswered, e.ApprovalExpired, e.ApprovalVoided, e.PlanCancelled,
    e.RunStarted, e.RunPaused, e.RunResumed, e.RunCancelRequested, e.RunFinished, e.RunLost,
    e.PlanErased,
})  # fmt: skip


class BundleReport(Struct, kw_only=True, omit_defaults=True):
    """Unless `ok`, the counts are of lines read before the fault, and none of them is proven."""

    ok: bool
    events: int
    plans: int
    receipts: int
    # Whether it holds every index below the checkpoint's size.
    complete: bool
    share_safe: bool
    hmac_checked: bool
    # Plans that have not ended within the bundle.
    unfinished_plans: int
    # Of types from a later release, so checked by their envelope alone.
    unknown_events: int
    origin: str | None = None
    checkpoint_size: int | None = None
    checkpoint_root: str | None = None
    line: int | None = None
    index: int | None = None
    error: str | None = None


class _Fault(Exception):
    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


def check_bundle(
    file: BinaryIO, key: VerifierKey, on_progress: Callable[[], None] = lambda: None
) -> BundleReport:
    with closing(OpenPlans()) as unfinished:
        check, number = _Check(key, unfinished), 0
        try:
            for number, line in strict_json.numbered_lines(file):
                check.add(line)
                if not number % _PROGRESS_LINES:
                    on_progress()
            if not check.has_ended:
                raise _Fault(
                    "The bundle was cut short: it has no end line" if number else "It is empty"
                )
        except sqlite3.OperationalError as error:
            raise Problem(
                f"Cannot write a temporary file ({error}). Free some space in TMPDIR."
            ) from error
        except Malformed as fault:
            return replace(check.report, line=number, error=f"Line {number} {fault}.")
        except _Fault as fault:
            return replace(check.report, line=number, index=fault.index, error=f"{fault}.")
        complete = check.report.events == check.report.checkpoint_size
        return replace(check.report, ok=True, complete=complete, share_safe=not check.has_private)


class _Check:
    def __init__(self, key: VerifierKey, unfinished: OpenPlans) -> None:
        self.has_ended = self.has_private = False
        self.report = BundleReport(
            ok=False, events=0, plans=0, receipts=0, complete=False, share_safe=False,
            hmac_checked=False, unfinished_plans=0, unknown_events=0,
        )  # fmt: skip
        self._key, self._streams = key, unfinished.scratch
        # Every stream seen so far. The state is NULL while `unfinished` holds it.
        self._streams.execute("CREATE TABLE streams (name PRIMARY KEY, state) WITHOUT ROWID")
        # The absent private bodies of events that `unfinished` never held.
        self._streams.execute("CREATE TABLE absent (idx INTEGER PRIMARY KEY, stream)")
        self._checkpoint: Checkpoint | None = None
        self._index, self._head, self._is_proven = -1, ZERO_HASH, True
        # Plans that have had no receipt, and the one that the line before added to.
        self._open = unfinished
        self._latest: Story | None = None
        self._withheld: int | None = None
        self._needs_upgrade: str | None = None
        self._claimed_pruned, self._pruned_before = -1, 0

    def add(self, line: bytes) -> None:
        if self.has_ended:
            raise Malformed("follows the end line")
        if self._checkpoint is None:
            self._header(line)
            return
        match _parse(line):
            case lines.EventLine() as event:
                self._event(event, self._checkpoint)
            case lines.ReceiptLine() as receipt:
                self._receipt(receipt)
            case lines.EndLine(end):
                self._end(end.events)

    def _header(self, line: bytes) -> None:
        try:
            header: lines.Header = strict_json.decode(line, lines.Header)
        except Malformed as fault:
            raise Malformed(
                f"{fault}. A bundle has one JSON object a line and begins with its header, as "
                "`term-mcp export --format bundle` writes it"
            ) from fault
        if header.format != lines.BUNDLE_FORMAT:
            raise _Fault(
                f"Its format is {header.format[:80]!r}, and this release reads "
                f"{lines.BUNDLE_FORMAT}. Upgrade term-mcp"
            )
        if header.key != str(self._key):
            raise _Fault(
                f"The bundle names another key than the trusted one, {self._key}. Get the key "
                "from the ledger's owner (`term-mcp ledger key`) and pass it as --key"
            )
        try:
            self._checkpoint = self._key.open(header.checkpoint)
        except BadCheckpoint as fault:
            raise _Fault(f"The checkpoint {fault}") from fault
        self.report.origin = self._checkpoint.origin
        self.report.checkpoint_size = self._checkpoint.size
        self.report.checkpoint_root = to_base64(self._checkpoint.root)

    def _event(self, line: lines.EventLine, checkpoint: Checkpoint) -> None:
        index, public = line.index, line.public.encode()
        if not self._index < index < checkpoint.size:
            raise _Fault(f"Event {index} is out of order, or beyond the checkpoint", index)
        if index > self._index + 1:
            self._require_proof()
            self._head = _hash_from(line.prev, index)
        elif line.prev != self._head.hex():
            changed = max(0, self._index)
            raise _Fault(f"The chain is broken between event {changed} and the next", changed)
        self._index, self._head = index, event_hash(self._head, public)
        self._is_proven = line.proof is not UNSET
        if line.proof is not UNSET and not _proves(line.proof, self._head, index, checkpoint):
            raise _Fault(f"Event {index} and its proof do not lead to the checkpoint", index)
        try:
            event = _decoded(index, public, None if line.private is UNSET else line.private)
        except (LedgerDamaged, Malformed) as fault:
            raise _Fault(f"Event {index}: {fault}", index) from fault
        self.report.events += 1
        if event.private is not None:
            self.has_private = True
        if isinstance(event.public, e.Unknown):
            self.report.unknown_events += 1
        try:
            self._fold(event)
        except LedgerDamaged as fault:
            raise _Fault(f"Event {index}: {fault}", index) from fault

    def _fold(self, event: Event) -> None:
        public, self._latest = event.public, None
        story = self._open.take(public)
        if story is None:
            state = self._state_before(public)
            if public.seq or isinstance(state, Stream):
                self._fold_without_story(state, event)
                return
            story = Story(state)
            self.report.plans += 1
        plan = advance(story.plan, public)
        if isinstance(public, e.PlanErased) and public.indexes != tuple(
            earlier.public.index for earlier in story.events
        ):
            raise LedgerDamaged("it erases other events than its plan's")
        self._latest = Story(plan, (*story.events, event))
        self._open.put(self._latest)

    def _state_before(self, public: e.Public[Any]) -> State:
        name = public.stream
        if not public.seq:
            begin = "INSERT OR IGNORE INTO streams VALUES (?, NULL)"
            if not self._streams.execute(begin, (name,)).rowcount:
                raise LedgerDamaged(f"the stream {name[:80]} has begun before")
            return opened_by(public)
        row = self._streams.execute("SELECT state FROM streams WHERE name = ?", (name,)).fetchone()
        state: State | None = pickle.loads(row[0]) if row else None
        # A selection holds plans whole, but may leave out events of other streams.
        has_gap = self.report.events != public.index + 1
        if has_gap and not isinstance(state, Plan) and not is_only_in_plans(public):
            return Stream(name, public.seq, has_unknown=True)
        if state is None:
            raise LedgerDamaged(f"its stream, {name[:80]}, is not whole")
        return state

    def _fold_without_story(self, state: State, event: Event) -> None:
        """An event of a stream that is no plan, or of a plan that has had its receipt."""
        public = event.public
        if isinstance(state, Plan) and isinstance(public, e.PlanErased):
            raise LedgerDamaged("it erases a plan that has had its receipt")
        self._set_aside(advance(state, public))
        if isinstance(public, e.LedgerCreated) and public.key != str(self._key):
            raise LedgerDamaged("it names another key")
        if isinstance(public, e.OutputsPruned):
            self._pruned_before = max(self._pruned_before, public.before_index)
        erased = [(i, public.stream) for i in erased_by(public) if 0 <= i < public.index]
        self._streams.executemany("DELETE FROM absent WHERE idx = ? AND stream = ?", erased)
        if event.private is None:
            self._streams.execute("INSERT INTO absent VALUES (?, ?)", (public.index, public.stream))

    def _set_aside(self, state: State) -> None:
        self._streams.execute("REPLACE INTO streams VALUES (?, ?)", (state.id, pickle.dumps(state)))

    def _receipt(self, line: lines.ReceiptLine) -> None:
        story, self._latest = self._latest, None
        if story is None or not has_receipt(story.plan):
            if story and story.plan.has_unknown:
                # A forged event looks just as new, until the next link or proof exposes it.
                self._needs_upgrade = story.plan.id
                return
            raise Malformed("is a receipt that does not follow the last event of a closed plan")
        plan_id = story.plan.id
        try:
            expected = full_receipt(story, self._output(story, line))
        except (OverflowError, ValueError) as error:
            raise _Fault(f"The receipt of plan {plan_id[:80]} is malformed ({error})") from error
        if replace(line.receipt, signature="") != expected:
            field = next(
                name
                for name in Receipt.__struct_fields__
                if getattr(line.receipt, name) != getattr(expected, name)
            )
            fault = f"The receipt of plan {plan_id[:80]} differs from its events in `{field}`"
            raise _Fault(fault, self._index)
        self._open.take(story.events[-1].public)
        # What may still follow needs none of the earlier events.
        plan = story.plan
        self._set_aside(Plan(plan.id, plan.status, plan.length, erasure=plan.erasure))
        self._note_withheld(story)
        self.report.receipts += 1

    def _output(self, story: Story, line: lines.ReceiptLine) -> Output | None:
        """The output that the receipt claims, if the outcome's digests vouch for it."""
        end, beside = story.plan.end, (line.stdout_base64, line.stderr_base64)
        outcome = story.private(end) if isinstance(end, e.RunFinished) else None
        if end is None or outcome is None or not (outcome.stdout or outcome.stderr):
            if beside != (UNSET, UNSET):
                raise ValueError("output stands beside it that no digest covers")
            return Output()
        texts, digests = (
            (line.receipt.stdout, line.receipt.stderr),
            (outcome.stdout, outcome.stderr),
        )
        stored = list(map(lines.stored_bytes, texts, beside, digests))
        if all(map(matches_digest, stored, digests)):
            return Output(*map(Captured.from_stored, stored, digests))
        if texts != (PRUNED, PRUNED) or beside != (UNSET, UNSET):
            raise _Fault(f"The output of plan {story.plan.id[:80]} was changed", end.index)
        self._claimed_pruned = max(self._claimed_pruned, end.index)
        return None

    def _end(self, count: int) -> None:
        self._require_proof()
        if self._needs_upgrade:
            raise _Fault(
                f"Plan {self._needs_upgrade[:80]} has a receipt that only a newer term-mcp can "
                "recompute. Upgrade"
            )
        if count != self.report.events:
            raise _Fault(f"The end line counts {count} events, but there are {self.report.events}")
        for story in self._open:
            is_always_known = all(type(event.public) in _IN_EVERY_RELEASE for event in story.events)
            if has_receipt(story.plan) and is_always_known:
                fault = f"Plan {story.plan.id} has ended, but its receipt is missing"
                raise _Fault(fault, story.events[-1].public.index)
            self._note_withheld(story)
            self.report.unfinished_plans += not has_receipt(story.plan)
        if self._withheld is None:
            (self._withheld,) = self._streams.execute("SELECT min(idx) FROM absent").fetchone()
        if self._withheld is not None and self.has_private:
            fault = f"The private body of event {self._withheld} is missing, with no erasure"
            raise _Fault(fault, self._withheld)
        if self._claimed_pruned >= self._pruned_before:
            fault = f"The output of event {self._claimed_pruned} is missing, with no pruning"
            raise _Fault(fault, self._claimed_pruned)
        self.has_ended = True

    def _note_withheld(self, story: Story) -> None:
        if self._withheld is None:
            self._withheld = missing_body(story.events)

    def _require_proof(self) -> None:
        if not self._is_proven:
            raise _Fault(
                f"Event {self._index} ends a run but has no proof: events after it were removed",
                self._index,
            )


def _parse(line: bytes) -> Any:
    if line.startswith(b'{"receipt":'):
        return strict_json.decode(line, lines.ReceiptLine)
    if line.startswith(b'{"index":'):
        return strict_json.decode(line, lines.EventLine)
    names = strict_json.decode(line, dict[str, msgspec.Raw])
    kind = lines.ReceiptLine if "receipt" in names else lines.EventLine
    return strict_json.decode(line, lines.EndLine if "end" in names else kind)


def _decoded(index: int, public_data: bytes, private_text: str | None) -> Event:
    public = decode_public(public_data)
    if public.index != index:
        raise Malformed(f"its public body has the index {public.index}")
    if not 0 <= public.seq <= index:
        raise Malformed("its seq is missing or out of range")
    private = None if private_text is None else private_text.encode()
    if private is not None and private_digest(private) != public.private:
        raise Malformed("its private body does not match its digest")
    try:
        strict_json.require_unique_keys(public_data, public)
        if private is not None:
            strict_json.require_unique_keys(private, decode_private(public, private))
    except Malformed as fault:
        raise Malformed(f"a body {fault}") from fault
    return Event(public, private)


def _hash_from(text: str, index: int) -> bytes:
    if len(text) != 64 or text.strip("0123456789abcdef"):
        raise _Fault(f"Event {index}: `prev` is not 64 lower-case hex digits", index)
    return bytes.fromhex(text)


def _proves(proof: list[str], leaf: bytes, index: int, checkpoint: Checkpoint) -> bool:
    try:
        hashes = list(map(from_base64, proof))
    except ValueError:
        return False
    return all(len(sibling) == 32 for sibling in hashes) and merkle.is_included(
        leaf, index, checkpoint.size, hashes, checkpoint.root
    )
