"""One commit in the making: fold, decide and append, all under the write lock."""

from collections.abc import Iterable
from functools import cache

from ledger.format.codec import Event, event_hash, seal
from ledger.format.events import Entry
from ledger.plan.actions import Action, Expire, Finish
from ledger.plan.lifecycle import ACTIVE, Plan, decide
from ledger.plan.plan_events import Story
from ledger.store.reader import Reader

_COLUMNS = 5
# Within the 999 variables that older SQLite allows a statement.
_ROWS_PER_INSERT = 160


class Transaction:
    """Rows wait here until they are read or committed, so that few statements carry them."""

    def __init__(
        self, reader: Reader, size: int, head: bytes, now_ms: int, active: dict[str, Story]
    ) -> None:
        self.size = size
        self.head = head
        self.now_ms = now_ms
        self.hashes: list[bytes] = []
        self._reader = reader
        # Folds of runs in progress. The writer drops them when another process has appended.
        self._active = active
        self._events: list[object] = []
        self._outputs: list[tuple[int, bytes, bytes]] = []
        self._started: list[tuple[int]] = []
        self._ended: list[tuple[int]] = []

    def read(self) -> Reader:
        """The ledger, with everything appended so far."""
        db, values, step = self._reader.db, self._events, _ROWS_PER_INSERT * _COLUMNS
        for start in range(0, len(values), step):
            part = values[start : start + step]
            db.execute(_insert_events(len(part) // _COLUMNS), part)
        values.clear()
        for statement, rows in (
            ("INSERT INTO outputs VALUES (?, ?, ?)", self._outputs),
            ("INSERT INTO running VALUES (?)", self._started),
            ("DELETE FROM running WHERE idx = ?", self._ended),
        ):
            if rows:
                db.executemany(statement, rows)
                rows.clear()
        return self._reader

    def append(self, stream: str, seq: int, entries: Iterable[Entry]) -> list[Event]:
        """Add to a stream whose next `seq` the caller has folded. Plans go through `apply`."""
        events: list[Event] = []
        for entry in entries:
            event, public = seal(entry, self.size, self.now_ms, stream, seq + len(events))
            self.head = event_hash(self.head, public)
            self._events += (self.size, stream, self.head, public, event.private)
            self.hashes.append(self.head)
            self.size += 1
            events.append(event)
        return events

    def story(self, plan_id: str) -> Story:
        return self._active.get(plan_id) or self.read().story(plan_id)

    def apply(self, story: Story, command: Action) -> Story:
        """Decide on a story folded in this transaction. An expiry stands even if that refuses."""
        if story.plan.request and not isinstance(command, Expire):
            story = self.apply(story, Expire())
        before = story.plan
        story = story.then(
            self.append(before.id, before.length, decide(before, command, self.now_ms))
        )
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


@cache
def _insert_events(rows: int) -> str:
    row = "(?, ?, ?, CAST(? AS TEXT), CAST(? AS TEXT))"
    return f"INSERT INTO events VALUES {', '.join([row] * rows)}"
