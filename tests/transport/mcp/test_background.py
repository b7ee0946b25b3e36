"""Runs that outlast their call: `background`, `&`, terminal_jobs, and live output anywhere."""

import json
import os
import resource
import select
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from ledger.store.home import Home
from ledger.store.live_output import read_live_output
from tests.support import TERM_MCP, eventually, git, term_mcp
from tests.transport.mcp.harness import approve, story

UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
def client(connect):
    return connect(APPROVAL_MODE="trusted", COMMAND_TIMEOUT=60)


def shows(client, plan, text):
    return eventually(lambda: text in (seen := client.fields("output", **plan)["output"]) and seen)


def started(client, command, **options):
    fields = client.fields("run", command=command, **options)
    assert fields["status"] == "running", fields
    return {"plan_id": fields["plan_id"]}


def processes_with(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path.parent.name] * (word.encode() in path.read_bytes())
        except OSError:
            continue
    return found


def test_a_server_outlasts_the_time_limit_and_takes_no_ordinary_slot(connect):
    client = connect(APPROVAL_MODE="trusted", MAX_PROCESSES=1)
    server = started(client, "python3 -m http.server 8123 --bind 127.0.0.1", background=True)
    shows(client, server, "Serving HTTP")
    assert story(server["plan_id"]).private(story(server["plan_id"]).plan.terms).timeout_ms == 0
    assert "# Sample" in client.fields("run", command="curl -s 127.0.0.1:8123/README.md")["stdout"]
    second = started(client, "sleep 100 &")
    jobs = client.fields("jobs")["jobs"]
    assert [(job["plan_id"], job["status"], job["background"]) for job in jobs] == [
        (server["plan_id"], "running", True),
        (second["plan_id"], "planned", True),
    ]
    assert "running, background  $ python3 -m http.server" in term_mcp("jobs").stdout
    assert client.fields("cancel", **second)["cancelled"] and client.fields("cancel", **server)
    assert client.fields("run", **server)["status"] == "cancelled"
    assert client.fields("jobs") == {"jobs": []}


def test_which_lines_end_in_an_ampersand(client):
    for line in ("true &", "true & # note\n", "cd src; true && true &\n\n", "cat <<E &\nx\nE"):
        assert story(client.fields("plan", command=line)["id"]).plan.is_background, line
    for line in ("echo '&'", "echo \\&", "true & true", "(true)", "true # &", "ls 2>&1"):
        assert not story(client.fields("plan", command=line)["id"]).plan.is_background, line


@pytest.mark.parametrize(
    ("line", "options", "code"),
    [
        (f"({UNTIL_GO}; echo late; exit 3) &", {}, 3),
        (f"({UNTIL_GO}; echo late) & true &", {}, 0),
        (f"setsid sh -c '{UNTIL_GO}; echo late' & echo", {"background": True}, 0),
    ],
)
def test_it_lasts_until_its_last_process_ends(client, workspace, line, options, code):
    plan = started(client, line, **options)
    assert client.fields("run", **plan, wait_seconds=0.3)["status"] == "running"
    (workspace / "go").touch()
    ended = client.fields("run", **plan)
    assert (ended["exit_code"], ended["stdout"].strip()) == (code, "late")
    assert "reasons" not in ended


def test_it_keeps_a_timeout_that_it_asked_for(client):
    first = client.fields("run", command="sleep 100 & true", background=True, timeout_seconds=0.5)
    assert client.fields("run", plan_id=first["plan_id"])["status"] == "timed_out"


def test_a_reply_names_the_leftovers_that_were_killed(client):
    daemon = "python3 -c \"import subprocess as s; s.Popen(['sleep', '99'], start_new_session=1)\""
    for line in ("sleep 99 & sleep 0.2", daemon):
        fields = client.fields("run", command=line)
        (reason,) = fields["reasons"]
        assert fields["status"] == "succeeded" and "(sleep)" in reason and "`background`" in reason
    assert "reasons" not in client.fields("run", command="sleep 0.01 & wait; touch made")


