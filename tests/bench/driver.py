"""One raw JSON-RPC client for every server, so that no SDK's time is in the figures."""

import http.client
import itertools
import secrets
import shlex
import socket
import subprocess
import time
from contextlib import suppress

import msgspec

from tests.support import eventually

_HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "bench", "version": "1"},
}
# Server -> its tool, and how that takes a command line.
_TOOLS = {
    "term-mcp": ("terminal_run", str),
    "mcp-shell-server": ("shell_execute", shlex.split),
    "cli-mcp-server": ("run_command", str),
}


class WrongAnswer(Exception):
    """A figure for work that was not done would be worthless."""


def expect(wanted, text):
    if wanted not in text:
        raise WrongAnswer(f"Expected {wanted!r} in {text[:2000]!r}")


class Client:
    """A subclass starts `self.process` and moves the messages."""

    def __init__(self, name):
        self._tool, self.spell = _TOOLS[name]
        self._ids = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    def handshake(self):
        self.request("initialize", _HELLO)
        self.receive()
        self.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
        self.request("tools/list", {})
        expect(self._tool, [tool["name"] for tool in self.receive()["tools"]])
        return self

    def request(self, method, params):
        self.send({"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params})

    def receive(self):
        while "id" not in (message := self.next_message()):
            pass
        if "result" not in message:
            raise WrongAnswer(message)
        return message["result"]

    def call(self, **arguments):
        self.request("tools/call", {"name": self._tool, "arguments": arguments})

    def tool(self, name, **arguments):
        """The fields of the reply from one of our tools."""
        self.request("tools/call", {"name": f"terminal_{name}", "arguments": arguments})
        return self.receive()["structuredContent"]

    def start(self, command):
        self.call(command=self.spell(command))

    def finish(self, output):
        result = self.receive()
        text = "".join(part["text"] for part in result["content"])
        if result.get("isError"):
            raise WrongAnswer(text)
        expect(output, text)
        return result

    def run(self, command, output):
        self.start(command)
        return self.finish(output)


class StdioClient(Client):
    def __init__(self, name, argv, **options):
        super().__init__(name)
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, **options)

    def send(self, message):
        self.process.stdin.write(msgspec.json.encode(message) + b"\n")
        self.process.stdin.flush()

    def next_message(self):
        if not (line := self.process.stdout.readline()):
            raise WrongAnswer(f"{self.process.args[0]} exited with {self.process.wait()}")
        return msgspec.json.decode(line)

    def stop(self):
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def calls_a_second(self, command, output, total, in_flight):
        began = time.perf_counter()
        for _ in range(in_flight):
            self.start(command)
        for done in range(total):
            self.finish(output)
            if done + in_flight < total:
                self.start(command)
        return total / (time.perf_counter() - began)


class HttpClient(Client):
    """`term-mcp serve`, on one kept-alive connection."""

    def __init__(self, argv, env, **options):
        super().__init__("term-mcp")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._token, self.operator_token = secrets.token_hex(16), secrets.token_hex(16)
        env = {**env, "AUTH_TOKEN": self._token, "OPERATOR_TOKEN": self.operator_token}
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen(
            [*argv, "--port", str(port)], env=env, stdout=quiet, stderr=quiet, **options
        )
        self.url = f"http://127.0.0.1:{port}"
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        self._headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": _HELLO["protocolVersion"],
        }

    def handshake(self):
        eventually(self._connect)
        return super().handshake()

    def send(self, message):
        self._body = self._exchange("POST", "/mcp", self._token, msgspec.json.encode(message))

    def next_message(self):
        # In an event stream, the reply is the last event.
        return msgspec.json.decode(self._body.strip().rpartition(b"\n")[2].removeprefix(b"data:"))

    def console(self, path, wanted, body=None):
        """With a `body`, it is a POST. Returns the answer's text."""
        method, sent = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        expect(wanted, text := self._exchange(method, path, self.operator_token, sent).decode())
        return text

    def stop(self):
        self._connection.close()
        self.process.terminate()

    def _connect(self):
        if self.process.poll() is not None:
            raise WrongAnswer(f"term-mcp serve exited with {self.process.returncode}")
        with suppress(ConnectionRefusedError):
            self._connection.connect()
            return True
        return False

    def _exchange(self, method, path, token, body=None):
        headers = {**self._headers, "Authorization": f"Bearer {token}"}
        self._connection.request(method, path, body, headers)
        response = self._connection.getresponse()
        data = response.read()
        if response.status >= 300:
            raise WrongAnswer(f"{method} {path}: {response.status} {data[:500]!r}")
        if session := response.getheader("Mcp-Session-Id"):
            self._headers["Mcp-Session-Id"] = session
        return data
