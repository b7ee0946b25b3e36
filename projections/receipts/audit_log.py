"""Appending one workspace's receipts to AUDIT_LOG, each once, whichever process closed the plan."""

import logging
import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from ledger.engine import sessions
from ledger.errors import BadInput, Problem
from ledger.files import atomic_file
from ledger.format import events as e
from ledger.plan.plan_events import Story
from ledger.store.home import FileLock, Home
from ledger.store.reader import Reader, storage_problem
from projections.exports.destination import require_outside_home
from projections.receipts.proven import proven_in
from projections.receipts.receipt import has_receipt
from projections.verification.signed_ledger import SignedLedger, signed_ledger

_ENDINGS = (e.RunFinished, e.RunLost, e.ApprovalDenied, e.ApprovalExpired, e.PlanCancelled)

log = logging.getLogger(__name__)


class _Position(Struct, frozen=True):
    """Plans closed by the first `size` events are dealt with. The last of those identifies them."""

    size: int = 0
    head: bytes | None = None
    at_ms: int = -1
    # Set while lines are being appended: the log's size before them. It outlives only a failure.
    appending_at: int | None = None


class _Line(Struct):
    plan_id: str


class AuditFile:
    def __init__(self, home: Path, workspace: Path, path: Path) -> None:
        self._home, self._workspace, self._path = Home(home), str(workspace), path
        name = blake3(os.fsencode(workspace) + b"\0" + os.fsencode(path)).hexdigest(16)
        self._position_file = home / "audit" / name

    def begin(self) -> None:
        """Refuse a log that cannot be written. At its first use, start from the present."""
        require_outside_home(self._path, self._home.path, "AUDIT_LOG")
        try:
            self._open().close()
        except OSError as error:
            raise BadInput(
                f"{self._fault(error)} Name a file in a folder you can write."
            ) from error
        try:
            self._home.create()
            self._position_file.parent.mkdir(mode=0o700, exist_ok=True)
            if self._load() is None:
                with self._locked(), closing(Reader.open(self._home.path)) as reader:
                    self._save(self._load() or _position(reader, reader.size()))
        except OSError as error:
            raise storage_problem(self._home, error) from error

    def catch_up(self) -> None:
        """A failure is logged and keeps the position, so the next call makes it good."""
        try:
            with self._locked(), signed_ledger(self._home.path) as ledger:
                if ledger:
                    self._append_new(ledger)
        except OSError as error:
            log.error("%s The ledger has the receipts; they follow later.", self._fault(error))
        except Problem as problem:
            log.error("AUDIT_LOG was not updated. %s", problem)

    def _append_new(self, ledger: SignedLedger) -> None:
        reader, size = ledger.reader, ledger.checkpoint.size
        position = self._load() or _position(reader, size)
        start, after_ms = position.size, -1
        if reader.hash_at(start - 1) != position.head:
            # The ledger was archived or restored, so only times compare.
            start, after_ms = 0, position.at_ms
        if start > size or (start == size and self._position_file.exists()):
            return
        with self._open() as file:
            offset = position.appending_at
            written = set() if offset is None else _recover(file, offset)
            for story in self._closed(ledger, start, after_ms):
                if offset is None:
                    offset = file.seek(0, os.SEEK_END)
                    self._save(replace(position, appending_at=offset))
                if story.plan.id not in written:
                    file.write(msgspec.json.encode(proven_in(ledger, story).receipt()) + b"\n")
                    file.flush()
            if offset is not None:
                os.fsync(file.fileno())
        self._save(_position(reader, size))

    def _closed(self, ledger: SignedLedger, start: int, after_ms: int) -> Iterator[Story]:
        for proven in ledger.span(start, ledger.checkpoint.size):
            public = proven.event.public
            if not _ends_a_plan(public) or public.at_ms <= after_ms:
                continue
            story = ledger.story(public.stream)
            if (
                has_receipt(story.plan)
                and sessions.workspace_of_plan(ledger.reader, story) == self._workspace
            ):
                yield story

    def _open(self) -> BinaryIO:
        # The path was resolved at start-up. A link that appears there later is not the operator's.
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.open(self._path, flags, 0o600)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(0, "it is not a regular file")
        return open(descriptor, "a+b")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # One lock for all, since several workspaces may share a log.
        with closing(FileLock(self._position_file.with_name("lock"))) as lock, lock:
            yield

    def _load(self) -> _Position | None:
        try:
            return msgspec.json.decode(self._position_file.read_bytes(), type=_Position)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise BadInput(
                f"{self._position_file}, which says how far AUDIT_LOG has got, is damaged. "
                "Delete it to go on from the present."
            ) from error

    def _save(self, position: _Position) -> None:
        with atomic_file(self._position_file) as file:
            file.write(msgspec.json.encode(position))

    def _fault(self, error: OSError) -> str:
        return f"Cannot write AUDIT_LOG ({self._path}): {error.strerror}."


def _position(reader: Reader, size: int) -> _Position:
    last = next(reader.events(size - 1, size), None)
    return _Position(size, reader.hash_at(size - 1), last.public.at_ms) if last else _Position()


def _ends_a_plan(public: e.Public[Any]) -> bool:
    is_block = isinstance(public, e.PolicyDecided) and public.verdict == "block"
    return is_block or isinstance(public, _ENDINGS)


def _recover(file: BinaryIO, offset: int) -> set[str]:
    """The plans that an interrupted append got into the log. Its torn last line is removed."""
    written = set()
    file.seek(offset)
    for line in file:
        if not line.endswith(b"\n"):
            file.truncate(offset)
            break
        offset += len(line)
        with suppress(msgspec.DecodeError, UnicodeError):
            written.add(msgspec.json.decode(line, type=_Line).plan_id)
    return written
