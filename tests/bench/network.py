"""The proxy beside nono-py's, and what the shared loopback costs. All in a network of its own."""

import os
import shutil
import statistics
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ledger.sandbox.connection import INTERPRETER
from tests.bench import environments, usage
from tests.bench.calls import call_medians, rested_medians
from tests.bench.report import added, alone, interleaved, timed, versus
from tests.ledger.network.world import running_world

_CLIENT = Path(__file__).parent / "workers" / "through_proxy.py"
# A closed connection keeps its port for a minute. Once 14,000 are kept, Linux takes milliseconds to
# find a free one, which would count against whoever came then. All rounds together make 5,000.
_CONNECTIONS = 150
_NONO = """
import nono_py, sys
proxy = nono_py.start_proxy(nono_py.ProxyConfig(allowed_hosts=["listed.test"]))
print(proxy.env_vars()["HTTPS_PROXY"], flush=True)
sys.stdin.read()
"""


def network(bench):
    workspace, policy = bench.folder("project"), bench.folder("policy") / "policy.toml"
    policy.write_text(
        f'allowed_hosts = "listed.test:7000"\nreadable = "{Path(INTERPRETER).parent}"'
    )
    shutil.copy(_CLIENT, workspace)
    with running_world(bench.folder("world")) as world, _nonos_proxy(world) as theirs:
        settings = {"APPROVAL_MODE": "trusted", "POLICY_FILE": str(policy)}
        start = partial(bench.stdio, workspace=workspace, prefix=world.enter, **settings)
        # With the whole network there is no shared loopback, and `touch` gets one of its own.
        with start(ALLOW_NETWORK="listed") as listed, start(ALLOW_NETWORK="true") as whole:
            servers = {"listed": listed.handshake(), "true": whole.handshake()}
            medians = call_medians(servers, "pwd", str(workspace), bench.count(50))
            yield added("added to a read", medians, "ms", at_most=0.1)
            medians = rested_medians(servers, "touch a", "succeeded", bench.count(20))
            yield added("added to a write", medians, "ms", at_most=1)
            yield from _proxy(bench, listed, world, theirs)


def _proxy(bench, server, world, theirs):
    def inside(*arguments):
        result = server.run(f"{INTERPRETER} {_CLIENT.name} {' '.join(arguments)}", "succeeded")
        return float(result["structuredContent"]["stdout"])

    def outside(proxy, *arguments):
        return float(
            world.run("env", f"HTTPS_PROXY={proxy}", INTERPRETER, _CLIENT, *arguments).stdout
        )

    clients = {"ours": inside, "nono-py": partial(outside, theirs), "direct": partial(outside, "")}

    def measured(names, *arguments):
        samplers = {name: partial(clients[name], *arguments) for name in names}
        return interleaved(samplers, 3 if bench.quick else 5)

    def connections(names, remark=""):
        times = measured(names, "connect", str(bench.count(_CONNECTIONS)))
        both = {"ours": times["ours"], "direct": times.pop("direct")}
        return added(f"added to a connection{remark}", both, "ms", at_most=2), times

    row, times = connections(clients)
    yield row
    yield versus("a connection that carries one byte", times, "ms")
    beside = server.tool("run", command="sleep 600; touch b", timeout_seconds=700, wait_seconds=0.2)
    yield connections(("ours", "direct"), ", beside another run")[0]
    server.tool("cancel", plan_id=beside["plan_id"])

    inside("download", "10")
    before_mib = usage.pss_mib(server.process.pid)
    rates = measured(clients, "download", str(bench.count(1000)))
    note = f"direct {rates.pop('direct'):,.0f} MB/s"
    yield alone("one download", rates["ours"], "MB/s", at_least=500, note=note)
    yield versus("one download", rates, "MB/s")
    grown_mib = usage.pss_mib(server.process.pid) - before_mib
    yield alone("memory added by the downloads", grown_mib, "MiB", at_most=5)

    def read_ms():
        return statistics.median(timed(server.run, "pwd", "/") for _ in range(bench.count(500)))

    # A download's two ends keep the processors busy by themselves, so one runs in both cases.
    argv = [*world.enter, INTERPRETER, _CLIENT, "download", "1000000"]
    with subprocess.Popen(argv, env={"PATH": os.defpath}) as unproxied:
        try:
            unproxied_ms = read_ms()
        finally:
            unproxied.kill()
    server.call(command=f"{INTERPRETER} {_CLIENT.name} download 1000000", wait_seconds=1)
    assert server.receive()["structuredContent"]["status"] == "running"
    medians = {"through the proxy": read_ms(), "direct": unproxied_ms}
    yield added("added to a read by a download at full speed", medians, "ms", at_most=2)


@contextmanager
def _nonos_proxy(world):
    argv = [*world.enter, environments.peer("nono-py") / "python", "-I", "-c", _NONO]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as proxy:
        yield proxy.stdout.readline().strip()
