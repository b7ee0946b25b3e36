"""Release 0.1.0, taken from git's history, beside this one on one ledger."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from ledger.format import codec
from ledger.store.writer import Writer
from projections.verification.verifier import verify_ledger
from tests import golden, later_release
from tests.ledger.samples import add_run, long_text
from tests.projections.exports import stranger
from tests.support import ROOT, term_mcp
from tests.transport.mcp.harness import Stdio, message, modern_meta

RELEASE = "de92aec"


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """The command that runs it."""
    folder = tmp_path_factory.mktemp("release")
    parts = ("cli", "ledger", "projections", "recipes", "transport", "requirements.lock")
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, *parts], capture_output=True)
    assert not archive.returncode, f"This needs the whole of git's history: {archive.stderr}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    # The libraries whose versions have parted since.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    locked = ["--constraint", folder / "requirements.lock", "typer", "aiosqlite"]
    subprocess.run([*pip, *locked], check=True)
    start = f"import sys; sys.path.insert(0, {str(folder)!r}); from cli.main import main; main()"
    return [sys.executable, "-c", start]


@pytest.fixture
def old(first_release):
    def run(*arguments, **variables):
        command, env = [*first_release, *map(str, arguments)], os.environ | variables
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    return run


def out(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_both_write_to_one_ledger_and_agree_on_it(old, workspace, tmp_path):
    assert "0.1.0" in out(old("version"))
    first = json.loads(out(old("run", "--json", "cat README.md")))
    with closing(Stdio(APPROVAL_MODE="confirm")) as client:
        read = client.fields("run", command="cat README.md")["plan_id"]
        assert out(old("run", "ls src")) == "app.py\n"
        assert client.fields("receipt", plan_id=first["id"]) == first
        asked = client.fields("run", command="touch made", wait_seconds=0)
        out(old("approve", asked["approval_id"]))
        assert client.fields("run", plan_id=asked["plan_id"])["status"] == "succeeded"
    ours, theirs = (json.loads(out(run("ledger", "verify", "--json"))) for run in (term_mcp, old))
    assert (ours["head"], ours["unsigned"]) == (theirs["head"], 0)
    receipts, old_receipts = (out(run("export")).splitlines() for run in (term_mcp, old))
    # The write has saved files, which 0.1.0 does not know, so it neither vouches for nor erases it.
    assert len(receipts) == 4 and old_receipts == receipts[:3] and read in receipts[1]
    assert "newer term-mcp" in old("ledger", "erase", asked["plan_id"], "--yes").stderr
    out(old("export", "--format", "bundle", "-o", tmp_path / "bundle"))
    out(term_mcp("verify", tmp_path / "bundle"))
    assert stranger.verify((tmp_path / "bundle").read_bytes(), ours["key"])[0]


def test_it_verifies_every_type_of_this_release(old, home):
    golden.write_ledger(home)
    assert json.loads(out(old("ledger", "verify", "--json")))["unknown"]


def test_it_reads_erases_and_prunes_output_that_is_stored_in_pieces(old, home, workspace):
    def in_files():
        return b"".join(path.read_bytes() for path in home.glob("ledger.db*"))

    text = long_text(3000)
    with Writer(home, lambda: 1000) as writer:
        secret = writer.transact(lambda t: add_run(t, writer.id, stdout=text + b"hunter2"))
        writer.transact(lambda t: add_run(t, writer.id, stdout=text))
    assert out(old("run", "ls src")) == "app.py\n" and b"hunter2" in in_files()
    out(old("ledger", "erase", secret.plan.id, "--yes"))
    assert b"hunter2" not in in_files()
    assert json.loads(out(old("export")).splitlines()[1])["stdout"] == text.decode()
    out(old("ledger", "prune", "--before", "1d", "--yes"))
    assert b"a long text" not in in_files() and verify_ledger(home).ok


@pytest.mark.parametrize(
    ("network", "manner"),
    [("listed", {}), ("true", {"background": True}), ("true", {"interactive": True})],
)
def test_it_does_not_run_a_plan_with_new_terms(old, first_release, workspace, network, manner):
    with closing(Stdio(APPROVAL_MODE="trusted", ALLOW_NETWORK=network)) as client:
        plan_id = client.fields("plan", command='python3 -c \'open("ran", "w")\'', **manner)["id"]
    call = {"name": "terminal_run", "arguments": {"plan_id": plan_id}, "_meta": modern_meta()}
    settings = {"APPROVAL_MODE": "trusted", "ALLOW_NETWORK": "true"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*first_release, "stdio"], env=os.environ | settings, **pipes) as server:
        print(json.dumps(message("tools/call", 1, **call)), file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline())["result"]["isError"]
    assert "newer term-mcp" in old("cancel", plan_id).stderr
    assert not (workspace / "ran").exists()


def test_it_does_not_act_on_a_plan_that_requires_a_feature(old, home, monkeypatch):
    monkeypatch.setattr(codec, "FEATURES", frozenset(later_release.FEATURE))
    with Writer(home) as writer:
        plan_id = later_release.add_run_with_feature(writer)
    refused = old("ledger", "erase", plan_id, "--yes")
    assert refused.returncode == 1 and "newer term-mcp" in refused.stderr
    assert out(old("export")) == ""


def test_it_neither_uses_nor_misreads_a_grant_by_prefix(old, workspace):
    with closing(Stdio(APPROVAL_MODE="confirm")) as client:
        asked = client.fields("run", command="mkdir a && touch b", wait_seconds=0)
        prefixes = ("--prefix", "mkdir", "--prefix", "touch")
        out(term_mcp("approve", asked["approval_id"], "--remember", "1h", *prefixes))
        for command in ("touch c", "mkdir d && touch e"):
            assert client.fields("run", command=command)["status"] == "succeeded"
    assert out(old("grants", "--json")) == "[]\n"
    out(old("ledger", "verify"))
    expired = old("run", "mkdir a && touch b", APPROVAL_MODE="confirm", APPROVAL_TIMEOUT="0.01")
    assert expired.returncode == 126 and not (workspace / "a").exists()
