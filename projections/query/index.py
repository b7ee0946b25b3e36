"""The disposable database that finds plans, approvals and grants without scanning the ledger.

It holds ids, times and statuses, and no private text, so erasure has nothing to remove from it.
Its position commits with its rows. Whatever it points to is then folded from the ledger itself.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from blake3 import blake3

from ledger.format import events as e
from ledger.format.codec import TYPES, Event, decode_private
from ledger.plan.lifecycle import Plan, evolve
from ledger.plan.streams import begins_plan, is_never_in_plans
from ledger.store.home import FileLock
from ledger.store.reader import Reader, storage_problem
from projections.display.amounts import Progress
from projections.display.status import shown_status

_LAYOUT = 3
# A release that knows other types or features folds the same events to other rows.
SCHEMA_VERSION = int.from_bytes(
    blake3(repr((_LAYOUT, sorted(TYPES), sorted(e.FEATURES))).encode()).digest(length=3), "big"
)
HOUR_MS = 3_600_000
_BATCH_EVENTS = 50_000
_SCHEMA = f"""
BEGIN;
CREATE TABLE position (size INTEGER, head BLOB);
INSERT INTO position VALUES (0, NULL);
CREATE TABLE plans (
    first_index INTEGER PRIMARY KEY, id TEXT, session_id TEXT, at_ms INTEGER, workspace INTEGER,
    status TEXT, revised INTEGER, changed_index INTEGER, connected INTEGER);
CREATE INDEX plans_by_session ON plans (session_id);
CREATE INDEX plans_by_status ON plans (status);
CREATE INDEX plans_by_change ON plans (changed_index) WHERE changed_index > 0;
CREATE TABLE observed (
    first_index INTEGER PRIMARY KEY, id TEXT, session_id TEXT, at_ms INTEGER, workspace INTEGER);
CREATE INDEX observed_by_time ON observed (at_ms);
CREATE TABLE approvals (id TEXT PRIMARY KEY, plan_id TEXT) WITHOUT ROWID;
CREATE TABLE grants (id TEXT PRIMARY KEY, expires_at_ms INTEGER) WITHOUT ROWID;
CREATE TABLE activity (
    hour INTEGER, workspace INTEGER, status TEXT, plans INTEGER,
    PRIMARY KEY (hour, workspace, status)) WITHOUT ROWID;
CREATE TRIGGER plan_added AFTER INSERT ON plans BEGIN
    INSERT INTO activity VALUES (NEW.at_ms / {HOUR_MS}, NEW.workspace, NEW.status, 1)
    ON CONFLICT (hour, workspace, status) DO UPDATE SET plans = plans + 1;
END;
CREATE TRIGGER plan_removed AFTER DELETE ON plans BEGIN
    UPDATE activity SET plans = plans - 1
    WHERE (hour, workspace, status) = (OLD.at_ms / {HOUR_MS}, OLD.workspace, OLD.status);
END;
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


def workspace_key(stored_path: str) -> int:
    return int.from_bytes(blake3(stored_path.encode()).digest(length=7), "big")


def query(
    reader: Reader, statement: str, values: tuple[object, ...], progress: Progress | None = None
) -> list[tuple[object, ...]]:
    """Catch up with the ledger, then answer. A damaged or outdated file is built again."""
    try:
        with _location(reader) as path:
            with suppress(sqlite3.DatabaseError):
                return _answer(path, reader, statement, values, progress)
            _remove(path)
            # Memory serves where the disk is full.
            with suppress(sqlite3.OperationalError):
                return _answer(path, reader, statement, values, progress)
            return _answer(None, reader, statement, values, progress)
    except (sqlite3.Error, OSError) as error:
        raise storage_problem(reader.home, error) from error


def rebuild(reader: Reader, progress: Progress | None = None) -> int:
    """Returns the number of plans."""
    with _location(reader) as path:
        _remove(path)
    return int(str(query(reader, "SELECT count(*) FROM plans", (), progress)[0][0]))


@contextmanager
def _location(reader: Reader) -> Iterator[Path | None]:
    home = reader.home
    if not (home.database.exists() and os.access(home.path, os.W_OK)):
        yield None
        return
    with closing(FileLock(home.path / "projections.lock")) as lock, lock:
        yield home.projections


def _remove(path: Path | None) -> None:
    if path:
        path.unlink(missing_ok=True)
        Path(f"{path}-journal").unlink(missing_ok=True)


