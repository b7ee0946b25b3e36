"""Lists the workspace's files as resources. It reads names only, and opens no ledger.

Hosts fetch every page when they start, so the list ends after the files nearest the top. Any
other file can still be read by its URI.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from urllib.parse import quote, unquote

from anyio import to_thread

from ledger.config.boundary import Boundary
from ledger.config.policy_file import load_operator_policy
from ledger.config.settings import Settings
from ledger.config.source_tree import is_rebuilt, is_visible_source, source_folders
from ledger.text import visible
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
    paths = await to_thread.run_sync(_paths_after, call.loader.settings, tuple(after))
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
    for folder in islice(source_folders(str(boundary.workspace), is_visible_source), MAX_FOLDERS):
        above, files = Path(folder.path).relative_to(boundary.workspace).parts, folder.files()
        if above and is_rebuilt(above[-1], {file.name for file in files}):
            folder.subfolders.clear()
            continue
        for file in files:
            if file.is_file(follow_symlinks=False) and not boundary.is_secret(file.path):
                yield (*above, file.name)


def _quoted(path: str) -> str:
    return quote(path, errors="surrogateescape")
