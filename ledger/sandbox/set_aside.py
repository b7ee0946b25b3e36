"""Guards what no mount can: protected paths that do not exist yet, and links on the way to one.

A placeholder would show in the user's `git status` and outlive a crash, so such a path is left open
and watched instead. Whatever appears there while a command runs is renamed, and the reply says so.
"""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from ledger.config.protected import Survey, survey
from ledger.files import within
from ledger.text import visible

SUFFIX = ".set-aside"
_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)


class Outcomes:
    """What became of each path that had to be put right, each time that it was."""

    def __init__(self) -> None:
        self.has_recurred = False
        self._by_path: dict[str, dict[str, None]] = {}

    def add(self, path: str, outcome: str) -> None:
        self.has_recurred |= path in self._by_path
        self._by_path.setdefault(path, {})[outcome] = None

    def told(self) -> list[str]:
        # A thread may be adding to them.
        outcomes = list(self._by_path.items())
        return [f"{visible(path)} {', then '.join(each)}" for path, each in outcomes]


class OpenPaths:
    """Remembers where the protected paths led when a run began, and keeps them so."""

    def __init__(
        self,
        protected: Sequence[str],
        before: Survey,
        writable: Sequence[str],
        may_stay: Callable[[str], bool],
    ) -> None:
        self._protected = protected
        self._may_stay = may_stay
        self._writable = writable
        self._before = before
        self.outcomes = Outcomes()

    def adopt(self, path: str) -> None:
        """From now on, count a path that the user has removed as one that was never there."""
        before = self._before
        absent, first_missing = (*before.absent, path), (*before.first_missing, path)
        self._before = replace(before, absent=absent, first_missing=first_missing)

    def restore(self) -> None:
        before = self._before
        if before.is_current():
            return
        for path in _strays(before, survey(self._protected, before.links)):
            if self._may_stay(path) or not self._is_writable(path):
                continue
            try:
                outcome = _put_right(path, before.links.get(path))
            except OSError as error:
                outcome = f"could not be set aside ({error.strerror}), so review it now"
            self.outcomes.add(path, outcome)

    def _is_writable(self, path: str) -> bool:
        return any(within(path, folder) and path != folder for folder in self._writable)


def _strays(before: Survey, now: Survey) -> list[str]:
    links = (*now.links, *before.links)
    changed = [path for path in links if before.links.get(path) != now.links.get(path)]
    created = [path for path in now.present if path in before.absent]
    paths = dict.fromkeys((*changed, *created))
    return [path for path in paths if not any(path.startswith(f"{other}/") for other in paths)]


def _put_right(path: str, link_text: str | None) -> str:
    done = []
    with suppress(FileNotFoundError):
        done.append(f"was set aside as {visible(set_aside(path))}")
    if link_text is not None:
        folder, name = os.path.split(path)
        with opened_folder(folder) as descriptor:
            os.symlink(link_text, name, dir_fd=descriptor)
        done.append("is again the link that it was")
    return " and ".join(done) or "came and went"


def set_aside(path: str) -> str:
    """Give the entry a name that nothing runs, and that replaces no other file."""
    folder, name = os.path.split(path)
    with opened_folder(folder) as descriptor:
        aside = name + SUFFIX
        if os.access(aside, os.F_OK, dir_fd=descriptor, follow_symlinks=False):
            aside = f"{name}.{os.urandom(4).hex()}{SUFFIX}"
        os.rename(name, aside, src_dir_fd=descriptor, dst_dir_fd=descriptor)
    return aside


def replace_file(path: str, content: bytes, mode: int = 0o644) -> None:
    """Put a new file in a folder that commands can change, whatever they left under its name."""
    folder, name = os.path.split(path)
    if os.path.isdir(path):
        set_aside(path)
    draft = f"{name}.{os.urandom(4).hex()}"
    with opened_folder(folder) as descriptor:
        opened = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=descriptor)
        with open(opened, "wb") as file:
            file.write(content)
        os.rename(draft, name, src_dir_fd=descriptor, dst_dir_fd=descriptor)


@contextmanager
def opened_folder(path: str) -> Iterator[int]:
    """A real path, opened through no link, since a running command could swap one in.

    A command can also take away our permission to change the folder, so that is lent back.
    """
    with _reached(path) as descriptor:
        mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
        is_closed = not os.access(".", os.W_OK, dir_fd=descriptor)
        if is_closed:
            os.chmod(".", mode | stat.S_IWUSR, dir_fd=descriptor)
        yield descriptor
        if is_closed:
            os.chmod(".", mode, dir_fd=descriptor)


@contextmanager
def listable(path: str) -> Iterator[None]:
    """Lends back our permission to list and enter a folder, if it is ours to lend."""
    mode = None
    if not os.access(path, os.R_OK | os.X_OK):
        with suppress(OSError), _reached(path) as descriptor:
            was = stat.S_IMODE(os.fstat(descriptor).st_mode)
            os.chmod(f"/proc/self/fd/{descriptor}", was | stat.S_IRUSR | stat.S_IXUSR)
            mode = was
    try:
        yield
    finally:
        if mode is not None:
            with suppress(OSError), _reached(path) as descriptor:
                os.chmod(f"/proc/self/fd/{descriptor}", mode)


@contextmanager
def _reached(path: str) -> Iterator[int]:
    descriptor = os.open("/", _FOLDER)
    try:
        for name in filter(None, path.split("/")):
            outer, descriptor = descriptor, os.open(name, _FOLDER, dir_fd=descriptor)
            os.close(outer)
        yield descriptor
    finally:
        os.close(descriptor)
