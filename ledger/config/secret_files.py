"""Which files are secret. Policy, the sandbox and redaction all go by these names."""

import os
import re
import stat
from fnmatch import translate

ENV_FILES = (
    *(".env", ".env[-._0-9]*", ".envrc*", ".flaskenv", ".dev.vars*", "*.env.local"),
    # Not `:!.env` or `:(exclude).env`, with which git is told to leave the file out.
    "*[!)!^].env",
)
SECRET_FILES = (
    *ENV_FILES,
    *(".netrc", "_netrc", ".pgpass", ".pypirc", ".git-credentials", ".aws/credentials"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*"),
    *("*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore"),
    *("*key.pem", "*private*.pem"),
)
TEMPLATE_ENDINGS = ("example", "sample", "template", "dist", "defaults", "schema")
KEY_HEADER = rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----"
MAX_KEY_FILE_BYTES = 64 * 1024

_TEMPLATE = "|".join(TEMPLATE_ENDINGS)
_NOT_SECRET = re.compile(
    rf"[-._](?:{_TEMPLATE})$|(?:^|[-._])(?:{_TEMPLATE})\.env$|^id_.*\.(?:pub|md|py|go|rs|[jt]s|sh)$"
)
# What editors, file managers and people add to the name of a copy.
_COPY_WORDS = ("bak", "backup", "old", "orig", "save", "copy", "swp", "swo", "tmp", "txt")
_COPY_ENDS = (*_COPY_WORDS, *"~#)0123456789")
_COPY = re.compile(rf"(?:[-._ ]+(?:{'|'.join(_COPY_WORDS)}|\d+|\(\d+\)|~\d+~)|[~#])$")
_KEY_FILE_START = rb"(?:\xef\xbb\xbf)?\s*(?:PuTTY-User-Key-File|%s)" % KEY_HEADER


class SecretFiles:
    def __init__(self, operators: tuple[str, ...]) -> None:
        self._built_in = _Patterns(SECRET_FILES)
        self._operators = _Patterns(operators) if operators else None

    def has(self, path: str) -> bool:
        """Case is ignored, as macOS ignores it."""
        paths = _with_originals(path.lower())
        if self._operators and any(map(self._operators, paths)):
            return True
        return any(map(self._built_in, paths)) and not _is_exempt(paths)


class _Patterns:
    """Matches lower-case paths: a pattern fits the last names, and `folder/` all that is below."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        names = [translate(p.lower()) for p in patterns if "/" not in p]
        paths = [
            translate("*/" + p.lower().removeprefix("./").lstrip("/") + "*" * p.endswith("/"))
            for p in patterns
            if "/" in p
        ]
        self._name = re.compile("|".join(names) or "(?!)").match
        self._path = re.compile("|".join(paths) or "(?!)").match

    def __call__(self, path: str) -> bool:
        return bool(self._name(path[path.rfind("/") + 1 :]) or self._path("/" + path))


_ENV_PATTERNS = _Patterns(ENV_FILES)


def is_env_file(name: str) -> bool:
    names = _with_originals(name.lower())
    return any(map(_ENV_PATTERNS, names)) and not _is_exempt(names)


def is_private_key(path: str) -> bool:
    """Whether the file starts as a private key does, whatever its name."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_KEY_FILE_BYTES:
            return False
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return re.match(_KEY_FILE_START, file.read(128) or b"") is not None
    except (OSError, ValueError):
        return False


def _with_originals(path: str) -> list[str]:
    """The path, and each that it may be a copy of: `.env` for `.env.bak~` and for `#.env#`."""
    paths = [path]
    while path.endswith(_COPY_ENDS):
        folder, slash, name = path.rpartition("/")
        if not (ending := _COPY.search(name, max(1, len(name) - 20))):
            break
        # Emacs and Vim also put a character in front.
        front = {"#": "#", ".swp": ".", ".swo": "."}.get(ending[0], "")
        paths.append(path := folder + slash + name[: ending.start()])
        if front and name.startswith(front):
            paths.append(folder + slash + name[1 : ending.start()])
    return paths


def _is_exempt(paths: list[str]) -> bool:
    return any(_NOT_SECRET.search(path.rpartition("/")[2]) for path in paths)
