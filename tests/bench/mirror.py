"""Many machines push to one mirror at once. The clients and the server share this machine."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from projections.mirror.push import push, set_up
from tests.bench.fill import fill
from tests.postgres import running_server

LEDGERS = 50
EVENTS = 20_000
_IDLE_PUSHES = 5
_SIZE = """
SELECT sum(pg_total_relation_size(oid)) FROM pg_class
WHERE relnamespace = 'term_mcp'::regnamespace AND relkind = 'r'
"""


def measure(scratch: Path) -> dict[str, float]:
    homes = [scratch / f"machine_{number}" for number in range(LEDGERS)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        list(pool.map(fill, homes, [EVENTS] * LEDGERS))
    with running_server() as server:
        set_up(server.url("postgres"))
        for home in homes:
            server.add_role(home.name, "IN ROLE term_mcp_machine")
        total = LEDGERS * EVENTS
        seconds = _push_together(server, homes)
        size_bytes = _stored_bytes(server, "size")
        idle_seconds = _push_together(server, homes, times=_IDLE_PUSHES)
        _push_together(server, homes, with_private=True)
        return {
            "events pushed a second": total / seconds,
            "pushes with nothing new a second": LEDGERS * _IDLE_PUSHES / idle_seconds,
            "bytes an event": size_bytes / total,
            "bytes an event with private bodies": _stored_bytes(server, "private_size") / total,
        }


def _push_together(server, homes, times=1, with_private=False):
    """Seconds from the common start, with Python loaded, until the last pusher has ended."""
    context = multiprocessing.get_context("fork")
    ready = context.Barrier(len(homes) + 1)

    def machine(home):
        ready.wait()
        for _ in range(times):
            push(home, server.url("postgres", home.name), with_private=with_private)

    pushers = [context.Process(target=machine, args=(home,)) for home in homes]
    for pusher in pushers:
        pusher.start()
    ready.wait()
    began = time.perf_counter()
    for pusher in pushers:
        pusher.join()
    seconds = time.perf_counter() - began
    assert not any(pusher.exitcode for pusher in pushers), "a push failed"
    return seconds


def _stored_bytes(server, column):
    with server.connect("postgres") as admin:
        (held,) = admin.execute(f"SELECT sum({column}) FROM term_mcp.ledgers").fetchone()
        assert held == LEDGERS * EVENTS
        return int(admin.execute(_SIZE).fetchone()[0])
