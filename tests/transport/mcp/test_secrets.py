"""Secrets, stand-ins and live output, through the real server."""

import random
import shlex
import subprocess

from ledger.sandbox.stand_ins import MAX_GUESSES
from tests.ledger.redaction.test_redaction import BODY, GITHUB, KEY_LINES, MARK, OPAQUE, TOKENS
from tests.ledger.redaction.test_views import ESCAPES, shows_part_of, sprinkled
from tests.support import TERM_MCP, eventually, term_mcp
from tests.transport.mcp.harness import text_of


def plant(workspace, **files):
    for folder, text in files.items():
        (workspace / folder).mkdir(exist_ok=True)
        (workspace / folder / ".env").write_text(text)


def test_no_secret_with_escapes_in_it_reaches_a_reply_the_ledger_or_an_export(
    connect, workspace, home
):
    generator = random.Random(14)
    secrets = [prefix + generator.randbytes(18).hex() for prefix in ("gh" + "p_", "np" + "m_")]
    secrets += [OPAQUE, TOKENS[3]]
    (workspace / ".env").write_text(f"API_KEY={OPAQUE}\n")
    (workspace / "src" / "plain.txt").write_text("".join(f"use {secret}\n" for secret in secrets))

    def disguised():
        return " ".join(sprinkled(each, generator, [*ESCAPES, "\b"]) for each in secrets)

    (workspace / "log.txt").write_bytes("".join(disguised() + "\n" for _ in range(50)).encode())
    client = connect(APPROVAL_MODE="confirm")
    results = [
        client.tool("run", command=command)
        for command in ("cat log.txt", "grep -r --color=always -e p_ -e 7Z -e '[a-f]' .")
    ]
    assert results[0]["structuredContent"]["redacted"] == 50 * len(secrets)
    for _ in range(8):
        command = f"cat; echo {shlex.quote(disguised())} >&2"
        results.append(client.tool("run", command=command, stdin=disguised(), intent=disguised()))
        assert results[-1]["structuredContent"]["redacted"] == 2 * len(secrets)
    waiting = client.fields("run", command=f"touch {'a' * 90} {secrets[0]}", wait_seconds=0)
    assert term_mcp("deny", waiting["approval_id"], "--reason", disguised()).returncode == 0
    seen = [text_of(result) for result in results]
    seen += [path.read_bytes().decode("utf-8", "replace") for path in home.glob("ledger.db*")]
    for form in ("bundle", "csv", "html"):
        done = term_mcp("export", "--format", form)
        assert MARK in done.stdout, done.stderr
        seen.append(done.stdout)
    for text in seen:
        for spelled, character in (("\\u001b", "\x1b"), ("\\r", "\r"), ("\\b", "\b")):
            text = text.replace(spelled, character)
        # The pieces of a prefix such as `ghp_` are no secret, and five hex digits occur by chance.
        assert not any(shows_part_of(secret[4:], text, 9) for secret in secrets)


def test_comparing_and_measuring_hidden_files_gives_no_false_answer(connect, workspace):
    plant(
        workspace, old="A=canary1\nB=2\n", new="A=canary2\nB=2\n", same="A=canary1\nB=2\n", none=""
    )
    client = connect()

    def check(*commands):
        for command in commands:
            real = subprocess.run(["bash", "-c", command], cwd=workspace, capture_output=True)
            fields = client.fields("run", command=command)
            assert (fields["exit_code"], fields["stdout"]) == (
                real.returncode,
                real.stdout.decode(),
            )

    measures = (
        "find . -name .env -type f -empty",
        "find . -name .env -printf '%p %s %m %T@\\n'",
        "find old new -type f -exec wc -lc {} +",
    )
    check("diff -rq old new", "diff -r old same", "git diff --no-index --quiet old new", *measures)
    for command in ("diff -r old new", "grep -rc A old", "grep -rL A old", "grep -r canary ."):
        result = client.tool("run", command=command)
        assert "canary" not in text_of(result) and "stand-ins: " in text_of(result), command
    assert "reasons" not in client.fields("run", command="grep -r greet .")
    plant(workspace, same="A=canary1\nB=2\nC=3\n", none="D=4")
    check("diff -rq old same", *measures)


def test_a_fresh_copy_of_a_hidden_file_compares_as_it_is(connect, workspace):
    (workspace / ".env").write_text("A=canary1\n")
    client = connect(APPROVAL_MODE="trusted")
    client.fields("run", command="pwd")
    for text, exit_code in (("A=canary1\n", 0), ("A=canary2\n", 1)):
        (workspace / ".env.bak").write_text(text)
        found = client.fields("run", command="grep -r greet .")
        assert (found["exit_code"], found.get("stderr", "")) == (0, "")
        compared = client.tool("run", command="diff $(ls -A | grep ^.en)")
        assert compared["structuredContent"]["exit_code"] == exit_code
        assert "canary" not in text_of(compared)


def test_stand_ins_do_not_answer_guess_after_guess(connect, workspace):
    plant(workspace, real="PIN=1234\n")
    client = connect()
    client.fields("run", command="pwd")
    for number in range(MAX_GUESSES):
        plant(workspace, guess=f"PIN={number:04}\n")
        assert client.fields("run", command="diff -r real guess")["exit_code"] == 1
    answers = []
    for guess in ("PIN=1234\n", "PIN=9999\n"):
        plant(workspace, guess=guess)
        commands = ("diff -r real guess", "grep -r '' real guess")
        replies = [client.fields("run", command=command) for command in commands]
        answers.append([(one["exit_code"], one["stdout"], one["stderr"]) for one in replies])
    assert answers[0] == answers[1] and answers[0][0][0] == 2


def test_copies_of_env_files_and_parts_of_keys_are_not_printed(connect, workspace):
    for name in (".env~", ".env-local", "prod.env"):
        (workspace / name).write_text("canary\n")
    (workspace / "deploy").write_text("\n".join(KEY_LINES))
    client = connect()
    for command in ("cat .env~", "cat .env-local", "cat prod.env"):
        assert client.fields("run", command=command)["status"] == "blocked"
    for command in ("sed -n 2,3p deploy", f"grep -rn -e canary -e '^{BODY[1][0]}' ."):
        text = text_of(client.tool("run", command=command))
        assert "canary" not in text and not any(line[:12] in text for line in BODY)


def test_a_python_script_shows_its_lines_and_its_prompt_while_it_runs(connect, workspace):
    script = f"import time\nprint('one')\nprint('Use {GITHUB}? ', end='')\ntime.sleep(60)"
    (workspace / "ask.py").write_text(script)
    client = connect(APPROVAL_MODE="trusted")
    plan_id = client.fields("run", command="python3 ask.py", wait_seconds=0)["plan_id"]

    def printed():
        return client.fields("run", plan_id=plan_id, wait_seconds=0).get("stdout")

    eventually(lambda: printed() == f"one\nUse {MARK}? ")
    client.tool("cancel", plan_id=plan_id)
    ended = client.fields("run", plan_id=plan_id)
    assert (ended["status"], ended["stdout"]) == ("cancelled", f"one\nUse {MARK}? ")


def test_a_reply_has_the_last_frame_and_the_command_line_every_byte(connect, workspace):
    data = b"".join(b"\r%d of 2000 done" % n for n in range(1, 2001)) + b"\r\nend\r\n"
    (workspace / "build.log").write_bytes(data)
    fields = connect().fields("run", command="cat build.log")
    assert fields["stdout"] == "2000 of 2000 done\nend\r\n" and "last frame" in fields["reasons"][0]
    assert subprocess.check_output([TERM_MCP, "run", "cat build.log"]) == data
