import json
import os
import pty
import re
import resource
import signal
import subprocess

import pytest

from tests.cli.terminal import terminal
from tests.ledger.sandbox.harness import sleepers, unique_seconds
from tests.support import TERM_MCP, eventually, term_mcp
from tests.transport.mcp.harness import only_plan, stories

pytestmark = pytest.mark.usefixtures("workspace")


def background(*arguments):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([TERM_MCP, "run", *arguments], text=True, **pipes)


def last_receipt():
    return json.loads(term_mcp("export").stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("arguments", "code", "stdout", "stderr"),
    [
        (["git log --format=%s"], 0, "First commit\n", ""),
        (["ls", "--cwd", "src"], 0, "app.py\n", ""),
        (["grep absent README.md"], 1, "", ""),
        (["ls absent"], 2, "", "absent"),
        (["printf 'a\\351\\033[1m'"], 0, "a\udce9\x1b[1m", ""),
        (["rm README.md"], 126, "", "blocked"),
        (["echo $(sudo id)"], 126, "", "blocked"),
        (["tail -f README.md", "--timeout", "2"], 124, "# Sample\nhello\n", "limit of 2 s"),
    ],
)
def test_output_and_exit_code(arguments, code, stdout, stderr):
    result = term_mcp("run", *arguments, APPROVAL_MODE="trusted" if code == 124 else "inspect")
    assert (result.returncode, result.stdout) == (code, stdout)
    assert stderr in result.stderr and bool(stderr) == bool(result.stderr)


def test_json_prints_the_receipt_alone():
    result = term_mcp("run", "--json", "--stdin", "-", "sort", stdin="b\na\n")
    assert json.loads(result.stdout)["stdout"] == "a\nb\n"
    assert json.loads(result.stdout) == last_receipt()


def test_output_streams_and_an_interrupt_cancels(monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    with background("echo early; sleep 100", "--timeout", "200") as process:
        assert process.stdout.readline() == "early\n"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert (last_receipt()["status"], last_receipt()["stdout"]) == ("cancelled", "early\n")


def test_a_closed_pipe_ends_the_run_quietly():
    with background("seq 1 999999999") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, "")
    assert last_receipt()["status"] == "cancelled"


def test_without_a_terminal_it_waits_in_the_queue(workspace, monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "confirm")
    with background("touch made") as process:
        notice = process.stderr.readline()
        (request,) = json.loads(term_mcp("approvals", "--json").stdout)
        assert request["approval_id"] in notice and not (workspace / "made").exists()
        assert term_mcp("approve", request["approval_id"][:6]).returncode == 0
        assert process.wait() == 0
    assert (workspace / "made").exists()


def test_a_denials_reason_reaches_the_caller():
    with background("sleep 1") as process:
        approval_id = process.stderr.readline().split()[4].rstrip(".")
        term_mcp("deny", approval_id, "--reason", "not\x1b[2J now")
        assert process.wait() == 126
        assert "not\\e[2J now" in process.stderr.read()


