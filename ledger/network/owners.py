"""Which process holds a socket on the private loopback.

The kernel's socket table gives the inode of a connection's other end, and /proc shows who has that
inode open. A command cannot pass its connection off as another run's, as it could with a token.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from ledger.network.loopback import Loopback
from ledger.network.sockets import family_of

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_HEADER = struct.Struct("=IHHII")
_INODE_OFFSET = _HEADER.size + 68

Address = tuple[str, int]


class SocketTable:
    def __init__(self, loopback: Loopback) -> None:
        self._kernel = loopback.make(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)

    def other_end(self, accepted: socket.socket) -> int:
        """The inode of the client's socket, or 0 if the client has closed it."""
        with suppress(OSError):
            return self._inode(accepted.getpeername()[:2], accepted.getsockname()[:2])
        return 0

    def listener(self, address: str, port: int) -> int:
        """The inode of the socket that would accept a connection there, or 0."""
        return self._inode((address, port), (address, 0))

    def close(self) -> None:
        self._kernel.close()

    def _inode(self, local: Address, remote: Address) -> int:
        family = family_of(local[0])
        ends = (socket.inet_pton(family, host) for host, _ in (local, remote))
        request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL_STATES)
        request += struct.pack("!HH16s16s4x8s", local[1], remote[1], *ends, _NO_COOKIE)
        size = _HEADER.size + len(request)
        self._kernel.send(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request)
        reply = self._kernel.recv(4096)
        if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
            return 0
        # For a connection that is gone, the kernel falls back on a listener at the same port.
        (remote_port,) = struct.unpack_from("!H", reply, _HEADER.size + 6)
        (inode,) = struct.unpack_from("=I", reply, _INODE_OFFSET)
        return int(inode) if remote_port == remote[1] else 0


def tree_holds(leader: int, inode: int) -> bool:
    """Whether this process, or one below it, has the socket open."""
    wanted = f"socket:[{inode}]"
    for pid in _youngest_first(leader):
        for name in reversed(_names_in(f"/proc/{pid}/fd")):
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{name}") == wanted:
                    return True
    return False


def _youngest_first(leader: int) -> Iterator[int]:
    pids = [leader]
    for pid in pids:
        for thread in _names_in(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as file:
                pids += map(int, file.read().split())
    return reversed(pids)


def _names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []
