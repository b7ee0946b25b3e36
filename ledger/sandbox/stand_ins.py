"""The files that reads see in place of hidden secret files.

A stand-in has its file's size, number of lines, mode and times, so `stat`, `find` and `wc -l` give
true answers. Its text says that it is hidden, with a number that only files of equal content share,
so `diff` and `cmp` do too. Nothing in it is computed from the content, so it confirms no guess.

That equality could still confirm one: write the guess to another `.env`, and compare. So among the
files of one size, only a few different contents that arrive after we started are compared. That is
enough for copies and edits. Any further one gets a stand-in that cannot be opened.
"""

import os
import stat
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from blake3 import blake3

from ledger.files import Stamp, file_stamp
from ledger.workspace.libc import Inotify

MAX_READ_BYTES = 1 << 20
MAX_GUESSES = 8
# The number comes first, so that it survives in the smallest file.
_NOTICE = b"%x:hidden by term-mcp"
_CLOSED_UNWRITTEN = 0x10


class StandIns:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._started_ns = time.time_ns()
        self._stamps: dict[str, Stamp] = {}
        # By size: the digests of the new contents that have been compared with another file's.
        self._guesses: dict[int, set[bytes]] = {}
        self._inotify: Inotify | None = None
        self._watched: dict[int, str] = {}
        # When each file's stand-in was last seen to have been read, by `time.monotonic`.
        self._read_at: dict[str, float] = {}

    def for_files(self, paths: Sequence[str]) -> dict[str, str]:
        """Stand in for the files among `paths` from now on. Gives each one's stand-in."""
        places = {path: self._place_of(path) for path in paths if os.path.isfile(path)}
        if places.keys() != self._stamps.keys() or not all(map(os.path.exists, places.values())):
            self._stamps = dict.fromkeys(places)
        self.keep_true()
        return {path: place for path, place in places.items() if self._stamps[path]}

    def read_since(self, moment: float) -> list[str]:
        """The files whose stand-ins a command has read since `moment`."""
        for watch, mask, _ in self._inotify.events() if self._inotify else ():
            if mask & _CLOSED_UNWRITTEN:
                self._read_at[self._watched[watch]] = time.monotonic()
        return [path for path, read_at in self._read_at.items() if read_at > moment]

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
            self._inotify = None

    def keep_true(self) -> None:
        """Follow edits, at one stat for each file. Writing in place keeps the mounts valid."""
        paths = list(self._stamps)
        stamps = {path: file_stamp(path) for path in paths}
        if stamps == self._stamps:
            return
        os.makedirs(self._folder, 0o700, exist_ok=True)
        statuses = {}
        for path in paths:
            with suppress(OSError):
                statuses[path] = os.stat(path)
        sizes = Counter(status.st_size for status in statuses.values())
        numbers: dict[int, dict[bytes, int]] = {}
        for path, status in statuses.items():
            content, size = _content(path), status.st_size
            digest, text = blake3(content or b"").digest(), None
            is_alone = not size or sizes[size] == 1
            if content is not None and (is_alone or self._may_compare(status, digest)):
                known = numbers.setdefault(size, {})
                text = _text(content, known.setdefault(digest, len(known)))
            _write(self._place_of(path), text, status)
            self._watch(path)
        self._stamps = {path: stamps[path] if path in statuses else None for path in paths}

    def _may_compare(self, status: os.stat_result, digest: bytes) -> bool:
        if status.st_size > MAX_READ_BYTES:
            return False
        if status.st_ctime_ns <= self._started_ns:
            return True
        guesses = self._guesses.setdefault(status.st_size, set())
        if len(guesses) < MAX_GUESSES:
            guesses.add(digest)
        return digest in guesses

    def _watch(self, path: str) -> None:
        """The file is watched, not its folder, because a mount shows it under another parent."""
        with suppress(OSError):
            self._inotify = self._inotify or Inotify()
            self._watched[self._inotify.watch(self._place_of(path), _CLOSED_UNWRITTEN)] = path

    def _place_of(self, path: str) -> str:
        return f"{self._folder}/{blake3(os.fsencode(path)).hexdigest(16)}"


def note(paths: list[str], cwd: str) -> str:
    """For the reply of a command that read these files' stand-ins."""
    names = ", ".join(os.path.relpath(path, cwd) for path in paths[:5])
    return (
        f"Secret files were read as stand-ins: {names}{', ...' * (len(paths) > 5)}. Their sizes, "
        "line counts and whether they differ are true. Their text, and any match, count or "
        "checksum of it, says nothing about the real files."
    )


def _content(path: str) -> bytes | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            return file.read(MAX_READ_BYTES)
    except OSError:
        return None


def _text(content: bytes, number: int) -> bytes | None:
    """None if the file is too small to hold its number."""
    lines = content.count(b"\n")
    room = len(content) - lines
    if number >= 16**room:
        return None
    first = (_NOTICE % number)[:room].ljust(room)
    if content.endswith(b"\n"):
        return first + b"\n" * lines
    return b"\n" * lines + first


def _write(place: str, text: bytes | None, like: os.stat_result) -> None:
    with suppress(FileNotFoundError):
        os.chmod(place, 0o600)
    with open(os.open(place, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
        file.write(text or b"")
        file.truncate(like.st_size)
    os.utime(place, ns=(like.st_atime_ns, like.st_mtime_ns))
    os.chmod(place, 0 if text is None else stat.S_IMODE(like.st_mode) & 0o777)