def test_another_process_pauses_resumes_and_cancels(monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    with background("echo up; sleep 100", "--timeout", "200") as process:
        process.stdout.readline()
        plan_id = json.loads(term_mcp("ledger", "replay", "--json").stdout)["plan_id"]
        codes = [
            term_mcp(verb, plan_id[:8]).returncode
            for verb in ("resume", "pause", "resume", "cancel")
        ]
        assert (codes, process.wait()) == ([1, 0, 0, 0], 130)


@pytest.mark.parametrize(("keys", "code"), [(["y", "Enter"], 0), (["Enter"], 126), (["C-c"], 130)])
def test_it_asks_on_its_terminal(workspace, monkeypatch, keys, code):
    monkeypatch.setenv("APPROVAL_MODE", "confirm")
    with terminal("run", "touch made", "--intent", "Make a file") as screen:
        assert "Make a file" in screen.shows("Run it? [y/N]")
        screen.press(*keys)
        screen.shows(f"exit={code}")
    assert (workspace / "made").exists() == (code == 0)


def test_type_ahead_text_and_pastes_do_not_answer_its_question(workspace, monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "confirm")
    with terminal("run", "touch made") as screen:
        screen.press("y", "Enter", "pla")
        screen.shows("Run it? [y/N] pla")
        screen.answer("y")
        screen.paste("y\n")
        screen.answer("yarn")
        screen.press("marker")
        screen.shows("Run it? [y/N] marker")
        assert not (workspace / "made").exists()
        screen.press("Enter")
        screen.answer("yes")
        assert re.search(r"Approved \w{8}: touch made", screen.shows("exit=0"))


def test_a_request_taller_than_the_terminal_is_asked_about_only_at_its_end(workspace, monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "confirm")
    with terminal("run", "rm README.md" + "\n" * 30 + "touch made") as screen:
        first_page = screen.shows("more lines")
        assert "rm README.md" in first_page and "Run it?" not in first_page
        screen.answer("y")
        screen.shows("not an answer")
        screen.answer()
        assert "touch made" in screen.shows("Run it?")
        screen.answer("n")
        screen.shows("exit=126")


def test_output_cannot_drive_the_terminal():
    with terminal("run", "printf 'kept\\n\\033[2J\\033[Hrest\\b\\n'") as screen:
        assert "kept\nrest\\x08" in screen.shows("exit=0")


def test_nothing_runs_when_the_ledger_cannot_be_written(workspace, monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    assert term_mcp("run", "pwd").returncode == 0
    result = subprocess.run(
        [TERM_MCP, "run", "touch made"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 126 and "Nothing runs without a record" in result.stderr
    assert not (workspace / "made").exists()
    assert term_mcp("ledger", "verify").returncode == 0


@pytest.mark.parametrize(
    ("line", "code", "stderr"),
    [
        ("run pwd >&-", 0, ""),
        ("run pwd <&- 2>&-", 0, ""),
        ("run pwd >/dev/full", 1, "No space left"),
        ("run --json pwd >/dev/full", 1, "No space left"),
    ],
)
def test_closed_and_full_streams(line, code, stderr):
    result = subprocess.run(["sh", "-c", f'"$0" {line}', TERM_MCP], capture_output=True, text=True)
    assert result.returncode == code and stderr in result.stderr
    assert "Traceback" not in result.stderr


def test_a_reader_that_stalls_does_not_hold_up_the_timeout(monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    with background("seq 1 100000; sleep 100", "--timeout", "4") as process:
        only_plan("timed_out")
        assert process.stdout.read().split()[-1] == "100000"
        assert process.wait() == 124


@pytest.mark.parametrize("noise", ["", "yes |"])
def test_a_suspended_owners_command_still_ends_at_its_limit(workspace, monkeypatch, noise):
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    seconds = unique_seconds()
    (workspace / "job.sh").write_text(f"sleep {seconds} & sleep 1; {noise} cat; wait\n")
    with background("sh job.sh", "--timeout", "3", "--json") as process:
        eventually(lambda: sleepers(seconds))
        process.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: not sleepers(seconds))
        finally:
            process.send_signal(signal.SIGCONT)
        assert json.loads(process.stdout.read())["status"] == "timed_out"


def test_one_key_remembers_the_prefix_that_its_question_names(workspace, monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "confirm")
    with terminal("run", "touch made") as screen:
        assert "Every command that begins `touch`" in screen.shows("Run it? [y/N]")
        screen.press("p", "Enter")
        screen.shows("exit=0")
    assert term_mcp("run", "touch other", APPROVAL_TIMEOUT=5).returncode == 0


def test_closing_the_terminal_at_its_question_leaves_no_request_behind(monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "confirm")
    # No SIGHUP comes here. From a shell, it comes only after the end of input.
    window, line = pty.openpty()
    with subprocess.Popen([TERM_MCP, "run", "touch a"], stdin=line, stdout=line, stderr=line):
        os.close(line)
        shown = b""
        while b"[y/N]" not in shown:
            shown += os.read(window, 4096)
        os.close(window)
    assert [story.plan.status for story in stories()] == ["denied"]
