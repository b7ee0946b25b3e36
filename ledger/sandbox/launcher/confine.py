"""What a launcher does to itself before it runs anything, and how it tests the result."""

from __future__ import annotations

import os
import sys

from ledger.sandbox.launcher.covers import attach_caches, cover
from ledger.sandbox.launcher.limits import set_backstops

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 36, 38
_CAPABILITY_VERSION_3 = 0x20080522
_MS_REMOUNT_BIND_RDONLY, _MS_NOSUID_NODEV_NOEXEC = 0x1021, 0xE
_MS_BIND, _CLONE_NEWNS = 0x1000, 0x20000
# Before Linux 5.16, a filter would otherwise slow every command with a defence against Spectre.
_SET_MODE_FILTER, _KEEP_SPECULATION, _FILTER_STEP_BYTES = 1, 4, 8
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_CANARY_SECONDS = 2


def confine(setup: dict[str, Any]) -> None:
    # The extension and libc must be loaded while their files can still be read.
    nono = _load_nono(setup["nono"]) if "nono" in setup else None
    if setup.get("pinned"):
        _check_pins(setup["pinned"])
    if sys.platform == "linux":
        set_backstops(setup["limits"])
        _harden(setup)
    if nono:
        _apply(nono, setup)


def canary(file: str, unix_socket: str, port: int, server_pid: int) -> list[str]:
    """Try what the sandbox should deny, on targets that the server made. Lists what worked."""
    import _socket

    def connect(family: int, address: Any) -> None:
        client = _socket.socket(family, _socket.SOCK_STREAM)
        try:
            client.settimeout(_CANARY_SECONDS)
            client.connect(address)
        finally:
            client.close()

    attempts = {
        "read": lambda: os.close(os.open(file, os.O_RDONLY)),
        "write": lambda: os.close(os.open(file, os.O_WRONLY)),
        "chmod": lambda: os.chmod(file, 0o600),
        "tcp": lambda: connect(_socket.AF_INET, ("127.0.0.1", port)),
        "unix": lambda: connect(_socket.AF_UNIX, unix_socket),
    }
    # A server that is its container's first process has the same number as a launcher that is ours.
    if server_pid != os.getpid():
        attempts["signal"] = lambda: os.kill(server_pid, 0)
    leaks = []
    for name, attempt in attempts.items():
        try:
            attempt()  # type: ignore[no-untyped-call]
        except OSError:
            continue
        leaks.append(name)
    return leaks


def _rearrange(libc: Any, setup: dict[str, Any]) -> None:
    """The mounts that bubblewrap cannot make, or not safely."""
    import ctypes

    # bubblewrap leaves an ordinary user with no power over the mounts that it made.
    if libc.unshare(_CLONE_NEWNS) != 0:
        raise OSError(ctypes.get_errno(), "cannot mount inside the sandbox")
    # A file over which we cannot lay its link stays read-only.
    for path, link in setup["links_over"].items():
        descriptor = os.open(link, os.O_PATH | os.O_NOFOLLOW)
        source = b"/proc/self/fd/%d" % descriptor
        libc.mount(source, os.fsencode(path), None, ctypes.c_ulong(_MS_BIND), None)
        os.close(descriptor)
    for place, private, kept in setup["covers"]:
        cover(libc, place, private, kept)
    if "overlays" in setup:
        attach_caches(libc, setup["overlays"], setup["caches"])


def _forbid_mount_namespaces(servers_user_namespace: int) -> None:
    """The kernel refuses to replace a mount point only in the caller's own mount namespace.

    So a command that made an empty one could replace a protected file through a folder that it had
    kept open. This limit also holds in every user namespace below ours.
    """
    # Where bubblewrap could make no user namespace, the limit would be the whole machine's.
    if os.stat("/proc/self/ns/user").st_ino == servers_user_namespace:
        return
    try:
        with open("/proc/sys/user/max_mnt_namespaces", "wb", buffering=0) as limit:
            limit.write(b"0")
    except OSError:
        # A setuid or confined bubblewrap gives us no capability. The threat model says so.
        return


