"""Watches the protected paths for as long as a run that may write lasts."""

import asyncio
from collections.abc import Callable, Collection

from ledger.sandbox.git.workspace_git import GitRun
from ledger.sandbox.host_folders import ReadOnlyFolders
from ledger.sandbox.remount.mounts import CannotMount, Mounts
from ledger.sandbox.set_aside import OpenPaths
from ledger.text import visible

CHECK_SECONDS = 0.05


class Protection:
    def __init__(
        self,
        git: GitRun,
        stop: Callable[[], None],
        read_only: tuple[str, ...],
        hidden: Collection[str],
    ) -> None:
        """What appears in the folders that are `read_only` for this run is not its doing."""
        self.git = git
        self.has_ended = False
        # The process above the run's sandbox, once there is one.
        self.leader: int | None = None
        self.on_set_aside: Callable[[str], None] | None = None
        self._last_told = ""
        self._has_stopped = False
        self._has_lost_path = False
        self._failure: CannotMount | None = None
        self._read_only = ReadOnlyFolders(read_only)
        self._paths = OpenPaths(git.view.protected, git.view.survey, git.writable, self._may_stay)
        self._mounts = Mounts(git, hidden)
        self._stop = stop
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._tick)

    def check(self) -> None:
        if self.git.is_as_found() and not self._has_lost_path:
            self.git.vetting.check(self.git.view.folders)
        else:
            self._paths.restore()
            self.git.vetting.check(self.git.folders_now())
        has_recurred = self._paths.outcomes.has_recurred or self.git.vetting.outcomes.has_recurred
        if has_recurred and not self.has_ended:
            self._has_stopped = True
            self._stop()
        if self.on_set_aside and (told := self._told()) != self._last_told:
            self._last_told = told
            self.on_set_aside(told)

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
        bare = [path for path in self._mounts.replaced() if not self._read_only.hold(path)]
        since = "From then on the command could write it"
        if self._failure:
            bare += self._failure.paths
            since = (
                f"It could not be made read-only again ({visible(self._failure.cause)}), so the "
                "command was stopped; run it again. Until then the command could write the file"
            )
        elif not bare:
            since = "It is read-only again, but the command could write it for a moment"
        if replaced := dict.fromkeys((*self._mounts.renewed, *bare)):
            notes["protected_path_replaced"] = (
                f"{visible(', '.join(replaced))} was replaced while the command ran, most likely "
                f"by the user or the host. {since}, so review it."
            )
        return notes

    def set_aside_notes(self) -> dict[str, str]:
        if not (told := self._told()):
            return {}
        stopped = " It came back, so the command was stopped." if self._has_stopped else ""
        return {
            "protected_path_created": f"A protected path changed while the command ran: {told}. A "
            "host or git would run it outside the sandbox, so only the user may put it in "
            f"place.{stopped} What was set aside is whole, in the same folder. If it is the "
            "user's own, they can read it over and rename it back once no command is running."
        }

    def _told(self) -> str:
        return "; ".join((*self._paths.outcomes.told(), *self.git.vetting.outcomes.told()))

    def _may_stay(self, path: str) -> bool:
        """git may create some files, whose content is vetted instead."""
        return self.git.vetting.covers(path) or self._read_only.hold(path)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._tick)
        if self.leader and self.git.has_mounts and not self._failure:
            self._keep_mounted(self.leader)
        self.check()

    def _keep_mounted(self, leader: int) -> None:
        changed = self._mounts.changed()
        changed = {path: now for path, now in changed.items() if not self._read_only.hold(path)}
        if not changed:
            return
        for path in self._mounts.take_removed(changed):
            self._has_lost_path = True
            if not self.git.vetting.adopt(path):
                self._paths.adopt(path)
        try:
            self._mounts.renew(leader, changed)
        except CannotMount as failure:
            self._failure = failure
            self._stop()
