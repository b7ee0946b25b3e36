"""Lets git keep its books in a configuration file that no command can write.

git changes a file by renaming a new one over it, which a read-only mount refuses. But it follows a
link first. So in the sandbox a link is mounted over the file, and leads to a private copy. When a
run ends, the harmless changes are made to the real file, and the copy starts again from there.

The link is relative and the copy is shown inside the git folder, so that `cp -a` or `tar` gives a
repository that is whole. Its mount point is `branches`, which git makes but has long left empty.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ledger.config.git_config import ask_git, parse_config, read_config
from ledger.config.git_keys import is_harmless
from ledger.files import Stamp, file_stamp
from ledger.sandbox.set_aside import opened_folder, replace_file

MOUNT_POINT = "branches"
# Merging a key runs git once.
MAX_MERGED_KEYS = 500
_LOCK_TRIES = 50
_LOCK_RETRY_SECONDS = 0.01

Values = dict[str, list[str | None]]


def link_text(real: str) -> str:
    return f"{MOUNT_POINT}/term-mcp-{os.path.basename(real)}"


def has_mount_point(git_folder: str) -> bool:
    """Newer releases of git no longer make it, so we do."""
    path = f"{git_folder}/{MOUNT_POINT}"
    try:
        if not os.access(path, os.F_OK, follow_symlinks=False):
            with opened_folder(git_folder) as descriptor:
                os.mkdir(MOUNT_POINT, dir_fd=descriptor)
    except OSError:
        return False
    return os.path.isdir(path) and not os.path.islink(path)


class PrivateConfig:
    def __init__(self, real: str, folder: str, link: str, search_path: str) -> None:
        """Commands can write `folder`, which gets the copy, and only read `link`."""
        self.link = link
        self.folder = folder
        self.real = real
        self._copy = f"{folder}/{os.path.basename(link_text(real))}"
        self._search_path = search_path
        # The text that both files last had in common, and their stamps at that time.
        self._base = b""
        self._stamps: tuple[Stamp, Stamp] | None = None
        self._dropped: list[str] = []
        os.makedirs(folder, exist_ok=True)
        os.symlink(link_text(real), link)
        self.synchronise()

    def synchronise(self) -> None:
        """Make both files agree."""
        if self._stamps == (file_stamp(self.real), file_stamp(self._copy)):
            return
        text = read_config(self._copy, follow=False)
        if text and text != self._base:
            self._dropped += self._merge(self._values(self._base), self._values(text))
        real_stamp, self._base = file_stamp(self.real), read_config(self.real)
        # git replaces the copy whatever its mode. Any other writer gets an error.
        with suppress(OSError):
            replace_file(self._copy, self._base, 0o444)
        self._stamps = real_stamp, file_stamp(self._copy)

    def take_dropped(self) -> list[str]:
        """The keys whose changes have been thrown away since the last call."""
        self.synchronise()
        dropped, self._dropped = self._dropped, []
        return dropped

    def forget_lock(self) -> None:
        """For when no command runs. A git that was killed leaves its lock where nobody can see."""
        if os.access(f"{self._copy}.lock", os.F_OK):
            with suppress(OSError):
                os.unlink(f"{self._copy}.lock")

    def _values(self, text: bytes) -> Values:
        values: Values = defaultdict(list)
        for key, value in parse_config(text, self._search_path):
            values[key].append(value)
        return values

    def _merge(self, old: Values, new: Values) -> list[str]:
        changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
        # Taking a setting away can be as harmful as adding one.
        harmless = [
            key for key in changed if all(is_harmless(key, v) for v in (*old[key], *new[key]))
        ]
        merged = {key: new[key] for key in harmless[:MAX_MERGED_KEYS]}
        try:
            if merged:
                self._change_real(merged)
        except OSError:
            return changed
        return [key for key in changed if key not in merged]

    def _change_real(self, changes: Values) -> None:
        folder, name = os.path.split(self.real)
        with opened_folder(folder) as descriptor, _locked(descriptor, f"{name}.lock"):
            opened = os.open(name, os.O_RDWR | os.O_NOFOLLOW, dir_fd=descriptor)
            with open(opened, "r+b", buffering=0) as file:
                old = file.read()
                new = self._edited(old, changes)
                # A new file would lift the mounts of every sandbox that is still running. The
                # padding keeps the file valid until it is cut.
                os.pwrite(opened, new.ljust(len(old), b"\n"), 0)
                file.truncate(len(new))
                os.fsync(opened)

    def _edited(self, text: bytes, changes: Values) -> bytes:
        """git makes the edits, so that the user's comments and layout stay."""
        draft = Path(f"{self.folder}.draft")
        draft.write_bytes(text)
        for key, values in changes.items():
            edits = [("--add", key, "true" if value is None else value) for value in values]
            first = ("--replace-all", *edits[0][1:]) if edits else ("--unset-all", key)
            for action, *words in (first, *edits[1:]):
                ask_git("/", self._search_path, "config", "-f", str(draft), action, "--", *words)
        return draft.read_bytes()


@contextmanager
def _locked(folder: int, lock: str) -> Iterator[None]:
    """Hold the lock file that git itself takes."""
    for tries_left in reversed(range(_LOCK_TRIES)):
        try:
            os.close(os.open(lock, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))
            break
        except FileExistsError:
            if not tries_left:
                raise
            time.sleep(_LOCK_RETRY_SECONDS)
    try:
        yield
    finally:
        os.unlink(lock, dir_fd=folder)
