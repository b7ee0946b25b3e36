"""Targets outside the sandbox, made for a launcher to fail against, and what its results mean."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ledger.format.vocabulary import SandboxBackend, SandboxLevel

SET_UP_LEAK = "set-up"


def link_trap(file: str) -> list[str]:
    """Arguments on which a bubblewrap with CVE-2026-87766 creates `file` outside the sandbox.

    Before 0.12, it makes mount points through links, while the machine's root is still at /oldroot.
    Distributions mend that without changing the version, so we try it. A mended one stays inside.
    """
    folder, name = os.path.split(f"/oldroot{file}")
    return ["--dir", folder, "--symlink", folder, "/.canary", "--dir", f"/.canary/{name}"]


def was_trapped(file: str) -> bool:
    try:
        os.rmdir(file)
    except FileNotFoundError:
        return False
    return True


@contextmanager
def targets(file: str) -> Iterator[tuple[str, str, int, int]]:
    """A file, a Unix socket, a loopback port and this process."""
    unix_path, port = f"{file}.sock", 0
    with ExitStack() as stack:
        Path(file).touch(0o600)
        stack.callback(os.unlink, file)
        # A host may have no loopback, or a temp folder too deep for a socket's name.
        with suppress(OSError):
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        with suppress(OSError):
            stack.enter_context(socket.create_server(unix_path, family=socket.AF_UNIX))
            stack.callback(os.unlink, unix_path)
        yield file, unix_path, port, os.getpid()


def level_of(backend: SandboxBackend, leaks: list[str]) -> SandboxLevel:
    if backend == "none" or "read" in leaks or "write" in leaks:
        return "none"
    return "full" if backend == "bubblewrap" and not leaks else "partial"
