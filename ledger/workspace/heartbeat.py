"""Says until when a run lived, so that what a person does after its server was killed stays theirs.

The server touches a file for as long as the run lasts. A short run ends before the first touch.
"""

from pathlib import Path

from ledger.store.home import Home

BEAT_S = 0.5
# A busy server may be late with a touch.
_GRACE_MS = 3000


def heartbeat_file(home: Home, plan_id: str) -> Path:
    return home.workspaces / f"{plan_id}.alive"


def last_alive_ms(home: Home, plan_id: str, started_ms: int) -> int:
    try:
        return heartbeat_file(home, plan_id).stat().st_mtime_ns // 1_000_000 + _GRACE_MS
    except FileNotFoundError:
        return started_ms + _GRACE_MS
