"""Long text for a terminal, through the user's pager."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice


def page(lines: Iterable[str]) -> None:
    """What fits on the screen is simply printed."""
    rest, height = iter(lines), shutil.get_terminal_size().lines
    first = list(islice(rest, height))
    command = os.environ.get("PAGER", "less" if shutil.which("less") else "")
    if len(first) < height or not command:
        sys.stdout.writelines(f"{line}\n" for line in chain(first, rest))
        return
    # As for git: keep colours, and leave the text on the screen afterwards.
    environment = {"LESS": "FRX", **os.environ}
    pager = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, env=environment)
    assert pager.stdin
    try:
        with suppress(BrokenPipeError), pager.stdin:
            pager.stdin.writelines(f"{line}\n".encode() for line in chain(first, rest))
    finally:
        # Ctrl-C belongs to the pager, which must restore the terminal before we leave.
        while pager.returncode is None:
            with suppress(KeyboardInterrupt):
                pager.wait()
