import json
import os
import subprocess
from contextlib import closing

import pytest

from ledger.store.reader import Reader
from ledger.store.writer import Writer
from tests.ledger import samples
from tests.ledger.upkeep.test_deletion import holders
from tests.support import TERM_MCP, term_mcp


@pytest.fixture
def plan_id(home):
    with Writer(home) as writer:
        story = writer.transact(lambda t: samples.add_run(t, writer.id, "echo hunter2", b"printed"))
    return story.plan.id


def ledger(*arguments, **variables):
    result = term_mcp("ledger", *arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_erase_leaves_no_text_and_old_checkpoints_verify(home, plan_id, tmp_path):
    kept = tmp_path / "kept"
    kept.write_text((home / "checkpoint").read_text())
    assert json.loads(ledger("rebuild", "--json")) == {"plans": 1, "events": 7}
    with Writer(home):
        text = ledger("erase", plan_id[:8], "--yes", AUDIT_LOG=tmp_path / "audit.log")
        assert holders(home, "hunter2") == holders(home, "printed") == []
    assert all(word in text for word in ("audit.log", "backups", "exports", "mirror"))
    ledger("verify", "--against", kept)


def test_erase_admits_that_a_reader_held_it_up(home, plan_id):
    with closing(Reader.open(home)) as reader:
        with reader.snapshot():
            reader.size()
            held = term_mcp("ledger", "erase", plan_id, "--yes")
        assert held.returncode == 1
        assert "may still hold the text" in held.stderr and "no longer" not in held.stdout
        assert json.loads(ledger("erase", plan_id, "--json"))["complete"]
        assert holders(home, "hunter2") == []


@pytest.mark.parametrize("command", ["erase {}", "prune --before now", "archive"])
def test_those_that_delete_ask_first(home, plan_id, command):
    arguments, before = ["ledger", *command.format(plan_id).split()], home / "checkpoint"
    note = before.read_text()
    piped = term_mcp(*arguments, stdin="y\n")
    assert piped.returncode == 2 and "--yes" in piped.stderr
    keyboard, terminal = os.openpty()
    for answer, code in ((b"\n", 1), (b"Y\n", 0)):
        assert before.read_text() == note
        os.write(keyboard, answer)
        asked = subprocess.run([TERM_MCP, *arguments], stdin=terminal, capture_output=True)
        assert asked.returncode == code and b"[y/N]" in asked.stderr
    os.close(keyboard)
    os.close(terminal)
    assert before.read_text() != note


def test_prune_deletes_only_what_is_old_enough(home, plan_id):
    assert "No stored output" in ledger("prune", "--before", "1d")
    facts = json.loads(ledger("prune", "--before", "now", "--yes", "--json"))
    assert (facts["runs"], facts["output_bytes"]) == (1, 7)
    assert holders(home, "printed") == [] and holders(home, "hunter2")
    ledger("verify")


def test_the_printed_steps_restore_a_backup(home, plan_id, tmp_path):
    text = ledger("backup", "~/my backup", HOME=tmp_path)
    (home / "ledger.db").write_text("garbage")
    steps = [line for line in text.splitlines() if line.startswith("  ")]
    subprocess.run(["sh", "-ec", "\n".join(steps)], check=True)
    assert json.loads(ledger("verify", "--json"))["events"] == 7


def test_both_ledgers_verify_after_an_archive(plan_id):
    facts = json.loads(ledger("archive", "--yes", "--json"))
    assert json.loads(ledger("verify", "--json", TERM_MCP_HOME=facts["folder"]))["events"] == 7
    assert json.loads(ledger("verify", "--json"))["events"] == 1


@pytest.mark.parametrize("command", ["backup copy", "erase abc", "prune --before 1d", "archive"])
def test_upkeep_creates_no_ledger(home, command, tmp_path):
    assert term_mcp("ledger", *command.split(), cwd=tmp_path).returncode == 2
    assert not home.exists()
