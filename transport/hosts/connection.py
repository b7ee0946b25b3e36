"""Works out what `connect` and `disconnect` change in a host's files, and writes it.

`connect` keeps each file's earlier text in TERM_MCP_HOME. A file that nobody has changed since gets
that text back. From any other, `disconnect` takes out our additions one by one, and the earlier
text tells it what they replaced. One record serves every profile of a host, by its files' paths.
"""

import errno
import json
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import msgspec
from blake3 import blake3
from msgspec import Struct

from ledger.errors import BadInput
from ledger.files import atomic_file, read_user_bytes
from ledger.store.home import Home
from transport.hosts.documents import Document, check_syntax, with_additions
from transport.hosts.entries import Invocation, filled, hook_line, hook_words, stdio_entry
from transport.hosts.known import (
    HOOK,
    HOOK_TIMEOUT_S,
    HOSTS,
    PLUGIN,
    SERVER,
    Addition,
    HostSettings,
    Role,
)

MAX_SETTINGS_BYTES = 64 << 20
# `disconnect` finds our additions by their shape, which no setting changes.
ANY_INVOCATION = Invocation("term-mcp", {"APPROVAL_MODE": "confirm"}, workspace="/")


class Rewrite(Struct, frozen=True):
    """None stands for no file."""

    path: Path
    before: str | None
    after: str | None


class _EarlierText(Struct, frozen=True):
    text: str | None
    # The digest of the text that `connect` left; empty if that holds later changes of the user's.
    connected: str
    # The folders that were made for the file, innermost first.
    folders: tuple[str, ...] = ()


