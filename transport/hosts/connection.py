"""Works out what `connect` and `disconnect` change in a host's files, and writes it.

`connect` keeps each file's earlier text in TERM_MCP_HOME. A file that nobody has changed since gets
that text back. From any other, `disconnect` takes out our additions one by one, and the earlier
text tells it what they replaced.
"""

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
from transport.hosts.documents import Document, with_additions
from transport.hosts.entries import Invocation, filled, hook_line, hook_words, stdio_entry
from transport.hosts.known import (
    HOOK,
    HOOK_TIMEOUT_S,
    HOSTS,
    PLUGIN,
    SERVER,
    Addition,
    HostSettings,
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
        self._record = home / "hosts" / f"{name}.json"

    def to_connect(self, invocation: Invocation) -> list[Rewrite]:
        rewrites = []
        for path, file, additions in with_additions_for(self._name, self._files, invocation):
            before = read_settings(path)
            after = _connected_text(self._name, path, file, before, additions, invocation)
            if after != before and (file.plugin or additions):
                rewrites.append(Rewrite(path, before, after))
        return _writable(rewrites)

    def to_disconnect(self) -> list[Rewrite]:
        originals, rewrites = self._originals(), []
        for path, file, additions in with_additions_for(self._name, self._files, ANY_INVOCATION):
            if not (file.plugin or additions) or (text := read_settings(path)) is None:
                continue
            original = originals.get(str(path))
            if file.plugin:
                rewrites.append(Rewrite(path, text, None))
            elif original and original.connected == _digest(text):
                rewrites.append(Rewrite(path, text, original.text))
            else:
                earlier = original.text if original else None
                rewrites.append(Rewrite(path, text, _without(path, file, text, additions, earlier)))
        if not originals and not is_ours(self._name, self._files):
            return []
        # A settings file stops naming the plugin before that goes.
        return _writable([each for each in reversed(rewrites) if each.after != each.before])

    def connect(self, rewrites: Sequence[Rewrite]) -> None:
        """The earlier texts are on disk first, so `disconnect` can take back a half-done change."""
        originals = self._originals() if is_ours(self._name, self._files) else {}
        for rewrite in rewrites:
            missing = tuple(str(f) for f in rewrite.path.parents if not os.path.lexists(f))
            first = originals.get(str(rewrite.path))
            is_untouched = first is None or first.connected == _digest(rewrite.before)
            originals[str(rewrite.path)] = _EarlierText(
                first.text if first else rewrite.before,
                _digest(rewrite.after) if is_untouched else "",
                first.folders if first else missing,
            )
        self._home.create()
        self._record.parent.mkdir(exist_ok=True)
        with atomic_file(self._record) as record:
            record.write(msgspec.json.encode(originals))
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
        self._record.unlink(missing_ok=True)

    def _originals(self) -> dict[str, _EarlierText]:
        try:
            return msgspec.json.decode(self._record.read_bytes(), type=dict[str, _EarlierText])
        except (FileNotFoundError, msgspec.DecodeError):
            return {}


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


def is_ours(name: str, places: Mapping[Path, HostSettings]) -> bool:
    """Whether `connect` wrote any of these files. The user may have set the shell's switch."""
    role = "hooks" if HOSTS[name].hooks else "server"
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
    with atomic_file(path) as file:
        if rewrite.before is not None:
            status = path.stat()
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
            with suppress(PermissionError):
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
        file.write(rewrite.after.encode())


def _digest(text: str | None) -> str:
    return blake3((text or "").encode()).hexdigest()
