"""Reading the ledger's database. In WAL mode a reader never waits for a writer."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from ledger.errors import LedgerDamaged, LedgerUnavailable, NotFound, Problem
from ledger.format import merkle
from ledger.format.codec import (
    ZERO_HASH,
    Event,
    decode_public,
    event_hash,
    private_digest,
    unknown_features,
)
from ledger.format.events import (
    FORMAT,
    LEDGER_STREAM,
    IntentStated,
    LedgerCreated,
    OutputsPruned,
    RunFinished,
    Unknown,
    only_annotates,
)
from ledger.format.output import Captured, Output, matches_digest
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.plan.streams import damaged_event
from ledger.store.holders import write_lock_holder
from ledger.store.home import FileLock, Home, LedgerBusy
from ledger.store.machine import hold_for_this_machine
from ledger.store.schema import create_tables
from ledger.store.space import is_nearly_full
from ledger.store.written import was_written_here

# Our own processes take turns by the write lock, so only another program makes SQLite wait.
BUSY_TIMEOUT_S = 10
ARCHIVE_ADVICE = (
    "Nothing will run on it. `term-mcp ledger verify` finds the damage; restore a backup, or run "
    "`term-mcp ledger archive` to set this ledger aside and start a new one."
)

# idx, stream, hash, public, private. Text comes back as the stored bytes.
Row = tuple[int, bytes, bytes, bytes, bytes | None]


def connect(path: Path, query: str) -> sqlite3.Connection:
    db = sqlite3.connect(
        f"file:{quote(os.fsencode(path))}?{query}",
        uri=True,
        isolation_level=None,
        timeout=BUSY_TIMEOUT_S,
        check_same_thread=False,
    )
    db.text_factory = bytes
    return db


def storage_problem(home: Home, error: Exception) -> Problem:
    if isinstance(error, sqlite3.OperationalError | OSError):
        cause = error.strerror if isinstance(error, OSError) else error
        # SQLite's writers lock this file.
        shared_memory = Path(f"{home.database}-shm")
        holder = None if isinstance(error, OSError) else write_lock_holder(shared_memory)
        if is_nearly_full(home.path):
            return LedgerUnavailable(
                f"Cannot use the ledger in {home.path}: its disk is full ({cause}). Nothing runs "
                "without a record. Free some space there, or delete old output with "
                "`term-mcp ledger prune --before 30d`."
            )
        if holder and holder.pid != os.getpid() and not _holds_write_lock(home, holder.pid):
            return LedgerBusy(shared_memory, BUSY_TIMEOUT_S)
        return LedgerUnavailable(
            f"Cannot use the ledger in {home.path}: {cause}. Nothing runs without a record. "
            "Free some space or fix the folder's permissions, then try again."
        )
    return LedgerDamaged(f"The ledger in {home.path} is damaged: {error}. {ARCHIVE_ADVICE}")


def no_ledger(path: Path) -> NotFound:
    """For work that would otherwise succeed on nothing, and so hide a mistyped folder."""
    return NotFound(
        f"There is no ledger in {path}, so nothing was done. Check TERM_MCP_HOME; the first "
        "command that runs makes a ledger there."
    )


class Reader:
    def __init__(self, home: Home, db: sqlite3.Connection, machine: BinaryIO | None = None) -> None:
        self.home = home
        self.db = db
        self._machine = machine

    @classmethod
    def open(cls, path: Path) -> "Reader":
        """A read-only view. Where nothing was ever recorded, it is empty and creates no file."""
        home = Home(path)
        try:
            if not home.checkpoint.exists() and not home.database.exists():
                return cls(home, _empty())
            if not home.database.exists():
                raise LedgerDamaged(f"{home.database} is missing. {ARCHIVE_ADVICE}")
            if not os.access(path, os.W_OK):
                # SQLite cannot make its side files here; without a WAL it does not need them.
                has_wal = os.path.exists(f"{home.database}-wal")
                return cls(home, _read_only(home, "mode=ro" if has_wal else "immutable=1"))
            # The first connection recovers the WAL, which is a write.
            with closing(FileLock(home.lock)) as lock, lock, ExitStack() as undo:
                machine = undo.enter_context(hold_for_this_machine(home))
                reader = cls(home, _read_only(home, "mode=ro"), machine)
                undo.pop_all()
                return reader
        except (sqlite3.Error, OSError) as error:
            raise storage_problem(home, error) from error

    def close(self) -> None:
        self.db.close()
        if self._machine:
            self._machine.close()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Make every read inside see one state of the ledger."""
        if self.db.in_transaction:
            yield
            return
        self.db.execute("BEGIN")
        try:
            yield
        finally:
            self.db.rollback()

    def data_version(self) -> int:
        """Changes whenever another connection commits."""
        return int(self.db.execute("PRAGMA data_version").fetchone()[0])

    def size(self) -> int:
        return int(self.db.execute("SELECT coalesce(max(idx), -1) + 1 FROM events").fetchone()[0])

    def head(self) -> tuple[int, bytes]:
        """The number of events, and the stored hash of the last."""
        query = "SELECT idx + 1, hash FROM events ORDER BY idx DESC LIMIT 1"
        return self.db.execute(query).fetchone() or (0, ZERO_HASH)

    def has_gap(self, start: int, end: int) -> bool:
        """Whether an event in that range has no row."""
        query = "SELECT count(*) FROM events WHERE idx >= ? AND idx < ?"
        return bool(self.db.execute(query, (start, end)).fetchone()[0] != end - start)

    def stream_starts(self, beyond: int | None, *, newest_first: bool) -> list[tuple[bytes, int]]:
        """Each stream's name and first index, unchecked. It reads the whole table."""
        after, order = ("<", "DESC") if newest_first else (">", "ASC")
        return self.db.execute(
            "SELECT CAST(stream AS BLOB), min(idx) AS first FROM events GROUP BY stream "
            f"HAVING ?1 IS NULL OR first {after} ?1 ORDER BY first {order}",
            (beyond,),
        ).fetchall()

    def rows(self, start: int, end: int) -> Iterator[Row]:
        """Stored rows, unchecked."""
        return self.db.execute(
            "SELECT idx, stream, hash, public, private FROM events "
            "WHERE idx >= ? AND idx < ? ORDER BY idx",
            (start, end),
        )

    def hash_at(self, index: int) -> bytes | None:
        row = self.db.execute("SELECT hash FROM events WHERE idx = ?", (index,)).fetchone()
        return row[0] if row else None

    def events(self, start: int, end: int) -> Iterator[Event]:
        return (checked_event(row[0], row[3], row[4]) for row in self.rows(start, end))

    def genesis(self) -> LedgerCreated:
        first = next(self.events(0, 1), None)
        if first is None or not isinstance(first.public, LedgerCreated):
            raise LedgerDamaged(f"The ledger's first event is missing. {ARCHIVE_ADVICE}")
        if first.public.format > FORMAT:
            raise Problem(
                f"The ledger in {self.home.path} has format {first.public.format}, which needs a "
                "newer term-mcp. Upgrade to use it."
            )
        return first.public

    def stream(self, name: str, after_index: int = -1, limit: int = -1) -> list[Event]:
        rows = self.db.execute(
            "SELECT idx, public, private FROM events WHERE stream = ? AND idx > ? "
            "ORDER BY idx LIMIT ?",
            (name if name.isascii() else "", after_index, limit),
        )
        return [checked_event(index, public, private, name) for index, public, private in rows]

    def stream_written_here(self, name: str) -> list[Event] | None:
        """A stream's events, if this process wrote every one and each is stored as it was."""
        events = []
        for index, previous, stored, public, private in self.db.execute(
            "SELECT this.idx, CAST(before.hash AS BLOB), this.hash, CAST(this.public AS BLOB), "
            "this.private FROM events this LEFT JOIN events before ON before.idx = this.idx - 1 "
            "WHERE this.stream = ? ORDER BY this.idx",
            (name if name.isascii() else "",),
        ):
            if not (was_written_here(stored) and event_hash(previous or b"", public) == stored):
                return None
            events.append(checked_event(index, public, private, name))
        return events

    def story(self, plan_id: str, events: list[Event] | None = None) -> Story:
        """Unproven, unless this is a `ProvingReader`. `events` spares reading the stream."""
        events = events or self.stream(plan_id)
        # A stream that begins with an unknown event may be a later release's plan.
        if not events or not isinstance(events[0].public, IntentStated | Unknown):
            raise NotFound(f"There is no plan {plan_id[:80]}. Check the id.")
        return Story(Plan(plan_id)).then(events)

    def caught_up(self, story: Story) -> Story:
        added = self.stream(story.plan.id, story.events[-1].public.index)
        if not added:
            return story
        story = story.then(added)
        return self.story(story.plan.id) if story.plan.erasure else story

    def output(self, story: Story) -> Output | None:
        """What a plan printed, checked against its digests. None once erased or pruned."""
        end = story.plan.end
        if story.output or not isinstance(end, RunFinished):
            return story.output or Output()
        outcome = story.private(end)
        if outcome is None:
            return None
        if not (outcome.stdout or outcome.stderr):
            return Output()
        query = "SELECT stdout, stderr FROM outputs WHERE idx = ?"
        row = self.db.execute(query, (end.index,)).fetchone()
        if row is None and (end.index < self.pruned_before() or self.caught_up(story).plan.erasure):
            return None
        digests = (outcome.stdout, outcome.stderr)
        if row is None or not all(map(matches_digest, row, digests)):
            raise LedgerDamaged(
                f"The output of plan {story.plan.id} (event {end.index}) is missing or changed. "
                "Run `term-mcp ledger verify`."
            )
        return Output(*map(Captured.from_stored, row, digests))

    def pruned_before(self) -> int:
        """Outcomes below this index have no output any more."""
        publics = (event.public for event in self.stream(LEDGER_STREAM))
        return max((p.before_index for p in publics if isinstance(p, OutputsPruned)), default=0)

    def features_missing_to_write(self, after_index: int = -1) -> list[str]:
        """What the ledger's own stream requires of writers, and this release does not know."""
        events = self.stream(LEDGER_STREAM, after_index)
        publics = (event.public for event in events if not only_annotates(event.public))
        return [feature for public in publics for feature in unknown_features(public)]

    def running(self) -> list[Event]:
        """The start of each run that has no outcome yet."""
        query = "SELECT idx, public, private FROM running JOIN events USING (idx)"
        return [checked_event(*row) for row in self.db.execute(query)]

    def note(self) -> str:
        """The newest checkpoint, as the database has it."""
        rows = self.db.execute("SELECT CAST(note AS BLOB) FROM checkpoint").fetchall()
        return str(rows[0][0].decode(errors="replace")) if len(rows) == 1 else ""

    def leaves(self, start: int, end: int) -> list[bytes]:
        query = "SELECT CAST(hash AS BLOB) FROM events WHERE idx >= ? AND idx < ? ORDER BY idx"
        return [row[0] for row in self.db.execute(query, (start, end))]

    def subtree(self, level: int, position: int) -> bytes:
        """A `merkle.Subtrees` for the part of the tree that the newest checkpoint covers."""
        if level < merkle.TILE_LEVEL:
            leaves = self.leaves(position << level, (position + 1) << level)
            if len(leaves) == 1 << level:
                return merkle.root_of(leaves)
        else:
            query = "SELECT CAST(hash AS BLOB) FROM nodes WHERE level = ? AND position = ?"
            if row := self.db.execute(query, (level, position)).fetchone():
                return bytes(row[0])
        raise LedgerDamaged(f"Signed events from {position << level} on are gone. {ARCHIVE_ADVICE}")


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    """A reader for the length of a block, inside which SQLite's errors become Problems."""
    with closing(Reader.open(path)) as reader:
        try:
            yield reader
        except sqlite3.Error as error:
            raise storage_problem(reader.home, error) from error


def checked_event(
    index: int, public: bytes, private: bytes | None, stream: str | None = None
) -> Event:
    try:
        event = Event(decode_public(public), private)
        if event.public.index != index or stream not in (None, event.public.stream):
            raise LedgerDamaged("it is out of place")
        if private is not None and private_digest(private) != event.public.private:
            raise LedgerDamaged("its private body was changed")
    except (LedgerDamaged, TypeError) as error:
        raise damaged_event(index, error) from error
    return event


def _holds_write_lock(home: Home, pid: int) -> bool:
    """Then it is one of ours in the middle of a commit, and not what SQLite waited for."""
    holder = write_lock_holder(home.lock)
    return holder is not None and holder.pid == pid


def _empty() -> sqlite3.Connection:
    db = connect(Path("empty"), "mode=memory")
    create_tables(db)
    return db


def _read_only(home: Home, query: str) -> sqlite3.Connection:
    db = connect(home.database, query)
    if db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0] or home.checkpoint.exists():
        return db
    # Its creator died before the first commit.
    db.close()
    return _empty()
