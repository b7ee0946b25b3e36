"""The ledger: appends, and the commands that read a large one."""

import json
from contextlib import ExitStack, closing
from functools import partial

from ledger.store.reader import Reader
from tests.bench.bench import newest_story
from tests.bench.calls import call_medians, launch_ms
from tests.bench.driver import expect
from tests.bench.report import alone, interleaved, timed, versus

WRITERS = 32
MAX_MIB = 150
# The peers are slow to fill, and are compared by rate, so a smaller log serves.
MAX_PEER_EVENTS = 250_000
CONSOLE_PAGE = "/api/plans"


def append(bench):
    commits = WRITERS * bench.count(100)

    def peer(threads):
        return bench.worker("eventsourcing", "append", bench.folder("peer"), commits, threads)

    samplers = {
        "term-mcp": partial(bench.worker, "term-mcp", "append", commits, WRITERS),
        f"eventsourcing, {WRITERS} threads": partial(peer, WRITERS),
        "eventsourcing, one thread": partial(peer, 1),
    }
    rates = interleaved(samplers, bench.count(5), warm_up=0)
    yield versus(f"durable, {WRITERS} writers of 5 events", rates, "events/s", at_least=4)


def growth(bench):
    """What reading one large file again and again adds to the ledger."""
    reads, workspace = bench.count(60), bench.folder("logs")
    lines = [f"GET /items/{n} took {n * n % 997} ms\n" for n in range(50_000)]
    for work, version in {
        "the same": lambda _: lines[:34_000],
        "edited between reads": lambda n: [*lines[: n * 500], "edited\n", *lines[n * 500 : 34_000]],
        "growing past the limit": lambda n: lines[: 40_000 + n * 100],
    }.items():
        home = bench.folder("home")
        with bench.stdio(home, workspace) as server:
            server.handshake()
            for number in range(reads):
                (workspace / "large.log").write_text("".join(version(number)))
                server.run("cat large.log", "/items/0 ")
            wal_mb = (home / "ledger.db-wal").stat().st_size / 1e6
            with closing(Reader.open(home)) as reader:
                (pages,) = reader.db.execute("PRAGMA page_count").fetchone()
                (page_bytes,) = reader.db.execute("PRAGMA page_size").fetchone()
        note = f"and a WAL of {wal_mb:.1f} MB while the server runs"
        yield alone(f"{reads} reads of 1 MB, {work}", pages * page_bytes / 1e6, "MB", note=note)


def _against_peer(bench, arguments, check, peer, ratio):
    """Our time is the whole command's. The peer's leaves out its start-up."""
    folder, events, peaks = bench.folder("peer"), min(bench.events, MAX_PEER_EVENTS), []
    bench.worker(peer, "fill", folder, events)

    def ours():
        seconds, peak_mib, printed = bench.heavy_cli(*arguments)
        check(printed.read_text())
        peaks.append(peak_mib)
        return bench.events / seconds

    samplers = {"term-mcp": ours, peer: partial(bench.worker, peer, "read", folder, events)}
    rates = interleaved(samplers, bench.count(3), warm_up=0)
    yield versus(" ".join(arguments), rates, "events/s", at_least=ratio)
    yield alone("  peak memory", max(peaks), "MiB", at_most=MAX_MIB)


def _heavy(bench, arguments, last_lines_hold):
    seconds, peak_mib, printed = bench.heavy_cli(*arguments)
    with open(printed, "rb") as file:
        size = file.seek(0, 2)
        file.seek(max(0, size - 65_536))
        expect(last_lines_hold, file.read().decode(errors="replace"))
    note = f"{bench.events:,} events, {size / 2**20:,.1f} MiB printed"
    yield alone(" ".join(arguments)[:46], seconds, "s", note=note)
    yield alone("  peak memory", peak_mib, "MiB", at_most=MAX_MIB)


def verify(bench):
    def check(printed):
        expect(bench.events, [json.loads(printed)["events"]])

    yield from _against_peer(bench, ("ledger", "verify", "--json"), check, "nono-py", 3)


def replay(bench):
    def check(printed):
        expect(str(bench.events), printed.replace(",", ""))

    yield from _against_peer(bench, ("ledger", "replay", "--quiet"), check, "eventsourcing", 4)
    yield from _heavy(bench, ("ledger", "replay", "--since", "7d", "--grep", "pytest"), "pytest")


def export(bench):
    plan_id = newest_story(bench.large_home).plan.id
    for name, holds in (
        ("receipts", plan_id),
        ("bundle", '"end"'),
        ("csv", plan_id),
        ("html", "</html>"),
    ):
        yield from _heavy(bench, ("export", "--format", name), holds)
    yield from _heavy(bench, ("export", "--format", "bundle", "--share-safe"), '"end"')
    bundle = str(bench.scratch / "large.bundle")
    bench.cli(bench.large_home, "export", "--format", "bundle", "-o", bundle)
    yield from _heavy(bench, ("verify", bundle), "complete")
    one_plan = ("export", "--format", "bundle", "--plan", plan_id)
    yield from _heavy(bench, one_plan, '"proof"')
    median = bench.worker("term-mcp", "proof", bench.count(51), home=bench.large_home)
    yield alone("one plan with its proof, beyond start-up", median, "ms", at_most=10)


def scale(bench):
    """Comes after the sections that count the large ledger's events, since it adds some."""
    homes = {"large": bench.large_home, "empty ledger": bench.folder("home")}
    row = partial(versus, unit="ms", at_most=1.2)
    size, rounds = f"{bench.events:,} events", bench.count(15)

    def medians(sampler_for):
        return interleaved({name: sampler_for(home) for name, home in homes.items()}, rounds)

    def command_ms(home, *arguments, output=""):
        return timed(partial(bench.cli, home, *arguments, output=output))

    def show(home):
        plan_id = newest_story(home).plan.id
        return partial(command_ms, home, "show", plan_id[:13], output=plan_id)

    def launch(home):
        return partial(launch_ms, partial(bench.stdio, home), lambda one: one.run("pwd", "/"))

    yield row(f"launch and a first call, {size}", medians(launch))
    yield row(f"approvals, {size}", medians(lambda home: partial(command_ms, home, "approvals")))
    yield row(f"show, {size}", medians(show))
    with ExitStack() as stack:
        servers = {n: stack.enter_context(bench.stdio(h)).handshake() for n, h in homes.items()}
        yield row(f"a call, {size}", call_medians(servers, "pwd", str(bench.repository), rounds))
        # Both pages are full, so that they differ only in what lies behind them.
        call_medians(servers, "pwd", str(bench.repository), 1, block=50)
    with ExitStack() as stack:
        sites = {h: stack.enter_context(bench.http(h)).handshake() for h in homes.values()}
        pages = medians(lambda home: partial(timed, sites[home].console, CONSOLE_PAGE, "pwd"))
        yield row(f"one console page, {size}", pages)
