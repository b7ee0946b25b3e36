"""Each thing done to files and jobs, through each interface, on a small and a large input."""

import json
import os
import statistics
from collections import defaultdict
from functools import partial

from tests.bench.driver import expect
from tests.bench.project import TRACKED_FILES, make_project
from tests.bench.report import alone, timed
from tests.support import eventually, git

# The files in the project, the bytes of its one large file, and how often all is repeated.
_SMALL, _LARGE = (8, 50_000, 3), (TRACKED_FILES, 50_000_000, 1)
_EDIT_ALL = "find src -name '*.py' -exec sed -i s/self/this/ {} +"


def sizes(bench):
    small, large = (_medians(bench, *size) for size in (_SMALL, _SMALL if bench.quick else _LARGE))
    for work, milliseconds in large.items():
        yield alone(work, milliseconds, "ms", note=f"a small one {small[work]:,.0f} ms")


def _medians(bench, files, size, repeats):
    project, home, samples = bench.folder("project"), bench.folder("home"), defaultdict(list)
    tracked = make_project(project, max(files / TRACKED_FILES, 0.002))
    git(project, "checkout", "--quiet", "-b", "other")
    for path in tracked:
        path.write_bytes(path.read_bytes().replace(b"self", b"this") + b"# Other\n")
    git(project, "-c", "core.bigFileThreshold=1", "commit", "--quiet", "--all", "--message", "This")
    git(project, "checkout", "--quiet", "-")
    (project / "data").write_text(os.urandom(size // 2).hex("\n", 40))
    os.sync()
    cli = partial(bench.cli, home, workspace=project)
    with (
        bench.http(home, project, APPROVAL_MODE="trusted") as server,
        bench.stdio(home, project, APPROVAL_MODE="confirm") as asking,
    ):
        server.handshake().run("touch ready", "succeeded")
        asking.handshake()
        for _ in range(repeats):
            parts = (
                _changes(server, cli, project),
                _preview(asking, cli),
                _job(server),
                _set_up(cli),
            )
            for work, milliseconds in (figure for part in parts for figure in part):
                samples[work].append(milliseconds)
    return {work: statistics.median(values) for work, values in samples.items()}


def _changes(server, cli, project):
    plan_id, added_ms = _write(server, "git checkout -q other")
    step = f"?step={plan_id}"
    yield "added to a checkout of 2,400 changed files", added_ms
    yield "  `term-mcp diff`", timed(partial(cli, "diff", plan_id, output="+# Other"))
    yield "  the console's diff", timed(server.console, f"/api/changes{step}", "# Other")

    def undo_in_console():
        shown = server.console(f"/api/undo/preview{step}", "module0.py", body={})
        server.console(f"/api/undo{step}", '"id"', body={"seen": json.loads(shown)["seen"]})

    yield "  the console's undo, shown and done", timed(undo_in_console)
    plan_id, added_ms = _write(server, "rm -r src")
    yield "added to `rm -r` of 2,400 files", added_ms
    yield "  `term-mcp undo`", timed(partial(cli, "undo", "--yes", plan_id))
    yield "  `terminal_undo`", timed(_undo, server, _write(server, "rm -r src")[0])
    expect("# Module 0", (project / "src/part0/area0/module0.py").read_text(errors="replace"))
    yield "added to installing 40,500 files", _write(server, "cp -al node_modules src")[1]
    yield "added to removing them", _write(server, "rm -r src/node_modules")[1]
    plan_id, added_ms = _write(server, "date +%N >> data")
    yield "added to a change of a 50 MB file", added_ms
    yield "  `terminal_undo`, of that", timed(_undo, server, plan_id)


def _write(server, line):
    """The plan, and the milliseconds of the call that the line itself did not take."""
    reply = {}
    command = f"TIMEFORMAT=%R; time {line}"
    call = partial(server.tool, "run", command=command, timeout_seconds=300, wait_seconds=300)
    milliseconds = timed(lambda: reply.update(call()))
    expect("succeeded", reply["status"])
    return reply["plan_id"], milliseconds - float(reply["stderr"]) * 1000


def _undo(server, plan_id):
    expect("succeeded", server.tool("undo", plan_id=plan_id, wait_seconds=300)["status"])


def _preview(asking, cli):
    pending = asking.tool("run", command=_EDIT_ALL, wait_seconds=0)
    preview = partial(cli, "preview", pending["approval_id"], output="this")
    yield "`term-mcp preview` of `sed -i` in 2,400 files", timed(preview)
    asking.tool("cancel", plan_id=pending["plan_id"])


def _job(server):
    job = {}
    start = partial(server.tool, "run", command="cat data; echo ready; sleep 600", background=True)
    yield "starting a job that prints 50 MB", timed(lambda: job.update(start(wait_seconds=0)))

    def read(**arguments):
        return server.tool("output", plan_id=job["plan_id"], **arguments)["output"]

    eventually(lambda: "ready" in read(offset=-100))
    yield "  reading its end", timed(lambda: expect("ready", read(offset=-4000)))
    yield "  searching it", timed(lambda: expect("ready", read(pattern="ready")))

    def stop():
        server.tool("cancel", plan_id=job["plan_id"])
        expect("cancelled", server.tool("run", plan_id=job["plan_id"])["status"])

    yield "  stopping it", timed(stop)


def _set_up(cli):
    yield "`term-mcp connect`", timed(partial(cli, "connect", "claude-code", "--yes"))
    yield "`term-mcp doctor`, after all this", timed(partial(cli, "doctor", output="sandbox"))
    cli("disconnect", "claude-code", "--yes")
