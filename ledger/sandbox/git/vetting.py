"""Vets the git files that no mount covers, such as those of a repository that a command makes.

`git init` and `git clone` must write them, so they cannot simply be set aside. What could run a
program is: a hook, a pointer to another git folder, and any setting that is not known as harmless.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ledger.config.boundary import git_folders_at
from ledger.config.git_config import (
    MAX_CONFIG_BYTES,
    Setting,
    config_text,
    parse_config,
    read_config,
)
from ledger.config.git_keys import is_harmless
from ledger.config.protected import GIT_CONFIG_FILES, GIT_FILES
from ledger.files import Stamp, entries, file_stamp, within
from ledger.sandbox.git.private_config import link_text
from ledger.sandbox.set_aside import SUFFIX, Outcomes, replace_file, set_aside
from ledger.text import first_few, visible

MAX_NAMED_KEYS = 8
_VETTED = (*GIT_CONFIG_FILES, "commondir")
# These make a git folder of a folder, whenever its other files were written.
_FOUNDING = ("HEAD", "objects", "refs", "commondir")
_NAMES = frozenset((".git", *_FOUNDING, *GIT_FILES))


def may_steer_git(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    return name in _NAMES or folder.endswith("/hooks")


def would_steer_git(path: str, exists: Callable[[str], bool], *, is_new: bool) -> bool:
    """Whether writing `path` gives a git folder hooks or settings. `exists` says what is there."""
    folder, name = place_in_git_folder(path)
    if not (may_steer_git(path) and is_git_folder(folder, exists)):
        return False
    founds = is_new and name in _FOUNDING and not folder.endswith("/.git")
    return name in GIT_FILES or (founds and any(exists(f"{folder}/{each}") for each in GIT_FILES))


class Vetting:
    """Lasts for one run. What was there when it began is the user's, and stays."""

    def __init__(
        self,
        folders: Iterable[str],
        *,
        mounted: Collection[str],
        writable: Sequence[str],
        private: Sequence[str],
        search_path: str,
    ) -> None:
        self._known = set(folders)
        self._writable = writable
        self._private = private
        self._search_path = search_path
        paths = (f"{folder}/{name}" for folder in self._known for name in _VETTED)
        # One that is a link is the user's arrangement, and is protected where it leads.
        open_paths = (path for path in paths if path not in mounted and not os.path.islink(path))
        self._stamps: dict[str, Stamp] = {path: file_stamp(path) for path in open_paths}
        self._open = frozenset(self._stamps)
        self._earlier = {path: read_config(path) for path, stamp in self._stamps.items() if stamp}
        self.outcomes = Outcomes()

    def adopt(self, path: str) -> bool:
        """Vet what comes in the place of a mounted path, if that lay in a git folder."""
        if is_ours := os.path.dirname(path) in self._known:
            self._open |= {path}
        return is_ours

    def covers(self, path: str) -> bool:
        return path in self._open and path.endswith(GIT_CONFIG_FILES)

    def check(self, folders: Iterable[str]) -> None:
        """Vet what has changed in these git folders."""
        for folder in filter(self._is_writable, folders):
            for path in (f"{folder}/{name}" for name in GIT_FILES):
                if folder not in self._known or path in self._open:
                    self._vet(path)

    def check_changes(
        self, changed: Mapping[str, bool], earlier: Callable[[str], bytes | None]
    ) -> None:
        """Vet the repositories anywhere among the paths that the run changed.

        `changed` says of each whether it is new, and `earlier` gives its content before the run.
        """
        found = []
        for path in filter(may_steer_git, changed):
            folder, name = place_in_git_folder(path)
            if name == ".git":
                self._vet_pointer(path)
            elif folder not in self._known and is_git_folder(folder):
                self._earlier.setdefault(path, earlier(path) or b"")
                found.append((path, folder, name))
        for path, folder, name in found:
            if changed[path] and name in _FOUNDING:
                self.check([folder])
            elif name in GIT_FILES:
                self._vet(path)

    def _vet_pointer(self, path: str) -> None:
        """Changes in the sandbox's private folders go unseen, so no repository may live there."""
        folders = [os.path.realpath(path), *map(str, git_folders_at(Path(path)))]
        if any(within(folder, own) for folder in folders for own in self._private):
            with suppress(OSError):
                self.outcomes.add(path, f"was set aside as {visible(set_aside(path))}")

    def _is_writable(self, path: str) -> bool:
        return any(within(path, folder) for folder in self._writable)

    def _vet(self, path: str) -> None:
        if not os.access(path, os.F_OK, follow_symlinks=False):
            return
        folder, name = os.path.split(path)
        if name == "hooks" and os.path.isdir(path) and not os.path.islink(path):
            for entry in entries(path):
                self._vet(entry.path)
            return
        stamp = file_stamp(path)
        if stamp and stamp == self._stamps.get(path):
            return
        try:
            if name in GIT_CONFIG_FILES:
                self._vet_config(path)
            elif not _is_inert(folder, name) and not self._is_as_before(path):
                self.outcomes.add(path, f"was set aside as {visible(set_aside(path))}")
        except FileNotFoundError:
            return
        except OSError as error:
            self.outcomes.add(path, f"could not be set aside ({error.strerror}), so review it now")
        else:
            # The stamp from before the look, so that a change made during it is seen next time.
            self._stamps[path] = stamp

    def _is_as_before(self, path: str) -> bool:
        earlier = self._earlier.get(path)
        return bool(earlier) and _is_plain(path) and read_config(path) == earlier

    def _vet_config(self, path: str) -> None:
        copy = f"{os.path.dirname(path)}/{link_text(path)}"
        if os.path.realpath(path) == copy:
            # A command copied a git folder, and with it the sandbox's link.
            replace_file(path, read_config(copy, follow=False))
        text = read_config(path, follow=False)
        settings = parse_config(text, self._search_path)
        users = parse_config(self._earlier.get(path, b""), self._search_path)
        kept = [each for each in settings if each in users or self._is_harmless(path, each)]
        if len(kept) == len(settings) and _is_plain(path) and len(text) < MAX_CONFIG_BYTES:
            return
        aside = set_aside(path)
        replace_file(path, config_text(kept))
        lost = named_keys(key for key, value in settings if (key, value) not in kept)
        without = f" without {lost}" if lost else ""
        self.outcomes.add(path, f"was set aside as {visible(aside)}, and written again{without}")

    def _is_harmless(self, path: str, setting: Setting) -> bool:
        key, value = setting
        if key == "core.worktree":
            top = os.path.realpath(os.path.join(os.path.dirname(path), value or ""))
            return self._is_writable(top)
        return is_harmless(key, value, in_new_repository=not self._earlier.get(path))


