"""Finds the repositories that the user's `git status` enters, because an index lists them."""

import os
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path

from ledger.config.boundary import git_folders_at
from ledger.config.git_config import ask_git
from ledger.config.protected import GIT_FILES
from ledger.files import Stamp, entries, file_stamp, read_regular_file

# The mode of such an entry, as `git ls-files` prints it and as the index stores it.
_MODE, _STORED_MODE = "160000 ", (0o160000).to_bytes(4, "big")
_MAX_SEARCHED_BYTES = 16 << 20


def staged_stamps(top: str, known: Collection[str], search_path: str) -> dict[str, Stamp]:
    """Of the files that could run a program, in each such git folder that is not `known`."""
    folders = (folder for folder in _git_folders(top, search_path) if folder not in known)
    paths: list[str] = []
    for folder in folders:
        paths += (f"{folder}/{name}" for name in GIT_FILES)
        paths += (hook.path for hook in entries(f"{folder}/hooks"))
    return {path: file_stamp(path) for path in paths}


def _git_folders(top: str, search_path: str) -> Iterator[str]:
    work_trees, seen = [top], set()
    for work_tree in work_trees:
        folders = [os.path.realpath(each) for each in git_folders_at(Path(work_tree, ".git"))]
        if folders and folders[0] not in seen:
            seen.add(folders[0])
            yield from folders
            index = file_stamp(f"{folders[0]}/index")
            work_trees += _staged(work_tree, folders[0], index, search_path)


@lru_cache(maxsize=1024)
def _staged(work_tree: str, git_folder: str, index: Stamp, search_path: str) -> list[str]:
    """The answer is kept for each stamp of the `index`. git is asked only where it may list one."""
    try:
        data = read_regular_file(f"{git_folder}/index", _MAX_SEARCHED_BYTES)
    except OSError:
        return []
    is_split = any(entry.name.startswith("sharedindex.") for entry in entries(git_folder))
    if not (_STORED_MODE in data or is_split or len(data) == _MAX_SEARCHED_BYTES):
        return []
    rows = ask_git(work_tree, search_path, "ls-files", "-z", "--stage")
    names = (row.partition("\t")[2] for row in rows if row.startswith(_MODE))
    return [f"{work_tree}/{name}" for name in names]
