"""Finds the paths whose status differs from the index. It reads no content and writes nothing.

A walk and a look at the paths that the watcher named share all their logic, so they agree.
Folders are opened through their parent's descriptor, so no link is ever followed.
"""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress

from ledger.workspace.index import REBUILT, UNEXAMINED, Index, Seen, stamp_of
from ledger.workspace.layout import (
    GONE_OR_CLOSED,
    OPEN_FOLDER,
    REBUILT_MARKS,
    inside_git,
    is_git_object,
    is_rebuilt,
)
from ledger.workspace.store import NotSaved
from ledger.workspace.watcher import ChangeWatcher

MAX_SOURCE_ENTRIES = 300_000
# Past these two, the rest is left unexamined.
MAX_REBUILT_ENTRIES = 1_000_000
MAX_DEPTH = 320

# A path, its row in the index, and its status now, which has no digest yet.
Difference = tuple[str, Seen | None, Seen | None]
# The names to look at in a folder. Under each: the names to look at in that, or None for all.
Tree = dict[str, "Tree | None"]


class TooLarge(NotSaved):
    def __init__(self, root: str, amount: str, other_fix: str = "") -> None:
        super().__init__(
            f"the workspace {root} is too large to save, with over {amount}. "
            f"Set WORKSPACE_ROOT to a project's folder{other_fix}."
        )


def tree_of(paths: Iterable[str], *, with_contents: bool) -> Tree:
    tree: Tree = {}
    for path in paths:
        *above, name = path.split("/")
        level: Tree | None = tree
        for folder in above:
            level = None if level is None else level.setdefault(folder, {})
        if level is not None:
            level[name] = None if with_contents else level.get(name, {})
    return tree


