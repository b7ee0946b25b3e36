"""What is saved, whom a change is recorded with, and what an undo will not do."""

import mmap
import os
import shutil
import time
from collections import namedtuple
from contextlib import closing

import pytest

from ledger.clock import wall_clock_ms
from ledger.engine.history.personal_undo import recover
from ledger.ids import new_id
from ledger.upkeep import deletion
from ledger.workspace import retention, saver, survey
from ledger.workspace.attribution import Cause
from ledger.workspace.lost import has_lost_changes
from ledger.workspace.store import NotSaved, saved_files
from ledger.workspace.undo import apply
from ledger.workspace.undo.git_index import has_same_entries
from ledger.workspace.watcher import ChangeWatcher
from projections.display.status import ending_reasons
from projections.files.choice import choose
from projections.files.diffs import Concealment, net_changes, patch_of
from projections.files.entries import open_timeline
from projections.query.filters import Filters
from projections.verification.verifier import verify_ledger
from tests.ledger.samples import PERSON, finish
from tests.ledger.workspace.harness import Recorded, picture, write
from tests.support import eventually, git


def paths(record):
    return [change.path for change in record.manifest.files]


def edit_of(path, until_ms=1 << 60):
    only = frozenset({path})
    return Cause(stream=new_id(), kind="edit", only=only, until_ms=until_ms, tool="Edit")


def test_a_watching_scan_looks_only_at_what_changed(workspace, recorded, monkeypatch):
    write(workspace, *(f"lib/{n}/{m}" for n in range(20) for m in range(5)))
    recorded.tracker.catch_up()
    looked, lstat = [], os.lstat
    with recorded.run():
        write(workspace, "lib/3/4")
        monkeypatch.setattr(
            os, "lstat", lambda name, **at: looked.append(name) or lstat(name, **at)
        )
    assert looked == ["lib", "3", "4"]


def test_writes_that_a_folders_watch_misses(workspace, recorded, tmp_path):
    recorded.tracker.catch_up()
    with recorded.run():
        os.link(workspace / "README.md", tmp_path / "elsewhere")
        (tmp_path / "elsewhere").write_text("through a hard link")
        with open(workspace / "src/app.py", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:3] = b"DEF"
    assert paths(recorded.last) == ["README.md", "src/app.py"]


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("named", [None, "src", "src/app.py"])
def test_a_mapping_that_stays_open_is_saved_before_a_run(workspace, make_recorded, watch, named):
    recorded, path = make_recorded(watch=watch), workspace / "src/app.py"
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        # Only the first write to a page changes the file's times.
        mapped[:3] = b"one"
        eventually(lambda: time.time() - path.stat().st_ctime > 0.05)
        recorded.tracker.catch_up()
        mapped[:3] = b"two"
        with recorded.run(paths=(named,) if named else (), names_all=bool(named)) as plan_id:
            path.unlink()
    recorded.undo(plan_id)
    assert path.read_bytes()[:3] == b"two"


def test_at_the_watch_limit_it_walks(workspace, recorded):
    recorded.tracker.catch_up()
    with closing(ChangeWatcher(str(workspace), max_watches=3)) as recorded.tracker.watcher:
        with recorded.run():
            write(workspace, "src/deep/new")
        assert recorded.tracker.watcher.take() is None
    assert paths(recorded.last) == ["src/deep", "src/deep/new"]


def test_a_workspace_that_was_replaced_whole(workspace, recorded):
    recorded.tracker.catch_up()
    shutil.rmtree(workspace)
    write(workspace, "other")
    with recorded.run():
        write(workspace, "other", text="changed")
    assert paths(recorded.last) == ["other"] and "README.md" in paths(recorded.due[0])


def test_source_stays_saved_when_a_tool_claims_its_folder(workspace, recorded):
    with recorded.run():
        write(workspace, "src/pyvenv.cfg", "src/lib/site.py")
    with recorded.run() as plan_id:
        write(workspace, "src/app.py", "src/lib/site.py", text="overwritten")
    assert (recorded.last.event.source, recorded.last.event.rebuilt) == (1, 1)
    recorded.undo(plan_id)
    assert "greet" in (workspace / "src/app.py").read_text()
    with recorded.run():
        (workspace / "src/pyvenv.cfg").unlink()
    assert paths(recorded.last) == [] and recorded.changes.deleted == ("src/pyvenv.cfg",)


