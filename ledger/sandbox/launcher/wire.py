"""What the server and a launcher say to each other over their socket pair.

A request is a 4-byte length, then a marshalled tuple: the verb, a job id, and its arguments.
A report is a 4-byte length of its body, a 4-byte job id, a 1-byte kind, then the body. Reports are
plain bytes because the server trusts the launcher less than the launcher trusts the server.
Numbers are little-endian.

The modules in this package run inside the sandbox. They import only one another and the cheapest
parts of the standard library, since a command may have to wait for their start.
"""

import marshal

# TYPE brings keys for the terminal. LINGER asks for an END once the job has no process left.
# CLEAR kills every process. CLEARED answers it, and then READY if the sandbox is fit to use again.
RUN, STOP, PAUSE, RESUME, CLOSE, TYPE, LINGER, CLEAR = range(8)
# END holds the exit codes, and READY what the canary got at, each as ASCII words.
# BYE says that nothing is left running. LIMIT comes before the END of a job that passed one.
# LEFTOVERS comes before the END of a pipeline that left processes running: a name a line.
# SECRET has a body while the terminal reads a password, and none once it has stopped.
STDOUT, STDERR, CAPTURED, END, READY, BYE, LIMIT, LEFTOVERS, SECRET, CLEARED = range(10)
# The bodies of LIMIT, which are also the codes in a run's outcome.
MEMORY, TASKS, SCRATCH = "memory_limit", "process_limit", "scratch_limit"
# The body of LIMIT for a job that was killed at its deadline.
TIME = "time_limit"
LENGTH_BYTES = 4
REPORT_HEAD_BYTES = 9
CHUNK_BYTES = 1 << 16
# Between SIGTERM and SIGKILL.
GRACE_SECONDS = 1.0


def request(*fields: object) -> bytes:
    body = marshal.dumps(fields)  # type: ignore[arg-type]
    return len(body).to_bytes(LENGTH_BYTES, "little") + body


def report(job_id: int, kind: int, body: bytes) -> bytes:
    return (len(body) | job_id << 32 | kind << 64).to_bytes(REPORT_HEAD_BYTES, "little") + body


def report_head(head: bytes) -> tuple[int, int, int]:
    """The body's length, the job id and the kind."""
    number = int.from_bytes(head, "little")
    return number & 0xFFFFFFFF, number >> 32 & 0xFFFFFFFF, number >> 64
