"""Reading receipts from a file, ours or another tool's, and checking their form and signature."""

import hmac
import re
from collections.abc import Iterator
from datetime import datetime
from typing import BinaryIO

from msgspec import Struct

from projections import strict_json
from projections.receipts.receipt import Receipt, signature
from projections.strict_json import MAX_LINE_BYTES, Malformed

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_SHA256 = re.compile("[0-9a-f]{64}")
_TIME = re.compile(
    r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)",
    re.IGNORECASE | re.ASCII,
)


class Checked(Struct, frozen=True):
    # Where the receipt begins in its file.
    line: int
    # None unless it fits the schema.
    receipt: Receipt | None
    # Completes "The receipt ...". None for a valid one.
    error: str | None = None


def check_receipts(file: BinaryIO, key: bytes | None) -> Iterator[Checked]:
    """Receipts that each begin a line, compact or pretty-printed. No key checks form alone."""
    for line, data in _documents(file):
        if b'"term-mcp-bundle/' in data[:40]:
            # Its other lines would only bury this advice.
            yield Checked(line, None, "is a bundle's header; check a bundle with `term-mcp verify`")
            return
        try:
            receipt = parse_receipt(data)
        except Malformed as fault:
            yield Checked(line, None, str(fault))
            continue
        is_sound = key is None or is_signed_by(receipt, key)
        yield Checked(line, receipt, None if is_sound else "does not match its signature")


def parse_receipt(data: bytes) -> Receipt:
    """Raises Malformed unless `data` is one receipt in schema 1.0."""
    if data.startswith(b"["):
        raise Malformed("is a JSON list; write one receipt a line, as `jq -c '.[]'` does")
    receipt: Receipt = strict_json.decode(data, Receipt)
    for names, is_right, what in (
        (("id", "plan_id", "session_id"), _UUID.fullmatch, "a UUID"),
        (("command_sha256", "signature"), _SHA256.fullmatch, "64 hex digits"),
        (("started_at", "finished_at"), _is_time, "an RFC 3339 time"),
    ):
        for name in names:
            if not is_right(getattr(receipt, name)):
                raise Malformed(f"does not fit the format (`{name}` is not {what})")
    return receipt


def is_signed_by(receipt: Receipt, key: bytes) -> bool:
    return hmac.compare_digest(receipt.signature, signature(receipt, key))


def _is_time(text: str) -> bool:
    match = _TIME.fullmatch(text)
    try:
        return bool(match and datetime.fromisoformat(match[1]))
    except ValueError:
        return False


def _documents(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    first, data = 0, bytearray()
    for number, line in strict_json.numbered_lines(file):
        # Some printers give a key's brace a line of its own. A list is kept whole, to be named.
        continues = (line == b"{" and data.endswith(b":")) or data.startswith(b"[")
        if data and line.startswith(b"{") and not continues:
            yield first, bytes(data)
            data.clear()
        first = first if data else number
        data += b"\n" + line if data else line
        if len(data) > MAX_LINE_BYTES:
            break
    if data:
        yield first, bytes(data)
