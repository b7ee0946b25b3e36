"""Text that is safe to store and safe to show.

JSON cannot hold a byte that is not UTF-8, so stored text carries such a byte B as the private-use
character U+10FF00 + B. A real character from that range is stored as its four bytes, each in the
same way, which makes the mapping reversible.
"""

import re
from collections.abc import Sequence

_BYTE_BASE = 0x10FF00
_NEEDS_ESCAPE = re.compile("[\ud800-\udfff\U0010ff80-\U0010ffff]")
_ESCAPED = re.compile("[\U0010ff80-\U0010ffff]+")
_NAMES = {"\n": "\\n", "\r": "\\r", "\t": "\\t", "\x1b": "\\e"}
TERMINAL_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~]|)"


def storable(text: str) -> str:
    """The stored form of a string from the operating system."""
    return text if text.isascii() else _NEEDS_ESCAPE.sub(_escape, text)


def original(text: str) -> str:
    """The inverse of `storable`."""
    return text if text.isascii() else _ESCAPED.sub(_unescape, text)


def visible(text: str, *, keep: str = "") -> str:
    """Spell out whatever could move a cursor, reorder text or hide, except what is in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else _spell(c) for c in text)


def first_few(names: Sequence[str], most: int) -> str:
    """As in `a, b and 3 more`."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def without_terminal_escapes(text: str) -> str:
    return re.sub(TERMINAL_ESCAPE, "", text) if "\x1b" in text else text


def _escape(match: re.Match[str]) -> str:
    character = match[0]
    errors = "surrogateescape" if "\udc80" <= character <= "\udcff" else "surrogatepass"
    return "".join(chr(_BYTE_BASE + byte) for byte in character.encode(errors=errors))


def _unescape(match: re.Match[str]) -> str:
    return bytes(ord(c) - _BYTE_BASE for c in match[0]).decode(errors="surrogateescape")


def _spell(character: str) -> str:
    point = ord(character)
    if character in _NAMES:
        return _NAMES[character]
    if point < 0x80 or 0xDC80 <= point <= 0xDCFF or point >= _BYTE_BASE + 0x80:
        return f"\\x{point & 0xFF:02x}"
    return f"\\u{point:04x}" if point <= 0xFFFF else f"\\U{point:08x}"
