"""A host's edit in every view, export and the mirror, from one ledger."""

import csv
import json

import psycopg
import pytest

from ledger.engine.history.edits import Edit, note_edit_alone
from ledger.engine.sessions import Session
from tests.support import term_mcp

NAME = "=<b>private.txt"


@pytest.fixture
def edit_id(make_settings, workspace):
    """An edit between two commands."""
    term_mcp("run", "pwd")
    session, paths = Session.mint(), (str(workspace / NAME),)
    note_edit_alone(make_settings(), Edit("gemini", "write_file", paths, session, is_done=False))
    (workspace / NAME).write_text("new\n")
    note_edit_alone(make_settings(), Edit("gemini", "write_file", paths, session, is_done=True))
    term_mcp("run", "ls")
    return lines("ledger", "replay", "--json")[1]["id"]


def printed(*arguments):
    done = term_mcp(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def lines(*arguments):
    return list(map(json.loads, printed(*arguments).splitlines()))


def test_an_edit_is_replayed_and_shown_until_it_is_erased(edit_id):
    first, edit, last = lines("ledger", "replay", "--json")
    assert (first["command"], edit["changes"]["created"], last["command"]) == ("pwd", [NAME], "ls")
    assert (
        lines("show", edit_id[:8], "--json")
        == lines("ledger", "replay", "--json", "--path", NAME)
        == [edit]
    )
    for other in (["--status", "failed"], ["--until", "1h"], ["--at", "8"], ["--path", "src"]):
        assert edit_id[:8] not in printed("ledger", "replay", *other)
    assert "Reported by gemini" in printed("ledger", "replay") and NAME in printed("show", edit_id)
    printed("ledger", "erase", edit_id, "--yes")
    assert f"{edit_id[:8]}  edit  (erased)" in printed("ledger", "replay")


def test_an_edit_is_in_each_export_and_share_safe_ones_name_nothing(edit_id, tmp_path):
    rows = list(csv.DictReader(printed("export", "--format", "csv").splitlines()))
    assert [row["kind"] for row in rows] == ["read", "edit", "read"]
    assert (rows[1]["actor"], rows[1]["changed_paths"]) == ("gemini", f"'{NAME}")
    assert "=&lt;b&gt;private.txt" in printed("export", "--format", "html", "--path", NAME)
    assert len(lines("export")) == 2
    for form in ("csv", "html", "bundle"):
        safe = printed("export", "--format", form, "--share-safe", "--plan", edit_id[:8])
        assert edit_id[:8] in safe and "private.txt" not in safe and "gemini" not in safe
    for step in (["version"], ["ledger", "erase", edit_id, "--yes"]):
        printed(*step)
        printed("export", "--format", "bundle", "--since", "1h", "-o", bundle := tmp_path / "proof")
        assert edit_id in bundle.read_text() and "Verified" in printed("verify", bundle)


def test_the_mirror_shows_an_edit_to_auditors_alone(edit_id, mirror):
    mirror.push(with_private=True)
    query = "SELECT edit_id, host, files_changed, files::json -> 0 ->> 'path' FROM term_mcp.edits"
    assert mirror.sql(query, role="auditor") == [(edit_id, "gemini", 1, NAME)]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        mirror.sql(query, role="alice")
    assert NAME in printed("fleet", "replay", mirror.url("auditor"))
    printed("ledger", "erase", edit_id, "--yes")
    mirror.push()
    assert mirror.sql(query, role="auditor") == [(edit_id, None, 1, None)]
