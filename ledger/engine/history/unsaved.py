"""Says when a run changed the policy's `writable` folders, which are not saved for undo."""

import os
from collections.abc import Sequence
from contextlib import suppress

from ledger.files import entries, within
from ledger.policy.decision import Decision
from ledger.text import visible

MAX_ENTRIES = 20_000
# A file's times come from a clock that lags by up to one tick of the kernel.
_TICK_NS = 10_000_000


def may_reach(decision: Decision, folders: Sequence[str], workspace: str) -> bool:
    """Not if policy saw every path that the line writes, and all are in the workspace."""
    if decision.kind != "write" or decision.stages[0].rule == "shell.bash":
        return True
    paths = (path for stage in decision.stages for path in stage.paths)
    beyond = (path for path in paths if not within(path, workspace))
    return any(within(path, folder) for path in beyond for folder in folders)


def unsaved_note(folders: Sequence[str], workspace: str, began_ns: int) -> str | None:
    found = {folder: _has_changed(folder, workspace, began_ns - _TICK_NS) for folder in folders}
    if changed := [folder for folder, answer in found.items() if answer]:
        what = f"Files changed in {visible(', '.join(changed))}"
    elif unknown := [folder for folder, answer in found.items() if answer is None]:
        what = (
            f"Files may have changed in {visible(', '.join(unknown))}, which is too large to check"
        )
    else:
        return None
    return (
        f"{what}. The policy's `writable` folders are not saved, so diff and undo leave them out."
    )


def _has_changed(top: str, workspace: str, since_ns: int) -> bool | None:
    """A folder's own time shows what was removed from it. None if the search was cut short."""
    paths = [top]
    for count, path in enumerate(paths):
        if count > MAX_ENTRIES:
            return None
        with suppress(OSError):
            if os.lstat(path).st_ctime_ns >= since_ns:
                return True
            if os.path.isdir(path) and not os.path.islink(path):
                below = entries(path, MAX_ENTRIES + 1)
                paths += (entry.path for entry in below if entry.path != workspace)
    return False
