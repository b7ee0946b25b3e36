"""Telling a sandbox's denial from a command's own failure, by what the command printed."""

import os
import re
from collections.abc import Collection

from msgspec import Struct

from ledger.config.environment import Environment
from ledger.config.repository import local_remote
from ledger.config.settings import PARSERS, Settings
from ledger.files import within
from ledger.sandbox.covers import covers_of
from ledger.sandbox.home.private_home import PrivateHome
from ledger.sandbox.spec import SandboxSpec
from ledger.text import visible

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
    # Node reports a folder that it could not make as missing.
    r"|(?-i:EROFS|EACCES|EPERM|EBUSY|ENOENT.{0,30}mkdir)"
)
_SOCKET_CALL = r"\w*socket\w*|listen|connect|bind"
_MISSING = r"no such file|(?-i:ENOENT)|not found|cannot open|can't open|non-existing path"
_NO_REMOTE = r"does not appear to be a git repository|repository '.+' does not exist"
_PUSH_NOT_STORED = r"unable to create temporary object directory|failed to (?:update|lock) ref"
_NO_GIT_LOGIN = (
    r"could not read (?:username|password)|denied \(publickey|host key verification failed"
)
_NO_LOGIN = (
    r"(?-i:E40[137]|ENEEDAUTH)|unauthori[sz]ed|(?:got|status|code|error|http|response)\W+40[137]"
    r"|40[137] (?:forbidden|proxy|client error)|user for|no token found|authentication required"
)
_UNSET = r"KeyError|unbound variable|not (?:set|defined|provided)|must be set|environment variable"
_NO_EDITOR = r"terminal is dumb, but editor unset"
# The kernel reports the limit on mount namespaces as a lack of space.
_NO_NAMESPACE = r"(?:unshare|namespace|clone).{0,80}(?:no space left|(?-i:ENOSPC))"
_ANY_SIGN = (
    f"{_NO_NETWORK}|{_LOCAL_REFUSAL}|{_DENIED}|{_MISSING}|{_NO_GIT_LOGIN}|{_NO_LOGIN}|{_UNSET}"
    f"|{_NO_REMOTE}|{_PUSH_NOT_STORED}|{_NO_NAMESPACE}|{_NO_EDITOR}"
)
_PATH = r"""(?<![\w/:.~-])(?:/|\.{0,2}[\w@+-]|\.\./)[^\s'"`‘’:,;()\[\]]{0,1000}"""  # noqa: RUF001
_OTHER_OWNER = (
    "In the sandbox, root has no power over files that another user owns. Run term-mcp as the "
    "owner of the workspace."
)


def may_concern_sandbox(text: str) -> bool:
    """A first look, which is all that most output needs."""
    return _says(_ANY_SIGN, text)