def _harden(setup: dict[str, Any]) -> None:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int) -> None:
        if result != 0:
            raise OSError(ctypes.get_errno(), "cannot give up privileges")

    def prctl(option: int, value: int) -> None:
        check(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))

    if "covers" in setup:
        _rearrange(libc, setup)
    if "servers_user_namespace" in setup:
        _forbid_mount_namespaces(setup["servers_user_namespace"])
    if setup.get("seal_devices"):
        # bubblewrap binds the host's own nodes. Read-only, they still work but refuse chmod.
        # /proc holds the kernel's settings, which root could otherwise change.
        for path in ("/proc", *(f"/dev/{name}" for name in _DEVICES)):
            kept = os.statvfs(path).f_flag & _MS_NOSUID_NODEV_NOEXEC
            flags = ctypes.c_ulong(_MS_REMOUNT_BIND_RDONLY | kept)
            check(libc.mount(None, path.encode(), None, flags, None))
    if setup["drop_privileges"]:
        # Without this, root would get its capabilities back at the next exec.
        prctl(_PR_SET_NO_NEW_PRIVS, 1)
        header = _CAPABILITY_VERSION_3.to_bytes(4, sys.byteorder) + bytes(4)
        check(libc.capset(header, bytes(24)))
    if setup.get("socket_filter"):
        check(_install_filter(libc, *setup["socket_filter"]))
    # Commands share our user id. This keeps them from our memory and descriptors.
    prctl(_PR_SET_DUMPABLE, 0)
    # Orphans become our children, so that nothing leaves the tree.
    prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _install_filter(libc: Any, seccomp_call: int, steps: bytes) -> int:
    import ctypes

    held = ctypes.create_string_buffer(steps)
    program = (ctypes.c_ulong * 2)(len(steps) // _FILTER_STEP_BYTES, ctypes.addressof(held))
    return int(libc.syscall(seccomp_call, _SET_MODE_FILTER, _KEEP_SPECULATION, program))


def _load_nono(path: str) -> Any:
    """The extension alone: its package imports pydantic, which takes ten times as long."""
    from importlib.machinery import ExtensionFileLoader, ModuleSpec

    loader = ExtensionFileLoader("nono_py._nono_py", path)
    module = loader.create_module(ModuleSpec(loader.name, loader, origin=path))
    loader.exec_module(module)
    return module


def _apply(nono: Any, setup: dict[str, Any]) -> None:
    capabilities = nono.CapabilitySet()
    modes = {"readable": nono.AccessMode.READ, "writable": nono.AccessMode.READ_WRITE}
    for access, mode in modes.items():
        for path in filter(os.path.exists, setup[access]):
            allow = capabilities.allow_path if os.path.isdir(path) else capabilities.allow_file
            allow(path, mode)
    for rule in setup["platform_rules"]:
        capabilities.platform_rule(rule)
    if not setup["network"]:
        capabilities.block_network()
    # On Linux, plain `apply` lets UDP out.
    (nono.apply_seccomp if sys.platform == "linux" else nono.apply)(capabilities)


def mount_points(process: str) -> set[str]:
    with open(f"/proc/{process}/mountinfo", "rb") as file:
        names = b"\0".join([line.split(b" ")[4] for line in file])
    for byte in b" \t\n\\":
        names = names.replace(b"\\%03o" % byte, bytes([byte]))
    return set(os.fsdecode(names).split("\0")) - {""}


def _check_pins(pinned: dict[str, tuple[int, int]]) -> None:
    """bubblewrap mounts by name, so a running command could swap in a link while it does."""
    mounted = mount_points("self")
    for path, identity in pinned.items():
        status = os.lstat(path)
        if path not in mounted or (status.st_dev, status.st_ino) != identity:
            raise OSError(f"{path} was replaced while the sandbox was being built")
