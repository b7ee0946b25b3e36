"""Finds the files that a running program has open for writing.

An undo puts a new file in the place of the old one. Such a program would go on writing to the old
one, as a server does to its database, and all that it wrote from then on would be lost.
"""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ledger.files import entries


def writers_of(paths: Mapping[str, str]) -> dict[str, str]:
    """`paths` gives a name to each real path, and the answer a process to each name.

    Only Linux says, and only of the user's own processes.
    """
    writers: dict[str, str] = {}
    for process in entries("/proc") if paths else ():
        for descriptor in entries(f"{process.path}/fd") if process.name.isdigit() else ():
            with suppress(OSError):
                path = os.readlink(descriptor)
                # The link's own permissions say how the file was opened.
                if path in paths and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                    program = os.fsdecode(Path(process, "comm").read_bytes()).strip()
                    writers[paths[path]] = f"{program} (process {process.name})"
    return writers
