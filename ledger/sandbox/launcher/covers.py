"""Lays a private folder over /tmp or over the user's home, and puts back what must show through.

bubblewrap could mount these, but it would then reach the workspace and this very interpreter
through folders that a running command can swap for links. So it builds a sandbox that no command
can influence, and the launcher rearranges that from inside, by descriptor, before it gives up its
privileges. Whatever a command does meanwhile, nothing comes into view that was not there already.
"""

from __future__ import annotations

import marshal
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MS_BIND, _MS_REC = 0x1000, 0x4000
_SYS_MOVE_MOUNT, _BOTH_PATHS_EMPTY = 429, 0x44
_BY_NAME = os.O_NOFOLLOW | getattr(os, "O_PATH", 0)
_MAX_REPLY_BYTES = 4096


def cover(libc: Any, place: str, private: str, kept: list[str]) -> None:
    """`kept` are paths below `place`, outermost first."""
    sources = {path: os.open(path, _BY_NAME) for path in kept if os.path.lexists(path)}
    _bind(libc, os.open(private, _BY_NAME), os.open(place, _BY_NAME), _MS_BIND)
    for path, source in sources.items():
        is_folder = stat.S_ISDIR(os.fstat(source).st_mode)
        _bind(libc, source, _mount_point(path, is_folder), _MS_BIND | _MS_REC)


def attach_caches(libc: Any, overlays: int, paths: list[str]) -> None:
    """The connection stays open, so that the overlay server learns when commands end."""
    import _socket

    os.set_inheritable(overlays, False)
    connection = _socket.socket(fileno=os.dup(overlays))
    try:
        reply, rights, _, _ = connection.recvmsg(_MAX_REPLY_BYTES, _MAX_REPLY_BYTES)
    except OSError:
        return
    finally:
        connection.close()
    packed = rights[0][2] if rights else b""
    for position, index in enumerate(marshal.loads(reply) if reply else ()):
        tree = int.from_bytes(packed[4 * position : 4 * position + 4], sys.byteorder)
        try:
            target = _mount_point(paths[index], is_folder=True)
        except OSError:
            # Its place lies in a toolchain's read-only folder.
            continue
        else:
            libc.syscall(_SYS_MOVE_MOUNT, tree, b"", target, b"", _BOTH_PATHS_EMPTY)
            os.close(target)
        finally:
            os.close(tree)


def refresh_caches(overlays: int) -> None:
    """Tells the overlay server that a command has ended. It may have ended itself."""
    try:
        os.write(overlays, b".")
    except OSError:
        return


def _bind(libc: Any, source: int, target: int, flags: int) -> None:
    """Closes both descriptors."""
    import ctypes

    names = (b"/proc/self/fd/%d" % descriptor for descriptor in (source, target))
    if libc.mount(*names, None, ctypes.c_ulong(flags), None) != 0:
        raise OSError(ctypes.get_errno(), "cannot lay out /tmp and the home folder")
    os.close(source)
    os.close(target)


def _mount_point(path: str, is_folder: bool) -> int:
    """Opens it without following a link, and makes what is missing on the way."""
    *parents, last = path[1:].split("/")
    current = os.open("/", _BY_NAME)
    for name, wants_folder in (*((name, True) for name in parents), (last, is_folder)):
        parent = current
        try:
            current = _entry(parent, name, wants_folder)
        except PermissionError:
            # A command has closed one of its own folders.
            os.chmod(f"/proc/self/fd/{parent}", 0o700)
            current = _entry(parent, name, wants_folder)
        os.close(parent)
    return current


def _entry(parent: int, name: str, is_folder: bool) -> int:
    try:
        mode = os.lstat(name, dir_fd=parent).st_mode
    except FileNotFoundError:
        mode = 0
    if not (stat.S_ISDIR(mode) if is_folder else stat.S_ISREG(mode)):
        if mode:
            aside = f"{name}.{os.urandom(4).hex()}"
            os.rename(name, aside, src_dir_fd=parent, dst_dir_fd=parent)
        try:
            if is_folder:
                os.mkdir(name, dir_fd=parent)
            else:
                os.mknod(name, dir_fd=parent)
        except FileExistsError:
            # Another sandbox that is starting has made it.
            pass
    return os.open(name, _BY_NAME, dir_fd=parent)
