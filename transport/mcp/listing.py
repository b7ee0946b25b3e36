"""Lists the workspace's files as resources. It reads names only, and opens no ledger.

Hosts fetch every page when they start, so the list ends after the files nearest the top. Any
other file can still be read by its URI.
"""

import asyncio
import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from urllib.parse import quote, unquote

from ledger.config.boundary import Boundary
from ledger.config.policy_file import load_operator_policy
from ledger.config.settings import Settings
from ledger.text import visible
from ledger.workspace.layout import is_rebuilt
from transport.mcp import wire
from transport.mcp.call import Call
from transport.mcp.catalog import WORKSPACE_URI
from transport.mcp.wire import Json, RpcError

PAGE_FILES = 250
MAX_FILES = 2000
MAX_FOLDERS = 2000

_CURSOR_PREFIX = "after:"

Names = tuple[str, ...]


async def list_resources(call: Call) -> Json:
    cursor = call.params.cursor or _CURSOR_PREFIX
    if not cursor.startswith(_CURSOR_PREFIX):
        raise RpcError(wire.INVALID_PARAMS, "That cursor is not ours. Start again without one.")
    after = unquote(cursor.removeprefix(_CURSOR_PREFIX), errors="surrogateescape").split("/")
    call.loader.check_project()
    paths = await asyncio.to_thread(_paths_after, call.loader.settings, tuple(after))
    listed = paths[:PAGE_FILES]
    resources = [{"uri": WORKSPACE_URI + _quoted(path), "name": visible(path)} for path in listed]
    if len(paths) > PAGE_FILES:
        return {"resources": resources, "nextCursor": _CURSOR_PREFIX + _quoted(listed[-1])}
    return {"resources": resources}


def _paths_after(settings: Settings, after: Names) -> list[str]:
    """A cursor names a place in the order, so files that come or go shift no other file."""
    files = islice(_files(Boundary(settings, load_operator_policy(settings))), MAX_FILES)
    later = (names for names in files if (len(names), names) > (len(after), after))
    return ["/".join(names) for names in islice(later, PAGE_FILES + 1)]


def _files(boundary: Boundary) -> Iterator[Names]:
    """By depth, then by name. Links, secret files and hidden folders are left out."""
    folders: deque[Names] = deque([()])
    for _ in range(MAX_FOLDERS):
        if not folders:
            return
        folder = folders.popleft()
        try:
            entries = {
                entry.name: entry for entry in os.scandir(boundary.workspace.joinpath(*folder))
            }
        except OSError:
            continue
        if folder and is_rebuilt(folder[-1], entries):
            continue
        for name in sorted(entries):
            entry = entries[name]
            if entry.is_dir(follow_symlinks=False):
                if not name.startswith(".") and not is_rebuilt(name):
                    folders.append((*folder, name))
            elif entry.is_file(follow_symlinks=False) and not boundary.is_secret(entry.path):
                yield (*folder, name)


def _quoted(path: str) -> str:
    return quote(path, errors="surrogateescape")
