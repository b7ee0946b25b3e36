import json
import os
import shutil
import subprocess

import pytest

from ledger.errors import BadInput
from projections.exports.destination import export_file
from tests.ledger import samples
from tests.projections.exports.samples import exported, key_of, make_ledger, record
from tests.support import TERM_MCP, term_mcp


@pytest.fixture
def plans(home):
    return make_ledger(home)


def write(name, home, data=b"new"):
    with export_file(str(name), home) as out:
        out.write(data)


def test_a_stranger_verifies_a_share_safe_bundle(home, plans, tmp_path):
    bundle, key_file, elsewhere = tmp_path / "b.jsonl", tmp_path / "key.txt", tmp_path / "elsewhere"
    done = term_mcp("export", "--share-safe", "--format", "BUNDLE", "-o", bundle)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", f"Wrote 13 plans to {bundle}.\n")
    assert bundle.stat().st_mode & 0o777 == 0o600
    key = key_of(home)
    key_file.write_text(f"{key}\r\n", encoding="utf-8-sig")
    shutil.rmtree(home)
    done = term_mcp("verify", bundle, TERM_MCP_HOME=elsewhere)
    assert done.returncode == 2 and "--key" in done.stderr
    done = term_mcp("verify", bundle, "--key", key, TERM_MCP_HOME=elsewhere)
    assert done.returncode == 0 and "complete" in done.stdout and "HMAC is not" in done.stdout
    assert "own key" not in done.stderr
    assert term_mcp("receipt", "validate", bundle, "--structure-only").stdout.count("\n") == 2
    done = term_mcp("verify", bundle, "--key", key_file, "--json", TERM_MCP_HOME=elsewhere)
    assert json.loads(done.stdout)["share_safe"] and not elsewhere.exists()
    done = term_mcp("verify", bundle, "--key", str(key)[:-1])
    assert done.returncode == 2 and "neither a verifier key" in done.stderr


def test_verify_trusts_this_machines_key_and_says_what_a_selection_lacks(home, plans, tmp_path):
    bundle = term_mcp("export", "--format", "bundle", "--plan", plans.pending[:8]).stdout
    done = term_mcp("verify", "-", stdin=bundle)
    assert done.returncode == 0 and "complete" not in done.stdout and "own key" in done.stderr
    assert "a selection" in done.stdout and "later events may have been left out" in done.stdout
    make_ledger(tmp_path / "other")
    done = term_mcp("verify", "-", stdin=bundle, TERM_MCP_HOME=tmp_path / "other")
    assert done.returncode == 1 and "another key" in done.stdout
    done = term_mcp("verify", "-", "--json", stdin=bundle.replace("git push", "git pull"))
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["line"]) == (1, False, 3)
    done = term_mcp("verify", tmp_path / "missing")
    assert done.returncode == 2 and "Cannot read the bundle" in done.stderr


def test_exported_receipts_validate_and_show(home, plans):
    receipts = term_mcp("export", "--status", "failed,denied").stdout
    done = term_mcp("receipt", "validate", "-", stdin=receipts)
    assert (done.returncode, done.stdout) == (0, "OK: 2 of 2 valid (structure and signature).\n")
    forged = receipts.replace("Not today", "Fine")
    done = term_mcp("receipt", "validate", "-", "--json", stdin=forged)
    assert done.returncode == 1 and [e["line"] for e in json.loads(done.stdout)["errors"]] == [2]
    assert term_mcp("receipt", "validate", "-", "--structure-only", stdin=forged).returncode == 0
    shown = term_mcp("receipt", "show", "-", stdin=receipts).stdout
    assert "Status     failed, exit code 2\n" in shown and "Command    rm -r src\n" in shown


