"""The memory and processor time of a whole process tree, from /proc."""

import re
from pathlib import Path


def tree(pid):
    children = b" ".join(map(_read, _threads(pid, "children"))).split()
    return [pid, *(member for child in children for member in tree(int(child)))]


def pss_mib(pid):
    return _sum_mib(pid, "smaps_rollup", rb"^Pss:\s+(\d+)")


def peak_rss_mib(pid):
    """The sum of each live process's own peak, which counts shared pages more than once."""
    return _sum_mib(pid, "status", rb"^VmHWM:\s+(\d+)")


def processor_ms(pid):
    lines = (_read(path) for member in tree(pid) for path in _threads(member, "schedstat"))
    return sum(int(line.split()[0]) for line in lines if line) / 1e6


def _sum_mib(pid, name, pattern):
    texts = (_read(Path(f"/proc/{member}/{name}")) for member in tree(pid))
    return sum(int(kib) for text in texts for kib in re.findall(pattern, text, re.M)) / 1024


def _threads(pid, name):
    try:
        return [task / name for task in Path(f"/proc/{pid}/task").iterdir()]
    except (FileNotFoundError, ProcessLookupError):
        return []


def _read(path):
    try:
        return path.read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""
