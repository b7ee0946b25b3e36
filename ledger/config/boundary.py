"""Where commands may read, what they may not change, and which files are secret."""

import os
import re
from fnmatch import translate
from pathlib import Path

from ledger.config.policy_file import OperatorPolicy
from ledger.config.protected import GIT_FILES, HOST_FILES, NamedPaths, inner_git_folders
from ledger.config.settings import Settings

SECRET_FILES = (
    ".env",
    ".env.*",
    ".envrc",
    ".netrc",
    ".pgpass",
    ".pypirc",
    ".git-credentials",
    "id_rsa",
    "id_dsa",
    "id_ecdsa",
    "id_ecdsa_sk",
    "id_ed25519",
    "id_ed25519_sk",
    "*.key",
    "*.p12",
    "*.pfx",
    "*.ppk",
    "*.jks",
    "*.keystore",
    "*key.pem",
    "*private*.pem",
    ".aws/credentials",
)
_TEMPLATE_ENDINGS = (".example", ".sample", ".template", ".dist", ".defaults", ".schema")


class Boundary:
    def __init__(self, settings: Settings, operator_policy: OperatorPolicy) -> None:
        self.workspace = settings.workspace_root
        self.home = settings.term_mcp_home
        self.readable = operator_policy.readable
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
        hosts = [self.workspace / name for name in HOST_FILES]
        others = (*hosts, *settings.env_files, settings.policy_file)
        # As far as names alone tell. `protected_now` also asks the disk.
        self.protected = (*in_git, *others)
        self._outside_git = tuple(map(str, others))
        self._named = NamedPaths(str(self.workspace))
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
        named = self._named.current(work_trees, search_path)
        return (*paths, *self._outside_git, *named)

    def is_secret(self, path: str) -> bool:
        """Whether a name or a path is a secret file's."""
        return self._secret_files.has(path) or path in self._env_files


class SecretFiles:
    def __init__(self, operators: tuple[str, ...]) -> None:
        self._built_in = _Patterns(SECRET_FILES)
        self._operators = _Patterns(operators) if operators else None

    def has(self, path: str) -> bool:
        """Case is ignored, as macOS ignores it."""
        lowered = path.lower()
        if self._operators and self._operators(lowered):
            return True
        return self._built_in(lowered) and not lowered.endswith(_TEMPLATE_ENDINGS)


class _Patterns:
    """Matches lower-case paths: a pattern fits the last names, and `folder/` all that is below."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        names = [translate(p.lower()) for p in patterns if "/" not in p]
        paths = [
            translate("*/" + p.lower().removeprefix("./").lstrip("/") + "*" * p.endswith("/"))
            for p in patterns
            if "/" in p
        ]
        self._name = re.compile("|".join(names) or "(?!)").match
        self._path = re.compile("|".join(paths) or "(?!)").match

    def __call__(self, path: str) -> bool:
        return bool(self._name(path[path.rfind("/") + 1 :]) or self._path("/" + path))


def nearest_root(start: Path) -> Path | None:
    return next((f for f in (start, *start.parents) if os.path.exists(f / ".git")), None)


def git_folders(start: Path) -> tuple[Path, ...]:
    """The git folder that serves `start`, then the shared one if `start` is in a worktree."""
    found = (git_folders_at(folder / ".git") for folder in (start, *start.parents))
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
