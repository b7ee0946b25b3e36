"""The user's registry, proxy and CA settings as commands get them: listed keys, and no login."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ledger.config.git_config import read_config
from ledger.config.known_tools import COMMON_VARIABLES, KNOWN_TOOLS, KnownTool, SettingsFile
from ledger.config.secret_files import KEY_HEADER
from ledger.config.settings import Settings
from ledger.files import entries

_LOGIN = re.compile(r"(?<=://)(?!git@)(?:[^\s/,|]*|[^\s/:,|]*:(?!\d+/)(?:(?!://)\S)*)@")
_QUERY = re.compile(r"(://[^\s?,|]*)\?[^\s,|]*")
_SECRET_NAME = re.compile(
    r"(?i)token|passw|secret|_auth|authident|credential|client.cert|http-basic"
)
_VARIABLE = re.compile(r"\$\{(?:env\.)?(\w+)\}")
_TRUST_NAME = re.compile(r"(?i)cert$|ca_?(file|info|bundle)|truststore$")
_FIND_LINKS = re.compile(r"(?i)find[-_]links$")
_PACKAGE_FILE = re.compile(r".+\.whl|.+-\d[\w.+!]*\.tar\.gz|index\.html")
_UNREADABLE = "term-mcp could not read the user's {}, so its settings are missing here.\n"


def without_login(name: str, value: str) -> str:
    """Every address in `value` loses its user, password and query."""
    if "proxy" in name.lower() and "://" not in value:
        return value.rpartition("@")[2]
    return _QUERY.sub(r"\1", _LOGIN.sub("", value))


class ToolSettings:
    def __init__(self, settings: Settings, home: str, environ: Mapping[str, str]) -> None:
        # By their place in the private HOME. None stands for a file that the user does not have.
        self.files: dict[str, bytes | None] = {}
        self.variables: dict[str, str] = {}
        # By tool, where each of its caches is for this user.
        self.caches: dict[str, list[str]] = {}
        # The files of trusted certificates that the settings name.
        self.certificates: list[str] = []
        # The local folders in which the settings tell pip or uv to look for packages.
        self.package_folders: list[str] = []
        # By tool, the files and variables that hold something that commands do not get.
        self.withheld: dict[str, list[str]] = {}
        self.faulty: list[str] = []
        self.sources: list[str] = []
        self._home, self._environ = home, dict(environ)
        self._has_own_proxy = bool(settings.network_limit)
        self._has_users_proxy = settings.allow_network is True
        # pnpm and Yarn read npm's file too, so its keys that move their caches count for them.
        self._from_npmrc: dict[str, str] = {}
        self._carry_variables("proxy", COMMON_VARIABLES)
        for tool in KNOWN_TOOLS:
            self._carry(tool)

    def _carry(self, tool: KnownTool) -> None:
        tables = [self._read(tool, file) for file in tool.files]
        values = {key: value for table in tables if table for key, value in _leaves(table)}
        if tool.name == "npm":
            self._from_npmrc = values
        values = {**(self._from_npmrc if tool.name == "pnpm" else {}), **values, **self._environ}
        self.caches[tool.name] = [cache.find(self._home, values) for cache in tool.caches]
        for file, table in zip(tool.files, tables, strict=True):
            self.files[file.place] = self._copy(tool, file, table)
        self._carry_variables(tool.name, tool.variables)
        self.variables |= tool.fixed
        for path in filter(os.path.exists, (f"{self._home}/{name}" for name in tool.withheld)):
            self.withheld.setdefault(tool.name, []).append(path)

    def _carry_variables(self, tool: str, patterns: Mapping[str, str]) -> None:
        listed = (
            name
            for start, rest in patterns.items()
            for name in self._environ
            if name.upper().startswith(start) and re.fullmatch(rest, name[len(start) :], re.I)
        )
        for name in listed:
            if self._has_users_proxy or not _is_proxy(name):
                self.variables[name] = self._cleaned(name, self._environ[name])
                if self.variables[name] != self._environ[name]:
                    self.withheld.setdefault(tool, []).append(name)

    def _read(self, tool: KnownTool, file: SettingsFile) -> dict[str, Any] | None:
        """None if the file is faulty."""
        self.sources.append(path := file.find(self._home, self._environ))
        if not (data := read_config(path)):
            return {}
        from ledger.sandbox.home.syntaxes import read_table

        try:
            table = read_table(data, file.syntax)
            leaves = list(_leaves(table))
        except (ValueError, RecursionError):
            self.faulty.append(path)
            return None
        if any(_SECRET_NAME.search(k) or without_login(k, v) != v for k, v in leaves):
            self.withheld.setdefault(tool.name, []).append(path)
        return table

    def _copy(
        self, tool: KnownTool, file: SettingsFile, table: dict[str, Any] | None
    ) -> bytes | None:
        if table is None:
            # Most tools stop at this text, which is better than a fall back to the public registry.
            return _UNREADABLE.format(file.place).encode()
        kept = self._kept(table, "", file.keys) or {}
        if self._has_own_proxy:
            kept |= file.own_proxy
        if file.cache_key:
            kept[file.cache_key] = self.caches[tool.name][0]
        if not kept:
            return None
        from ledger.sandbox.home.syntaxes import write_table

        return write_table(kept, file.syntax)

    def _kept(self, value: Any, key: str, pattern: str) -> Any:
        """None if nothing of it carries over."""
        if isinstance(value, dict):
            inner = {k: self._kept(v, f"{key}.{k}".lstrip("."), pattern) for k, v in value.items()}
            return {name: item for name, item in inner.items() if item is not None} or None
        if isinstance(value, list):
            items = [self._kept(item, key, pattern) for item in value]
            return [item for item in items if item is not None] or None
        if not re.fullmatch(pattern, key, re.IGNORECASE) or (
            self._has_own_proxy and _is_proxy(key)
        ):
            return None
        if not isinstance(value, str):
            return value
        # A variable that is only part of an address may be a token, so it is left unexpanded.
        if (named := _VARIABLE.match(value)) and "://" in self._environ.get(named[1], ""):
            value = self._environ[named[1]] + value[named.end() :]
        return self._cleaned(key, value)

    def _cleaned(self, name: str, value: str) -> str:
        path = re.sub(r"^(~|\$\{HOME\})/", lambda _: f"{self._home}/", value)
        if _TRUST_NAME.search(name) and os.path.isabs(path) and os.path.isfile(path):
            if not re.search(KEY_HEADER, read_config(path)):
                self.certificates.append(path)
            return path
        if _FIND_LINKS.search(name):
            places = (place.removeprefix("file://") for place in re.split(r"[\s,]+", path))
            self.package_folders += filter(_holds_only_packages, places)
        return without_login(name, value)


def _holds_only_packages(folder: str) -> bool:
    """A folder such as ~/Downloads also holds what commands must not read."""
    found = list(entries(folder)) if os.path.isabs(folder) else []
    return bool(found) and all(e.is_file() and _PACKAGE_FILE.fullmatch(e.name) for e in found)


def _is_proxy(name: str) -> bool:
    """Go's proxy is a registry."""
    return "prox" in name.lower() and not name.startswith("GO")


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, key)
    else:
        yield key, str(value)
