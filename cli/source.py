"""A file that a command reads, or standard input."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import BinaryIO

from ledger.errors import BadInput


@contextmanager
def input_file(name: str, what: str) -> Iterator[BinaryIO]:
    path = os.path.expanduser(name)
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(path, "rb") as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BadInput(
            f"Cannot read the {what} {name}: {error.strerror}. Check its path and permissions."
        ) from error
