"""Keeping the mirror up to date. No connection stays open between pushes."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ledger.errors import LedgerDamaged, LedgerUnavailable
from ledger.store.home import Home
from ledger.store.signing import read_note_file
from projections.mirror.connection import MirrorUnavailable

# An idle machine still reports in, which also refills a mirror that was restored from a backup.
HEARTBEAT_S = 300
LONGEST_BACKOFF_S = 60


def follow(
    home: Path,
    push: Callable[[], None],
    interval_s: float,
    warn: Callable[[str], None],
    sleep: Callable[[float], None] = time.sleep,
) -> NoReturn:
    """Push whenever the checkpoint changes. Only a refusal or bad input ends it."""
    pushed_note, idle_s, backoff_s = None, float(HEARTBEAT_S), 1.0
    while True:
        note = None
        with suppress(OSError):
            note = read_note_file(Home(home))
        if note != pushed_note or idle_s >= HEARTBEAT_S:
            try:
                push()
            except (MirrorUnavailable, LedgerUnavailable, LedgerDamaged) as problem:
                # Spread out, or a whole fleet would come back in the same instant.
                wait_s = backoff_s * random.uniform(0.5, 1)
                warn(f"{problem} Trying again in {wait_s:.1f} s.")
                sleep(wait_s)
                backoff_s = min(2 * backoff_s, LONGEST_BACKOFF_S)
                continue
            pushed_note, idle_s, backoff_s = note, 0, 1
        sleep(interval_s)
        idle_s += interval_s
