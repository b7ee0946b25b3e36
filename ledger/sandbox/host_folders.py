"""The hosts' own folders in the workspace, which a background run cannot write at all.

Such a run lasts for hours, during which a host saves its settings. The kernel does not say who made
a file, so only in a folder that the run cannot write is a new file known to be the user's.
Other runs keep these folders writable, since git must be able to check out the notes in them.
"""

import os
from contextlib import suppress

from msgspec.structs import replace

from ledger.files import is_real_folder, within
from ledger.sandbox.spec import SandboxSpec, identity

_NAMES = (".claude", ".codex", ".cursor", ".gemini")


def host_folders(workspace: str, user_home: str) -> tuple[str, ...]:
    """Those that exist. Claude Code makes its own unasked, so that is made ahead of it."""
    if os.path.isdir(f"{user_home}/.claude"):
        with suppress(OSError):
            os.mkdir(f"{workspace}/.claude")
    return tuple(filter(is_real_folder, (f"{workspace}/{name}" for name in _NAMES)))


def with_read_only(spec: SandboxSpec, folders: tuple[str, ...]) -> SandboxSpec:
    """Claude Code keeps whole checkouts in `.claude/worktrees`, and a dev server may run there."""
    folders = tuple(filter(is_real_folder, folders))
    checkouts = filter(is_real_folder, (f"{folder}/worktrees" for folder in folders))
    return replace(
        spec, protected=(*spec.protected, *folders), writable=(*spec.writable, *checkouts)
    )


class ReadOnlyFolders:
    """A mount stays with its folder, so this holds only until another takes that folder's name."""

    def __init__(self, folders: tuple[str, ...]) -> None:
        self._identities = {}
        # While a folder is open, no new one can get its inode number.
        self._descriptors = []
        for folder in folders:
            with suppress(OSError):
                descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
                self._descriptors.append(descriptor)
                status = os.fstat(descriptor)
                self._identities[folder] = status.st_dev, status.st_ino

    def hold(self, path: str) -> bool:
        return any(
            within(path, folder)
            and not within(path, f"{folder}/worktrees")
            and identity(folder) == was
            for folder, was in self._identities.items()
        )

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
