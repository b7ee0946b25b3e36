"""Reading a body that holds a word which this release does not know, such as a new class.

Bodies declare their words as Literals, so the usual decoder refuses a new one just as it refuses
damage. A second decoder, which takes any well-formed word, tells the two apart.
"""

import operator
from collections.abc import Callable
from functools import cache, reduce
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from ledger.format.vocabulary import ApprovalChannel, Channel

# Even a new word is no free text.
Word = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_-]{0,39}\Z")]
# No rule depends on which channels exist, so an event with a new one is still understood.
_OPEN_SETS = (Channel, ApprovalChannel)


@cache
def decoder_for_any_words(kind: type[Struct]) -> Callable[[bytes], Any]:
    """It gives an instance of a subclass of `kind`."""
    return msgspec.json.Decoder(_with_any_words(kind)).decode


def has_new_word(body: object, kind: type[Struct]) -> bool:
    """Whether a decoded body, or a struct in it, has a word outside its field's closed set."""
    # Only the second decoder, which gives subclasses, lets such a word through.
    return type(body) is not kind and any(
        _is_new(getattr(body, name), declared) for name, declared in _declared(kind)
    )


@cache
def _declared(kind: type[Struct]) -> list[tuple[str, Any]]:
    return [(field.name, field.type) for field in msgspec.structs.fields(kind)]


def _is_new(value: object, declared: Any) -> bool:
    if value is None or declared in _OPEN_SETS:
        return False
    if get_origin(declared) is Literal:
        return value not in get_args(declared)
    if _is_struct(declared):
        return isinstance(value, declared) and has_new_word(value, declared)
    items = value if get_origin(declared) is tuple and isinstance(value, tuple) else (value,)
    return any(_is_new(item, part) for part in get_args(declared) for item in items)


def _is_struct(declared: Any) -> bool:
    return not get_origin(declared) and isinstance(declared, type) and issubclass(declared, Struct)


def _with_any_words(declared: Any) -> Any:
    origin = get_origin(declared)
    if origin is Literal:
        return Word
    if origin in (Union, UnionType):
        return reduce(operator.or_, map(_with_any_words, get_args(declared)))
    if origin in (tuple, dict):
        return origin[tuple(map(_with_any_words, get_args(declared)))]
    if not _is_struct(declared):
        return declared
    fields: list[Any] = [
        (field.name, _with_any_words(field.type), *(() if field.required else (field.default,)))
        for field in msgspec.structs.fields(declared)
    ]
    tag = declared.__struct_config__.tag
    return msgspec.defstruct(declared.__name__, fields, bases=(declared,), kw_only=True, tag=tag)
