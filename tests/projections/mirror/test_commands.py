import json
import subprocess
import sys
import traceback

import pytest

from ledger.errors import BadInput, Refusal
from projections.mirror import follow
from projections.mirror.connection import MirrorUnavailable, parse_url
from tests.postgres import ADMIN, PASSWORD
from tests.projections.mirror.conftest import clone, record
from tests.support import ROOT, term_mcp


def fleet(mirror, command, *options, code=0):
    result = term_mcp("fleet", command, mirror.url("auditor"), *options)
    assert result.returncode == code, result.stderr
    return result.stdout


def test_from_an_empty_database_to_an_audit(empty, home, tmp_path):
    assert term_mcp("ledger", "push", empty.url(ADMIN), "--schema-only").returncode == 0
    assert json.loads(fleet(empty, "status", "--json")) == []
    record(home, "echo \x1b[2J alice")
    old = clone(home)
    record(home)
    record(tmp_path / "bob")
    pushed = term_mcp("ledger", "push", empty.url(), "--with-private")
    assert "Pushed 13 events and 13 private bodies" in pushed.stdout
    empty.push(tmp_path / "bob", "bob")
    refused = term_mcp("ledger", "push", empty.url(), "--follow", TERM_MCP_HOME=old)
    assert refused.returncode == 1 and "fewer events" in refused.stderr

    rows = json.loads(fleet(empty, "status", "--json"))
    summary = [(row["machine"], row["size"], len(row["forks"])) for row in rows]
    assert summary == [("alice", 13, 1), ("bob", 7, 0)]
    assert "rolled back" in fleet(empty, "status")
    assert "2 verified, 0 failed, 1 with warnings" in fleet(empty, "verify")
    assert term_mcp("ledger", "replay").stdout in fleet(empty, "replay")
    (found,) = map(json.loads, fleet(empty, "replay", "--json", "--grep", "alice").splitlines())
    local = json.loads(term_mcp("ledger", "replay", "--json", "--grep", "alice").stdout)
    assert found == local | {"machine": "alice", "ledger": rows[0]["origin"]}
    assert "cannot see into 7 events" in fleet(empty, "replay", "--grep", "alice")
    only_bob = ("--json", "-q", "--at", "3", "--ledger")
    for name in ("bob", rows[1]["origin"][9:17]):
        assert json.loads(fleet(empty, "replay", *only_bob, name))["machine"] == "bob"
    fleet(empty, "replay", "--at", "3", code=2)
    fleet(empty, "status", "--ledger", "nobody", code=2)


def test_one_bad_ledger_fails_the_fleet_and_hides_no_other(mirror, home, tmp_path):
    record(home)
    record(tmp_path / "bob", "cat bobs")
    mirror.push()
    mirror.push(tmp_path / "bob", "bob", with_private=True)
    junk = "INSERT INTO term_mcp.bodies VALUES (%s, 0, 'junk')"
    mirror.sql(junk, mirror.ledgers()[0].id, role="alice")
    result = json.loads(fleet(mirror, "verify", "--json", code=1))
    assert [result["ok"], *(ledger["ok"] for ledger in result["ledgers"])] == [False, False, True]
    assert "cat bobs" in fleet(mirror, "replay", code=1)
    assert len(fleet(mirror, "replay", "--public", "--json").splitlines()) == 2


def test_a_kept_checkpoint_exposes_what_an_administrator_removed(mirror, home):
    record(home)
    mirror.push()
    fleet(mirror, "verify", "--against", home / "checkpoint")
    mirror.sql("TRUNCATE term_mcp.ledgers, term_mcp.events CASCADE")
    fleet(mirror, "verify", "--against", home / "checkpoint", code=1)
    mirror.push()
    record(home)
    assert "removed or rolled back" in fleet(
        mirror, "verify", "--against", home / "checkpoint", code=1
    )


def test_the_password_is_never_shown_or_stored(mirror, home, tmp_path):
    record(home)
    server = mirror.server
    urls = {
        mirror.url(): 0,
        mirror.url("auditor"): 2,
        server.url(mirror.name, "alice", f"{PASSWORD}-wrong"): 1,
        server.url("missing", "alice"): 1,
        f"postgresql://alice:{PASSWORD}@/audit?host={server.folder}/nothing": 1,
    }
    for url, code in urls.items():
        result = term_mcp("ledger", "push", url, LOG_LEVEL="DEBUG")
        assert result.returncode == code, result.stderr
        assert PASSWORD not in result.stdout + result.stderr and "Traceback" not in result.stderr
    assert not any(PASSWORD.encode() in p.read_bytes() for p in home.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:a@{}@db.invalid/audit",
        "postgresql://me:{}/a@db.invalid/audit",
        "postgresql://me:{}%zz@db.invalid/audit",
        "postgresql://me:{}\udcff@db.invalid/audit",
        "postgresql://me:{}/audit",
        "postgresql://me:{}@[db.invalid/audit",
        "postgresql://db.invalid?password=a@{}",
        "postgresql://db.invalid/audit?password=a&{}",
        "postgres:/me:{}@db.invalid",
        "host=db.invalid password=a {}",
    ],
)
def test_a_malformed_url_is_not_quoted(form):
    with pytest.raises(BadInput, match="malformed") as raised:
        parse_url(form.format(PASSWORD))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_a_missing_driver_names_its_install_command(tmp_path):
    program = "import sys; sys.modules['psycopg'] = None; from cli.main import main; main()"
    for command in ("ledger push", "fleet status", "fleet verify", "fleet replay"):
        arguments = [sys.executable, "-c", program, *command.split(), "no URL"]
        result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 2 and "pip install 'psycopg[binary]" in result.stderr


def test_follow_backs_off_then_rests_until_the_heartbeat(home):
    outcomes, waits = [MirrorUnavailable("down")] * 8 + [None, Refusal("forked", "")], []

    def push():
        if outcome := outcomes.pop(0):
            raise outcome

    with pytest.raises(Refusal):
        follow.follow(home, push, 100, lambda warning: None, waits.append)
    ceilings = [1, 2, 4, 8, 16, 32, 60, 60]
    assert all(most / 2 <= wait <= most for wait, most in zip(waits[:8], ceilings, strict=True))
    assert waits[8:] == [100, 100, 100]


def test_neither_a_push_nor_an_audit_succeeds_on_nothing(mirror):
    pushed = term_mcp("ledger", "push", mirror.url())
    assert pushed.returncode == 2 and "There is no ledger" in pushed.stderr
    fleet(mirror, "verify", code=2)
