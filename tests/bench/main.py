"""Measures the built wheel beside its peers, in one interleaved run. Needs Linux.

`fill --events N` instead fills TERM_MCP_HOME with a realistic ledger.
Environments and scratch files go in BENCH_CACHE, by default ~/.cache/term-mcp-bench.
"""

import argparse
import os
import sys
import tempfile
import traceback
from pathlib import Path

from ledger.errors import Problem
from tests.bench import calls, console, features, history, hosts, jobs, network, report, storage
from tests.bench.bench import Bench
from tests.bench.environments import CACHE
from tests.bench.fill import fill
from tests.bench.session import session
from tests.bench.sizes import sizes


def team_mirror(bench):
    from tests.bench import mirror

    mirror.LEDGERS = bench.count(mirror.LEDGERS)
    for name, value in mirror.measure(bench.folder("mirror")).items():
        target = 50_000 if name == "events pushed a second" else None
        yield report.alone(name, value, "", at_least=target)


SECTIONS = {
    "roundtrip": calls.roundtrip,
    "concurrency": calls.concurrency,
    "startup": calls.startup,
    "memory": calls.memory,
    "large": calls.large,
    "session": session,
    "append": storage.append,
    "growth": storage.growth,
    "verify": storage.verify,
    "replay": storage.replay,
    "export": storage.export,
    "scale": storage.scale,
    "cli": features.cli,
    "policy": features.policy,
    "redaction": features.redaction,
    "bash": features.bash,
    "confinement": features.confinement,
    "http": features.http,
    "approval": features.approval,
    "idle": features.idle,
    "history": history.history,
    "sizes": sizes,
    "log": history.log,
    "diff": console.diff,
    "review": console.review,
    "network": network.network,
    "jobs": jobs.jobs,
    "hook": hosts.hook,
    "mirror": team_mirror,
    # Its half a million files would keep the disk busy under any section after it.
    "large-history": history.large_history,
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="tests/bench/run",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    parser.add_argument("--events", type=int, help="the large ledger's size; default 1000000")
    arguments = parser.parse_args()
    if arguments.events is None:
        arguments.events = 20_000 if arguments.quick else 1_000_000
    if arguments.events < 1000:
        parser.error("--events must be at least 1000")
    if arguments.sections == ["fill"]:
        if not os.environ.get("TERM_MCP_HOME", "").strip():
            parser.error("set TERM_MCP_HOME to a new folder; fill never uses the default one")
    elif unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]}; choose from {', '.join(SECTIONS)}")
    return arguments


def run_sections(bench, names):
    """Returns the sections that broke. A missed target is a result, not a fault."""
    broken = []
    for name in names:
        try:
            for row in SECTIONS[name](bench):
                report.print_row(name, row)
        except Exception:
            traceback.print_exc()
            broken.append(name)
    return broken


def main():
    arguments = parse_arguments()
    if arguments.sections == ["fill"]:
        home = Path(os.environ["TERM_MCP_HOME"].strip()).expanduser().resolve()
        plans = fill(home, arguments.events)
        print(f"{home} holds {arguments.events:,} events in {plans:,} plans.")
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    disk = report.file_system(CACHE)
    if disk in ("tmpfs", "ramfs"):
        sys.exit(f"{CACHE} is in memory, where a commit is free. Set BENCH_CACHE to a real disk.")
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=CACHE) as scratch:
        bench = Bench(Path(scratch), arguments.quick, arguments.events)
        report.print_header(disk, bench.sandbox(), arguments.quick)
        if broken := run_sections(bench, arguments.sections or SECTIONS):
            sys.exit(f"These sections did not finish: {', '.join(broken)}")


if __name__ == "__main__":
    try:
        main()
    except Problem as problem:
        sys.exit(str(problem))
