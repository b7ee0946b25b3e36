"""nono-py's audit log, of its smallest events, and its snapshots. Each prints JSON."""

import json
import statistics
import sys
import time
from pathlib import Path

from nono_py import SnapshotManager, audit

_TIME = "2026-01-01T00:00:00Z"


def fill(folder, events):
    recorder = audit.AlphaRecorder()
    pair = (
        audit.session_started(started=_TIME, command=["grep", "-rn", "TODO", "src"]),
        audit.session_ended(ended=_TIME, exit_code=0),
    )
    with open(folder / audit.AUDIT_EVENTS_FILENAME, "w") as file:
        for number in range(events):
            recorder.write(file, pair[number % 2])


def read(folder, events):
    """Events a second."""
    began = time.perf_counter()
    result = audit.verify_log(folder)
    seconds = time.perf_counter() - began
    assert result["records_verified"] and result["event_count"] == events
    return events / seconds


def snapshots(folder, project):
    """Milliseconds for the first, and for one after each later write."""
    manager, samples = SnapshotManager(str(folder), [project]), []
    for take in (manager.create_baseline, *[manager.create_incremental] * 5):
        with open(f"{project}/notes.txt", "a") as notes:
            notes.write("one more line\n")
        began = time.perf_counter()
        take()
        samples.append((time.perf_counter() - began) * 1000)
    return {"first": samples[0], "later": statistics.median(samples[1:])}


if __name__ == "__main__":
    name, folder, last = sys.argv[1:]
    work, parse = {"fill": (fill, int), "read": (read, int), "snapshots": (snapshots, str)}[name]
    print(json.dumps(work(Path(folder), parse(last))))
