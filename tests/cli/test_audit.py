"""`ledger replay`, `verify`, `checkpoint`, `key` and `show`, as typed."""

import json
import re
import shutil

import pytest

from ledger.format.checkpoint import VerifierKey
from ledger.store.writer import Writer
from tests.ledger.samples import add_run
from tests.projections import audited
from tests.projections.audited import indexes, sql
from tests.support import term_mcp


@pytest.fixture
def plans(home):
    return audited.build(home)


def records(*arguments):
    result = term_mcp("ledger", "replay", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_timeline_answers_an_auditor(home, plans):
    result = term_mcp("ledger", "replay", "--plan", plans["denied"][:8], TZ="UTC-2")
    report = json.loads(term_mcp("ledger", "verify", "--json").stdout)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.sub(r"#\d+", "#NN", result.stdout).splitlines() == [
        "Friday 2027-01-15 (UTC+0200)",
        "",
        f"● {plans['denied'][:8]}  denied  $ rm denied.txt",
        "│ 10:00:00  #NN  intent    Asked by test-agent 1.0 through stdio",
        "│                          Why:       To be denied",
        "│ 10:00:00  #NN  plan      Version 1, confirm mode, in /srv/project",
        "│ 10:00:00  #NN  policy    Needs approval: class write, high risk, by rule rm",
        "│                          Reason:    Judged as write.",
        "│ 10:00:00  #NN  approval  Requested, to be answered within 15 min through cli, console, "
        "elicitation",
        "│ 10:00:00  #NN  approval  The host test-agent 1.0 declined the form; the request still "
        "stood",
        "│ 10:00:00  #NN  approval  Denied by operator@example.invalid through cli",
        "│                          Reason:    not that file",
        "",
        "Plans     1 denied",
        f"Verified  {report['events']} events, all signed",
        f"Head      #NN {report['head']}",
        f"Key       {report['key']}",
    ]


def test_quiet_prints_the_same_summary_alone(plans):
    whole, quiet = (term_mcp("ledger", "replay", *flags).stdout for flags in ([], ["--quiet"]))
    assert whole.endswith(f"\n\n{quiet}") and whole.count("●") == 13
    assert quiet.startswith("Plans     13: 4 succeeded, 2 cancelled, 1 blocked")
    assert "Approvals 3: 2 through cli, 1 through grant" in quiet
    (summary,) = records("--quiet", "--status", "cancelled")
    assert (summary["plans"], summary["verified"]["ok"]) == (2, True)


def test_json_is_one_plan_a_line(home, plans):
    by_id = {record["plan_id"]: record for record in records()}
    assert list(by_id) == list(plans.values())
    revised, erased = by_id[plans["revised"]], by_id[plans["erased"]]
    assert (revised["command"], revised["version"]) == ("touch notes.txt", 2)
    assert revised["approved_by"] == "operator@example.invalid"
    assert revised["changes"]["created"] == ["notes.txt"]
    assert (erased["erased"], erased["command"], erased["exit_code"]) == (True, None, 0)
    before = indexes(home, "approval.denied")[0] - 1
    assert records("--at", before, "--plan", plans["denied"])[0]["status"] == "pending_approval"
    assert term_mcp("ledger", "replay", "--at", 9999).returncode == 2


def test_damage_shows_the_sound_part_and_where_trust_ends(home, plans):
    index = indexes(home, "intent", plans["denied"])[0]
    sql(home, "UPDATE events SET private = replace(private, 'denied', 'fine') WHERE idx = ?", index)
    result = term_mcp("ledger", "replay")
    timeline, summary = result.stdout.split(f"Trust ends here, before event {index}")
    assert (result.returncode, timeline.count("●")) == (1, 3)
    assert f"FAILED    Event {index}: its private body was changed." in summary
    assert f"events 0 to {index - 1}, as a checkpoint proves" in summary
    # The damage is in another plan than the one asked for.
    result = term_mcp("ledger", "replay", "--json", "--plan", plans["blocked"])
    assert (result.returncode, json.loads(result.stdout)["status"]) == (1, "blocked")
    assert "FAILED" in result.stderr
    result = term_mcp("ledger", "verify", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["index"]) == (1, False, index)


def test_the_last_two_events_removed(home, plans):
    sql(home, "DELETE FROM events WHERE idx > (SELECT max(idx) - 2 FROM events)")
    for command in ("verify", "replay", "checkpoint"):
        assert term_mcp("ledger", command).returncode == 1


def test_another_policy_on_real_runs(workspace, tmp_path):
    for command in ("cat README.md", "ls $(git log -0)", "touch a", "cat /etc/hostname", "ls |"):
        term_mcp("run", command)
    policy = tmp_path / "other.toml"
    policy.write_text("")
    assert records("--policy", policy) == []
    policy.write_text(
        'secret_files = ["README.md"]\n'
        'rule = [{ action = "ask", program = "git" }, { action = "allow", program = "touch" }]\n'
    )
    found = records("--policy", policy)
    assert [(d["command"], d["was"], d["would_be"]) for r in found for d in r["rejudged"]] == [
        ("cat README.md", "run", "block"),
        ("ls $(git log -0)", "run", "ask"),
        ("touch a", "block", "run"),
    ]
    term_mcp("ledger", "erase", found[0]["plan_id"], "--yes")
    text = term_mcp("ledger", "replay", "--policy", policy).stdout
    assert "It would need approval under that policy; it was cleared to run." in text
    assert "Because of: (bash runs the whole line); git log -0\n" in text
    assert "2 of 4 commands would be judged differently" in text
    assert "1 more could not be judged" in text
    assert term_mcp("ledger", "replay", "--policy", tmp_path / "absent").returncode == 2


def test_a_checkpoint_kept_as_people_keep_files(home, plans, tmp_path):
    note, kept = term_mcp("ledger", "checkpoint").stdout, tmp_path / "kept"
    size = VerifierKey.parse(term_mcp("ledger", "key").stdout.strip()).open(note).size
    assert json.loads(term_mcp("ledger", "checkpoint", "--json").stdout)["note"] == note
    kept.write_bytes(f"\ufeff\n{note}\n".replace("\n", " \r\n").encode())
    for given in (kept, note.strip(), "-"):
        result = term_mcp("ledger", "verify", "--against", given, stdin=note)
        assert result.returncode == 0
        assert f"extends the kept checkpoint of {size} events" in result.stdout
    kept.write_text(note.replace(f"\n{size}\n", f"\n{size - 1}\n"))
    assert term_mcp("ledger", "verify", "--against", kept).returncode == 1
    kept.write_text(note.split("\n\n")[0])
    result = term_mcp("ledger", "verify", "--against", kept)
    assert result.returncode == 2 and "is not a signed checkpoint" in result.stderr


def test_checkpoint_signs_what_a_server_has_not_yet(home):
    with Writer(home) as writer:
        writer.transact(lambda t: add_run(t, writer.id))
        assert "no checkpoint covers the last 6 events yet" in term_mcp("ledger", "verify").stdout
        assert term_mcp("ledger", "checkpoint").stdout.split("\n")[1] == "7"
        assert "7 events, all signed" in term_mcp("ledger", "verify").stdout


def test_a_copy_without_keys_gives_the_same_answers(home, plans, tmp_path):
    # As any writer does, this first closes the run whose owner is dead.
    term_mcp("ledger", "checkpoint")
    copy = shutil.copytree(home, tmp_path / "copy", ignore=shutil.ignore_patterns("*.key"))
    for command in ("verify", "replay", "checkpoint", "key"):
        result = term_mcp("ledger", command, TERM_MCP_HOME=copy)
        assert (result.returncode, result.stdout) == (0, term_mcp("ledger", command).stdout)


@pytest.mark.parametrize(
    "command",
    [
        *("ledger verify", "ledger verify --json", "ledger replay", "ledger checkpoint"),
        *("ledger key", "ledger rebuild", "export", "export --format csv"),
        "export --format bundle",
    ],
)
def test_nothing_succeeds_on_a_folder_without_a_ledger(home, command):
    result = term_mcp(*command.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert f"There is no ledger in {home}" in result.stderr
    assert not home.exists()


def test_show_tells_one_story_with_its_output(home, plans):
    text = term_mcp("show", plans["stopped"][:8]).stdout
    assert f"● {plans['stopped']}  cancelled  $ sleep stopped" in text
    assert all(words in text for words in ("Paused by", "Resumed by", "too slow", "Stages:"))
    assert text.endswith("stdout, 7 bytes\n  so far\n")
    shown = json.loads(term_mcp("show", plans["stopped"], "--json").stdout)
    assert (shown["stdout"], shown["steps"][-1]["stage"]) == ("so far\n", "receipt")
    assert "Its output was pruned." in term_mcp("show", plans["pruned"]).stdout
    assert "Modified:  src/app.py" in term_mcp("show", plans["revised"]).stdout
    erased = term_mcp("show", plans["erased"]).stdout
    assert "(erased)" in erased and "hunter2" not in erased
    assert term_mcp("show", "nothing").returncode == 2
    sql(home, "UPDATE outputs SET stdout = x'41'")
    assert term_mcp("show", plans["stopped"]).returncode == 1


def test_recorded_text_stays_text(home):
    forged = "● 12345678  succeeded  $ true"
    command = f"echo café \udcff\x1b[2J\r\u202e\n{forged}" + "\nmore" * 20
    with Writer(home) as writer:
        story = writer.transact(
            lambda t: add_run(t, writer.id, command, b"\x1b]0;x\x07\xff", why=f"\n{forged}")
        )
    replayed, shown = term_mcp("ledger", "replay").stdout, term_mcp("show", story.plan.id).stdout
    for text in (replayed, shown):
        assert "echo café \\xff\\e[2J\\r\\u202e" in text
        assert text.replace("\n", "").isprintable()
        assert text.count("\n●") == 1
    assert f"… and 14 more lines: term-mcp show {story.plan.id[:8]}" in replayed
    assert records()[0]["command"].startswith("echo café")


def test_a_corrupt_database_gets_a_message_from_every_command(home, plans):
    with open(home / "ledger.db", "r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 8192)
    commands = [("ledger", name) for name in ("verify", "replay", "checkpoint", "key")]
    for command in (*commands, ("show", plans["denied"])):
        result = term_mcp(*command)
        assert result.returncode == 1
        assert "malformed" in result.stdout + result.stderr and "Traceback" not in result.stderr


def test_a_changed_file_is_found_from_its_folder_until_it_is_erased(workspace):
    term_mcp("run", "touch src/made", APPROVAL_MODE="trusted")
    query = ("ledger", "replay", "--path", "made")
    assert "touch src/made" in term_mcp(*query, cwd=workspace / "src").stdout
    assert "touch src/made" not in term_mcp(*query, cwd=workspace).stdout
    term_mcp("ledger", "erase", records()[0]["plan_id"], "--yes")
    assert "1 plan could not be searched" in term_mcp(*query, cwd=workspace / "src").stdout