class Survey:
    def __init__(
        self,
        root: str,
        index: Index,
        watcher: ChangeWatcher | None,
        check_stop: Callable[[], None],
        *,
        max_file_bytes: int,
        max_bytes: int,
    ) -> None:
        # In an order in which the index can take any number of them and stay a tree.
        self.differences: list[Difference] = []
        self.is_complete = True
        # Folders that can be listed again. What is new to the index there may be old.
        self.revealed: list[str] = []
        self.newest_ns = 0
        self._root = root
        self._index = index
        self._watcher = watcher
        self._check_stop = check_stop
        self._max_file_bytes = max_file_bytes
        self._max_bytes = max_bytes
        self._source_bytes = self._source_entries = self._rebuilt_entries = 0

    def look(self, root: int, tree: Tree | None) -> None:
        self._folder(root, "", tree, rebuilt=False)

    def _folder(self, descriptor: int, path: str, tree: Tree | None, *, rebuilt: bool) -> None:
        prefix = f"{path}/" if path else ""
        if tree is None:
            self._check_stop()
            if self._watcher:
                self._watcher.watch_folder(path)
            known = self._index.listing(prefix)
            names = os.listdir(descriptor)
            self._count(len(names), rebuilt=rebuilt)
            for name in known.keys() - names:
                self._replace(descriptor, prefix + name, known[name], None)
        else:
            names = list(tree)
            known = {name: seen for name in names if (seen := self._index.get(prefix + name))}
        # Git never rewrites an object, so a second link to one is no risk.
        watcher = None if is_git_object(path) else self._watcher
        for name in names:
            old = known.get(name)
            try:
                status = os.lstat(name, dir_fd=descriptor)
            except FileNotFoundError:
                if old:
                    self._replace(descriptor, prefix + name, old, None)
                continue
            mode = status.st_mode
            if stat.S_ISDIR(mode):
                inner = tree and tree[name]
                self._subfolder(descriptor, prefix + name, old, status, inner, rebuilt)
                continue
            # What was saved once stays saved, though a tool has since claimed its folder.
            is_source = not rebuilt or bool(old and old.digest)
            if is_source:
                self._add_source(status.st_size)
                if watcher and stat.S_ISREG(mode):
                    # A write between the two would otherwise be missed.
                    watcher.watch_file(prefix + name)
                    with suppress(FileNotFoundError):
                        status = os.lstat(name, dir_fd=descriptor)
            flags = 0 if is_source else REBUILT
            new = Seen(status.st_ctime_ns, stamp_of(status), mode, status.st_size, None, flags)
            if old is None or old[:3] != new[:3] or self._must_read(old, new, tree is not None):
                self._replace(descriptor, prefix + name, old, new)

    def _must_read(self, old: Seen, new: Seen, was_named: bool) -> bool:
        """For a file whose status is as it was."""
        if new.flags:
            return not old.flags & REBUILT
        if old.digest is None:
            return bool(old.flags & REBUILT) or new.size <= self._max_file_bytes
        # A write through `mmap` need not change the status.
        return was_named

    def _subfolder(
        self,
        parent: int,
        path: str,
        old: Seen | None,
        status: os.stat_result,
        tree: Tree | None,
        rebuilt: bool,
    ) -> None:
        name = path.rpartition("/")[2]
        old_flags = old.flags if old and old.is_folder else 0
        is_past_limit = rebuilt and self._rebuilt_entries > MAX_REBUILT_ENTRIES
        descriptor = None if is_past_limit or path.count("/") >= MAX_DEPTH else _enter(parent, name)
        try:
            if not rebuilt and inside_git(path) is None:
                marked = old_flags & REBUILT if descriptor is None else _is_marked(descriptor)
                rebuilt = bool(marked) or is_rebuilt(name)
            flags = REBUILT * rebuilt | UNEXAMINED * (descriptor is None)
            if (new := Seen(0, 0, status.st_mode, 0, None, flags)) != old:
                self.differences.append((path, old, new))
                self.newest_ns = max(self.newest_ns, status.st_ctime_ns)
            if descriptor is None:
                # What cannot be seen was neither created nor deleted, for all we know.
                self.is_complete = False
                return
            if old_flags & UNEXAMINED:
                self.revealed.append(f"{path}/")
            if old and old.is_folder and flags != old_flags:
                tree = None
            self._folder(descriptor, path, tree, rebuilt=rebuilt)
        except (PermissionError, FileNotFoundError):
            self.is_complete = False
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _replace(self, parent: int, path: str, old: Seen | None, new: Seen | None) -> None:
        # A deletion leaves its time only on the folder.
        changed_ns = new.ctime if new else os.fstat(parent).st_ctime_ns
        if changed_ns > self.newest_ns:
            self.newest_ns = changed_ns
        if old and old.is_folder:
            self.differences += [(inner, seen, None) for inner, seen in self._index.below(path)]
        self.differences.append((path, old, new))

    def _count(self, entries: int, *, rebuilt: bool) -> None:
        if rebuilt:
            self._rebuilt_entries += entries
            return
        self._source_entries += entries
        if self._source_entries > MAX_SOURCE_ENTRIES:
            raise TooLarge(self._root, f"{MAX_SOURCE_ENTRIES:,} files outside rebuilt folders")

    def _add_source(self, size: int) -> None:
        if size <= self._max_file_bytes:
            self._source_bytes += size
            if self._source_bytes > self._max_bytes:
                raise over_byte_limit(self._root, self._max_bytes)


def over_byte_limit(root: str, max_bytes: int) -> TooLarge:
    return TooLarge(root, f"{max_bytes:,} bytes of files", ", or raise MAX_SAVED_BYTES")


def _enter(parent: int, name: str) -> int | None:
    """None for a folder that is closed to us, or is a folder no longer."""
    try:
        # A folder that can be listed but not entered fails here.
        os.lstat(f"{name}/.", dir_fd=parent)
        return os.open(name, OPEN_FOLDER, dir_fd=parent)
    except OSError as error:
        if error.errno in GONE_OR_CLOSED:
            return None
        raise


def _is_marked(folder: int) -> bool:
    return any(
        os.access(mark, os.F_OK, dir_fd=folder, follow_symlinks=False) for mark in REBUILT_MARKS
    )
