"""Measurements inside the installed wheel's environment: `NAME NUMBER...` prints JSON."""

import asyncio
import base64
import io
import json
import random
import shutil
import statistics
import sys
import sysconfig
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import uvloop

from ledger.config.settings import load_settings
from ledger.engine.engine import open_engine
from ledger.ids import new_id
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.redaction.redactor import Redactor
from ledger.store.async_writer import open_writer
from projections.exports.bundle import write_bundle
from projections.query.filters import Filters

# Last on the path, so that only `tests` comes from the checkout.
sys.path.append(str(Path(__file__).parents[3]))
from tests.bench.bench import newest_story
from tests.ledger import samples

_COMMANDS = (
    "pwd",
    "grep -rn TODO src",
    "git log --oneline -20",
    "cat src/part0/module0.py | head -n 20",
)
_PIPE_BYTES = 65_536


async def append(commits, writers):
    """Events a second. Each writer waits for its five events to be durable before the next."""
    opened = AsyncExitStack()
    store = await opened.enter_async_context(open_writer(load_settings().term_mcp_home))
    engine, session_id, before = store.writer.id, new_id(), store.writer.reader.size()

    def add_run(transaction):
        proposal = samples.propose("grep -rn TODO src", session_id=session_id, engine=engine)
        story = transaction.apply(Story(Plan(new_id())), proposal)
        story = transaction.apply(story, samples.start(engine))
        transaction.apply(story, samples.finish(engine))
        return transaction.size

    async def write():
        return [await store.transact(add_run) for _ in range(commits // writers)][-1]

    began = time.perf_counter()
    sizes = await asyncio.gather(*(write() for _ in range(writers)))
    await opened.aclose()
    seconds = time.perf_counter() - began
    assert max(sizes) - before == commits * 5
    return commits * 5 / seconds


async def policy(repeats):
    """Median microseconds for a decision on each command."""
    async with open_engine(load_settings()) as engine:
        judge = engine._services.policy.judge
        assert all(judge(command).decision.verdict == "run" for command in _COMMANDS)
        return {one: _median_s(partial(judge, one), repeats) * 1e6 for one in _COMMANDS}


async def redaction(repeats):
    """Megabytes a second for each kind of output, fed as a pipe delivers them."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    noise = random.Random(0).randbytes(1 << 20)
    result = b"tests/test_app.py::test_%d \x1b[32mPASSED\x1b[0m\x1b[32m [ 50%%]\x1b[0m\n"
    frames = b"".join(b"\r%3d%% |%-25s|" % (n, b"#" * (n // 4)) for n in range(101))
    kinds = {
        "the standard library's source": b"".join(path.read_bytes() for path in sources),
        "a coloured test log": b"".join(result % n for n in range(20_000)),
        "progress bars": (frames + b"\n") * 300,
        "a list of hashes": noise.hex("\n", 32).encode(),
        "base64": base64.encodebytes(noise),
        "a program": Path(shutil.which("git")).read_bytes(),
    }
    redactor = Redactor.for_workspace(load_settings())

    def rate(output):
        data = output + b"\nghp_" + b"aB3" * 12 + b"\n"

        def redact():
            stream = redactor.stream()
            for start in range(0, len(data), _PIPE_BYTES):
                last = stream.feed(data[start : start + _PIPE_BYTES])
            assert b"aB3aB3" not in last + stream.finish()

        redact()
        return len(data) / 1e6 / _median_s(redact, repeats)

    return {kind: rate(output) for kind, output in kinds.items()}


async def proof(repeats):
    """Median milliseconds to open the ledger, find one plan, and write it with its proof."""
    home = load_settings().term_mcp_home
    filters = Filters(plan=newest_story(home).plan.id)

    def export():
        bundle = io.BytesIO()
        assert write_bundle(home, bundle, filters).plans == 1
        assert b'"proof"' in bundle.getvalue()

    return _median_s(export, repeats) * 1000


def _median_s(work, repeats):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


if __name__ == "__main__":
    measure = {one.__name__: one for one in (append, policy, redaction, proof)}[sys.argv[1]]
    print(json.dumps(uvloop.run(measure(*map(int, sys.argv[2:])))))
