"""The limits that a run gets on memory, processes and scratch space, and how a reply names them."""

import os
from typing import Any

from ledger.config.settings import Settings
from ledger.format.vocabulary import SandboxBackend
from ledger.sandbox.launcher.wire import MEMORY, SCRATCH, TASKS

READ_MEMORY_BYTES = 2 << 30


def launcher_limits(
    settings: Settings, backend: SandboxBackend, *, writes: bool, is_tmp_scratch: bool
) -> dict[str, Any]:
    # bubblewrap's /dev holds its /dev/shm. Reads can write to none of these.
    folders = ["/dev" if backend == "bubblewrap" else "/dev/shm"]
    if backend == "bubblewrap" and not is_tmp_scratch:
        folders.append("/tmp")
    return {
        MEMORY: _memory_bytes(settings, writes),
        TASKS: settings.max_tasks,
        SCRATCH: settings.max_scratch_bytes,
        "memory_folders": folders if writes else (),
    }


def limit_note(settings: Settings, limit: str, *, writes: bool) -> str:
    if limit == MEMORY:
        return (
            f"Stopped at its memory limit of {_size(_memory_bytes(settings, writes))}, for all its "
            "processes together. The operator can raise MAX_MEMORY_BYTES."
        )
    if limit == TASKS:
        return (
            f"Stopped at its limit of {settings.max_tasks:,} processes and threads. Run fewer at "
            "once, or the operator can raise MAX_TASKS."
        )
    return (
        "Stopped at the limit on scratch space: $TMPDIR, /tmp and /dev/shm may hold "
        f"{_size(settings.max_scratch_bytes)}, and no more than the disk has left. Delete what is "
        "not needed in $TMPDIR, or the operator can raise MAX_SCRATCH_BYTES."
    )


def _memory_bytes(settings: Settings, writes: bool) -> int:
    if settings.max_memory_bytes:
        return settings.max_memory_bytes
    most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    return most if writes else min(most, READ_MEMORY_BYTES)


def _size(count: int) -> str:
    return f"{count / (1 << 30):.3g} GiB" if count >= 1 << 30 else f"{count >> 20} MiB"
