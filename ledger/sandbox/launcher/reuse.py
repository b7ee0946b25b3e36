"""Whether a sandbox that one job has used can serve the next, which saves starting Python in it."""

from __future__ import annotations

import os

# Mounts can be moved or taken off, the launcher's limits lowered, and System V objects left behind.
_TABLES = ("self/mountinfo", "self/limits", "sysvipc/shm", "sysvipc/sem", "sysvipc/msg")


def lasting_state(memory_folders: list[str]) -> object:
    """What a command can change here that outlasts it, and that a new sandbox would not have.

    None where the sandbox has no processes of its own, so that it is never reused.
    """
    if os.getpid() != 1:
        return None
    try:
        return (
            [_read(f"/proc/{table}") for table in _TABLES],
            [os.lstat(folder).st_ctime_ns for folder in (*memory_folders, "/dev/shm")],
            os.getpriority(os.PRIO_PROCESS, 0),
            os.sched_getscheduler(0),
            os.sched_getaffinity(0),
        )
    except OSError:
        return None


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
