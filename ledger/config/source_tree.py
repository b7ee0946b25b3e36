"""Which folders hold a project's own files, and the one search through them.

Saving, hiding secret files, finding secret values and listing resources all go by these names.
Only saving needs every path, and keeps an index. The others look at the folders nearest the top,
also in inspect mode, where nothing is saved.
"""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter

from ledger.files import entries

# A package manager or an interpreter makes these again.
_REBUILT_NAMES = frozenset({"node_modules", "__pycache__", "site-packages"})
# Build caches and virtual environments go by many names, but hold one of these files.
_CACHE_MARK = "CACHEDIR.TAG"
REBUILT_MARKS = frozenset({_CACHE_MARK, "pyvenv.cfg"})
# These mostly hold other people's code or build output, but a name is no proof, so they are saved.
_SELDOM_SOURCE_NAMES = frozenset({"vendor", "target", "venv"})


def is_rebuilt(name: str, contents: Collection[str] = ()) -> bool:
    """Whether a tool rebuilds the folder of that name, which holds those names."""
    return name in _REBUILT_NAMES or any(mark in contents for mark in REBUILT_MARKS)


def may_be_source(folder_name: str) -> bool:
    return folder_name != ".git" and not is_rebuilt(folder_name)


def is_visible_source(folder_name: str) -> bool:
    return not folder_name.startswith(".") and may_be_source(folder_name)


def is_likely_source(folder_name: str) -> bool:
    return folder_name not in _SELDOM_SOURCE_NAMES and is_visible_source(folder_name)


class SourceFolder:
    """Not listed yet, so that a caller can first watch it or note its time."""

    def __init__(self, path: str, depth: int) -> None:
        self.path = path
        self.depth = depth
        # `files` fills it, and the search goes on into those that the caller leaves in it.
        self.subfolders: list[os.DirEntry[str]] = []

    def files(self, most_entries: int | None = None) -> list[os.DirEntry[str]]:
        """All that is no folder, by name. A link to a folder is not followed."""
        listed = sorted(entries(self.path, most_entries), key=attrgetter("name"))
        files = [entry for entry in listed if not entry.is_dir(follow_symlinks=False)]
        if not (self.depth and any(file.name == _CACHE_MARK for file in files)):
            self.subfolders = [entry for entry in listed if entry.is_dir(follow_symlinks=False)]
        return files


def source_folders(
    top: str, enters: Callable[[str], bool], depth: int = 0
) -> Iterator[SourceFolder]:
    """By depth, then by name. `enters` is given each subfolder's name.

    A cache is not entered, unless it is `top` and that is at depth 0.
    """
    queue = deque([SourceFolder(top, depth)])
    while queue:
        yield (folder := queue.popleft())
        inner = (entry.path for entry in folder.subfolders if enters(entry.name))
        queue.extend(SourceFolder(path, folder.depth + 1) for path in inner)
