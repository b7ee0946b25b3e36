"""Telling a sandbox's denial from a command's own failure, by what the command printed."""

import os
import re
from collections.abc import Callable, Sequence

from ledger.process.description import Description, within
from ledger.text import visible

_TAIL_CHARACTERS = 16_000
_NO_NETWORK = (
    r"network is unreachable|ENETUNREACH|EAI_AGAIN|ENOTFOUND|could(?:n't| not) resolve"
    r"|failure in name resolution|name or service not known|nodename nor servname"
    r"|failed to lookup address|dns error|dial (?:tcp|udp)|failed to establish a new connection"
)
_LOCAL_REFUSAL = r"connection refused|ECONNREFUSED|could(?:n't| not) connect to server"
_DENIED = (
    r"read-only file system|permission denied|operation not permitted|resource busy"
    r"|EROFS|EACCES|EPERM|EBUSY"
)
_MISSING = r"no such file|ENOENT|not found|cannot open|can't open"
_PATH = r"""(?<![\w/:.~-])(?:/|\.{0,2}[\w@+-]|\.\./)[^\s'"`‘’:,;()\[\]]*"""  # noqa: RUF001
_OTHER_OWNER = (
    "In the sandbox, root has no power over files that another user owns. Run term-mcp as the "
    "owner of the workspace."
)


def explain(
    stderr: str,
    describe: Callable[[], Description],
    *,
    protected: Sequence[str],
    policy_file: str,
    allow_network: bool,
    own_loopback: bool,
) -> str | None:
    """`own_loopback` says that a command without the network still has a loopback to itself."""
    text = stderr[-_TAIL_CHARACTERS:]
    if not re.search("|".join((_NO_NETWORK, _LOCAL_REFUSAL, _DENIED, _MISSING)), text, re.I):
        return None
    description = describe()
    for line in reversed(text.splitlines()):
        denied = bool(re.search(_DENIED, line, re.IGNORECASE))
        if denied or re.search(_MISSING, line, re.IGNORECASE):
            for word in reversed(re.findall(_PATH, _without_program(line))):
                path = os.path.normpath(os.path.join(description.workspace, word.rstrip(".")))
                if cause := _path_cause(path, description, protected, policy_file, denied):
                    return cause
    if not description.network and (cause := _network_cause(text, own_loopback)):
        if allow_network:
            return (
                f"{cause} Only a command that the policy classes as network gets it; the "
                f"operator can class this one so in {policy_file}."
            )
        return f"{cause} The operator can allow it with ALLOW_NETWORK=true."
    if re.search("read-only file system|EROFS", text, re.IGNORECASE):
        return f"The sandbox denied a write. {_what_is_writable(description)}"
    return None


def _without_program(line: str) -> str:
    program, _, rest = line.partition(": ")
    return rest if os.path.isfile(program) and os.access(program, os.X_OK) else line


def _network_cause(text: str, own_loopback: bool) -> str | None:
    if re.search(_NO_NETWORK, text, re.IGNORECASE):
        return "The sandbox gave this command no network."
    if own_loopback and re.search(_LOCAL_REFUSAL, text, re.IGNORECASE):
        return "The sandbox has a loopback of its own, so servers started outside are out of reach."
    if not own_loopback and re.search(_DENIED, text, re.IGNORECASE):
        wanted = re.search(r"socket|listen|connect|bind", text, re.IGNORECASE)
        return "The sandbox gave this command no network, loopback included." if wanted else None
    return None


def _path_cause(
    path: str, description: Description, protected: Sequence[str], policy_file: str, denied: bool
) -> str | None:
    shown = visible(path)
    if any(within(path, hidden) for hidden in description.hidden):
        return f"The sandbox hides {shown}, which holds secrets. No setting opens it."
    if denied and any(within(path, guarded) for guarded in protected):
        return (
            f"The sandbox keeps {shown} read-only, because it could make code run outside the "
            "sandbox. No setting opens it: ask the user to make this change."
        )
    if within(path, description.workspace):
        return _OTHER_OWNER if denied and _owned_by_another(path) else None
    if any(within(path, own) for own in (*description.writable, "/proc", "/dev")):
        return None
    readable = any(within(path, folder) for folder in (*description.readable, *description.links))
    if not readable and os.path.exists(path) and not within(description.workspace, path):
        return (
            f"The sandbox denied access to {shown}, which is outside the workspace. The operator "
            f"can let commands read it by adding it to `readable` in {policy_file}."
        )
    if denied and os.access(_nearest_existing(path), os.W_OK):
        return f"The sandbox denied a write to {shown}. {_what_is_writable(description)}"
    return None


def _nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _owned_by_another(path: str) -> bool:
    return os.geteuid() == 0 and os.stat(_nearest_existing(path)).st_uid != 0


def _what_is_writable(description: Description) -> str:
    if not description.writes:
        return "The policy classed this command as a read, so it can write only to $TMPDIR."
    return (
        "Commands can write only to the workspace, $TMPDIR and their private $HOME; "
        "WORKSPACE_ROOT sets the workspace."
    )
