"""Files and folders: reading what users write, noticing changes, writing to survive a crash."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from ledger.errors import BadInput

# A file's change time in nanoseconds, size and inode; None if it cannot be reached.
Stamp = tuple[int, int, int] | None
_MOUNTS = Path("/proc/self/mounts")


def file_stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


def unreadable_file(what: str, name: Path | str, error: OSError) -> BadInput:
    return BadInput(
        f"Cannot read the {what} {name}: {error.strerror}. Check its path and permissions."
    )


def read_user_bytes(path: Path, what: str, max_bytes: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise unreadable_file(what, path, error) from error
    if len(data) > max_bytes:
        raise BadInput(f"The {what} {path} is over the limit of {max_bytes:,} bytes. Trim it.")
    return data


def read_regular_file(path: str, max_bytes: int) -> bytes:
    """Its first bytes. A pipe or a device raises OSError, and is never waited for."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(f"{path} is not a regular file")
        return file.read(max_bytes)


def read_user_text(path: Path, what: str, max_bytes: int) -> str:
    try:
        return read_user_bytes(path, what, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from error


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file of mode 0600 that replaces `path` whole and durably, or not at all."""
    draft = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_real_folder(path: str) -> bool:
    """A folder itself, not a link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def within_any(folders: Iterable[str]) -> Callable[[str], bool]:
    """The same test for many paths against many folders."""
    prefixes = tuple(folder.rstrip("/") + "/" for folder in folders)
    return lambda path: f"{path}/".startswith(prefixes)


def mounted_types() -> dict[str, str]:
    """The type of file system at each mount point. Raises OSError where the system lists none."""
    types = {}
    for line in os.fsdecode(_MOUNTS.read_bytes()).split("\n")[:-1]:
        _, escaped, kind, *_ = line.split(" ")
        types[re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped)] = kind
    return types


def type_holding(path: str, types: dict[str, str]) -> str:
    """That of the deepest mount above a resolved path."""
    return types.get(max((top for top in types if within(path, top)), key=len, default=""), "")


def entries(folder: str, limit: int | None = None) -> list[os.DirEntry[str]]:
    """Empty where the folder cannot be read."""
    try:
        with os.scandir(folder) as listing:
            return list(islice(listing, limit))
    except OSError:
        return []
