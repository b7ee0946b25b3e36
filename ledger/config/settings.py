"""Typed settings: flags beat the environment, then `--env-file`, then `.env` in TERM_MCP_HOME."""

import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from msgspec import Struct

from ledger.config.durations import parse_duration_ms
from ledger.errors import BadInput
from ledger.files import unreadable_file
from ledger.format.vocabulary import ApprovalChannel, Mode, NetworkLimit, SandboxChoice

if TYPE_CHECKING:
    from ledger.config.administrator import AdministratorPolicy

# No setting moves this.
ADMINISTRATOR_FILE = Path("/etc/term-mcp/policy.toml")
MIN_TOKEN_LENGTH = 32
READ_TIMEOUT, OTHER_TIMEOUT = 20, 600
MAX_SECONDS = 366 * 86_400
# In a settings file, these start from the file's folder. The current one is usually the workspace,
# whose own policy.toml must not become the operator's.
_BESIDE_THE_FILE = ("TERM_MCP_HOME", "POLICY_FILE", "AUDIT_LOG")
SECRET_NAMES = ("AUTH_TOKEN", "OPERATOR_TOKEN", "DEEPSEEK_API_KEY")


class Settings(Struct, frozen=True, kw_only=True):
    """One field for each setting, named as its variable in lower case. Times are in seconds."""

    workspace_root: Path
    term_mcp_home: Path
    policy_file: Path
    approval_mode: Mode = "inspect"
    # Any true value gives some network. Only True gives all of it.
    allow_network: bool | NetworkLimit = False
    sandbox: SandboxChoice = "auto"
    approval_channels: tuple[ApprovalChannel, ...] = ("cli", "console", "elicitation")
    approval_timeout: float = 900
    desktop_notifications: bool = True
    # None leaves it to the run's class.
    command_timeout: float | None = None
    max_command_timeout: float = 1800
    max_output_bytes: int = 1 << 20
    max_command_length: int = 100_000
    max_request_bytes: int = 1 << 20
    max_processes: int = 32
    # None leaves it to the run's class and the machine's size.
    max_memory_bytes: int | None = None
    max_tasks: int = 4096
    max_scratch_bytes: int = 4 << 30
    save_files: bool = True
    max_saved_file_bytes: int = 100 << 20
    max_saved_bytes: int = 5 << 30
    # These two are durations as they were typed.
    keep_saved: str = "14d"
    keep_output: str | None = None
    max_concurrent_sessions: int = 100
    session_timeout: float = 3600
    host: str = "127.0.0.1"
    port: int = 8000
    auth_token: str | None = None
    operator_token: str | None = None
    allowed_origins: tuple[str, ...] = ()
    rate_limit_per_minute: int = 1200
    trust_proxy: bool = False
    audit_log: Path | None = None
    log_level: str = "WARNING"
    deepseek_api_key: str | None = None
    deepseek_model: str = "deepseek-flash"
    deepseek_base_url: str = "https://api.deepseek.com"
    deepseek_timeout: float = 20
    deepseek_max_retries: int = 2
    deepseek_max_tokens: int = 1024
    # The rest are not variables. These files, which commands must not touch, gave the settings.
    env_files: tuple[Path, ...] = ()
    # False where the workspace is merely the current folder.
    names_workspace: bool = False
    # WORKSPACE_ROOT before its links were followed.
    workspace_name: str = ""
    administrator: "AdministratorPolicy | None" = None

    @property
    def network_limit(self) -> NetworkLimit | None:
        return None if isinstance(self.allow_network, bool) else self.allow_network

    @property
    def network_word(self) -> str:
        """For a status line."""
        return self.network_limit or ("on" if self.allow_network else "off")

    def default_timeout(self, *, is_read: bool) -> float:
        usual = READ_TIMEOUT if is_read else OTHER_TIMEOUT
        return self.command_timeout or min(usual, self.max_command_timeout)

    def secrets(self) -> tuple[str, ...]:
        return tuple(value for name in SECRET_NAMES if (value := getattr(self, name.lower())))

    def described(self) -> dict[str, str]:
        """Every setting as text, with a secret shown only as set or not."""
        values = {name: getattr(self, name.lower()) for name in PARSERS}
        return {
            name: "(set)" if value and name in SECRET_NAMES else _as_text(value)
            for name, value in values.items()
        }

    def __repr__(self) -> str:
        return f"Settings({self.described()})"


def _as_text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _resolved(path: str | Path) -> Path:
    try:
        return Path(os.path.realpath(path))
    except FileNotFoundError:
        raise BadInput("The current folder no longer exists. Change to one that does.") from None


