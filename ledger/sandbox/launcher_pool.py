"""Keeps launchers ready and true to the disk: one that reads share, one for each other job.

A write's launcher serves the next write too, if its sandbox is as a new one would be.
"""

import asyncio
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ledger.config.boundary import Boundary
from ledger.config.environment import Environment
from ledger.config.settings import Settings
from ledger.errors import BadInput, Problem
from ledger.files import within, within_any
from ledger.format.vocabulary import SandboxBackend
from ledger.sandbox import canary, nono, toolchains
from ledger.sandbox.bubblewrap import Bubblewrap
from ledger.sandbox.connection import Connection, LauncherFailed
from ledger.sandbox.covers import can_cover, kept_in_tmp
from ledger.sandbox.git.workspace_git import GitRun, WorkspaceGit
from ledger.sandbox.hidden_files import HiddenFiles
from ledger.sandbox.home.overlays import ShownCache
from ledger.sandbox.home.private_home import PrivateHome, source_folders
from ledger.sandbox.host_folders import with_read_only
from ledger.sandbox.limits import launcher_limits
from ledger.sandbox.scratch import Scratch
from ledger.sandbox.spec import SandboxSpec, describe
from ledger.sandbox.stand_ins import StandIns

# A file can be replaced between our look at it and its mount; the launcher then refuses to start.
START_ATTEMPTS = 3


class LauncherSpec(Struct, frozen=True):
    """Launchers that are started from equal specs are alike."""

    setup: dict[str, Any]
    # A mount or a rule holds on to an inode, so it misses a file that has since been replaced.
    versions: dict[str, object] = {}
    # The rest is for bubblewrap, whose arguments are worked out only for a start.
    sandbox: SandboxSpec | None = None
    stand_ins: dict[str, str] = {}
    enter_loopback: list[str] = []
    caches: tuple[ShownCache, ...] = ()


