"""JSON, with the comments and trailing commas that some hosts allow."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transport.hosts.formats import Place
from transport.hosts.known import COMMA, COMMENT

EMPTY = "{}\n"
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*[\s\S]*?(?:\*/|\Z))")
_TRAILING_COMMA = re.compile(rf"{_STRING}|[\[{{]\s*,|(,)(?=\s*[\]}}])")
_NOT_A_NUMBER = re.compile(rf"{_STRING}|(NaN|Infinity)")
_GAP = re.compile(r"[\s,:]*")
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    key: str | int
    start: int
    value_start: int
    end: int


class _Container(NamedTuple):
    """An object or a list, with the offsets of its two brackets."""

    opening: int
    members: list[_Member]
    closing: int


def load(text: str) -> Any:
    return json.loads(_blanked(_TRAILING_COMMA, _blanked(_COMMENT, text)))


def extensions(text: str) -> Iterator[tuple[int, str]]:
    """The offset and the name of each thing that `load` takes and that plain JSON does not have."""
    code = _blanked(_COMMENT, text)
    yield from ((found.start(), COMMENT) for found in _COMMENT.finditer(text) if found[1])
    yield from ((found.start(), COMMA) for found in _TRAILING_COMMA.finditer(code) if found[1])
    yield from ((found.start(), found[1]) for found in _NOT_A_NUMBER.finditer(code) if found[1])


def put(text: str, place: Place, value: object) -> str:
    code, key = _blanked(_COMMENT, text), place[-1]
    parent = _container(code, place[:-1])
    last = parent.members[-1] if parent.members else None
    step = found[1] if (found := re.search(r'^([ \t]+)"', code, re.MULTILINE)) else "  "
    outer = _indent_at(text, parent.opening)
    indent = _indent_at(text, last.start) if last else outer + step
    is_inline = last is not None and "\n" not in text[parent.opening : last.start]
    shown = json.dumps(value, ensure_ascii=False, indent=None if is_inline else step)
    shown = shown.replace("\n", "\n" + indent)
    if old := _member(parent, key):
        return text[: old.value_start] + shown + text[old.end :]
    if isinstance(key, str):
        shown = f"{json.dumps(key, ensure_ascii=False)}: {shown}"
    if last and is_inline:
        return f"{text[: last.end]}, {shown}{text[last.end :]}"
    # Comments after the last member stay with it.
    at = len(text[: parent.closing].rstrip())
    rest = text[at:] if "\n" in text[at : parent.closing] else f"\n{outer}{text[parent.closing :]}"
    if last is None:
        return f"{text[:at]}\n{indent}{shown}{rest}"
    if "," in code[last.end : parent.closing]:
        return f"{text[:at]}\n{indent}{shown},{rest}"
    return f"{text[: last.end]},{text[last.end : at]}\n{indent}{shown}{rest}"


def remove(text: str, place: Place) -> str:
    code = _blanked(_COMMENT, text)
    parent = _container(code, place[:-1])
    member = _member(parent, place[-1])
    assert member
    position = parent.members.index(member)
    comma = _after(_SPACE, code, member.end)
    if code[comma] != "," and position:
        comma = _after(_SPACE, code, parent.members[position - 1].end)
    # A comment on the line above must not swallow what follows the member.
    start = len(text[: member.start].rstrip())
    if code[start - 1] != text[start - 1] and not re.match(r",?[ \t]*\r?\n", text[member.end :]):
        start = member.start
    cuts = [(start, member.end), *([(comma, comma + 1)] if code[comma] == "," else [])]
    closing = parent.closing
    for cut_start, cut_end in sorted(cuts, reverse=True):
        text, closing = text[:cut_start] + text[cut_end:], closing - (cut_end - cut_start)
    is_empty = not text[parent.opening + 1 : closing].strip()
    return text[: parent.opening + 1] + text[closing:] if is_empty else text


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """Spaces in place of the pattern's first group, so that offsets and line numbers hold."""

    def blank(found: re.Match[str]) -> str:
        is_open_comment = found[0].startswith("/*") and not found[0][2:].endswith("*/")
        return re.sub(r"[^\n]", " ", found[0]) if found[1] and not is_open_comment else found[0]

    return pattern.sub(blank, text)


def _container(code: str, place: Place) -> _Container:
    strict = _blanked(_TRAILING_COMMA, code)
    container = _scan(strict, _after(_SPACE, strict, 0))
    for key in place:
        member = _member(container, key)
        assert member
        container = _scan(strict, member.value_start)
    return container


def _scan(strict: str, opening: int) -> _Container:
    members: list[_Member] = []
    start = _after(_GAP, strict, opening + 1)
    while strict[start] not in "]}":
        key, value_start = len(members), start
        if strict[opening] == "{":
            key, key_end = _DECODER.raw_decode(strict, start)
            value_start = _after(_GAP, strict, key_end)
        end = _DECODER.raw_decode(strict, value_start)[1]
        members.append(_Member(key, start, value_start, end))
        start = _after(_GAP, strict, end)
    return _Container(opening, members, start)


def _member(container: _Container, key: str | int) -> _Member | None:
    """Of two with one key, parsers take the last."""
    return next((member for member in reversed(container.members) if member.key == key), None)


def _after(pattern: re.Pattern[str], text: str, offset: int) -> int:
    found = pattern.match(text, offset)
    assert found
    return found.end()


def _indent_at(text: str, offset: int) -> str:
    line = text[text.rfind("\n", 0, offset) + 1 : offset]
    return line[: len(line) - len(line.lstrip(" \t"))]
