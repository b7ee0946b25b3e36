"""Stopping, pausing and cleaning up whole process trees."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from ledger.errors import Problem
from ledger.sandbox import job as job_module
from ledger.sandbox.launcher import tree
from tests.ledger.sandbox.harness import sleepers, unique_seconds, until
from tests.support import ROOT

pytestmark = pytest.mark.anyio

# A plain child, one that ignores SIGTERM, and an orphan that does so in a session of its own.
STUBBORN_TREE = """
sleep {0} &
(trap '' TERM; exec sleep {0}) &
(trap '' TERM; setsid sleep {0} &)
echo started; wait
"""
SERVER = """
import asyncio, sys, uvloop
from ledger.config.settings import load_settings
from tests.ledger.sandbox.harness import Driver, open_sandbox

async def main():
    box = Driver(await open_sandbox(load_settings()))
{}
uvloop.run(main())
"""


async def begin(box, script, writes=False):
    job, output = box.job(writes)
    return job, output, asyncio.create_task(job.pipeline([box.spawn("sh", "-c", script)]))


def server(body, *arguments, **variables):
    command = [sys.executable, "-c", SERVER.format(body), *arguments]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE)


async def test_stop_kills_the_whole_tree_and_only_that(start, backend, writes):
    box, seconds, other = await start(backend), unique_seconds(), unique_seconds()
    neighbour, _, waiting = await begin(box, f"sleep {other} & wait", writes)
    job, output, running = await begin(box, STUBBORN_TREE.format(seconds), writes)
    await until(lambda: len(sleepers(seconds)) == 3 and output["stdout"] and sleepers(other))
    job.stop()
    assert (await running).exit_codes == (-signal.SIGTERM,)
    assert (sleepers(seconds), len(sleepers(other))) == ([], 1)
    later = await job.pipeline([box.spawn("echo", "later")])
    assert (later.exit_codes, output["stdout"]) == ((-signal.SIGTERM,), b"started\n")
    await job.close()
    await neighbour.close()
    assert ((await waiting).exit_codes, sleepers(other)) == ((-signal.SIGKILL,), [])


async def test_a_stopped_child_may_clean_up(start):
    box = await start()
    script = "(trap 'echo cleaned; exit' TERM; echo ready; while :; do sleep 0.05; done) & wait"
    job, output, running = await begin(box, script, writes=True)
    await until(lambda: output["stdout"])
    job.stop()
    await running
    await job.close()
    assert output["stdout"] == b"ready\ncleaned\n"


async def test_a_child_that_holds_the_pipe_delays_nothing(start, backend, writes):
    box, seconds = await start(backend), unique_seconds()
    script = f"sleep {seconds} & setsid sleep {seconds} & yes >&2 & sleep 0.05; echo done"
    result = await box.sh(script, writes=writes)
    assert (result.code, result.stdout) == (0, "done\n")
    if not writes:
        await until(lambda: not sleepers(seconds))
    assert sleepers(seconds) == []


async def test_a_background_process_lasts_until_its_job_is_closed(start, backend):
    box, seconds = await start(backend), unique_seconds()
    job, _, running = await begin(box, f"sleep {seconds} &", writes=True)
    await running
    await job.pipeline([box.spawn("true")])
    await until(lambda: sleepers(seconds))
    await job.close()
    assert sleepers(seconds) == []


async def test_pause_holds_the_tree_and_stop_ends_it_anyway(start, backend, writes):
    box, seconds = await start(backend), unique_seconds()
    job, _, running = await begin(box, f"setsid sleep {seconds} & sleep {seconds}", writes)
    for control, state in (
        (job.resume, "S"),
        (job.pause, "T"),
        (job.resume, "S"),
        (job.pause, "T"),
    ):
        control()
        await until(lambda state=state: sleepers(seconds) == [state] * 2)
    assert (await box.sh("echo others run")).code == 0
    job.stop()
    assert (await running).exit_codes == (-signal.SIGTERM,)
    await job.close()
    assert sleepers(seconds) == []


async def test_pause_holds_back_the_next_stage(start):
    box = await start()
    job, output, running = await begin(box, "echo ran")
    job.pause()
    for _ in range(3):
        await box.sh("true")
    assert not running.done()
    job.resume()
    await running
    await job.close()
    assert output["stdout"] == b"ran\n"


async def test_a_job_stopped_while_its_sandbox_starts_runs_nothing(start):
    box = await start()
    job, _, running = await begin(box, "touch ran", writes=True)
    await asyncio.sleep(0)
    job.stop()
    assert (await running).exit_codes == (-signal.SIGTERM,)
    await job.close()
    assert not (box.workspace / "ran").exists()


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_cancelled_start_leaves_a_working_sandbox(start, turns):
    box = await start()
    job, _, running = await begin(box, "true", writes=True)
    for _ in range(turns):
        await asyncio.sleep(0)
    running.cancel()
    await asyncio.wait([running])
    await job.close()
    assert running.cancelled()
    assert (await box.sh("true", writes=True)).code == 0


async def test_a_cancelled_pipeline_is_killed_by_close(start, writes):
    box, seconds = await start(), unique_seconds()
    job, _, running = await begin(box, STUBBORN_TREE.format(seconds), writes)
    await until(lambda: len(sleepers(seconds)) == 3)
    running.cancel()
    await job.close()
    assert sleepers(seconds) == []


async def test_a_dead_launcher_is_a_problem_and_is_replaced(start, writes):
    box, seconds = await start("off"), unique_seconds()
    with pytest.raises(Problem, match="launcher failed: it was killed"):
        await box.sh(f"sleep {seconds} & kill -KILL $PPID; wait", writes=writes)
    await until(lambda: not sleepers(seconds))
    assert (await box.sh("echo again", writes=writes)).stdout == "again\n"


async def test_stop_works_on_a_launcher_that_its_command_keeps_suspended(start, monkeypatch):
    monkeypatch.setattr(job_module, "PATIENCE_SECONDS", 600)
    box, seconds = await start("off"), unique_seconds()
    script = f"trap '' TERM; sleep {seconds} & while kill -STOP $PPID; do sleep 0.01; done"
    job, _, running = await begin(box, script)
    await until(lambda: sleepers(seconds))
    job.stop()
    assert (await asyncio.wait_for(running, 30)).exit_codes == (-signal.SIGKILL,)
    await job.close()
    await until(lambda: not sleepers(seconds))


async def test_a_launcher_that_was_suspended_from_outside_is_woken(
    start, backend, writes, monkeypatch
):
    monkeypatch.setattr(job_module, "PATIENCE_SECONDS", 600)
    box, seconds = await start(backend), unique_seconds()
    job, _ = box.job(writes=writes)
    running = asyncio.create_task(job.pipeline([box.spawn("sleep", seconds)]))
    await until(lambda: sleepers(seconds))

    def suspend_launchers():
        for connection in box.sandbox._launchers._connections:
            tree.send(-connection._process.pid, signal.SIGSTOP)

    suspend_launchers()
    job.stop()
    assert (await asyncio.wait_for(running, 30)).exit_codes == (-signal.SIGTERM,)
    await job.close()
    suspend_launchers()
    assert (await asyncio.wait_for(box.sh("echo next", writes=writes), 30)).stdout == "next\n"


async def test_a_killed_server_leaves_no_process_and_no_lasting_litter(
    start, backend, private_folders
):
    _, temp = private_folders
    survivor, seconds = await start(backend), unique_seconds()
    ours = set(temp.iterdir())
    body = "    await asyncio.gather(*(box.sh(sys.argv[1], writes=w) for w in (False, True, True)))"
    with server(body, STUBBORN_TREE.format(seconds), SANDBOX=backend) as process:
        try:
            await until(lambda: len(sleepers(seconds)) == 9)
            launchers = {each.pid for each in tree.living() if each.parent == process.pid}
        finally:
            process.kill()
    await until(
        lambda: not sleepers(seconds) and launchers.isdisjoint(p.pid for p in tree.living())
    )
    assert len(launchers) >= 3
    assert len(set(temp.iterdir()) - ours) == 1
    await (await start(backend)).sandbox.close()
    assert set(temp.iterdir()) == ours
    await survivor.sandbox.close()
    assert list(temp.iterdir()) == []


async def test_memory_stays_flat_through_200_mb(start):
    await start()
    body = """
    size, tail = 0, b""
    def count(stream, data):
        nonlocal size, tail
        size, tail = size + len(data), (tail + data[-7:])[-7:]
    job = box.sandbox.job(False, False, b"", count)
    script = "head -c 200000000 /dev/zero; echo FAILED"
    await job.pipeline([box.spawn("sh", "-c", script)])
    launcher = await box.sh("grep VmHWM /proc/1/status")
    own = open("/proc/self/status").read().partition("VmHWM:")[2]
    print(size, tail.decode(), launcher.stdout.split()[1], own.split()[0])
    await box.sandbox.close()
"""
    with server(body, SANDBOX="bubblewrap") as process:
        size, tail, launcher_kib, server_kib = process.communicate()[0].split()
    assert (int(size), tail) == (200_000_007, b"FAILED")
    assert int(launcher_kib) < 20 * 1024
    assert int(server_kib) < 100 * 1024
