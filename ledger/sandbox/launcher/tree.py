"""Finding and signalling processes. It reads /proc, so on macOS it finds none."""

import os


class Process:
    __slots__ = ("group", "is_suspended", "parent", "pid", "session")

    def __init__(self, pid: int, parent: int, group: int, session: int, state: bytes) -> None:
        self.pid, self.parent, self.group, self.session = pid, parent, group, session
        self.is_suspended = state in (b"T", b"t")


def living() -> list[Process]:
    found = []
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        if not name.isdigit():
            continue
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                fields = file.read(4096).rpartition(b")")[2].split()
        except OSError:
            continue
        # A process whose first thread has ended shows as a zombie while its others run on.
        if fields and (fields[0] != b"Z" or int(fields[17]) > 1):
            parent, group, session = map(int, fields[1:4])
            found.append(Process(int(name), parent, group, session, fields[0]))
    return found


def with_descendants(roots: list[Process], processes: list[Process]) -> list[int]:
    children: dict[int, list[int]] = {}
    for process in processes:
        children.setdefault(process.parent, []).append(process.pid)
    pids = [root.pid for root in roots]
    for pid in pids:
        pids.extend(children.pop(pid, ()))
    return list(dict.fromkeys(pids))


def name_of(pid: int) -> bytes:
    """Empty if the process is gone."""
    try:
        with open(f"/proc/{pid}/comm", "rb", buffering=0) as file:
            return file.read(64).strip()
    except OSError:
        return b""


def has_children() -> bool:
    """Far cheaper than `living`. It counts those that have ended and are not yet reaped."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError):
        return False
    return True


def send(target: int, signal_number: int) -> bool:
    """Signal a process, or the group `-target`. False if it is gone."""
    try:
        os.kill(target, signal_number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
