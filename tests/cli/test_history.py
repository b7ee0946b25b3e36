"""`log`, `diff` and `undo`, through the real command, on what real commands did."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
from blake3 import blake3

from ledger.store.home import Home
from ledger.workspace.store import removal_lock
from tests.cli.terminal import terminal
from tests.ledger.workspace.harness import picture, write
from tests.ledger.workspace.test_random_changes import state
from tests.support import ROOT, git, term_mcp
from tests.transport.mcp.harness import Stdio


def ok(*arguments, **variables):
    done = term_mcp(*arguments, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(command, **variables):
    return json.loads(ok("run", "--json", command, APPROVAL_MODE="trusted", **variables))["id"]


def log(*arguments, **variables):
    return [json.loads(line) for line in ok("log", "--json", *arguments, **variables).splitlines()]


def source(root):
    return picture(root, skip=lambda path: path.startswith(".git/"))


def test_undo_brings_back_what_git_cannot(workspace, home):
    write(workspace, "drafts/idea.md", "README.md", ".gitignore", text=".env\n")
    write(workspace, ".env", text="API_TOKEN=only-copy-of-this-1234\n")
    git(workspace, "add", "README.md")
    before, status = source(workspace), git(workspace, "status", "--short")
    plan_id = run("git reset --hard && git clean -fdx")
    assert not (workspace / ".env").exists()
    assert "-API_TOKEN=only-copy-of-this-1234" in ok("diff")

    asked = term_mcp("undo")
    assert asked.returncode == 2 and "bring back  .env" in asked.stdout and "--yes" in asked.stderr
    assert "drafts/idea.md" in ok("undo", "--dry-run") and not (workspace / ".env").exists()
    ok("undo", "--yes")
    assert (source(workspace), git(workspace, "status", "--short")) == (before, status)

    undone, done = log()
    assert (undone["kind"], undone["what"]) == ("undo", f"term-mcp undo {plan_id[:8]}")
    assert (done["id"], done["files_changed"], done["proven"]) == (plan_id, 4, True)
    assert "saved contents, each as its manifest says" in ok("ledger", "verify")
    bundle = ok("export", "--format", "bundle")
    # The bundle proves what a draft held, but gives no way to test a guess at the secret.
    assert blake3(b".env\n").hexdigest() in bundle and "only-copy" not in bundle
    assert blake3(before[".env"][1]).hexdigest() not in bundle
    assert "is itself an undo" in term_mcp("undo", "--dry-run").stderr


def test_a_range_leaves_outside_changes_alone_and_a_conflict_changes_nothing(workspace):
    first = run("echo agent > a.txt && echo more >> README.md")
    write(workspace, "mine.txt")
    run("echo agent > b.txt")
    assert [(e["kind"], e["what"], bool(e["who"])) for e in log()][1] == (
        "outside",
        "mine.txt",
        False,
    )
    assert "changed outside: mine.txt" in ok(
        "log", "--writes", cwd=workspace / "src", WORKSPACE_ROOT=""
    )
    assert "mine.txt" in ok("show", log()[1]["id"][:8])
    for more in ((), ("--stat",)):
        (labelled,) = (x for x in ok("diff", "--since", "1h", *more).split("\n") if "outside" in x)
        assert "mine.txt" in labelled
    write(workspace, "a.txt", text="a person's\n")
    before = picture(workspace)
    refused = term_mcp("undo", "--since", "1h", "--yes")
    assert refused.returncode == 1 and "a.txt" in refused.stderr and picture(workspace) == before

    ok("undo", first, "--path", "*.md", "--yes")
    assert git(workspace, "diff") == "" and (workspace / "a.txt").exists()
    forced = json.loads(ok("undo", "--since", "1h", "--force", "--yes", "--json"))
    assert forced["conflicts"] == ["a.txt"] and forced["undone"]
    assert git(workspace, "status", "--short") == "?? mine.txt\n"
    ok("undo", "--yes")
    assert (workspace / "a.txt").read_text() == "a person's\n"


def test_the_record_of_another_folder_is_pointed_out(workspace, tmp_path):
    def told(folder, *arguments):
        return term_mcp(*arguments, cwd=folder, WORKSPACE_ROOT="").stderr

    (elsewhere := tmp_path / "elsewhere").mkdir()
    run("touch a")
    assert told(workspace, "log") == ""
    assert f"the workspace {workspace}." in told(workspace / "src", "log")
    assert f"Recent workspaces: {workspace}." in told(elsewhere, "undo")
    run("touch b", WORKSPACE_ROOT=workspace / "src")
    assert f"not included: {workspace}/src." in told(workspace, "undo", "--dry-run")
    assert f"not included: {workspace}." in told(workspace / "src", "diff")
    assert "--path" in told(workspace, "undo", "README.md")


def test_a_diff_applies_and_names_what_it_leaves_out(workspace, tmp_path):
    write(workspace, "node_modules/x/index.js", "big.txt", text="0123456789" * 30)
    shutil.copytree(workspace, copy := tmp_path / "copy")
    line = (
        r"printf 'a\0' > blob; rm big.txt node_modules/x/index.js; sed -i s/hello/bye/ src/app.py"
    )
    plan_id = run(line, MAX_SAVED_FILE_BYTES=200)
    patch = ok("diff", plan_id[:8])
    for named in ("# blob was created; it is binary", "big.txt was deleted; its", "node_modules/"):
        assert named in patch
    subprocess.run(["git", "apply"], cwd=copy, input=patch, text=True, check=True)
    assert "bye" in (copy / "src/app.py").read_text()
    assert "modified  src/app.py  (+1 -1)" in ok("diff", "--stat", "--since", "1h")
    outcome = json.loads(ok("show", plan_id, "--json"))["changes"]
    assert outcome["not_saved"] == ["big.txt", "node_modules/"]
    told = ok("undo", "--dry-run")
    assert "was not saved" in told and "big.txt" in told and "not saved: node_modules." in told
    assert "3 files created, modified or deleted, besides 1 " in ok("ledger", "replay", "--quiet")


def test_a_terminal_gets_colour_a_pager_a_question_and_no_escapes(workspace, monkeypatch):
    run(r"printf '\033[2Jtrap\n' > a.txt; seq 100 >> a.txt")
    monkeypatch.setenv("PAGER", "sed -n 's/^/paged /;1,8p'")
    with terminal("diff") as screen:
        assert "paged +\\e[2Jtrap" in screen.shows("exit=0")
        assert "\x1b[32m+1" in screen.tmux("capture-pane", "-p", "-e")
    with terminal("undo") as screen:
        screen.shows("Undo this? [y/N]")
        screen.press("y", "Enter")
        screen.shows("exit=0")
    assert not (workspace / "a.txt").exists()


def test_path_is_exact_however_many_files_changed(workspace):
    plan_id = run(
        "for n in $(seq 1200); do : > src/$n.txt; done; mkdir node_modules; : > node_modules/x"
    )
    for path in ("*.txt", "src/1200.txt", "src", "node_modules/x"):
        assert [entry["id"] for entry in log("--path", path)] == [plan_id]
    assert log("--path", "src/never.py") == log("--path", "*.py") == []
    assert plan_id in ok("ledger", "replay", "--json", "--path", "*.txt")
    assert ok("ledger", "replay", "--json", "--path", "src/never.py") == ""


def test_a_record_of_the_first_release_is_marked_where_it_cannot_say(home):
    shutil.copytree(ROOT / "fixtures/ledger-format-1", home)

    def marks(path):
        lines = ok("ledger", "replay", "--json", "--path", path).splitlines()
        return [json.loads(line).get("path_only_possible", False) for line in lines]

    assert marks("a.o") == marks("build") == [False]
    assert marks("build/never.py") == marks("*.txt") == [True]
    assert marks("src/*.txt") == []
    made = json.loads(ok("ledger", "replay", "--json", "--path", "a.o"))
    assert "possibly that path" in ok("log", "--workspace", made["workspace"], "--path", "*.txt")
    refused = term_mcp("undo", made["plan_id"], "--yes")
    assert refused.returncode == 1 and "0.1.0" in refused.stderr


def test_log_refuses_a_forged_line(workspace, home):
    run("touch a")
    with closing(sqlite3.connect(home / "ledger.db")) as db, db:
        db.execute("DROP TRIGGER events_never_change")
        db.execute("""UPDATE events SET public = replace(public, '"source":1', '"source":2')""")
    forged = term_mcp("log")
    assert forged.returncode == 1 and not forged.stdout and "ledger verify" in forged.stderr


def test_a_write_that_cannot_be_saved_does_not_run(workspace, home):
    write(workspace, "data", text="x" * 500_000)
    done = term_mcp("run", "rm data", APPROVAL_MODE="trusted", MAX_SAVED_BYTES=400_000)
    assert done.returncode == 126 and (workspace / "data").exists()
    assert all(word in done.stderr for word in ("too large", "WORKSPACE_ROOT", "SAVE_FILES=false"))
    assert (home / "files.db").stat().st_size < 400_000
    (home / "files.db").write_bytes(b"not a database" * 100)
    done = term_mcp("run", "rm data", APPROVAL_MODE="trusted")
    assert done.returncode == 126 and "move it away" in done.stderr
    (home / "files.db").unlink()
    run("rm data", SAVE_FILES="false")
    assert log()[0]["files_changed"] == 1
    refused = term_mcp("undo", "--yes")
    assert refused.returncode == 1 and "SAVE_FILES" in refused.stdout


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        ("UPDATE contents SET data = x'00' WHERE data = CAST('draft' AS BLOB)", "was changed"),
        ("DELETE FROM contents WHERE data = CAST('draft' AS BLOB)", "is missing"),
    ],
)
def test_verify_catches_a_damaged_content_and_prune_gives_it_up(workspace, home, damage, fault):
    write(workspace, "a", "b", text="draft")
    run("rm a b README.md")
    with closing(sqlite3.connect(home / "files.db")) as db, db:
        db.execute(damage)
    failed = term_mcp("ledger", "verify")
    assert failed.returncode == 1 and fault in failed.stdout
    term_mcp("undo", "--yes", "--path", "a")
    assert not (workspace / "a").exists()
    assert json.loads(ok("ledger", "prune", "--before", "now", "--yes", "--json"))["changes"]
    ok("ledger", "verify")
    assert "expired" in ok("diff")


def test_backup_erase_and_archive_cover_the_store(workspace, home, tmp_path):
    write(workspace, "private.txt", text="a very private draft")
    plan_id = run("rm private.txt")
    write(workspace, "other.txt")
    run("touch later")
    assert "saved files" in term_mcp("doctor").stdout
    ok("ledger", "backup", backup := tmp_path / "backup")
    ok("ledger", "erase", plan_id, "--yes")
    stored = b"".join(file.read_bytes() for file in home.iterdir() if file.is_file())
    assert b"very private" not in stored and b"private.txt" not in stored
    ok("ledger", "erase", log("--path", "other.txt")[0]["id"], "--yes")
    ok("ledger", "verify")
    assert "erased" in term_mcp("undo", plan_id, "--yes").stderr

    ok("undo", plan_id, "--yes", TERM_MCP_HOME=backup)
    assert (workspace / "private.txt").read_text() == "a very private draft"
    archived = json.loads(ok("ledger", "archive", "--yes", "--json", TERM_MCP_HOME=backup))[
        "folder"
    ]
    assert "Files" in ok("ledger", "verify", TERM_MCP_HOME=archived)
    assert not (backup / "files.db").exists()


def test_contents_and_output_expire_by_themselves(workspace):
    write(workspace, "old.txt")
    first = run("cat old.txt; rm old.txt")
    run("touch new", KEEP_SAVED="0.001s", KEEP_OUTPUT="0.001s")
    assert "expired" in ok("diff", first) and "pruned" in ok("show", first)
    assert "files.expired.v1" in ok("export", "--format", "bundle")
    ok("ledger", "verify")


def test_a_name_that_holds_a_secret_is_redacted_and_still_restored(workspace):
    name = "ghp_" + "a1B2" * 9 + ".txt"
    write(workspace, name)
    run("rm *.txt")
    assert name[:20] not in ok("export", "--format", "bundle")
    ok("undo", "--yes")
    assert name in os.listdir(workspace)


def test_a_path_that_exists_here_means_only_that(workspace):
    run("touch top src/inner")
    ok("undo", "--path", ".", "--yes", cwd=workspace / "src", WORKSPACE_ROOT="")
    assert git(workspace, "status", "--short") == "?? top\n"


@pytest.mark.parametrize("place", ["worktree", "subfolder"])
def test_a_git_folder_outside_the_workspace_comes_back(workspace, tmp_path, place):
    root = workspace / "src"
    if place == "worktree":
        git(workspace, "worktree", "add", "--quiet", root := tmp_path / "linked")
    for command in (("stash", "-u"), ("add", "draft"), ("commit", "-am", "Draft"), ("add", ".")):
        write(root, "draft", text=command[0])
        git(root, *command)
    git(root, "branch", "topic")
    before = state(root), git(root, "log", "--all", "--format=%H %D"), git(root, "stash", "list")
    run(
        "git reset -q --hard HEAD~ && git stash clear && git branch -D topic"
        " && git reflog expire --expire=now --all && git gc -q --prune=now",
        WORKSPACE_ROOT=root,
    )
    assert "git's own files" in ok("undo", "--yes", WORKSPACE_ROOT=root)
    after = state(root), git(root, "log", "--all", "--format=%H %D"), git(root, "stash", "list")
    assert after == before and [e["kind"] for e in log(WORKSPACE_ROOT=root)] == ["undo", "command"]
    git(root, "fsck", "--connectivity-only")
    ok("ledger", "verify")


def test_the_newest_change_is_the_last_that_was_made_not_the_last_that_was_asked_for(workspace):
    with closing(Stdio(APPROVAL_MODE="trusted")) as server:
        planned = server.fields("plan", command="touch planned")["id"]
        for arguments in ({"command": "touch meanwhile"}, {"plan_id": planned}, {"command": "ls"}):
            assert server.fields("run", **arguments)["status"] == "succeeded"
    assert "planned" in ok("diff")
    ok("undo", "--yes")
    assert not (workspace / "planned").exists() and (workspace / "meanwhile").exists()


def test_expiry_gives_way_to_a_backup_and_holds_up_no_write(workspace, home):
    first = run("rm README.md")
    with closing(removal_lock(Home(home))) as held_by_backup, held_by_backup:
        done = term_mcp("run", "touch new", APPROVAL_MODE="trusted", KEEP_SAVED="0.001s")
    assert (done.returncode, done.stderr) == (0, "")
    ok("undo", "--yes", first)
