"""Reads what a command changed from the upper folder of an overlay on the workspace.

That folder has each file that was written. A character device in it marks what was deleted, and a
folder with the `opaque` attribute hides all that the workspace has under that name.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from ledger.config.source_tree import is_rebuilt
from ledger.files import read_regular_file
from ledger.patches import Version

MAX_FILES = 500
MAX_FILE_BYTES = 4 << 20
MAX_BYTES = 64 << 20
_OPAQUE = "user.overlay.opaque"


class ChangedFile(Struct, frozen=True):
    path: str
    old: Version | None
    new: Version | None
    # The versions then hold no content.
    is_too_large: bool = False


class OverlayChanges(Struct):
    files: list[ChangedFile] = []
    # Changed folders whose files are not listed: git's own, and those that a tool rebuilds.
    folders: list[str] = []
    is_complete: bool = True


def read_changes(workspace: str, upper: str) -> OverlayChanges:
    changes, room = OverlayChanges(), MAX_BYTES
    try:
        for path, old, new in _candidates(workspace, upper, changes.folders):
            size = max(status.st_size for status in (old, new) if status)
            is_read = size <= min(MAX_FILE_BYTES, room)
            versions = [
                status and _version(f"{root}/{path}", status, is_read)
                for root, status in ((workspace, old), (upper, new))
            ]
            if is_read and versions[0] == versions[1]:
                continue
            if len(changes.files) == MAX_FILES:
                changes.is_complete = False
                break
            room -= size * is_read
            changes.files.append(ChangedFile(path, versions[0], versions[1], not is_read))
    except OSError:
        changes.is_complete = False
    changes.files.sort(key=lambda file: file.path)
    return changes


def _candidates(
    workspace: str, upper: str, folders: list[str]
) -> Iterator[tuple[str, os.stat_result | None, os.stat_result | None]]:
    """Each file or link that may differ. No link is followed on either side."""
    # A folder, whether each side has it, and whether the workspace's entries in it are gone.
    pending = [("", True, True, False)]
    while pending:
        folder, has_old, has_new, is_replaced = pending.pop(0)
        new = _listing(f"{upper}/{folder}") if has_new else {}
        old = _listing(f"{workspace}/{folder}") if has_old else {}
        name = os.path.basename(folder.rstrip("/"))
        if folder and (name == ".git" or is_rebuilt(name, old.keys() | new.keys())):
            folders.append(folder)
            continue
        for name in sorted(new.keys() | old.keys() if is_replaced else new):
            path, before, after = folder + name, old.get(name), new.get(name)
            was_folder, is_folder = (bool(s and stat.S_ISDIR(s.st_mode)) for s in (before, after))
            if was_folder or is_folder:
                hides = is_replaced or not is_folder or _is_opaque(f"{upper}/{path}")
                pending.append((f"{path}/", was_folder, is_folder, hides))
            before, after = _file_or_link(before), _file_or_link(after)
            if before or after:
                yield path, before, after


def _listing(folder: str) -> dict[str, os.stat_result]:
    with os.scandir(folder) as entries:
        return {entry.name: entry.stat(follow_symlinks=False) for entry in entries}


def _is_opaque(folder: str) -> bool:
    with suppress(OSError):
        return os.getxattr(folder, _OPAQUE) == b"y"
    return False


def _file_or_link(status: os.stat_result | None) -> os.stat_result | None:
    is_either = status and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode))
    return status if is_either else None


def _version(path: str, status: os.stat_result, is_read: bool) -> Version:
    is_link, data = stat.S_ISLNK(status.st_mode), b""
    if is_read:
        data = (
            os.fsencode(os.readlink(path)) if is_link else read_regular_file(path, MAX_FILE_BYTES)
        )
    return Version.of(data, is_link=is_link, permissions=status.st_mode)
