"""The lines of a bundle, as docs/format.md specifies them."""

from msgspec import UNSET, Struct, UnsetType

from ledger.format.checkpoint import from_base64, to_base64
from ledger.format.output import Captured, StreamDigest, omission_marker
from projections.receipts.receipt import Receipt

BUNDLE_FORMAT = "term-mcp-bundle/1"


class Header(Struct, frozen=True, forbid_unknown_fields=True):
    format: str
    key: str
    checkpoint: str


class EventLine(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    index: int
    prev: str
    public: str
    private: str | UnsetType = UNSET
    proof: list[str] | UnsetType = UNSET


class ReceiptLine(Struct, frozen=True, forbid_unknown_fields=True):
    receipt: Receipt
    # The stored bytes, where they are not UTF-8 and so the receipt's text cannot give them back.
    stdout_base64: str | UnsetType = UNSET
    stderr_base64: str | UnsetType = UNSET


class Count(Struct, frozen=True, forbid_unknown_fields=True):
    events: int


class EndLine(Struct, frozen=True, forbid_unknown_fields=True):
    end: Count


def beside_receipt(stream: Captured) -> str | UnsetType:
    try:
        stream.head.decode(), stream.tail.decode()
    except UnicodeDecodeError:
        return to_base64(stream.stored())
    return UNSET


def stored_bytes(text: str, beside: str | UnsetType, digest: StreamDigest | None) -> bytes:
    """What a receipt line claims that a stream held. The caller checks it against the digest."""
    if beside is not UNSET:
        return from_base64(beside)
    data = text.encode()
    if digest is None or not digest.omitted_bytes:
        return data
    tail_at = digest.cut_at + len(omission_marker(digest.omitted_bytes))
    return data[: digest.cut_at] + data[tail_at:]