def test_too_many_files_or_too_little_room_are_refused_before_saving(recorded, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(NotSaved, match="over 5 files"):
        patched.setattr(survey, "MAX_SOURCE_ENTRIES", 5)
        recorded.tracker.catch_up()
    usage = namedtuple("usage", "total free")(total=1 << 40, free=(1 << 30) + 100)
    with monkeypatch.context() as patched, pytest.raises(NotSaved, match="nearly fill the disk"):
        patched.setattr(saver.shutil, "disk_usage", lambda _: usage)
        recorded.tracker.catch_up()
    assert not recorded.tracker.store.db.execute("SELECT * FROM contents").fetchall()
    assert recorded.tracker.catch_up() == []


def test_what_was_written_with_saving_off_is_saved_before_the_next_write(workspace, make_recorded):
    saving, careless = make_recorded(), make_recorded(SAVE_FILES="false")
    saving.tracker.catch_up()
    with careless.run():
        write(workspace, "draft")
    with saving.run() as plan_id:
        (workspace / "draft").unlink()
    saving.undo(plan_id)
    assert (workspace / "draft").read_text() == "new\n"


def test_a_closed_folders_files_are_called_neither_deleted_nor_created(workspace, recorded):
    def as_another_user(scan):
        # Root reads everything, and the store is open already.
        user = os.geteuid()
        look = survey.DiskSurvey.look

        def look_as_nobody(*arguments):
            os.seteuid(user or 65_534)
            try:
                look(*arguments)
            finally:
                os.seteuid(user)

        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(survey.DiskSurvey, "look", look_as_nobody)
            return scan()

    write(workspace, "locked/seen")
    plan_id = recorded.begin()
    write(workspace, "locked/unseen")
    (workspace / "locked").chmod(0)
    record = as_another_user(lambda: recorded.end(plan_id))
    assert paths(record) == ["locked"] and not record.manifest.complete
    plan_id = as_another_user(recorded.begin)
    (workspace / "locked").chmod(0o755)
    assert paths(recorded.end(plan_id)) == ["locked"]


def test_overlapping_runs_and_edits_each_get_their_own(workspace, recorded):
    tracker = recorded.tracker
    server, named = recorded.begin(background=True), recorded.begin(paths=("out",))
    with recorded.run():
        write(workspace, "short", "out/named")
        tracker.begin(edit := edit_of("README.md"), only=["README.md"])
        write(workspace, "README.md")
        tracker.catch_up()
        (edited,) = recorded.record([tracker.end(edit.stream, only=["README.md"])])
    assert (paths(edited), edited.event.cause) == (["README.md"], "edit")
    assert paths(recorded.last) == ["short"] and recorded.last.manifest.overlapped
    assert paths(recorded.end(named)) == ["out", "out/named"]
    write(workspace, "by-a-person")
    assert paths(recorded.end(server)) == []

    with open_timeline(tracker.home.path) as timeline:
        choice = choose(timeline, None, Filters(workspace=tracker.root, since_ms=0), to_undo=True)
    recorded.undo(*choice.undo_terms().entries)
    assert git(workspace, "status", "--short") == "?? by-a-person\n"


def test_a_command_that_names_all_it_writes_leaves_other_paths_to_others(workspace, recorded):
    tracker, build = recorded.tracker, recorded.begin()
    tracker.begin(edit := edit_of("README.md"), only=["README.md"])
    with recorded.run(paths=("named",), names_all=True):
        write(workspace, "named", "README.md", "built")
    assert paths(recorded.last) == ["named"]
    assert paths(tracker.end(edit.stream, only=["README.md"])) == ["README.md"]
    assert paths(recorded.end(build)) == ["built"]


def test_the_draft_of_a_killed_undo_is_neither_restored_nor_a_conflict(workspace, recorded):
    draft, before = workspace / "src/.term-mcp-undo", picture(workspace)
    draft.write_text("one")
    with recorded.run() as removal:
        shutil.rmtree(workspace / "src")
    assert recorded.undo(removal).plan.status == "succeeded"
    with recorded.run() as half_done:
        write(workspace, "src/app.py", "src/.term-mcp-undo")
    draft.write_text("left by another")
    assert recorded.undo(half_done).plan.status == "succeeded"
    assert picture(workspace) == before


def test_an_edit_that_is_never_reported_done_is_an_outside_change(workspace, recorded):
    recorded.tracker.begin(edit_of("README.md", wall_clock_ms() - 1000), only=["README.md"])
    write(workspace, "README.md")
    (due,) = recorded.tracker.catch_up()
    assert (due.event.cause, paths(due)) == ("outside", ["README.md"])


def test_an_undo_follows_no_link(workspace, recorded, tmp_path):
    with recorded.run() as plan_id:
        (workspace / "src/app.py").unlink()
    (workspace / "src").rename(outside := tmp_path / "outside")
    (workspace / "src").symlink_to(outside)
    assert recorded.preview(plan_id).plan.conflicts == ("src",)
    assert recorded.undo(plan_id, force=True).plan.status == "succeeded"
    assert not os.listdir(outside) and (workspace / "src/app.py").is_file()


def test_an_undo_destroys_nothing_that_is_not_saved(workspace, make_recorded):
    recorded = make_recorded(MAX_SAVED_FILE_BYTES=100)
    with recorded.run() as plan_id:
        write(workspace, "made/small")
        write(workspace, "large", "README.md", text="x" * 101)
    write(workspace, "made/mine")
    left = {"README.md": "cannot_save", "large": "cannot_save", "made": "not_empty"}
    assert dict(recorded.preview(plan_id, force=True).plan.left) == left
    recorded.undo(plan_id, force=True)
    assert os.listdir(workspace / "made") == ["mine"] and (workspace / "large").exists()


def test_a_persons_edit_between_two_steps_is_a_conflict(workspace, recorded):
    with recorded.run() as first:
        write(workspace, "README.md", text="agent\n")
    write(workspace, "README.md", text="agent\nperson\n")
    with recorded.run() as second:
        write(workspace, "README.md", text="agent\nperson\nagent\n")
    assert recorded.preview(first, second).plan.conflicts == ("README.md",)


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("after_the_check", [False, True])
def test_a_write_during_an_undo_survives(workspace, recorded, monkeypatch, is_new, after_the_check):
    path = workspace / ("made" if is_new else "README.md")
    with recorded.run() as plan_id:
        path.write_text("agent")
    confirm = apply._Applier._confirm

    def type_meanwhile(*arguments):
        stamp = confirm(*arguments) if after_the_check else None
        path.write_text("typed just now")
        return stamp or confirm(*arguments)

    monkeypatch.setattr(apply._Applier, "_confirm", type_meanwhile)
    assert "changed while the undo ran" in ending_reasons(recorded.undo(plan_id))[0]
    assert path.read_text() == "typed just now" and not list(workspace.glob(".term-mcp*"))


@pytest.mark.parametrize("version", ["2", "3", "4"])
@pytest.mark.parametrize("hash_name", ["sha1", "sha256"])
def test_a_refresh_of_gits_index_is_told_from_staging(tmp_path, version, hash_name):
    git(tmp_path, "init", "--quiet", f"--object-format={hash_name}")
    write(tmp_path, "a", f"{'long' * 40}/b", f"{'long' * 40}/c", "z", "later")
    git(tmp_path, "add", "a", "long*", "z")
    if version != "2":
        git(tmp_path, "add", "--intent-to-add", "later")
    git(tmp_path, "update-index", "--index-version", version)
    first = (index := tmp_path / ".git/index").read_bytes()
    os.utime(tmp_path / "z", (1, 1))
    git(tmp_path, "status")
    assert index.read_bytes() != first and has_same_entries(first, index.read_bytes())
    git(tmp_path, "update-index", "--chmod=+x", "z")
    assert not has_same_entries(first, index.read_bytes())


def test_git_comes_back_whole_after_a_refresh_and_a_prune(workspace, recorded):
    write(workspace, "README.md", text="stashed\n")
    git(workspace, "stash", "--quiet")
    git(workspace, "commit", "--quiet", "--allow-empty", "--message", "Second")
    commits = git(workspace, "log", "--all", "--format=%H %D")
    with recorded.run() as plan_id:
        for line in ("stash clear", "reset --hard HEAD~", "reflog expire --expire=now --all"):
            git(workspace, *line.split())
        git(workspace, "gc", "--quiet", "--prune=now")
    os.utime(workspace / "README.md", (1, 1))
    git(workspace, "status")
    assert recorded.undo(plan_id).plan.status == "succeeded"
    assert git(workspace, "log", "--all", "--format=%H %D") == commits
    assert "+stashed" in git(workspace, "stash", "show", "-p")


def test_a_branch_comes_back_with_the_objects_that_were_pruned_later(workspace, recorded):
    git(workspace, "gc", "--quiet")
    commit = git(workspace, "commit-tree", "-m", "Only here", "HEAD^{tree}").strip()
    git(workspace, "branch", "topic", commit)
    with recorded.run() as plan_id:
        git(workspace, "branch", "-D", "topic")
    with recorded.run():
        git(workspace, "prune")
    recorded.undo(plan_id)
    assert "Only here" in git(workspace, "log", "topic")


@pytest.mark.parametrize("ours", ["main", "linked"])
def test_work_in_another_worktree_is_not_undone(workspace, make_recorded, tmp_path, ours):
    git(workspace, "worktree", "add", "--quiet", linked := tmp_path / "linked")
    here, there = (workspace, linked) if ours == "main" else (linked, workspace)
    recorded, head = make_recorded(WORKSPACE_ROOT=here), git(here, "rev-parse", "HEAD")
    with recorded.run() as plan_id:
        for root in (here, there):
            write(root, "README.md", text=root.name)
            git(root, "commit", "--quiet", "-am", root.name)
    theirs = git(there, "rev-parse", "HEAD")
    assert recorded.undo(plan_id).plan.status == "succeeded"
    assert [git(root, "rev-parse", "HEAD") for root in (here, there)] == [head, theirs]
    assert git(here, "status", "--short") == git(there, "status", "--short") == ""
    with recorded.run() as plan_id:
        git(here, "update-ref", git(there, "symbolic-ref", "HEAD").strip(), head.strip())
    recorded.undo(plan_id)
    assert git(there, "rev-parse", "HEAD") == theirs


def test_an_outer_git_folder_that_was_wrecked_or_is_no_longer_ours(workspace, make_recorded):
    recorded, before = make_recorded(WORKSPACE_ROOT=workspace / "src"), picture(workspace)
    with recorded.run() as plan_id:
        for entry in (workspace / ".git").iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    undone = recorded.undo(plan_id)
    assert picture(workspace) == before
    git(workspace / "src", "init", "--quiet")
    preview = recorded.preview(undone.plan.id)
    assert (preview.plan.steps, preview.former_git_folder) == ((), str(workspace / ".git"))


def test_a_run_that_a_living_owner_lost_is_recorded_by_the_next_reader(workspace, recorded):
    plan_id, writer = recorded.begin(), recorded.writer
    write(workspace, "made")
    assert not has_lost_changes(writer.home, str(workspace))
    writer.transact(lambda t: writer.close_lost_runs(t, lambda _: False))
    assert has_lost_changes(writer.home, str(workspace))
    recover(recorded.settings)
    recorded.undo(plan_id)
    assert not (workspace / "made").exists()


def test_a_run_that_is_recorded_during_anothers_scan_is_recorded_once(workspace, recorded):
    plan_id, tracker = recorded.begin(), recorded.tracker
    write(workspace, "made")
    record, stream = tracker.end(plan_id), tracker.reader.stream

    def commit_after_reading(name):
        tracker.reader.stream, events = stream, stream(name)
        recorded.record([record])
        recorded.writer.transact(lambda t: t.act(plan_id, finish(recorded.writer.id)))
        return events

    tracker.reader.stream = commit_after_reading
    assert tracker.recover() == []


def test_a_run_without_changes_never_gets_those_of_another_workspace(
    workspace, make_recorded, monkeypatch
):
    (other_root := workspace.with_name("other")).mkdir()
    recorded, other = make_recorded(), make_recorded(WORKSPACE_ROOT=other_root)
    other.tracker.catch_up()
    plan_id, record = recorded.begin(), recorded.tracker._record
    write(other_root, "theirs")
    monkeypatch.setattr(
        recorded.tracker, "_record", lambda batch: other.tracker.catch_up() and record(batch)
    )
    assert recorded.end(plan_id).is_empty


@pytest.mark.parametrize("kind", ["edit", "undo"])
def test_what_names_its_paths_has_no_others_saved_when_it_is_lost(workspace, recorded, kind):
    tracker, writer = recorded.tracker, recorded.writer
    cause = edit_of("README.md", until_ms=0)
    if kind == "undo":
        cause = Cause(stream=new_id(), kind="run", owner="dead", only=cause.only)
    tracker.begin(cause, ["README.md"])
    write(workspace, "README.md")
    if kind == "undo":
        assert tracker.catch_up(["unrelated"]) == []
    recover(recorded.settings)
    assert tracker.index().listing("").keys() == {"README.md"}
    assert not has_lost_changes(writer.home, str(workspace))


def test_an_idle_workspace_is_forgotten_though_a_killed_run_is_not_recorded(recorded, monkeypatch):
    def contents_after_expiry(hours_later):
        now_ms = wall_clock_ms() + hours_later * 3_600_000
        monkeypatch.setattr(retention, "wall_clock_ms", lambda: now_ms)
        with saved_files(recorded.writer.home) as store:
            retention.drop_expired(
                store, retention.find_expiry(store, recorded.writer.reader, now_ms)
            )
            return store.db.execute("SELECT count(*) FROM contents").fetchone()[0]

    with closing(Recorded(recorded.settings)) as killed:
        killed.begin(background=True)
        assert contents_after_expiry(2)
    assert contents_after_expiry(0.5) and not contents_after_expiry(2)


def test_past_the_size_limit_the_oldest_contents_go(workspace, make_recorded):
    recorded, plan_ids = make_recorded(MAX_SAVED_BYTES=1_000_000), []
    for _ in range(12):
        with recorded.run() as plan_id:
            (workspace / "data").write_bytes(os.urandom(150_000))
        plan_ids.append(plan_id)
    tracker, now_ms = recorded.tracker, wall_clock_ms()
    assert retention.is_over_limits(tracker.store, tracker.limits, now_ms)
    expiry = retention.find_expiry(tracker.store, tracker.reader, 0, 1_000_000, tracker.root)
    recorded.writer.transact(lambda t: retention.record_expiry(t, expiry, "test"))
    retention.drop_expired(tracker.store, expiry)
    assert not retention.is_over_limits(tracker.store, tracker.limits, now_ms)
    assert tracker.home.saved_files.stat().st_size <= 1_000_000
    assert recorded.preview(*plan_ids[1:]).plan.left == (("data", "expired"),)
    assert recorded.undo(*plan_ids[-3:]).plan.status == "succeeded"
    assert verify_ledger(tracker.home.path).ok


def test_a_diff_for_others_is_redacted_and_only_names_secret_files(workspace, recorded):
    with recorded.run() as plan_id:
        write(workspace, ".env", "conf.py", text="token = hunter2\n")
    with open_timeline(recorded.tracker.home.path) as timeline:
        changes = net_changes([timeline.find(plan_id)], store := recorded.tracker.store)
    concealment = Concealment(lambda text: text.replace("hunter2", "[REDACTED]"), lambda _: False)
    secret, source = (patch_of(change, store, concealment) for change in changes.files)
    assert secret == "secret" and b"+token = [REDACTED]\n" in source.text


def test_a_secret_file_stays_secret_under_another_name(workspace, recorded):
    write(workspace, ".env", text="PIN=4711\n")
    with recorded.run():
        shutil.copy(workspace / ".env", workspace / "copy")
        (workspace / ".env").rename(workspace / "moved")
    assert paths(recorded.last) == [".env", "copy", "moved"]
    assert all((change.before or change.after).keyed for change in recorded.last.manifest.files)


def test_an_erased_change_is_listed_alike_whenever_it_was_indexed(workspace, recorded):
    def listed(**filters):
        with open_timeline(home.path) as timeline:
            return [entry.id for entry in timeline.entries(Filters(**filters))]

    home = recorded.tracker.home
    recorded.tracker.catch_up()
    write(workspace, "README.md")
    (change,) = recorded.record(recorded.tracker.catch_up())
    assert listed(workspace=str(workspace)) == [change.stream]
    recorded.writer.transact(lambda t: deletion.erase(t, change.stream, PERSON))
    for _ in range(2):
        assert (listed(), listed(workspace=str(workspace))) == ([change.stream], [])
        home.projections.unlink()
