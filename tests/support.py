"""Helpers that tests in several folders share."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TERM_MCP = str(Path(sys.executable).with_name("term-mcp"))


def term_mcp(*arguments, stdin="", cwd=None, **variables):
    """Run the real command. Upper-case keywords are added to its environment."""
    return subprocess.run(
        [TERM_MCP, *map(str, arguments)],
        input=stdin,
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in variables.items()}},
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=120,
    )


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    command = ["git", "-C", str(folder), *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def complaints(said):
    """On a loaded machine, a process may say that it waits for a lock."""
    return "".join(line for line in said.splitlines(True) if "Waiting for it" not in line)


def eventually(probe, seconds=30):
    """The first true value of `probe()`."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value