class LauncherPool:
    def __init__(self, settings: Settings, boundary: Boundary, environment: Environment) -> None:
        # The words that start a command on the loopback that writes share, once there is one.
        self.enter_loopback: list[str] = []
        self._backend: SandboxBackend = "none"
        self._settings = settings
        self._boundary = boundary
        self._environment = environment
        self._search_path = environment.read["PATH"]
        self._git = WorkspaceGit(boundary, environment)
        self._scratch = Scratch(environment, self._git.user.files)
        self.home = PrivateHome(settings, boundary, environment)
        self._toolchains = toolchains.installed(environment, settings.workspace_name)
        self._bubblewrap = Bubblewrap(environment, self._scratch.locked_file)
        self._secrets: HiddenFiles | None = None
        self.stand_ins = StandIns(f"{environment.temp}/stand-ins")
        # The launchers that reads share, by whether they show the tracked secret files.
        self._readers: dict[bool, Connection] = {}
        # The few paths whose versions are compared before every read.
        self._anchors: dict[str, object] = {}
        self._catching_up = asyncio.Lock()
        # The launcher that waits for the next write.
        self._spare: asyncio.Task[Connection | None] | None = None
        # Whether another write is likely: in a server, or after the first.
        self.expects_writes = False
        self._starting: set[asyncio.Task[Connection | None]] = set()
        self._connections: dict[Connection, LauncherSpec] = {}
        self._closed = False
        # An enclosing repository or monorepo. Its untracked secret files are hidden from writes.
        self._enclosing: set[str] = set()

    async def adopt(self, backend: SandboxBackend) -> list[str]:
        """Start the read launcher on `backend`, and list what its canary got at."""
        self._backend = self._git.backend = backend
        self._look_afresh()
        self._lay_out(can_mount=backend == "bubblewrap")
        if backend == "none":
            return (await self._start_reader({})).leaks
        with canary.targets(self._scratch.canary_file) as targets:
            if backend != "bubblewrap":
                return (await self._start_reader({"canary": targets})).leaks
            with suppress(LauncherFailed):
                return await self._adopt_bubblewrap({"canary": targets})
            # A setuid bubblewrap, or AppArmor, gives an ordinary user no capability inside.
            self._lay_out(can_mount=False)
            return await self._adopt_bubblewrap({"canary": targets})

    def _lay_out(self, *, can_mount: bool) -> None:
        """Settle where $HOME and /tmp lead, which policy must know too."""
        environment, boundary = self._environment, self._boundary
        self._bubblewrap.can_mount = can_mount
        environment.use_real_home(can_mount and can_cover(environment.real_home, boundary))
        repository = self._git.repository()
        environment.shown = (*self._for_reads.folders.values(), *boundary.monorepo, repository.root)
        others = (*repository.git_folders, *self._for_reads.links, *self._for_reads.folders)
        environment.kept_in_tmp = kept_in_tmp(boundary, environment, others) if can_mount else None

    @cached_property
    def _for_reads(self) -> toolchains.Toolchains:
        caches = source_folders(self._environment)
        return self._toolchains | toolchains.with_programs(caches, [], self._environment)

    @cached_property
    def _for_writes(self) -> toolchains.Toolchains:
        return self._toolchains | toolchains.behind_system_links(self._environment)

    async def _adopt_bubblewrap(self, extra: dict[str, Any]) -> list[str]:
        bait = f"{self._scratch.canary_file}.bait"
        self._bubblewrap.trap = canary.link_trap(bait)
        try:
            leaks = (await self._start_reader(extra)).leaks
        finally:
            self._bubblewrap.trap = []
        if not canary.was_trapped(bait):
            return leaks
        self._retire_readers()
        self._bubblewrap.is_enclosed = True
        try:
            return (await self._start_reader(extra)).leaks
        except LauncherFailed:
            self._bubblewrap.is_enclosed = False
            return [*leaks, canary.SET_UP_LEAK]

    async def shared(self, for_git: bool) -> Connection:
        """`for_git` says that git compares the work tree, and so must see all that it tracks."""
        reader, secrets = self._readers.get(self._shows_tracked(for_git)), self._secrets
        usable = reader and not reader.problem and not self._catching_up.locked()
        if reader and usable and self._anchored() and (secrets is None or secrets.quiet()):
            self.stand_ins.keep_true()
            return reader
        async with self._catching_up:
            self._catch_up()
            self.stand_ins.keep_true()
            shows_tracked = self._shows_tracked(for_git)
            return self._readers.get(shows_tracked) or await self._start_reader({}, shows_tracked)

    async def fresh(
        self, writes: bool, network: bool, terminal: bool, read_only: tuple[str, ...], for_git: bool
    ) -> Connection:
        if not writes:
            async with self._catching_up:
                self._catch_up()
                return await self._start(False, network, {"shared": False}, shows_tracked=for_git)
        if self._enclosing:
            async with self._catching_up:
                self._catch_up()
        if network or terminal or read_only:
            return await self._start(True, network, {"terminal": terminal}, read_only)
        connection = await self._take_spare() or await self._start(True, False, {})
        if self.expects_writes:
            connection.on_release = partial(self._keep_spare, connection)
        self.expects_writes = True
        return connection

    def begin_git_run(self, *, is_alone: bool) -> GitRun:
        self._check_open()
        if not self._git.is_prepared:
            self._scratch.prepare(writes=True)
        return GitRun(self._git, is_alone=is_alone)

    def describe(self, writes: bool, network: bool) -> SandboxSpec:
        secrets = self._secrets.hidden if self._secrets else ()
        if writes and self._secrets:
            untracked = (path for path in secrets if path not in self._secrets.tracked)
            enclosing = filter(within_any(self._enclosing), untracked)
            secrets = tuple(path for path in enclosing if not within(path, self._git.workspace))
        environment = self._environment
        if writes:
            shown = self._for_writes | toolchains.virtualenv(environment) | self.home.readable
        else:
            files = self._git.user.files if environment.covers_home else ()
            links = {f"{environment.real_home}/{n}": f"{environment.read_home}/{n}" for n in files}
            shown = self._for_reads | toolchains.Toolchains(links=links)
        return describe(
            self._settings,
            self._boundary,
            self._environment,
            self._git.view(writes=writes),
            toolchains=shown.folders,
            links=shown.links,
            secrets=secrets,
            writes=writes,
            network=network,
        )

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*self._starting, return_exceptions=True)
        async with self._catching_up:
            for connection in self._connections:
                connection.hang_up()
            if self._connections:
                await asyncio.wait([connection.gone for connection in self._connections])
            self._forget_secrets()
            self.stand_ins.close()
            self.home.overlays.close()
            self._scratch.remove()

    def _shows_tracked(self, for_git: bool) -> bool:
        return bool(for_git and self._secrets and self._secrets.tracked)

    def _anchored(self) -> bool:
        return _versions(self._anchors) == self._anchors

    def _catch_up(self) -> None:
        if not self._anchored():
            self._look_afresh()
        has_failed = any(reader.problem for reader in self._readers.values())
        if (self._secrets and self._secrets.refresh()) or has_failed:
            self._retire_readers()

    def _look_afresh(self) -> None:
        self._retire_readers()
        self._check_open()
        self._scratch.prepare(writes=False)
        self._forget_secrets()
        settings, workspace = self._settings, self._boundary.workspace
        anchors = [workspace, workspace / ".git", self._environment.scratch]
        anchors += [settings.term_mcp_home, *settings.env_files, *self._boundary.readable]
        anchors += self._boundary.writable
        repository = self._git.repository()
        worktrees = (f"{folder}/worktrees" for folder in repository.git_folders)
        self._anchors = _versions((*map(str, anchors), *worktrees))
        self._enclosing = {repository.root, *self._boundary.monorepo} - {str(workspace)}
        granted = filter(os.path.isdir, (*self._boundary.writable, *self._boundary.readable))
        roots = str(workspace), *sorted(self._enclosing), *map(str, granted)
        if self._backend in ("bubblewrap", "seatbelt"):
            self._secrets = HiddenFiles(roots, self._boundary.is_secret, self._search_path)

    def _retire_readers(self) -> None:
        while self._readers:
            self._readers.popitem()[1].retire()

    def _forget_secrets(self) -> None:
        if self._secrets:
            self._secrets.close()
            self._secrets = None

    async def _start_reader(self, extra: dict[str, Any], shows_tracked: bool = False) -> Connection:
        reader = await self._start(False, False, extra, shows_tracked=shows_tracked)
        self._readers[shows_tracked] = reader
        return reader

    async def _take_spare(self) -> Connection | None:
        if self._spare is None:
            return None
        wanted = self._launcher_spec(True, False)
        spare, self._spare = self._spare, None
        if connection := await spare:
            if self._connections.get(connection) == wanted and not connection.problem:
                return connection
            connection.hang_up()
        return None

    def _keep_spare(self, used: Connection) -> None:
        if self._spare or self._closed:
            used.hang_up()
            return
        self._spare = asyncio.create_task(self._reuse_or_replace(used))
        self._starting.add(self._spare)
        self._spare.add_done_callback(self._starting.discard)

    async def _reuse_or_replace(self, used: Connection) -> Connection | None:
        if await used.is_ready():
            return used
        with suppress(Problem):
            return await self._start(True, False, {})
        return None

    async def _start(
        self,
        writes: bool,
        network: bool,
        extra: dict[str, Any],
        read_only: tuple[str, ...] = (),
        *,
        shows_tracked: bool = False,
    ) -> Connection:
        current_spec = partial(self._launcher_spec, writes, network, read_only, shows_tracked)
        launcher = current_spec()
        for _ in range(START_ATTEMPTS - 1):
            try:
                return await self._connect(launcher, extra)
            except LauncherFailed:
                if not writes:
                    self._catch_up()
                failed, launcher = launcher, current_spec()
                if launcher == failed:
                    raise
        return await self._connect(launcher, extra)

    async def _connect(self, launcher: LauncherSpec, extra: dict[str, Any]) -> Connection:
        wrapper: list[str] = []
        if launcher.sandbox:
            wrapper, inside = self._bubblewrap.command(
                launcher.sandbox, launcher.stand_ins, launcher.enter_loopback
            )
            covers, extra = inside.get("covers", ()), extra | inside
            self.home.mount_points.update(path for _, _, kept in covers for path in kept)
        if launcher.caches:
            with self.home.overlays.request(launcher.caches) as server:
                connection = Connection(wrapper, [server.fileno()])
                paths = [cache.path for cache in launcher.caches]
                extra = {**extra, "overlays": server.fileno(), "caches": paths}
        else:
            connection = Connection(wrapper)
        self._connections[connection] = launcher
        connection.gone.add_done_callback(lambda _: self._connections.pop(connection))
        await connection.start(launcher.setup | extra)
        return connection

    def _check_open(self) -> None:
        if self._closed:
            raise Problem("The server is shutting down, so the command did not start.")
        if not self._boundary.workspace.is_dir():
            raise BadInput(
                f"The workspace {self._boundary.workspace} is gone, so nothing ran. Restore it, or "
                "set WORKSPACE_ROOT to another folder."
            )

    def _launcher_spec(
        self,
        writes: bool,
        network: bool,
        read_only: tuple[str, ...] = (),
        shows_tracked: bool = False,
    ) -> LauncherSpec:
        self._check_open()
        self._scratch.prepare(writes=writes)
        if writes:
            self.home.refresh()
        is_tmp_scratch = self._environment.kept_in_tmp is not None
        setup = {
            "shared": not writes and not network,
            "environment": self._environment.project if writes else self._environment.read,
            "drop_privileges": self._settings.sandbox != "off",
            "limits": launcher_limits(
                self._settings, self._backend, writes=writes, is_tmp_scratch=is_tmp_scratch
            ),
        }
        if self._backend == "none":
            return LauncherSpec(setup)
        spec = self.describe(writes, network)
        if read_only:
            spec = with_read_only(spec, read_only)
        # A stand-in keeps `grep -r` quiet. Where one could be committed, an error is safer.
        in_project = [path for path in spec.hidden if not path.startswith("/etc/")]
        if shows_tracked and self._secrets:
            hidden = (path for path in spec.hidden if path not in self._secrets.tracked)
            spec = replace(spec, hidden=tuple(hidden))
        versions = _versions((*spec.readable, *spec.writable, *spec.hidden))
        versions |= _versions(spec.protected, folders_too=True)
        if self._backend != "bubblewrap":
            translate = nono.landlock if self._backend == "landlock" else nono.seatbelt
            return LauncherSpec(setup | translate(spec), versions)
        if not writes:
            stand_ins = self.stand_ins.for_files(in_project)
            return LauncherSpec(setup, versions | _versions(stand_ins.values()), spec, stand_ins)
        caches = self.home.caches
        versions |= _versions((*spec.copies.values(), *(cache.folder for cache in caches)))
        enter_loopback = [] if network else self.enter_loopback
        return LauncherSpec(setup, versions, spec, enter_loopback=enter_loopback, caches=caches)


def _versions(paths: Iterable[str], *, folders_too: bool = False) -> dict[str, object]:
    """Inode numbers are reused, so the change time counts too, except for busy folders."""
    versions: dict[str, object] = {}
    for path in paths:
        try:
            status = os.lstat(path)
        except OSError:
            versions[path] = None
            continue
        # Each worktree that git lists needs a mount.
        timed = folders_too or not stat.S_ISDIR(status.st_mode) or path.endswith("/worktrees")
        versions[path] = status.st_dev, status.st_ino, timed and status.st_ctime_ns
    return versions
