"""Events to bytes and back, and the hash chain over those bytes.

An event is two JSON texts without floats, in UTF-8. The public body begins with its envelope:
`type`, `index`, `at_ms`, `stream`, `seq`, and `private`, the hex BLAKE3 of the private body.

    hash(i) = BLAKE3(hash(i - 1) || public body i), and hash(-1) is 32 zero bytes.

Hashes cover the stored bytes, never a re-encoding.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar, Union, get_args

import msgspec
from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from ledger.errors import LedgerDamaged
from ledger.format.bodies import Private
from ledger.format.events import Body, Entry, Public, Unknown
from ledger.text import storable

ZERO_HASH = bytes(32)
# The first two bytes, in UTF-8, of the characters that `storable` reserves.
_RESERVED_PREFIX = b"\xf4\x8f"

T = TypeVar("T")


class Event(Struct, frozen=True, gc=False):
    public: Public[Any]
    # The stored bytes; None once erased or withheld.
    private: bytes | None


class _Envelope(Struct):
    type: str
    index: int
    at_ms: int
    stream: str
    seq: int
    private: str


TYPES: dict[str, Any] = {
    str(kind.__struct_config__.tag): kind for kind in Public.__subclasses__() if kind is not Unknown
}
_encode = msgspec.json.Encoder().encode
_decode_known: Callable[[bytes], Public[Any]] = msgspec.json.Decoder(
    Union[tuple(TYPES.values())]  # noqa: UP007
).decode
_PRIVATE_DECODERS: dict[type, Callable[[bytes], Any]] = {
    kind: msgspec.json.Decoder(get_args(vars(kind)["__orig_bases__"][0])[0]).decode
    for kind in (*TYPES.values(), Unknown)
}


def event_hash(previous: bytes, public: bytes) -> bytes:
    return blake3(previous + public).digest()


def private_digest(private: bytes) -> str:
    return blake3(private).hexdigest()


def seal(entry: Entry, index: int, at_ms: int, stream: str, seq: int) -> tuple[Event, bytes]:
    """Salt the private body and fill in the envelope. Returns the event and its public bytes."""
    private = _encode_private(replace(entry[1], salt=os.urandom(16).hex()))
    public = replace(
        entry[0], index=index, at_ms=at_ms, stream=stream, seq=seq, private=private_digest(private)
    )
    return Event(public, private), _encode(public)


def decode_public(data: bytes) -> Public[Any]:
    try:
        return _decode_known(data)
    except (msgspec.DecodeError, TypeError, UnicodeError, RecursionError) as error:
        return _decode_unknown(data, error)


def decode_private(public: Public[Body], data: bytes) -> Body:
    try:
        body: Body = _PRIVATE_DECODERS[type(public)](data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise LedgerDamaged(f"the private body is malformed ({error})") from error
    return body


def type_name(public: Public[Any]) -> str:
    return public.name if isinstance(public, Unknown) else str(public.__struct_config__.tag)


def map_text(value: T, change: Callable[[str], str]) -> T:
    """A copy of a body with `change` applied to each string in it."""
    result: Any = value
    if isinstance(value, str):
        result = change(value)
    elif isinstance(value, tuple):
        result = tuple([map_text(item, change) for item in value])
    elif isinstance(value, dict):
        result = {key: map_text(item, change) for key, item in value.items()}
    elif isinstance(value, Struct):
        fields = value.__struct_fields__
        result = replace(value, **{name: map_text(getattr(value, name), change) for name in fields})
    return result  # type: ignore[no-any-return]


def _encode_private(body: Private) -> bytes:
    try:
        data = _encode(body)
        if data.isascii() or _RESERVED_PREFIX not in data:
            return data
    except UnicodeEncodeError:
        pass
    return _encode(map_text(body, storable))


def _decode_unknown(data: bytes, error: Exception) -> Unknown:
    try:
        envelope = msgspec.structs.asdict(msgspec.json.decode(data, type=_Envelope))
    except (msgspec.DecodeError, TypeError, UnicodeError, RecursionError):
        envelope = None
    # A later release may also add a word, such as a channel, to a type that we know.
    has_new_word = str(error).startswith("Invalid enum value")
    if envelope is None or (envelope["type"] in TYPES and not has_new_word):
        raise LedgerDamaged(f"the public body is malformed ({error})") from error
    return Unknown(name=envelope.pop("type"), **envelope)
