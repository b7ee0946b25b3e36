"""Plans whose events are proven, and the one place that signs a receipt.

An event is proven if this process wrote it and it is stored unchanged, or if it leads to the
signed checkpoint. Private bodies and output are then held against the digests in those events.

    proven = prove_plan(reader, plan_id)  # raises LedgerDamaged, naming the event
    proven.story, proven.output, proven.is_proven, proven.receipt()
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ledger.errors import LedgerDamaged, LedgerUnavailable, Refusal
from ledger.format.output import Output
from ledger.plan.lifecycle import ACTIVE
from ledger.plan.plan_events import Story
from ledger.plan.streams import missing_body
from ledger.store.home import read_key
from ledger.store.reader import Reader, reading
from ledger.store.written import was_written_here
from projections.receipts.receipt import Receipt, full_receipt, public_receipt, signature
from projections.verification.signed_ledger import (
    SignedLedger,
    require_bodies,
    sign_tail,
    trusted_key,
)


class ProvenPlan(Struct, frozen=True):
    story: Story
    # None once erased or pruned.
    output: Output | None
    # False where its newest events could not be signed: in a read-only copy, on a full disk, or
    # because they arrived during the proof. Show no mark of trust then.
    is_proven: bool
    read_receipt_key: Callable[[], bytes]

    def receipt(self, *, share_safe: bool = False) -> Receipt:
        plan = self.story.plan
        if plan.has_unknown:
            raise Refusal(
                "newer_release",
                f"Plan {plan.id} holds events from a newer term-mcp. Upgrade to get its receipt.",
            )
        if plan.end is None:
            raise Refusal("wrong_status", f"Plan {plan.id} has no receipt until it ends.")
        if not self.is_proven:
            raise LedgerUnavailable(
                f"Plan {plan.id} has no receipt until a checkpoint covers it, and none could be "
                "written. Check the free space and permissions of TERM_MCP_HOME, then try again."
            )
        receipt = public_receipt(plan) if share_safe else full_receipt(self.story, self.output)
        return replace(receipt, signature=signature(receipt, self.read_receipt_key()))


def prove_plan(reader: Reader, plan_id: str) -> ProvenPlan:
    """Signs the ledger first if the plan needs that. Blocks, so from an event loop use a thread."""
    return _written_here(reader, plan_id) or _against_checkpoint(reader, plan_id)


async def receipt_of(reader: Reader, plan_id: str, story: Story | None = None) -> Receipt:
    """For an event loop. Only a plan that another process wrote to costs a thread.

    The plan's `story` spares reading it back, where this process has just recorded its outcome.
    """
    if story and story.output and all(was_written_here(event.public) for event in story.events):
        return _own(reader, story, story.output).receipt()
    if proven := _written_here(reader, plan_id):
        return proven.receipt()
    from anyio import to_thread

    return await to_thread.run_sync(_receipt_from, reader.home.path, plan_id)


def proven_in(ledger: SignedLedger, story: Story, *, share_safe: bool = False) -> ProvenPlan:
    """For a pass over many plans. Every event of `story` must have come from `ledger`."""
    if share_safe:
        return ProvenPlan(story.public_only(), None, True, lambda: ledger.receipt_key)
    return ProvenPlan(story, ledger.output(story), True, lambda: ledger.receipt_key)


def _receipt_from(home: Path, plan_id: str) -> Receipt:
    with reading(home) as reader:
        return _against_checkpoint(reader, plan_id).receipt()


def _written_here(reader: Reader, plan_id: str) -> ProvenPlan | None:
    if not (events := reader.stream_written_here(plan_id)):
        return None
    story = reader.story(plan_id, events)
    # Whatever is absent needs a signed erasure or pruning to explain it.
    if missing_body(events) is not None or (output := reader.output(story)) is None:
        return None
    if story.plan.status in ACTIVE and not _is_listed_as_running(reader, story):
        return None
    return _own(reader, story, output)


def _own(reader: Reader, story: Story, output: Output) -> ProvenPlan:
    return ProvenPlan(story, output, True, partial(read_key, reader.home.receipt_key))


def _against_checkpoint(reader: Reader, plan_id: str) -> ProvenPlan:
    stored = reader.story(plan_id)
    # The event that pruned its output may be unsigned too.
    is_whole = reader.output(stored) is not None
    sign_tail(reader, stored.events[-1].public.index if is_whole else None)
    key = trusted_key(reader)
    with reader.snapshot():
        ledger = SignedLedger(reader, key)
        signed, story = ledger.stream(plan_id), reader.story(plan_id)
        require_bodies(story.events)
        plan = story.plan
        if plan.status in ACTIVE and not (plan.has_unknown or _is_listed_as_running(reader, story)):
            raise LedgerDamaged(
                f"The event that ended plan {plan_id} is missing. Run `term-mcp ledger verify`."
            )
        is_proven = len(signed) == len(story.events)
        return ProvenPlan(story, ledger.output(story), is_proven, lambda: ledger.receipt_key)


def _is_listed_as_running(reader: Reader, story: Story) -> bool:
    return any(event.public == story.plan.start for event in reader.running())
