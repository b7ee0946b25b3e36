"""Vets the repositories of which history says nothing, by walking the folders that hold them."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ledger.config.git_config import read_config
from ledger.config.protected import GIT_FILES
from ledger.files import entries
from ledger.sandbox.git.vetting import Vetting, is_git_folder, may_steer_git, place_in_git_folder
from ledger.sandbox.set_aside import listable

# A git folder's inode, which stays the same when it is moved, and a path in that folder.
_Place = tuple[int, str]
# A change time in nanoseconds, and a content.
_State = tuple[int, bytes]


def vet_changed_since(vetting: Vetting, tops: Iterable[str], began_ns: int) -> None:
    """Whatever has changed below these folders counts as new, since nothing says what it was."""
    with _steering_paths(tops) as found:
        changed = (path for path, status in found.items() if status.st_ctime_ns >= began_ns)
        vetting.check_changes(dict.fromkeys(changed, True), lambda _: None)


class GitFilesBefore:
    """The hooks and settings of every repository, for a run that history cannot follow at all."""

    def __init__(self, root: str) -> None:
        """It blocks. From an event loop, use a thread."""
        self._root = root
        with _steering_paths([root]) as found:
            self._before = {place: state for _, place, state in _git_files(found)}

    def vet(self, vetting: Vetting) -> None:
        with _steering_paths([self._root]) as found:
            earlier = {path: b"" for path in found if path.endswith("/.git")}
            for path, place, state in _git_files(found):
                if (before := self._before.get(place, (0, b""))) != state:
                    earlier[path] = before[1]
            # The files of a folder that has just become a git folder are all among these.
            vetting.check_changes(dict.fromkeys(earlier, False), earlier.get)


def _git_files(found: dict[str, os.stat_result]) -> Iterator[tuple[str, _Place, _State]]:
    for path, status in found.items():
        folder, name = place_in_git_folder(path)
        if name in GIT_FILES and not stat.S_ISDIR(status.st_mode) and is_git_folder(folder):
            with suppress(OSError):
                place = os.stat(folder).st_ino, path.removeprefix(folder)
                yield path, place, (status.st_ctime_ns, read_config(path, follow=False))


@contextmanager
def _steering_paths(tops: Iterable[str]) -> Iterator[dict[str, os.stat_result]]:
    """What may steer git below these folders. Those that are closed stay open meanwhile."""
    folders, found = [top for top in tops if os.path.realpath(top) == top], {}
    with ExitStack() as permissions:
        for folder in folders:
            permissions.enter_context(listable(folder))
            for entry in entries(folder):
                with suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    if may_steer_git(entry.path):
                        found[entry.path] = os.lstat(entry)
        yield found
