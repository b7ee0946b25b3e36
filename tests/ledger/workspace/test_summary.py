import os
import shutil
import subprocess
import sys

import pytest

from ledger.format.output import Changes, FolderChanges
from tests.ledger.workspace.harness import write
from tests.support import git


@pytest.fixture(params=["watching", "walking"])
def recorded(request, make_recorded):
    return make_recorded(watch=request.param == "watching")


def changes(recorded, run):
    recorded.end(run)
    return recorded.changes


def assert_adds_up(result):
    listed = (result.created, result.modified, result.deleted)
    for kind, paths, count in zip(
        ("created", "modified", "deleted"), listed, result.counts, strict=True
    ):
        assert len(paths) + sum(getattr(folder, kind) for folder in result.folders) == count
    assert sum(map(len, listed)) + len(result.folders) <= 1000


def test_reading_changes_nothing(workspace, recorded):
    run = recorded.begin()
    (workspace / "README.md").read_text()
    assert changes(recorded, run) == Changes()


def test_created_modified_and_deleted_with_ignored_files(workspace, recorded):
    (workspace / ".gitignore").write_text("build/\n")
    run = recorded.begin()
    write(workspace, "build/out.o", "a.txt", "README.md")
    shutil.rmtree(workspace / "src")
    assert changes(recorded, run) == Changes(
        created=("a.txt", "build/out.o"),
        modified=("README.md",),
        deleted=("src/app.py",),
        counts=(2, 1, 1),
    )


def test_folders_that_swap_names(workspace, recorded):
    write(workspace, "one/a", "two/b", "three/c")
    run = recorded.begin()
    write(workspace, "src/app.py", "three/d")
    (workspace / "one").rename(workspace / "old")
    (workspace / "two").rename(workspace / "one")
    assert changes(recorded, run) == Changes(
        created=("old/a", "one/b", "three/d"),
        modified=("src/app.py",),
        deleted=("one/a", "two/b"),
        counts=(3, 1, 2),
    )


def test_a_same_size_edit_with_its_mtime_restored_is_seen_at_once(workspace, recorded):
    path = workspace / "file"
    for _ in range(20):
        path.write_text("aaaa")
        status = path.stat()
        run = recorded.begin()
        path.write_text("bbbb")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert changes(recorded, run).modified == ("file",)


def test_a_mode_change_and_a_file_that_became_a_folder(workspace, recorded):
    run = recorded.begin()
    (workspace / "src/app.py").chmod(0o755)
    (workspace / "README.md").unlink()
    write(workspace, "README.md/inner")
    assert changes(recorded, run) == Changes(
        created=("README.md/inner",),
        modified=("src/app.py",),
        deleted=("README.md",),
        counts=(1, 1, 1),
    )


def test_links_and_pipes_are_listed_and_never_followed(workspace, recorded, tmp_path):
    write(tmp_path, "outside/file")
    (workspace / "out").symlink_to(tmp_path / "outside")
    run = recorded.begin()
    write(tmp_path, "outside/file", "outside/other")
    (workspace / "loop").symlink_to(".")
    os.mkfifo(workspace / "pipe")
    assert changes(recorded, run) == Changes(created=("loop", "pipe"), counts=(2, 0, 0))


@pytest.mark.skipif(sys.platform == "darwin", reason="APFS refuses names that are not UTF-8")
def test_names_that_are_not_utf8(workspace, recorded):
    run = recorded.begin()
    write(workspace, "d\udcff/caf\udce9\n.txt")
    assert changes(recorded, run).created == ("d\udcff/caf\udce9\n.txt",)


def test_git_internals_are_summed_up_except_hooks_and_config(workspace, recorded):
    run = recorded.begin()
    git(workspace, "commit", "--allow-empty", "--message", "Second")
    git(workspace, "branch", "hooks/config")
    git(workspace, "config", "core.pager", "less")
    write(workspace, ".git/hooks/pre-commit", ".git/modules/lib/hooks/post-merge")
    result = changes(recorded, run)
    assert result.created == (".git/hooks/pre-commit", ".git/modules/lib/hooks/post-merge")
    assert result.modified == (".git/config",)
    assert [folder.path for folder in result.folders] == [".git"]
    assert_adds_up(result)


def test_source_edits_stay_listed_beside_an_install(workspace, recorded):
    run = recorded.begin()
    write(workspace, *(f"web/node_modules/p{n // 4}/{n}.js" for n in range(2000)))
    write(workspace, "src/app.py", "web/src/a/b/new.js", "package-lock.json")
    assert changes(recorded, run) == Changes(
        created=("package-lock.json", "web/src/a/b/new.js"),
        modified=("src/app.py",),
        folders=(FolderChanges("web/node_modules", 2000, 0, 0),),
        counts=(2002, 1, 0),
    )


@pytest.mark.parametrize(
    "flood", ["web/a/{n}/index.js", "web/{n}.log", "{n}.log", "d{n}/index.js", "a{n}/.git/HEAD"]
)
def test_source_edits_stay_listed_beside_any_flood(workspace, recorded, flood):
    write(workspace, "web/old.js")
    run = recorded.begin()
    write(workspace, *(flood.format(n=n) for n in range(1200)))
    write(workspace, "src/app.py", "web/new.js", ".git/hooks/pre-push")
    result = changes(recorded, run)
    assert result.counts == (1202, 1, 0)
    assert result.modified == ("src/app.py",)
    assert {"web/new.js", ".git/hooks/pre-push"} <= set(result.created)
    assert_adds_up(result)


def test_a_tree_deeper_than_the_stack_or_any_path(workspace, recorded):
    run = recorded.begin()
    descriptor = os.open(workspace, os.O_RDONLY)
    try:
        for depth in range(2100):
            if depth == 300:
                os.close(os.open("file", os.O_CREAT, dir_fd=descriptor))
            os.mkdir("d", dir_fd=descriptor)
            parent, descriptor = descriptor, os.open("d", os.O_RDONLY, dir_fd=descriptor)
            os.close(parent)
        result = changes(recorded, run)
    finally:
        os.close(descriptor)
        subprocess.run(["rm", "-rf", workspace / "d"], check=True)
    assert result == Changes(created=("d/" * 300 + "file",), counts=(1, 0, 0), complete=False)
