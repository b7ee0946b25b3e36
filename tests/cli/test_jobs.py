"""`run --interactive` and `run --background`."""

import json
import subprocess

from tests.cli.terminal import terminal
from tests.support import TERM_MCP, eventually, term_mcp
from tests.transport.mcp.harness import approve, only_plan, stories


def test_a_person_types_into_a_repl_and_a_password_is_not_recorded(workspace, home, monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "confirm")
    with terminal("run", "-i", "python3 -q") as screen:
        assert "on a terminal" in screen.shows("Run it? [y/N]")
        screen.answer("y")
        screen.shows(">>>")
        screen.press("import getpass; len(getpass.getpass()) * 100", "Enter")
        assert screen.shows("Password:").count("import getpass") == 1
        screen.answer("plain words")
        assert "plain words" not in screen.shows("1100\n>>>")
        screen.press("C-c")
        screen.shows("KeyboardInterrupt\n>>>")
        screen.press("C-d")
        screen.shows("exit=0")
    told = term_mcp("show", only_plan("succeeded").id).stdout
    assert "[REDACTED]⏎" in told and told.count("Approved by") == 5
    assert not any(b"plain words" in path.read_bytes() for path in home.glob("ledger.db*"))


def test_a_piped_password_waits_for_its_prompt(home):
    asks = "read -rp 'Name: ' a; read -rsp 'Password: ' b; echo $a ${#b}"
    done = term_mcp("run", "-i", asks, stdin="me\nplain words\n", APPROVAL_MODE="trusted")
    assert done.stdout == "Name: me\nPassword: me 11\n"
    assert not any(b"plain words" in path.read_bytes() for path in home.glob("ledger.db*"))


def test_piped_input_is_typed_but_approves_nothing(workspace):
    done = term_mcp("run", "-i", "python3 -q", stdin="6 * 7\n", APPROVAL_MODE="trusted")
    assert done.returncode == 0 and "42\n" in done.stdout
    command = [TERM_MCP, "run", "-i", "head -1 > typed"]
    (workspace / ".settings").write_text("APPROVAL_MODE=confirm\n")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--env-file", workspace / ".settings"], **pipes) as process:
        process.stdin.write(b"words\n")
        process.stdin.flush()
        approve(only_plan("pending").request.approval_id)
        question = eventually(lambda: stories()[-1].plan.question)
        eventually((workspace / "typed").exists)
        assert (workspace / "typed").read_text() == ""
        approve(question.approval_id)
        assert process.wait(60) == 0 and b"of an input" in process.stderr.read()
    assert (workspace / "typed").read_text() == "words\n"


def test_a_background_run_ends_with_the_command_that_started_it(workspace, monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    command = [TERM_MCP, "run", "--background", "sleep 100 & echo up"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        (job,) = json.loads(term_mcp("jobs", "--json").stdout)
        assert (job["status"], job["background"]) == ("running", True)
        process.terminate()
        assert process.wait(60) == 130


def test_an_interactive_run_whose_outcome_cannot_be_recorded_says_so(workspace, home, monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    command = [TERM_MCP, "run", "-i", "echo up; until [ -e go ]; do sleep 0.05; done"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stdout.readline() == "up\n"
        (home / "ledger.db").rename(home / "moved.db")
        (workspace / "go").touch()
        said = process.stderr.read()
    assert process.returncode == 125 and "Traceback" not in said
    assert "its outcome could not be recorded" in said
