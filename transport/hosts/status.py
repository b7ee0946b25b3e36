"""How far each host on this machine is connected, as its settings tell."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from transport.hosts.connection import (
    ANY_INVOCATION,
    managed_files,
    own_files,
    read_settings,
    with_additions_for,
)
from transport.hosts.documents import Document, check_syntax
from transport.hosts.hooks.answer import call_mark
from transport.hosts.known import HOSTS, Role


class HostStatus(Struct, frozen=True):
    # Those whose additions are all there, in the user's files or in the administrator's.
    roles: frozenset[Role]
    # The setting with which the host runs none of the user's hooks, if it has one.
    hooks_off: str | None
    # A program that the server's entry names and that is not there.
    lost_program: str | None
    hook_called_ms: int | None
    # A file that sets the hooks and is newer than that call, so the host may since have refused it.
    changed_since: Path | None
    # The APPROVAL_MODE of the server's entry, which overrides the user's settings.
    mode: str | None


def installed_hosts(environ: Mapping[str, str] = os.environ) -> list[str]:
    """Every host makes its folder at its first start."""
    return [name for name, host in HOSTS.items() if os.path.isdir(host.own_folder(environ))]


def host_status(name: str, home: Path, environ: Mapping[str, str] = os.environ) -> HostStatus:
    """Raises BadInput for a file whose syntax the host would not load."""
    roles: set[Role] = set()
    hook_files: list[Path] = []
    hooks_off = lost_program = called_ms = changed = mode = None
    for places in (own_files(name, environ), managed_files(name)):
        present: dict[Role, bool] = {}
        for path, file, additions in with_additions_for(name, places, ANY_INVOCATION):
            if file.plugin:
                present["hooks"] = os.path.exists(path)
                continue
            document = Document(path, text := read_settings(path))
            check_syntax(path, text, HOSTS[name].title, file.tolerates)
            for addition in additions:
                place = document.find(addition)
                present[addition.role] = place is not None and present.get(addition.role, True)
                if addition.role == "hooks" and place:
                    hook_files.append(path)
                if addition.role == "server":
                    lost_program = _lost(document.at((*addition.place, "command"))) or lost_program
                    mode = (_mode(document.found_at(place)) if place else None) or mode
            if file.hooks_off and document.at(file.hooks_off[0]) is file.hooks_off[1]:
                hooks_off = f"{'.'.join(file.hooks_off[0])} in {path}"
        roles.update(role for role, is_there in present.items() if is_there)
    with suppress(OSError):
        called_ns = call_mark(home, name).stat().st_mtime_ns
        called_ms = called_ns // 1_000_000
        changed = next((path for path in hook_files if path.stat().st_mtime_ns > called_ns), None)
    return HostStatus(frozenset(roles), hooks_off, lost_program, called_ms, changed, mode)


def _mode(entry: object) -> str | None:
    """Hosts keep an entry's variables under different keys, at different depths."""
    if isinstance(entry, dict) and "APPROVAL_MODE" in entry:
        return str(entry["APPROVAL_MODE"])
    parts = entry.values() if isinstance(entry, dict) else entry if isinstance(entry, list) else ()
    return next(filter(None, map(_mode, parts)), None)


def _lost(command: object) -> str | None:
    program = command[0] if isinstance(command, list) and command else command
    is_plain_path = isinstance(program, str) and program.startswith("/") and "$" not in program
    return str(program) if is_plain_path and not os.path.exists(str(program)) else None
