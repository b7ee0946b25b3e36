"""Reaching the mirror, and putting its failures into words. No message holds the URL."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ledger.errors import BadInput, Problem
from ledger.text import visible

try:
    import psycopg
except ImportError as error:
    raise BadInput(
        "The mirror needs psycopg, from the extra `postgres`. Install it with\n"
        f"  {shlex.quote(sys.executable)} -m pip install 'psycopg[binary]>=3.2,<4'\n"
        "or, under pipx, with\n"
        "  pipx inject term-mcp 'psycopg[binary]>=3.2,<4'"
    ) from error

SCHEMA_VERSION = 1
LOCK_WAIT_MS = 30_000
_OLDEST_SERVER = 140_000
_SCHEMA_LOCK = int.from_bytes(b"term-mcp", "big")
# With a stray @, / or ?, libpq takes part of the password for a host or port, and then quotes it.
_URL = re.compile(r"postgres(?:ql)?://(?:[^@/?]*@)?[^@]*")
_PORTS = re.compile("[0-9,]*")
# Without these, a peer that vanished would be waited for during hours.
_CLIENT_DEFAULTS = {
    "application_name": "term-mcp",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "tcp_user_timeout": "60000",
}
_SESSION = """
SET search_path = pg_catalog, pg_temp; SET jit = off; SET DateStyle = ISO;
SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3
"""
# Asked here and not in the schema, so that it holds for mirrors that an earlier release made.
_CAN_REWRITE = """
SELECT EXISTS (
    SELECT FROM pg_roles machine, pg_roles other
    WHERE machine.rolname = %s AND pg_has_role(machine.oid, other.oid, 'MEMBER') AND (
        other.rolsuper
        OR other.rolname IN ('pg_execute_server_program', 'pg_write_server_files')
        OR other.oid = (SELECT nspowner FROM pg_namespace WHERE nspname = 'term_mcp')
        OR term_mcp.can_rewrite(other.rolname)))
"""
# The wait is over, so the server no longer says whom it was for. A ledger's row is locked only by
# its own role, and a reader's lock holds up nothing but a change of the schema.
_LOCK_HOLDERS = """
SELECT pid, usename FROM pg_locks JOIN pg_stat_activity USING (pid)
LEFT JOIN pg_class ON pg_class.oid = relation
WHERE granted AND pid <> pg_backend_pid() AND datname = current_database()
    AND (locktype = 'advisory' OR relnamespace = to_regnamespace('term_mcp'))
GROUP BY pid, usename
ORDER BY bool_or(mode LIKE 'ShareRow%' OR mode LIKE '%ExclusiveLock' AND mode NOT LIKE 'Row%') DESC,
    bool_or(mode <> 'AccessShareLock') DESC, usename = session_user DESC
