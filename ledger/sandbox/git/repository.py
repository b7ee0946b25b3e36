"""What the sandbox needs to know about git: its folders, its tracked files, the user's identity."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from ledger.config.boundary import git_folders, nearest_root
from ledger.config.git_config import ask_git

_PATHS_A_CALL = 500
# The user's own file may also hold tokens, so commands get a copy of these settings alone.
_CARRIED_SETTINGS = (
    r"^((user|author|committer)\.(name|email)|init\.defaultbranch|safe\.directory"
    r"|core\.(excludesfile|autocrlf|eol|quotepath)|filter\.lfs\..*)$"
)


class Repository(Struct, frozen=True):
    # The top of the work tree, without which `git status` would call the rest of it deleted.
    root: str
    git_folders: tuple[str, ...] = ()


def find_repository(workspace: Path, user_home: Path) -> Repository:
    """A command can write a `.git` that points anywhere, so the other end must point back."""
    root = nearest_root(workspace)
    folders = git_folders(root) if root else ()
    if root is None or not folders:
        return Repository(str(workspace))
    own, entry = folders[0], root / ".git"
    trusted: tuple[Path, ...] = ()
    if own == entry and not entry.is_symlink():
        trusted = (own,)
    elif not own.is_relative_to(workspace) and not entry.is_symlink():
        if own.parent.name == "worktrees" and _names(own / "gitdir", "", entry):
            trusted = (own.parent.parent,)
        elif _names(own / "config", "worktree = ", root):
            trusted = (own,)
    holds_home = Path(os.path.realpath(user_home)).is_relative_to(root)
    return Repository(str(workspace if holds_home else root), tuple(map(str, trusted)))


def by_repository(paths: Iterable[str]) -> dict[Path | None, list[str]]:
    groups: dict[Path | None, list[str]] = {}
    for path in paths:
        groups.setdefault(nearest_root(Path(path).parent), []).append(path)
    return groups


def tracked(root: Path, paths: list[str], search_path: str) -> set[str]:
    found = set()
    for start in range(0, len(paths), _PATHS_A_CALL):
        batch = paths[start : start + _PATHS_A_CALL]
        names = ask_git(root, search_path, "--literal-pathspecs", "ls-files", "-z", "--", *batch)
        found |= {str(root / name) for name in names}
    return found


def user_files(workspace: Path, user_home: Path, search_path: str) -> dict[str, bytes]:
    """The files, by their place in a private HOME, that make git act as it does for the user."""
    query = ("config", "-z", "--global", "--includes", "--get-regexp", _CARRIED_SETTINGS)
    ignore = f"{os.environ.get('XDG_CONFIG_HOME') or user_home / '.config'}/git/ignore"
    lines = []
    for entry in ask_git(workspace, search_path, *query):
        key, _, value = entry.partition("\n")
        section, _, name = key.rpartition(".")
        if name == "excludesfile":
            ignore = os.path.expanduser(value)
            continue
        value = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        lines.append(f'[{section}]\n\t{name} = "{value}"\n')
    files = {".gitconfig": os.fsencode("".join(lines)), ".gitignore": b""}
    files[".gitconfig"] += b"[core]\n\texcludesfile = ~/.gitignore\n"
    if os.path.isabs(ignore) and os.path.isfile(ignore) and os.access(ignore, os.R_OK):
        files[".gitignore"] = Path(ignore).read_bytes()
    return files


def _names(file: Path, prefix: str, target: Path) -> bool:
    """Whether a line of `file` holds `prefix` and then a path to `target`."""
    try:
        lines = [line.strip() for line in os.fsdecode(file.read_bytes()).splitlines()]
    except OSError:
        return False
    paths = [line.removeprefix(prefix).strip('"') for line in lines if line.startswith(prefix)]
    return any(os.path.realpath(file.parent / path) == str(target) for path in paths)
