"""Mounts paths in a sandbox that is already running.

The launcher has given up its right to mount, so this short-lived process enters the sandbox's mount
namespace from outside. It stays out of the process namespace, where commands could signal it.

Its argument is the launcher's pid, and its input a marshalled list of steps: an action, the source
and the target. This file runs as a script, so it imports nothing of the project.
"""

import ctypes
import fcntl
import marshal
import os
import sys

_NS_GET_USERNS = 0xB701
_MS_BIND_REC, _MS_REMOUNT_BIND_RDONLY_NOSUID_NODEV, _MS_NOEXEC = 0x5000, 0x1027, 0x8
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _enter(launcher: str) -> None:
    proc = os.open("/proc", os.O_PATH)
    mounts = os.open(f"/proc/{launcher}/ns/mnt", os.O_RDONLY)
    owner = fcntl.ioctl(mounts, _NS_GET_USERNS)
    if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
        _check(_libc.setns(owner, 0))
    _check(_libc.setns(mounts, 0))
    # The sandbox's own /proc does not know this process.
    os.fchdir(proc)


def _open(path: str) -> bytes:
    """A name for the entry itself, reached through no link, since a command could swap one in."""
    descriptor = os.open("/", os.O_PATH)
    for name in path[1:].split("/"):
        outer, descriptor = descriptor, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
        os.close(outer)
    return b"self/fd/%d" % descriptor


def _mount(action: str, source: str, target: str) -> None:
    bound = _libc.mount(_open(source), _open(target), None, ctypes.c_ulong(_MS_BIND_REC), None)
    # A file over which we cannot lay its link stays read-only.
    if action != "link":
        _check(bound)
    if action == "seal":
        mounted = _open(target)
        flags = _MS_REMOUNT_BIND_RDONLY_NOSUID_NODEV | os.statvfs(mounted).f_flag & _MS_NOEXEC
        _check(_libc.mount(None, mounted, None, ctypes.c_ulong(flags), None))


if __name__ == "__main__":
    steps = marshal.loads(sys.stdin.buffer.read())
    try:
        _enter(sys.argv[1])
        for step in steps:
            _mount(*step)
    except OSError as error:
        sys.exit(error.strerror)