class HostFiles:
    """One user's settings of one host."""

    def __init__(self, name: str, home: Path, environ: Mapping[str, str] = os.environ) -> None:
        self._name, self._home = name, Home(home)
        self._files = own_files(name, environ)
        # The host may have been connected with another TERM_MCP_HOME than is in force now.
        homes = (*_homes_named_in(name, self._files), home)
        records = (_record_of(name, each) for each in homes)
        self._record = next(filter(os.path.exists, records), _record_of(name, home))
        # A file that `connect` changed stays the one, even if another now goes before it.
        known = _read_record(self._record)
        self._files = {
            next((p for p in HOSTS[name].paths_of(file, environ) if str(p) in known), path): file
            for path, file in self._files.items()
        }

    def to_connect(self, invocation: Invocation) -> list[Rewrite]:
        rewrites = []
        for path, file, additions in with_additions_for(self._name, self._files, invocation):
            before = read_settings(path)
            after = _connected_text(self._name, path, file, before, additions, invocation)
            if not file.plugin:
                check_syntax(path, before, HOSTS[self._name].title, file.tolerates)
            if after != before and (file.plugin or additions):
                rewrites.append(Rewrite(path, before, after))
        self._check_unshared(rewrites)
        return _writable(rewrites)

    def to_disconnect(self) -> list[Rewrite]:
        originals, rewrites = self._originals(), []
        for path, file, additions in with_additions_for(self._name, self._files, ANY_INVOCATION):
            if not (file.plugin or additions) or (text := read_settings(path)) is None:
                continue
            original = originals.get(str(path))
            if originals and not original:
                # `connect` left this file alone, so what it holds is the user's own.
                continue
            if file.plugin:
                rewrites.append(Rewrite(path, text, None))
            elif original and original.connected == _digest(text) and not _is_moved(path, original):
                rewrites.append(Rewrite(path, text, original.text))
            else:
                earlier = original.text if original else None
                rewrites.append(Rewrite(path, text, _without(path, file, text, additions, earlier)))
        if not originals and not _is_connected(self._name, self._files):
            return []
        if not originals:
            self._check_unshared(rewrites)
        # A settings file stops naming the plugin before that goes.
        return _writable([each for each in reversed(rewrites) if each.after != each.before])

    def connect(self, rewrites: Sequence[Rewrite]) -> None:
        """The earlier texts are on disk first, so `disconnect` can take back a half-done change."""
        was_connected = _is_connected(self._name, self._files)
        # The user may have taken out the hooks and left the server's entry.
        originals = {
            path: earlier
            for path, earlier in self._originals().items()
            if was_connected or _holds(self._name, {Path(path): self._files[Path(path)]}, "server")
        }
        # Where the record is lost, or stayed on another machine, the text holds our additions.
        lost_record = was_connected and not originals and HOSTS[self._name].hooks
        for rewrite in () if lost_record else rewrites:
            missing = tuple(str(f) for f in rewrite.path.parents if not os.path.lexists(f))
            first = originals.get(str(rewrite.path))
            is_untouched = first is None or first.connected == _digest(rewrite.before)
            originals[str(rewrite.path)] = _EarlierText(
                first.text if first else rewrite.before,
                _digest(rewrite.after) if is_untouched else "",
                first.folders if first else missing,
            )
        self._home.create()
        record = _record_of(self._name, self._home.path)
        self._keep(record, originals)
        if os.path.realpath(record) != os.path.realpath(self._record):
            self._keep(self._record, {})
        for rewrite in rewrites:
            _write(rewrite)

    def disconnect(self, rewrites: Sequence[Rewrite]) -> None:
        for rewrite in rewrites:
            _write(rewrite)
        made = {folder for each in self._originals().values() for folder in each.folders}
        for folder in sorted(made, reverse=True):
            # One that the host has used since is not empty, and stays.
            with suppress(OSError):
                os.rmdir(folder)
        self._keep(self._record, {})

    def _originals(self) -> dict[str, _EarlierText]:
        known = _read_record(self._record).items()
        return {path: earlier for path, earlier in known if Path(path) in self._files}

    def _keep(self, record: Path, originals: dict[str, _EarlierText]) -> None:
        """Replace this profile's part of the record."""
        known = _read_record(record).items()
        kept = {path: earlier for path, earlier in known if Path(path) not in self._files}
        if not (kept := kept | originals):
            record.unlink(missing_ok=True)
            return
        record.parent.mkdir(exist_ok=True)
        with atomic_file(record) as file:
            file.write(msgspec.json.encode(kept))

    def _check_unshared(self, rewrites: list[Rewrite]) -> None:
        """Each host needs its own entry and hook under the same key, so one would undo another."""
        changed = {os.path.realpath(rewrite.path): rewrite.path for rewrite in rewrites}
        for other in HOSTS.keys() - {self._name}:
            for path in _read_record(_record_of(other, self._home.path)):
                if shared := changed.get(os.path.realpath(path)):
                    raise BadInput(
                        f"{HOSTS[other].title} is connected through {path}, which is the same file "
                        f"as {shared}. Nothing was changed. Give each host a file of its own."
                    )


def _record_of(name: str, home: Path) -> Path:
    return home / "hosts" / f"{name}.json"


def _read_record(record: Path) -> dict[str, _EarlierText]:
    try:
        return msgspec.json.decode(record.read_bytes(), type=dict[str, _EarlierText])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


def _homes_named_in(name: str, places: Mapping[Path, HostSettings]) -> Iterator[Path]:
    for path, _, additions in with_additions_for(name, places, ANY_INVOCATION):
        for addition in (each for each in additions if each.role == "server"):
            document = Document(path, read_settings(path))
            if place := document.find(addition):
                yield from map(Path, _texts_under("TERM_MCP_HOME", document.found_at(place)))


def _texts_under(key: str, value: object) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get(key), str):
        yield value[key]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_under(key, item)


def _is_moved(path: Path, original: _EarlierText) -> bool:
    """A file that `connect` made, and that is now a link, is the user's to keep."""
    return original.text is None and path.is_symlink()


def own_files(name: str, environ: Mapping[str, str]) -> dict[Path, HostSettings]:
    return {HOSTS[name].path_of(file, environ): file for file in HOSTS[name].files}


def managed_files(name: str) -> dict[Path, HostSettings]:
    return {Path(file.names[0]): file for file in HOSTS[name].managed}


