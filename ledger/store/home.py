"""The files in TERM_MCP_HOME, and the locks through which processes share them."""

import fcntl
import logging
import os
import struct
import threading
from contextlib import suppress
from pathlib import Path

from ledger.errors import LedgerDamaged, LedgerUnavailable
from ledger.files import atomic_file, entries
from ledger.store.holders import write_lock_holder

KEY_BYTES = 32
# How long to wait for a lock: before saying so, when its holder is suspended, and at most.
QUIET_WAIT_S = 2.0
SUSPENDED_WAIT_S = 5.0
LOCK_WAIT_S = 30.0
# The number of events, and the hash of the last.
_HEAD = struct.Struct(">Q32s")

log = logging.getLogger(__name__)


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "ledger.db"
        self.checkpoint = path / "checkpoint"
        self.lock = path / "ledger.lock"
        self.signing_key = path / "signing.key"
        self.receipt_key = path / "receipt.key"
        self.machine = path / "machine"
        self.reserve = path / "reserve"
        self.owners = path / "owners"
        self.live = path / "live"
        self.projections = path / "projections.db"
        self.saved_files = path / "files.db"
        self.saved_files_lock = path / "files.lock"
        self.workspaces = path / "workspaces"
        self.archives = path / "archive"
        # Exists only while `ledger.upkeep.archive` swaps one ledger for the next.
        self.archiving = path / "archiving"

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.path.stat().st_mode & 0o077:
            self.path.chmod(0o700)
        self.owners.mkdir(mode=0o700, exist_ok=True)

    def key_texts(self) -> list[str]:
        """For redaction."""
        return [read_key(path).decode() for path in (self.signing_key, self.receipt_key)]

    def is_alive(self, owner: str) -> bool:
        """Whether a process still holds that owner's lock. A pid could have been reused."""
        try:
            descriptor = os.open(self.owners / owner, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    def recorded_heads(self) -> dict[str, tuple[int, bytes]]:
        """Where the ledger ended when each owner last committed."""
        heads = {}
        for entry in entries(str(self.owners)):
            # The file may be gone by now, or still empty.
            with suppress(OSError, struct.error):
                heads[entry.name] = _HEAD.unpack(Path(entry.path).read_bytes())
        return heads

    def clear_dead_owners(self) -> None:
        """Call it under the write lock, which an owner holds while it takes its own."""
        for owner in os.listdir(self.owners):
            if not self.is_alive(owner):
                (self.owners / owner).unlink(missing_ok=True)


class LedgerBusy(LedgerUnavailable):
    def __init__(self, path: Path, waited_s: float) -> None:
        holder = write_lock_holder(path)
        advice = holder.advice() if holder else f"`lsof {path}` names it. Resume or end it."
        super().__init__(
            f"{holder or 'Another process'} holds {path}, and did not let go in {waited_s:g} s. "
            f"{advice}"
        )


class FileLock:
    """An exclusive `flock` on a file or folder. It also excludes holders in this process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._flags = os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT
        self._descriptor = os.open(path, self._flags, 0o600)

    def __enter__(self) -> None:
        self.take()

    def take(self) -> None:
        """Raises LedgerUnavailable, naming the holder, if the wait goes on too long."""
        if self.take_if_free():
            return
        # A blocking `flock` has no time limit, and polling would starve behind busy writers. So
        # a thread blocks on a file of its own. If we give up, its lock ends when it closes that.
        descriptor, taken = os.open(self._path, self._flags, 0o600), threading.Event()
        try:
            waiter = os.dup(descriptor), taken
            threading.Thread(target=_lock_and_close, args=waiter, daemon=True).start()
            self._wait_for(taken)
            os.dup2(descriptor, self._descriptor, inheritable=False)
        finally:
            os.close(descriptor)

    def _wait_for(self, taken: threading.Event) -> None:
        if taken.wait(QUIET_WAIT_S):
            return
        holder = write_lock_holder(self._path)
        log.warning("%s holds %s. Waiting for it.", holder or "Another process", self._path)
        waited_s = QUIET_WAIT_S
        for limit_s in (SUSPENDED_WAIT_S, LOCK_WAIT_S):
            if taken.wait(limit_s - waited_s):
                return
            holder, waited_s = write_lock_holder(self._path), limit_s
            if holder and holder.is_suspended:
                break
        raise LedgerBusy(self._path, waited_s)

    def take_if_free(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._descriptor)


def _lock_and_close(descriptor: int, taken: threading.Event) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    finally:
        os.close(descriptor)
    taken.set()


class OwnerFile:
    """A writer's file in `owners`. Its lock shows that the writer lives.

    It also holds the writer's newest head, outside the database, so that no other process signs
    an edit to events that are not signed yet.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def record_head(self, size: int, head: bytes) -> None:
        os.pwrite(self._descriptor, _HEAD.pack(size, head), 0)

    def close(self) -> None:
        os.close(self._descriptor)


def make_key(path: Path) -> None:
    with atomic_file(path) as file:
        file.write(os.urandom(KEY_BYTES).hex().encode() + b"\n")


def read_key(path: Path) -> bytes:
    """The 64 hex digits in a key file, as text."""
    try:
        text = path.read_bytes().strip()
        if len(bytes.fromhex(text.decode())) == KEY_BYTES:
            return text
        fault = "it is not 64 hex digits"
    except OSError as error:
        fault = str(error.strerror)
    except ValueError:
        fault = "it is not 64 hex digits"
    raise LedgerDamaged(
        f"Cannot read the key {path}: {fault}. Restore it from a backup, or run "
        "`term-mcp ledger archive` to start a new ledger with new keys."
    )
