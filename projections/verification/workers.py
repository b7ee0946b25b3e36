"""Checking ranges on several cores. Run as a module, this is one worker.

A worker is a fresh interpreter, since forking is unsafe beside threads, and an isolated one, so
that the current folder cannot shadow our packages. It prints its findings, a line for each range.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Generator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from ledger.store.home import Home
from ledger.store.reader import Reader, connect
from projections.verification.ranges import Findings, check_range
from projections.verification.sqlite import LedgerSource

# Each takes about 25 MiB.
MAX_WORKERS = 4


def usable_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, MAX_WORKERS)


def findings_from_workers(
    home: Path, starts: range, count: int
) -> Generator[Findings | None, None, None]:
    """For each range in order. None where a worker gave no answer, for whatever reason."""
    with ExitStack() as stack:
        pipes = []
        with suppress(OSError):
            for number in range(count):
                share = starts[number::count]
                arguments = map(str, (home, share.start, starts.stop, share.step, starts.step))
                worker = subprocess.Popen(
                    [sys.executable, "-I", "-m", __name__, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
                stack.enter_context(worker)
                stack.callback(worker.kill)
                pipes.append(worker.stdout)
        for number, _ in enumerate(starts):
            pipe = pipes[number % count] if number % count < len(pipes) else None
            line = pipe.readline() if pipe else b""
            yield msgspec.json.decode(line, type=Findings) if line.endswith(b"\n") else None


def _work(home: Home, starts: range, length: int) -> None:
    # The parent has the database open, so there is no WAL to recover and no need of the write
    # lock, whose holder may be waiting for the parent's snapshot to end.
    is_live = os.access(home.path, os.W_OK)
    reader = Reader(home, connect(home.database, "mode=ro")) if is_live else Reader.open(home.path)
    # Each page is read once, so a larger cache would only crowd out the processor's own.
    reader.db.execute("PRAGMA cache_size = 32")
    for start in starts:
        with reader.snapshot():
            found = check_range(LedgerSource(reader), start, min(start + length, starts.stop))
        sys.stdout.buffer.write(msgspec.json.encode(found) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    first, size, stride, length = map(int, sys.argv[2:])
    _work(Home(Path(sys.argv[1])), range(first, size, stride), length)
