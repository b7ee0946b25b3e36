"""What one sandbox allows, in terms that every back end understands."""

import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from glob import glob
from pathlib import Path

from msgspec import Struct

from ledger.config.boundary import Boundary
from ledger.config.environment import Environment
from ledger.config.settings import Settings
from ledger.files import file_stamp, within, within_any
from ledger.sandbox.git.workspace_git import GitView

SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/etc/resolv.conf"),
    *("/sys/devices/system/cpu", "/nix/store", "/run/current-system", "/gnu/store", "/snap"),
    *("/home/linuxbrew/.linuxbrew", "/opt/homebrew", "/opt/local"),
    *("/System/Library", "/System/Cryptexes", "/System/Volumes/Preboot/Cryptexes", "/Library"),
    *("/Applications/Xcode.app", "/private/var/db/timezone", "/private/var/select"),
)
# Root owns these, so it needs no capability to read them.
ROOT_SECRETS = (
    *("/etc/shadow*", "/etc/gshadow*", "/etc/security/opasswd", "/etc/krb5.keytab"),
    *("/etc/ssh/ssh_host_*_key", "/etc/ssl/private", "/etc/pki/tls/private", "/etc/letsencrypt"),
    *("/etc/sudoers*", "/etc/wireguard", "/etc/NetworkManager/system-connections"),
    *("/etc/kubernetes", "/etc/rancher", "/etc/credstore*"),
)
_ROOT_SECRET_FOLDERS = sorted({os.path.dirname(pattern) for pattern in ROOT_SECRETS})


class SandboxSpec(Struct, frozen=True, kw_only=True):
    """Real paths that exist. Of two that nest, the deeper one decides."""

    workspace: str
    readable: tuple[str, ...]
    # Other names that readable paths go by, such as /bin for /usr/bin.
    links: dict[str, str]
    writable: tuple[str, ...]
    # Read-only, though inside what is writable.
    protected: tuple[str, ...]
    # By path: a link that is laid over that file, and a private folder shown in that one's place.
    links_over: dict[str, str]
    copies: dict[str, str]
    # Unreadable, though inside what is readable.
    hidden: tuple[str, ...]
    writes: bool
    network: bool


def identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


@lru_cache(maxsize=1)
def _root_secrets(folder_stamps: object) -> list[str]:
    """Listing /etc takes longer than the rest of a spec, so it waits for a change there."""
    return [path for pattern in ROOT_SECRETS for path in glob(pattern)]


@lru_cache(maxsize=2 * len(SYSTEM))
def _real_system_path(path: str, stamp_of_target: object) -> str:
    return os.path.realpath(path)


def _is_itself(folder: Path) -> bool:
    """Whether it is there, and has not become a link since the policy was read."""
    return folder.is_dir() and os.path.realpath(folder) == str(folder)


def describe(
    settings: Settings,
    boundary: Boundary,
    environment: Environment,
    git: GitView,
    *,
    toolchains: Mapping[str, str],
    links: Mapping[str, str],
    secrets: Iterable[str],
    writes: bool,
    network: bool,
) -> SandboxSpec:
    workspace = str(boundary.workspace)
    home = str(settings.term_mcp_home)
    project = [workspace, environment.scratch, environment.private_home]
    more_writable = [str(folder) for folder in boundary.writable if _is_itself(folder)]
    real = {path: _real_system_path(path, stamp) for path in SYSTEM if (stamp := file_stamp(path))}
    named = (*map(str, boundary.readable), *git.readable, *boundary.monorepo)
    real |= {path: os.path.realpath(path) for path in named if os.path.exists(path)}
    # What lies where a command can write is that command's to replace, so we never follow it.
    is_unfollowed = within_any((home, *project, *more_writable))
    real |= toolchains
    real = {path: to for path, to in real.items() if not (is_unfollowed(path) or is_unfollowed(to))}
    links = {path: to for path, to in links.items() if not is_unfollowed(path)}
    own = git.own_readable if writes else (workspace, environment.read_home, *more_writable)
    writable = [environment.scratch]
    if writes:
        writable = [*project, *more_writable, *git.writable, *git.own_writable]
    readable = [p for p in (*real.values(), git.repository.root, *own) if p not in writable]
    is_visible = within_any((*readable, *writable))
    hidden = [home, *map(str, settings.env_files), *secrets]
    if settings.audit_log:
        hidden.append(str(settings.audit_log))
    if os.getuid() == 0:
        hidden += _root_secrets(tuple(map(file_stamp, _ROOT_SECRET_FOLDERS)))
    # These belong to other workspaces and other servers.
    hidden += [str(environment.cache.parent), str(environment.temp)]
    hidden = [
        path
        for path in dict.fromkeys(map(os.path.realpath, hidden))
        if is_visible(path) and os.path.exists(path)
    ]
    return SandboxSpec(
        workspace=workspace,
        readable=tuple(dict.fromkeys(readable)),
        links={**links, **{path: target for path, target in real.items() if path != target}},
        writable=tuple(writable),
        protected=git.mounted,
        links_over=git.links_over,
        copies=git.copies,
        hidden=tuple(path for path in hidden if path == home or not within(path, home)),
        writes=writes,
        network=network,
    )
