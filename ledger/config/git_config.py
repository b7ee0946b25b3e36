"""Asking git, outside the sandbox, what its configuration files say."""

import os
import stat
from pathlib import Path

GIT_SECONDS = 10
MAX_CONFIG_BYTES = 1 << 20
_USER_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL")

# A key, with its section and name in lower case, and its value. A bare key has no value.
Setting = tuple[str, str | None]


def ask_git(folder: Path | str, search_path: str, *arguments: str, stdin: bytes = b"") -> list[str]:
    """The NUL-ended items that git prints. The repository gets no way to start a program."""
    import subprocess

    environment = {name: os.environ[name] for name in _USER_VARIABLES if name in os.environ}
    try:
        done = subprocess.run(
            ["git", "--no-pager", "-c", "core.fsmonitor=false", *arguments],
            cwd=folder,
            env={**environment, "PATH": search_path, "GIT_ALLOW_PROTOCOL": ""},
            input=stdin,
            capture_output=True,
            timeout=GIT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return os.fsdecode(done.stdout).split("\0")[:-1]


def read_config(path: str, *, follow: bool = True) -> bytes:
    """Empty unless it is a file that can be read. A pipe in its place must not block us."""
    flags = os.O_RDONLY | os.O_NONBLOCK | (0 if follow else os.O_NOFOLLOW)
    try:
        with open(os.open(path, flags), "rb") as file:
            is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            return file.read(MAX_CONFIG_BYTES) if is_file else b""
    except OSError:
        return b""


def parse_config(text: bytes, search_path: str) -> list[Setting]:
    """The settings of one file, in order, without those of the files that it includes."""
    query = ("config", "-z", "--file", "-", "--no-includes", "--list")
    return as_settings(ask_git("/", search_path, *query, stdin=text)) if text else []


def as_settings(items: list[str]) -> list[Setting]:
    parts = (item.partition("\n") for item in items)
    return [(key, value if has_value else None) for key, has_value, value in parts]


def config_text(settings: list[Setting]) -> bytes:
    lines = []
    for key, value in settings:
        section, _, rest = key.partition(".")
        subsection, has_subsection, name = rest.rpartition(".")
        lines.append(f"[{section} {_quoted(subsection)}]" if has_subsection else f"[{section}]")
        lines.append(f"\t{name}" if value is None else f"\t{name} = {_quoted(value)}")
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def user_config_files() -> list[str]:
    """Where git looks for the system's and the user's settings."""
    home = os.path.expanduser("~")
    own = [f"{os.environ.get('XDG_CONFIG_HOME') or home + '/.config'}/git/config"]
    named = os.environ.get("GIT_CONFIG_GLOBAL")
    return [
        "/etc/gitconfig",
        *([os.path.abspath(named)] if named else [*own, f"{home}/.gitconfig"]),
    ]
