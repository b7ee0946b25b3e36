"""Runs a command where it has only loopback, and where /etc has files that the machine's lacks."""

import os

from tests.ledger.sandbox.harness import lacking

_SET_UP = """ip link set lo up
[ -z "$0" ] || mount -t overlay overlay -o "ro,lowerdir=$0:/etc" /etc
exec "$@"
"""


def isolated(etc=""):
    """Words to put before a command. What it leaves running ends with it.

    `etc` is a folder to lay over /etc, in a mount namespace of the command's own.
    """
    if os.geteuid() != 0:
        lacking("root, to make namespaces")
    namespaces = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return ["unshare", *namespaces, "sh", "-ec", _SET_UP, str(etc)]
