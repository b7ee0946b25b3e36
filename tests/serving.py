"""Starts a real `term-mcp serve` on a free port.

with serving(APPROVAL_MODE="confirm") as server:
    server.agent.post("/mcp", json=...)
"""

import os
import signal
import subprocess
import tempfile
from contextlib import contextmanager

import httpx

from tests.support import TERM_MCP


class Server:
    """`agent`, `operator` and `stranger` are httpx clients with that role's token, or none."""

    def __init__(self, process, log_file, environment):
        self.process = process
        self._log_file = log_file
        self.banner = ""
        while not (line := process.stdout.readline()).startswith("Ready"):
            assert line, f"the server did not start: {self.log()}"
            self.banner += line
        shown = {line[:16].strip(): line[16:].split()[0] for line in self.banner.splitlines()}
        self.url = shown["Console"].rstrip("/")
        self.mcp_url = shown["MCP"]
        self.port = int(self.url.rpartition(":")[2])
        self.auth_token = environment.get("AUTH_TOKEN") or shown["Agent token"]
        self.operator_token = environment.get("OPERATOR_TOKEN") or shown["Operator token"]
        self.agent = self._client(self.auth_token)
        self.operator = self._client(self.operator_token)
        self.stranger = self._client(None)

    def log(self):
        """All that it has written to stderr."""
        return os.pread(self._log_file.fileno(), 1 << 24, 0).decode(errors="replace")

    def stop(self, number=signal.SIGTERM):
        """Returns the exit code."""
        self.process.send_signal(number)
        return self.process.wait(60)

    def _client(self, token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        # Plain HTTP needs no certificates, and loading them is slow.
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )


@contextmanager
def serving(*arguments, port=0, cwd=None, **variables):
    """Upper-case keywords join its environment. To restart one, pass its port and tokens."""
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    with (
        tempfile.TemporaryFile() as log_file,
        subprocess.Popen(
            [TERM_MCP, "serve", "--port", str(port), *map(str, arguments)],
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
        ) as process,
    ):
        try:
            server = Server(process, log_file, environment)
            with server.agent, server.operator, server.stranger:
                yield server
            server.stop()
        finally:
            process.kill()
