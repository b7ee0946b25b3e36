"""Memory, processes and scratch space. Each script here stops by itself if its limit fails."""

import asyncio
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ledger.sandbox.launcher import limits
from ledger.sandbox.launcher.wire import MEMORY, SCRATCH, TASKS
from tests.ledger.sandbox.harness import lacking, plant

pytestmark = pytest.mark.anyio
MIB = 1 << 20
SMALL = {"MAX_MEMORY_BYTES": 64 * MIB, "MAX_TASKS": 40, "MAX_SCRATCH_BYTES": 16 * MIB}
MEMORY_HOGS = {
    "one process": "held = b'x' * (96 << 20)",
    "a tree": "os.fork(); os.fork(); os.setsid() if os.getpid() != os.getpgrp() else 0\n"
    "held = b'x' * (24 << 20)",
    "shared memory": "m = mmap.mmap(-1, 96 << 20); [m.write(b'x' * (1 << 20)) for _ in range(96)]",
    "a memfd": "fd = os.memfd_create('x'); [os.write(fd, b'x' * (1 << 20)) for _ in range(96)]",
}


def then_wait(statement, seconds=20):
    return f"import mmap, os, tempfile, threading, time\n{statement}\ntime.sleep({seconds})"


@pytest.mark.parametrize("hog", MEMORY_HOGS)
async def test_memory_is_limited_however_it_is_held(start, writes, hog):
    result = await (await start(**SMALL)).python(then_wait(MEMORY_HOGS[hog]), writes=writes)
    assert (result.code, list(result.notes)) == (-signal.SIGKILL, ["memory_limit"])


@pytest.mark.parametrize("backend", ["landlock", "off"])
async def test_the_limits_hold_below_the_full_level(start, backend):
    box = await start(backend, **SMALL)
    for statement, limit in (
        (MEMORY_HOGS["a tree"], "memory_limit"),
        ("[os.fork() for _ in range(6)]", "process_limit"),
        ("f = tempfile.TemporaryFile(); f.write(b'x' * (24 << 20))", "scratch_limit"),
    ):
        big = await start(backend, **SMALL | {"MAX_MEMORY_BYTES": 2048 * MIB})
        driver = box if limit == "memory_limit" else big
        assert list((await driver.python(then_wait(statement), writes=True)).notes) == [limit]


async def test_what_is_shared_or_only_reserved_does_not_count(start):
    statement = "m = mmap.mmap(-1, 8 << 30); held = b'x' * (30 << 20); os.fork(); os.fork()"
    result = await (await start(**SMALL)).python(then_wait(statement, 0.5), writes=True)
    assert (result.code, result.notes) == (0, {})


def test_a_process_that_ends_while_it_is_measured_holds_nothing(tmp_path, monkeypatch):
    most = {MEMORY: 64 * MIB, SCRATCH: 16 * MIB, TASKS: 40, "memory_folders": []}
    meter, read = limits.Meter(most, str(tmp_path)), limits._fields
    argv = [sys.executable, "-c", f"{MEMORY_HOGS['one process']}; print(flush=True); input()"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hog:

        def end_before_the_exact_figure(path):
            if path.endswith("smaps_rollup"):
                hog.communicate(b"\n")
            return read(path)

        hog.stdout.readline()
        assert meter.exceeded([hog.pid]) == MEMORY
        monkeypatch.setattr(limits, "_fields", end_before_the_exact_figure)
        assert (meter.exceeded([hog.pid]), hog.returncode) == (None, 0)


async def test_only_the_read_that_passes_a_limit_is_stopped(start):
    box = await start(**SMALL)
    job, output = box.job()
    script = "until [ -e $TMPDIR/go ]; do sleep 0.05; done; echo done"
    other = asyncio.create_task(job.pipeline([box.spawn("sh", "-c", script)]))
    threads = "[threading.Thread(target=time.sleep, args=[20]).start() for _ in range(60)]"
    assert list((await box.python(then_wait(threads))).notes) == ["process_limit"]
    await box.sh("touch $TMPDIR/go")
    assert ((await other).exit_codes, output["stdout"]) == ((0,), b"done\n")
    await job.close()


async def test_full_scratch_space_can_be_cleared(start):
    box = await start(**SMALL)
    filled = await box.sh("head -c 24M /dev/zero > $TMPDIR/big", writes=True)
    assert list(filled.notes) == ["scratch_limit"]
    assert (await box.sh("rm $TMPDIR/big", writes=True)).notes == {}
    assert (await box.sh("head -c 24M /dev/zero > in-workspace", writes=True)).notes == {}
    assert (await box.sh("echo > /dev/shm/left")).code != 0


async def test_the_kernel_backs_the_limits_up(start):
    machines = Path("/proc/sys/kernel/pid_max").read_text()
    result = await (await start()).sh("cat /proc/self/oom_score_adj; bash -c 'ulimit -u'")
    score, tasks = map(int, result.stdout.split())
    assert score == 1000
    assert 4096 < tasks < 16_000
    assert Path("/proc/sys/kernel/pid_max").read_text() == machines


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (
            """awk 'BEGIN { for (i = 0; i < 4000000; i++) a[i] = i; while (n++ < 1e8); }'""",
            "MEMORY",
        ),
        ("sh fork.sh", "TASKS"),
        ("sh fill.sh tmp", "SCRATCH"),
        ("sh fill.sh dev/shm", "SCRATCH"),
    ],
)
def test_the_reply_names_the_limit(user, workspace, command, named):
    plant(workspace / "fork.sh", "for i in $(seq 80); do sleep 20 & done; wait")
    plant(workspace / "fill.sh", "head -c 24M /dev/zero > /$1/big; sleep 20")
    result = user.run(command, workspace, **SMALL)
    assert result.returncode == 128 + signal.SIGKILL, result.stderr
    assert f"raise MAX_{named}" in result.stderr


def test_runtimes_that_reserve_much_live_within_a_reads_limit(user, workspace):
    for tool in ("java", "node", "go", "chromium"):
        shutil.which(tool) or lacking(tool)
    script = """set -e
        java -Xmx16g -version
        node -p 'new WebAssembly.Memory({initial: 1}).buffer.byteLength'
        go version
        chromium --headless --no-sandbox --disable-gpu --dump-dom 'data:text/html,<p>drawn'
    """
    plant(workspace / "all.sh", script)
    result = user.run("sh all.sh", workspace, MAX_MEMORY_BYTES=2048 * MIB)
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("65536", "go version", "<p>drawn"))