class Explainer(Struct, frozen=True, kw_only=True):
    settings: Settings
    environment: Environment
    home: PrivateHome
    protected: tuple[str, ...]
    # Whether a command without the network still has a loopback to itself.
    own_loopback: bool
    # The names of the programs in the line.
    programs: Collection[str]
    # Output that is only quoted, as a passing test's, must then not be taken for a denial.
    has_succeeded: bool

    def explain(self, printed: str, spec: SandboxSpec) -> str | None:
        text = printed.replace("\0", "")
        if cause := self._remote_cause(text, spec):
            return cause
        for line in reversed(text.splitlines()):
            denied = _says(_DENIED, line)
            if denied or _says(_MISSING, line):
                for word in re.findall(_PATH, _without_program(line))[: -_WORDS_A_LINE - 1 : -1]:
                    path = os.path.normpath(os.path.join(spec.workspace, word.rstrip(".")))
                    if cause := self._path_cause(path, spec, denied):
                        return cause
        if not spec.network and (cause := self._network_cause(text)):
            return cause
        if cause := self._login_cause(text):
            return cause
        if self.has_succeeded:
            return None
        if _says(_NO_EDITOR, text):
            return (
                "git has no editor here. To keep the message that it proposes, put "
                "`GIT_EDITOR=true` before `git`."
            )
        if _says(_NO_NAMESPACE, text):
            return (
                "The sandbox lets no command make a mount namespace, as a container does. Ask the "
                "user to run this in their own shell."
            )
        if _says("read-only file system|(?-i:EROFS)", text):
            return f"The sandbox denied a write. {self._what_is_writable(spec)}"
        return self._variable_cause(text, spec)

    def _remote_cause(self, text: str, spec: SandboxSpec) -> str | None:
        """For a git remote that is a folder of this machine."""
        lines = [line for line in text.splitlines() if _says(_NO_REMOTE, line)]
        if _says(_PUSH_NOT_STORED, text):
            lines += re.findall(r"failed to push some refs to .*", text)
        for address in re.findall(r"'(.+)'", "\n".join(lines)):
            path = local_remote(address, spec.workspace)
            if path and not any(within(path, own) for own in (spec.workspace, *spec.writable)):
                return (
                    f"The repository {visible(path)} is outside the workspace. The operator can "
                    "add it to `readable` to fetch, or `writable` to push, in "
                    f"{self.settings.policy_file}."
                )
        return None

    def _login_cause(self, text: str) -> str | None:
        if _says(_NO_GIT_LOGIN, text):
            return (
                "The sandbox has none of the user's git credentials or ssh keys. Ask the user to "
                "run this, or the operator can list a token's variable in `pass_variables`."
            )
        if _says(_NO_LOGIN, text) and (sources := self.home.withheld_from(self.programs)):
            return (
                f"The sandbox withholds the login in {visible(', '.join(sources))}. Ask the user "
                "to fetch the packages, which commands then find in the cache, or the operator can "
                "list a token's variable in `pass_variables`."
            )
        return None

    def _variable_cause(self, text: str, spec: SandboxSpec) -> str | None:
        environment = self.environment
        given = environment.project if spec.writes else environment.read
        lines = (line for line in text.splitlines() if _says(_UNSET, line))
        for name in re.findall(r"\b[A-Z][A-Z0-9_]{3,}\b", "\n".join(lines)):
            if name in environment.users and name not in given and name not in PARSERS:
                return (
                    f"The server has the variable {name}, but commands do not get it. The operator "
                    f"can list it in `pass_variables` in {self.settings.policy_file}."
                )
        return None

    def _is_private(self, path: str, spec: SandboxSpec) -> bool:
        """Whether it lies in the command's own /tmp or $HOME."""
        for place, _, kept in reversed(covers_of(spec, self.environment)):
            if within(path, place):
                return not any(within(path, each) for each in kept)
        return False

    def _what_is_writable(self, spec: SandboxSpec) -> str:
        if not spec.writes:
            return "The policy classed this command as a read, so it can write only to $TMPDIR."
        return (
            "Commands can write only to the workspace, $TMPDIR and their private $HOME. The "
            f"operator can add folders to `writable` in {self.settings.policy_file}."
        )

    def _network_cause(self, text: str) -> str | None:
        fix = "The operator can set ALLOW_NETWORK to listed, ask or true."
        if self.settings.allow_network:
            fix = "Only commands that the policy classes as network get it."
        if self.own_loopback and _says(_LOCAL_REFUSAL, text) and not _says(_NO_ROUTE, text):
            if self.has_succeeded:
                # Scripts poll a server of their own until it is up.
                return None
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

    def _path_cause(self, path: str, spec: SandboxSpec, denied: bool) -> str | None:
        shown, settings = visible(path), self.settings
        hidden = (settings.term_mcp_home, *settings.env_files, *spec.hidden)
        if path in ("/", "//") or any(within(path, own) for own in ("/proc", "/dev")):
            return None
        if any(within(path, str(secret)) for secret in hidden):
            return f"The sandbox hides {shown}, which holds secrets. No setting opens it."
        guarded = (*self.protected, *spec.protected)
        if denied and any(within(path, str(each)) for each in guarded):
            return (
                f"The sandbox keeps {shown} read-only, because it could make code run outside the "
                "sandbox. No setting opens it: ask the user to make this change."
            )
        if any(within(path, own) for own in (spec.workspace, *spec.writable)):
            return _OTHER_OWNER if denied and _owned_by_another(path) else None
        readable = any(within(path, each) for each in (*spec.readable, *spec.links))
        if self.home.holds(path):
            if not (spec.writes or os.path.exists(path)):
                return (
                    f"{shown} is only in the private $HOME of writes and project code, which reads "
                    "do not see. Have project code print it."
                )
            readable = readable or spec.writes
        if not readable and os.path.exists(path) and not within(spec.workspace, path):
            return (
                f"The sandbox denied access to {shown}, which is outside the workspace. The "
                f"operator can add it to `readable` in {settings.policy_file}."
            )
        if any(path == cache.path for cache in self.home.caches) and denied:
            return f"The sandbox mounts the user's cache at {shown}, so it can only be emptied."
        if (
            denied
            and not self._is_private(path, spec)
            and os.access(_nearest_existing(path), os.W_OK)
        ):
            return f"The sandbox denied a write to {shown}. {self._what_is_writable(spec)}"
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
