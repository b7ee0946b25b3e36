"""Picks a back end, proves its level, and gives each job a launcher inside it."""

import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ledger.errors import BadInput, Problem
from ledger.policy.boundary import Boundary
from ledger.process import bubblewrap, canary, nono, toolchains
from ledger.process.connection import Connection, LauncherFailed
from ledger.process.description import Description, describe, identity
from ledger.process.environment import Environment
from ledger.process.job import Job
from ledger.process.repository import find_repository, user_files
from ledger.process.scratch import Scratch
from ledger.process.secret_files import SecretFiles
from ledger.settings import Settings
from ledger.vocabulary import OutputStream, SandboxBackend, SandboxLevel

# A file can be replaced between our look at it and its mount; the launcher then refuses to start.
START_ATTEMPTS = 3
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
_BUBBLEWRAP_FIX = (
    "For the full level, install bubblewrap (`apt install bubblewrap`) and allow it unprivileged "
    "user namespaces; containers and Ubuntu's AppArmor often deny them."
)


class SandboxUnavailable(BadInput):
    code = "sandbox_unavailable"


class Sandbox:
    """Reads share one long-lived launcher. Any other job gets a fresh one."""

    def __init__(self, settings: Settings, boundary: Boundary) -> None:
        self.environment = Environment(settings, boundary.pass_variables)
        self.level: SandboxLevel = "none"
        self.backend: SandboxBackend = "none"
        self.advice = ""
        self._settings = settings
        self._boundary = boundary
        self._search_path = self.environment.read["PATH"]
        git_files = user_files(boundary.workspace, self.environment.user_home, self._search_path)
        self._scratch = Scratch(self.environment, git_files)
        self._toolchains = toolchains.installed(self.environment)
        self._secrets: SecretFiles | None = None
        self._reader: Connection | None = None
        # Paths that the read launcher depends on, and the inodes that they had at its start.
        self._anchors: dict[str, tuple[int, int] | None] = {}
        self._renewing = asyncio.Lock()
        self._connections: set[Connection] = set()
        self._last_job_id = 0
        self._closed = False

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
    ) -> Job:
        shared = not writes and not network
        connect = self._read_launcher if shared else partial(self._launch, writes, network)
        self._last_job_id = self._last_job_id % 0xFFFFFFFF + 1
        return Job(self._last_job_id, connect, shared=shared, stdin=stdin, on_output=on_output)

    def explain(self, stderr: str, *, writes: bool, network: bool) -> str | None:
        """If the sandbox is the likely cause of a failure: what it denied, and what opens it."""
        from ledger.process.explain import explain

        if self.backend == "none":
            return None
        return explain(
            stderr,
            lambda: self._describe(writes, network),
            protected=[str(path) for path in self._boundary.protected],
            policy_file=str(self._settings.policy_file),
            allow_network=self._settings.allow_network,
            own_loopback=self.backend == "bubblewrap",
        )

    async def close(self) -> None:
        self._closed = True
        async with self._renewing:
            connections = list(self._connections)
            for connection in connections:
                connection.hang_up()
            self._forget_secrets()
            if connections:
                await asyncio.wait([connection.gone for connection in connections])
            self._scratch.remove()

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
            self.advice = " ".join([*faults, gap, fix]).strip()
        if choice == "required" and self.level != "full":
            raise SandboxUnavailable(
                f"SANDBOX=required, but the level here is {self.level}, so nothing runs. "
                f"{self.advice} Or set SANDBOX=auto to accept a weaker level."
            )

    async def _prove(self) -> list[str]:
        """Start the read launcher with the canary, and set the level by what it got at."""
        if self.backend == "none":
            self.level = "none"
            await self._renew_reader()
            return []
        if self.backend not in _BACKENDS:
            raise LauncherFailed("it is for another operating system")
        self._scratch.prepare(writes=False)
        with canary.targets(self._scratch.canary_file) as targets:
            reader = await self._renew_reader(canary=targets)
        self.level = canary.level_of(self.backend, reader.leaks)
        if self.level == "none":
            raise LauncherFailed("the canary reached a file outside the sandbox")
        return reader.leaks

    async def _read_launcher(self) -> Connection:
        reader = None if self._renewing.locked() else self._current_reader()
        if reader and (self._secrets is None or self._secrets.quiet()):
            return reader
        async with self._renewing:
            reader = self._current_reader()
            if reader is None:
                self._forget_secrets()
            elif self._secrets is None or not self._secrets.refresh():
                return reader
            return await self._renew_reader()

    def _current_reader(self) -> Connection | None:
        """A mount or a rule holds on to an inode, so it misses a file that has been replaced."""
        reader = self._reader
        if reader is None or reader.problem:
            return None
        for path, known in self._anchors.items():
            if identity(path) != known:
                return None
        return reader

    async def _renew_reader(self, **extra: object) -> Connection:
        if self._reader:
            self._reader.retire()
            self._reader = None
        if self.backend not in ("bubblewrap", "seatbelt"):
            self._forget_secrets()
        workspace = self._boundary.workspace
        self._scratch.prepare(writes=False)
        anchors = [workspace, workspace / ".git", self.environment.read["TMPDIR"]]
        anchors += [*self._settings.env_files, *self._boundary.readable, self._settings.audit_log]
        self._anchors = {str(path): identity(str(path)) for path in anchors if path}
        self._reader = await self._launch(False, False, **extra)
        return self._reader

    async def _launch(self, writes: bool, network: bool, **extra: object) -> Connection:
        for _ in range(0 if extra else START_ATTEMPTS - 1):
            with suppress(LauncherFailed):
                return await self._launch_once(writes, network, extra)
            if self._secrets and self._secrets.refresh():
                self._anchors[str(self._boundary.workspace)] = None
        return await self._launch_once(writes, network, extra)

    async def _launch_once(self, writes: bool, network: bool, extra: dict[str, Any]) -> Connection:
        if self._closed:
            raise Problem("The server is shutting down, so the command did not start.")
        if not self._boundary.workspace.is_dir():
            raise BadInput(
                f"The workspace {self._boundary.workspace} is gone, so nothing ran. Restore it, or "
                "set WORKSPACE_ROOT to another folder."
            )
        self._scratch.prepare(writes=writes)
        wrapper, confinement = self._confinement(writes, network)
        setup = {
            "shared": not writes and not network,
            "environment": self.environment.project if writes else self.environment.read,
            "drop_privileges": self._settings.sandbox != "off",
        }
        connection = await Connection.start(wrapper, setup | confinement | extra)
        self._connections.add(connection)
        connection.gone.add_done_callback(lambda _: self._connections.discard(connection))
        if self._closed:
            connection.hang_up()
        return connection

    def _confinement(self, writes: bool, network: bool) -> tuple[list[str], dict[str, Any]]:
        """The command that wraps the launcher, and what the launcher must apply or check."""
        if self.backend == "none":
            return [], {}
        if self.backend != "bubblewrap":
            translate = nono.landlock if self.backend == "landlock" else nono.seatbelt
            return [], translate(self._describe(writes, network))
        programs = (f"{folder}/bwrap" for folder in self._search_path.split(":"))
        program = next((path for path in programs if os.access(path, os.X_OK)), None)
        if program is None:
            raise LauncherFailed("`bwrap` is not on PATH")
        words, pinned = bubblewrap.arguments(
            self._describe(writes, network),
            empty_file=self._scratch.empty_file,
            locked_file=self._scratch.locked_file,
        )
        return [program, *words], {"pinned": pinned}

    def _describe(self, writes: bool, network: bool) -> Description:
        repository = find_repository(self._boundary.workspace, self.environment.user_home)
        if not writes and self._secrets is None and self.backend != "landlock":
            roots = (str(self._boundary.workspace), repository.root)
            self._secrets = SecretFiles(roots, self._boundary.is_secret, self._search_path)
        return describe(
            self._settings,
            self._boundary,
            self.environment,
            repository,
            toolchains=[*self._toolchains, *toolchains.virtualenv(self.environment) * writes],
            secrets=self._secrets.hidden if self._secrets and not writes else (),
            writes=writes,
            network=network,
        )

    def _forget_secrets(self) -> None:
        if self._secrets:
            self._secrets.close()
            self._secrets = None
