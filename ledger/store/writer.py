"""The one kind of connection that writes the ledger. It blocks; `AsyncWriter` wraps it.

SQLite before 3.51.3 can corrupt a WAL when two connections write or checkpoint it at the same
instant, so every write, first open and close happens under one `flock`.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from ledger.clock import wall_clock_ms
from ledger.errors import LedgerDamaged, LedgerUnavailable, Problem, Refusal
from ledger.format.bodies import Private
from ledger.format.codec import ZERO_HASH
from ledger.format.events import FORMAT, LEDGER_STREAM, LedgerCreated, RunStarted
from ledger.ids import new_id
from ledger.plan.actions import Lose
from ledger.plan.plan_events import Story
from ledger.store import signing, space, written
from ledger.store.home import FileLock, Home, LedgerBusy, OwnerFile, make_key
from ledger.store.machine import hold_for_this_machine
from ledger.store.proof import ProvingReader
from ledger.store.reader import ARCHIVE_ADVICE, Reader, connect, no_ledger, storage_problem
from ledger.store.schema import create_tables
from ledger.store.transaction import Transaction, WriterMemory

T = TypeVar("T")
Work = Callable[[Transaction], T]

_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",
    "mmap_size = 0",
    "secure_delete = ON",
    "wal_autocheckpoint = 4096",
    "journal_size_limit = 25165824",
)
# A commit into a reused WAL costs half as much as one that grows the file, so small commits empty
# it early. Counting commits, not pages, spares large ones a checkpoint each.
_COMMITS_A_WAL = 64


class Writer:
    """Opening one creates the ledger and its keys if need be, and closes dead owners' runs."""

    def __init__(
        self,
        path: Path,
        clock: Callable[[], int] = wall_clock_ms,
        previous: tuple[str, int, str] | None = None,
        *,
        only_to_sign: bool = False,
    ) -> None:
        self.home = Home(path)
        # Names this writer's liveness lock, and the stream of the engine that uses it.
        self.id = new_id()
        self.has_unsigned = False
        self.last_commit_s = 0.0
        self._clock = clock
        self._commits = 0
        self._size, self._head = 0, ZERO_HASH
        self._memory = WriterMemory(self.id)
        self._resources = ExitStack()
        try:
            self._open(previous)
            if not only_to_sign:
                self.transact(self.close_lost_runs)
        except BaseException as error:
            self._resources.close()
            if isinstance(error, sqlite3.Error | OSError):
                raise storage_problem(self.home, error) from error
            raise

    @staticmethod
    def existing(path: Path) -> "Writer":
        """For upkeep, which makes no sense on a new ledger and must work on a full disk."""
        home = Home(path)
        if not any(map(os.path.exists, (home.database, home.checkpoint, home.archiving))):
            raise no_ledger(path)
        space.release_reserve_if_full(home)
        return Writer(path)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def transact(self, work: Work[T]) -> T:
        """Run `work` and commit what it appended, even if it then raised a Problem."""
        (result,) = self.commit([work])
        if isinstance(result, Problem):
            raise result
        return result  # type: ignore[no-any-return]

    def commit(self, works: Sequence[Work[Any]]) -> list[Any]:
        """Run the works in one durable commit. Each gives its result or its Problem."""
        results: list[Any] = []
        began_s = time.monotonic()
        try:
            with self.lock:
                try:
                    transaction = self._begin()
                    for work in works:
                        try:
                            results.append(work(transaction))
                        except Problem as problem:
                            results.append(problem)
                    transaction.flush()
                    self.db.execute("COMMIT")
                except BaseException:
                    # A failed COMMIT may have persisted. The next one reads the head afresh.
                    self._memory.active.clear()
                    self.db.rollback()
                    # On a full disk, the next commit can then reuse the room of the WAL.
                    self._empty_wal()
                    raise
                written.remember(transaction.written)
                # The commit stands, whether or not this works.
                with suppress(OSError):
                    self._owner.record_head(transaction.size, transaction.head)
                self._commits += 1
                if not self._commits % _COMMITS_A_WAL:
                    self._empty_wal()
        except (sqlite3.Error, OSError) as error:
            raise storage_problem(self.home, error) from error
        self.last_commit_s = time.monotonic() - began_s
        self.has_unsigned |= transaction.size > self._size
        self._size, self._head = transaction.size, transaction.head
        return results

    def sign(self) -> str:
        """Sign everything appended so far, by any process. Returns the newest checkpoint."""
        try:
            with self.lock:
                with self.db:
                    size = self._begin().size
                    signed = signing.last_signed(self.reader, self.signer.key)
                    if size > signed.size:
                        signing.check_heads(self.reader, self.home.recorded_heads())
                        signing.sign_extension(self.db, self.reader, self.signer, signed.size)
                note = self.reader.note()
                signing.write_note_file(self.home, note)
                space.keep_reserve(self.home, self.size_bytes())
        except (sqlite3.Error, OSError) as error:
            raise storage_problem(self.home, error) from error
        self.has_unsigned, self._signed_size = False, size
        return note

    def size_bytes(self) -> int:
        """Of the database, counting the pages that are still in the WAL."""
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(self.db.execute(query).fetchone()[0])

    def close_lost_runs(
        self, transaction: Transaction, is_ours: Callable[[str], bool] = lambda _: False
    ) -> list[Story]:
        """Close the runs of dead owners, and those of ours for which `is_ours` no longer holds."""
        lost = []
        for event in transaction.read().running():
            start = event.public
            if not isinstance(start, RunStarted):
                continue
            ours = start.engine == self.id
            if not (is_ours(start.stream) if ours else self.home.is_alive(start.engine)):
                with suppress(Refusal):
                    lost.append(transaction.act(start.stream, Lose()))
        return lost

    def close(self) -> None:
        try:
            if self.has_unsigned:
                self.sign()
        finally:
            self._resources.close()

    def _open(self, previous: tuple[str, int, str] | None) -> None:
        home = self.home
        home.create()
        self.lock = FileLock(home.lock)
        self._resources.callback(self.lock.close)
        with self.lock:
            if home.archiving.exists():
                raise LedgerUnavailable(
                    f"Archiving the ledger in {home.path} was interrupted. Nothing is lost, and "
                    "nothing will run until `term-mcp ledger archive` finishes the job."
                )
            if not home.database.exists():
                if home.checkpoint.exists():
                    raise LedgerDamaged(f"{home.database} is missing. {ARCHIVE_ADVICE}")
                home.database.touch(mode=0o600)
            self._resources.enter_context(hold_for_this_machine(home))
            self.db = connect(home.database, "mode=rw")
            self.reader = Reader(home, self.db)
            self._proving_reader = ProvingReader(home, self.db)
            self._resources.callback(self._disconnect)
            self._file = home.database.stat()
            for pragma in _PRAGMAS:
                self.db.execute(f"PRAGMA {pragma}")
            if not self.db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                self._create(previous)
            self.signer = signing.load_signer(self.reader)
            self._signed_size = signing.last_signed(self.reader, self.signer.key).size
            signing.write_note_file(home, self.reader.note())
            signing.check_heads(self.reader, self.home.recorded_heads())
            self._memory.missing_features = self.reader.features_missing_to_write()
            self._owner = OwnerFile(home.owners / self.id)
            self._resources.callback(self._leave)
            # From here on this writer vouches for what dead ones left unsigned.
            self._size, self._head = self.reader.head()
            with suppress(OSError):
                self._owner.record_head(self._size, self._head)
                home.clear_dead_owners()

    def _create(self, previous: tuple[str, int, str] | None) -> None:
        # The keys are on disk before the one commit that makes the ledger, so a crash leaves
        # either no ledger or a whole one.
        if self.home.checkpoint.exists():
            raise LedgerDamaged(f"{self.home.database} was emptied. {ARCHIVE_ADVICE}")
        for key in (self.home.signing_key, self.home.receipt_key):
            if not key.exists():
                make_key(key)
        signer = signing.signer_for(self.home, f"term-mcp/{os.urandom(16).hex()}")
        with self.db as db:
            db.execute("BEGIN IMMEDIATE")
            create_tables(db)
            transaction = Transaction(
                db, self._proving_reader, (0, ZERO_HASH), self._clock(), self._memory
            )
            created = LedgerCreated(format=FORMAT, key=str(signer.key), previous=previous)
            transaction.append(LEDGER_STREAM, 0, [(created, Private())])
            signing.sign_extension(db, transaction.read(), signer, 0)

    def _begin(self) -> Transaction:
        # SQLite would go on committing to a deleted file.
        if not os.path.samestat(self._file, os.stat(self.home.database)):
            raise LedgerUnavailable(
                f"{self.home.database} was replaced while in use. Restart term-mcp."
            )
        db = self.db
        db.execute("BEGIN IMMEDIATE")
        last = self.reader.head()
        if last != (self._size, self._head):
            self._memory.active.clear()
            if self.reader.hash_at(self._size - 1) != self._head:
                raise signing.rewritten(self._size)
            self._memory.missing_features += self.reader.features_missing_to_write(self._size - 1)
            self._size, self._head = last
        return Transaction(db, self._proving_reader, last, self._clock(), self._memory)

    def _empty_wal(self) -> None:
        with suppress(sqlite3.Error):
            self.db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _leave(self) -> None:
        # While its head is unsigned the file stays, so that the next writer checks that head.
        if self._size <= self._signed_size:
            (self.home.owners / self.id).unlink(missing_ok=True)
        self._owner.close()

    def _disconnect(self) -> None:
        # The last connection to close checkpoints the WAL. If another process sits on the lock,
        # either it has a connection and this one is not the last, or it writes nothing.
        with suppress(LedgerBusy), self.lock:
            self.reader.close()
        self.reader.close()
