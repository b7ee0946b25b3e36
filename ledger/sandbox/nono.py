"""A sandbox's spec as nono-py's capabilities: Landlock on Linux, Seatbelt on macOS.

The Seatbelt half follows nono-py's documentation and is not tested.
"""

import os
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from ledger.files import within
from ledger.sandbox.connection import LauncherFailed
from ledger.sandbox.spec import SandboxSpec

_READABLE_DEVICES = ("/dev/random", "/dev/urandom")
_WRITABLE_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/tty")
# Python's multiprocessing needs /dev/shm.
_PROJECT_DEVICES = ("/dev/shm",)


def _extension_path() -> str:
    """Found without an import: the server never loads it."""
    package = find_spec("nono_py")
    spec = package and PathFinder.find_spec("_nono_py", package.submodule_search_locations)
    if not spec or not spec.origin:
        raise LauncherFailed("nono-py is not installed")
    return spec.origin


def landlock(spec: SandboxSpec) -> dict[str, Any]:
    """Landlock only adds access, so a folder that holds a hidden path is granted piece by piece."""
    hidden = [path for path in spec.hidden if not within(path, spec.workspace)]
    readable = [*_READABLE_DEVICES, "/proc"]
    for path in spec.readable:
        readable += _around(path, hidden)
    devices = (*_WRITABLE_DEVICES, *(_PROJECT_DEVICES if spec.writes else ()))
    return _setup(spec, readable, devices, [])


def seatbelt(spec: SandboxSpec) -> dict[str, Any]:
    rules = [f"(deny file-write* (subpath {_quoted(path)}))" for path in spec.protected]
    rules += [
        f"(deny file-read-data file-write* (subpath {_quoted(path)}))"
        for path in spec.hidden
        if not any(within(own, path) for own in spec.writable)
    ]
    readable = [*_READABLE_DEVICES, *spec.readable, *spec.links]
    return _setup(spec, readable, (*_WRITABLE_DEVICES, "/dev/fd"), rules)


def _setup(
    spec: SandboxSpec, readable: list[str], devices: tuple[str, ...], rules: list[str]
) -> dict[str, Any]:
    return {
        "nono": _extension_path(),
        "readable": readable,
        "writable": [*spec.writable, *devices],
        "network": spec.network,
        "platform_rules": rules,
    }


def _around(path: str, hidden: list[str]) -> list[str]:
    inside = [secret for secret in hidden if within(secret, path)]
    if not inside:
        return [path]
    if path in inside or not os.access(path, os.R_OK | os.X_OK):
        return []
    with os.scandir(path) as entries:
        children = [
            entry.path
            for entry in entries
            if entry.is_dir(follow_symlinks=False) or entry.is_file(follow_symlinks=False)
        ]
    return [piece for child in children for piece in _around(child, inside)]


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'
