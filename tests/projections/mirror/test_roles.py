"""What the database itself denies a role that sends its own SQL."""

import json

import psycopg
import pytest

from ledger.errors import Problem
from projections.mirror.push import set_up
from tests.postgres import ADMIN
from tests.projections.mirror.conftest import erase, record

TABLES = {"ledgers": "size", "events": "idx", "bodies": "idx", "checkpoints": "size"}
TABLES["forks"] = "held_note"
EVENT = "INSERT INTO term_mcp.events VALUES (%s, %s, sha256(''), %s)"
BODY = "INSERT INTO term_mcp.bodies VALUES (%s, %s, '{}')"
CHECKPOINT = "SELECT term_mcp.add_checkpoint(%s, %s)"
JUNK = '{"type":"junk","stream":"junk"}'


@pytest.fixture
def story(home):
    record(home)
    return record(home, "echo hunter2")


@pytest.fixture
def ledger(mirror, story):
    """Alice's, with 13 events and their private bodies."""
    mirror.push(with_private=True)
    return mirror.ledgers()[0]


def assert_refused(mirror, role, *statements, error=psycopg.errors.RaiseException):
    before = mirror.history()
    with mirror.connect(role) as connection:
        for statement, *values in statements:
            with pytest.raises(error):
                connection.execute(statement, values or None)
    assert mirror.history() == before


def announce(mirror, ledger, size):
    mirror.sql(CHECKPOINT, ledger.id, f"{ledger.origin}\n{size}\nunsigned\n", role="alice")


def append(mirror, ledger, index, **public):
    mirror.sql(EVENT, ledger.id, index, json.dumps(public), role="alice")


@pytest.mark.parametrize("role", ["alice", "auditor"])
def test_nobody_changes_or_deletes_history(mirror, ledger, role):
    attempts = ["DROP SCHEMA term_mcp CASCADE", "CREATE TABLE term_mcp.mine ()"]
    attempts += ["SET session_replication_role = replica", "SET SESSION AUTHORIZATION bob"]
    attempts += ["CALL term_mcp.set_up_roles()", "INSERT INTO term_mcp.ledgers (key) VALUES ('')"]
    for name, column in TABLES.items():
        attempts += [
            f"UPDATE term_mcp.{name} SET {column} = DEFAULT",
            f"DELETE FROM term_mcp.{name}",
            f"TRUNCATE term_mcp.{name}",
            f"ALTER TABLE term_mcp.{name} DISABLE TRIGGER USER",
            f"DROP TABLE term_mcp.{name}",
        ]
    attempts.append(
        "CREATE TEMP TABLE fake (ledger uuid, idx bigint); CREATE TRIGGER t AFTER INSERT ON fake "
        "REFERENCING NEW TABLE AS added EXECUTE FUNCTION term_mcp.admit_events()"
    )
    assert_refused(mirror, role, *zip(attempts), error=psycopg.errors.InsufficientPrivilege)


def test_a_machine_reads_no_table_and_an_auditor_writes_none(mirror, ledger):
    denied = psycopg.errors.InsufficientPrivilege
    reads = [(f"SELECT count(*) FROM term_mcp.{name}",) for name in (*TABLES, "runs")]
    assert_refused(mirror, "bob", *reads, ("SELECT term_mcp.own(%s)", ledger.id), error=denied)
    writes = [(EVENT, ledger.id, 13, JUNK), (BODY, ledger.id, 13), (CHECKPOINT, ledger.id, "")]
    writes.append(("SELECT term_mcp.open_ledger(%s)", ledger.key))
    assert_refused(mirror, "auditor", *writes, error=denied)


def test_a_machine_cannot_touch_anothers_ledger_even_with_its_id_and_key(mirror, ledger):
    announce(mirror, ledger, 20)
    append(mirror, ledger, 13, type="junk", stream="junk")
    assert_refused(
        mirror,
        "bob",
        (EVENT, ledger.id, 14, JUNK),
        (BODY, ledger.id, 13),
        (CHECKPOINT, ledger.id, f"{ledger.origin}\n99\n"),
        ("SELECT term_mcp.add_fork(%s, '', '')", ledger.id),
        ("SELECT term_mcp.open_ledger(%s)", ledger.key),
    )
    with pytest.raises(Problem, match="another role"):
        mirror.push(role="bob")


def test_a_machine_can_only_extend_its_own_ledger(mirror, ledger):
    assert_refused(
        mirror,
        "alice",
        (EVENT, ledger.id, 13, JUNK),
        (CHECKPOINT, ledger.id, f"{ledger.origin}\n13\nanother root\n"),
        (CHECKPOINT, ledger.id, f"{ledger.origin}\n7\n"),
        (CHECKPOINT, ledger.id, "another origin\n20\n"),
        (BODY, ledger.id, 13),
        (BODY, ledger.id, -1),
    )
    announce(mirror, ledger, 20)
    assert_refused(mirror, "alice", (EVENT, ledger.id, 14, JUNK), (EVENT, ledger.id, -1, JUNK))
    overwrite = f"{EVENT} ON CONFLICT (ledger, idx) DO UPDATE SET hash = sha256('')"
    repeats = [(EVENT, ledger.id, 3, JUNK), (BODY, ledger.id, 3), (overwrite, ledger.id, 3, JUNK)]
    assert_refused(mirror, "alice", *repeats, error=psycopg.DatabaseError)
    other_key = ledger.key[:-44] + "A" * 44
    assert mirror.sql("SELECT key FROM term_mcp.open_ledger(%s)", other_key, role="alice") == [
        (ledger.key,)
    ]


