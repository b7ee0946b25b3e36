"""The tables of the ledger's database, which docs/format.md specifies."""

import sqlite3

_TABLES = (
    "events", "outputs", "nodes", "checkpoint", "running", "output_rows", "output_parts", "pieces",
)  # fmt: skip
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
_WHOLE_STREAM = """CASE typeof({0}) WHEN 'integer' THEN (
    SELECT CASE count(*) WHEN 1 THEN data ELSE CAST(group_concat(data, '') AS BLOB) END FROM (
        SELECT data FROM output_parts JOIN pieces ON id = piece
        WHERE idx = output_rows.idx AND stream = '{0}' ORDER BY position)
    ) ELSE {0} END"""
# The first large output turns `outputs` into a view. It reads, inserts and deletes as the table
# did, so a program that knows only the table, such as release 0.1.0, still erases all of an output.
_PIECE_STATEMENTS = (
    # Without this, SQLite would point the views that a user has added at the renamed table.
    "PRAGMA legacy_alter_table = ON",
    "ALTER TABLE outputs RENAME TO output_rows",
    "PRAGMA legacy_alter_table = OFF",
    "CREATE TABLE pieces (id INTEGER PRIMARY KEY, digest BLOB NOT NULL, data BLOB NOT NULL)",
    "CREATE INDEX pieces_by_digest ON pieces (digest)",
    """CREATE TABLE output_parts (
        idx INTEGER, stream TEXT, position INTEGER, piece INTEGER NOT NULL,
        PRIMARY KEY (idx, stream, position)) WITHOUT ROWID""",
    "CREATE INDEX output_parts_by_piece ON output_parts (piece)",
    f"""CREATE VIEW outputs (idx, stdout, stderr) AS
        SELECT idx, {_WHOLE_STREAM.format("stdout")}, {_WHOLE_STREAM.format("stderr")}
        FROM output_rows""",
    """CREATE TRIGGER outputs_insert INSTEAD OF INSERT ON outputs
        BEGIN INSERT INTO output_rows VALUES (NEW.idx, NEW.stdout, NEW.stderr); END""",
    """CREATE TRIGGER outputs_delete INSTEAD OF DELETE ON outputs
        BEGIN DELETE FROM output_rows WHERE idx = OLD.idx; END""",
    """CREATE TRIGGER parts_leave_with_their_output AFTER DELETE ON output_rows
        BEGIN DELETE FROM output_parts WHERE idx = OLD.idx; END""",
    """CREATE TRIGGER pieces_leave_with_their_last_part AFTER DELETE ON output_parts
        WHEN NOT EXISTS (SELECT 1 FROM output_parts WHERE piece = OLD.piece)
        BEGIN DELETE FROM pieces WHERE id = OLD.piece; END""",
)


def create_tables(db: sqlite3.Connection) -> None:
    for statement in _STATEMENTS:
        db.execute(statement)


def add_piece_tables(db: sqlite3.Connection) -> None:
    for statement in _PIECE_STATEMENTS:
        db.execute(statement)


def has_piece_tables(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'pieces'").fetchall())


def unknown_tables(db: sqlite3.Connection) -> list[str]:
    """Tables that a later release has added. SQLite and backup tools prefix their own."""
    names = (row[0].decode(errors="replace") for row in db.execute(_TABLE_NAMES))
    return [name for name in names if name not in _TABLES and not name.startswith(("sqlite_", "_"))]
