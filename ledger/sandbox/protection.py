"""Watches the protected paths for as long as a run that may write lasts."""

import asyncio
from collections.abc import Callable, Sequence

from ledger.sandbox.set_aside import OpenPaths

CHECK_SECONDS = 0.05


class Protection:
    def __init__(
        self, protected: Sequence[str], writable: Sequence[str], stop: Callable[[], None]
    ) -> None:
        self._paths = OpenPaths(protected, writable)
        self._stop = stop
        self.has_ended = False
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._tick)

    def check(self) -> None:
        self._paths.restore()
        if self._paths.has_recurred:
            self._stop()

    def end(self) -> dict[str, str]:
        """Called once no process of the run is left. Gives what to tell the caller, by code."""
        self._timer.cancel()
        self.has_ended = True
        self._paths.restore()
        return {"protected_path_created": self._paths.note()} if self._paths.outcomes else {}

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._tick)
        self.check()
