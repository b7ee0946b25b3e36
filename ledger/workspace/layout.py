"""The kinds of places in a workspace: source, git's own files, and folders that a tool rebuilds."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import NamedTuple

from ledger.config.protected import GIT_FILES
from ledger.config.source_tree import is_rebuilt
from ledger.files import within
from ledger.format.manifest import OUTER_GIT

OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
GONE_OR_CLOSED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM)
OUTER_GIT_PREFIX = f"{OUTER_GIT}/"


def inside_git(path: str) -> str | None:
    """The part of `path` below a `.git` folder, which is empty for `.git` itself."""
    _, found, inside = f"/{path}/".partition("/.git/")
    return inside[:-1] if found else None


def is_git_object(path: str) -> bool:
    """Whether `path` is, or lies in, the object store of a repository, a submodule or LFS."""
    inside = inside_git(path)
    if not inside:
        return False
    above, found, _ = f"/{inside}/".partition("/objects/")
    # A branch may be called `objects`.
    return bool(found) and "/refs/" not in f"{above}/"


def steers_git(inside: str) -> bool:
    """Hooks and configuration make git run programs, in submodules and work trees too."""
    names = inside.split("/")
    if names[0] in ("modules", "worktrees"):
        return "hooks" in names or names[-1] in GIT_FILES
    return names[0] in GIT_FILES


def is_git_data(path: str) -> bool:
    """Git's own bookkeeping, which is saved like source but is not shown as a changed file."""
    inside = inside_git(path)
    return bool(inside) and not steers_git(inside or "")


def through_rebuilt_folder(path: str) -> str:
    """The outermost folder above a file that its name shows to be rebuilt, else the innermost."""
    above = parents(path)
    return next((f for f in above if is_rebuilt(f.rpartition("/")[2])), above[-1] if above else "")


def selects(wanted: str, path: str) -> bool:
    """Whether `wanted` is that path, a folder above it, or a glob that matches it."""
    return wanted == "." or within(path, wanted) or fnmatchcase(path, wanted)


def is_chosen(chosen: Sequence[str], path: str) -> bool:
    """With none chosen, every path is."""
    return not chosen or any(selects(wanted, path) for wanted in chosen)


def parents(path: str) -> list[str]:
    """The folders above a path, from the top down, short of the root that holds it."""
    top = len(OUTER_GIT_PREFIX) if path.startswith(OUTER_GIT_PREFIX) else 0
    return [path[:at] for at in range(top, len(path)) if path[at] == "/"]


class Roots(NamedTuple):
    """The folders whose files are on record."""

    workspace: str
    # Set where it lies outside the workspace: that of a linked worktree or of a subfolder.
    git_folder: str = ""

    def locate(self, path: str) -> str:
        if path.startswith(OUTER_GIT) and within(path, OUTER_GIT):
            return self.git_folder + path.removeprefix(OUTER_GIT)
        return f"{self.workspace}/{path}"

    @contextmanager
    def opened(self) -> Iterator["OpenRoots"]:
        with ExitStack() as descriptors:
            workspace, git = os.open(self.workspace, os.O_RDONLY | os.O_DIRECTORY), None
            descriptors.callback(os.close, workspace)
            if (
                os.path.isdir(self.git_folder)
                and os.path.realpath(self.git_folder) == self.git_folder
            ):
                git = os.open(self.git_folder, OPEN_FOLDER)
                descriptors.callback(os.close, git)
            yield OpenRoots(workspace, git)


class OpenRoots(NamedTuple):
    workspace: int
    # None where there is no outer git folder, or a link now leads to it.
    git_folder: int | None

    def open_folder(self, path: str) -> int:
        """A new descriptor for a folder, reached without following any link."""
        root = self.workspace
        if self.git_folder is not None and within(path, OUTER_GIT):
            root, path = self.git_folder, path[len(OUTER_GIT_PREFIX) :]
        descriptor = os.dup(root)
        for name in path.split("/") if path else ():
            try:
                if name == "..":
                    raise PermissionError(f"{path} leads out of the workspace")
                inner = os.open(name, OPEN_FOLDER, dir_fd=descriptor)
            finally:
                os.close(descriptor)
            descriptor = inner
        return descriptor
