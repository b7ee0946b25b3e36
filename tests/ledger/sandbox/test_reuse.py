"""A write's sandbox serves the next write, which must find it as if it were new."""

import os

import pytest

from tests.ledger.sandbox.harness import sleepers, unique_seconds

pytestmark = pytest.mark.anyio
# The launcher's start time tells sandboxes apart, where the number of a namespace may come again.
WHICH = "cut -d ' ' -f 22 /proc/1/stat"
STATE = (
    "ls /dev /dev/shm; readlink /dev/stdin; ulimit -n; nice; taskset -cp $$ | cut -d : -f 2; "
    "chrt -p $$ | cut -d : -f 2; ipcs"
)
LASTING_CHANGES = (
    "touch /dev/shm/left",
    "ln -sf /dev/null /dev/stdin",
    "prlimit --pid 1 --nofile=100",
    "renice -n 5 -p 1",
    "chrt --batch -p 0 1",
    "ipcmk -M 4096",
    "ipcmk -S 1",
    "ipcmk -Q",
    *["taskset -p 1 1"] * (len(os.sched_getaffinity(0)) > 1),
)


async def write(box, script):
    result = await box.sh(script, writes=True)
    assert result.code == 0, result.stderr
    return result.stdout


async def test_the_next_write_gets_the_sandbox_but_none_of_the_processes(start):
    box, seconds = await start(), unique_seconds()
    box.sandbox.expect_writes()
    first = await write(box, f"setsid sleep {seconds} & (trap '' TERM; sleep {seconds}) & {WHICH}")
    assert sleepers(seconds) == []
    assert await write(box, WHICH) == first
    assert await write(box, "echo $$") != await write(box, "echo $$")


async def test_a_write_that_leaves_its_mark_on_the_sandbox_is_the_last_in_it(start):
    box = await start()
    box.sandbox.expect_writes()
    new = await write(box, STATE)
    for change in LASTING_CHANGES:
        used = await write(box, f"{change} > /dev/null && {WHICH}")
        assert await write(box, STATE) == new, change
        assert await write(box, WHICH) != used, change
