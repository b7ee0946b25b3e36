"""Keeps a workspace's private HOME in step with the user's tools, and notices what stays in it."""

import os
from collections.abc import Collection
from contextlib import suppress
from glob import escape, glob

from ledger.config.boundary import Boundary
from ledger.config.environment import Environment
from ledger.config.git_config import read_config
from ledger.config.known_tools import KNOWN_TOOLS, Cache
from ledger.config.settings import Settings
from ledger.files import Stamp, entries, file_stamp, is_real_folder, within
from ledger.sandbox.home.overlays import Overlays, ShownCache, kernel_has_overlays
from ledger.sandbox.home.tool_settings import ToolSettings
from ledger.sandbox.set_aside import opened_folder, replace_file
from ledger.sandbox.toolchains import Toolchains, with_programs
from ledger.text import first_few, visible

_CACHES = [(tool.name, index, c) for tool in KNOWN_TOOLS for index, c in enumerate(tool.caches)]
# Whoever changes one of these means it to last beyond the project.
_SHELL_FILES = (".bashrc", ".bash_profile", ".profile", ".zshrc", ".zprofile")
_INSTALLED = (
    *(".local/bin/*", ".local/lib/*/site-packages/*.dist-info"),
    *(".cargo/bin/*", "go/bin/*", ".npm-global/bin/*"),
)
_NAMED_PATHS = 3


def source_folders(environment: Environment) -> list[str]:
    """The user's caches that hold sources, as far as variables alone tell where they are."""
    home = str(environment.user_home)
    found = (cache.find(home, environment.users) for _, _, cache in _CACHES if cache.has_sources)
    return list(filter(os.path.isdir, found))


