"""Drives a real sandbox the way the engine does."""

import asyncio
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from ledger.config.boundary import Boundary
from ledger.config.policy_file import load_operator_policy
from ledger.sandbox.connection import INTERPRETER
from ledger.sandbox.sandbox import Sandbox, SandboxUnavailable
from ledger.sandbox.spawn import Spawn

BACKENDS = ("bubblewrap", "landlock", "off")


def lacking(what):
    """Skip, except in CI, which must have everything."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


async def open_sandbox(settings, or_skip=True):
    try:
        return await Sandbox.open(settings, Boundary(settings, load_operator_policy(settings)))
    except SandboxUnavailable as problem:
        if or_skip:
            lacking(f"{settings.sandbox}: {problem}")
        raise


class Driver:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.workspace = sandbox.environment.workspace

    def spawn(self, *argv, **fields):
        program = shutil.which(argv[0], path="/usr/bin:/bin") or argv[0]
        fields = {"cwd": str(self.workspace), **fields}
        return Spawn(program=program, argv=tuple(map(str, argv)), **fields)

    def job(self, writes=False, network=False, stdin=b""):
        """A job, and its output so far."""
        output = {"stdout": bytearray(), "stderr": bytearray()}
        return self.sandbox.job(writes, network, stdin, lambda s, b: output[s].extend(b)), output

    async def pipeline(self, *spawns, **options):
        job, output = self.job(**options)
        try:
            end = await job.pipeline(spawns)
        finally:
            await job.close()
        text = {name: os.fsdecode(bytes(data)) for name, data in output.items()}
        return SimpleNamespace(
            codes=end.exit_codes, code=end.exit_codes[-1], notes=job.notes, **text
        )

    async def sh(self, script, **options):
        return await self.pipeline(self.spawn("sh", "-c", script), **options)

    async def python(self, script, *arguments, **options):
        spawn = self.spawn(INTERPRETER, "-I", "-S", "-c", script, *arguments)
        return await self.pipeline(spawn, **options)


def plant(path, text="canary"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def unique_seconds():
    """An argument for `sleep` by which a test finds its own processes from outside."""
    return f"600.{int.from_bytes(os.urandom(6), 'big')}"


def sleepers(seconds):
    """The state letter of each living `sleep SECONDS`."""
    states = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (folder / "cmdline").read_bytes() == f"sleep\0{seconds}\0".encode():
                states.append((folder / "stat").read_text().rpartition(") ")[2][0])
    return states


async def until(probe):
    deadline = time.monotonic() + 30
    while not probe():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
