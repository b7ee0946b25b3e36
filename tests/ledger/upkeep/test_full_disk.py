"""Upkeep on a small file system that is really full, mounted where only the test sees it."""

import json
import os
import subprocess
import sys

import pytest

from ledger.store.writer import Writer
from tests.ledger.samples import add_run
from tests.support import TERM_MCP

DISK_BYTES = 16 << 20
# Runs the commands of argv[1] in turn, and prints the exit code and text of each.
RUNNER = """
import json, subprocess, sys
done = [subprocess.run(c, shell=True, capture_output=True, text=True) for c in sys.argv[1:]]
print(json.dumps([(result.returncode, result.stdout + result.stderr) for result in done]))
"""
FILL = "cat /dev/zero > filler"
LEDGER = f"{TERM_MCP} ledger"


@pytest.fixture
def on_small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()

    def run(*commands):
        mount = ["--dev-bind", "/", "/", "--size", str(DISK_BYTES), "--tmpfs", disk]
        command = ["bwrap", *mount, "--chdir", disk, sys.executable, "-c", RUNNER, *commands]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    return run


def record(home, runs, output_bytes):
    texts = [os.urandom(output_bytes // 2).hex().encode() for _ in range(runs)]
    with Writer(home) as writer:
        writer.transact(lambda t: [add_run(t, writer.id, stdout=text) for text in texts])


def test_a_backup_to_a_full_disk_says_so_and_can_be_tried_again(home, on_small_disk):
    record(home, 40, 200_000)
    _, failed, _, retried = on_small_disk(
        "head -c 12M /dev/zero > filler",
        f"{LEDGER} backup copy",
        "rm filler",
        f"{LEDGER} backup copy && TERM_MCP_HOME=copy {LEDGER} verify",
    )
    assert failed[0] == 1 and "disk is full" in failed[1]
    assert retried[0] == 0, retried[1]


@pytest.mark.parametrize(
    ("runs", "output_bytes", "shrinks"), [(40, 200_000, True), (1500, 3000, False)]
)
def test_prune_makes_room_on_a_full_disk(
    home, tmp_path, on_small_disk, runs, output_bytes, shrinks
):
    record(home, runs, output_bytes)
    there = f"TERM_MCP_HOME=$PWD/home {LEDGER}"
    _, verified, pruned, again, copied = on_small_disk(
        f"cp -a {home} home; {FILL}",
        f"{there} verify",
        f"{there} prune --before now --yes",
        f"{there} verify",
        f"{there} backup {tmp_path}/copy",
    )
    assert verified[0] == 2 and "disk is full" in verified[1] and "prune" in verified[1]
    assert f"from {runs:,} runs" in pruned[1]
    assert pruned[0] == (0 if shrinks else 1) and shrinks != ("another disk" in pruned[1])
    assert (again[0], copied[0]) == (0, 0), (again, copied)
    assert (tmp_path / "copy" / "ledger.db").stat().st_size < (home / "ledger.db").stat().st_size