class PrivateHome:
    def __init__(self, settings: Settings, boundary: Boundary, environment: Environment) -> None:
        self.overlays = Overlays(f"{environment.cache}/overlays")
        # The caches that get an overlay, and the user's paths that commands see read-only.
        self.caches: tuple[ShownCache, ...] = ()
        self.readable = Toolchains()
        self.tools: ToolSettings | None = None
        self._settings, self._environment = settings, environment
        self._own = tuple(map(str, (boundary.workspace, *boundary.writable)))
        self._folder = environment.private_home
        # What the launchers mount here, which is no command's doing.
        self.mount_points: set[str] = set()
        self._seen: object = None
        self._lasting: dict[str, Stamp] = {}

    def refresh(self) -> None:
        """Called before each launcher for writes. The private folder must exist."""
        if self.tools and self._seen == self._look(self.tools):
            return
        environment = self._environment
        self.tools = tools = ToolSettings(
            self._settings, str(environment.user_home), environment.users
        )
        self._seen = self._look(tools)
        for place, content in tools.files.items():
            self._put(place, content)
        variables, caches, readable = dict(tools.variables), [], list(tools.certificates)
        # Commands see their own folders anyway, and could turn one into a link to elsewhere.
        readable += (f for f in tools.package_folders if not environment.is_writable(f))
        for name, index, cache in _CACHES:
            if shown := self._show(cache, tools.caches[name][index], variables, readable):
                caches.append(shown)
        self.caches, self.readable = tuple(caches), with_programs(readable, [], environment)
        environment.carry(variables)
        self._lasting = self._meant_to_last()

    def take_notes(self) -> dict[str, str]:
        """What has changed here since the last call that the user's own shell will not see."""
        if self.tools is None:
            return {}
        before, self._lasting = self._lasting, self._meant_to_last()
        changed = [path for path, stamp in self._lasting.items() if stamp != before.get(path)]
        home = self._environment.real_home
        changed = [path for path in changed if f"{home}/{path}" not in self.mount_points]
        if not changed:
            return {}
        named = visible(first_few([f"~/{path}" for path in sorted(changed)], _NAMED_PATHS))
        return {
            "home_private": f"The command changed {named} in the sandbox's private $HOME only, so "
            "the user's own shell does not see it. Ask them to repeat the command, or the "
            "operator can list the folder in `writable`."
        }

    def holds(self, path: str) -> bool:
        """Whether writes find something of their own, or of a cache, under this name."""
        home = self._environment.real_home
        places = [(home, self._folder)] if self._environment.covers_home else []
        for cache in self.caches:
            places += [(cache.path, cache.folder), (cache.path, self.overlays.changes_to(cache))]
        stored = (folder + path[len(top) :] for top, folder in places if within(path, top))
        return any(map(os.path.lexists, stored))

    def withheld_from(self, programs: Collection[str]) -> list[str]:
        """The files and variables whose logins these programs would have had."""
        used = (t.name for t in KNOWN_TOOLS if any(p in programs for p in t.programs.split()))
        withheld = self.tools.withheld if self.tools else {}
        return list(dict.fromkeys(s for name in (*used, "proxy") for s in withheld.get(name, ())))

    def _look(self, tools: ToolSettings) -> object:
        folders = (folder for each in tools.caches.values() for folder in each)
        return (
            [os.access(path, os.F_OK) and file_stamp(path) for path in tools.sources],
            [os.access(folder, os.F_OK) for folder in folders],
            # A server writes this whenever it starts on the folder, or makes it anew.
            file_stamp(f"{self._folder}/.gitconfig"),
        )

    def _show(
        self, cache: Cache, folder: str, variables: dict[str, str], readable: list[str]
    ) -> ShownCache | None:
        environment, real = self._environment, os.path.realpath(folder)
        is_usual = folder == f"{environment.user_home}/{cache.place}"
        is_offline = not self._settings.allow_network
        may_be_read_only = cache.read_only == "always" or (
            cache.read_only == "offline" and is_offline
        )
        is_writable = any(within(real, own) for own in self._own)
        exists = os.path.isdir(real) and not self._holds_more_than_a_cache(real)
        has_overlay = (
            exists and not is_writable and environment.covers_home and kernel_has_overlays()
        )
        is_itself = is_writable or (exists and may_be_read_only and not has_overlay)
        stays_in_place = bool(cache.named_by) and not is_usual and (has_overlay or is_itself)
        if stays_in_place:
            variables[cache.named_by] = folder
        if stays_in_place or is_itself:
            readable.append(folder)
        if is_itself and not stays_in_place and not (is_usual and environment.covers_home):
            self._put(cache.place, real)
        elif os.path.islink(f"{self._folder}/{cache.place}"):
            self._put(cache.place, None)
        if not has_overlay:
            return None
        path = real if stays_in_place else f"{environment.real_home}/{cache.place}"
        return ShownCache(real, path, may_be_read_only, cache.installs)

    def _holds_more_than_a_cache(self, folder: str) -> bool:
        environment = self._environment
        others = (
            environment.real_home,
            self._settings.term_mcp_home,
            environment.cache,
            *self._own,
        )
        return any(within(str(other), folder) for other in (*others, environment.temp))

    def _put(self, place: str, content: bytes | str | None) -> None:
        """A file, a link or nothing. No link on the way is followed, as commands can make them."""
        path = f"{self._folder}/{place}"
        folder, name = os.path.split(path)
        if not os.path.lexists(path) if content is None else read_config(path) == content:
            return
        with suppress(OSError):
            self._make_folder(folder)
            if isinstance(content, bytes):
                replace_file(path, content)
                return
            with opened_folder(folder) as descriptor:
                with suppress(FileNotFoundError):
                    remove = os.rmdir if is_real_folder(path) else os.unlink
                    remove(name, dir_fd=descriptor)
                if content:
                    os.symlink(content, name, dir_fd=descriptor)

    def _make_folder(self, folder: str) -> None:
        if not os.path.lexists(folder):
            parent, name = os.path.split(folder)
            self._make_folder(parent)
            with opened_folder(parent) as descriptor:
                os.mkdir(name, dir_fd=descriptor)

    def _meant_to_last(self) -> dict[str, Stamp]:
        """By their place in the home folder."""
        top = {entry.name for entry in entries(self._folder)}
        places = [name for name in top if not name.startswith(".") and name != "go"]
        places += [*_SHELL_FILES, *(self.tools.files if self.tools else ())]
        found = {p: file_stamp(f"{self._folder}/{p}") for p in places if p.partition("/")[0] in top}
        patterns = [(self._folder, "", p) for p in _INSTALLED if p.partition("/")[0] in top]
        for _, _, cache in _CACHES:
            if cache.installs and cache.place.partition("/")[0] in top:
                patterns.append((f"{self._folder}/{cache.place}", cache.place, cache.installs))
        for shown in self.caches:
            if shown.installs:
                place = os.path.relpath(shown.path, self._environment.real_home)
                patterns.append((self.overlays.changes_to(shown), place, shown.installs))
        for folder, place, pattern in patterns:
            if os.access(f"{folder}/{pattern.partition('*')[0]}", os.F_OK):
                for path in glob(f"{escape(folder)}/{pattern}"):
                    found[f"{place}{path[len(folder) :]}".lstrip("/")] = file_stamp(path)
        return found