def _answer(
    path: Path | None,
    reader: Reader,
    statement: str,
    values: tuple[object, ...],
    progress: Progress | None,
) -> list[tuple[object, ...]]:
    if path and not path.exists():
        _remove(path)
        path.touch(mode=0o600)
    with closing(sqlite3.connect(path or ":memory:")) as db, reader.snapshot():
        if db.execute("PRAGMA user_version").fetchone()[0] != SCHEMA_VERSION:
            db.executescript(_SCHEMA)
        done, head = db.execute("SELECT size, head FROM position").fetchone()
        size = reader.size()
        if reader.hash_at(done - 1) != head:
            raise sqlite3.DatabaseError("built from another ledger")
        for start in range(done, size, _BATCH_EVENTS):
            end = min(size, start + _BATCH_EVENTS)
            with db:
                _catch_up(db, reader, start, end)
                db.execute("UPDATE position SET size = ?, head = ?", (end, reader.hash_at(end - 1)))
            if progress:
                progress(end - done, size - done)
        return db.execute(statement, values).fetchall()


def _catch_up(db: sqlite3.Connection, reader: Reader, start: int, end: int) -> None:
    plans: dict[str, Plan] = {}
    firsts: dict[str, e.IntentStated] = {}
    workspaces: dict[str, int] = {}
    manifests: dict[str, int] = {}
    connected: set[str] = set()
    for event in reader.events(start, end):
        public = event.public
        name = public.stream
        if isinstance(public, e.GrantEvent | e.GrantRevoked):
            expires_at_ms = public.expires_at_ms if isinstance(public, e.GrantEvent) else 0
            db.execute("REPLACE INTO grants VALUES (?, ?)", (name, expires_at_ms))
            continue
        _index_observed(db, event)
        if is_never_in_plans(public):
            continue
        earlier = [] if name in plans or public.seq == 0 else _plan_so_far(reader, public)
        for step in (*earlier, event):
            public = step.public
            if isinstance(public, e.IntentStated) and begins_plan(public):
                plans[name], firsts[name] = Plan(name), public
            if name not in plans:
                break
            plans[name] = evolve(plans[name], public)
            if isinstance(public, e.PlanDrafted) and step.private is not None:
                workspaces[name] = workspace_key(decode_private(public, step.private).workspace)
            elif isinstance(public, e.FilesChanged):
                manifests[name] = public.index
            elif isinstance(public, e.ConnectionAllowed) or (
                isinstance(public, e.RunFinished) and public.connections
            ):
                connected.add(name)
            elif isinstance(public, e.ApprovalRequested | e.QuestionAsked):
                db.execute("REPLACE INTO approvals VALUES (?, ?)", (public.approval_id, name))
    seen_before = [(first.index,) for first in firsts.values() if first.index < start]
    db.executemany("DELETE FROM plans WHERE first_index = ?", seen_before)
    db.executemany(
        "INSERT INTO plans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            (
                *_row(plan, firsts[name], workspaces.get(name, 0), manifests.get(name, 0)),
                name in connected,
            )
            for name, plan in plans.items()
        ),
    )


def _index_observed(db: sqlite3.Connection, event: Event) -> None:
    """An erased change has the workspace 0, as an erased plan has, whenever it was indexed."""
    public, private = event.public, event.private
    if isinstance(public, e.ChangeObserved):
        workspace = workspace_key(decode_private(public, private).workspace) if private else 0
        row = (public.index, public.stream, public.session_id, public.happened_at_ms, workspace)
        db.execute("INSERT INTO observed VALUES (?, ?, ?, ?, ?)", row)
    elif isinstance(public, e.PlanErased):
        erased = [(index,) for index in public.indexes]
        db.executemany("UPDATE observed SET workspace = 0 WHERE first_index = ?", erased)


def _plan_so_far(reader: Reader, public: e.Public[Any]) -> list[Event]:
    """Empty where the stream is not a plan's."""
    is_plan = begins_plan(reader.stream(public.stream, limit=1)[0].public)
    return reader.stream(public.stream, limit=public.seq) if is_plan else []


def _row(
    plan: Plan, first: e.IntentStated, workspace: int, manifest_index: int
) -> tuple[object, ...]:
    assert plan.intent
    # A run of 0.1.0 counted its changes, but has no manifest.
    counted = (
        plan.end.index if isinstance(plan.end, e.RunFinished) and plan.end.files_changed else 0
    )
    place = (first.index, plan.id, plan.intent.session_id, first.at_ms, workspace)
    return (*place, shown_status(plan), plan.version > 1, manifest_index or counted)
