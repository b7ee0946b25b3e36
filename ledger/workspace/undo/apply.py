"""Carries out an undo's steps, beside people and programs that may be writing too.

The plan was made from saved states, so a path may be replaced only while it is still in its saved
state. Each is compared just before its turn. Then, where the system can, the old file is swapped
out and looked at once more, so that even a write in between is put back rather than lost.
"""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter

from ledger.errors import Problem
from ledger.format.manifest import FileState, is_a_folder
from ledger.workspace import libc
from ledger.workspace.index import kind_of, stamp_of
from ledger.workspace.layout import OPEN_FOLDER, OpenRoots, inside_git, is_git_object
from ledger.workspace.store import FileStore
from ledger.workspace.undo.plan import DRAFT_NAME, Restoration

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CHANGED = "it changed while the undo ran"


class UndoInterrupted(Problem):
    code = "undo_interrupted"

    def __init__(self, path: str, cause: object) -> None:
        super().__init__(
            f"The undo stopped at {path}: {cause}. No content was lost. To finish it, undo the "
            "same id again. `term-mcp undo` with no id takes back the part that was done."
        )


def apply_undo(
    roots: OpenRoots, store: FileStore, steps: Sequence[Restoration], is_stopped: Callable[[], bool]
) -> None:
    """`steps` are in the order of their paths, which puts each folder before what it holds."""
    for step in steps:
        if step.wanted and step.wanted.blake3:
            # A damaged content is found before anything has changed.
            store.content(step.wanted)
    kept, removed, made, written = (list[Restoration]() for _ in range(4))
    for step in steps:
        was_folder, is_folder = is_a_folder(step.now), is_a_folder(step.wanted)
        if was_folder and is_folder:
            kept.append(step)
            continue
        if step.now and (step.wanted is None or was_folder or is_folder):
            removed.append(step)
            step = Restoration(step.path, None, step.wanted)
        if step.wanted:
            (made if is_folder else written).append(step)
    # A draft that an earlier undo left is in the way, and no ref may name an object that is absent.
    removed.sort(key=lambda step: step.path.rpartition("/")[2] == DRAFT_NAME)
    written.sort(key=lambda step: (not is_git_object(step.path), inside_git(step.path) is not None))
    applier = _Applier(roots, store)
    for action, chosen in (
        (applier.open_up, kept),
        (applier.remove, reversed(removed)),
        (applier.make_folder, made),
        (applier.write, written),
        (applier.set_mode, sorted(kept + made, key=attrgetter("path"), reverse=True)),
    ):
        for step in chosen:
            if is_stopped():
                raise UndoInterrupted(step.path, "it was cancelled")
            try:
                with applier.folder_of(step.path) as folder:
                    action(folder, step.path.rpartition("/")[2], step)
            except OSError as error:
                raise UndoInterrupted(step.path, error.strerror or error) from error


