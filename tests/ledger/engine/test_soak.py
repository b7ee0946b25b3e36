"""Four real servers on one ledger, killed at random. SOAK_KILLS=1000 makes it long."""

import json
import os
import random
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from ledger.plan.lifecycle import ACTIVE
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from projections.query.filters import Filters
from projections.query.history import History
from projections.verification.verifier import verify_ledger
from tests.support import TERM_MCP

SERVERS = 4
KILLS = int(os.environ.get("SOAK_KILLS", "24"))
META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


class Killed(Exception):
    pass


def call(server, tool, **arguments):
    params = {"name": tool, "arguments": arguments, "_meta": META}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    with suppress(BrokenPipeError):
        os.write(server.stdin.fileno(), json.dumps(request).encode() + b"\n")
    line = server.stdout.readline()
    if not line.endswith(b"\n"):
        raise Killed
    return json.loads(line)["result"]["structuredContent"]


def one_life(seed, planned, heard):
    chance = random.Random(seed)
    with subprocess.Popen(
        [TERM_MCP, "stdio"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        killer = threading.Timer(chance.uniform(0, 0.4), server.kill)
        try:
            # One life in four may end during start-up, recovery or the ledger's creation.
            if seed % 4:
                heard.append(call(server, "terminal_run", command="echo first"))
            killer.start()
            for turn in range(100_000):
                if chance.random() < 0.9:
                    heard.append(call(server, "terminal_run", command=f"echo {seed}-{turn}"))
                    continue
                planned.append(
                    call(server, "terminal_plan", command=f"echo {seed}-{turn} >> log")["id"]
                )
                # Often another server's plan, which may be running, done or lost.
                heard.append(call(server, "terminal_run", plan_id=chance.choice(planned[-3:])))
        except Killed:
            killer.join()
        finally:
            server.kill()
    return server.returncode


@pytest.mark.timeout(240 + 2 * KILLS)
def test_killed_servers_lose_nothing_and_repeat_nothing(workspace, home, monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    (workspace / "log").write_text("")
    planned, heard = [], []
    with ThreadPoolExecutor(SERVERS) as pool:
        assert set(pool.map(lambda seed: one_life(seed, planned, heard), range(KILLS))) == {-9}
    Writer(home).close()
    report = verify_ledger(home)
    assert report.ok, report.error
    with closing(Reader.open(home)) as reader:
        stories = {story.plan.id: story for story in History(reader).plans(Filters())}
        assert len(heard) > KILLS // 2 and set(planned) <= set(stories)
        for reply in heard:
            story = stories[reply["plan_id"]]
            assert reply["status"] == story.plan.status.replace("lost", "failed")
            assert reply.get("stdout", "") == reader.output(story).stdout.text()
    statuses = Counter(story.plan.status for story in stories.values())
    assert not ACTIVE & set(statuses)
    lines = Counter((workspace / "log").read_text().split())
    for story in map(stories.get, planned):
        times_run = lines.pop(story.private(story.plan.terms).command.split()[1], 0)
        assert times_run in {"succeeded": (1,), "lost": (0, 1), "cleared": (0,)}[story.plan.status]
    print(f"{KILLS} kills, {report.events} events, {len(heard)} outcomes heard, {dict(statuses)}")
