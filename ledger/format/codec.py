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
from msgspec.structs import asdict, replace

from ledger.errors import LedgerDamaged
from ledger.format.bodies import Private
from ledger.format.events import FEATURES, Body, Entry, PlanErased, Public, Unknown
from ledger.format.words import decoder_for_any_words, has_new_word
from ledger.text import storable

ZERO_HASH = bytes(32)
# The first two bytes, in UTF-8, of the characters that `storable` reserves.
_RESERVED_PREFIX = b"\xf4\x8f"
_UNREADABLE = (msgspec.DecodeError, TypeError, UnicodeError, RecursionError)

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
    requires: tuple[str, ...] = ()
    annotation: bool = False
    indexes: Any = None


TYPES: dict[str, Any] = {
    str(kind.__struct_config__.tag): kind for kind in Public.__subclasses__() if kind is not Unknown
}
_encode = msgspec.json.Encoder().encode
_decode_known: Callable[[bytes], Public[Any]] = msgspec.json.Decoder(
    Union[tuple(TYPES.values())]  # noqa: UP007
).decode
_BODIES: dict[type, Any] = {
    kind: get_args(vars(kind)["__orig_bases__"][0])[0] for kind in (*TYPES.values(), Unknown)
}
_PRIVATE_DECODERS: dict[type, Callable[[bytes], Any]] = {
    kind: msgspec.json.Decoder(body).decode for kind, body in _BODIES.items()
}


def event_hash(previous: bytes, public: bytes) -> bytes:
    return blake3(previous + public).digest()


def private_digest(private: bytes) -> str:
    return blake3(private).hexdigest()


def seal(entry: Entry, index: int, at_ms: int, stream: str, seq: int) -> tuple[Event, bytes]:
    """Salt the private body and fill in the envelope. Returns the event and its public bytes."""
    private = _encode_private(replace(entry[1], salt=os.urandom(16).hex()))
    public = replace(
        entry[0],
        index=index,
        at_ms=at_ms,
        stream=stream,
        seq=seq,
        private=private_digest(private),
        annotation=entry[0].is_annotation,
    )
    return Event(public, private), _encode(public)


def decode_public(data: bytes) -> Public[Any]:
    """An Unknown where a later release wrote what this one cannot judge."""
    try:
        public = _decode_known(data)
    except _UNREADABLE:
        return _decode_later(data)
    return _decode_later(data) if public.requires and unknown_features(public) else public


def decode_private(public: Public[Body], data: bytes) -> Body:
    """The body may hold a word of a later release. Check `has_new_word` before deciding on it."""
    try:
        try:
            body: Body = _PRIVATE_DECODERS[type(public)](data)
        except msgspec.ValidationError:
            body = decoder_for_any_words(_BODIES[type(public)])(data)
    except _UNREADABLE as error:
        raise LedgerDamaged(f"the private body is malformed ({error})") from error
    return body


def unknown_features(public: Public[Any] | _Envelope) -> list[str]:
    return [feature for feature in public.requires if feature not in FEATURES]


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


def _decode_later(data: bytes) -> Public[Any]:
    """Tell an event of a later release from a malformed one."""
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        # A feature may change an event's other fields, so with an unknown one they go unread.
        if (kind := TYPES.get(envelope.type)) and not unknown_features(envelope):
            worded = decoder_for_any_words(kind)(data)
            if not has_new_word(worded, kind):
                return kind(**asdict(worded))  # type: ignore[no-any-return]
    except _UNREADABLE as error:
        raise LedgerDamaged(f"the public body is malformed ({error})") from error
    fields = asdict(envelope)
    listed = fields.pop("indexes")
    is_erasure = TYPES.get(envelope.type) is PlanErased and isinstance(listed, list)
    indexes = tuple(index for index in listed if type(index) is int) if is_erasure else ()
    return Unknown(name=fields.pop("type"), indexes=indexes, **fields)
