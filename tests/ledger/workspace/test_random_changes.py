"""Random file operations are recorded alike by the watcher and the walk, and can be undone."""

import os
import random
import shutil
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from ledger.patches import Patch
from ledger.workspace.layout import inside_git, is_git_object
from ledger.workspace.manifests import CREATED, DELETED, MODIFIED, changed_files
from ledger.workspace.store import saved_files
from projections.files.diffs import net_changes, patch_of
from projections.files.entries import open_timeline
from tests.ledger.workspace.harness import picture
from tests.support import git

SEEDS = 8
OPERATIONS = "write write edit edit rename link hard_link chmod folder remove retype git"
NAMES = [
    *("a", "b", "c.txt", "src", ".env", "with space", "-dash", "new\nline", 'q"\\t\t', "é"),
    *("caf\udce9", "\U0010ffe9", "*", ".gitignore"),
]
LINES = ["one\n", "two\n", "\n", "three\r\n", "-- four\n", "no newline", "caf\udce9\n"]
GIT_COMMANDS = [
    *("add -A", "commit -qam work", "stash -q -u", "stash drop -q", "reset -q --hard"),
    *("clean -qfdx", "switch -qC topic", "branch -D main", "gc -q --prune=now", "status"),
]


class Operations:
    def __init__(self, root, seed, names=OPERATIONS):
        self.root, self.random, self.names = root, random.Random(seed), names.split()

    def some(self, most=6):
        for _ in range(self.random.randint(1, most)):
            # Many make no sense in the state that the workspace is in.
            with suppress(OSError, IndexError, subprocess.CalledProcessError):
                getattr(self, self.random.choice(self.names))()

    def existing(self, is_kind=lambda mode: True):
        found = picture(self.root, skip=lambda path: inside_git(path) is not None)
        return self.root / self.random.choice(sorted(p for p in found if is_kind(found[p][0])))

    def fresh(self):
        folder = self.root
        if self.random.random() < 0.6:
            folder = self.existing(stat.S_ISDIR)
        path = folder / self.random.choice(NAMES)
        if path.is_symlink():
            path.unlink()
        return path

    def text(self):
        return os.fsencode("".join(self.random.choices(LINES, k=self.random.randint(0, 15))))

    def write(self):
        self.fresh().write_bytes(self.text())

    def edit(self):
        path = self.existing(stat.S_ISREG)
        data, status = path.read_bytes(), path.stat()
        at = self.random.randint(0, len(data))
        path.write_bytes(self.random.choice([data[:at] + self.text() + data[at:], data[::-1]]))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def rename(self):
        self.existing().rename(self.fresh())

    def link(self):
        path, target = self.fresh(), self.random.choice([*NAMES, "..", "/nowhere"])
        # `git apply` cannot put a folder in the place of a link to itself.
        path.symlink_to("elsewhere" if target == path.name else target)

    def hard_link(self):
        os.link(self.existing(stat.S_ISREG), self.fresh())

    def chmod(self):
        path = self.existing(lambda mode: not stat.S_ISLNK(mode))
        path.chmod(self.random.choice([0o700, 0o755] if path.is_dir() else [0o600, 0o644, 0o755]))

    def folder(self):
        (self.fresh() / self.random.choice(NAMES)).mkdir(parents=True)

    def remove(self, path=None):
        path = path or self.existing()
        shutil.rmtree(path) if stat.S_ISDIR(path.lstat().st_mode) else path.unlink()

    def retype(self, path=None):
        was_folder = stat.S_ISDIR((path := path or self.existing()).lstat().st_mode)
        self.remove(path)
        if not was_folder:
            path.mkdir()
        (path if was_folder else path / "inner").write_bytes(self.text())

    def mark(self):
        """Turn a folder into a rebuilt one or back, and retype something in it at the same time."""
        folder = self.existing(stat.S_ISDIR)
        mark = folder / "CACHEDIR.TAG"
        mark.unlink() if mark.exists() else mark.touch()
        self.retype(self.random.choice(sorted(set(folder.iterdir()) - {mark})))

    def git(self):
        git(self.root, "-c", "gc.auto=0", *self.random.choice(GIT_COMMANDS).split())


def state(root):
    """Undo keeps every object, and the index may be refreshed, so git itself describes those."""
    files = picture(root, skip=lambda path: is_git_object(path) or path == ".git/index")
    staged = subprocess.run(["git", "-C", root, "ls-files", "-sz"], capture_output=True, check=True)
    return files, staged.stdout


def as_git_sees_it(root):
    found = picture(root, skip=lambda path: inside_git(path) is not None)
    return {
        path: (stat.S_ISLNK(mode), mode & 0o100, content)
        for path, (mode, content) in found.items()
        if not stat.S_ISDIR(mode)
    }