def named_keys(keys: Iterable[str]) -> str:
    return visible(first_few([key[:100] for key in dict.fromkeys(keys)], MAX_NAMED_KEYS))


def place_in_git_folder(path: str) -> tuple[str, str]:
    """The folder that would be the git folder, and the name in it. A hook counts as `hooks`."""
    folder, name = os.path.split(path)
    return os.path.split(folder) if folder.endswith("/hooks") else (folder, name)


def is_git_folder(folder: str, exists: Callable[[str], bool] = os.path.lexists) -> bool:
    def has(name: str) -> bool:
        return exists(f"{folder}/{name}")

    is_whole = has("HEAD") and (has("commondir") or (has("objects") and has("refs")))
    return is_whole or folder.endswith("/.git")


def _is_plain(path: str) -> bool:
    """Whether it has no other name, through which a later command could write it."""
    with suppress(OSError):
        return not os.path.islink(path) and os.stat(path).st_nlink == 1
    return False


def _is_inert(folder: str, name: str) -> bool:
    if name != "commondir":
        return name.endswith((".sample", SUFFIX))
    # git writes exactly this for a linked worktree. The file is empty for a moment before.
    path = f"{folder}/{name}"
    is_worktree = os.path.basename(os.path.dirname(folder)) == "worktrees"
    return is_worktree and _is_plain(path) and read_config(path) in (b"../..\n", b"")
