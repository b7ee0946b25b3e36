"""A sandbox's spec as bubblewrap's arguments."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ledger.config.environment import Environment
from ledger.files import within
from ledger.network.socket_filter import socket_filter
from ledger.sandbox.connection import LauncherFailed
from ledger.sandbox.covers import covers_of
from ledger.sandbox.spec import SandboxSpec, identity

_ISOLATION = (
    *("--unshare-all", "--cap-drop", "ALL"),
    # As the first process the launcher takes no signal from a command, and its end ends them all.
    # So it needs no --die-with-parent, which would fire when the thread that started it ends.
    "--as-pid-1",
)
# To make its own mounts and then forbid new mount namespaces. The launcher drops both at once.
MAY_MOUNT = ("--cap-add", "CAP_SYS_ADMIN", "--cap-add", "CAP_SYS_RESOURCE")


class Bubblewrap:
    """This machine's bubblewrap, with what the first starts have shown of it."""

    def __init__(self, environment: Environment, locked_file: str) -> None:
        # Whether the launcher may mount inside the sandbox.
        self.can_mount = False
        # Whether it runs inside a second one, and what it is tested with at its start.
        self.is_enclosed = False
        self.trap: list[str] = []
        self._environment = environment
        self._locked_file = locked_file

    def command(
        self, spec: SandboxSpec, stand_ins: Mapping[str, str], enter_loopback: list[str]
    ) -> tuple[list[str], dict[str, Any]]:
        """The words before the launcher's own, and what the launcher must then do and check."""
        folders = self._environment.read["PATH"].split(":")
        programs = (f"{folder}/bwrap" for folder in folders)
        program = next((path for path in programs if os.access(path, os.X_OK)), None)
        if program is None:
            raise LauncherFailed("`bwrap` is not on PATH")
        covers = covers_of(spec, self._environment)
        words, pinned = arguments(
            # The network that bubblewrap starts on, and then keeps, is that loopback.
            replace(spec, network=True) if enter_loopback else spec,
            stand_ins=stand_ins,
            locked_file=self._locked_file,
            covered=[place for place, _, _ in covers],
        )
        setup: dict[str, Any] = {
            "pinned": pinned,
            "socket_filter": None if spec.network else socket_filter(),
            "seal_devices": os.geteuid() == 0,
            "servers_user_namespace": os.stat("/proc/self/ns/user").st_ino,
        }
        if self.can_mount:
            words = [*words[:-1], *MAY_MOUNT, "--"]
            setup |= {"links_over": spec.links_over, "covers": covers}
        if self.is_enclosed:
            outer = enclosure(spec, str(self._environment.temp))
            words = [*outer, os.path.realpath(program), *words]
        return [*enter_loopback, program, *self.trap, *words], setup


def arguments(
    spec: SandboxSpec, *, stand_ins: Mapping[str, str], locked_file: str, covered: list[str]
) -> tuple[list[str], dict[str, tuple[int, int] | None]]:
    """The arguments, and the inode that each protecting or hiding mount must turn out to have.

    The launcher will lay a private folder over each of the `covered` ones.
    """
    mounts = _shown(spec)
    pinned = _pins(spec) if spec.writes else {}
    mounts |= pinned
    sealed = ["/"] if "/" not in mounts else []
    identities = {path: identity(source) for path, (_, source) in pinned.items()}
    for path in spec.hidden:
        if os.path.isdir(path):
            mounts[path] = ("--tmpfs",)
            sealed.append(path)
        else:
            stand_in = stand_ins.get(path, locked_file)
            mounts[path] = ("--ro-bind", stand_in)
            identities[path] = identity(stand_in)
    mounts |= {place: ("--dir",) for place in covered if place not in mounts}
    if not spec.writes:
        # Reads share a sandbox, so what one left in /dev/shm would hold memory for good.
        sealed.append("/dev")
    elif "/tmp" not in mounts:
        # Many programs ignore TMPDIR. But a write beside the workspace must fail, not vanish.
        beside = {"/".join(path.split("/")[:3]) for path in mounts if path.startswith("/tmp/")}
        sealed += sorted(beside - mounts.keys())
        mounts |= dict.fromkeys(("/tmp", *(beside - mounts.keys())), ("--tmpfs",))
    words = [*_ISOLATION, *(["--share-net"] if spec.network else [])]
    if os.geteuid() == 0:
        # Root owns the kernel's settings and the device files, so it needs no capability to change
        # them. The launcher seals them both.
        words += MAY_MOUNT
    for path in sorted(mounts):
        words += [*mounts[path], path]
    for path in sealed:
        words += ["--remount-ro", path]
    return [*words, "--"], identities


def enclosure(spec: SandboxSpec, own_folder: str) -> list[str]:
    """The arguments of an outer sandbox, for a bubblewrap that can follow a link while it sets up.

    It mounts nothing below a folder that commands can change, so it meets no link of theirs. To the
    inner bubblewrap it is the whole machine, so a link leads to nothing new.
    """
    mounts = {path: ("--ro-bind", path) for path in (*spec.readable, own_folder)}
    mounts |= {path: ("--bind", path) for path in (*spec.writable, *spec.copies.values())}
    changeable = (spec.workspace, *spec.writable)
    words = ["--unshare-user", "--dev", "/dev", "--bind", "/proc", "/proc", "--dir", "/tmp"]
    for path in sorted(mounts):
        if not any(within(path, folder) and path != folder for folder in changeable):
            words += [*mounts[path], path]
    for path, target in sorted(spec.links.items()):
        if not any(within(path, other) or within(other, path) for other in mounts):
            words += ["--symlink", target, path]
    return [*words, "--"]


def _shown(spec: SandboxSpec) -> dict[str, tuple[str, ...]]:
    """The mounts that bring paths into view."""
    mounts: dict[str, tuple[str, ...]] = {"/proc": ("--proc",), "/dev": ("--dev",)}
    for path in spec.readable:
        is_inside = any(within(path, other) and path != other for other in spec.readable)
        if not is_inside or any(within(path, folder) for folder in spec.hidden):
            mounts[path] = ("--ro-bind", path)
    mounts |= {path: ("--bind", path) for path in spec.writable}
    for path, target in sorted(spec.links.items()):
        if not any(within(path, other) or within(other, path) for other in mounts):
            mounts[path] = ("--symlink", target)
    return mounts


def _pins(spec: SandboxSpec) -> dict[str, tuple[str, ...]]:
    """Renaming a parent would defeat a read-only mount, and a mount point cannot be renamed."""
    pins: dict[str, tuple[str, ...]] = {path: ("--ro-bind", path) for path in spec.protected}
    pins |= {path: ("--bind", copy) for path, copy in spec.copies.items()}
    for path in (*spec.protected, *spec.hidden, *spec.writable):
        parent = os.path.dirname(path)
        while any(parent.startswith(f"{folder}/") for folder in spec.writable):
            if not any(within(parent, protected) for protected in spec.protected):
                pins[parent] = ("--bind", parent)
            parent = os.path.dirname(parent)
    return pins
