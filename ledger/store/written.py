"""The events that this process has lately committed, each by its hash and by its public body.

Such an event needs no checkpoint to prove it, so a server can give the receipt of its own run at
once. Both name the event uniquely, so one set serves every ledger.
"""

from collections.abc import Iterable
from typing import Any

from ledger.format.events import Public

HashOrBody = bytes | Public[Any]
_ENTRIES_A_GENERATION = 4096

_newer: set[HashOrBody] = set()
_older: set[HashOrBody] = set()


def remember(entries: Iterable[HashOrBody]) -> None:
    global _newer, _older
    _newer.update(entries)
    if len(_newer) >= _ENTRIES_A_GENERATION:
        _older, _newer = _newer, set()


def was_written_here(entry: HashOrBody) -> bool:
    return entry in _newer or entry in _older
