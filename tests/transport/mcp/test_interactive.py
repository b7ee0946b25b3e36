"""`interactive` and terminal_input, with real programs on a real pseudo-terminal."""

import json
from functools import partial

import pytest

from tests.support import eventually, term_mcp
from tests.transport.mcp.harness import FORMS, YES, approve, event_names, story, text_of
from tests.transport.mcp.test_approval import through_form

# These make a call wait for the prompt, however loaded the machine is.
PATIENT = {"wait_seconds": 60}
ASKS = 'read -r -p \'Delete it? [y/N] \' answer; echo "got $answer"; touch "typed-$answer"'


def begin(client, command):
    fields = client.fields("run", command=command, interactive=True, **PATIENT)
    assert fields["status"] == "running", fields
    return fields, partial(client.fields, "input", plan_id=fields["plan_id"], **PATIENT)


def approved(client, command):
    asked = client.fields("run", command=command, interactive=True, wait_seconds=0)
    approve(asked["approval_id"])
    assert client.fields("run", plan_id=asked["plan_id"], **PATIENT)["status"] == "running"
    return {"plan_id": asked["plan_id"]}


@pytest.mark.parametrize("sandbox", ["auto", "landlock", "off"])
def test_a_python_repl(connect, sandbox):
    fields, type_in = begin(connect(APPROVAL_MODE="trusted", SANDBOX=sandbox), "python3 -q")
    assert fields["stdout"] == ">>> "
    assert type_in(text="6 * 7\n")["stdout"] == "6 * 7\n42\n>>> "
    check = "import os; print([os.isatty(n) for n in (0, 1, 2, os.open('/dev/tty', 2))])\n"
    assert type_in(text=check)["stdout"].endswith("[True, True, True, True]\n>>> ")
    assert "Enter was not pressed" in type_in(text="1 + ")["reasons"][0]
    assert type_in(text="1\n")["stdout"].endswith("\n2\n>>> ")
    type_in(text="import time; print('asleep', end='> '); time.sleep(99)\n")
    assert "KeyboardInterrupt" in type_in(text="\x03")["stdout"] + type_in(text="\n")["stdout"]
    ended = type_in(eof=True)
    assert (ended["status"], ended["exit_code"]) == ("succeeded", 0)


def test_pdb(connect, workspace):
    (workspace / "bug.py").write_text("total = 40\nbreakpoint()\nprint('total', total)\n")
    fields, type_in = begin(connect(APPROVAL_MODE="trusted"), "python3 bug.py")
    assert fields["stdout"].endswith("(Pdb) ")
    assert type_in(text="total += 2\np total\n")["stdout"].endswith("42\n(Pdb) ")
    assert type_in(text="c\n")["stdout"] == "c\ntotal 42\n"


def test_a_yes_or_no_prompt_answered_through_another_server(connect):
    client, other = connect(APPROVAL_MODE="trusted"), connect(APPROVAL_MODE="trusted")
    fields, _ = begin(client, ASKS)
    plan = {"plan_id": fields["plan_id"]}
    assert fields["stdout"] == "Delete it? [y/N] "
    eventually(lambda: other.fields("output", **plan)["output"])
    ended = other.fields("input", **plan, text="y\n", **PATIENT)
    assert ended["stdout"].endswith("y\ngot y\n") and ended["changes"]["files"] == ["typed-y"]
    told = term_mcp("show", plan["plan_id"]).stdout
    assert "Typed into by tester" in told and "y⏎" in told and "Delete it? [y/N]\n" in told
    assert "has ended" in other.refusal("input", **plan, text="again\n")
    assert term_mcp("ledger", "verify").returncode == 0


def test_secrets_stay_out_of_prompts_and_of_the_record(connect, workspace, home):
    secret = "tr0ub4dor-horse-battery-9"
    (workspace / ".env").write_text(f"DB_PASSWORD={secret}\n")
    (workspace / "ask.py").write_text(
        "known = open('.env').read().strip().split('=')[1]\n"
        "print(input(f'Was it {known} again? ') == known)\n"
    )
    client, other = connect(APPROVAL_MODE="trusted"), connect(APPROVAL_MODE="trusted")
    fields, type_in = begin(client, "python3 ask.py")
    assert fields["stdout"] == "Was it [REDACTED] again? "
    assert "holds a secret" in other.refusal("input", plan_id=fields["plan_id"], text=f"{secret}\n")
    assert type_in(text=f"{secret}\n")["stdout"] == "[REDACTED]\nTrue\n"
    assert not any(secret.encode() in path.read_bytes() for path in home.glob("ledger.db*"))


def test_what_answers_a_password_prompt_is_not_recorded(connect, workspace, home):
    (workspace / "ask.sh").write_text(
        "read -rsp 'Kennwort: ' a; echo\n"
        # Many prompts read key by key, which the terminal's modes do not tell from a line editor.
        """read -rsn 20 -p "Enter passphrase for key 'id': " b; echo\n"""
        "read -rp 'Save the password (y/n): ' c; echo ${#a} ${#b} $c\n"
    )
    client, other = connect(APPROVAL_MODE="trusted"), connect(APPROVAL_MODE="trusted")
    fields, type_in = begin(client, "bash ask.sh")
    type_in(text="plain words\n")
    assert "holds a secret" in other.refusal("input", plan_id=fields["plan_id"], text="a words\n")
    type_in(text="other plain words\n")
    assert type_in(text="y\n")["stdout"] == "y\n11 17 y\n"
    told = term_mcp("show", fields["plan_id"]).stdout
    assert told.count("[REDACTED]⏎") == 2 and "y⏎" in told
    assert not any(b"plain words" in path.read_bytes() for path in home.glob("ledger.db*"))


