"""Finds the secret values that the environment and a workspace's env files hold."""

import io
import json
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from urllib.parse import unquote

from ledger.config.secret_files import is_env_file
from ledger.config.source_tree import is_likely_source, source_folders
from ledger.files import Stamp, file_stamp
from ledger.redaction.ends import looks_random
from ledger.redaction.rules import PORT, is_placeholder

MIN_SECRET_LENGTH = 8
MAX_ENV_FILES = 32
MAX_ENV_FILE_BYTES = 256 * 1024
MAX_FOLDERS = 64
MAX_FOLDER_DEPTH = 2
MAX_ROOT_ENTRIES = 4096
MAX_SUBFOLDER_ENTRIES = 256
SUBFOLDER_CHECK_INTERVAL_S = 1.0
# File times advance in ticks, so a second write this soon after a first can leave no trace.
TIMESTAMP_TICK_NS = 10_000_000

_SECRET_NAME = re.compile(
    r"SECRET|TOKEN(?!S|IZ)|PASSW(?:OR)?D|PASSPHRASE|CREDENTIAL|(?:API|ACCESS|PRIVATE)_?KEY"
    r"|(?:^|_)(?:KEY|PASS|PWD|AUTH|PAT|SALT)$"
)
_ABOUT_A_SECRET = re.compile(
    r"PUBLIC_?KEY|PUBLISHABLE|_(?:FILE|PATH|DIR|URL|URI|ENDPOINT|HOST|NAME|USER|TYPE|HEADER"
    r"|HELPER|STORE|ALGORITHM|TTL|EXPIRY|LENGTH)$"
)
_USER = rf"://(?!git@)[^\s:/\[]*:(?!{PORT})"
# A password is often pasted into a URL unescaped, so it may end at the first `@` or at the last.
_PASSWORDS = (
    r"://[^\s:/]*:([^\s/]+)@",
    _USER + r"((?:(?!://)[^\s@])+)@",
    _USER + r"((?:(?!://|\?\w+=)\S)+)(?<!/)@",
    r"^[\w.-]+:(\S+)@(?:tcp|unix)\(",
)
# One setting in a query, a connection string or a list of options.
_SETTING = (
    r"""(?im)(?:(pass(?:word|wd)?|pwd)|secret|token|key|sig|signature|[?&](?:auth|code)) ?= ?"""
    r"""["'{]?(.+?)(?=["'}]?(?:;|[&, ][\w.-]+=| -|$))"""
)
_URL_TOKEN = r"://([\w-]{20,})[:@]"
# Whoever has such a URL may use it: the key is in its path.
_KEY_IN_PATH = r"(?i)hook|hc-ping\.com|api\.telegram\.org|infura\.io|alchemy\.com|quiknode\.pro"
_TRIVIAL = re.compile(
    r"[A-Za-z][a-z]{0,14}|[A-Z]{1,15}|[\d.,: -]{1,11}|-----[A-Z0-9 ]+-----|(.)\1*"
    r"|(?:~|\.\.?)/.*|/[A-Z]?[a-z._-]+(?:/[\w .@-]*)*|[\w./-]+\.(?:json|pem|key|txt|p12|ya?ml)"
)
# One assignment as a shell, Compose, YAML, JSON or a comment may hold it. A quote may be left open.
_LOOSE_ASSIGNMENT = (
    r"""(?<![\w.-])(?:(?:setenv|set -[gx]+) +(\w+) +|([\w.-]+)["']?[ \t]*(?:[:?]?=|:)[ \t]*)"""
    r"""(?=["'`\u2018\u201c]([^"'`\u2019\u201d\r\n]{0,4096})|([^\s;#]{0,4096}))"""
)


def secret_values(variables: Iterable[tuple[str, str]]) -> Iterator[str]:
    """The values, or their lines, that are secret by name and too unusual to occur by chance."""
    for name, value in variables:
        candidates = list(_credentials_within(name, value))
        candidates += [unquote(credential) for credential in candidates]
        if _SECRET_NAME.search(name.upper()) and not _ABOUT_A_SECRET.search(name.upper()):
            candidates.append(value)
        for candidate in candidates:
            yield from filter(_is_distinctive, lines_of(candidate))


