"""Says which paths may have changed since it was last asked, so that a scan can skip the rest.

It may name too much, never too little. Whenever it cannot be sure, it says to look everywhere.
"""

import os
import re
from contextlib import suppress

from ledger.files import entries, mounted_types, type_holding, within
from ledger.workspace import libc
from ledger.workspace.layout import GONE_OR_CLOSED, OUTER_GIT_PREFIX, Roots

# On any other file system, another machine can change a file without this kernel hearing of it.
_LOCAL_FILE_SYSTEMS = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs", "overlay", "zfs", "f2fs", "bcachefs"}
)
_FILE_MASK = libc.CONTENT_CHANGES | libc.DO_NOT_FOLLOW
_FOLDER_MASK = _FILE_MASK | libc.NAMES_CHANGE | libc.ONLY_FOLDER

# The size of a process's address space in pages, and the files that it had mapped at that size.
_Mappings = tuple[int, list[str]]


class ChangeWatcher:
    def __init__(self, root: str, max_watches: int | None = None) -> None:
        self._roots = Roots(root)
        self._inotify: libc.Inotify | None = None
        self._folders: dict[int, str] = {}
        # A file has one path for each of its hard links.
        self._files: dict[int, tuple[str, ...]] = {}
        self._root_identity: object = None
        try:
            # Editors and development servers draw on the same allowance, so leave them half.
            allowance = int(_read("/proc/sys/fs/inotify/max_user_watches"))
            self._max_watches = allowance // 2 if max_watches is None else max_watches
            if _is_local(root):
                self._inotify = libc.Inotify()
        except OSError:
            pass

    def follow(self, roots: Roots) -> None:
        if roots != self._roots and roots.git_folder and not _is_local(roots.git_folder):
            self.close()
        self._roots = roots

    def watch_folder(self, path: str) -> None:
        """Call it before listing the folder, so that no file arrives unseen in between."""
        if (watch := self._watch(path, _FOLDER_MASK)) is not None:
            self._folders[watch] = f"{path}/" if path else ""

    def watch_file(self, path: str) -> None:
        """A folder's watch misses a write through a hard link that lies elsewhere."""
        watch = self._watch(path, _FILE_MASK)
        if watch is not None and path not in (known := self._files.get(watch, ())):
            self._files[watch] = (*known, path)

    def take(self) -> set[str] | None:
        """The paths to look at, each with all below it. None means the whole workspace."""
        if self._inotify is None:
            return None
        statuses = [os.stat(root) for root in self._roots if os.path.isdir(root)]
        identity = [(status.st_dev, status.st_ino) for status in statuses]
        is_whole, self._root_identity = self._root_identity == identity, identity
        paths: set[str] = set()
        for watch, mask, name in self._inotify.events():
            if mask & (libc.OVERFLOW | libc.UNMOUNTED):
                is_whole = False
            elif mask & libc.WATCH_ENDED:
                self._files.pop(watch, None)
                # A new root folder may have been given the inode number of the old one.
                is_whole &= self._folders.pop(watch, None) not in ("", OUTER_GIT_PREFIX)
            elif not name:
                paths.update(self._files.get(watch, ()))
            elif watch in self._folders:
                paths.add(self._folders[watch] + name)
        return paths if is_whole else None

    def lose_track(self, *, drop_watches: bool) -> None:
        """What `take` last gave was not dealt with, so the next scan must look everywhere."""
        self._root_identity = None
        if drop_watches and self._inotify:
            self.close()
            with suppress(OSError):
                self._inotify = libc.Inotify()

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify, self._folders, self._files = None, {}, {}

    def _watch(self, path: str, mask: int) -> int | None:
        if self._inotify is None:
            return None
        try:
            if len(self._folders) + len(self._files) < self._max_watches:
                return self._inotify.watch(self._roots.locate(path), mask)
        except OSError as error:
            # The scan meets these too, and the parent's watch reports when they end.
            if error.errno in GONE_OR_CLOSED:
                return None
        # Watching a part is no use, and others can use the watches.
        self.close()
        return None


class MappedFiles:
    """Finds the files that a process has mapped into memory for writing.

    Such a write raises no event until the mapping ends, and need not change the file's times.
    """

    def __init__(self, root: str) -> None:
        # The kernel's list writes a line break in a name as an octal escape.
        prefix = re.escape(os.fsencode(f"{root}/").replace(b"\n", rb"\012"))
        self._pattern = rb" rw.s \w+ \S+ \d+ +" + prefix + rb"(.*)"
        self._known: dict[str, _Mappings] = {}

    def find(self) -> set[str]:
        """Relative to the root. It can take milliseconds on a machine with many processes."""
        earlier, self._known = self._known, {}
        for process in (entry.name for entry in entries("/proc") if entry.name.isdigit()):
            try:
                self._known[process] = self._look_at(process, earlier.get(process))
            except OSError:
                self._known[process] = 0, []
        return {path for _, paths in self._known.values() for path in paths}

    def _look_at(self, process: str, known: _Mappings | None) -> _Mappings:
        # A kernel thread has a size of 0, and so has a process that is closed to us.
        if known and not known[0]:
            return known
        pages = int(_read(f"/proc/{process}/statm").partition(b" ")[0] or 0)
        if known and known[0] == pages:
            return known
        names = re.findall(self._pattern, _read(f"/proc/{process}/maps"))
        return pages, [os.fsdecode(name.replace(rb"\012", b"\n")) for name in names]


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _is_local(root: str) -> bool:
    """Whether the file system that holds `root`, and each one mounted below it, is local."""
    types = mounted_types()
    below = (kind for point, kind in types.items() if within(point, root))
    return _LOCAL_FILE_SYSTEMS.issuperset((type_holding(root, types), *below))
