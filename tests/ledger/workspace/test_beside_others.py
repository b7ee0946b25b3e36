"""An undo takes nothing of what a person or another agent did beside a run, or after it."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from ledger.errors import BadInput
from ledger.workspace.store import NotSaved
from ledger.workspace.undo import wording
from tests.ledger.workspace.harness import picture, write
from tests.support import git


def paths(record):
    return [change.path for change in record.manifest.files if ".git" not in change.path]


def sql(folder, script, *, is_killed=False):
    """A program that is killed leaves its log beside the database."""
    with closing(sqlite3.connect(folder / "app.db")) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; {script}")
        left = {path: path.read_bytes() for path in folder.glob("app.db*") if is_killed}
    for path, data in left.items():
        path.write_bytes(data)


def rows(folder, tmp_path):
    """From a copy, since to open a database is to change its files."""
    shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
    shutil.copytree(folder, copy)
    with closing(sqlite3.connect(copy / "app.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [value for (value,) in db.execute("SELECT * FROM t")]


@pytest.mark.parametrize("left_open", ["by the run", "later"])
def test_a_database_goes_back_whole_or_not_at_all(workspace, recorded, tmp_path, left_open):
    sql(workspace, "CREATE TABLE t AS SELECT 'first'", is_killed=left_open == "by the run")
    with recorded.run() as plan_id:
        if left_open == "by the run":
            os.truncate(workspace / "app.db-wal", 0)
        else:
            sql(workspace, "CREATE TABLE more AS SELECT zeroblob(50000)")
    script = "CREATE TABLE IF NOT EXISTS t (x); INSERT INTO t VALUES ('mine')"
    sql(workspace, script, is_killed=left_open == "later")
    mine, before = rows(workspace, tmp_path), picture(workspace)
    assert recorded.undo(plan_id).plan.status == "failed" and picture(workspace) == before
    forced = recorded.undo(plan_id, force=True)
    assert "app.db\n" in forced.output.stdout.text() and rows(workspace, tmp_path) == ["first"]
    recorded.undo(forced.plan.id)
    assert rows(workspace, tmp_path) == mine and "mine" in mine


def test_files_that_are_only_named_like_a_database_are_separate(workspace, recorded):
    with recorded.run() as plan_id:
        write(workspace, "travel", "n" * 255, "-wal", "src/..-journal", text="x" * 512)
    write(workspace, "travel-journal")
    assert recorded.undo(plan_id).plan.status == "succeeded"
    assert git(workspace, "status", "--short") == "?? travel-journal\n"


def test_a_branch_that_was_packed_since_is_not_called_undone(workspace, recorded):
    git(workspace, "gc", "--quiet")
    with recorded.run() as plan_id:
        git(workspace, "commit", "--quiet", "--allow-empty", "--message", "Agent")
    branch = git(workspace, "symbolic-ref", "HEAD").strip()
    assert f"changes to branch {branch[11:]}" in wording.step_lines(recorded.preview(plan_id))[-1]
    git(workspace, "gc", "--quiet")
    assert recorded.preview(plan_id).plan.conflicts == (f".git/{branch}",)
    assert recorded.preview(plan_id, force=True).plan.left == ((f".git/{branch}", "packed"),)


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("place", ["../beside", ".claude/worktrees/inside"])
def test_refs_that_are_made_from_the_main_checkout_stay(workspace, make_recorded, place, commits):
    git(workspace, "worktree", "add", "--quiet", "-b", "agent", place)
    recorded = make_recorded(WORKSPACE_ROOT=(linked := (workspace / place).resolve()))
    with recorded.run(git_words=("git", "branch", "fix/ours")) as plan_id:
        write(workspace, "README.md", text="only in the stash\n")
        for line in ("stash --quiet", "branch fix/keep", "tag v1"):
            git(workspace, *line.split())
        refs = git(workspace, "for-each-ref")
        git(linked, "branch", "fix/ours")
        if commits:
            git(linked, "commit", "--quiet", "--allow-empty", "--message", "Agent")
    assert recorded.undo(plan_id).plan.status == "succeeded"
    assert git(workspace, "for-each-ref") == refs and "WIP" in git(workspace, "stash", "list")
    # With nobody at work elsewhere, a script's refs are its own.
    with recorded.run() as plan_id:
        git(linked, "tag", "v2")
    recorded.undo(plan_id)
    assert git(workspace, "for-each-ref") == refs


@pytest.mark.parametrize("first", ["outer", "inner"])
def test_an_agent_in_a_nested_worktree_keeps_its_work(workspace, make_recorded, first):
    git(workspace, "worktree", "add", "--quiet", "-b", "x", nested := workspace / "trees/x")
    agents = {"outer": make_recorded(), "inner": make_recorded(WORKSPACE_ROOT=nested)}
    ids = {name: agents[name].begin() for name in sorted(agents, key=first.__ne__)}
    write(workspace, "outer", "trees/x/inner")
    git(nested, "add", ".")
    git(nested, "commit", "--quiet", "--message", "Inner")
    assert paths(agents["inner"].end(ids["inner"])) == ["inner"]
    # This stays the outer run's, so that it is vetted.
    write(nested, "lib/.git/config")
    changed = [change.path for change in agents["outer"].end(ids["outer"]).manifest.files]
    assert "trees/x/lib/.git/config" in changed
    assert agents["outer"].undo(ids["outer"]).plan.status == "succeeded"
    assert git(nested, "log", "-1", "--format=%s") == "Inner\n"
    assert git(nested, "status", "--short") == "" and not (workspace / "outer").exists()
    with agents["outer"].run():
        write(nested, "alone")
    assert paths(agents["outer"].last) == ["trees/x/alone"]


def test_a_repl_is_at_work_again_although_the_scan_before_its_input_fails(workspace, recorded):
    with recorded.run() as plan_id:
        recorded.tracker.mark_idle(plan_id, True)
        moved = workspace.rename(workspace.with_name("moved"))
        with pytest.raises(NotSaved):
            recorded.tracker.mark_idle(plan_id, False)
        write(moved.rename(workspace), "made")
    assert paths(recorded.last) == ["made"]


def test_a_project_that_has_moved_is_told_to_move_back(workspace, recorded):
    with recorded.run() as plan_id:
        write(workspace, "made")
    moved = workspace.rename(workspace.with_name("moved"))
    with pytest.raises(BadInput, match="move the folder back"):
        recorded.undo(plan_id)
    moved.rename(workspace)
    assert recorded.undo(plan_id).plan.status == "succeeded" and not (workspace / "made").exists()
