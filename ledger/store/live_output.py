"""Asks the process that runs a plan for its output so far.

That process answers on a Unix socket, `live/PLAN_ID` in TERM_MCP_HOME. So the output is nowhere on
disk until the outcome is, and it goes with its owner. A request is the two offsets from which
stdout and stderr are wanted. The answer is a redacted Output in MessagePack.
"""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ledger.format.output import Output
from ledger.store.home import Home

REQUEST = struct.Struct(">QQ")
# The owner may be suspended, and so may whoever asks it.
PATIENCE_S = 2.0


@contextmanager
def socket_address(home: Home, plan_id: str) -> Iterator[str]:
    """An address holds about 100 bytes, which the path of a folder alone can exceed."""
    if sys.platform != "linux":
        yield str(home.live / plan_id)
        return
    folder = os.open(home.live, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{plan_id}"
    finally:
        os.close(folder)


def read_live_output(home: Home, plan_id: str, since: tuple[int, int] = (0, 0)) -> Output | None:
    """Blocks. None if the run has only just begun or has ended, or its owner does not answer."""
    try:
        with socket_address(home, plan_id) as address, socket.socket(socket.AF_UNIX) as owner:
            owner.settimeout(PATIENCE_S)
            owner.connect(address)
            owner.sendall(REQUEST.pack(*since))
            with owner.makefile("rb") as answer:
                return msgspec.msgpack.decode(answer.read(), type=Output)
    except (OSError, msgspec.DecodeError):
        return None
