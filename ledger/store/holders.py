"""Naming the process that holds a lock, for the message of a wait that went on too long."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct


class LockHolder(Struct, frozen=True):
    pid: int
    # The program's name alone: its arguments may hold secrets, and an agent reads this too.
    name: str
    is_suspended: bool

    def __str__(self) -> str:
        state = ", which is suspended," if self.is_suspended else ""
        return f"Process {self.pid} ({self.name}){state}"

    def advice(self) -> str:
        if self.is_suspended:
            return f"Resume it with `fg` or `kill -CONT {self.pid}`, or end it, then try again."
        return "Let it finish, or end it, then try again."


def write_lock_holder(path: Path) -> LockHolder | None:
    """None where there is none, or the system does not say: only Linux lists its locks."""
    with suppress(OSError):
        inode = os.stat(path).st_ino
        for line in Path("/proc/locks").read_text().splitlines():
            # "1: FLOCK ADVISORY WRITE 7868 fe:00:2146752 0 EOF". A waiter's line has an arrow more.
            # The device is not compared, because overlayfs and btrfs report another to `stat`.
            _, _, _, access, pid, file, *_ = line.split()
            if access == "WRITE" and file.endswith(f":{inode}"):
                status = os.fsdecode(Path(f"/proc/{pid}/stat").read_bytes())
                before, _, after = status.rpartition(") ")
                return LockHolder(int(pid), before.partition("(")[2], after[0] in "Tt")
    return None