class _Applier:
    def __init__(self, roots: OpenRoots, store: FileStore) -> None:
        self._roots = roots
        self._store = store

    @contextmanager
    def folder_of(self, path: str) -> Iterator[int]:
        """The folder that holds `path`, writable for the length of the block."""
        folder = self._roots.open_folder(path.rpartition("/")[0])
        try:
            mode = stat.S_IMODE(os.fstat(folder).st_mode)
            if not mode & stat.S_IWUSR:
                os.fchmod(folder, mode | stat.S_IWUSR)
            try:
                yield folder
            finally:
                if not mode & stat.S_IWUSR:
                    os.fchmod(folder, mode)
        finally:
            os.close(folder)

    def open_up(self, folder: int, name: str, step: Restoration) -> None:
        assert step.now
        _change_folder_mode(folder, name, step.now.mode | stat.S_IRWXU)

    def set_mode(self, folder: int, name: str, step: Restoration) -> None:
        assert step.wanted
        _change_folder_mode(folder, name, step.wanted.mode)

    def make_folder(self, folder: int, name: str, _: Restoration) -> None:
        os.mkdir(name, stat.S_IRWXU, dir_fd=folder)
        _give_to_owner(folder, name)

    def remove(self, folder: int, name: str, step: Restoration) -> None:
        assert step.now
        if step.now.kind == "folder":
            os.rmdir(name, dir_fd=folder)
            return
        stamp = self._confirm(folder, name, step.now)
        if name != DRAFT_NAME and libc.rename_with(libc.NO_REPLACE, folder, name, DRAFT_NAME):
            if _stamp(folder, DRAFT_NAME) != stamp:
                libc.rename_with(libc.NO_REPLACE, folder, DRAFT_NAME, name)
                raise OSError(_CHANGED)
            name = DRAFT_NAME
        os.unlink(name, dir_fd=folder)

    def write(self, folder: int, name: str, step: Restoration) -> None:
        assert step.wanted
        draft_stamp = self._write_draft(folder, step.wanted)
        try:
            if step.now is None:
                _move_to_free_name(folder, name)
            else:
                self._swap(folder, name, step.now)
        finally:
            # After a failure, the draft's name may hold someone else's content, which must stay.
            with suppress(FileNotFoundError):
                if _stamp(folder, DRAFT_NAME) == draft_stamp:
                    os.unlink(DRAFT_NAME, dir_fd=folder)

    def _swap(self, folder: int, name: str, now: FileState) -> None:
        stamp = self._confirm(folder, name, now)
        if not libc.rename_with(libc.EXCHANGE, folder, DRAFT_NAME, name):
            os.replace(DRAFT_NAME, name, src_dir_fd=folder, dst_dir_fd=folder)
        elif _stamp(folder, DRAFT_NAME) == stamp:
            os.unlink(DRAFT_NAME, dir_fd=folder)
        else:
            libc.rename_with(libc.EXCHANGE, folder, DRAFT_NAME, name)
            raise OSError(_CHANGED)

    def _write_draft(self, folder: int, wanted: FileState) -> int:
        data = self._store.content(wanted)
        if wanted.kind == "link":
            os.symlink(data, os.fsencode(DRAFT_NAME), dir_fd=folder)
            _give_to_owner(folder, DRAFT_NAME)
            return _stamp(folder, DRAFT_NAME)
        with open(os.open(DRAFT_NAME, _CREATE, 0o600, dir_fd=folder), "wb") as file:
            try:
                file.write(data)
                file.flush()
                _give_to_owner(folder, DRAFT_NAME)
                os.fchmod(file.fileno(), wanted.mode)
                os.fsync(file.fileno())
            except OSError:
                os.unlink(DRAFT_NAME, dir_fd=folder)
                raise
            return stamp_of(os.fstat(file.fileno()))

    def _confirm(self, folder: int, name: str, saved: FileState) -> int:
        """The stamp of a path that is still in its saved state."""
        status = os.lstat(name, dir_fd=folder)
        is_same = kind_of(status.st_mode) == saved.kind
        if is_same and saved.kind == "link":
            is_same = self._holds(saved, os.readlink(os.fsencode(name), dir_fd=folder))
        elif is_same and saved.kind == "file":
            # The scan found an unreadable file's size, time and inode to be as they were saved.
            with suppress(PermissionError), open(os.open(name, _READ, dir_fd=folder), "rb") as file:
                is_same = self._holds(saved, file.read(saved.size + 1))
        if not is_same:
            raise OSError(_CHANGED)
        return stamp_of(status)

    def _holds(self, saved: FileState, data: bytes) -> bool:
        return self._store.digest(data, keyed=saved.keyed).hex() == saved.blake3


def _stamp(folder: int, name: str) -> int:
    return stamp_of(os.lstat(name, dir_fd=folder))


def _move_to_free_name(folder: int, name: str) -> None:
    if libc.rename_with(libc.NO_REPLACE, folder, DRAFT_NAME, name):
        return
    if os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False):
        raise OSError(_CHANGED)
    os.rename(DRAFT_NAME, name, src_dir_fd=folder, dst_dir_fd=folder)


def _change_folder_mode(folder: int, name: str, mode: int) -> None:
    try:
        descriptor = os.open(name, OPEN_FOLDER, dir_fd=folder)
    except PermissionError as error:
        try:
            os.chmod(name, mode, dir_fd=folder, follow_symlinks=False)
        except (NotImplementedError, ValueError):
            raise error from None
        return
    try:
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)


def _give_to_owner(folder: int, name: str) -> None:
    """What root restores belongs to whoever owns the folder, as it most likely did before."""
    if os.geteuid() == 0:
        status = os.fstat(folder)
        with suppress(OSError):
            os.chown(name, status.st_uid, status.st_gid, dir_fd=folder, follow_symlinks=False)
