"""Finds the secret files that reads must not see, and notices when that list changes.

Rebuilt folders are left out: they hold other people's code, whose keys are test data.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import filterfalse

from ledger.config.boundary import git_folders
from ledger.config.repository import by_repository, tracked
from ledger.config.secret_files import is_env_file
from ledger.config.source_tree import may_be_source, source_folders
from ledger.files import Stamp, file_stamp, within
from ledger.workspace import libc

# The search goes breadth first, so these limits cut off the deepest folders.
MAX_FOLDERS = 20_000
MAX_ENTRIES = 300_000
MAX_HIDDEN = 500
# Each mount slows a sandbox's start, and a project that tracks hundreds of keys has test data.
MAX_TRACKED = 50
# A larger workspace is searched only once a read needs it, so that nothing else waits for that.
QUICK_ENTRIES = 2_000
# Where the kernel gives no watch, this many folders are checked by their time before each read.
MAX_POLLED = 200


class HiddenFiles:
    """`quiet` costs one system call and a few stats. Only if it fails is `refresh` needed."""

    def __init__(
        self, roots: Iterable[str], is_secret: Callable[[str], bool], search_path: str
    ) -> None:
        """Where there are too many files to hide, those of the earlier `roots` come first."""
        self.hidden: tuple[str, ...] = ()
        # Those among them that git would call modified, so it must see them to compare them.
        self.tracked: frozenset[str] = frozenset()
        self._roots = tuple(dict.fromkeys(roots))
        self._is_secret = is_secret
        self._search_path = search_path
        self._found: set[str] = set()
        self._folders: dict[int, str] = {}
        self._polled: dict[str, Stamp] = {}
        self._indexes: dict[str, Stamp] = {}
        # Reads ask before every call, and also where nothing is saved, so this has its own watches.
        self._inotify: libc.Inotify | None = None
        with suppress(OSError):
            self._inotify = libc.Inotify()
        self._unfinished = False
        self._search(self._roots, QUICK_ENTRIES)
        self._choose()

    def quiet(self) -> bool:
        if self._unfinished:
            return False
        has_events = self._inotify and self._inotify.has_events()
        return not (has_events or _changed(self._polled) or _changed(self._indexes))

    def refresh(self) -> bool:
        """Catch up. True if the mounts that hide files must be made again."""
        before, was_tracked = self.hidden, self.tracked
        folders, files = self._take_events()
        polled = _changed(self._polled)
        # A mount comes off with the file under it, and the new file may reuse the inode number.
        replaced = any(path in files or os.path.dirname(path) in polled for path in before)
        self._found |= files
        postponed = self._roots if self._unfinished else ()
        found = self._search([*postponed, *folders, *polled], MAX_ENTRIES)
        self._unfinished = False
        if files or found or _changed(self._indexes) or not all(map(os.path.exists, before)):
            self._choose()
        has_changed = (self.hidden, self.tracked) != (before, was_tracked)
        return replaced or bool(found.intersection(before)) or has_changed

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
            self._inotify = None

    def _take_events(self) -> tuple[set[str], set[str]]:
        """The folders that arrived, and the secret files that came or went."""
        folders: set[str] = set()
        files: set[str] = set()
        for watch, mask, name in self._inotify.events() if self._inotify else ():
            path = f"{self._folders.get(watch)}/{name}"
            if mask & libc.OVERFLOW:
                folders.update(self._roots)
            elif mask & libc.WATCH_ENDED:
                self._folders.pop(watch, None)
            elif mask & libc.IS_FOLDER:
                if may_be_source(name):
                    folders.add(path)
            elif self._is_secret(path) or path in self.hidden:
                files.add(path)
        return folders, files

    def _search(self, starts: Iterable[str], budget: int) -> set[str]:
        found: set[str] = set()
        seen: set[str] = set()
        for start in filterfalse(os.path.islink, starts):
            for folder in source_folders(start, may_be_source, depth=int(start not in self._roots)):
                if budget <= 0 or len(seen) >= MAX_FOLDERS:
                    break
                if folder.path in seen:
                    continue
                seen.add(folder.path)
                # Watch first, so that no file slips in between the listing and the watch.
                self._watch(folder.path)
                files = folder.files()
                budget -= len(files) + len(folder.subfolders)
                found.update(filter(self._is_secret, (file.path for file in files)))
        self._found |= found
        self._unfinished = budget <= 0
        return found

    def _watch(self, folder: str) -> None:
        watch = -1
        if self._inotify and len(self._folders) < MAX_FOLDERS:
            with suppress(OSError):
                watch = self._inotify.watch(folder, libc.NAMES_CHANGE | libc.ONLY_FOLDER)
        self._polled.pop(folder, None)
        if watch >= 0:
            self._folders[watch] = folder
        elif len(self._polled) < MAX_POLLED and (stamp := file_stamp(folder)):
            self._polled[folder] = stamp

    def _choose(self) -> None:
        """A tracked env file is source that a search must find, and redaction knows its values."""
        self._found = set(filter(os.path.lexists, self._found))
        files = set(map(os.path.realpath, filter(os.path.isfile, self._found)))
        files = {f for f in files if any(f.startswith(f"{root}/") for root in self._roots)}
        self._indexes, in_git = {}, set()
        for root, paths in by_repository(files).items():
            if root and (folders := git_folders(root)):
                index = f"{folders[0]}/index"
                self._indexes[index] = file_stamp(index)
                in_git |= tracked(root, paths, self._search_path)
        not_env = (path for path in files & in_git if not is_env_file(os.path.basename(path)))
        others = sorted(not_env, key=self._rank)[:MAX_TRACKED]
        self.hidden = (*sorted(files - in_git, key=self._rank)[:MAX_HIDDEN], *others)
        self.tracked = frozenset(others)

    def _rank(self, path: str) -> tuple[list[bool], int, str]:
        return [not within(path, root) for root in self._roots], path.count("/"), path


def _changed(stamps: dict[str, Stamp]) -> list[str]:
    return [path for path, stamp in stamps.items() if file_stamp(path) != stamp]
