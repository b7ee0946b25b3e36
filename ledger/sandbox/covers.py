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

_TOOL_FOLDERS = {cache.place.partition("/")[0] for tool in KNOWN_TOOLS for cache in tool.caches}

# A place, the private folder that covers it, and the paths below it that stay in view.
Cover = tuple[str, str, list[str]]


def can_cover(place: str, boundary: Boundary) -> bool:
    """Not if commands are meant to see the real one."""
    shown = (*SYSTEM, *map(str, (boundary.workspace, *boundary.readable, *boundary.writable)))
    return place != "/" and not any(within(place, folder) for folder in shown)


def covers_of(spec: SandboxSpec, environment: Environment) -> list[Cover]:
    home, own_home = environment.real_home, environment.private_home
    paths = [*spec.readable, *spec.writable, *spec.links, *[home] * environment.covers_home]
    covers = []
    if environment.kept_in_tmp is not None:
        covers.append((TMP, environment.scratch, tops(TMP, paths)))
    if spec.writes and environment.covers_home:
        paths = [path for path in paths if path != own_home]
        # The tools' own folders must stay writable around a toolchain that lies in one of them.
        whole = [top for top in tops(home, paths) if not _is_tool_folder(top)]
        kept: list[str] = []
        for path in sorted({*whole, *(path for path in paths if path.startswith(f"{home}/"))}):
            if not any(within(path, outer) for outer in kept):
                kept.append(path)
        covers.append((home, own_home, kept))
    return covers


def tops(place: str, paths: Iterable[str]) -> list[str]:
    """The entries of `place` that lead to these paths.

    Kept whole, each is read-only, so a write beside the workspace fails where it would otherwise
    vanish. And as a mount point it cannot be renamed, so no command can swap what is below it.
    """
    below = (path[len(place) + 1 :] for path in paths if path.startswith(f"{place}/"))
    return sorted({f"{place}/{path.partition('/')[0]}" for path in below})


def _is_tool_folder(path: str) -> bool:
    name = os.path.basename(path)
    return name.startswith(".") or name in _TOOL_FOLDERS
