"""A throwaway copy of husky's generated hooks.

Every `npm install` writes them again, mostly as they were, and fails if it cannot.
"""

import os
import shutil
from contextlib import suppress

from ledger.config.git_config import read_config
from ledger.files import Stamp, entries, file_stamp


class PrivateHooks:
    def __init__(self, real: str, parent: str) -> None:
        self.folder = ""
        self._real = real
        self._parent = parent
        self._real_stamps: dict[str, Stamp] | None = None
        self._copy_stamps: dict[str, Stamp] = {}
        self.reset()

    def reset(self) -> bool:
        """Make the copy equal the real folder. True if a command's changes were thrown away."""
        real_stamps, copy_stamps = _stamps(self._real), _stamps(self.folder)
        is_current = real_stamps == self._real_stamps
        is_untouched = copy_stamps == self._copy_stamps
        if is_current and (is_untouched or _texts(self.folder) == _texts(self._real)):
            self._copy_stamps = copy_stamps
            return False
        # A new folder, since a command may have left anything in the last one.
        self.folder = f"{self._parent}/{os.urandom(6).hex()}"
        os.makedirs(self.folder)
        # The user may be deleting the real one.
        with suppress(OSError):
            shutil.copytree(self._real, self.folder, symlinks=True, dirs_exist_ok=True)
        self._real_stamps, self._copy_stamps = real_stamps, _stamps(self.folder)
        return is_current


def _stamps(folder: str) -> dict[str, Stamp]:
    return {entry.name: file_stamp(entry.path) for entry in entries(folder)}


def _texts(folder: str) -> dict[str, bytes]:
    return {entry.name: read_config(entry.path, follow=False) for entry in entries(folder)}
