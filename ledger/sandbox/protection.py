"""Watches the protected paths for as long as a run that may write lasts."""

import asyncio
from collections.abc import Callable

from ledger.sandbox.git.workspace_git import GitRun
from ledger.sandbox.host_folders import ReadOnlyFolders
from ledger.sandbox.set_aside import OpenPaths
from ledger.sandbox.spec import identity
from ledger.text import visible

CHECK_SECONDS = 0.05


class Protection:
    def __init__(self, git: GitRun, stop: Callable[[], None], read_only: tuple[str, ...]) -> None:
        """What appears in the folders that are `read_only` for this run is not its doing."""
        self.git = git
        self.has_ended = False
        self._has_stopped = False
        self._read_only = ReadOnlyFolders(read_only)
        self._paths = OpenPaths(git.view.protected, git.view.survey, git.writable, self._may_stay)
        self._mounted = {path: identity(path) for path in git.view.mounted}
        self._stop = stop
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._tick)

    def check(self) -> None:
        if self.git.is_as_found():
            self.git.vetting.check(self.git.view.folders)
        else:
            self._paths.restore()
            self.git.vetting.check(self.git.folders_now())
        if (self._paths.has_recurred or self.git.vetting.has_recurred) and not self.has_ended:
            self._has_stopped = True
            self._stop()

    def end(self) -> dict[str, str]:
        """Called once no process of the run is left. Gives what to tell the caller, by code."""
        self._timer.cancel()
        self.has_ended = True
        self.check()
        notes = self.git.end() | self.notes_so_far()
        self._read_only.close()
        return notes

    def notes_so_far(self) -> dict[str, str]:
        notes = self.set_aside_notes()
        # A mount comes off when the file under it is replaced.
        changed = (path for path, was in self._mounted.items() if identity(path) != was)
        if replaced := [path for path in changed if not self._read_only.hold(path)]:
            notes["protected_path_replaced"] = (
                f"{visible(', '.join(replaced))} was replaced while the command ran, most likely "
                "by the user or the host. From then on the command could write it, so review it."
            )
        return notes

    def set_aside_notes(self) -> dict[str, str]:
        outcomes = self._paths.outcomes | self.git.vetting.outcomes
        if not outcomes:
            return {}
        told = "; ".join(f"{visible(path)} {outcome}" for path, outcome in outcomes.items())
        stopped = " It came back, so the command was stopped." if self._has_stopped else ""
        return {
            "protected_path_created": f"A protected path changed while the command ran: {told}. A "
            "host or git would run it outside the sandbox, so only the user may put it in "
            f"place.{stopped}"
        }

    def _may_stay(self, path: str) -> bool:
        """git may create some files, whose content is vetted instead."""
        return self.git.vetting.covers(path) or self._read_only.hold(path)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._tick)
        self.check()
