"""The workspace's repository: its git folders, its worktrees, its tracked files."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from msgspec import Struct

from ledger.config.boundary import git_folders, nearest_root
from ledger.config.git_config import ask_git, read_config
from ledger.files import entries, within

_PATHS_A_CALL = 500
# The refs that can hold a person's work, by how their paths begin, and what each is called.
REF_KINDS = {"refs/heads/": "branch ", "refs/tags/": "tag ", "refs/stash": "the stash"}
# A linked worktree has these in a folder of its own.
_MAIN_WORKTREE_FILES = (
    *("HEAD", "logs/HEAD", "index", "ORIG_HEAD", "COMMIT_EDITMSG", "AUTO_MERGE", "MERGE_HEAD"),
    *("MERGE_MSG", "MERGE_MODE", "REBASE_HEAD", "rebase-merge", "rebase-apply", "sequencer"),
)


class Repository(Struct, frozen=True):
    # The top of the work tree, without which `git status` would call the rest of it deleted.
    root: str
    git_folders: tuple[str, ...] = ()
    # Not if it tracks the user's home, where their next checkout would write what a command chose.
    is_writable: bool = True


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
    holds_home = within(os.path.realpath(user_home), str(root))
    top = workspace if holds_home else root
    return Repository(str(top), tuple(map(str, trusted)), is_writable=top == root)


def local_remote(address: str, top: str) -> str | None:
    """The repository that a remote's address names, if it is a folder of this machine."""
    path = os.path.normpath(os.path.join(top, address.removeprefix("file://")))
    for folder in (path, f"{path}.git"):
        if os.path.exists(f"{folder}/HEAD") or os.path.exists(f"{folder}/.git"):
            return folder
    return None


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


def linked_worktrees(repository: Repository) -> dict[str, str | None]:
    """By its own git folder, the `.git` file of each worktree; None if that is not to be found.

    A command can write a record that names any file, so that file must point back.
    """
    found: dict[str, str | None] = {}
    for top in repository.git_folders:
        for entry in entries(f"{top}/worktrees"):
            named = os.fsdecode(read_config(f"{entry.path}/gitdir")).partition("\n")[0]
            at = os.path.realpath(os.path.join(entry.path, named.replace("\0", "")))
            is_alive = at.endswith("/.git") and _names(Path(at), "gitdir: ", Path(entry.path))
            found[entry.path] = at if is_alive else None
    return found


def files_of_other_worktrees(
    git_folder: str,
    workspace: str,
    changed: Collection[str],
    *,
    busy: Collection[str],
    named: Collection[str],
) -> list[str]:
    """The index, HEAD and branch of each other worktree, and the refs that were moved from there.

    One that lies in `workspace` counts only if it is `busy`. `named` are the words of our own git
    commands. All paths are relative to the git folder that the worktrees share.
    """
    linked = linked_worktrees(Repository(workspace, (git_folder,)))
    tops = {
        os.path.relpath(own, git_folder): os.path.dirname(entry)
        for own, entry in {git_folder: git_folder, **linked}.items()
        if entry and entry.endswith("/.git")
    }
    nearest = max((top for top in tops.values() if within(workspace, top)), key=len, default=None)
    found: list[str] = []
    our_branches, their_branches = [], []
    for own, top in tops.items():
        branch = os.fsdecode(read_config(f"{git_folder}/{own}/HEAD")).strip().removeprefix("ref: ")
        if top == nearest or (within(top, workspace) and not any(within(b, top) for b in busy)):
            our_branches.append(branch)
            continue
        found += _MAIN_WORKTREE_FILES if own == "." else [own]
        # A worktree's own log shows that git was at work there.
        if os.path.normpath(f"{own}/logs/HEAD") in changed:
            their_branches.append(branch)
    if their_branches:
        # Worktrees share their refs, so only those that our commands account for are ours.
        refs = (path for path in changed if path.startswith(tuple(REF_KINDS)))
        unnamed = (ref for ref in refs if ref.split("/", 2)[-1] not in named)
        theirs = {ref for ref in unnamed if os.path.isfile(f"{git_folder}/{ref}")}
        for ref in theirs.difference(our_branches).union(their_branches):
            found += [ref, f"logs/{ref}"]
    return found


def _names(file: Path, prefix: str, target: Path) -> bool:
    """Whether a line of `file` holds `prefix` and then a path to `target`."""
    text = os.fsdecode(read_config(str(file))).replace("\0", "")
    lines = [line.strip() for line in text.splitlines()]
    paths = [line.removeprefix(prefix).strip('"') for line in lines if line.startswith(prefix)]
    return any(os.path.realpath(file.parent / path) == str(target) for path in paths)
