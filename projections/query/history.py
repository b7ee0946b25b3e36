"""Questions about past and present plans. The index narrows them; the ledger answers them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ledger.engine import grants, sessions
from ledger.errors import BadInput, NotFound
from ledger.format.events import (
    ChangeObserved,
    ConnectionGranted,
    GrantEvent,
    IntentStated,
    PrefixGranted,
)
from ledger.plan.plan_events import Story
from ledger.store.reader import Reader
from ledger.text import storable
from projections.display.amounts import Progress
from projections.display.status import iso_time
from projections.query import index
from projections.query.filters import Filters, mentions

_PAGE_PLANS = 2000
_FIRST_PAGE_PLANS = 128
_RECENT_ROWS = 1000
_MOST_SESSIONS = 50
_ID_PREFIX = re.compile("[0-9a-f-]{1,36}")
# Sorts after every character of an id.
_AFTER_IDS = "g"


class Grant(Struct, frozen=True):
    created: GrantEvent
    actor: str
    # The plan whose approval was remembered.
    story: Story

    def summary(self) -> dict[str, str]:
        # The plan may have been revised since.
        story, prefix, wider = self.story.before(self.created.index), None, ""
        if isinstance(self.created, PrefixGranted):
            prefix = grants.prefix_of(self.created, story)
            wider = f"{prefix.text} …" if prefix else ""
        elif isinstance(self.created, ConnectionGranted):
            question = story.private(story.question(self.created.approval_id))
            wider = f"(any connection to {question.subject})" if question else ""
        draft = story.private(story.plan.terms)
        if draft and wider:
            draft = replace(draft, command=wider, cwd=draft.workspace)
        return {
            "grant_id": self.created.stream,
            "plan_id": self.created.plan_id,
            "command": draft.command if draft else "(erased)",
            "prefix": prefix.text if prefix else "",
            "cwd": draft.cwd if draft else "(erased)",
            "actor": self.actor,
            "channel": self.created.channel,
            "created_at": iso_time(self.created.at_ms),
            "expires_at": iso_time(self.created.expires_at_ms),
        }


class History:
    """Blocks while the index catches up: from an event loop, use it in a thread."""

    def __init__(self, reader: Reader, progress: Progress | None = None) -> None:
        self.reader = reader
        self._progress = progress

    def plans(
        self,
        filters: Filters,
        *,
        newest_first: bool = False,
        beyond_index: int | None = None,
        only_writes: bool = False,
    ) -> Iterator[Story]:
        """Lazily, by the index of each plan's first event; `beyond_index` resumes after one."""
        if filters.plan:
            names = self._plan_ids(filters.plan, most=None)
            stories = sorted(map(self.reader.story, names), key=_first_index, reverse=newest_first)
            sign = -1 if newest_first else 1
            for story in filter(filters.matches, stories):
                if beyond_index is None or sign * (_first_index(story) - beyond_index) > 0:
                    yield story
            return
        where, values = _conditions(filters)
        where += " AND changed_index" * bool(only_writes or filters.path)
        where += " AND connected" * bool(filters.host)
        where += " AND status IN ('pending_approval', 'running', 'paused')" * filters.awaiting
        after, order = ("<", "DESC") if newest_first else (">", "ASC")
        position = beyond_index if beyond_index is not None else (1 << 62) if newest_first else -1
        limit = _FIRST_PAGE_PLANS
        while True:
            rows = self._query(
                f"SELECT first_index, id, revised FROM plans WHERE first_index {after} ? "
                f"{where} ORDER BY first_index {order} LIMIT {limit}",
                (position, *values),
            )
            for first, name, is_revised in rows:
                # A plan's intent and draft are neighbours: most plans need not be folded whole.
                pattern = not is_revised and filters.grep
                if pattern and not mentions(self.reader.events(first, first + 2), pattern):
                    continue
                if filters.matches(story := self.reader.story(name)):
                    yield story
            if len(rows) < limit:
                return
            position, limit = rows[-1][0], _PAGE_PLANS

    def plans_changing_after(self, event_index: int, filters: Filters) -> Iterator[Story]:
        """Those whose changes were recorded after that event, the last first."""
        where, values = _conditions(filters)
        rows = self._query(
            f"SELECT id FROM plans INDEXED BY plans_by_change WHERE changed_index > 0 "
            f"AND changed_index > ? {where} ORDER BY changed_index DESC",
            (event_index, *values),
        )
        return filter(filters.matches, (self.reader.story(name) for (name,) in rows))

    def observed_changes(self, filters: Filters) -> Iterator[str]:
        """The streams of edits and outside changes, newest first, narrowed by time and place."""
        where, values = _conditions(replace(filters, statuses=()))
        position, limit = (1 << 62, 0), _FIRST_PAGE_PLANS
        while True:
            rows = self._query(
                f"SELECT at_ms, first_index, id FROM observed WHERE (at_ms, first_index) < (?, ?) "
                f"{where} ORDER BY at_ms DESC, first_index DESC LIMIT {limit}",
                (*position, *values),
            )
            yield from (row[2] for row in rows)
            if len(rows) < limit:
                return
            position, limit = rows[-1][:2], _PAGE_PLANS

    def count(self, filters: Filters, *, with_observed: bool = False) -> int:
        """By the index alone, so of the filters only time, workspace, session and status apply."""
        rows, values = _indexed(filters, with_observed)
        return int(self._query(f"SELECT count(*) FROM ({rows})", values)[0][0])

    def sessions(self, filters: Filters) -> list[tuple[str, int]]:
        """Those with the most recent plans or edits, and how many of these each has."""
        rows, values = _indexed(filters, with_observed=True)
        return self._query(
            f"SELECT session_id, count(*) FROM ({rows}) WHERE session_id != '' "
            f"GROUP BY session_id ORDER BY max(at_ms) DESC LIMIT {_MOST_SESSIONS}",
            values,
        )

    def workspaces(self, filters: Filters) -> list[str]:
        return sorted(self._workspaces_in(*_indexed(filters, with_observed=True)))

    def recent_workspaces(self) -> list[str]:
        """Those of the newest plans and edits, last used first. A long ledger costs no more."""
        newest = (
            f"SELECT * FROM (SELECT session_id, at_ms, workspace FROM {table} "
            f"ORDER BY first_index DESC LIMIT {_RECENT_ROWS})"
            for table in ("plans", "observed")
        )
        return self._workspaces_in(" UNION ALL ".join(newest), ())

    def _workspaces_in(self, rows: str, values: tuple[object, ...]) -> list[str]:
        """The index holds no path, so each is read from one of its sessions."""
        found = self._query(
            f"SELECT max(session_id) FROM ({rows}) GROUP BY workspace ORDER BY max(at_ms) DESC",
            values,
        )
        paths = (sessions.workspace_of(self.reader, name) for (name,) in found)
        return list(dict.fromkeys(filter(None, paths)))

    def workspace_around(self, folder: Path) -> Path:
        """The nearest folder at or above this one that is on record as a workspace, else itself."""
        folders = {index.workspace_key(storable(str(f))): f for f in (folder, *folder.parents)}
        known = "SELECT workspace FROM activity UNION SELECT workspace FROM observed"
        keys = {key for (key,) in self._query(known, ())}
        return next((found for key, found in folders.items() if key in keys), folder)

    def queue(self, now_ms: int) -> list[Story]:
        """The plans that wait for an answer, oldest first."""
        pending = self.plans(Filters(awaiting=True))
        return [story for story in pending if not story.plan.is_overdue(now_ms)]

    def with_deadline(self) -> list[Story]:
        """The plans that expire unless they are answered or started."""
        found = self.plans(Filters(statuses=("pending_approval", "approved", "running", "paused")))
        return [story for story in found if story.plan.deadline_ms is not None]

    def overdue(self, now_ms: int) -> list[Story]:
        """The plans whose expiry nobody has recorded yet."""
        return [story for story in self.with_deadline() if story.plan.is_overdue(now_ms)]

    def grants(self, now_ms: int) -> list[Grant]:
        found = []
        for (name,) in self._query("SELECT id FROM grants WHERE expires_at_ms > ?", (now_ms,)):
            if standing := grants.standing(self.reader.stream(name)):
                found.append(Grant(*standing, self.reader.story(standing[0].plan_id)))
        return sorted(found, key=lambda grant: grant.created.index)

    def activity(self, since_ms: int, workspace: str | None = None) -> list[tuple[int, str, int]]:
        """For each hour and status: when the hour began, the status, the plans asked for in it."""
        where, values = _conditions(Filters(workspace=workspace))
        return self._query(
            f"SELECT hour * {index.HOUR_MS}, status, sum(plans) FROM activity "
            f"WHERE hour >= ? AND plans {where} GROUP BY hour, status ORDER BY hour, status",
            (since_ms // index.HOUR_MS, *values),
        )

    def find_plan(self, prefix: str) -> Story:
        """By the beginning of its id, or of the id of one of its approvals."""
        names = self._plan_ids(prefix, most=2) or list({p for p, _ in self._approvals(prefix)})
        hint = "`term-mcp ledger replay` lists the plans."
        return self.reader.story(_only(names, "plan", prefix, hint))

    def find_entry(self, prefix: str) -> str:
        """The stream of a plan, an edit or an outside change, by the beginning of its id."""
        names = self._plan_ids(prefix, most=2, first=(IntentStated, ChangeObserved))
        hint = "`term-mcp log` lists them."
        if not _ID_PREFIX.fullmatch(prefix):
            hint += " Name a file with --path, or a time with --since."
        return _only(names, "entry", prefix, hint)

    def find_approval(self, prefix: str) -> tuple[str, str]:
        """The plan's id and the approval's."""
        plan_ids = {approval_id: plan_id for plan_id, approval_id in self._approvals(prefix)}
        hint = "`term-mcp approvals` lists those that wait"
        if not plan_ids and self._plan_ids(prefix, most=1):
            hint = f"That is a plan's id, which could cover a version you have not seen. {hint}."
        else:
            hint += f" in {self.reader.home.path}; the server may have another TERM_MCP_HOME."
        approval_id = _only(list(plan_ids), "approval", prefix, hint)
        return plan_ids[approval_id], approval_id

    def find_grant(self, prefix: str) -> str:
        rows = self._query("SELECT id FROM grants WHERE id >= ? AND id < ? LIMIT 2", _span(prefix))
        return _only([row[0] for row in rows], "grant", prefix, "`term-mcp grants` lists them.")

    def _approvals(self, prefix: str) -> list[tuple[str, str]]:
        statement = "SELECT plan_id, id FROM approvals WHERE id >= ? AND id < ? LIMIT 2"
        return self._query(statement, _span(prefix))

    def _plan_ids(
        self, prefix: str, most: int | None, first: tuple[type, ...] = (IntentStated,)
    ) -> list[str]:
        statement = "SELECT DISTINCT stream FROM events WHERE stream >= ? AND stream < ?"
        names = []
        for (stream,) in self.reader.db.execute(statement, _span(prefix)):
            if isinstance(self.reader.stream(stream.decode(), limit=1)[0].public, first):
                names.append(stream.decode())
            if len(names) == most:
                break
        return names

    def _query(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        return index.query(self.reader, statement, values, self._progress)


def _first_index(story: Story) -> int:
    return story.events[0].public.index


def _span(prefix: str) -> tuple[str, str]:
    prefix = prefix.strip().lower()
    return (prefix, prefix + _AFTER_IDS) if _ID_PREFIX.fullmatch(prefix) else ("", "")


def _only(names: list[str], what: str, prefix: str, hint: str) -> str:
    if not names:
        raise NotFound(f"No {what} has an id that begins {prefix[:80]!r}. {hint}")
    if len(names) > 1:
        raise BadInput(f"More than one {what} has an id that begins {prefix!r}. Give more of it.")
    return names[0]


def _indexed(filters: Filters, with_observed: bool) -> tuple[str, tuple[object, ...]]:
    """A query for the plans that the index selects, and also the edits and outside changes."""
    where, values = _conditions(filters)
    tables = ("plans", "observed") if with_observed else ("plans",)
    parts = (
        f"SELECT session_id, at_ms, workspace FROM {table} WHERE 1 {where}" for table in tables
    )
    return " UNION ALL ".join(parts), tuple(values) * len(tables)


def _conditions(filters: Filters) -> tuple[str, list[object]]:
    tests: list[tuple[str, tuple[object, ...]]] = []
    if filters.since_ms is not None:
        tests.append(("at_ms >= ?", (filters.since_ms,)))
    if filters.until_ms is not None:
        tests.append(("at_ms < ?", (filters.until_ms,)))
    if filters.workspace:
        tests.append(("workspace = ?", (index.workspace_key(storable(filters.workspace)),)))
    if filters.session and len(filters.session) == 36:
        tests.append(("session_id = ?", _span(filters.session)[:1]))
    elif filters.session:
        tests.append(("session_id >= ? AND session_id < ?", _span(filters.session)))
    if filters.statuses:
        tests.append((f"status IN ({', '.join('?' * len(filters.statuses))})", filters.statuses))
    return "".join(f" AND {test}" for test, _ in tests), [v for _, values in tests for v in values]
