"""nono-py's audit log, of its smallest events: `NAME FOLDER EVENTS` prints JSON."""

import json
import sys
import time
from pathlib import Path

from nono_py import audit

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


if __name__ == "__main__":
    name, folder, events = sys.argv[1:]
    print(json.dumps({"fill": fill, "read": read}[name](Path(folder), int(events))))
