"""Telling a sandbox's denial from a command's own failure, by what the command printed."""

import os
import re
from collections.abc import Callable

from msgspec import Struct

from ledger.config.settings import Settings
from ledger.files import within
from ledger.sandbox.spec import SandboxSpec
from ledger.text import visible

_TAIL_CHARACTERS = 16_000
_WORDS_A_LINE = 40
# For an address that has no route, curl uses the same words as for a port that refuses.
_NO_ROUTE = r"network is unreachable|failed to connect to (?!localhost|127\.|::1|0\.0\.0\.0)"
_NO_NETWORK = (
    rf"{_NO_ROUTE}|(?-i:ENETUNREACH|EAI_AGAIN|ENOTFOUND)"
    # Bundlers and package managers also "could not resolve" a module or a version.
    r"|could(?:n't| not) resolve (?:host|hostname|proxy)"
    r"|failure in name resolution|name or service not known|nodename nor servname"
    r"|failed to lookup address|dns error|dial (?:tcp|udp)|failed to establish a new connection"
)
_LOCAL_REFUSAL = r"connection refused|(?-i:ECONNREFUSED)|could(?:n't| not) connect to server"
_DENIED = (
    r"read-only file system|permission denied|operation not permitted|resource busy"
    r"|(?-i:EROFS|EACCES|EPERM|EBUSY)"
)
_SOCKET_CALL = r"\w*socket\w*|listen|connect|bind"
_MISSING = r"no such file|(?-i:ENOENT)|not found|cannot open|can't open"
_PATH = r"""(?<![\w/:.~-])(?:/|\.{0,2}[\w@+-]|\.\./)[^\s'"`‘’:,;()\[\]]{0,1000}"""  # noqa: RUF001
_OTHER_OWNER = (
    "In the sandbox, root has no power over files that another user owns. Run term-mcp as the "
    "owner of the workspace."
)


class Explainer(Struct, frozen=True, kw_only=True):
    settings: Settings
    protected: tuple[str, ...]
    # Whether a command without the network still has a loopback to itself.
    own_loopback: bool

    def explain(self, stderr: str, describe: Callable[[], SandboxSpec]) -> str | None:
        text = stderr[-_TAIL_CHARACTERS:].replace("\0", "")
        if not _says("|".join((_NO_NETWORK, _LOCAL_REFUSAL, _DENIED, _MISSING)), text):
            return None
        description = describe()
        for line in reversed(text.splitlines()):
            denied = _says(_DENIED, line)
            if denied or _says(_MISSING, line):
                for word in re.findall(_PATH, _without_program(line))[: -_WORDS_A_LINE - 1 : -1]:
                    path = os.path.normpath(os.path.join(description.workspace, word.rstrip(".")))
                    if cause := self._path_cause(path, description, denied):
                        return cause
        if not description.network and (cause := self._network_cause(text)):
            return cause
        if _says("read-only file system|(?-i:EROFS)", text):
            return f"The sandbox denied a write. {_what_is_writable(description)}"
        return None

    def _network_cause(self, text: str) -> str | None:
        fix = "The operator can set ALLOW_NETWORK to listed, ask or true."
        if self.settings.allow_network:
            fix = "Only commands that the policy classes as network get it."
        if self.own_loopback and _says(_LOCAL_REFUSAL, text) and not _says(_NO_ROUTE, text):
            return (
                "Commands have a private loopback, where nothing listened on that port. For a "
                "service of this machine, the operator can set ALLOW_NETWORK=listed and add "
                "localhost:PORT to `allowed_hosts`."
            )
        if _says(_NO_NETWORK, text) and self.settings.network_limit:
            return (
                "The only way out of the sandbox is the proxy that HTTPS_PROXY names. A program "
                "that ignores it, such as ssh, has no network and no DNS."
            )
        if _says(_NO_NETWORK, text):
            return f"The sandbox gave this command no network. {fix}"
        if not self.own_loopback and _says(_DENIED, text) and _says(_SOCKET_CALL, text):
            return f"The sandbox gave this command no network, loopback included. {fix}"
        return None

    def _path_cause(self, path: str, description: SandboxSpec, denied: bool) -> str | None:
        shown, settings = visible(path), self.settings
        hidden = (settings.term_mcp_home, *settings.env_files, *description.hidden)
        if path in ("/", "//") or any(within(path, own) for own in ("/proc", "/dev")):
            return None
        if any(within(path, str(secret)) for secret in hidden):
            return f"The sandbox hides {shown}, which holds secrets. No setting opens it."
        guarded = (*self.protected, *description.protected)
        if denied and any(within(path, str(each)) for each in guarded):
            return (
                f"The sandbox keeps {shown} read-only, because it could make code run outside the "
                "sandbox. No setting opens it: ask the user to make this change."
            )
        if any(within(path, own) for own in (description.workspace, *description.writable)):
            return _OTHER_OWNER if denied and _owned_by_another(path) else None
        readable = any(within(path, each) for each in (*description.readable, *description.links))
        if not readable and os.path.exists(path) and not within(description.workspace, path):
            return (
                f"The sandbox denied access to {shown}, which is outside the workspace. The "
                f"operator can add it to `readable` in {settings.policy_file}."
            )
        if denied and os.access(_nearest_existing(path), os.W_OK):
            return f"The sandbox denied a write to {shown}. {_what_is_writable(description)}"
        return None


def _says(pattern: str, text: str) -> bool:
    """As whole words: `ENOTFOUND` is also in `ModuleNotFoundError`, and `EPERM` in `filePerms`."""
    return re.search(rf"\b(?:{pattern})\b", text, re.IGNORECASE) is not None


def _without_program(line: str) -> str:
    program, _, rest = line.partition(": ")
    return rest if os.path.isfile(program) and os.access(program, os.X_OK) else line


def _nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _owned_by_another(path: str) -> bool:
    return os.geteuid() == 0 and os.stat(_nearest_existing(path)).st_uid != 0


def _what_is_writable(description: SandboxSpec) -> str:
    if not description.writes:
        return "The policy classed this command as a read, so it can write only to $TMPDIR."
    return (
        "Commands can write only to the workspace, $TMPDIR and their private $HOME; "
        "WORKSPACE_ROOT sets the workspace."
    )
