"""Tells a refresh of git's index, which `git status` makes, from a change to what is staged.

The layout is that of gitformat-index(5), versions 2 to 4.
"""

import hashlib
import struct

_HEADER = struct.Struct(">4sII")
# Of an entry's ten 32-bit numbers, all but the mode are a cache of the file's status.
_MODE, _STATUS_BYTES = slice(24, 28), 40
_EXTENDED = 0x4000


def has_same_entries(one: bytes, other: bytes) -> bool:
    entries = _entries(one)
    return entries is not None and entries == _entries(other)


def _entries(data: bytes) -> list[bytes] | None:
    """What is staged. None for what cannot be read as an index."""
    # Nothing names the repository's hash, but the file ends with one over all that comes before.
    id_bytes = 32 if hashlib.sha256(data[:-32]).digest() == data[-32:] else 20
    try:
        signature, version, count = _HEADER.unpack_from(data)
        if signature != b"DIRC" or version not in (2, 3, 4):
            return None
        entries, name, at = [], b"", _HEADER.size
        for _ in range(count):
            flags_at = at + _STATUS_BYTES + id_bytes
            (flags,) = struct.unpack_from(">H", data, flags_at)
            name_at = flags_at + (4 if flags & _EXTENDED else 2)
            fields = data[at : at + _STATUS_BYTES][_MODE] + data[at + _STATUS_BYTES : name_at]
            if version == 4:
                dropped, name_at = _offset_number(data, name_at)
                end = data.index(0, name_at)
                name, at = name[: len(name) - dropped] + data[name_at:end], end + 1
            else:
                end = data.index(0, name_at)
                name, at = data[name_at:end], at + (end - at + 8) // 8 * 8
            entries.append(fields + name)
    except (struct.error, ValueError, IndexError):
        return None
    # A split index keeps most entries in another file, which this extension names.
    return [*entries, data[at:-id_bytes]] if data[at : at + 4] == b"link" else entries


def _offset_number(data: bytes, at: int) -> tuple[int, int]:
    """A number in the variable-length form of git's packs, and where it ends."""
    number = data[at] & 0x7F
    while data[at] & 0x80:
        at += 1
        number = (number + 1) << 7 | data[at] & 0x7F
    return number, at + 1