def managed_texts(name: str, invocation: Invocation) -> dict[str, str]:
    """The files that an administrator deploys, by path."""
    if not (places := managed_files(name)):
        raise BadInput(
            f"{HOSTS[name].title} has no managed settings. Each user runs `term-mcp connect`."
        )
    return {
        str(path): _connected_text(name, path, file, None, additions, invocation)
        for path, file, additions in with_additions_for(name, places, invocation)
    }


def with_additions_for(
    name: str, places: Mapping[Path, HostSettings], invocation: Invocation
) -> Iterator[tuple[Path, HostSettings, list[Addition]]]:
    host = HOSTS[name]
    values: dict[str, object] = {SERVER: {**stdio_entry(name, invocation), **host.allowed}}
    if host.hooks:
        values[HOOK] = hook_line(name, invocation)
    values[PLUGIN] = next((path.as_uri() for path, file in places.items() if file.plugin), "")
    for path, file in places.items():
        yield path, file, [filled(addition, values) for addition in file.additions]


def _is_connected(name: str, places: Mapping[Path, HostSettings]) -> bool:
    """Whether `connect` wrote any of these files. The user may have set the shell's switch."""
    return _holds(name, places, "hooks" if HOSTS[name].hooks else "server")


def _holds(name: str, places: Mapping[Path, HostSettings], role: Role) -> bool:
    return any(
        Document(path, read_settings(path)).find(addition)
        for path, _, additions in with_additions_for(name, places, ANY_INVOCATION)
        for addition in additions
        if addition.role == role
    )


def read_settings(path: Path) -> str | None:
    """With its line ends and byte order mark."""
    if not os.path.exists(path):
        return None
    try:
        return read_user_bytes(path, "settings file", MAX_SETTINGS_BYTES).decode()
    except UnicodeDecodeError:
        raise BadInput(
            f"{path} is not UTF-8 text. Nothing was changed. Save it as UTF-8."
        ) from None


def _connected_text(
    name: str,
    path: Path,
    file: HostSettings,
    text: str | None,
    additions: list[Addition],
    invocation: Invocation,
) -> str:
    if file.plugin is None:
        return with_additions(path, text if text and text.strip() else file.start, additions)
    scripts = files("transport.hosts") / "plugins"
    return "\n".join(
        [
            f"// Written by `term-mcp connect {name}`, and removed by `disconnect`.",
            f"const HOOK = {json.dumps(hook_words(name, invocation))};",
            f"const TIMEOUT_MS = {HOOK_TIMEOUT_S * 1000};",
            *((scripts / script).read_text("utf-8") for script in ("ask.mjs", file.plugin)),
        ]
    )


def _without(
    path: Path, file: HostSettings, text: str, additions: list[Addition], earlier: str | None
) -> str | None:
    document, original = Document(path, text), Document(path, earlier)
    for addition in additions:
        document.take_back(addition, original)
    is_new = document.text.strip() in (Document(path, file.start).text.strip(), "[]")
    return None if earlier is None and is_new and not path.is_symlink() else document.text


def _writable(rewrites: list[Rewrite]) -> list[Rewrite]:
    for rewrite in rewrites:
        real = Path(os.path.realpath(rewrite.path))
        folder = next(filter(os.path.exists, real.parents))
        if not all(os.access(path, os.W_OK) for path in filter(os.path.exists, (real, folder))):
            raise BadInput(
                f"{real} cannot be written. Nothing was changed. Fix its permissions, or add what "
                "`term-mcp config` prints wherever that file is made."
            )
    return rewrites


def _write(rewrite: Rewrite) -> None:
    """Through a link, as those who keep their settings in a repository need."""
    path = Path(os.path.realpath(rewrite.path))
    if rewrite.after is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    data, status = rewrite.after.encode(), None if rewrite.before is None else path.stat()
    if status is None or status.st_nlink == 1:
        try:
            _replace(path, data, status)
            return
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
    # A file that has a second name, or is mounted into a container, can only be written in place.
    path.write_bytes(data)


def _replace(path: Path, data: bytes, status: os.stat_result | None) -> None:
    with atomic_file(path) as file:
        if status:
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
            with suppress(PermissionError):
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
        file.write(data)


def _digest(text: str | None) -> str:
    return blake3((text or "").encode()).hexdigest()
