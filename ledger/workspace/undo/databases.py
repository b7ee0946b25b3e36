"""A SQLite database is several files, and is damaged if one is restored without the rest. Pure."""

import os
from collections.abc import Collection

from ledger.format.manifest import FileChange

SQLITE_HEADER = b"SQLite format 3\0"
# Each holds pages that belong in the main file, and only in the version that it was written for.
LOG_ENDINGS = ("-wal", "-journal")
_SMALLEST_PAGE_BYTES = 512
_MAX_NAME_BYTES = 255


def main_file(path: str) -> str:
    mains = (path.removesuffix(end) for end in LOG_ENDINGS if path.endswith(end))
    return next((main for main in mains if os.path.basename(main).strip(".")), path)


def parts_of(path: str) -> set[str]:
    parts = (main_file(path) + ending for ending in ("", *LOG_ENDINGS))
    return {part for part in parts if len(os.fsencode(os.path.basename(part))) <= _MAX_NAME_BYTES}


def other_parts(changes: Collection[FileChange]) -> set[str]:
    """What else belongs to those of the changed files that may be parts of a database."""
    parts = {part for change in changes if _may_be_part(change) for part in parts_of(change.path)}
    return parts.difference(change.path for change in changes)


def _may_be_part(change: FileChange) -> bool:
    sizes = (state.size for state in (change.before, change.after) if state and state.size)
    return change.path.endswith(LOG_ENDINGS) or any(n % _SMALLEST_PAGE_BYTES == 0 for n in sizes)
