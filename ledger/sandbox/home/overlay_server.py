"""The process that mounts the overlays on the user's caches, once for a workspace.

Two overlays must never share an upper folder, and unmounting one flushes its whole disk. So no
sandbox mounts its own. This process holds each overlay in a mount namespace of its own, and hands
out copies of the mount as descriptors. All the commands of all the workspace's servers thereby
share one file system, with its locks. It exits when its last connection closes.

A connection makes one request: for each cache its key, the user's folder, and whether that is of
use read-only. The reply lists the positions of those that could be mounted, with a descriptor each.
After that, a full stop or the connection's end says that a command has ended.
This file runs as a script, so it imports nothing of the project.
"""

import ctypes
import fcntl
import marshal
import os
import select
import socket
import sys

_CLONE_NEWUSER_NEWNS = 0x10020000
_MS_RDONLY, _MS_NOSUID_NODEV, _MS_REMOUNT, _MS_BIND, _MS_NOEXEC = 0x1, 0x6, 0x20, 0x1000, 0x8
_SYS_OPEN_TREE, _OPEN_TREE_CLONE, _AT_FDCWD, _MNT_DETACH = 428, 1, -100, 2
_MAX_REQUEST_BYTES = 1 << 17
_libc = ctypes.CDLL(None)


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> bool:
    words = map(os.fsencode, (source, target, kind))
    return bool(_libc.mount(*words, ctypes.c_ulong(flags), os.fsencode(options)) == 0)


def _enter_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_CLONE_NEWUSER_NEWNS) != 0:
        raise SystemExit(1)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "wb") as file:
            file.write(text.encode())


def _mount_overlay(key: str, folder: str) -> bool:
    for name in ("upper", "work", "merged"):
        os.makedirs(f"{key}/{name}", exist_ok=True)
    # By descriptor, since a comma or a colon in a name would be taken for syntax.
    lower = os.open(folder, os.O_PATH)
    options = f"lowerdir=/proc/self/fd/{lower},upperdir={key}/upper,workdir={key}/work,userxattr"
    is_mounted = _mount("overlay", f"{key}/merged", "overlay", _MS_NOSUID_NODEV, options)
    os.close(lower)
    return is_mounted


def _mount_read_only(key: str, folder: str) -> bool:
    flags = _MS_BIND | _MS_REMOUNT | _MS_RDONLY | _MS_NOSUID_NODEV
    flags |= os.statvfs(folder).f_flag & _MS_NOEXEC
    return _mount(folder, f"{key}/merged", "", _MS_BIND) and _mount("", f"{key}/merged", "", flags)


class OverlayServer:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._connections: dict[int, socket.socket] = {}
        # By key: the identity of the user's folder, and whether it has an overlay.
        self._mounts: dict[str, tuple[int, bool]] = {}

    def serve(self) -> None:
        while self._connections or self._is_awaited():
            for ready in select.select([self._listener.fileno(), *self._connections], [], [])[0]:
                if ready in self._connections:
                    self._hear(ready)
                else:
                    accepted = self._listener.accept()[0]
                    self._connections[accepted.fileno()] = accepted

    def _is_awaited(self) -> bool:
        """Clients connect under the same lock, so none connects just as this process ends."""
        lock = os.open(".", os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        is_awaited = bool(select.select([self._listener.fileno()], [], [], 0)[0])
        if not is_awaited:
            self._listener.close()
        os.close(lock)
        return is_awaited

    def _hear(self, number: int) -> None:
        connection = self._connections[number]
        try:
            message = connection.recv(_MAX_REQUEST_BYTES)
            if message not in (b"", b"."):
                self._answer(connection, marshal.loads(message))
                return
        except OSError:
            message = b""
        if not message:
            self._connections.pop(number).close()
        # An overlay remembers which files it did not find. A remount makes it look again, so the
        # next command sees what the user has installed in the meantime.
        for key, (_, is_overlay) in self._mounts.items():
            if is_overlay:
                _mount("", f"{key}/merged", "", _MS_REMOUNT | _MS_NOSUID_NODEV)

    def _answer(self, connection: socket.socket, caches: list[tuple[str, str, bool]]) -> None:
        trees = {index: self._tree(*cache) for index, cache in enumerate(caches)}
        trees = {index: tree for index, tree in trees.items() if tree >= 0}
        try:
            socket.send_fds(connection, [marshal.dumps(list(trees))], list(trees.values()))
        finally:
            for tree in trees.values():
                os.close(tree)

    def _tree(self, key: str, folder: str, may_be_read_only: bool) -> int:
        """A copy of the cache's mount that is attached nowhere; negative if there is none."""
        try:
            inode = os.stat(folder).st_ino
            if self._mounts.get(key, (None,))[0] != inode:
                _libc.umount2(f"{key}/merged".encode(), _MNT_DETACH)
                is_overlay = _mount_overlay(key, folder)
                if not (is_overlay or _mount_read_only(key, folder)):
                    return -1
                self._mounts[key] = inode, is_overlay
        except OSError:
            return -1
        if not (self._mounts[key][1] or may_be_read_only):
            return -1
        path = f"{key}/merged".encode()
        return int(_libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, path, _OPEN_TREE_CLONE))


if __name__ == "__main__":
    _enter_namespace()
    OverlayServer(socket.socket(fileno=int(sys.argv[1]))).serve()
