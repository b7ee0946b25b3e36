"""Where an export may go: anywhere but into the ledger's own folder."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ledger.errors import BadInput
from ledger.files import atomic_file

_STANDARD = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/([0-9]{1,9})")


@contextmanager
def export_file(name: str, home: Path) -> Iterator[BinaryIO]:
    """A file is replaced whole, through any link to it. A pipe or a device is written to."""
    try:
        with _open(name, home) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        where = "standard output" if name == "-" else name
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise BadInput(
            f"Cannot write to {where}: {error.strerror}. "
            f"{'Free some space, or give' if is_full else 'Give'} -o a file in a folder that "
            "exists and that you can write."
        ) from error


def require_outside_home(path: Path, home: Path, what: str) -> None:
    """`path` is resolved. Folders are compared as files, since a disk may ignore case."""
    for place in (path, *path.parents):
        with suppress(OSError):
            if place == home or place.samefile(home):
                raise BadInput(
                    f"{what} ({path}) is inside TERM_MCP_HOME, where it could overwrite the "
                    "ledger or its keys. Name a file elsewhere."
                )


def _open(name: str, home: Path) -> AbstractContextManager[BinaryIO]:
    # Opening such a name again would truncate a file that the shell opened with `>>`.
    if name in _STANDARD:
        return open(_STANDARD[name], "wb", closefd=False)
    if match := _DESCRIPTOR.fullmatch(name):
        return open(int(match[1]), "wb", closefd=False)
    if name.endswith("/"):
        raise IsADirectoryError(0, "it names a folder")
    name = os.path.expanduser(name)
    path = Path(os.path.realpath(name))
    require_outside_home(path, home, "The output file")
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(name).st_mode):
            return open(name, "wb")
    return atomic_file(path)
