"""The folders that the programs on PATH need, without the private files that lie beside them.

Each result maps the name that a path goes by to its real path, as it was when it was checked.
"""

import os
import re
from collections.abc import Iterable
from glob import escape, glob

from msgspec import Struct

from ledger.config.environment import CERTIFICATES, TOOLCHAIN_HOMES, Environment
from ledger.config.git_config import read_config
from ledger.config.protected import survey
from ledger.files import entries, within, within_any
from ledger.sandbox.connection import INTERPRETER, INTERPRETER_LIBRARY
from ledger.sandbox.spec import SYSTEM

_DISTRIBUTION_FOLDERS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
_is_in_system = within_any(SYSTEM)
_INSTALLATION_MARKS = ("lib", "libexec", "pyvenv.cfg", "package.json")


class Toolchains(Struct, frozen=True):
    folders: dict[str, str] = {}
    # The links on the way to them. A link is shown without the folder that it leads to.
    links: dict[str, str] = {}

    def __or__(self, other: "Toolchains") -> "Toolchains":
        return Toolchains(self.folders | other.folders, self.links | other.links)


def installed(environment: Environment, workspace_name: str) -> Toolchains:
    """Everything that the server's own environment names."""
    # With the PATH of reads, since the workspace's own links could lead anywhere.
    variables = {**environment.project, **environment.read}
    paths = [variables[name] for name in (*TOOLCHAIN_HOMES, *CERTIFICATES) if name in variables]
    if user_base := variables.get("PYTHONUSERBASE"):
        paths.append(f"{user_base}/lib")
    # The launcher's own interpreter.
    paths += [INTERPRETER, INTERPRETER_LIBRARY, os.path.dirname(os.__file__)]
    programs: list[str] = []
    for folder in filter(os.path.isdir, variables["PATH"].split(":")):
        if folder not in _DISTRIBUTION_FOLDERS:
            paths += [folder, _installation(os.path.realpath(folder), environment)]
            programs += (entry.path for entry in entries(folder) if entry.is_symlink())
    names = [str(environment.user_home), *_workspace_names(environment, workspace_name)]
    return with_programs(paths, programs, environment) | Toolchains({}, _links_to(names))


def behind_system_links(environment: Environment) -> Toolchains:
    """What a link such as /usr/bin/java leads to, where that is outside the system's folders."""
    folders = ("/usr/bin", "/etc/alternatives")
    links = (entry.path for folder in folders for entry in entries(folder) if entry.is_symlink())
    system = tuple(f"{folder}/" for folder in SYSTEM)
    outward = [
        link for link in links if (to := os.readlink(link))[0] == "/" and not to.startswith(system)
    ]
    return with_programs([], outward, environment)


def with_programs(
    paths: Iterable[str], programs: list[str], environment: Environment
) -> Toolchains:
    """These paths, and the installations that these links to programs lead to."""
    programs = [link for link in programs if os.path.isfile(link) and os.access(link, os.X_OK)]
    paths = list(filter(os.path.isabs, paths))
    links = _links_to([*paths, *programs])
    for program in sorted(set(map(os.path.realpath, programs))):
        paths += filter(None, (program, _installation(os.path.dirname(program), environment)))
    found = {path: os.path.realpath(path) for path in dict.fromkeys(paths)}
    for real in list(found.values()):
        found |= _base_python(real, environment)
    return Toolchains(_outermost(found, environment), links)


def virtualenv(environment: Environment) -> Toolchains:
    """The project's virtualenv, which may be a link to elsewhere, and the Python behind it."""
    folder = environment.project.get("VIRTUAL_ENV")
    if folder is None:
        return Toolchains()
    real = os.path.realpath(folder)
    found = _base_python(real, environment)
    python = f"{folder}/bin/python"
    links = _links_to([python]) if found and os.access(python, os.X_OK) else {}
    if os.path.isfile(f"{real}/pyvenv.cfg") and _installation(f"{real}/bin", environment):
        found |= {folder: real, real: real}
    # A command may have made these links, so they must end in what is shown anyway.
    is_shown = links and any(within(os.path.realpath(python), each) for each in found.values())
    return Toolchains(_outermost(found, environment), links if is_shown else {})


def _workspace_names(environment: Environment, given: str) -> list[str]:
    """The user's own names for the workspace, which scripts and virtualenvs have recorded."""
    workspace = str(environment.workspace)
    names = [given, environment.users.get("PWD", "")]
    if folder := environment.project.get("VIRTUAL_ENV"):
        script = os.fsdecode(read_config(f"{folder}/bin/activate"))
        names += re.findall(r"""VIRTUAL_ENV=["']?(/[^"'\n\0]*)""", script)
    return [n for n in names if os.path.isabs(n) and within(os.path.realpath(n), workspace)]


def _links_to(paths: list[str]) -> dict[str, str]:
    links = (link for link in survey(paths).links if not _is_in_system(link))
    return {link: os.path.realpath(link) for link in links}


def _installation(folder: str, environment: Environment) -> str:
    """The prefix above a `bin` folder if that is a toolchain's own, or else an empty string."""
    prefix, name = os.path.split(folder)
    if name not in ("bin", "sbin"):
        return ""
    personal = prefix == os.path.realpath(environment.user_home / ".local")
    if personal or os.path.exists(f"{prefix}/.git") or _too_wide(prefix, environment):
        return ""
    marked = any(os.path.exists(f"{prefix}/{mark}") for mark in _INSTALLATION_MARKS)
    return prefix if marked else ""


def _base_python(folder: str, environment: Environment) -> dict[str, str]:
    """A command may have written pyvenv.cfg, so what it names must prove to be a Python."""
    config = f"{folder}/pyvenv.cfg"
    if not os.path.isfile(config) or not os.access(config, os.R_OK):
        return {}
    with open(config, "rb") as file:
        lines = os.fsdecode(file.read(8192)).replace("\0", "").splitlines()
    for key, _, value in (line.partition("=") for line in lines):
        prefix = os.path.dirname(value.strip())
        real = os.path.realpath(prefix)
        if key.strip() == "home" and glob(f"{escape(real)}/lib*/py*/os.py"):
            whole = os.path.isabs(prefix) and _installation(f"{real}/bin", environment)
            return {prefix: real} if whole else {}
    return {}


def _too_wide(path: str, environment: Environment) -> bool:
    """Whether it holds the user's home, the workspace and so its neighbours, or the temp folder."""
    private = (environment.user_home, environment.workspace, environment.temp)
    return any(within(os.path.realpath(folder), path) for folder in private)


def _outermost(found: dict[str, str], environment: Environment) -> dict[str, str]:
    """Each mount slows the start of a sandbox, so leave out what another already covers."""
    kept: dict[str, str] = {}
    for path, real in sorted(found.items()):
        is_kept = within_any(name for name, target in kept.items() if name == target)
        covered = all(_is_in_system(form) or is_kept(form) for form in (path, real))
        if not covered and os.path.exists(real) and not _too_wide(real, environment):
            kept[os.path.normpath(path)] = real
    return kept