LIMIT 3
"""
_TRANSIENT = (
    psycopg.OperationalError,
    psycopg.errors.ReadOnlySqlTransaction,
    psycopg.errors.IdleInTransactionSessionTimeout,
)

Mirror = psycopg.Connection[tuple[Any, ...]]


class MirrorUnavailable(Problem):
    """It may answer later."""

    code = "mirror_unavailable"


def parse_url(url: str) -> dict[str, Any]:
    try:
        parts = psycopg.conninfo.conninfo_to_dict(url) if _URL.fullmatch(url) else None
    except (psycopg.Error, UnicodeError):
        parts = None
    # Raised out here, so that libpq's message, which quotes the URL, is not chained to it.
    if parts is None or not _PORTS.fullmatch(str(parts.get("port", ""))):
        raise BadInput(
            "The mirror's URL is malformed. Write postgresql://USER@HOST:PORT/DATABASE, and give "
            "the password in ~/.pgpass or PGPASSWORD. Inside a name or password in the URL, "
            "write @ / ? & % as %40 %2F %3F %26 %25."
        )
    return parts


@contextmanager
def connect(url: str, *, needs_role: str) -> Iterator[Mirror]:
    """Inside, every error of the database becomes a Problem."""
    timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "10")}
    options = {**_CLIENT_DEFAULTS, **timeout, **parse_url(url), "client_encoding": "UTF8"}
    try:
        with closing(psycopg.connect(autocommit=True, **options)) as mirror:
            mirror.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            mirror.execute(_SESSION)
            mirror.execute(f"SET lock_timeout = {LOCK_WAIT_MS}")
            try:
                yield mirror
            except psycopg.errors.LockNotAvailable:
                raise _locked(mirror) from None
    except psycopg.Error as error:
        # The rest of a server's message may quote a row, and so a private body.
        cause = " ".join((error.diag.message_primary or str(error)).split()).rstrip(".")
        if isinstance(error, _TRANSIENT):
            raise MirrorUnavailable(
                f"Cannot use the mirror: {cause}. Check the URL, the password and the server."
            ) from None
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            raise BadInput(
                f"The mirror refused this role: {cause}. This command needs {needs_role}."
            ) from None
        raise Problem(f"The mirror refused: {cause}. Tell its administrator.") from None


def _locked(mirror: Mirror) -> MirrorUnavailable:
    mirror.rollback()
    rows = mirror.execute(_LOCK_HOLDERS).fetchall()
    holders = ", ".join(f"server process {pid} of role {visible(str(role))}" for pid, role in rows)
    return MirrorUnavailable(
        f"A lock in the mirror was not freed in {LOCK_WAIT_MS / 1000:g} s. "
        + (
            f"Holding locks, the likeliest first: {holders}. Let it finish, or end it with "
            f"`SELECT pg_terminate_backend({rows[0][0]})`, then try again."
            if rows
            else "Its holder has gone since, so try again."
        )
    )


def create_schema(mirror: Mirror) -> bool:
    """False if it was there already."""
    if _has_schema(mirror):
        return False
    encoding = mirror.info.parameter_status("server_encoding")
    if mirror.info.server_version < _OLDEST_SERVER or encoding != "UTF8":
        raise BadInput(
            "The mirror needs PostgreSQL 14 or later, and a database made with ENCODING 'UTF8'."
        )
    try:
        with mirror.transaction():
            mirror.execute("SELECT pg_advisory_xact_lock(%s)", (_SCHEMA_LOCK,))
            if _has_schema(mirror):
                return False
            for name in ("schema.sql", "upgrade.sql"):
                mirror.execute(Path(__file__).with_name(name).read_bytes())
    except psycopg.errors.InsufficientPrivilege:
        raise BadInput(
            "This database holds no mirror, and this role may not create one. Check the URL, or "
            "have the administrator run `term-mcp ledger push URL --schema-only`."
        ) from None
    return True


def upgrade_schema(mirror: Mirror) -> None:
    if not is_upgraded(mirror):
        with mirror.transaction():
            mirror.execute(Path(__file__).with_name("upgrade.sql").read_bytes())


def is_upgraded(mirror: Mirror) -> bool:
    query = "SELECT obj_description('term_mcp'::regnamespace, 'pg_namespace') LIKE 'Erases any%%'"
    return bool(one_row(mirror, query)[0])


def can_rewrite(mirror: Mirror, role: str) -> bool:
    """Whether a role could change the mirror's history, itself or as any role it can become."""
    return bool(one_row(mirror, _CAN_REWRITE, role)[0])


@contextmanager
def snapshot(url: str) -> Iterator[Mirror]:
    """One read-only state of the mirror, whatever is pushed meanwhile."""
    with connect(url, needs_role="a member of term_mcp_auditor") as mirror:
        if not _has_schema(mirror):
            raise BadInput(
                "This database holds no mirror. Check the URL; `term-mcp ledger push` creates one."
            )
        # Every query has an index, and the statistics that would choose it lag behind pushes.
        mirror.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET enable_seqscan = off")
        yield mirror


def one_row(mirror: Mirror, statement: str, *values: object) -> tuple[Any, ...]:
    return mirror.execute(statement, values).fetchall()[0]


def _has_schema(mirror: Mirror) -> bool:
    if not one_row(mirror, "SELECT count(*) FROM pg_namespace WHERE nspname = 'term_mcp'")[0]:
        return False
    if (version := one_row(mirror, "SELECT term_mcp.version()")[0]) != SCHEMA_VERSION:
        raise BadInput(f"The mirror has schema version {version}. Upgrade term-mcp to use it.")
    return True
