import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ledger.format.output import Changes, FolderChanges
from ledger.sandbox import file_changes
from ledger.sandbox.file_changes import compare, snapshot
from tests.support import git


def write(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text("new\n")


def assert_adds_up(result):
    listed = (result.created, result.modified, result.deleted)
    for kind, paths, count in zip(
        ("created", "modified", "deleted"), listed, result.counts, strict=True
    ):
        assert len(paths) + sum(getattr(folder, kind) for folder in result.folders) == count
    assert sum(map(len, listed)) + len(result.folders) <= 1000


def test_reading_changes_nothing(workspace):
    before = snapshot(workspace)
    (workspace / "README.md").read_text()
    assert compare(before, snapshot(workspace)) == Changes()


def test_created_modified_and_deleted_with_ignored_files(workspace):
    (workspace / ".gitignore").write_text("build/\n")
    before = snapshot(workspace)
    write(workspace, "build/out.o", "a.txt", "README.md")
    shutil.rmtree(workspace / "src")
    assert compare(before, snapshot(workspace)) == Changes(
        created=("a.txt", "build/out.o"),
        modified=("README.md",),
        deleted=("src/app.py",),
        counts=(2, 1, 1),
    )


def test_names_lent_by_the_last_walk_hide_no_change(workspace, monkeypatch):
    monkeypatch.setattr(file_changes, "FOLDER_SETTLES_NS", 0)
    write(workspace, "one/a", "two/b", "three/c")
    snapshot(workspace)
    before = snapshot(workspace)
    write(workspace, "src/app.py", "three/d")
    (workspace / "one").rename(workspace / "old")
    (workspace / "two").rename(workspace / "one")
    assert compare(before, snapshot(workspace)) == Changes(
        created=("old/a", "one/b", "three/d"),
        modified=("src/app.py",),
        deleted=("one/a", "two/b"),
        counts=(3, 1, 2),
    )


def test_a_same_size_edit_with_its_mtime_restored_is_seen_at_once(tmp_path):
    path = tmp_path / "file"
    for _ in range(20):
        path.write_text("aaaa")
        status = path.stat()
        before = snapshot(tmp_path)
        path.write_text("bbbb")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert compare(before, snapshot(tmp_path)).modified == ("file",)


def test_a_mode_change_and_a_file_that_became_a_folder(workspace):
    before = snapshot(workspace)
    (workspace / "src/app.py").chmod(0o755)
    (workspace / "README.md").unlink()
    write(workspace, "README.md/inner")
    assert compare(before, snapshot(workspace)) == Changes(
        created=("README.md/inner",),
        modified=("src/app.py",),
        deleted=("README.md",),
        counts=(1, 1, 1),
    )


def test_links_and_pipes_are_listed_and_never_followed(workspace, tmp_path):
    write(tmp_path, "outside/file")
    (workspace / "out").symlink_to(tmp_path / "outside")
    before = snapshot(workspace)
    write(tmp_path, "outside/file", "outside/other")
    (workspace / "loop").symlink_to(".")
    os.mkfifo(workspace / "pipe")
    assert compare(before, snapshot(workspace)) == Changes(
        created=("loop", "pipe"), counts=(2, 0, 0)
    )


@pytest.mark.skipif(sys.platform == "darwin", reason="APFS refuses names that are not UTF-8")
def test_names_that_are_not_utf8(tmp_path):
    before = snapshot(tmp_path)
    write(tmp_path, "d\udcff/caf\udce9\n.txt")
    assert compare(before, snapshot(tmp_path)).created == ("d\udcff/caf\udce9\n.txt",)


def test_git_internals_are_summed_up_except_hooks_and_config(workspace):
    before = snapshot(workspace)
    git(workspace, "commit", "--allow-empty", "--message", "Second")
    git(workspace, "branch", "hooks/config")
    git(workspace, "config", "core.pager", "less")
    write(workspace, ".git/hooks/pre-commit", ".git/modules/lib/hooks/post-merge")
    result = compare(before, snapshot(workspace))
    assert result.created == (".git/hooks/pre-commit", ".git/modules/lib/hooks/post-merge")
    assert result.modified == (".git/config",)
    assert [folder.path for folder in result.folders] == [".git"]
    assert_adds_up(result)


def test_source_edits_stay_listed_beside_an_install(workspace):
    before = snapshot(workspace)
    write(workspace, *(f"web/node_modules/p{n // 4}/{n}.js" for n in range(2000)))
    write(workspace, "src/app.py", "web/src/a/b/new.js", "package-lock.json")
    assert compare(before, snapshot(workspace)) == Changes(
        created=("package-lock.json", "web/src/a/b/new.js"),
        modified=("src/app.py",),
        folders=(FolderChanges("web/node_modules", 2000, 0, 0),),
        counts=(2002, 1, 0),
    )


@pytest.mark.parametrize(
    "flood", ["web/a/{n}/index.js", "web/{n}.log", "{n}.log", "d{n}/index.js", "a{n}/.git/HEAD"]
)
def test_source_edits_stay_listed_beside_any_flood(workspace, flood):
    write(workspace, "web/old.js")
    before = snapshot(workspace)
    write(workspace, *(flood.format(n=n) for n in range(1200)))
    write(workspace, "src/app.py", "web/new.js", ".git/hooks/pre-push")
    result = compare(before, snapshot(workspace))
    assert result.counts == (1202, 1, 0)
    assert result.modified == ("src/app.py",)
    assert {"web/new.js", ".git/hooks/pre-push"} <= set(result.created)
    assert_adds_up(result)


def test_a_tree_deeper_than_the_stack_or_any_path(tmp_path):
    before = snapshot(tmp_path)
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        for depth in range(2100):
            if depth == 300:
                os.close(os.open("file", os.O_CREAT, dir_fd=descriptor))
            os.mkdir("d", dir_fd=descriptor)
            parent, descriptor = descriptor, os.open("d", os.O_RDONLY, dir_fd=descriptor)
            os.close(parent)
        result = compare(before, snapshot(tmp_path))
    finally:
        os.close(descriptor)
        subprocess.run(["rm", "-rf", tmp_path / "d"], check=True)
    assert result == Changes(created=("d/" * 300 + "file",), counts=(1, 0, 0), complete=False)


def test_files_past_the_limit_are_not_called_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(file_changes, "MAX_WALKED_ENTRIES", 10)
    write(tmp_path, "top", "a/1", "a/b/2", "a/b/c/3")
    before = snapshot(tmp_path)
    write(tmp_path, "new", *(f"a/x{n}" for n in range(10)))
    expected = Changes(created=("new",), counts=(1, 0, 0), complete=False)
    assert compare(before, snapshot(tmp_path)) == expected


def test_files_in_an_unreadable_folder_are_not_called_deleted(tmp_path):
    write(tmp_path, "locked/inner/file")
    before = snapshot(tmp_path)
    tmp_path.chmod(0o755)
    (tmp_path / "locked").chmod(0)
    # Root reads everything, so it looks as another user, by a path that user can reach.
    user, folder = os.geteuid(), os.getcwd()
    try:
        os.chdir(tmp_path)
        os.seteuid(user or 65_534)
        after = snapshot(Path())
    finally:
        os.seteuid(user)
        os.chdir(folder)
        (tmp_path / "locked").chmod(0o755)
    assert after.unexamined == {"locked/"}
    assert compare(before, after) == Changes(complete=False)
