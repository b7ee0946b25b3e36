"""Stands between a real client and the server, so that every message can be checked."""

import http.client
import json
import sys
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support import TERM_MCP
from tests.transport.mcp.harness import TOKEN
from tests.transport.mcp.wire_types import Conversation

CLIENTS = Path(__file__).parent.parent / "clients"


class Tap:
    """`command` starts a stdio server. Closing checks all that each such server sent."""

    def __init__(self, folder):
        self._folder = folder
        self.prefix = [sys.executable, str(CLIENTS / "tap.py"), str(folder)]
        self.command = [*self.prefix, TERM_MCP, "stdio"]
        folder.mkdir()

    def server_pids(self):
        return [int(log.name) for log in self._folder.iterdir()]

    def close(self):
        checked = 0
        for log in self._folder.iterdir():
            conversation = Conversation()
            for line in log.read_bytes().splitlines():
                is_ours = line.startswith(b"<")
                checked += is_ours
                hear = conversation.server_sent if is_ours else conversation.client_sent
                hear(json.loads(line[1:]))
        assert checked


class Relay(ThreadingHTTPServer):
    """Passes `url` on to a served port. Closing checks all that the server sent.

    `adds_token` is for a client that cannot send a header.
    """

    def __init__(self, served, *, adds_token=False):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.served = served
        self.added = {"Authorization": f"Bearer {TOKEN}"} if adds_token else {}
        self.exchanges = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()
        assert self.exchanges
        for request, lines in self.exchanges:
            conversation = Conversation()
            with suppress(ValueError):
                conversation.client_sent(json.loads(request))
            conversation.server_sent(messages_in(lines))


def messages_in(lines):
    """Of a JSON body or an event stream."""
    texts = (line.removeprefix(b"data: ") for line in lines)
    return [json.loads(text) for text in texts if text.startswith((b"{", b"["))]


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        relay, port = self.server, self.server.served.port
        body, lines = self.rfile.read(int(self.headers.get("Content-Length", 0))), []
        ours, theirs = f"127.0.0.1:{relay.server_port}", f"127.0.0.1:{port}"
        headers = {name: value.replace(ours, theirs) for name, value in self.headers.items()}
        upstream = http.client.HTTPConnection("127.0.0.1", port)
        with suppress(ConnectionError), closing(upstream):
            upstream.request(self.command, self.path, body, headers | relay.added)
            response = upstream.getresponse()
            # The shell's own refusals, such as of a foreign origin, are not MCP messages.
            if response.status not in (401, 403):
                relay.exchanges.append((body, lines))
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.send_header("Connection", "close")
            self.end_headers()
            for line in response:
                lines.append(line)
                self.wfile.write(line)

    do_POST = do_GET = do_DELETE = forward
