"""A server whose TMPDIR is really full for a while, mounted where only the test sees it."""

import json
import subprocess
import sys

from tests.support import ROOT, git

# Prints the reply to each command of argv[1:], of which `fill` and `free` act on the disk instead.
CLIENT = """
import json, os, subprocess, sys
from contextlib import closing
from tests.transport.mcp.harness import Stdio
filler, replies = os.environ["TMPDIR"] + "/filler", []
with closing(Stdio(APPROVAL_MODE="trusted")) as server:
    for command in sys.argv[1:]:
        if command == "fill":
            subprocess.run(["cp", "/dev/zero", filler], capture_output=True)
        elif command == "free":
            os.unlink(filler)
        else:
            replies.append(server.fields("run", command=command))
print(json.dumps(replies))
"""


def replies(tmp_path, *commands):
    (disk := tmp_path / "disk").mkdir()
    mount = ["--dev-bind", "/", "/", "--size", str(1 << 20), "--tmpfs", disk]
    command = ["bwrap", *mount, "--setenv", "TMPDIR", disk, sys.executable, "-c", CLIENT, *commands]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_write_fails_in_words_and_git_is_guarded_afterwards(workspace, tmp_path):
    git(workspace, "switch", "--quiet", "--create", "other")
    (workspace / ".mcp.json").write_text("{}")
    git(workspace, "add", ".")
    git(workspace, "commit", "--quiet", "--message", "Add a protected file")
    git(workspace, "switch", "--quiet", "main")
    _, failed, switched = replies(tmp_path, "ls", "fill", "touch a", "free", "git switch other")
    assert failed["status"] == "failed" and "No space left on device" in failed["reasons"][0]
    assert switched["status"] == "failed" and ".mcp.json" in switched["stderr"]
    assert git(workspace, "branch", "--show-current") == "main\n"