def test_receipts_validate_elsewhere_only_with_their_key(home, plans, tmp_path):
    def validate(*options, stdin=exported(home, "receipts").decode(), **variables):  # noqa: B008
        arguments = ("receipt", "validate", "-", *options)
        return term_mcp(*arguments, stdin=stdin, TERM_MCP_HOME=tmp_path / "none", **variables)

    key = (home / "receipt.key").read_text().strip()
    assert validate("--key-env", "THEIRS", THEIRS=key).returncode == 0
    assert validate("--key-env", "THEIRS", THEIRS="wrong").returncode == 1
    assert validate("--structure-only", stdin="\n").returncode == 1
    for done in (validate(), validate("--key-env", key)):
        assert done.returncode == 2 and "--key-env" in done.stderr and key not in done.stderr


def line_on_a_terminal(*arguments):
    ours, theirs = os.openpty()
    try:
        subprocess.run([TERM_MCP, *arguments], stdout=theirs, check=True)
        printed = b""
        while not printed.endswith(b"\n"):
            printed += os.read(ours, 65_536)
        return printed
    finally:
        os.close(ours)
        os.close(theirs)


def test_a_terminal_is_shown_no_control_character(home):
    record(home, lambda t, engine: samples.add_run(t, engine, "ls \u202e", b"\x1b[2J\r\xc2\x9b"))
    receipt = exported(home, "receipts").decode()
    shown = term_mcp("receipt", "show", "-", stdin=receipt).stdout
    assert "ls \\u202e" in shown and "\\e[2J\\r\\u009b" in shown
    printed = line_on_a_terminal("export")
    assert printed.strip().decode().isprintable() and json.loads(printed) == json.loads(receipt)
    printed = line_on_a_terminal("ledger", "replay", "--json")
    assert printed.strip().decode().isprintable()
    assert json.loads(printed) == json.loads(term_mcp("ledger", "replay", "--json").stdout)


def test_a_failed_export_leaves_the_old_file(home, plans, tmp_path):
    target = tmp_path / "out" / "receipts"
    target.parent.mkdir()
    target.write_text("old")
    (home / "checkpoint").write_text("torn")
    done = term_mcp("export", "-o", target)
    assert done.returncode == 1 and "checkpoint" in done.stderr
    assert target.read_text() == "old" and os.listdir(target.parent) == ["receipts"]


def test_the_ledger_cannot_be_the_output(home, plans, tmp_path):
    before = {path: path.read_bytes() for path in home.iterdir() if path.is_file()}
    (tmp_path / "link").symlink_to(home / "signing.key")
    (tmp_path / "folder").symlink_to(home)
    for name in ("home/ledger.db", "home/ledger.db-wal", "link", "folder/checkpoint", "home"):
        with pytest.raises(BadInput, match="inside TERM_MCP_HOME"):
            write(tmp_path / name, home)
    os.link(home / "receipt.key", tmp_path / "hard")
    write(tmp_path / "hard", home)
    assert {path: path.read_bytes() for path in before} == before


def test_links_pipes_and_devices_stay_what_they_are(home, tmp_path):
    link, fifo = tmp_path / "link", tmp_path / "fifo"
    link.symlink_to("target")
    write(link, home)
    assert link.is_symlink() and (tmp_path / "target").read_bytes() == b"new"
    os.mkfifo(fifo)
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write(fifo, home)
        assert pipe.read() == b"new" and fifo.is_fifo()
    for name in (tmp_path, tmp_path / "missing" / "file", f"{tmp_path}/new/", ""):
        with pytest.raises(BadInput, match="Cannot write"):
            write(name, home)


def test_dev_stdout_appends_where_the_shell_would(home, plans, tmp_path):
    (tmp_path / "all").write_text("earlier\n")
    with open(tmp_path / "all", "ab") as file:
        subprocess.run([TERM_MCP, "export", "-o", "/dev/stdout"], stdout=file, check=True)
    assert (tmp_path / "all").read_bytes() == b"earlier\n" + exported(home, "receipts")


@pytest.mark.parametrize(
    ("name", "start"), [("a.HTML", "<!doctype html"), ("a.jsonl", '{"schema_version"')]
)
def test_the_files_ending_picks_the_format(plans, tmp_path, name, start):
    assert term_mcp("export", "-o", tmp_path / name).returncode == 0
    assert (tmp_path / name).read_text().lower().startswith(start)
