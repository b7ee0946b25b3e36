"""What the peers do not have, against fixed targets."""

import os
import statistics
import subprocess
import time
from contextlib import closing
from functools import partial

from ledger.store.reader import Reader
from tests.bench import usage
from tests.bench.bench import newest_story
from tests.bench.calls import call_medians, rested_medians
from tests.bench.driver import expect
from tests.bench.report import added, alone, interleaved, timed

# Long enough for the last checkpoint and whatever follows it.
_SETTLE_S = 2


def cli(bench):
    home = bench.folder("home")
    bench.cli(home, "run", "pwd")
    plan_id = newest_story(home).plan.id
    commands = {
        "version": (("version",), "."),
        "approvals": (("approvals", "--json"), "[]"),
        "grants": (("grants", "--json"), "[]"),
        "show": (("show", plan_id), "pwd"),
        "ledger checkpoint": (("ledger", "checkpoint"), "term-mcp/"),
        "recipe list": (("recipe", "list"), "analyze-logs"),
        "run pwd": (("run", "pwd"), str(bench.repository)),
    }
    samplers = {
        name: partial(timed, partial(bench.cli, home, *arguments, output=output))
        for name, (arguments, output) in commands.items()
    }
    for name, median in interleaved(samplers, bench.count(11)).items():
        yield alone(name, median, "ms", at_most=290 if name == "run pwd" else 200)


def policy(bench):
    for command, median in bench.worker("term-mcp", "policy", bench.count(2000)).items():
        yield alone(command, median, "µs", at_most=100)


def redaction(bench):
    for kind, rate in bench.worker("term-mcp", "redaction", bench.count(11)).items():
        yield alone(kind, rate, "MB/s", at_least=300 if kind.endswith("source") else 15)
    workspace = bench.folder("flood")
    lines = (f'password = "{os.urandom(8).hex()}1a"\n' for _ in range(bench.count(1_000_000)))
    size = (workspace / "flood").write_text("".join(lines))
    with bench.stdio(workspace=workspace) as server:
        server.handshake()
        server.run("pwd", "")
        rate = size / 1e3 / timed(server.run, "cat flood", "[REDACTED]")
        yield alone("a call that prints only credentials", rate, "MB/s", at_least=20)
        server.start("cat flood flood flood flood")
        # One of these replies may be the flood's, and the last is taken afterwards.
        worst = max(timed(server.run, "pwd", "") for _ in range(20))
        server.finish("")
        yield alone("the slowest `pwd` beside it", worst, "ms", at_most=200)


def bash(bench):
    """A read in bash beside bare bash. Each is less what its `pwd` costs, such as the commits."""
    env = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    with bench.stdio() as server:
        server.handshake()

        def bare(*argv):
            subprocess.run(argv, cwd=bench.repository, env=env, capture_output=True, check=True)

        for line, output in (
            ("for f in src/part0/*.py; do wc -l $f; done", "module0.py"),
            ("find src -name '*0.py' | xargs grep -c TODO", "module0.py:1"),
            ("wc -l $(git ls-files)", "total"),
            ("git status --short | while read state f; do echo $f; done", "module1.py"),
        ):
            samplers = {
                "line": partial(timed, server.run, line, output),
                "call": partial(timed, server.run, "pwd", str(bench.repository)),
                "bare line": partial(timed, bare, "bash", "--norc", "-c", line),
                "bare call": partial(timed, bare, "pwd"),
            }
            ms = interleaved(samplers, bench.count(30), block=5, warm_up=5)
            ours, theirs = ms["line"] - ms["call"], ms["bare line"] - ms["bare call"]
            note = f"bare {ms['bare line']:.2f} ms; the whole call {ms['line']:.2f} ms"
            yield alone(line[:42], ours - theirs, "ms", at_most=2, note=note)


def confinement(bench):
    workspace = bench.folder("project")
    (workspace / "check.sh").write_text("#!/bin/sh\necho checked $((6 * 7))\n")
    (workspace / "check.sh").chmod(0o755)
    start = partial(bench.stdio, workspace=workspace, APPROVAL_MODE="trusted")

    with start() as confined, start(SANDBOX="off") as free:
        servers = {"confined": confined.handshake(), "SANDBOX=off": free.handshake()}
        medians = call_medians(servers, "pwd", str(workspace), bench.count(50))
        yield added("added to a read", medians, "ms", at_most=0.1)
        medians = call_medians(servers, "./check.sh", "checked 42", bench.count(10), block=5)
        yield added("added to project code, back to back", medians, "ms", at_most=30)
        medians = rested_medians(servers, "./check.sh", "checked 42", bench.count(20))
        yield added("added to project code, after a pause", medians, "ms", at_most=30)


def http(bench):
    # The calls stay within the default RATE_LIMIT_PER_MINUTE.
    with bench.http() as over_http, bench.stdio() as over_stdio:
        servers = {"HTTP": over_http.handshake(), "stdio": over_stdio.handshake()}
        medians = call_medians(servers, "pwd", str(bench.repository), bench.count(40))
    yield added("added to a call", medians, "ms", at_most=1)


def approval(bench):
    """By the ledger's own times: a second process approves while the server waits."""
    home, delays_ms = bench.folder("home"), []
    with bench.stdio(home, bench.folder("project"), APPROVAL_MODE="confirm") as server:
        server.handshake()
        for number in range(bench.count(30)):
            server.call(command=f"mkdir -v folder{number}", wait_seconds=0)
            pending = server.receive()["structuredContent"]
            server.call(plan_id=pending["plan_id"])
            bench.cli(home, "approve", pending["approval_id"])
            expect("succeeded", server.finish(f"folder{number}")["structuredContent"]["status"])
            with closing(Reader.open(home)) as reader:
                plan = reader.story(pending["plan_id"]).plan
            delays_ms.append(plan.start.at_ms - plan.approval.at_ms)
    median, note = statistics.median(delays_ms), f"slowest {max(delays_ms)} ms"
    yield alone("from approval to start", median, "ms", at_most=100, note=note)


def idle(bench):
    seconds = bench.count(10)
    with bench.stdio() as over_stdio, bench.http() as over_http:
        servers = {"stdio": over_stdio.handshake(), "serve": over_http.handshake()}
        for server in servers.values():
            server.run("pwd", str(bench.repository))
        time.sleep(_SETTLE_S)
        before = {name: usage.processor_ms(one.process.pid) for name, one in servers.items()}
        time.sleep(seconds)
        for name, server in servers.items():
            percent = (usage.processor_ms(server.process.pid) - before[name]) / seconds / 10
            yield alone(f"{name}, over {seconds} s", percent, "% CPU", at_most=0.1)
