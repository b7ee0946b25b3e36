"""The tables of the ledger's database, which docs/format.md specifies."""

import sqlite3

_TABLES = ("events", "outputs", "nodes", "checkpoint", "running")
_TABLE_NAMES = "SELECT CAST(name AS BLOB) FROM sqlite_master WHERE type = 'table'"
_STATEMENTS = (
    """CREATE TABLE events (
        idx INTEGER PRIMARY KEY, stream TEXT NOT NULL, hash BLOB NOT NULL,
        public TEXT NOT NULL, private TEXT)""",
    "CREATE INDEX events_by_stream ON events (stream)",
    # Keyed by the index of the outcome. A run that printed nothing has no row.
    "CREATE TABLE outputs (idx INTEGER PRIMARY KEY, stdout BLOB NOT NULL, stderr BLOB NOT NULL)",
    """CREATE TABLE nodes (
        level INTEGER, position INTEGER, hash BLOB NOT NULL,
        PRIMARY KEY (level, position)) WITHOUT ROWID""",
    # One row: the newest checkpoint.
    "CREATE TABLE checkpoint (note TEXT NOT NULL)",
    # The starts that have no outcome yet, so that recovery need not scan the ledger.
    "CREATE TABLE running (idx INTEGER PRIMARY KEY)",
    # These stop accidents, not attackers. The first also stops INSERT OR REPLACE.
    """CREATE TRIGGER events_only_append BEFORE INSERT ON events
        WHEN NEW.idx IS NOT (SELECT coalesce(max(idx), -1) + 1 FROM events)
        BEGIN SELECT RAISE(ABORT, 'events can only be appended'); END""",
    """CREATE TRIGGER events_never_change BEFORE UPDATE ON events
        WHEN NEW.private IS NOT NULL OR (NEW.idx, NEW.stream, NEW.hash, NEW.public)
            IS NOT (OLD.idx, OLD.stream, OLD.hash, OLD.public)
        BEGIN SELECT RAISE(ABORT, 'events cannot be changed'); END""",
    """CREATE TRIGGER events_never_leave BEFORE DELETE ON events
        BEGIN SELECT RAISE(ABORT, 'events cannot be deleted'); END""",
)


def create_tables(db: sqlite3.Connection) -> None:
    for statement in _STATEMENTS:
        db.execute(statement)


def unknown_tables(db: sqlite3.Connection) -> list[str]:
    """Tables that a later release has added. SQLite and backup tools prefix their own."""
    names = (row[0].decode(errors="replace") for row in db.execute(_TABLE_NAMES))
    return [name for name in names if name not in _TABLES and not name.startswith(("sqlite_", "_"))]
