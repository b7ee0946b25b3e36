"""The Linux system calls that Python does not wrap: inotify, safe renames and write-back."""

import errno
import os
import select
import struct
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

MODIFY, ATTRIBUTES, CLOSED_AFTER_WRITE = 0x2, 0x4, 0x8
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
UNMOUNTED, OVERFLOW, WATCH_ENDED = 0x2000, 0x4000, 0x8000
ONLY_FOLDER, DO_NOT_FOLLOW, IS_FOLDER = 0x1000000, 0x2000000, 0x40000000
NAMES_CHANGE = MOVED_FROM | MOVED_TO | CREATE | DELETE
CONTENT_CHANGES = MODIFY | ATTRIBUTES | CLOSED_AFTER_WRITE
NO_REPLACE, EXCHANGE = 1, 2
_START_WRITING = 2
_EVENT = struct.Struct("iIII")


@cache
def _library() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result >= 0:
        return result
    import ctypes

    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Inotify:
    """Raises OSError on another platform, and where the user has no instance left."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "inotify needs Linux")
        self._descriptor = _checked(_library().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._add_watch = _library().inotify_add_watch
        self._ready = select.poll()
        self._ready.register(self._descriptor, select.POLLIN)

    def watch(self, path: str, mask: int) -> int:
        """The number of the watch, which is the same for every name of one inode."""
        return _checked(self._add_watch(self._descriptor, os.fsencode(path), mask))

    def has_events(self) -> bool:
        return bool(self._ready.poll(0))

    def events(self) -> Iterator[tuple[int, int, str]]:
        """The watch, the mask and the name of each event that was waiting at the call."""
        # There is one read, so that a busy writer cannot keep us here.
        data = os.read(self._descriptor, self._waiting_bytes()) if self.has_events() else b""
        offset = 0
        while offset < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            yield watch, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))

    def close(self) -> None:
        os.close(self._descriptor)

    def _waiting_bytes(self) -> int:
        import fcntl
        import termios

        return int(struct.unpack("i", fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4)))[0])


def start_writing_to_disk(path: str) -> None:
    """Returns without waiting for the disk, and makes nothing durable."""
    if sys.platform == "linux":
        from ctypes import c_int64

        with open(path, "rb", buffering=0) as file:
            _library().sync_file_range(file.fileno(), c_int64(0), c_int64(0), _START_WRITING)


def rename_with(flag: int, folder: int, source: str, target: str) -> bool:
    """Rename within a folder. False, with nothing done, where the system lacks that flag."""
    if sys.platform != "linux" or not hasattr(_library(), "renameat2"):
        return False
    names = os.fsencode(source), os.fsencode(target)
    try:
        _checked(_library().renameat2(folder, names[0], folder, names[1], flag))
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            return False
        raise
    return True
