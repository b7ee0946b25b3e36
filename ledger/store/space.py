"""Telling a full disk from damage, and keeping the room that it takes to get out of one.

Even deleting is a write to SQLite. So a ledger that is worth pruning keeps a file of no content,
which upkeep deletes when the disk is full.
"""

import os
from contextlib import suppress
from pathlib import Path

from ledger.store.home import Home

RESERVE_BYTES = 1 << 20
_WORTH_PRUNING_BYTES = 256 << 10


def is_nearly_full(folder: Path) -> bool:
    return _free_bytes(folder) < RESERVE_BYTES


def keep_reserve(home: Home, database_bytes: int) -> None:
    if database_bytes < _WORTH_PRUNING_BYTES or home.reserve.exists():
        return
    if _free_bytes(home.path) >= 2 * RESERVE_BYTES:
        with suppress(OSError):
            # Zeros would take no room on a file system that compresses.
            home.reserve.write_bytes(os.urandom(RESERVE_BYTES))


def release_reserve_if_full(home: Home) -> None:
    if is_nearly_full(home.path):
        with suppress(OSError):
            home.reserve.unlink()


def _free_bytes(folder: Path) -> float:
    try:
        status = os.statvfs(folder)
    except OSError:
        return float("inf")
    # A file system without a size, such as ramfs, reports no blocks at all.
    return status.f_bavail * status.f_frsize if status.f_blocks else float("inf")