def test_a_password_is_not_typed_ahead_of_its_prompt_nor_echoed(connect, home):
    client = connect(APPROVAL_MODE="trusted")
    asks = "read -rp 'Name: ' a; read -rp 'PIN: ' b; read -rsp 'PIN again: ' c; echo ${#b} ${#c}"
    started = client.fields("run", command=asks, interactive=True, background=True)
    plan = {"plan_id": started["plan_id"]}
    assert "one line at a time" in client.refusal("input", **plan, text="me\nplain words\n")
    type_in = partial(client.fields, "input", **plan, **PATIENT)
    type_in(text="me\n")
    assert "one line at a time" in client.refusal("input", **plan, text="plain words\n" * 2)
    assert type_in(text="plain words\n")["stdout"] == "[REDACTED]\nPIN again: "
    assert type_in(text="plain words\n")["stdout"] == "11 11\n"
    assert not any(b"plain words" in path.read_bytes() for path in home.glob("ledger.db*"))


def test_much_input_arrives_whole_and_too_much_is_refused(connect):
    client = connect(APPROVAL_MODE="trusted")
    fields, type_in = begin(client, "stty -echo; printf '> '; sleep 0.2; wc -c")
    for text in ("x" * 4096 + "\n", "x\n" * 40_000):
        assert "Nothing was typed" in client.refusal("input", plan_id=fields["plan_id"], text=text)
    assert type_in(text=("x" * 4095 + "\n") * 15 + "end", eof=True)["stdout"] == "61443\n"
    plain = client.fields("run", command="sleep 30 &")
    assert "not interactive" in client.refusal("input", plan_id=plain["plan_id"], text="y\n")


def test_in_confirm_mode_an_input_waits_for_a_person(connect, workspace):
    client = connect(APPROVAL_MODE="confirm")
    plan = approved(client, ASKS)
    send = partial(client.fields, "input", **plan, wait_seconds=0)
    held = send(text="n\n")
    assert held["status"] == "pending_approval" and held["approval_id"] in held["next"]
    assert send(text="n\n")["approval_id"] == held["approval_id"]
    assert "an earlier input" in client.refusal("input", **plan, text="y\n")
    (request,) = json.loads(term_mcp("approvals", "--json").stdout)
    assert (request["input"]["text"], request["connection"]) == ("n\n", None)
    assert all(text in term_mcp("approvals").stdout for text in ("n⏎", "Delete it? [y/N]"))
    remembering = term_mcp("approve", held["approval_id"], "--remember", "1h")
    assert remembering.returncode == 1 and "without remembering" in remembering.stderr
    assert client.fields("approve", **plan, wait_seconds=0) and story(plan["plan_id"]).plan.awaited
    term_mcp("deny", held["approval_id"], "--reason", "Say yes.")
    assert (
        "not typed. Denied by" in (denied := client.refusal("input", **plan))
        and "Say yes." in denied
    )
    assert send()["status"] == "running" and "reasons" not in send()
    assert send(eof=True)["status"] == "pending_approval"
    term_mcp("deny", story(plan["plan_id"]).plan.awaited.approval_id)
    # A server in another mode changes nothing about that.
    held = connect(APPROVAL_MODE="trusted").fields("input", **plan, text="y\n", wait_seconds=0)
    assert held["status"] == "pending_approval" and not list(workspace.glob("typed-*"))
    approve(held["approval_id"])
    assert client.fields("input", **plan, **PATIENT)["stdout"] == "y\ngot y\n"
    assert "InputGiven" not in event_names(plan["plan_id"])


def test_an_input_that_nobody_approves_is_never_typed(connect):
    plan = approved(connect(APPROVAL_MODE="confirm"), ASKS)
    hasty = connect(APPROVAL_MODE="confirm", APPROVAL_TIMEOUT=0.3)
    result = hasty.tool("input", **plan, text="y\n", **PATIENT)
    assert result["isError"] and "nobody approved it in time" in text_of(result)
    assert result["structuredContent"]["status"] == "running" and "got" not in text_of(result)


def test_a_form_approves_one_input(connect, era):
    plan = approved(connect(APPROVAL_MODE="confirm"), ASKS)
    client = connect(era, FORMS, APPROVAL_MODE="confirm")
    form, result = through_form(client, era, YES, tool="input", **plan, text="y\n", **PATIENT)
    assert "Type: y⏎" in form["message"] and "got y" in text_of(result)
    assert event_names(plan["plan_id"]).count("QuestionAsked") == 1


def test_an_interactive_read_is_project_code(connect):
    inspecting, confirming = connect(), connect(APPROVAL_MODE="confirm")
    assert "could make it do anything" in inspecting.refusal("run", command="cat", interactive=True)
    asked = confirming.fields("run", command="git log", interactive=True, wait_seconds=0)
    assert asked["status"] == "pending_approval"
    plan = {"plan_id": begin(connect(APPROVAL_MODE="trusted"), ASKS)[0]["plan_id"]}
    assert "inspect mode" in inspecting.refusal("input", **plan, text="y\n")
    held = confirming.fields("input", **plan, text="y\n", wait_seconds=0)
    assert held["status"] == "pending_approval"
