"""Where commands may read, what they may not change, and which files are secret."""

import os
from itertools import chain
from pathlib import Path

from ledger.config.monorepo import monorepo_root
from ledger.config.policy_file import OperatorPolicy
from ledger.config.protected import GIT_FILES, HOST_FILES, NamedPaths, inner_git_folders
from ledger.config.secret_files import SecretFiles
from ledger.config.settings import Settings


class Boundary:
    def __init__(self, settings: Settings, operator_policy: OperatorPolicy) -> None:
        self.workspace = settings.workspace_root
        self.home = settings.term_mcp_home
        self.readable = operator_policy.readable
        self.writable = tuple(
            folder
            for folder in operator_policy.writable
            if not folder.is_relative_to(self.workspace)
        )
        root = monorepo_root(self.workspace, os.path.realpath(os.path.expanduser("~")))
        self.monorepo = (root,) if root else ()
        self.pass_variables = operator_policy.pass_variables
        # Outside the workspace if that is a worktree, or a subfolder of the repository.
        self.git_folders = git_folders(self.workspace)
        in_git = [
            folder / name
            for folder in self.git_folders or (self.workspace / ".git",)
            for name in GIT_FILES
        ]
        if (self.workspace / ".git").is_file():
            in_git.append(self.workspace / ".git")
        hosts = [top / name for top in (self.workspace, *self.writable) for name in HOST_FILES]
        repositories = [top / ".git" for top in self.writable if (top / ".git").is_dir()]
        # A bare repository's hooks run when the user pushes to it.
        repositories += (top for top in self.writable if git_folders_at(top))
        hosts += [folder / name for folder in repositories for name in GIT_FILES]
        others = (*hosts, *settings.env_files, settings.policy_file)
        # As far as names alone tell. `protected_now` also asks the disk.
        self.protected = (*in_git, *others)
        self._outside_git = tuple(map(str, others))
        self.named = NamedPaths(str(self.workspace))
        own = (self.home, *settings.env_files, settings.audit_log)
        self.own_files = tuple(map(str, filter(None, own)))
        self._env_files = frozenset(map(str, settings.env_files))
        self._secret_files = SecretFiles(operator_policy.secret_files)

    def protected_now(self, search_path: str) -> tuple[str, ...]:
        """Every protected path, whether or not it exists. `search_path` is where git is."""
        root = nearest_root(self.workspace)
        folders = [str(folder) for folder in git_folders(root)] if root else []
        work_trees = dict.fromkeys(folders, str(root))
        inner = list(inner_git_folders(folders[-1])) if folders else []
        for folder in inner:
            # A submodule's name is its path, unless it has been moved.
            if not work_trees.get(folder) and "/worktrees/" not in folder[len(folders[-1]) :]:
                below = folder[len(folders[-1]) :].replace("/modules/", "/")
                work_trees[folder] = f"{root}{below}"
        paths = [f"{folder}/{name}" for folder in (*folders, *inner) for name in GIT_FILES]
        entry = f"{self.workspace}/.git"
        paths.append(entry if os.path.isfile(entry) else f"{entry}/commondir")
        named = self.named.current(work_trees, search_path)
        return (*paths, *self._outside_git, *named)

    def is_secret(self, path: str) -> bool:
        """Whether a name or a path is a secret file's."""
        return self._secret_files.has(path) or path in self._env_files


def nearest_root(start: Path) -> Path | None:
    return next((f for f in chain((start,), start.parents) if os.path.exists(f / ".git")), None)


def git_folders(start: Path) -> tuple[Path, ...]:
    """The git folder that serves `start`, then the shared one if `start` is in a worktree."""
    found = (git_folders_at(folder / ".git") for folder in chain((start,), start.parents))
    return next(filter(None, found), ())


def git_folders_at(own: Path) -> tuple[Path, ...]:
    """The same for one `.git` entry, or for a bare repository."""
    if os.path.isfile(own):
        own = _follow(own, "gitdir: ")
    if not os.path.exists(own / "HEAD"):
        return ()
    shared = own / "commondir"
    return (own, _follow(shared, "")) if os.path.isfile(shared) else (own,)


def _follow(pointer: Path, prefix: str) -> Path:
    try:
        with open(pointer, "rb") as file:
            target = os.fsdecode(file.readline(4096)).removeprefix(prefix).rstrip("\r\n")
        return Path(os.path.realpath(pointer.parent / target))
    except (OSError, ValueError):
        return pointer
