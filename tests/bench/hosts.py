"""What a host waits for around each of its own tools."""

import json
import subprocess
import time
from functools import partial

from tests.bench import environments
from tests.bench.driver import WrongAnswer, expect
from tests.bench.project import make_project
from tests.bench.report import alone, interleaved, timed


def hook(bench):
    project, home, programs = bench.folder("project"), bench.large_home, environments.ours()
    target = make_project(project, 0.1 if bench.quick else 1)[0]
    options = bench.options(home, project, {"APPROVAL_MODE": "trusted"})

    def call_ms(tool, event="PreToolUse", answer=""):
        given = {"pattern": "."} if tool == "Grep" else {"file_path": str(target)}
        payload = {
            "hook_event_name": event,
            "session_id": "s",
            "tool_name": tool,
            "tool_input": given,
        }
        if event == "PostToolUse":
            call_ms(tool)
            target.write_text(f"# {time.time_ns()}\n")
        argv, began = [programs / "term-mcp", "hook", "claude-code"], time.perf_counter()
        done = subprocess.run(
            argv, input=json.dumps(payload).encode(), capture_output=True, **options
        )
        taken_ms = (time.perf_counter() - began) * 1000
        if done.returncode or (done.stdout and not answer):
            raise WrongAnswer(done.stdout + done.stderr)
        expect(answer, done.stdout.decode())
        return taken_ms

    samplers = {
        "before a read": partial(call_ms, "Read"),
        "before a search": partial(call_ms, "Grep", answer="terminal_run"),
        "before an edit": partial(call_ms, "Edit"),
        "after an edit": partial(call_ms, "Edit", "PostToolUse"),
    }
    bare = partial(timed, partial(subprocess.run, [programs / "python", "-c", ""], **options))
    with bench.stdio(home, project, APPROVAL_MODE="trusted") as server:
        # A write waits for the first save.
        server.handshake().run("touch ready", "succeeded")
        medians = interleaved({**samplers, "python": bare}, bench.count(41))
    note = f"{bench.events:,} events; Python alone starts in {medians.pop('python'):.0f} ms"
    for name, median in medians.items():
        yield alone(name, median, "ms", at_most=40, note=note)
    for name, median in interleaved(samplers, bench.count(11)).items():
        yield alone(f"{name}, with no server", median, "ms")
    expect("Edit", bench.cli(home, "log", "--workspace", str(project)))
