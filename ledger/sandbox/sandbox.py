"""Picks a back end, proves its level, and gives each job a launcher inside it."""

import os
import sys
from collections.abc import Callable, Collection
from functools import partial

from ledger.config.boundary import Boundary
from ledger.config.environment import Environment
from ledger.config.settings import Settings
from ledger.errors import BadInput
from ledger.format.vocabulary import OutputStream, SandboxBackend, SandboxLevel
from ledger.sandbox.canary import SET_UP_LEAK, level_of
from ledger.sandbox.connection import LauncherFailed
from ledger.sandbox.host_folders import host_folders
from ledger.sandbox.job import Job
from ledger.sandbox.launcher_pool import LauncherPool
from ledger.sandbox.limits import limit_note
from ledger.sandbox.protection import Protection

_BACKENDS: tuple[SandboxBackend, ...] = (
    ("seatbelt",) if sys.platform == "darwin" else ("bubblewrap", "landlock")
)
_GAPS = {
    "bubblewrap": "The canary got past bubblewrap with: {leaks}.",
    "landlock": "Landlock cannot protect or hide files inside the workspace, nor deny chmod or "
    "Unix sockets outside it.",
    "seatbelt": "Seatbelt support is not tested, so it never counts as full.",
    "none": "Only the policy confines commands.",
}
_OLD_BUBBLEWRAP = (
    "This bubblewrap can follow a link while it builds a sandbox, and so create files outside "
    "(CVE-2026-87766), and it cannot be confined here by a second one."
)
_BUBBLEWRAP_FIX = (
    "For the full level, install bubblewrap (`apt install bubblewrap`) and allow it unprivileged "
    "user namespaces; containers and Ubuntu's AppArmor often deny them."
)


class SandboxUnavailable(BadInput):
    code = "sandbox_unavailable"


class Sandbox:
    """Reads share one long-lived launcher. Any other job has one to itself."""

    def __init__(self, settings: Settings, boundary: Boundary) -> None:
        self.environment = Environment(
            settings, boundary.pass_variables, writable=boundary.writable
        )
        self.level: SandboxLevel = "none"
        self.backend: SandboxBackend = "none"
        self.advice = ""
        self._settings = settings
        self._boundary = boundary
        self._launchers = LauncherPool(settings, boundary, self.environment)
        self.stand_ins = self._launchers.stand_ins
        self.home = self._launchers.home
        self.writable = tuple(map(str, boundary.writable))
        self._env_files = tuple(map(os.path.realpath, settings.env_files))
        self._last_job_id = 0
        self._protections: list[Protection] = []

    @classmethod
    async def open(cls, settings: Settings, boundary: Boundary) -> "Sandbox":
        sandbox = cls(settings, boundary)
        try:
            await sandbox._choose_backend()
        except BaseException:
            await sandbox.close()
            raise
        return sandbox

    def job(
        self,
        writes: bool,
        network: bool,
        stdin: bytes,
        on_output: Callable[[OutputStream, bytes], None],
        *,
        background: bool = False,
        terminal: bool = False,
        compares_work_tree: bool = False,
    ) -> Job:
        """A job with a `terminal` writes, and is one process."""
        shared = not (writes or network or background)
        launchers, environment = self._launchers, self.environment
        read_only: tuple[str, ...] = ()
        if writes and background and not terminal and self.backend == "bubblewrap":
            read_only = host_folders(str(environment.workspace), str(environment.user_home))
        fresh = partial(launchers.fresh, writes, network, terminal, read_only, compares_work_tree)
        connect = partial(launchers.shared, compares_work_tree) if shared else fresh
        self._last_job_id = self._last_job_id % 0xFFFFFFFF + 1
        return Job(
            self._last_job_id,
            connect,
            shared=shared,
            stdin=stdin,
            on_output=on_output,
            describe_limit=partial(limit_note, self._settings, writes=writes),
            protect=partial(self._protect, read_only) if writes else None,
        )

    def expect_writes(self) -> None:
        """From now on, even the first write leaves a launcher ready for the next."""
        self._launchers.expects_writes = True

    def share_loopback(self, enter: list[str]) -> None:
        """From now on, writes without the whole network start behind these words."""
        self._launchers.enter_loopback = enter

    def explain(
        self,
        printed: str,
        *,
        writes: bool,
        network: bool,
        programs: Collection[str] = (),
        has_succeeded: bool = False,
    ) -> str | None:
        """If the output shows the sandbox's hand: what it denied, and what opens that."""
        from ledger.sandbox.explain import Explainer, may_concern_sandbox

        if self.backend == "none" or not may_concern_sandbox(printed):
            return None
        explainer = Explainer(
            settings=self._settings,
            environment=self.environment,
            home=self.home,
            protected=self._boundary.protected_now(self.environment.read["PATH"]),
            own_loopback=self.backend == "bubblewrap",
            programs=programs,
            has_succeeded=has_succeeded,
        )
        return explainer.explain(printed, self._launchers.describe(writes, network))

    async def close(self) -> None:
        await self._launchers.close()

    def _protect(self, read_only: tuple[str, ...], stop: Callable[[], None]) -> Protection:
        # What another run has just planted must not pass for the user's own.
        self._protections = [each for each in self._protections if not each.has_ended]
        for other in self._protections:
            other.check()
        git = self._launchers.begin_git_run(is_alone=not self._protections)
        self._protections.append(Protection(git, stop, read_only, self._env_files))
        return self._protections[-1]

    async def _choose_backend(self) -> None:
        choice = self._settings.sandbox
        candidates: tuple[SandboxBackend, ...]
        if choice == "auto" or choice == "required":
            candidates = (*_BACKENDS, "none")
        else:
            candidates = ("none" if choice == "off" else choice,)
        faults = []
        for self.backend in candidates:
            try:
                leaks = await self._prove()
                break
            except LauncherFailed as failure:
                if self.backend == "none":
                    raise
                faults.append(f"{self.backend} does not work here: {failure.cause}.")
        else:
            raise SandboxUnavailable(
                f"SANDBOX={choice} cannot be met, so nothing runs. {faults[0]} "
                f"{_BUBBLEWRAP_FIX + ' ' if choice == 'bubblewrap' else ''}"
                "Set SANDBOX=auto to use the best that this machine has."
            )
        if self.level != "full":
            fix = _BUBBLEWRAP_FIX if "bubblewrap" in _BACKENDS else ""
            if choice not in ("auto", "required"):
                fix = f"That is what SANDBOX={choice} asks for; SANDBOX=auto picks the strongest."
            gap = _GAPS[self.backend].format(leaks=", ".join(leaks))
            if leaks == [SET_UP_LEAK]:
                gap, fix = _OLD_BUBBLEWRAP, "For the full level, install bubblewrap 0.12 or later."
            self.advice = " ".join([*faults, gap, fix]).strip()
        if choice == "required" and self.level != "full":
            raise SandboxUnavailable(
                f"SANDBOX=required, but the level here is {self.level}, so nothing runs. "
                f"{self.advice} Or set SANDBOX=auto to accept a weaker level."
            )

    async def _prove(self) -> list[str]:
        """Start the read launcher with the canary, and set the level by what it got at."""
        if self.backend not in (*_BACKENDS, "none"):
            raise LauncherFailed("it is for another operating system")
        leaks = await self._launchers.adopt(self.backend)
        self.level = level_of(self.backend, leaks)
        if self.level == "none" and self.backend != "none":
            raise LauncherFailed("the canary reached a file outside the sandbox")
        return leaks
