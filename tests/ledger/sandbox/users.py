"""Runs the real `term-mcp`, or plain bash, as root or as an ordinary user."""

import os
import subprocess
import sys
from pathlib import Path

from tests.ledger.sandbox.harness import lacking
from tests.support import ROOT, TERM_MCP

NOBODY = 65534


class User:
    def __init__(self, switch, folders):
        """With `switch`, root becomes `nobody`, who is given `folders`."""
        self._switch = switch
        self._folders = folders

    def run(self, command, workspace, **variables):
        """`term-mcp run` in trusted mode, at the full level."""
        settings = {"APPROVAL_MODE": "trusted", "SANDBOX": "required", "WORKSPACE_ROOT": workspace}
        argv = [TERM_MCP, "run", command, "--timeout", "200"]
        result = self._start(argv, workspace, settings | variables)
        if "SANDBOX=required" in result.stderr:
            lacking(f"the full level: {result.stderr}")
        assert not self._switch or Path(os.environ["TERM_MCP_HOME"]).stat().st_uid == NOBODY
        return result

    def bash(self, script, folder, **variables):
        return self._start(["bash", "--noprofile", "--norc", "-c", script], folder, variables)

    def _start(self, argv, folder, variables):
        return subprocess.run(
            [*(as_nobody(*self._folders) if self._switch else []), *argv],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )


def as_nobody(*own):
    """A mount namespace in which an ordinary user can get to toolchains under root's home."""
    subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", *own], check=True)
    toolchains = [os.environ["RUSTUP_HOME"], os.environ["PYENV_ROOT"], sys.base_prefix, sys.prefix]
    needed = map(Path, (*own, ROOT, *toolchains, *os.environ["PATH"].split(":")))
    closed, binds = set(), []
    for path in sorted(path for path in needed if path.is_absolute() and path.is_dir()):
        if barrier := next((p for p in reversed(path.parents) if not p.stat().st_mode & 1), None):
            closed.add(barrier)
            binds += ["--dir", path, "--bind", path, path]
    covers = [word for folder in closed for word in ("--tmpfs", folder)]
    switch = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return ["bwrap", "--dev-bind", "/", "/", *covers, *binds, "--", *switch]
