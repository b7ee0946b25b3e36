"""One commit in the making: fold, decide and append, all under the write lock."""

import sqlite3
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from ledger.errors import LedgerDamaged, Refusal
from ledger.format.codec import Event, event_hash, seal
from ledger.format.events import Entry
from ledger.plan.actions import Action, Approve, Expire, Finish, Start
from ledger.plan.lifecycle import ACTIVE, Plan, decide, is_always_allowed
from ledger.plan.plan_events import Story
from ledger.plan.streams import Stream, advance, fold
from ledger.store.outputs import OutputRow, insert_output, rows_table
from ledger.store.proof import ProvingReader
from ledger.store.reader import Reader
from ledger.store.written import HashOrBody

_INSERT_EVENT = "INSERT INTO events VALUES (?, ?, ?, CAST(? AS TEXT), CAST(? AS TEXT))"


class WriterMemory(Struct):
    """What a writer carries from one transaction to the next."""

    engine: str
    # Folds of runs in progress. The writer drops them when another process has appended.
    active: dict[str, Story] = {}
    # Features that the ledger requires of its writers, and this release does not know.
    missing_features: list[str] = []


class Transaction:
    """Rows wait here until they are read or committed, so that few calls carry them."""

    def __init__(
        self,
        db: sqlite3.Connection,
        reader: ProvingReader,
        head: tuple[int, bytes],
        now_ms: int,
        memory: WriterMemory,
    ) -> None:
        self.size, self.head = head
        self.now_ms = now_ms
        self.written: list[HashOrBody] = []
        self._db, self._reader = db, reader
        self._memory, self._active = memory, memory.active
        self._events: list[tuple[int, str, bytes, bytes, bytes | None]] = []
        self._outputs: list[OutputRow] = []
        self._started: list[tuple[int]] = []
        self._ended: list[tuple[int]] = []

    def read(self) -> Reader:
        """The ledger, with everything appended so far."""
        self.flush()
        return self._reader

    def flush(self) -> None:
        for statement, rows in (
            (_INSERT_EVENT, self._events),
            ("INSERT INTO running VALUES (?)", self._started),
            ("DELETE FROM running WHERE idx = ?", self._ended),
        ):
            if rows:
                self._db.executemany(statement, rows)
                rows.clear()
        for output in self._outputs:
            insert_output(self._db, output)
        self._outputs.clear()

    def require_known_features(self) -> None:
        if missing := self._memory.missing_features:
            raise Refusal(
                "newer_release",
                f"The ledger in {self._reader.home.path} needs features of a newer term-mcp "
                f"({', '.join(missing)[:200]}). Nothing was changed. This release can still read "
                "it; upgrade to write to it.",
            )

    def append(self, stream: str, seq: int, entries: Iterable[Entry]) -> list[Event]:
        """Add to a stream whose next `seq` the caller knows. Its rules are not checked."""
        self.require_known_features()
        return self._add(stream, seq, entries)

    def extend(self, name: str, entries: Iterable[Entry]) -> list[Event]:
        """Add to a short stream that is not a plan, or begin one. Plans go through `apply`."""
        state, checked = fold(Stream(name), self.read().stream(name)), list(entries)
        if state.has_unknown:
            raise Refusal(
                "newer_release",
                f"The stream {name} holds events from a newer term-mcp. Upgrade to add to it.",
            )
        first_seq = state.length
        for public, _ in checked:
            try:
                state = advance(state, replace(public, index=self.size, seq=state.length))
            except LedgerDamaged as fault:
                raise Refusal("not_allowed", f"Nothing was added to {name}: {fault}.") from fault
        return self.append(name, first_seq, checked)

    def delete_private(self, indexes: Iterable[int]) -> None:
        """Delete private bodies and their output. An erasure in this commit must list them."""
        self.flush()
        rows = [(index,) for index in indexes]
        self._db.executemany("UPDATE events SET private = NULL WHERE idx = ?", rows)
        self._db.executemany(f"DELETE FROM {rows_table(self._db)} WHERE idx = ?", rows)

    def delete_outputs(self, before_index: int) -> None:
        """A pruning in this commit must cover them."""
        self.flush()
        # Zeroing the freed pages would take as much room in the WAL, on a disk that may be full.
        self._db.execute("PRAGMA secure_delete = FAST")
        try:
            self._db.execute(f"DELETE FROM {rows_table(self._db)} WHERE idx < ?", (before_index,))
        finally:
            self._db.execute("PRAGMA secure_delete = ON")

    def _add(self, stream: str, seq: int, entries: Iterable[Entry]) -> list[Event]:
        events: list[Event] = []
        for entry in entries:
            event, public = seal(entry, self.size, self.now_ms, stream, seq + len(events))
            self.head = event_hash(self.head, public)
            self._events.append((self.size, stream, self.head, public, event.private))
            self.written += (self.head, event.public)
            self.size += 1
            events.append(event)
        return events

    def story(self, plan_id: str) -> Story:
        return self._active.get(plan_id) or self.read().story(plan_id)

    def apply(self, story: Story, command: Action) -> Story:
        """Decide on a story folded in this transaction. An expiry stands even if that refuses."""
        if isinstance(command, Approve | Start):
            last = story.events[-1].public.index
            if last < self.size - 1:
                self.flush()
                self._reader.require_no_later_event(story.plan.id, last)
        if story.plan.request and not isinstance(command, Expire):
            story = self.apply(story, Expire())
        before, engine = story.plan, self._memory.engine
        if self._memory.missing_features and not is_always_allowed(
            before, command, self.now_ms, engine
        ):
            self.require_known_features()
        entries = decide(before, command, self.now_ms, engine)
        story = story.then(self._add(before.id, before.length, entries))
        self._track_run(before, story)
        if not isinstance(command, Finish):
            return story
        streams = command.output.stdout.stored(), command.output.stderr.stored()
        if any(streams):
            self._outputs.append((self.size - 1, *streams))
        return Story(story.plan, story.events, command.output)

    def act(self, plan_id: str, command: Action) -> Story:
        return self.apply(self.story(plan_id), command)

    def _track_run(self, before: Plan, story: Story) -> None:
        plan = story.plan
        if plan.start is None:
            return
        if plan.status in ACTIVE:
            self._active[plan.id] = story
            if before.start is None:
                self._started.append((plan.start.index,))
        elif before.status in ACTIVE:
            self._active.pop(plan.id, None)
            self._ended.append((plan.start.index,))
