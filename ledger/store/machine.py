"""Keeping a ledger on a shared file system to one machine at a time.

SQLite's WAL is coordinated through shared memory, which two kernels cannot share, so two machines
that open one ledger together corrupt it. Every process that has the database open holds a shared
lock on a file that names its kernel, and another kernel may take over only when nobody does.
"""

import fcntl
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from ledger.errors import LedgerUnavailable
from ledger.files import mounted_types, type_holding
from ledger.store.home import Home

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_NETWORK_TYPES = re.compile(
    r"nfs4?|cifs|smb3|9p|virtiofs|ceph|lustre|afs|gpfs|beegfs|fuse\.(sshfs|glusterfs|rclone|s3fs)"
)


def hold_for_this_machine(home: Home) -> BinaryIO:
    """Call it under the write lock, and close the result after the database."""
    with ExitStack() as undo:
        descriptor = os.open(home.machine, os.O_RDWR | os.O_CREAT, 0o600)
        file = undo.enter_context(open(descriptor, "r+b", buffering=0))
        ours, theirs = _this_kernel(), file.read()
        if ours and theirs != ours:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if theirs:
                    raise LedgerUnavailable(
                        f"Another machine is using the ledger in {home.path}, and two at once "
                        "would corrupt it. Nothing was changed. Set TERM_MCP_HOME to a folder on "
                        "this machine's own disk, or stop term-mcp on the other."
                    ) from None
            # On a full disk the ledger must still open, so that it can be pruned.
            with suppress(OSError):
                os.pwrite(descriptor, ours, 0)
                file.truncate(len(ours))
        fcntl.flock(file, fcntl.LOCK_SH)
        undo.pop_all()
        return file


def network_file_system(folder: Path) -> str | None:
    """The type of the file system under `folder`, if other machines may share it."""
    try:
        kind = type_holding(os.path.realpath(folder), mounted_types())
    except OSError:
        return None
    return kind if _NETWORK_TYPES.fullmatch(kind) else None


def _this_kernel() -> bytes:
    """Containers on one machine share this, as they share its memory. Empty where it is unknown."""
    try:
        return _BOOT_ID.read_bytes()
    except OSError:
        return b""
