"""Receipts in schema 1.0: a pure function of a closed plan's events and its output."""

import hmac
import json
from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from ledger.format.events import RunFinished, RunStatus
from ledger.format.output import Output
from ledger.format.vocabulary import Mode, Risk
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.text import original
from projections.display.status import iso_time, reason_codes, reasons

WITHHELD = "[REDACTED FOR SHARING]"
PRUNED = "[PRUNED]"
_encode_sorted = msgspec.json.Encoder(order="sorted").encode

Uuid = Annotated[str, Meta(extra_json_schema={"format": "uuid"})]
Time = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
Sha256 = Annotated[str, Meta(pattern="^[a-f0-9]{64}$")]


class ReceiptPolicy(Struct, frozen=True, forbid_unknown_fields=True):
    allowed: bool
    risk: Risk
    requires_approval: bool
    reasons: tuple[str, ...]
    argv: tuple[str, ...]


class Receipt(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    schema_version: Literal["1.0"]
    # A plan has one receipt, which takes the plan's id.
    id: Uuid
    plan_id: Uuid
    session_id: Uuid
    command: str
    command_sha256: Sha256
    cwd: str
    mode: Mode
    risk: Risk
    approved: bool
    policy: ReceiptPolicy
    status: RunStatus
    started_at: Time
    finished_at: Time
    duration_ms: Annotated[int, Meta(ge=0)]
    exit_code: int | None
    signal: Annotated[int, Meta(ge=1)] | None
    stdout: str
    stderr: str
    output_truncated: bool
    sharing_redacted: bool | UnsetType = UNSET
    signature: Sha256


def has_receipt(plan: Plan) -> bool:
    return plan.end is not None and not plan.has_unknown


def public_receipt(plan: Plan) -> Receipt:
    """The share-safe receipt of a closed plan, unsigned. It follows from public bodies alone."""
    intent, terms, decision, end = plan.intent, plan.terms, plan.decision, plan.end
    assert intent and terms and decision and end
    ran = end if isinstance(end, RunFinished) else None
    was_cleared = decision.verdict == "run" or plan.approval is not None
    return Receipt(
        schema_version="1.0",
        id=plan.id,
        plan_id=plan.id,
        session_id=intent.session_id,
        command=WITHHELD,
        command_sha256=sha256(terms.private.encode()).hexdigest(),
        cwd=WITHHELD,
        mode=terms.mode,
        risk=decision.risk,
        approved=was_cleared and plan.status != "expired",
        policy=ReceiptPolicy(
            allowed=decision.verdict != "block",
            risk=decision.risk,
            requires_approval=decision.verdict == "ask",
            reasons=tuple(reason_codes(plan)),
            argv=(),
        ),
        status=ran.status if ran else "cancelled" if plan.status == "cancelled" else "failed",
        started_at=iso_time((plan.start or end).at_ms),
        finished_at=iso_time(end.at_ms),
        duration_ms=ran.duration_ms if ran else 0,
        exit_code=ran.exit_code if ran else None,
        signal=ran.signal if ran else None,
        stdout=WITHHELD,
        stderr=WITHHELD,
        output_truncated=ran.truncated if ran else False,
        sharing_redacted=True,
        signature="",
    )


def full_receipt(story: Story, output: Output | None) -> Receipt:
    """Unsigned. `output` is None once pruned. An erased plan has only its share-safe form."""
    receipt = public_receipt(story.plan)
    draft, ruling = story.private(story.plan.terms), story.private(story.plan.decision)
    if draft is None or ruling is None:
        return receipt
    return replace(
        receipt,
        command=draft.command,
        command_sha256=sha256(original(draft.command).encode(errors="surrogateescape")).hexdigest(),
        cwd=draft.cwd,
        policy=replace(receipt.policy, reasons=tuple(reasons(story)), argv=ruling.words),
        stdout=output.stdout.text() if output else PRUNED,
        stderr=output.stderr.text() if output else PRUNED,
        sharing_redacted=UNSET,
    )


def signature(receipt: Receipt, key: bytes) -> str:
    """Hex HMAC-SHA256 over every field but `signature`, as sorted, compact, ASCII JSON."""
    return hmac.digest(key, _ascii_json(replace(receipt, signature=UNSET)), "sha256").hex()


def _ascii_json(receipt: Receipt) -> bytes:
    # msgspec writes the same text several times as fast, but escapes nothing from DEL up.
    text = _encode_sorted(receipt)
    if text.isascii() and b"\x7f" not in text:
        return text
    return json.dumps(msgspec.to_builtins(receipt), sort_keys=True, separators=(",", ":")).encode()