def _path(text: str, start: Path = Path()) -> Path:
    """Neither a host's configuration nor a settings file passes through a shell."""
    # A folder that really has a `$` in its name is no variable, even if the rest is yet to be made.
    if (literal := re.match(r"/.*\$[^/]*", text, re.DOTALL)) and os.path.exists(literal[0]):
        return _resolved(text)
    path = os.path.expanduser(os.path.expandvars(text))
    unexpanded = re.search(r"^~[^/]*|\$\{[^/]*|(?<![^/])\$[A-Za-z_]\w*|^[\"']", path)
    if unexpanded and not os.path.exists(start / path):
        raise ValueError(f"Nothing here expands {unexpanded[0]}; write the path in full")
    return _resolved(start / path)


def _flag(text: str) -> bool:
    yes, no = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
    if text.lower() not in yes + no:
        raise ValueError("Use true or false")
    return text.lower() in yes


def _network(text: str) -> bool | str:
    if text.lower() in get_args(NetworkLimit):
        return text.lower()
    try:
        return _flag(text)
    except ValueError:
        raise ValueError("Use false, listed, ask or true") from None


def _one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for word in words:
            if word.lower() == text.lower():
                return word
        raise ValueError(f"Use one of {', '.join(words)}")

    return parse


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise ValueError(f"Use a whole number from {least} to {most}, in digits alone")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.001 <= seconds <= MAX_SECONDS:
        raise ValueError("Use a number of seconds above 0 and under a year, such as 20 or 0.5")
    return seconds


def _duration(text: str) -> str:
    if not parse_duration_ms(text):
        raise ValueError("Use a number and a unit, such as 12h, 14d or 8w")
    return text


def _list_of(parse: Callable[[str], str]) -> Callable[[str], tuple[str, ...]]:
    def parse_all(text: str) -> tuple[str, ...]:
        items = tuple(parse(item) for item in text.replace(",", " ").split())
        if not items:
            raise ValueError("List at least one value, with commas between them")
        return items

    return parse_all


def _token(text: str) -> str:
    if len(text) < MIN_TOKEN_LENGTH or not (text.isascii() and text.isprintable()) or " " in text:
        raise ValueError(
            f"Use at least {MIN_TOKEN_LENGTH} ASCII characters without spaces; "
            "`term-mcp token` makes one"
        )
    return text


def _url(text: str) -> str:
    scheme, _, rest = text.partition("://")
    if scheme.lower() not in ("http", "https") or not rest.strip("/"):
        raise ValueError("Use a URL that starts with http:// or https://")
    return text.rstrip("/")


def _origin(text: str) -> str:
    if "*" in text or _url(text).count("/") != 2:
        raise ValueError("Use exact origins, such as https://example.com, with no wildcard or path")
    return _url(text).lower()


PARSERS: dict[str, Callable[[str], Any]] = {
    "WORKSPACE_ROOT": _path,
    "APPROVAL_MODE": _one_of(*get_args(Mode)),
    "ALLOW_NETWORK": _network,
    "TERM_MCP_HOME": _path,
    "POLICY_FILE": _path,
    "SANDBOX": _one_of(*get_args(SandboxChoice)),
    "APPROVAL_CHANNELS": _list_of(_one_of(*get_args(ApprovalChannel))),
    "APPROVAL_TIMEOUT": _seconds,
    "DESKTOP_NOTIFICATIONS": _flag,
    "COMMAND_TIMEOUT": _seconds,
    "MAX_COMMAND_TIMEOUT": _seconds,
    "MAX_OUTPUT_BYTES": _whole(64, 1 << 28),
    "MAX_COMMAND_LENGTH": _whole(1, 1 << 24),
    "MAX_REQUEST_BYTES": _whole(1024, 1 << 28),
    "MAX_PROCESSES": _whole(1, 4096),
    "MAX_MEMORY_BYTES": _whole(1 << 24, 1 << 50),
    "MAX_TASKS": _whole(16, 1 << 20),
    "MAX_SCRATCH_BYTES": _whole(1 << 20, 1 << 50),
    "SAVE_FILES": _flag,
    # SQLite holds no value of a gigabyte.
    "MAX_SAVED_FILE_BYTES": _whole(0, 900 << 20),
    "MAX_SAVED_BYTES": _whole(1, 1 << 50),
    "KEEP_SAVED": _duration,
    "KEEP_OUTPUT": _duration,
    "MAX_CONCURRENT_SESSIONS": _whole(1, 1_000_000),
    "SESSION_TIMEOUT": _seconds,
    "HOST": str,
    "PORT": _whole(0, 65_535),
    "AUTH_TOKEN": _token,
    "OPERATOR_TOKEN": _token,
    "ALLOWED_ORIGINS": _list_of(_origin),
    "RATE_LIMIT_PER_MINUTE": _whole(1, 1_000_000_000),
    "TRUST_PROXY": _flag,
    "AUDIT_LOG": _path,
    "LOG_LEVEL": _one_of("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"),
    "DEEPSEEK_API_KEY": str,
    "DEEPSEEK_MODEL": str,
    "DEEPSEEK_BASE_URL": _url,
    "DEEPSEEK_TIMEOUT": _seconds,
    "DEEPSEEK_MAX_RETRIES": _whole(0, 10),
    "DEEPSEEK_MAX_TOKENS": _whole(1, 384_000),
}


