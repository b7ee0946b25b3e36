"""JSON from a stranger: lines of bounded size, each of which can be read in only one way."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

# Two streams at ten times the default MAX_OUTPUT_BYTES fit, even if every byte needs an escape.
MAX_LINE_BYTES = 128 << 20


class Malformed(ValueError):
    """Its message completes "Line N ..."."""


def numbered_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank. One past the limit comes cut, and `decode` refuses it."""
    number = 0
    while line := file.readline(MAX_LINE_BYTES + 1):
        number += 1
        if len(line) > MAX_LINE_BYTES:
            yield number, line
            return
        if line := (line.removeprefix(BOM_UTF8) if number == 1 else line).strip():
            yield number, line


def decode(data: bytes, kind: Any) -> Any:
    if len(data) > MAX_LINE_BYTES:
        raise Malformed(f"is over the limit of {MAX_LINE_BYTES >> 20} MiB")
    try:
        value = msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise Malformed(f"does not fit the format ({str(error)[:200]})") from error
    except msgspec.DecodeError as error:
        raise Malformed(f"is not JSON in UTF-8 ({error})") from error
    except UnicodeError as error:
        raise Malformed("is not UTF-8 text") from error
    except RecursionError as error:
        raise Malformed("is nested too deeply") from error
    require_unique_keys(data, value)
    return value


def require_unique_keys(data: bytes, decoded: object) -> None:
    """msgspec keeps the last of two equal keys, where another reader may keep the first."""
    try:
        # Text that is exactly what we would write needs no second look.
        if msgspec.json.encode(decoded) != data:
            json.loads(data, object_pairs_hook=_unique, parse_int=str)
    except RecursionError as error:
        raise Malformed("is nested too deeply") from error
    except (json.JSONDecodeError, UnicodeError) as error:
        raise Malformed("is not JSON in UTF-8") from error


def _unique(pairs: list[tuple[str, object]]) -> None:
    seen = set()
    for name, _ in pairs:
        if name in seen:
            raise Malformed(f"holds the key {name[:80]!r} twice")
        seen.add(name)
