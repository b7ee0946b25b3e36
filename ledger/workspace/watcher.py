"""Says which paths may have changed since it was last asked, so that a scan can skip the rest.

It may name too much, never too little. Whenever it cannot be sure, it says to look everywhere.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from ledger.files import within
from ledger.workspace import libc
from ledger.workspace.layout import GONE_OR_CLOSED

# On any other file system, another machine can change a file without this kernel hearing of it.
_LOCAL_FILE_SYSTEMS = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs", "overlay", "zfs", "f2fs", "bcachefs"}
)
_FILE_MASK = libc.CONTENT_CHANGES | libc.DO_NOT_FOLLOW
_FOLDER_MASK = _FILE_MASK | libc.NAMES_CHANGE | libc.ONLY_FOLDER


class ChangeWatcher:
    def __init__(self, root: str, max_watches: int | None = None) -> None:
        self._root = root
        self._inotify: libc.Inotify | None = None
        self._folders: dict[int, str] = {}
        # A file has one path for each of its hard links.
        self._files: dict[int, tuple[str, ...]] = {}
        self._root_identity: tuple[int, int] | None = None
        try:
            # Editors and development servers draw on the same allowance, so leave them half.
            allowance = int(Path("/proc/sys/fs/inotify/max_user_watches").read_bytes())
            self._max_watches = allowance // 2 if max_watches is None else max_watches
            if _is_local(root):
                self._inotify = libc.Inotify()
        except OSError:
            pass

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
        status = os.stat(self._root)
        is_whole = self._root_identity == (status.st_dev, status.st_ino)
        self._root_identity = status.st_dev, status.st_ino
        paths: set[str] = set()
        for watch, mask, name in self._inotify.events():
            if mask & (libc.OVERFLOW | libc.UNMOUNTED):
                is_whole = False
            elif mask & libc.WATCH_ENDED:
                self._files.pop(watch, None)
                # A new workspace folder may have been given the inode number of the old one.
                is_whole &= self._folders.pop(watch, None) != ""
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
                return self._inotify.watch(f"{self._root}/{path}", mask)
        except OSError as error:
            # The scan meets these too, and the parent's watch reports when they end.
            if error.errno in GONE_OR_CLOSED:
                return None
        # Watching a part is no use, and others can use the watches.
        self.close()
        return None


def _is_local(root: str) -> bool:
    """Whether the file system that holds `root`, and each one mounted below it, is local."""
    types = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind, *_ = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), point)
        types[os.fsdecode(point)] = os.fsdecode(kind)
    holder = max((point for point in types if within(root, point)), key=len, default="")
    points = [holder, *(point for point in types if within(point, root))]
    return all(types.get(point) in _LOCAL_FILE_SYSTEMS for point in points)
