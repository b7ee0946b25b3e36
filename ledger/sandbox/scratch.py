"""The private folders that stand in for HOME, TMPDIR and the caches, and their clean-up."""

import fcntl
import os
import stat
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from ledger.config.environment import TEMP_PREFIX, Environment
from ledger.errors import Problem
from ledger.files import atomic_file
from ledger.store.home import FileLock

_OWNER_FILE = "workspace"


class Scratch:
    def __init__(self, environment: Environment, home_files: dict[str, bytes]) -> None:
        self._environment = environment
        self._home_files = home_files
        self._lock: FileLock | None = None
        self._cache_prepared = False
        # No sandbox can reach these two by name.
        self.locked_file = f"{environment.temp}/locked"
        self.canary_file = f"{environment.temp}/canary"

    def prepare(self, *, writes: bool) -> None:
        """Called before each launcher starts, since a cleaner of old files may have come by."""
        try:
            self._prepare_temp()
            if writes:
                self._prepare_cache()
        except OSError as error:
            raise Problem(
                f"Cannot make the private folder {error.filename} for commands: {error.strerror}. "
                "Nothing ran. Point TMPDIR and XDG_CACHE_HOME at writable folders."
            ) from error

    def remove(self) -> None:
        if self._lock is not None:
            _remove_tree(self._environment.temp)
            self._lock.close()
            self._lock = None

    def _prepare_temp(self) -> None:
        temp = self._environment.temp
        if _make_private(temp):
            if self._lock is not None:
                self._lock.close()
            self._lock = FileLock(temp)
            self._lock.take()
            _sweep_temps(temp.parent)
        home = self._environment.read_home
        for folder in filterfalse(os.path.isdir, (home, self._environment.scratch)):
            os.mkdir(folder)
        with suppress(FileExistsError):
            os.close(os.open(self.locked_file, os.O_CREAT | os.O_EXCL, 0))
        for name, content in self._home_files.items():
            if not os.path.exists(f"{home}/{name}"):
                Path(home, name).write_bytes(content)

    def _prepare_cache(self) -> None:
        cache = self._environment.cache
        if self._cache_prepared and os.path.isdir(self._environment.private_home):
            return
        cache.parent.parent.mkdir(exist_ok=True)
        _make_private(cache.parent)
        if _make_private(cache):
            (cache / _OWNER_FILE).symlink_to(self._environment.workspace)
            _sweep_caches(cache.parent)
        (cache / "home").mkdir(exist_ok=True)
        for name, content in self._home_files.items():
            # Replaced, never opened: a command may have left a link or a folder under this name.
            with suppress(OSError), atomic_file(cache / "home" / name) as file:
                file.write(content)
        self._cache_prepared = True


def _make_private(folder: Path) -> bool:
    """True if it is new. One that exists must be our own, since its parent may be shared."""
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        if _is_ours(folder):
            return False
        raise
    return True


def _is_ours(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _sweep_temps(parent: Path) -> None:
    """Remove what killed servers left. A living one takes its lock before it makes `home`."""
    for folder in parent.glob(f"{TEMP_PREFIX}*"):
        with suppress(OSError):
            if _is_ours(folder) and (folder / "home").exists():
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove_tree(folder)
                finally:
                    os.close(descriptor)


def _sweep_caches(parent: Path) -> None:
    """Remove the caches of workspaces that no longer exist."""
    for cache in parent.iterdir():
        if os.path.islink(cache / _OWNER_FILE) and not os.path.exists(cache / _OWNER_FILE):
            _remove_tree(cache)


def _remove_tree(folder: Path) -> None:
    from shutil import rmtree

    with suppress(RecursionError):
        rmtree(folder, ignore_errors=True)
        # Go, for one, makes its folders read-only.
        for parent, names, _ in os.walk(folder):
            for path in (f"{parent}/{name}" for name in names):
                with suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)
        rmtree(folder, ignore_errors=True)
