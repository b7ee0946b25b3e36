"""Finds or starts the overlay server, and asks it for a sandbox's caches."""

import marshal
import os
import re
import socket
import subprocess
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from blake3 import blake3
from msgspec import Struct

from ledger.sandbox.connection import PYTHON, python_variables
from ledger.store.home import FileLock

# From this version, Linux lets a user namespace mount an overlay.
_OVERLAYS_SINCE = [5, 11]
_SERVER = f"{os.path.dirname(__file__)}/overlay_server.py"


class ShownCache(Struct, frozen=True):
    # The user's folder, and where commands find it.
    folder: str
    path: str
    may_be_read_only: bool
    installs: str

    @property
    def key(self) -> str:
        return blake3(os.fsencode(self.folder)).hexdigest(8)


def kernel_has_overlays() -> bool:
    return [int(n) for n in re.findall(r"\d+", os.uname().release)[:2]] >= _OVERLAYS_SINCE


class Overlays:
    def __init__(self, folder: str) -> None:
        """`folder` holds what commands changed and the server's socket. No sandbox shows it."""
        self._folder = folder
        # It asks for nothing, and keeps the overlay server alive between commands.
        self._standing: socket.socket | None = None

    def request(self, caches: Iterable[ShownCache]) -> socket.socket:
        """A connection on which the mounts will arrive. This does not wait for them."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            with closing(FileLock(Path(self._folder))) as lock, lock:
                # A socket's name must be short, whatever the folder's is.
                name = f"/proc/self/fd/{folder}/socket"
                if (connection := _connect(name)) is None:
                    self.close()
                    connection = self._start_server(name)
                self._standing = self._standing or _connect(name)
        finally:
            os.close(folder)
        # If the overlay server has failed already, the launcher finds that no mounts come.
        with suppress(OSError):
            connection.send(marshal.dumps([(c.key, c.folder, c.may_be_read_only) for c in caches]))
        return connection

    def changes_to(self, cache: ShownCache) -> str:
        """The folder that holds what commands have changed in it."""
        return f"{self._folder}/{cache.key}/upper"

    def close(self) -> None:
        if self._standing:
            self._standing.close()
            self._standing = None

    def _start_server(self, name: str) -> socket.socket:
        with suppress(FileNotFoundError):
            os.unlink(name)
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(name)
            listener.listen(socket.SOMAXCONN)
            connection.connect(name)
            # It may outlive this server, so it must not be our child.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *PYTHON, _SERVER, str(listener.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=python_variables(),
                cwd=self._folder,
                start_new_session=True,
            )
        return connection


def _connect(name: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if connection.connect_ex(name) == 0:
        return connection
    connection.close()
    return None
