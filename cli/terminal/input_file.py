"""A file that a command reads, or standard input."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import BinaryIO

from ledger.files import unreadable_file


@contextmanager
def input_file(name: str, what: str) -> Iterator[BinaryIO]:
    path = os.path.expanduser(name)
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(path, "rb") as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise unreadable_file(what, name, error) from error