def test_a_machines_own_objects_do_not_stand_in_for_the_mirrors(mirror, ledger):
    with mirror.connect("bob") as bob:
        bob.execute(
            "CREATE FUNCTION pg_temp.split_part(text, text, integer) RETURNS text RETURN '';"
            "CREATE DOMAIN pg_temp.uuid AS pg_catalog.uuid CHECK (false);"
            "CREATE TEMP TABLE ledgers (); SET search_path = pg_temp, pg_catalog"
        )
        with pytest.raises(psycopg.errors.RaiseException, match="another role"):
            bob.execute("SELECT term_mcp.open_ledger(%s)", (ledger.key,))
    unfixed = "SELECT proname FROM pg_proc WHERE pronamespace = 'term_mcp'::regnamespace "
    unfixed += "AND prosqlbody IS NULL AND proconfig[1] IS DISTINCT FROM %s"
    assert mirror.sql(unfixed, "search_path=pg_catalog, pg_temp") == []


def test_a_forged_erasure_reaches_only_its_plan_and_stays_as_evidence(mirror, ledger, story):
    def held():
        return {index for (index,) in mirror.sql("SELECT idx FROM term_mcp.bodies")}

    erasure = {"type": "plan.erased.v1", "indexes": list(range(13))}
    announce(mirror, ledger, 15)
    append(mirror, ledger, 13, **erasure, stream=story.plan.id)
    assert held() == set(range(13))
    append(mirror, ledger, 14, **erasure, stream="ledger")
    assert held() == set(range(8))
    assert [(report.ok, report.index) for report in mirror.reports()] == [(False, 13)]


def test_a_forged_erasure_reaches_no_kind_of_grant(mirror, ledger):
    announce(mirror, ledger, 15)
    append(mirror, ledger, 13, type="grant.prefix_granted.v1", stream="grant")
    append(mirror, ledger, 14, type="plan.erased.v1", indexes=[13], stream="grant")
    assert mirror.sql("SELECT * FROM term_mcp.erased(%s, 0, 15)", ledger.id) == []


def test_an_erased_body_cannot_come_back(mirror, home, story):
    erase(home, story)
    mirror.push()
    assert_refused(mirror, "alice", (BODY, mirror.ledgers()[0].id, story.plan.terms.index))


def test_later_junk_neither_changes_nor_breaks_the_view(mirror, ledger, story):
    query = "SELECT * FROM term_mcp.runs ORDER BY started_at, plan_id"
    before, plan = mirror.sql(query), {"stream": story.plan.id, "at_ms": "soon"}
    announce(mirror, ledger, 17)
    append(mirror, ledger, 13, type="plan.drafted.v1", mode="inspect", **plan)
    append(mirror, ledger, 14, type="run.finished.v1", status="failed", **plan)
    append(mirror, ledger, 15, type="run.started.v1", **plan)
    for public in ('{"type":"\\u0000"}', f'{JUNK[:-1]},"a":{"[" * 900}{"]" * 900}}}', "[]", "x"):
        assert_refused(mirror, "alice", (EVENT, ledger.id, 16, public), error=psycopg.DatabaseError)
    append(mirror, ledger, 16, type="run.finished.v1", exit_code=10**30, **plan)
    mirror.sql("INSERT INTO term_mcp.bodies VALUES (%s, 13, 'not JSON')", ledger.id, role="alice")
    assert mirror.sql(query, role="auditor")[:2] == before


def test_default_privileges_do_not_reach_the_mirror(empty, story):
    empty.sql("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO alice, PUBLIC")
    set_up(empty.url(ADMIN))
    assert not empty.push().can_rewrite
    empty.sql("GRANT UPDATE (private) ON term_mcp.bodies TO alice")
    assert empty.push().can_rewrite


@pytest.mark.parametrize(
    ("options", "is_warned"),
    [
        ("SUPERUSER", True),
        ("IN ROLE pg_write_all_data", True),
        ("IN ROLE pg_execute_server_program", True),
        ("IN ROLE pg_write_server_files", True),
        ("IN ROLE pg_read_all_data", False),
    ],
)
def test_a_role_is_judged_by_every_role_that_it_can_become(mirror, story, options, is_warned):
    strong, between, machine = (f"{name}_{mirror.name}" for name in ("strong", "between", "laptop"))
    mirror.sql(f"CREATE ROLE {strong} {options}; CREATE ROLE {between} NOINHERIT IN ROLE {strong}")
    mirror.server.add_role(machine, f"IN ROLE term_mcp_machine, {between}")
    assert mirror.push(role=machine).can_rewrite == is_warned
    assert any("no witness" in warning for warning in mirror.ledgers()[0].warnings) == is_warned
