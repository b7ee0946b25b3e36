"""Keeps a running sandbox's read-only mounts on the protected paths.

A mount belongs to a file, not to its name. When someone outside the sandbox renames a new file over
it, as git and most editors do, the kernel takes the mount off. So it is made again.
"""

import marshal
import os
import signal
import stat
import subprocess
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from ledger.sandbox.connection import PATIENCE_SECONDS, PYTHON, python_variables
from ledger.sandbox.git.private_config import MOUNT_POINT
from ledger.sandbox.git.workspace_git import GitRun
from ledger.sandbox.launcher import tree
from ledger.sandbox.launcher.confine import mount_points

# Some editors, and `git checkout`, take the old file away before they write the new one.
REMOVED_AFTER_SECONDS = 0.5
# A file can be replaced once more while it is being mounted.
_ATTEMPTS = 3
_SCRIPT = str(Path(__file__).with_name("mounter.py"))

# Inode numbers are reused, so the change time follows the device and the inode.
_Version = tuple[int, int, int] | None


class CannotMount(Exception):
    def __init__(self, paths: list[str], cause: str) -> None:
        self.paths, self.cause = paths, cause


class Mounts:
    def __init__(self, git: GitRun, hidden: Collection[str]) -> None:
        """The `hidden` ones among the protected files cannot be read either."""
        self._git = git
        self._hidden = hidden
        self._versions = {path: _version(path) for path in git.view.mounted}
        self._missing_since: dict[str, float] = {}
        self.renewed: dict[str, None] = {}

    def replaced(self) -> list[str]:
        """The paths that name another file now, or none, and have not been mounted again."""
        pairs = ((path, was or (), _version(path) or ()) for path, was in self._versions.items())
        return [path for path, was, now in pairs if was[:2] != now[:2]]

    def changed(self) -> dict[str, _Version]:
        """The paths whose mounts may have come off."""
        versions = self._versions.items()
        return {path: now for path, was in versions if (now := _version(path)) != was}

    def take_removed(self, changed: dict[str, _Version]) -> Iterator[str]:
        """Those that have been gone too long for what comes next to be a replacement."""
        now = time.monotonic()
        for path in [path for path, version in changed.items() if version is None]:
            if now - self._missing_since.setdefault(path, now) >= REMOVED_AFTER_SECONDS:
                del self._versions[path]
                yield path

    def renew(self, leader: int, changed: dict[str, _Version]) -> None:
        """If that fails, every process of the sandbox is killed, since it could write the file."""
        present = {path: version for path, version in changed.items() if version}
        if not present or not (members := _members(leader)):
            return
        cause = ""
        bare: list[str] = []
        for attempts_left in reversed(range(_ATTEMPTS + 1)):
            if not (mounted := _mounted_in(members[0])):
                return
            # An attempt that failed may have left a mount that is still writable.
            mounted.difference_update(bare)
            bare = [path for path in present if path not in mounted and _version(path)]
            if not bare:
                break
            if not attempts_left:
                tree.send(members[0], signal.SIGKILL)
                raise CannotMount(bare, cause)
            steps = [step for path in bare for step in self._steps(path, mounted)]
            if not (cause := _mount(members, steps)):
                self.renewed |= dict.fromkeys(bare)
                break
        for path, version in present.items():
            self._versions[path] = version
            self._missing_since.pop(path, None)
        self._git.synchronise()

    def _steps(self, path: str, mounted: Collection[str]) -> Iterator[tuple[str, str, str]]:
        # A device cannot be opened through a sealed mount.
        yield "seal", os.devnull if path in self._hidden else path, path
        folder = os.path.dirname(path)
        if path in self._git.view.links_over and f"{folder}/{MOUNT_POINT}" in mounted:
            yield "link", self._git.view.links_over[path], path
        # Renaming a parent would defeat the mount, and a mount point cannot be renamed.
        while folder not in mounted:
            yield "pin", folder, folder
            folder = os.path.dirname(folder)


def _version(path: str) -> _Version:
    """None for a link too, which is set aside rather than mounted."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    is_link = stat.S_ISLNK(status.st_mode)
    return None if is_link else (status.st_dev, status.st_ino, status.st_ctime_ns)


def _members(leader: int) -> list[int]:
    """The launcher, which is the first process of its namespace, and then all below it."""
    processes = tree.living()
    below = tree.with_descendants([each for each in processes if each.pid == leader], processes)
    for index, pid in enumerate(below):
        with suppress(OSError):
            lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
            if any(line.startswith(b"NSpid:") and line.endswith(b"\t1") for line in lines):
                return below[index:]
    return []


def _mounted_in(launcher: int) -> set[str]:
    """Empty once the sandbox has ended."""
    try:
        return mount_points(str(launcher))
    except OSError:
        return set()


def _mount(members: list[int], steps: list[tuple[str, str, str]]) -> str:
    """Why it failed, if it did."""
    namespaces = set()
    for pid in members:
        with suppress(OSError):
            namespaces.add(os.readlink(f"/proc/{pid}/ns/mnt"))
    if len(namespaces) > 1:
        return "the command has made a mount namespace of its own"
    try:
        result = subprocess.run(
            [*PYTHON, _SCRIPT, str(members[0])],
            input=marshal.dumps(steps),
            capture_output=True,
            env=python_variables(),
            cwd="/",
            timeout=PATIENCE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (os.fsdecode(result.stderr).strip() or "it was killed") if result.returncode else ""
