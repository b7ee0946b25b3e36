"""Calls over stdio, beside the two MCP shell servers."""

import itertools
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from tests.bench import environments, usage
from tests.bench.report import interleaved, rested, timed, versus

PEERS = ("mcp-shell-server", "cli-mcp-server")
IN_FLIGHT = 32
PIPELINE = "cat access.log | cut -c1-3 | sort | uniq -c | head -n 5"


def _launchers(bench, workspace=None):
    """Installing and first use happen here, outside any timing."""
    home = bench.folder("home")
    bench.cli(home, "run", "pwd")
    for name in PEERS:
        environments.peer(name)
    peers = {name: partial(bench.peer, name, workspace) for name in PEERS}
    return {"term-mcp": partial(bench.stdio, home, workspace), **peers}


@contextmanager
def _servers(bench, workspace=None):
    with ExitStack() as stack:
        launchers = _launchers(bench, workspace).items()
        yield {name: stack.enter_context(launch()).handshake() for name, launch in launchers}


def call_medians(servers, command, output, rounds, block=20):
    """Milliseconds from request to checked reply, for each server."""
    samplers = {name: partial(timed, one.run, command, output) for name, one in servers.items()}
    return interleaved(samplers, rounds, block, warm_up=block)


def rested_medians(servers, command, output, rounds):
    """For writes. Back to back, each would also wait for what the one before left to do."""
    samplers = {name: partial(rested, one.run, command, output) for name, one in servers.items()}
    return interleaved(samplers, rounds, warm_up=2)


def roundtrip(bench):
    with _servers(bench) as servers:
        for command, output, ratio in (
            ("pwd", str(bench.repository), 0.5),
            ("grep -rn TODO src", "module40.py:121:# TODO: check 40", 0.7),
            ("git status --short", "M src/part1/module1.py", 0.8),
        ):
            medians = call_medians(servers, command, output, bench.count(30))
            yield versus(command, medians, "ms", at_most=ratio)


def concurrency(bench):
    work = ("pwd", str(bench.repository), IN_FLIGHT * (3 if bench.quick else 10), IN_FLIGHT)
    with _servers(bench) as servers:
        samplers = {name: partial(one.calls_a_second, *work) for name, one in servers.items()}
        rates = interleaved(samplers, bench.count(5))
    yield versus(f"pwd, {IN_FLIGHT} calls in flight", rates, "calls/s", at_least=2)


def launch_ms(launch, then=lambda server: None):
    """From launch to the reply to tools/list, and on through `then`."""
    with ExitStack() as stack:
        return timed(lambda: then(stack.enter_context(launch()).handshake()))


def startup(bench):
    launchers = _launchers(bench)

    def medians(*then):
        samplers = {name: partial(launch_ms, one, *then) for name, one in launchers.items()}
        return interleaved(samplers, bench.count(11))

    yield versus("launch to the tools/list reply", medians(), "ms", at_most=0.25)
    first_call = medians(lambda server: server.run("pwd", str(bench.repository)))
    yield versus("launch to the first call's reply", first_call, "ms")

    def later_call_ms(launch):
        with launch() as server:
            server.handshake()
            time.sleep(1)
            return timed(server.run, "pwd", str(bench.repository))

    samplers = {name: partial(later_call_ms, one) for name, one in launchers.items()}
    later = interleaved(samplers, bench.count(7), warm_up=0)
    yield versus("a first call, a second after start-up", later, "ms", at_most=1)


def memory(bench):
    # One at a time, because PSS divides shared pages among all the processes that map them.
    calls, used = bench.count(500), {}
    for name, launch in _launchers(bench).items():
        with launch() as server:
            server.handshake()
            for _ in range(calls):
                server.run("pwd", str(bench.repository))
            used[name] = usage.pss_mib(server.process.pid)
    yield versus(f"process tree (PSS) after {calls} calls", used, "MiB", at_most=1)


def large(bench):
    workspace = bench.folder("logs")
    lines = [f"{200 + n % 4 * 100} GET /items/{n}".ljust(63) + "\n" for n in range(1 << 14)]
    (workspace / "mebibyte.log").write_text("".join(lines))
    (workspace / "access.log").write_text("".join(lines[:1000]))
    with _servers(bench, workspace) as servers:
        medians = call_medians(servers, "cat mebibyte.log", "/items/16383", bench.count(20), 3)
        yield versus("1 MiB of output, repeated", medians, "ms", note="we return both ends")

        def new_output_ms(server):
            (workspace / "new.log").write_text("".join(lines).replace("GET", str(next(marks))))
            return timed(server.run, "cat new.log", "/items/16383")

        marks = itertools.count(100)
        samplers = {name: partial(new_output_ms, one) for name, one in servers.items()}
        yield versus("1 MiB of output, all new", interleaved(samplers, bench.count(40)), "ms")
        medians = call_medians(servers, PIPELINE, "250 500", bench.count(20), 5)
        yield versus("a five-stage pipeline", medians, "ms")