def test_an_approval_and_a_grant_cover_how_it_runs(connect):
    client = connect(APPROVAL_MODE="confirm", COMMAND_TIMEOUT=60)
    line = {"command": "touch made", "wait_seconds": 0, "timeout_seconds": 60}
    asked = client.fields("run", **line)
    assert term_mcp("approve", asked["approval_id"], "--remember", "1h").returncode == 0
    assert client.fields("run", **line | {"wait_seconds": 30})["status"] == "succeeded"
    for way in ("background", "interactive"):
        assert client.fields("run", **line, **{way: True})["status"] == "pending_approval"
        assert "part of a plan" in client.refusal("run", plan_id=asked["plan_id"], **{way: True})
    read = client.fields("run", command="tail -f README.md &", wait_seconds=0)
    queue = term_mcp("approvals").stdout
    assert "in the background" in queue and "no time limit" in queue and "on a terminal" in queue
    approve(read["approval_id"])
    assert client.fields("run", plan_id=read["plan_id"])["status"] == "running"
    shows(client, {"plan_id": read["plan_id"]}, "# Sample")


def test_live_output_reaches_other_processes_redacted(connect, workspace, tmp_path, monkeypatch):
    home = tmp_path / ("deep" * 30) / "home"
    monkeypatch.setenv("TERM_MCP_HOME", str(home))
    client, other = connect(APPROVAL_MODE="trusted"), connect()
    script = "print(open('.' + 'env').read()); print('\\x1b[2Jhalf', end=' ')"
    (workspace / "tell.py").write_text(script)
    plan = started(
        client, f"echo one; {UNTIL_GO}; python3 tell.py; {UNTIL_GO.replace('go', 'end')} &"
    )
    shows(other, plan, "one\n")
    assert "  one\n" in term_mcp("show", plan["plan_id"]).stdout
    command = ["timeout", "120", TERM_MCP, "show", "--follow", plan["plan_id"][:8]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        assert "  one\n" in iter(follower.stdout.readline, "")
        (workspace / ".env").write_text("DB_PASSWORD=set-after-it-began-41\n")
        (workspace / "go").touch()
        assert shows(other, plan, "half ") == "one\nDB_PASSWORD=[REDACTED]\n\nhalf "
        (workspace / "end").touch()
        rest = follower.stdout.read()
    assert rest.startswith("  DB_PASSWORD=[REDACTED]\n  \n  half \n") and "Succeeded" in rest
    assert follower.returncode == 0 and "Asked by" not in rest
    eventually(lambda: not os.listdir(home / "live"))


def test_a_killed_server_leaves_no_process_and_no_output(client, connect, home):
    mark = f"{os.getpid()}.5"
    plans = [
        started(
            client,
            f"printf un%s seen; echo; setsid sleep 1{mark} & trap '' HUP TERM; sleep 1{mark} &",
        ),
        started(client, f"trap '' HUP; printf '> '; sleep 1{mark}", interactive=True),
        started(client, f"sleep 1{mark}", background=True),
    ]
    other = connect(APPROVAL_MODE="trusted")
    shows(other, plans[0], "unseen")
    eventually(lambda: len(processes_with(f"sleep\0001{mark}")) == 4)
    client.process.send_signal(signal.SIGKILL)
    eventually(lambda: not processes_with(mark))
    assert term_mcp("show", "--follow", plans[0]["plan_id"]).returncode == 0
    assert other.fields("output", **plans[0])["output"] == ""
    assert not any(b"unseen" in path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert other.fields("jobs") == {"jobs": []}
    assert [other.fields("run", **plan)["status"] for plan in plans] == ["failed"] * 3
    successor = started(other, "sleep 100 &")
    eventually(lambda: os.listdir(home / "live") == [successor["plan_id"]])


def test_it_is_not_blamed_for_what_a_person_or_a_shorter_run_changes(client, workspace):
    server = started(client, "(echo up; while sleep 0.02; do echo on; done) > dev.log &")
    eventually((workspace / "dev.log").exists)
    (workspace / "README.md").write_text("the person's edit\n")
    short = client.fields("run", command="sleep 0.2; python3 -c \"open('made', 'w')\"")
    assert short["changes"]["files"] == ["made"]
    assert client.fields("undo", plan_id=short["plan_id"])["status"] == "succeeded"
    (workspace / "src/app.py").write_text("another\n")
    client.fields("cancel", **server)
    assert client.fields("run", **server)["changes"]["files"] == ["dev.log"]
    for path in ("README.md", "src/app.py"):
        (line,) = term_mcp("log", "--path", path).stdout.splitlines()
        assert "changed outside" in line and f"or by {server['plan_id'][:8]}" in line
    record = json.loads(term_mcp("show", server["plan_id"], "--json").stdout)
    assert record["files_changed"] == 1


def test_its_replies_say_what_became_of_protected_files(client, workspace):
    server = started(client, "python3 -m http.server &")
    shows(client, server, "Serving HTTP")
    git(workspace, "config", "branch.main.remote", "origin")
    (workspace / ".mcp.json").write_text("{}")
    eventually((workspace / ".mcp.json.set-aside").exists)
    created, replaced = client.fields("run", **server, wait_seconds=0)["reasons"]
    assert ".mcp.json was set aside" in created and ".git/config was replaced" in replaced
    assert b".mcp.json was set aside" in client.process.stderr.read1()
    eventually(lambda: "read-only again" in str(client.fields("run", **server, wait_seconds=0)))
    assert client.fields("run", **server, wait_seconds=0)["status"] == "running"


@pytest.mark.parametrize(("options", "folder"), [("", "lib/.git"), ("--bare", "lib")])
def test_a_repository_that_it_makes_is_vetted(client, workspace, options, folder):
    script = f"git init -q {options} lib; echo '[core] pager = planted' >> {folder}/config"
    (workspace / "step.sh").write_text(script)
    ended = client.fields("run", **started(client, "sh step.sh &"))
    assert "core.pager" in ended["reasons"][0]
    assert "planted" not in (workspace / folder / "config").read_text()


def test_live_output_outlasts_a_moment_with_no_free_descriptor(client, home):
    plan_id = started(client, "echo up; sleep 100", background=True)["plan_id"]

    def printed():
        return (output := read_live_output(Home(home), plan_id)) and output.stdout.text()

    eventually(printed)
    limits = resource.prlimit(client.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(client.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    assert not printed()
    resource.prlimit(client.process.pid, resource.RLIMIT_NOFILE, limits)
    assert eventually(printed, 10) == "up\n"
    client.process.terminate()
    assert b"Traceback" not in client.process.stderr.read()


def test_a_server_still_answers_and_stops_after_it_meets_a_damaged_start(client, home):
    plan_id = started(client, "sleep 100", background=True)["plan_id"]
    client.fields("run", command="pwd")
    assert term_mcp("ledger", "checkpoint").returncode == 0
    with closing(sqlite3.connect(Home(home).database, isolation_level=None)) as db:
        db.execute("DROP TRIGGER events_never_change")
        query = "UPDATE events SET public = substr(public, 2) WHERE stream = ? AND idx IN running"
        db.execute(query, (plan_id,))
    client.fields("run", command="pwd")
    try:
        # It looks for lost runs after each checkpoint.
        assert select.select([client.process.stderr], [], [], 30)[0]
        assert client.fields("run", command="echo alive")["stdout"] == "alive\n"
        client.process.terminate()
        client.process.wait(30)
    finally:
        client.process.kill()
    said = client.process.stderr.read().decode()
    assert "damaged" in said and "Traceback" not in said
