"""A seccomp filter against the one socket family that a network namespace does not confine.

In a virtual machine, AF_VSOCK leads to the hypervisor's services. A filter cannot see the family
that io_uring or the 32-bit `socketcall` is given, so those ways to make a socket are refused too.
"""

import errno
import os
import struct
from functools import cache

from msgspec import Struct

# From linux/socket.h, linux/net.h, linux/filter.h and linux/seccomp.h.
_AF_VSOCK, _SYS_SOCKET = 40, 1
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_CALL_AT, _CONVENTION_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x50000
_IO_URING_SETUP = 425
# The x32 convention uses the 64-bit calls, with one more bit set.
_WITHOUT_X32_BIT = 0xBFFFFFFF
# An operation, how many steps to skip if it holds and if it does not, and its operand.
_Step = tuple[int, int, int, int]


class _Machine(Struct, frozen=True):
    seccomp_call: int
    # By calling convention (linux/audit.h): each call to refuse, given this first argument.
    refused: dict[int, dict[int, int]]


_MACHINES = {
    "x86_64": _Machine(
        317, {0xC000003E: {41: _AF_VSOCK}, 0x40000003: {359: _AF_VSOCK, 102: _SYS_SOCKET}}
    ),
    "aarch64": _Machine(277, {0xC00000B7: {198: _AF_VSOCK}, 0x40000028: {281: _AF_VSOCK}}),
}


@cache
def socket_filter() -> tuple[int, bytes] | None:
    """The number of the seccomp call, and the filter. None on a processor that we do not know."""
    if not (machine := _MACHINES.get(os.uname().machine)):
        return None
    steps = _only_if(_CALL_AT, _IO_URING_SETUP, [(_RETURN, 0, 0, _FAIL | errno.ENOSYS)])
    refuse = [(_RETURN, 0, 0, _FAIL | errno.EAFNOSUPPORT)]
    for convention, calls in machine.refused.items():
        for call, argument in calls.items():
            check = _only_if(_CALL_AT, call, _only_if(_FIRST_ARGUMENT_AT, argument, refuse))
            steps += _only_if(_CONVENTION_AT, convention, check)
    steps.append((_RETURN, 0, 0, _ALLOW))
    return machine.seccomp_call, b"".join(struct.pack("=HBBI", *step) for step in steps)


def _only_if(place: int, value: int, steps: list[_Step]) -> list[_Step]:
    """Skips `steps` unless the call's data has `value` at `place`."""
    mask = [(_AND, 0, 0, _WITHOUT_X32_BIT)] if place == _CALL_AT else []
    return [(_LOAD, 0, 0, place), *mask, (_IF_EQUAL, 0, len(steps), value), *steps]
