import os
import shutil
from itertools import count

import pytest

from ledger.store.writer import Writer
from ledger.upkeep import deletion
from projections.mirror.audit import audit
from projections.mirror.connection import snapshot
from projections.mirror.fleet import mirrored_ledgers
from projections.mirror.push import push, set_up
from tests import postgres
from tests.ledger import samples

ROLES = {"alice": "term_mcp_machine", "bob": "term_mcp_machine", "auditor": "term_mcp_auditor"}
_numbers = count()


@pytest.fixture(scope="package")
def server():
    if not postgres.programs():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(postgres.MISSING)
    with postgres.running_server(fsync="off") as running:
        set_up(running.url("postgres"))
        for name, group in ROLES.items():
            running.add_role(name, f"IN ROLE {group}")
        yield running


@pytest.fixture
def empty(server, home):
    """A database without the schema."""
    database = Database(server, f"mirror_{next(_numbers)}", home)
    with server.connect("postgres") as admin:
        admin.execute(f"CREATE DATABASE {database.name}")
    yield database
    with server.connect("postgres") as admin:
        admin.execute(f"DROP DATABASE {database.name} WITH (FORCE)")


@pytest.fixture
def mirror(empty):
    set_up(empty.url(postgres.ADMIN))
    return empty


class Database:
    def __init__(self, server, name, home):
        self.server, self.name, self._home = server, name, home

    def url(self, role="alice"):
        return self.server.url(self.name, role)

    def connect(self, role=postgres.ADMIN):
        return self.server.connect(self.name, role)

    def sql(self, statement, *values, role=postgres.ADMIN):
        with self.connect(role) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def push(self, home=None, role="alice", **options):
        return push(home or self._home, self.url(role), **options)

    def ledgers(self):
        with snapshot(self.url("auditor")) as connection:
            return mirrored_ledgers(connection)

    def reports(self):
        with snapshot(self.url("auditor")) as connection:
            return [audit(connection, ledger).report for ledger in mirrored_ledgers(connection)]

    def history(self):
        tables = ("events", "bodies", "checkpoints")
        return [self.sql(f"SELECT t::text FROM term_mcp.{name} t ORDER BY 1") for name in tables]


def record(home, command="ls", runs=1):
    """Six events a run, counting its session. Returns the last run's story."""
    with Writer(home) as writer:
        return writer.transact(
            lambda t: [samples.add_run(t, writer.id, command) for _ in range(runs)][-1]
        )


def erase(home, story):
    with Writer(home) as writer:
        writer.transact(lambda t: deletion.erase(t, story.plan.id, samples.PERSON))


def clone(home):
    return shutil.copytree(home, home.with_name("clone"))
