"""The folders that the programs on PATH need, without the private files that lie beside them.

Each result maps the name that a path goes by to its real path, as it was when it was checked.
"""

import os
from glob import escape, glob

from ledger.config.environment import CERTIFICATES, DOWNLOAD_HOMES, TOOLCHAIN_HOMES, Environment
from ledger.files import within
from ledger.sandbox.connection import INTERPRETER, INTERPRETER_LIBRARY
from ledger.sandbox.spec import SYSTEM

_DISTRIBUTION_FOLDERS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
_INSTALLATION_MARKS = ("lib", "libexec", "pyvenv.cfg")


def installed(environment: Environment) -> dict[str, str]:
    """Everything that the server's own environment names."""
    # With the PATH of reads, since the workspace's own links could lead anywhere.
    variables = {**environment.project, **environment.read}
    names = {*TOOLCHAIN_HOMES, *DOWNLOAD_HOMES, *CERTIFICATES} - {"CARGO_HOME"}
    paths = [variables[name] for name in sorted(names) if name in variables]
    if cargo := variables.get("CARGO_HOME"):
        paths += _cargo(cargo)
    if user_base := variables.get("PYTHONUSERBASE"):
        paths.append(f"{user_base}/lib")
    # The launcher's own interpreter.
    paths += [INTERPRETER, INTERPRETER_LIBRARY, os.path.dirname(os.__file__)]
    programs = set()
    for folder in filter(os.path.isdir, variables["PATH"].split(":")):
        if folder not in _DISTRIBUTION_FOLDERS:
            paths += [folder, _installation(os.path.realpath(folder), environment)]
            programs |= _link_targets(folder)
    for program in sorted(programs):
        paths += [program, _installation(os.path.dirname(program), environment)]
    found = {path: os.path.realpath(path) for path in dict.fromkeys(paths) if os.path.isabs(path)}
    for real in list(found.values()):
        found |= _base_python(real, environment)
    return _outermost(found, environment)


def virtualenv(environment: Environment) -> dict[str, str]:
    """The project's virtualenv, which may be a link to elsewhere, and the Python behind it."""
    folder = environment.project.get("VIRTUAL_ENV")
    if folder is None:
        return {}
    real = os.path.realpath(folder)
    found = _base_python(real, environment)
    if os.path.isfile(f"{real}/pyvenv.cfg") and _installation(f"{real}/bin", environment):
        found |= {folder: real, real: real}
    return _outermost(found, environment)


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


def _link_targets(folder: str) -> set[str]:
    try:
        with os.scandir(folder) as entries:
            links = [entry.path for entry in entries if entry.is_symlink() and entry.is_file()]
    except OSError:
        return set()
    return {os.path.realpath(link) for link in links if os.access(link, os.X_OK)}


def _cargo(home: str) -> list[str]:
    """Cargo's folder also holds credentials, and its configuration may."""
    paths = [f"{home}/{name}" for name in ("bin", "registry", "git")]
    config = f"{home}/config.toml"
    if os.path.isfile(config) and os.access(config, os.R_OK):
        with open(config, "rb") as file:
            if b"token" not in file.read():
                paths.append(config)
    return paths


def _too_wide(path: str, environment: Environment) -> bool:
    """Whether it holds the user's home, the workspace and so its neighbours, or the temp folder."""
    private = (environment.user_home, environment.workspace, environment.temp)
    return any(within(os.path.realpath(folder), path) for folder in private)


def _outermost(found: dict[str, str], environment: Environment) -> dict[str, str]:
    """Each mount slows the start of a sandbox, so leave out what another already covers."""
    kept: dict[str, str] = {}
    for path, real in sorted(found.items()):
        outers = (*SYSTEM, *(name for name, target in kept.items() if name == target))
        covered = all(any(within(form, outer) for outer in outers) for form in (path, real))
        if not covered and os.path.exists(real) and not _too_wide(real, environment):
            kept[os.path.normpath(path)] = real
    return kept
