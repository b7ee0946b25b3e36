"""Measuring a job against its limits on memory, processes and scratch space.

The kernel can limit a tree of processes only through a cgroup, which an ordinary user seldom has,
and a limit on address space would break the JVM, Node, Go and Chromium, which reserve far more than
they use. So the launcher measures at short intervals. Each measure first takes a figure that is
cheap and errs high, and takes the exact one only if that is over the limit.
"""

from __future__ import annotations

import os
import resource

from ledger.sandbox.launcher.wire import MEMORY, SCRATCH, TASKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The kernel refuses to fork this far past the limit, in case a fork bomb starves the launcher.
_TASK_HEADROOM = 2048
# Before this version, pid_max is the whole machine's, even when set inside a namespace.
_OWN_PID_MAX_SINCE = (6, 14)
_BLOCK_BYTES = 512
# What an empty file or folder counts as.
_ENTRY_BYTES = 4096
# Scratch files are added up again whenever their disk has filled by this part of the limit.
_SCRATCH_STEPS = 16
# The memory in a process's status, where a shared page counts in full.
_HELD = (b"RssAnon", b"RssShmem", b"VmSwap")


def set_backstops(limits: dict[str, Any]) -> None:
    """Have the kernel hold the line between two measures. Commands inherit all of this."""
    if not os.path.exists("/proc/loadavg"):
        return
    most = limits[TASKS] + _TASK_HEADROOM
    # Outside a user namespace, this limit counts the user's other processes too.
    with open("/proc/loadavg", "rb") as file:
        ceiling = most + int(file.read().split()[3].partition(b"/")[2])
    current = resource.getrlimit(resource.RLIMIT_NPROC)
    lowered = (ceiling if n == resource.RLIM_INFINITY else min(n, ceiling) for n in current)
    resource.setrlimit(resource.RLIMIT_NPROC, (next(lowered), next(lowered)))
    # If memory runs out anyway, the kernel kills a command before any of the user's programs.
    _try_write("/proc/self/oom_score_adj", 1000)
    # Root is exempt from RLIMIT_NPROC, but cannot outrun the process ids of its namespace.
    version = os.uname().release.partition("-")[0].split(".")[:2]
    if os.getpid() == 1 and tuple(int(n) for n in version if n.isdigit()) >= _OWN_PID_MAX_SINCE:
        _try_write("/proc/sys/kernel/pid_max", most)


class Meter:
    """Measures one job. It is made when the job starts, since only growth is the job's doing."""

    def __init__(self, limits: dict[str, Any], scratch: str) -> None:
        self._limits = limits
        self._scratch = scratch
        self._in_memory_at_start = self._in_memory_folders()
        self._disk_mark = _space(scratch)[0]
        self._on_disk = 0

    def exceeded(self, pids: list[int]) -> str | None:
        """The limit that these processes have passed, if any."""
        statuses = {pid: _fields(f"/proc/{pid}/status") for pid in pids}
        if sum(status.get(b"Threads", 0) for status in statuses.values()) > self._limits[TASKS]:
            return TASKS
        in_memory = max(0, self._in_memory_folders() - self._in_memory_at_start)
        if self._is_scratch_full(pids, in_memory):
            return SCRATCH
        return MEMORY if pids and self._is_memory_full(statuses, in_memory) else None

    def _in_memory_folders(self) -> int:
        return sum(_space(folder)[0] for folder in self._limits["memory_folders"])

    def _is_scratch_full(self, pids: list[int], in_memory: int) -> bool:
        used, free = _space(self._scratch)
        limit = self._limits[SCRATCH]
        disk_limit = min(limit, free)
        self._disk_mark = min(self._disk_mark, used)
        if used - self._disk_mark > disk_limit // _SCRATCH_STEPS:
            self._disk_mark = used
            self._on_disk = _tree_bytes(self._scratch) + _nameless_bytes(pids, self._scratch)
        return bool(self._on_disk > disk_limit or self._on_disk + in_memory > limit)

    def _is_memory_full(self, statuses: dict[int, dict[bytes, int]], in_memory: int) -> bool:
        held = sum(_bytes(status, *_HELD) for status in statuses.values())
        # A file made by memfd_create takes memory without showing in any process.
        shared_memory = _bytes(_fields("/proc/meminfo"), b"Shmem")
        if held + shared_memory + in_memory <= self._limits[MEMORY]:
            return False
        # Forked processes share pages, and these figures divide each page among its users.
        private = mapped = 0
        for pid in statuses:
            shares = _fields(f"/proc/{pid}/smaps_rollup")
            if b"Pss_Anon" in shares:
                private += _bytes(shares, b"Pss_Anon", b"SwapPss")
            else:
                # It hides them, or it has ended since its status was read and now holds nothing.
                private += _bytes(_fields(f"/proc/{pid}/status"), *_HELD)
            mapped += _bytes(shares, b"Pss_Shmem")
        # What is mapped may be the very files that are counted by their size.
        in_files = in_memory + _nameless_bytes(list(statuses), "/memfd:")
        return bool(private + max(mapped, in_files) > self._limits[MEMORY])


def _fields(path: str) -> dict[bytes, int]:
    """The numbers in one of /proc's tables; none if its process has gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            rows = [line.split() for line in file.read(1 << 14).splitlines()]
    except OSError:
        return {}
    return {row[0][:-1]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _bytes(fields: dict[bytes, int], *names: bytes) -> int:
    return sum(fields.get(name, 0) for name in names) * 1024


def _space(path: str) -> tuple[int, int]:
    """The bytes that are used and free on the file system."""
    try:
        disk = os.statvfs(path)
    except OSError:
        return 0, 0
    used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    return used + (disk.f_files - disk.f_ffree) * _ENTRY_BYTES, disk.f_bavail * disk.f_frsize


def _tree_bytes(top: str) -> int:
    sizes: dict[int, int] = {}
    folders = [top]
    for folder in folders:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    sizes[status.st_ino] = max(status.st_blocks * _BLOCK_BYTES, _ENTRY_BYTES)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        except OSError:
            continue
    return sum(sizes.values())


def _nameless_bytes(pids: list[int], prefix: str) -> int:
    """The size of the open files that have no name now, and once had one with this prefix."""
    sizes: dict[int, int] = {}
    for pid in pids:
        try:
            with os.scandir(f"/proc/{pid}/fd") as descriptors:
                for descriptor in descriptors:
                    if os.readlink(descriptor).startswith(prefix):
                        status = descriptor.stat()
                        if status.st_nlink == 0:
                            sizes[status.st_ino] = status.st_blocks * _BLOCK_BYTES
        except OSError:
            continue
    return sum(sizes.values())


def _try_write(path: str, number: int) -> None:
    try:
        with open(path, "wb", buffering=0) as file:
            file.write(b"%d" % number)
    except OSError:
        pass