def without_steps(record):
    return [(change.path, change.before, change.after) for change in record.manifest.files]


def overflow_the_queue(root):
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    # The kernel merges an event with the one before only if they are the same.
    for _ in range(limit // 2 + 1):
        os.utime(root / ".git/HEAD")
        os.utime(root / ".git/description")


def apply_diff(recorded, plan_id, copy):
    with open_timeline(recorded.settings.term_mcp_home) as timeline:
        entry = timeline.find(plan_id)
    with saved_files(recorded.tracker.home) as store:
        patches = [patch_of(change, store) for change in net_changes([entry], store).files]
    assert all(isinstance(patch, Patch) or patch == "permissions" for patch in patches)
    if text := b"".join(patch.text for patch in patches if isinstance(patch, Patch)):
        applied = subprocess.run(["git", "apply"], cwd=copy, input=text, capture_output=True)
        assert applied.returncode == 0, (applied.stderr, text)


def copy_of_files(root, copy):
    """Git knows no empty folder, and one would be in the way of a file that replaces it."""
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    for path in as_git_sees_it(root):
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / path, copy / path, follow_symlinks=False)
    return copy


@pytest.mark.parametrize("seed", range(SEEDS))
def test_rebuilt_folders_are_listed_alike_and_truly(workspace, make_recorded, tmp_path, seed):
    watching = make_recorded()
    walking = make_recorded(watch=False, TERM_MCP_HOME=tmp_path / "second")
    (modules := workspace / "node_modules").mkdir()
    operations = Operations(modules, seed, "write write edit rename link folder remove retype")
    operations.some(30)
    for _ in range(8):
        before = as_git_sees_it(modules)
        with watching.run(), walking.run():
            operations.some()
        after, listed = as_git_sees_it(modules), dict(changed_files(watching.last.manifest))
        assert listed == dict(changed_files(walking.last.manifest))
        for path in before.keys() | after.keys():
            kind = listed.get(f"node_modules/{path}")
            if path in before and path in after:
                assert kind == MODIFIED or (kind is None and before[path] == after[path])
            else:
                assert kind == (CREATED if path in after else DELETED)


@pytest.mark.parametrize("seed", [0, 1, 14])
def test_folders_become_rebuilt_and_cease_to_be(workspace, make_recorded, tmp_path, seed):
    watching = make_recorded()
    walking = make_recorded(watch=False, TERM_MCP_HOME=tmp_path / "second")
    operations = Operations(workspace, seed, "write write edit rename folder remove mark mark")
    operations.some(30)
    for _ in range(8):
        before = as_git_sees_it(workspace)
        with watching.run(), walking.run():
            operations.some()
        after, listed = as_git_sees_it(workspace), dict(changed_files(watching.last.manifest))
        assert listed == dict(changed_files(walking.last.manifest))
        for kind, paths in ((CREATED, after.keys() - before), (DELETED, before.keys() - after)):
            assert {path for path in listed if listed[path] == kind} == paths
        assert {path for path in before if before[path] != after.get(path)} <= listed.keys()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_changes_are_recorded_and_undone(workspace, make_recorded, tmp_path, seed):
    watching = make_recorded()
    walking = make_recorded(watch=False, TERM_MCP_HOME=tmp_path / "second")
    operations, states, plan_ids = Operations(workspace, seed), [], []
    operations.some(30)
    for turn in range(8):
        states.append(state(workspace))
        copy = copy_of_files(workspace, tmp_path / "copy")
        with watching.run() as plan_id, walking.run():
            if turn == 3:
                overflow_the_queue(workspace)
            operations.some()
        assert watching.due == walking.due == []
        # Each store keys the digests of secret files in its own way.
        seen, walked = (
            [
                (p, *(s and (s.kind, s.mode, s.size, s.keyed or s.blake3) for s in both))
                for p, *both in without_steps(r.last)
            ]
            for r in (watching, walking)
        )
        assert seen == walked
        apply_diff(watching, plan_id, copy)
        assert as_git_sees_it(copy) == as_git_sees_it(workspace)
        if watching.last.is_empty:
            states.pop()
        else:
            plan_ids.append(plan_id)
    last = state(workspace)

    whole = watching.undo(*plan_ids)
    assert whole.plan.status == "succeeded" and state(workspace) == states[0]
    git(workspace, "fsck", "--connectivity-only")
    assert watching.undo(whole.plan.id).plan.status == "succeeded" and state(workspace) == last

    for plan_id, before in reversed(list(zip(plan_ids, states, strict=True))):
        assert watching.undo(plan_id).plan.status == "succeeded"
        assert state(workspace) == before
        git(workspace, "fsck", "--connectivity-only")
