"""The private loopback: a network namespace that has no other interface.

A holder, started by bubblewrap, makes the namespace and hands it to the server. Each sandbox is
then started through `nsenter`, which enters it and the user namespace that owns it. The sandbox
makes a user namespace of its own inside, so a command has no power over the network.

A socket belongs for good to the namespace that it was made in. So the holder makes sockets on
request and passes them out, and with those the server listens and connects inside. The holder
exits when the server's end of their channel closes, and the namespace goes with its last user.
"""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
from collections.abc import Sequence

from ledger.network.sockets import family_of

_NS_GET_USERNS = 0xB701
_PATIENCE_S = 30
_EXIT_S = 5
# A request is a socket's family, type and protocol, then an address and a port to bind, if any.
# A reply is an error's number, or 0 and a descriptor. The first one carries the namespace.
_HOLDER = """\
import _socket, posix, sys
channel = _socket.socket(fileno=0)
def give(fd):
    rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder)
    channel.sendmsg([b"0"], [rights])
    posix.close(fd)
give(posix.open("/proc/self/ns/net", posix.O_RDONLY))
while words := channel.recv(256).split():
    try:
        made = _socket.socket(*map(int, words[:3]))
        if words[3:]:
            made.bind((words[3], int(words[4])))
    except OSError as error:
        channel.send(b"%d" % error.errno)
    else:
        give(made.detach())
"""


class Loopback:
    """Making one blocks while Python starts, so do that in a thread. Any failure is an OSError."""

    def __init__(self, search_path: str, python: Sequence[str], variables: dict[str, str]) -> None:
        """`python` is the command that starts an interpreter, and `variables` its environment."""
        self._holder_command = [*python, "-c", _HOLDER, "term-mcp-loopback"]
        self._variables = variables
        self._holder: subprocess.Popen[bytes] | None = None
        self._namespaces: list[int] = []
        bwrap, nsenter, true = (_program(n, search_path) for n in ("bwrap", "nsenter", "true"))
        isolate = ("--unshare-user", "--unshare-net", "--ro-bind", "/", "/")
        # With this capability, a service of the host can appear on a port below 1024.
        keep = ("--cap-drop", "ALL", "--cap-add", "CAP_NET_BIND_SERVICE")
        try:
            self._namespaces.append(self._start_holder([bwrap, *isolate, *keep]))
            self._namespaces.append(fcntl.ioctl(self._namespaces[0], _NS_GET_USERNS))
            # Opened by path, so that no sandbox inherits a descriptor for either.
            net, user = (f"/proc/{os.getpid()}/fd/{fd}" for fd in self._namespaces)
            # The words that, put before a command, start it on this loopback.
            self.enter = [nsenter, f"--user={user}", f"--net={net}", "--preserve-credentials"]
            trial = [
                *self.enter,
                bwrap,
                "--unshare-all",
                "--share-net",
                "--ro-bind",
                "/",
                "/",
                true,
            ]
            tried = subprocess.run(
                trial, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_S
            )
            if tried.returncode:
                raise OSError(tried.stderr.decode(errors="replace").strip())
        except subprocess.TimeoutExpired as late:
            self.close()
            raise OSError(f"a trial of `nsenter` did not end in {_PATIENCE_S} s") from late
        except OSError:
            self.close()
            raise

    def make(self, family: int, kind: int = socket.SOCK_STREAM, protocol: int = 0) -> socket.socket:
        return self._ask(f"{family:d} {kind:d} {protocol}")

    def listen(self, address: str, port: int) -> socket.socket:
        listener = self._ask(f"{family_of(address):d} {socket.SOCK_STREAM:d} 0 {address} {port}")
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        return listener

    def close(self) -> None:
        self._end_holder()
        while self._namespaces:
            os.close(self._namespaces.pop())

    def _ask(self, request: str) -> socket.socket:
        if self._holder is None or self._holder.poll() is not None:
            self._end_holder()
            os.close(self._start_holder(self.enter))
        self._channel.send(request.encode())
        return socket.socket(fileno=self._receive())

    def _start_holder(self, wrapper: Sequence[str]) -> int:
        """Returns a descriptor for the network namespace that it is in."""
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.settimeout(_PATIENCE_S)
        with theirs:
            self._holder = subprocess.Popen(
                [*wrapper, *self._holder_command],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=self._variables,
                cwd="/",
                start_new_session=True,
            )
        return self._receive()

    def _receive(self) -> int:
        space, flags = socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
        reply, descriptors, _, _ = self._channel.recvmsg(16, space, flags)
        if descriptors:
            return int(struct.unpack("i", descriptors[0][2])[0])
        if reply:
            raise OSError(int(reply), os.strerror(int(reply)))
        raise OSError(self._end_holder() or "its holder was killed")

    def _end_holder(self) -> str:
        """Returns what it wrote to stderr."""
        holder, self._holder = self._holder, None
        if holder is None:
            return ""
        self._channel.close()
        try:
            return holder.communicate(timeout=_EXIT_S)[1].decode(errors="replace").strip()
        except subprocess.TimeoutExpired:
            # It leads a session of its own, with whatever wraps it.
            os.killpg(holder.pid, signal.SIGKILL)
            holder.wait()
            return f"its holder, process {holder.pid}, was suspended or hung"


def _program(name: str, search_path: str) -> str:
    if path := shutil.which(name, path=f"{search_path}:{os.defpath}"):
        return path
    raise OSError(f"`{name}` is not on PATH")
