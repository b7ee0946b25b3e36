"""Finds the paths whose status differs from the index. It reads no content and writes nothing.

A walk and a look at the paths that the watcher named share all their logic, so they agree.
Folders are opened through their parent's descriptor, so no link is ever followed.

Rebuilt folders hold most of a project's files, so the index keeps only their names. Such a file
counts as modified if its ctime is later than the last scan that looked there.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from ledger.config.source_tree import REBUILT_MARKS, is_rebuilt
from ledger.workspace.index import REBUILT, UNEXAMINED, Index, Seen, stamp_of
from ledger.workspace.layout import (
    GONE_OR_CLOSED,
    OPEN_FOLDER,
    OUTER_GIT_PREFIX,
    OpenRoots,
    Roots,
    inside_git,
    is_git_object,
)
from ledger.workspace.store import NotSaved
from ledger.workspace.watcher import ChangeWatcher

MAX_SOURCE_ENTRIES = 300_000
# Past these two, the rest is left unexamined.
MAX_REBUILT_ENTRIES = 2_000_000
MAX_DEPTH = 320

# A path, its row in the index, and its status now, which has no digest yet.
Difference = tuple[str, Seen | None, Seen | None]
# The names to look at in a folder. Under each: the names to look at in that, or None for all.
Tree = dict[str, "Tree | None"]


class NameDifference(NamedTuple):
    """Of the files directly in one rebuilt folder."""

    # With a closing slash.
    folder: str
    before: Collection[str]
    now: Collection[str]
    modified: Collection[str] = ()


class Scope(Struct, frozen=True, kw_only=True):
    max_file_bytes: int
    max_bytes: int
    # When rebuilt folders were last looked at. None where nothing needs their modified files.
    looked_ns: int | None
    # An edit or an undo names each of its paths, and gets them saved wherever they lie.
    saves_named: bool
    # The index holds nothing yet, so it is not asked.
    is_first: bool
    # Files to read even if their status is as it was.
    suspects: Collection[str] = ()


class TooLarge(NotSaved):
    def __init__(self, roots: Roots, amount: str, other_fix: str = "") -> None:
        counting = f", counting {roots.git_folder}" if roots.git_folder else ""
        super().__init__(
            f"the workspace {roots.workspace} is too large to save, with over {amount}{counting}. "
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


class _Folder(NamedTuple):
    descriptor: int
    # With a closing slash, or empty for the workspace.
    prefix: str
    rebuilt: bool
    # Its row in the index, if it was a folder then too.
    old: Seen | None
    # Another folder has taken its name.
    is_replaced: bool = False


class DiskSurvey:
    def __init__(
        self,
        roots: Roots,
        index: Index,
        watcher: ChangeWatcher | None,
        check_stop: Callable[[], None],
        scope: Scope,
    ) -> None:
        # In an order in which the index can take any number of them and stay a tree.
        self.differences: list[Difference] = []
        self.name_differences: list[NameDifference] = []
        self.is_complete = True
        # The folders that are closed to us, or lie too deep.
        self.unlisted: list[str] = []
        self.has_seen_rebuilt = False
        # Folders that can be listed again. What is new to the index there may be old.
        self.revealed: list[str] = []
        # No change that was found is later than this.
        self.newest_ns = 0
        self._roots = roots
        self._index = index
        self._watcher = watcher
        self._check_stop = check_stop
        self._scope = scope
        self._source_bytes = self._source_entries = self._rebuilt_entries = 0

    def look(self, roots: OpenRoots, tree: Tree | None) -> None:
        old = None if self._scope.is_first else Seen(0, 0, 0, 0, None, 0)
        inside = tree and {name: below for name, below in tree.items() if name != ".."}
        self._folder(_Folder(roots.workspace, "", rebuilt=False, old=old), inside)
        if roots.git_folder is not None and (tree is None or ".." in tree):
            in_git = tree and (tree[".."] or {}).get(".git")
            self._folder(
                _Folder(roots.git_folder, OUTER_GIT_PREFIX, rebuilt=False, old=old), in_git
            )

    def _folder(self, folder: _Folder, tree: Tree | None) -> None:
        prefix, old = folder.prefix, folder.old
        listed = self._index.rebuilt_names(prefix) if old and old.flags & REBUILT else set()
        if tree is None:
            known = self._index.listing(prefix) if old else {}
            names, files = self._list(folder, known)
            names += known.keys() - names
        else:
            names, files = list(tree), listed - tree.keys()
            known = {n: seen for n in names if old and (seen := self._index.get(prefix + n))}
        # Git never rewrites an object, so a second link to one is no risk.
        watcher = None if is_git_object(prefix[:-1]) else self._watcher
        adopted = set()
        for name in names:
            row = known.get(name)
            try:
                status = os.lstat(name, dir_fd=folder.descriptor)
            except FileNotFoundError:
                self._replace(folder, name, row, None)
                continue
            if stat.S_ISDIR(status.st_mode):
                self._subfolder(folder, name, row, status, tree and tree[name])
            elif folder.rebuilt and not (self._scope.saves_named or (row and not row.is_folder)):
                # A file that was source stays source, though a tool has since claimed its folder.
                self._replace(folder, name, row, None)
                files.add(name)
            else:
                if name in listed:
                    adopted.add(name)
                    row = self._as_rebuilt(folder, status)
                self._file(folder, name, row, status, watcher, was_named=tree is not None)
        if folder.rebuilt or listed:
            self._compare_names(folder, listed - adopted, files, tree, must_store=bool(adopted))

    def _as_rebuilt(self, folder: _Folder, status: os.stat_result) -> Seen:
        """The earlier row of a file that was known only by name, and is saved from now on."""
        if self._was_modified(folder, status.st_ctime_ns):
            return Seen(0, 0, status.st_mode, 0, None, REBUILT)
        return _seen(status)._replace(flags=REBUILT)

    def _was_modified(self, folder: _Folder, changed_ns: int) -> bool:
        looked_ns = self._scope.looked_ns
        return looked_ns is not None and (changed_ns > looked_ns or folder.is_replaced)

    def _list(self, folder: _Folder, known: Collection[str]) -> tuple[list[str], set[str]]:
        """The names that need a closer look, and those of the files that a tool rebuilds."""
        self._check_stop()
        if self._watcher:
            self._watcher.watch_folder(folder.prefix[:-1])
        if not folder.rebuilt:
            names = os.listdir(folder.descriptor)
            self._source_entries += len(names)
            if self._source_entries > MAX_SOURCE_ENTRIES:
                raise TooLarge(self._roots, f"{MAX_SOURCE_ENTRIES:,} files outside rebuilt folders")
            return names, set()
        names, files = [], set()
        with os.scandir(folder.descriptor) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) or entry.name in known:
                    names.append(entry.name)
                else:
                    files.add(entry.name)
        self._rebuilt_entries += len(names) + len(files)
        return names, files

    def _compare_names(
        self, folder: _Folder, before: set[str], now: set[str], tree: Tree | None, must_store: bool
    ) -> None:
        self.has_seen_rebuilt = True
        modified = []
        if before and self._scope.looked_ns is not None:
            for name in before.intersection(now, now if tree is None else tree):
                with suppress(FileNotFoundError):
                    changed_ns = os.lstat(name, dir_fd=folder.descriptor).st_ctime_ns
                    if self._was_modified(folder, changed_ns):
                        modified.append(name)
                        self.newest_ns = max(self.newest_ns, changed_ns)
        if before != now or modified or must_store:
            self.name_differences.append(NameDifference(folder.prefix, before, now, modified))
            if folder.old:
                self.newest_ns = max(self.newest_ns, os.fstat(folder.descriptor).st_ctime_ns)

    def _file(
        self,
        folder: _Folder,
        name: str,
        old: Seen | None,
        status: os.stat_result,
        watcher: ChangeWatcher | None,
        was_named: bool,
    ) -> None:
        is_savable = status.st_size <= self._scope.max_file_bytes
        self._source_bytes += status.st_size * is_savable
        if self._source_bytes > self._scope.max_bytes:
            raise over_byte_limit(self._roots, self._scope.max_bytes)
        if watcher and stat.S_ISREG(status.st_mode):
            watcher.watch_file(folder.prefix + name)
            if status.st_nlink > 1:
                # A write through another link, just before the watch, would be missed.
                with suppress(FileNotFoundError):
                    status = os.lstat(name, dir_fd=folder.descriptor)
        new = _seen(status)
        if old and old[:3] == new[:3] and not old.flags & REBUILT:
            # A write through `mmap` need not change the status.
            is_suspect = was_named or folder.prefix + name in self._scope.suspects
            if not (is_suspect if old.digest else is_savable):
                return
        self._replace(folder, name, old, new)

    def _subfolder(
        self,
        parent: _Folder,
        name: str,
        old: Seen | None,
        status: os.stat_result,
        tree: Tree | None,
    ) -> None:
        path, rebuilt = parent.prefix + name, parent.rebuilt
        was = old if old and old.is_folder else None
        old_flags = was.flags if was else 0
        is_past_limit = rebuilt and self._rebuilt_entries > MAX_REBUILT_ENTRIES
        is_out_of_reach = is_past_limit or path.count("/") >= MAX_DEPTH
        descriptor = None if is_out_of_reach else _enter(parent.descriptor, name, status)
        try:
            if not rebuilt and inside_git(path) is None:
                marked = old_flags & REBUILT if descriptor is None else _is_marked(descriptor)
                rebuilt = bool(marked) or is_rebuilt(name)
            flags = REBUILT * rebuilt | UNEXAMINED * (descriptor is None)
            new = Seen(0, hash(status.st_ino), status.st_mode, 0, None, flags)
            if new != old:
                self.differences.append((path, old, new))
                self.newest_ns = max(self.newest_ns, status.st_ctime_ns)
            if descriptor is None:
                # What cannot be seen was neither created nor deleted, for all we know.
                self.is_complete = False
                self.unlisted += [path] * (not is_past_limit)
                return
            if old_flags & UNEXAMINED:
                self.revealed.append(f"{path}/")
            if was and flags != old_flags:
                tree = None
            is_replaced = bool(was and was.stamp != new.stamp)
            self._folder(_Folder(descriptor, f"{path}/", rebuilt, was, is_replaced), tree)
        except (PermissionError, FileNotFoundError):
            self.is_complete = False
            self.unlisted.append(path)
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _replace(self, folder: _Folder, name: str, old: Seen | None, new: Seen | None) -> None:
        if not (old or new):
            return
        path = folder.prefix + name
        # A deletion leaves its time only on the folder.
        changed_ns = new.ctime if new else os.fstat(folder.descriptor).st_ctime_ns
        self.newest_ns = max(self.newest_ns, changed_ns)
        if old and old.is_folder:
            self.differences += [(inner, seen, None) for inner, seen in self._index.below(path)]
            gone = self._index.rebuilt_below(path)
            self.name_differences += [NameDifference(inner, names, ()) for inner, names in gone]
        self.differences.append((path, old, new))


def over_byte_limit(roots: Roots, max_bytes: int) -> TooLarge:
    return TooLarge(roots, f"{max_bytes:,} bytes of files", ", or raise MAX_SAVED_BYTES")


def _seen(status: os.stat_result) -> Seen:
    return Seen(status.st_ctime_ns, stamp_of(status), status.st_mode, status.st_size, None, 0)


def _enter(parent: int, name: str, status: os.stat_result) -> int | None:
    """None for a folder that is closed to us, or is a folder no longer."""
    try:
        if status.st_mode & 0o111 != 0o111:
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