def load_settings(
    flags: Mapping[str, object] | None = None,
    *,
    env_file: Path | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Read the settings. `flags` is keyed by variable name; None and "" mean not given."""
    values: dict[str, Any] = {}
    _add_missing(values, flags or {}, "on the command line")
    _add_missing(values, environ, "in the environment")
    env_files: tuple[Path, ...] = ()
    if env_file is not None:
        env_file = Path(os.path.expanduser(env_file))
        env_files = (_resolved(env_file),)
        _add_missing(values, _read(env_file), f"in {env_file}", env_file.parent)
    home = values.get("term_mcp_home") or _default_home()
    if os.path.exists(own_file := home / ".env"):
        env_files += (own_file,)
        _add_missing(values, _read(own_file), f"in {own_file}", home)
    if values.setdefault("term_mcp_home", home) != home:
        raise BadInput(
            f"{own_file} cannot move TERM_MCP_HOME, which is where it is looked for. Set that in "
            "the environment, or in a file that --env-file names."
        )
    values["names_workspace"] = "workspace_root" in values and (
        bool(flags and flags.get("WORKSPACE_ROOT")) or environ.get("WORKSPACE_ROOT") != "."
    )
    if "workspace_root" not in values:
        values["workspace_root"] = _resolved(".")
    values.setdefault("policy_file", home / "policy.toml")
    if "command_timeout" in values:
        values.setdefault("max_command_timeout", values["command_timeout"])
    settings = Settings(**values, env_files=env_files)
    _check_together(settings)
    return _within_administrators_policy(settings)


def check_workspace(settings: Settings) -> None:
    """Refuse a workspace in which commands cannot safely run. Reading the ledger needs none."""
    workspace, home = settings.workspace_root, settings.term_mcp_home
    if not workspace.is_dir():
        raise BadInput(f"The workspace {workspace} is not a folder. Set WORKSPACE_ROOT to one.")
    if home.is_relative_to(workspace) or workspace.is_relative_to(home):
        raise BadInput(
            f"The workspace {workspace} overlaps TERM_MCP_HOME ({home}), so commands could reach "
            "the ledger and its keys. Run this in a project's folder, set WORKSPACE_ROOT to one, "
            "or move TERM_MCP_HOME."
        )


def _within_administrators_policy(settings: Settings) -> Settings:
    """A policy that is there but cannot be read stops everything."""
    try:
        os.lstat(ADMINISTRATOR_FILE)
    except FileNotFoundError:
        return settings
    except OSError as error:
        raise unreadable_file("administrator's policy", ADMINISTRATOR_FILE, error) from error
    from ledger.config.administrator import read_administrator_policy

    return read_administrator_policy(ADMINISTRATOR_FILE).limit_settings(settings)


def _add_missing(
    values: dict[str, Any], source: Mapping[str, object], where: str, folder: Path = Path()
) -> None:
    for name, parse in PARSERS.items():
        given = source.get(name)
        text = "" if given is None else str(given).strip()
        if not text or name.lower() in values:
            continue
        try:
            values[name.lower()] = _path(text, folder) if name in _BESIDE_THE_FILE else parse(text)
        except ValueError as error:
            shown = name if name in SECRET_NAMES else f"{name}={text[:80]!r}"
            raise BadInput(f"{shown} {where} is not valid. {error}.") from None
        if name == "WORKSPACE_ROOT":
            values["workspace_name"] = os.path.expanduser(os.path.expandvars(text))


def _read(path: Path) -> dict[str, str]:
    from ledger.config.env_file import read_settings_file

    return read_settings_file(path, known=PARSERS.keys())


def _default_home() -> Path:
    from platformdirs import user_state_dir

    return _resolved(user_state_dir("term-mcp"))


def _check_together(settings: Settings) -> None:
    if (settings.command_timeout or 0) > settings.max_command_timeout:
        raise BadInput(
            "COMMAND_TIMEOUT is above MAX_COMMAND_TIMEOUT. Lower it, or raise the limit."
        )
    if settings.auth_token and settings.auth_token == settings.operator_token:
        raise BadInput(
            "AUTH_TOKEN equals OPERATOR_TOKEN, so an agent could approve its own commands. "
            "Make a second one with `term-mcp token`."
        )
