"""The hashes of the events that this process has lately committed.

Such an event needs no checkpoint to prove it, so a server can give the receipt of its own run at
once. A hash covers the whole chain before it, so one set serves every ledger.
"""

from collections.abc import Iterable

_HASHES_A_GENERATION = 8192

_newer: set[bytes] = set()
_older: set[bytes] = set()


def remember(hashes: Iterable[bytes]) -> None:
    global _newer, _older
    _newer.update(hashes)
    if len(_newer) >= _HASHES_A_GENERATION:
        _older, _newer = _newer, set()


def was_written_here(event_hash: bytes) -> bool:
    return event_hash in _newer or event_hash in _older
