"""The variables that a command sees, built from nothing. Making them changes nothing on disk."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from blake3 import blake3

from ledger.config.settings import PARSERS, Settings
from ledger.files import within
from ledger.network.hosts import proxy_variables

TMP = "/tmp"
TEMP_PREFIX = "term-mcp-tmp-"
VIRTUALENV_NAMES = (".venv", "venv", "env")
_LOCALE = ("LANG", "LANGUAGE", "TZ", "USER", "LOGNAME")
_FALLBACK_PATH = "/usr/local/bin:/usr/bin:/bin"

# Tools look for these under HOME, which is private, so the variable must name the real place.
TOOLCHAIN_HOMES = {
    "RUSTUP_HOME": ".rustup",
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "NODENV_ROOT": ".nodenv",
    "NVM_DIR": ".nvm",
    "VOLTA_HOME": ".volta",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
    "UV_PYTHON_INSTALL_DIR": ".local/share/uv/python",
    "PLAYWRIGHT_BROWSERS_PATH": ".cache/ms-playwright",
    "GOROOT": None,
    "JAVA_HOME": None,
    "DOTNET_ROOT": None,
    "CONDA_PREFIX": None,
    "DEVELOPER_DIR": None,
    "SDKROOT": None,
}
_TOOLCHAIN_CHOICES = ("RUSTUP_TOOLCHAIN", "PYENV_VERSION", "RBENV_VERSION", "NODENV_VERSION")
CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


class Environment:
    """`read` is for commands that do not write; `project` for writes and project code."""

    def __init__(
        self,
        settings: Settings,
        pass_variables: Iterable[str] = (),
        environ: Mapping[str, str] = os.environ,
        *,
        writable: Iterable[Path] = (),
    ) -> None:
        self.workspace = settings.workspace_root
        self._writable = (self.workspace, *writable)
        self.user_home = Path(environ.get("HOME") or os.path.expanduser("~"))
        self.real_home = os.path.realpath(self.user_home)
        self.users = environ
        # Lasts as long as this process. Many systems keep /tmp in memory, and /var/tmp on disk.
        chosen = environ.get("TMPDIR", "")
        temps = [chosen * (chosen.rstrip("/") != TMP), "/var/tmp", TMP]
        self.temp = self._outside(settings, temps) / f"{TEMP_PREFIX}{os.urandom(6).hex()}"
        # Project code can write here, so it holds nothing that a read loads: no HOME, no PATH.
        self.scratch = f"{self.temp}/tmp"
        # Lasts as long as the workspace, so that build caches stay warm.
        caches = [environ.get("XDG_CACHE_HOME", ""), f"{self.user_home}/.cache", "/var/tmp"]
        name = f"{self.workspace.name[:40]}-{blake3(bytes(self.workspace)).hexdigest(12)}"
        self.cache = self._outside(settings, caches) / f"term-mcp-{os.getuid()}" / name
        # Where the private homes of reads and of writes are stored.
        self.read_home, self.private_home = f"{self.temp}/home", f"{self.cache}/home"
        # The sandbox sets these three once it knows what it can do. Without `covers_home`, $HOME
        # is where it is stored. If /tmp is `scratch`, these entries of it are still the real ones.
        self.covers_home = False
        self.kept_in_tmp: frozenset[str] | None = None
        # The folders outside the workspace that hold toolchains, caches and enclosing projects.
        self.shown: tuple[str, ...] = ()

        entries = (environ.get("PATH") or _FALLBACK_PATH).split(":")
        self._path = list(dict.fromkeys(filter(self._is_safe_on_path, entries)))
        self._virtualenvs = [f"{self.workspace}/{name}" for name in VIRTUALENV_NAMES]
        self._virtualenvs += filter(os.path.isabs, [environ.get("VIRTUAL_ENV", "")])
        self._by_virtualenv: dict[str, dict[str, str]] = {}
        listed = {name: environ[name] for name in pass_variables if name in environ}
        common = {
            # Where a host sets no locale, Python has already set LC_CTYPE to a UTF-8 one.
            **{k: v for k, v in environ.items() if k in _LOCALE or k.startswith("LC_")},
            **_toolchain_homes(environ, self.user_home),
            **{k: environ[k] for k in (*_TOOLCHAIN_CHOICES, *CERTIFICATES) if k in environ},
            **{
                name: value
                for name, value in listed.items()
                if name not in PARSERS and value not in settings.secrets()
            },
            "TMPDIR": self.scratch,
        }
        outside = [entry for entry in self._path if not self.is_writable(entry)]
        self.read: dict[str, str] = {
            **common,
            "PATH": ":".join(outside) or _FALLBACK_PATH,
            "HOME": self.read_home,
        }
        self._carried: dict[str, str] = {}
        self._project = {
            # Python holds back what it prints into a pipe, and loses it when it is stopped.
            "PYTHONUNBUFFERED": "1",
            **common,
            **(proxy_variables(common) if settings.network_limit else {}),
        }
        if f"{self.user_home}/.local/bin" in self._path:
            self._project["PYTHONUSERBASE"] = f"{self.user_home}/.local"

    @property
    def project(self) -> dict[str, str]:
        """Looked up afresh, so a virtualenv that one command makes is found by the next."""
        folder = next((f for f in self._virtualenvs if os.access(f"{f}/pyvenv.cfg", os.F_OK)), "")
        if folder not in self._by_virtualenv:
            self._by_virtualenv[folder] = self._project_with(folder)
        return self._by_virtualenv[folder]

    def is_writable(self, path: str) -> bool:
        """Whether project code could put a program there. Neither we nor a read may start it."""
        return any(_within(path, folder) for folder in self._writable)

    def use_real_home(self, is_covered: bool) -> None:
        self.covers_home = is_covered
        self.read["HOME"] = str(self.user_home) if is_covered else self.read_home
        if self.workspace.is_relative_to(f"{self.real_home}/.config"):
            # A read must take no program's settings from the workspace.
            self.read["XDG_CONFIG_HOME"] = f"{self.read_home}/.config"
        self._by_virtualenv.clear()

    def carry(self, variables: dict[str, str]) -> None:
        """The tools' own variables, for writes and project code."""
        self._carried = variables
        self._by_virtualenv.clear()

    def _is_safe_on_path(self, entry: str) -> bool:
        """Not if a command could make that folder in its own $HOME or /tmp, for reads to trust."""
        folder = os.path.normpath(entry)
        for private in (TMP, str(self.user_home), self.real_home):
            if private != "/" and within(folder, private) and not _within(folder, self.workspace):
                return folder != private and os.path.isdir(folder)
        return os.path.isabs(folder)

    def _project_with(self, virtualenv: str) -> dict[str, str]:
        home = str(self.user_home) if self.covers_home else self.private_home
        variables = (
            self._carried | self._project | {"HOME": home, "XDG_CACHE_HOME": f"{home}/.cache"}
        )
        first = [f"{self.workspace}/node_modules/.bin"]
        if virtualenv:
            variables["VIRTUAL_ENV"] = virtualenv
            first.insert(0, f"{virtualenv}/bin")
        variables["PATH"] = ":".join(dict.fromkeys([*first, *self._path]))
        return variables

    def _outside(self, settings: Settings, folders: list[str]) -> Path:
        """The first folder that we can write and that is neither the workspace nor the ledger."""
        for folder in filter(os.path.isabs, folders):
            existing = folder if os.path.exists(folder) else os.path.dirname(folder)
            taken = _within(folder, self.workspace) or _within(folder, settings.term_mcp_home)
            if os.access(existing, os.W_OK | os.X_OK) and not taken:
                return Path(os.path.realpath(folder))
        return Path(folders[-1])


def _within(path: str, folder: Path) -> bool:
    return any(Path(form).is_relative_to(folder) for form in (path, os.path.realpath(path)))


def _toolchain_homes(environ: Mapping[str, str], home: Path) -> dict[str, str]:
    found = {
        name: environ.get(name) or (f"{home}/{default}" if default else "")
        for name, default in TOOLCHAIN_HOMES.items()
    }
    return {name: path for name, path in found.items() if os.path.isdir(path)}
