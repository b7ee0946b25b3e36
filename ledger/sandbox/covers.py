"""Which of /tmp and the user's home a private folder covers, and what shows through it.

The launcher does the mounting (`launcher/covers.py`).
"""

import os
from collections.abc import Iterable

from ledger.config.boundary import Boundary
from ledger.config.environment import TMP, Environment
from ledger.config.known_tools import KNOWN_TOOLS
from ledger.files import within
from ledger.sandbox.spec import SYSTEM, SandboxSpec

_TOOL_PLACES = [path.place for tool in KNOWN_TOOLS for path in (*tool.caches, *tool.files)]

# A place, the private folder that covers it, and the paths below it that stay in view.
Cover = tuple[str, str, list[str]]


def can_cover(place: str, boundary: Boundary) -> bool:
    """Not if commands are meant to see the real one."""
    shown = (*SYSTEM, *map(str, (boundary.workspace, *boundary.readable, *boundary.writable)))
    return place != "/" and not any(within(place, folder) for folder in shown)


def kept_in_tmp(
    boundary: Boundary, environment: Environment, shown: Iterable[str]
) -> frozenset[str] | None:
    """The entries of /tmp that stay the real ones; None if /tmp cannot be covered."""
    if os.path.realpath(TMP) != TMP or not can_cover(TMP, boundary):
        return None
    named = (boundary.workspace, *boundary.readable, *boundary.writable)
    own = (environment.temp, environment.user_home, environment.real_home)
    return frozenset(_tops(TMP, map(str, (*named, *own, *environment.shown, *shown))))


def covers_of(spec: SandboxSpec, environment: Environment) -> list[Cover]:
    home, own_home = environment.real_home, environment.private_home
    paths = [*spec.readable, *spec.writable, *spec.links, *[home] * environment.covers_home]
    covers = []
    if environment.kept_in_tmp is not None:
        covers.append((TMP, environment.scratch, _tops(TMP, paths)))
    if spec.writes and environment.covers_home:
        paths = [path for path in paths if path != own_home]
        # The tools' own folders must stay writable around a toolchain that lies in one of them.
        whole = [top for top in _tops(home, paths) if not _is_tools_own(top, home)]
        # A workspace deep in such a folder, as under ~/go/src, has read-only neighbours too.
        beside = os.path.dirname(spec.workspace)
        if beside.startswith(f"{home}/") and not _holds_tool_place(beside, home):
            whole.append(beside)
        kept: list[str] = []
        for path in sorted({*whole, *(path for path in paths if path.startswith(f"{home}/"))}):
            if not any(within(path, outer) for outer in kept):
                kept.append(path)
        covers.append((home, own_home, kept))
    return covers


def _tops(place: str, paths: Iterable[str]) -> list[str]:
    """The entries of `place` that lead to these paths.

    Kept whole, each is read-only, so a write beside the workspace fails where it would otherwise
    vanish. And as a mount point it cannot be renamed, so no command can swap what is below it.
    """
    below = (path[len(place) + 1 :] for path in paths if path.startswith(f"{place}/"))
    return sorted({f"{place}/{path.partition('/')[0]}" for path in below})


def _is_tools_own(top: str, home: str) -> bool:
    return os.path.basename(top).startswith(".") or _holds_tool_place(top, home)


def _holds_tool_place(folder: str, home: str) -> bool:
    return any(within(f"{home}/{place}", folder) for place in _TOOL_PLACES)