def _credentials_within(name: str, value: str) -> Iterator[str]:
    """The secret parts of a URL or a connection string, whose other parts are ordinary text."""
    if "@" in value:
        for pattern in _PASSWORDS:
            yield from re.findall(pattern, value)
        yield from filter(looks_random, re.findall(_URL_TOKEN, value))
    if "=" in value:
        for is_password, setting in re.findall(_SETTING, value):
            if is_password or looks_random(setting):
                yield setting
    if "://" in value and re.search(_KEY_IN_PATH, f"{name} {value}"):
        path = value.partition("://")[2].partition("/")[2]
        yield from filter(looks_random, re.findall(r"[\w-]{16,}", path))


def lines_of(value: str) -> list[str]:
    """Matching goes line by line. Stray bytes also part a value, so no match splits a character."""
    return [line.strip() for line in re.split("[\r\n\ufffd\ud800-\udfff]", value)]


def _is_distinctive(value: str) -> bool:
    if len(value) < MIN_SECRET_LENGTH or _TRIVIAL.fullmatch(value):
        return False
    # A generated password may start with any punctuation, as placeholders do.
    return bool(re.search(r"\d", value) and "${" not in value) or not is_placeholder(value.encode())


class EnvFiles:
    """The env files in a workspace's top folders, and a cheap way to notice a change to them."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._stamps: dict[str, Stamp] = {}
        self._subfolder_stamps: dict[str, Stamp] = {}
        self._subfolders_due_s = 0.0
        self._settled = False

    def changed(self) -> bool:
        if not self._settled or _any_differs(self._stamps):
            return True
        if (now_s := time.monotonic()) < self._subfolders_due_s:
            return False
        self._subfolders_due_s = now_s + SUBFOLDER_CHECK_INTERVAL_S
        return _any_differs(self._subfolder_stamps)

    def read_changed(self) -> list[str]:
        """The secret values in the files that have changed since the last call."""
        already_read = self._stamps if self._settled else {}
        started_ns = time.time_ns()
        self._subfolder_stamps = {}
        files = list(islice(self._find(), MAX_ENV_FILES))
        self._stamps = {path: file_stamp(path) for path in files}
        self._stamps[self._workspace] = self._subfolder_stamps.pop(self._workspace)
        stamps = (*self._stamps.values(), *self._subfolder_stamps.values())
        self._settled = not any(s and abs(started_ns - s[0]) < TIMESTAMP_TICK_NS for s in stamps)
        fresh = [path for path in files if already_read.get(path) != self._stamps[path]]
        return [value for path in fresh for value in secret_values(_variables(path))]

    def _find(self) -> Iterator[str]:
        for folder in islice(source_folders(self._workspace, is_likely_source), MAX_FOLDERS):
            if folder.depth > MAX_FOLDER_DEPTH:
                return
            self._subfolder_stamps[folder.path] = file_stamp(folder.path)
            # Asked for by name, so that no limit below can pass over the commonest one.
            if os.path.lexists(commonest := os.path.join(folder.path, ".env")):
                yield commonest
            files = folder.files(MAX_SUBFOLDER_ENTRIES if folder.depth else MAX_ROOT_ENTRIES)
            yield from (f.path for f in files if f.name != ".env" and is_env_file(f.name))


def _any_differs(stamps: dict[str, Stamp]) -> bool:
    return any(file_stamp(path) != stamp for path, stamp in stamps.items())


def _variables(path: str) -> list[tuple[str, str]]:
    """Whatever can be read. The file is the project's, so a fault in it must not stop us."""
    from dotenv.parser import parse_stream

    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return []
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(MAX_ENV_FILE_BYTES) or b""
    except OSError:
        return []
    text = data.decode(json.detect_encoding(data), "replace").replace("\0", "")
    bindings = parse_stream(io.StringIO(text))
    variables = [(each.key, each.value) for each in bindings if each.key and each.value]
    # Loaders disagree about where a value ends, so each reading counts.
    for match in re.finditer(_LOOSE_ASSIGNMENT, text):
        value = match[3] or match[4] or ""
        variables.append((match[1] or match[2], value.rstrip(",'\"")))
    return variables
