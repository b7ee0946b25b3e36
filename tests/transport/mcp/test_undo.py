"""What servers record of the workspace, and an agent's undo."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from ledger.store.home import Home
from ledger.workspace.batches import Batches
from ledger.workspace.store import find_workspace, saved_files
from tests.cli.test_history import log, ok, run
from tests.ledger.workspace.harness import picture, write
from tests.support import eventually, git, term_mcp
from tests.transport.mcp.harness import approve, text_of


def test_a_reply_names_its_changes_and_an_agent_takes_them_back(connect, workspace, era):
    client, before = connect(era, APPROVAL_MODE="trusted"), picture(workspace)
    assert "changes" not in client.fields("run", command="ls")
    done = client.tool("run", command="rm -r src; echo x >> README.md; echo y > new")
    changes = {"modified": 1, "created": 1, "deleted": 1}
    changes["files"] = ["README.md", "new", "src/app.py"]
    assert done["structuredContent"]["changes"] == changes and "src/app.py" in text_of(done)
    undone = client.fields("undo", plan_id=done["structuredContent"]["plan_id"])
    assert undone["status"] == "succeeded" and "bring back  src/app.py" in undone["stdout"]
    assert picture(workspace) == before
    assert "changed none" in client.refusal(
        "undo", plan_id=client.fields("run", command="ls")["plan_id"]
    )


def test_an_agents_undo_is_a_write_and_never_forces(connect, workspace):
    plan_id = run("echo agent > a; echo agent > b")
    assert connect().fields("undo", plan_id=plan_id)["status"] == "blocked"
    client = connect(APPROVAL_MODE="confirm")
    for expected in ("failed", "succeeded"):
        pending = client.fields("undo", plan_id=plan_id, wait_seconds=0)
        assert pending["status"] == "pending_approval" and "a, b" in pending["reasons"][0]
        write(workspace, "b", text="mine\n" if expected == "failed" else "agent\n")
        approve(pending["approval_id"])
        result = client.tool("run", plan_id=pending["plan_id"])
        assert result["structuredContent"]["status"] == expected
        assert result["isError"] == (workspace / "a").exists() == (expected == "failed")
    pending = client.fields("undo", plan_id=result["structuredContent"]["plan_id"], wait_seconds=0)
    client.fields("plan", plan_id=pending["plan_id"], command="touch c")
    assert (log()[0]["kind"], log()[0]["what"]) == ("command", "touch c")
    ok("ledger", "verify")


def test_a_database_that_a_server_holds_open_is_not_replaced(connect, workspace):
    def sql(statement):
        return (
            f"import sqlite3, time; c = sqlite3.connect('app.db'); c.executescript('{statement}')"
        )

    client = connect(APPROVAL_MODE="trusted")
    run(f'python3 -c "{sql("CREATE TABLE t AS SELECT 1")}"')
    serve = f'python3 -c "{sql("SELECT * FROM t")}; print(1); time.sleep(200)" 3< README.md'
    server = {"plan_id": client.fields("run", command=serve, background=True)["plan_id"]}
    eventually(lambda: client.fields("output", **server)["output"])
    before = (workspace / "app.db").read_bytes()
    plan_id = run(f'python3 -c "{sql("DELETE FROM t")}"; echo more >> README.md')
    after = picture(workspace)
    by_person = term_mcp("undo", "--yes")
    for said in (by_person.stderr, client.refusal("undo", plan_id=plan_id)):
        assert re.search(r"Open for writing in python\S* \(process \d+\): app.db\. Stop", said)
    assert by_person.returncode == 1 and picture(workspace) == after
    assert client.fields("cancel", **server)["cancelled"]
    assert client.fields("undo", plan_id=plan_id)["status"] == "succeeded"
    assert (workspace / "app.db").read_bytes() == before


def test_what_a_person_does_beside_an_idle_repl_is_saved_and_stays_theirs(connect, workspace, home):
    def is_idle():
        with saved_files(Home(home)) as store:
            batches = Batches(store.db, find_workspace(store, str(workspace)))
            return any(batch.cause.is_idle for batch in batches.unrecorded())

    client = connect(APPROVAL_MODE="trusted")
    started = client.fields("run", command="python3 -q", interactive=True, wait_seconds=60)
    repl = {"plan_id": started["plan_id"], "wait_seconds": 60}
    client.fields("input", **repl, text="open('first', 'w').close()\n")
    eventually(is_idle)
    write(workspace, "mine.md", "README.md", text="my afternoon\n")
    # Neither a silence nor an unfinished line is a prompt.
    slow = "import time; print('Wait...', end=''); time.sleep(1.5); open('README.md', 'w').close()"
    client.fields("input", **repl, text=f"{slow}\n")
    eventually(lambda: not (workspace / "README.md").read_text() and is_idle())
    write(workspace, "later.md")
    client.fields("cancel", plan_id=repl["plan_id"])
    assert client.fields("run", **repl)["changes"]["files"] == ["README.md", "first"]
    assert f"or by {repl['plan_id'][:8]}" in ok("log", "--path", "mine.md")
    ok("undo", "--yes")
    assert (workspace / "README.md").read_text() == "my afternoon\n"
    assert git(workspace, "status", "--short") == " M README.md\n?? later.md\n?? mine.md\n"


def test_only_a_person_restores_a_protected_path(connect, workspace):
    run("true > first")
    write(workspace, ".mcp.json", ".git/hooks/pre-commit")
    run("true > second")
    ok("undo", log("--path", ".mcp.json")[0]["id"], "--yes")
    removal, client = log()[0]["id"], connect(APPROVAL_MODE="trusted")
    refusal = client.refusal("undo", plan_id=removal)
    assert "only a person" in refusal and ".git/hooks/pre-commit, .mcp.json" in refusal
    assert not (workspace / ".mcp.json").exists()
    ok("undo", removal, "--yes")
    assert (workspace / ".mcp.json").exists()

    # Each part is harmless while the other is absent, so no run's vetting would see them together.
    head = "mkdir -p x/objects x/refs; echo 'ref: refs/heads/main' > x/HEAD"
    config = "mkdir -p x; echo '[core] fsmonitor = touch ran' > x/config"
    for name, first, second in (("x/config", config, head), ("x/HEAD", head, config)):
        client.fields("run", command=f"rm -rf x; {first}")
        removal = client.fields("run", command=f"rm {name}")["plan_id"]
        client.fields("run", command=second)
        assert f"only a person can restore it: {name}" in client.refusal("undo", plan_id=removal)
        assert not (workspace / name).exists()


def test_a_persons_edits_are_not_blamed_on_a_running_server(connect, workspace):
    client = connect(APPROVAL_MODE="trusted")
    server = client.fields("run", command="touch ready; sleep 15", wait_seconds=0)["plan_id"]
    eventually((workspace / "ready").exists)
    write(workspace, "by-a-person")
    assert client.fields("run", command="touch short")["changes"]["files"] == ["short"]
    client.tool("cancel", plan_id=server)
    assert "[2 files changed while it ran]" in ok("log", "--plan", server)
    told = ok("show", server)
    assert "Changed while it ran: 2 files" in told and "short" not in told


def test_the_changes_of_a_killed_server_are_recorded_by_the_next_process(connect, workspace, home):
    client = connect(APPROVAL_MODE="trusted")
    command = "rm README.md; touch made; sleep 15"
    plan_id = client.fields("run", command=command, wait_seconds=0)["plan_id"]
    eventually((workspace / "made").exists)
    client.process.send_signal(signal.SIGKILL)
    client.process.wait()
    (home / "policy.toml").write_text("broken = [")
    listed, undone = term_mcp("log"), term_mcp("undo", "--yes")
    assert (listed.returncode, undone.returncode) == (0, 2) and "policy.toml" in listed.stderr
    (home / "policy.toml").unlink()
    (entry,) = log()
    assert (entry["id"], entry["status"], entry["files_changed"]) == (plan_id, "lost", 2)
    ok("undo", "--yes")
    assert git(workspace, "status", "--short") == ""
    ok("ledger", "verify")


def test_an_agent_undoes_the_run_of_a_server_that_was_killed_beside_its_own(connect, workspace):
    killed, other = (connect(APPROVAL_MODE="trusted") for _ in range(2))
    other.fields("run", command="true > README.md")
    plan_id = killed.fields("run", command="touch made; sleep 15", wait_seconds=0)["plan_id"]
    eventually((workspace / "made").exists)
    killed.process.send_signal(signal.SIGKILL)
    killed.process.wait()
    assert other.fields("undo", plan_id=plan_id)["changes"] == {"deleted": 1, "files": ["made"]}


def test_what_a_person_does_after_a_kill_is_not_the_lost_runs(connect, workspace, home):
    client = connect(APPROVAL_MODE="trusted")
    command = "sleep 3.5; touch made; sleep 60"
    plan_id = client.fields("run", command=command, wait_seconds=0)["plan_id"]
    eventually((workspace / "made").exists)
    client.process.kill()
    client.process.wait()
    time.sleep(3.1)
    write(workspace, "essay.md", "README.md")
    git(workspace, "commit", "--quiet", "--all", "--message", "Mine")
    undone = connect(APPROVAL_MODE="trusted").fields("undo", plan_id=plan_id)
    assert undone["changes"]["files"] == ["made"]
    assert git(workspace, "status", "--short") == "?? essay.md\n"
    assert git(workspace, "log", "-1", "--format=%s") == "Mine\n"
    assert not list(home.rglob("*.alive"))


def test_refs_that_changed_while_no_git_command_ran_are_for_a_person_to_undo(connect, workspace):
    client = connect(APPROVAL_MODE="trusted")
    waits = "touch begun; until [ -e go ]; do sleep 0.05; done"
    plan = {"plan_id": client.fields("run", command=waits, wait_seconds=0)["plan_id"]}
    eventually((workspace / "begun").exists)
    git(workspace, "branch", "keep")
    write(workspace, "go")
    assert client.fields("run", **plan)["status"] == "succeeded"
    for said in (client.refusal("undo", **plan), ok("undo", "--dry-run")):
        assert "has no git command, so a person may have changed branch keep." in said
    tagged = client.fields("run", command="git tag v1")
    undone = client.fields("undo", plan_id=tagged["plan_id"])
    assert "take back   the changes to tag v1" in undone["stdout"]
    assert client.fields("undo", plan_id=undone["plan_id"])["status"] == "succeeded"
    newer = run("mkdir -p node_modules/a && touch node_modules/a/b")
    assert f"The newer {newer[:8]} changed only rebuilt folders" in ok("undo", "--dry-run")


def test_runs_at_once_each_get_the_changes_in_their_own_checkout(connect, workspace):
    git(workspace, "worktree", "add", "--quiet", "trees/x")
    client = connect(APPROVAL_MODE="trusted")
    waits = "eval 'echo up; until [ -e go ]; do sleep 0.05; done'"
    inner = client.fields("run", command=f"{waits}; git tag v1", cwd="trees/x", wait_seconds=0)
    outer = client.fields("run", command=waits, wait_seconds=0)
    for plan in (inner, outer):
        eventually(lambda plan=plan: client.fields("output", plan_id=plan["plan_id"])["output"])
    write(workspace, "trees/x/early")
    git(workspace, "tag", "early")
    for plan, files in ((outer, ["go"]), (inner, ["trees/x/early", "trees/x/go"])):
        (workspace / files[-1]).touch()
        changes = client.fields("run", plan_id=plan["plan_id"])["changes"]
        assert (changes["files"], "git" in changes) == (files, plan is inner)


def test_a_server_saves_ahead_and_records_what_an_editor_changed(connect, workspace):
    run("touch first")
    write(workspace, "README.md", text="edited\n")
    connect(APPROVAL_MODE="confirm")
    (entry,) = eventually(lambda: [entry for entry in log() if entry["kind"] == "outside"])
    assert entry["who"] == "" and "+edited" in ok("diff", entry["id"])


def test_two_servers_and_a_person_lose_nothing(connect, workspace, home):
    clients = [connect(APPROVAL_MODE="trusted") for _ in range(2)]
    clients[0].fields("run", command="touch first")
    stop, typed = threading.Event(), []

    def person():
        while not stop.wait(0.01):
            with open(workspace / "diary", "a") as diary:
                typed.append(f"line {len(typed)}\n")
                diary.write(typed[-1])

    def agent(name):
        for turn in range(12):
            line = f"echo {name}-{turn} > file-{name}"
            assert clients[name].fields("run", command=line)["status"] == "succeeded"

    with ThreadPoolExecutor(3) as pool:
        typing = pool.submit(person)
        try:
            list(pool.map(agent, range(2)))
        finally:
            stop.set()
        typing.result()
    assert (workspace / "diary").read_text() == "".join(typed)
    with saved_files(Home(home)) as store:
        saved = {row[0] for row in store.db.execute("SELECT data FROM contents")}
    assert {f"{name}-{turn}\n".encode() for name in range(2) for turn in range(12)} <= saved
    ok("undo", "--since", "1h", "--path", "file-*", "--yes")
    assert not list(workspace.glob("file-*"))
    ok("ledger", "verify")
