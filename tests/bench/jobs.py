"""What background and interactive runs cost."""

import time

from tests.bench import usage
from tests.bench.calls import call_medians, rested_medians
from tests.bench.report import added, alone, interleaved, timed

_IDLE_S = 3
_CALCULATOR = "while read -rp '>>> ' line; do echo $((line)); done"


def jobs(bench):
    def start():
        return bench.stdio(workspace=bench.folder("project"), APPROVAL_MODE="trusted")

    with start() as busy, start() as idle:
        servers = {"beside a server": busy.handshake(), "alone": idle.handshake()}
        server = busy.tool("run", command="sleep 999 > log &")
        medians = call_medians(servers, "pwd", "project", bench.count(50), block=5)
        yield added("a background run adds to `pwd`", medians, "ms", at_most=1)
        medians = rested_medians(servers, "touch a", "succeeded", bench.count(20))
        yield added("a background run adds to `touch a`", medians, "ms", at_most=1)
        time.sleep(1.5)
        before_ms = usage.processor_ms(busy.process.pid)
        time.sleep(_IDLE_S)
        share = (usage.processor_ms(busy.process.pid) - before_ms) / _IDLE_S / 10
        assert busy.tool("output", plan_id=server["plan_id"])["status"] == "running"
        yield alone("processor, with an idle background run", share, "%")
        repl = idle.tool("run", command=_CALCULATOR, interactive=True, wait_seconds=30)

        def ask():
            answer = idle.tool("input", plan_id=repl["plan_id"], text="6 * 7\n")
            assert answer["stdout"].endswith("42\n>>> "), answer

        median = interleaved({"ours": lambda: timed(ask)}, bench.count(20))["ours"]
        yield alone("an input, until the next prompt", median, "ms", note="50 ms of it is silence")
