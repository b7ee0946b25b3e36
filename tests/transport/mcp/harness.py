"""The real server, and a client that does only what a test tells it to."""

import itertools
import json
import os
import signal
import subprocess
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import jsonschema

from ledger.store.reader import Reader
from projections.query.filters import Filters
from projections.query.history import History
from tests.serving import serving
from tests.support import TERM_MCP, complaints, eventually, term_mcp
from tests.transport.mcp.wire_types import LEGACY, MODERN, PREFIX, Conversation, each
from transport.mcp.catalog import TOOLS

TOKEN = "agent-token-for-these-tests-0123456789"
FORMS = {"elicitation": {}}
YES = {"action": "accept", "content": {"approve": True}}
CLIENT = {"name": "tester", "version": "1.0"}
OUTPUT_SCHEMAS = {
    tool["name"]: jsonschema.Draft202012Validator(tool["outputSchema"]) for tool in TOOLS
}


def modern_meta(capabilities=None):
    return {
        f"{PREFIX}protocolVersion": MODERN,
        f"{PREFIX}clientCapabilities": capabilities or {},
        f"{PREFIX}clientInfo": CLIENT,
    }


def greeting(version=LEGACY, capabilities=None):
    return {"protocolVersion": version, "capabilities": capabilities or {}, "clientInfo": CLIENT}


def message(method, request_id=None, **params):
    known = {} if request_id is None else {"id": request_id}
    return {"jsonrpc": "2.0", **known, "method": method, "params": params}


def story(plan_id):
    with closing(Reader.open(Path(os.environ["TERM_MCP_HOME"]))) as reader:
        return reader.story(plan_id)


def stories():
    with closing(Reader.open(Path(os.environ["TERM_MCP_HOME"]))) as reader:
        return list(History(reader).plans(Filters()))


def only_plan(status):
    """The ledger's one plan, once it has this status."""
    (found,) = eventually(lambda: [s for s in stories() if s.plan.status == status])
    return found.plan


def event_names(plan_id):
    return [type(event.public).__name__ for event in story(plan_id).events]


def approve(approval_id):
    done = term_mcp("approve", approval_id)
    assert done.returncode == 0, done.stderr


def text_of(result):
    return result["content"][0]["text"]


class Stdio:
    """`version` is the era to speak; None sends no handshake."""

    def __init__(self, version=LEGACY, capabilities=None, **variables):
        self.process = subprocess.Popen(
            [TERM_MCP, "stdio"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {name: str(value) for name, value in variables.items()},
        )
        self.unread = []
        self._meta = modern_meta(capabilities) if version == MODERN else {}
        self._ids = itertools.count(1)
        self._conversation = Conversation()
        self._arrived = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        if version not in (None, MODERN):
            self.greeted = self.result("initialize", **greeting(version, capabilities))
            self.send(message("notifications/initialized"))

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, sent, end=b"\n"):
        self._conversation.client_sent(sent)
        self.write(json.dumps(sent).encode() + end)

    def start(self, method, **params):
        if meta := self._meta | params.pop("_meta", {}):
            params["_meta"] = meta
        self.send(message(method, request_id := next(self._ids), **params))
        return request_id

    def take(self, wanted=lambda message: True):
        with self._arrived:
            found = self._arrived.wait_for(lambda: [m for m in self.unread if wanted(m)], 90)
            assert found, f"the message never came; unread: {self.unread}"
            self.unread.remove(found[0])
        self._conversation.server_sent(found[0])
        return found[0]

    def reply(self, request_id):
        return self.take(lambda m: "method" not in m and each(m)[0].get("id") == request_id)

    def sent(self, method):
        return self.take(lambda m: m.get("method") == method)

    def ask(self, method, **params):
        return self.reply(self.start(method, **params))

    def result(self, method, **params):
        return self.ask(method, **params)["result"]

    def start_tool(self, tool, **arguments):
        return self.start("tools/call", name=f"terminal_{tool}", arguments=arguments)

    def tool(self, tool, **arguments):
        result = self.reply(self.start_tool(tool, **arguments))["result"]
        if "structuredContent" in result:
            OUTPUT_SCHEMAS[f"terminal_{tool}"].validate(result["structuredContent"])
        return result

    def fields(self, tool, **arguments):
        return self.tool(tool, **arguments)["structuredContent"]

    def fields_of(self, request_id):
        return self.reply(request_id)["result"]["structuredContent"]

    def refusal(self, tool, **arguments):
        result = self.tool(tool, **arguments)
        assert result["isError"]
        return text_of(result)

    def answer(self, form, result):
        self.send({"jsonrpc": "2.0", "id": form["id"], "result": result})

    def close(self):
        if self.process.stderr.closed:
            return
        self.process.terminate()
        self.process.wait(60)
        self._reader.join()
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        with self.process.stdout, self.process.stderr:
            assert not (said := complaints(self.process.stderr.read().decode())), said
        self._conversation.server_sent([m for unread in self.unread for m in each(unread)])

    def _read(self):
        for line in self.process.stdout:
            with self._arrived:
                self.unread.append(json.loads(line))
                self._arrived.notify_all()


class Served:
    """`term-mcp serve`, which can be killed and started again on the same port."""

    def __init__(self, **variables):
        self._variables = {"AUTH_TOKEN": TOKEN, "RATE_LIMIT_PER_MINUTE": 10**6, **variables}
        self._running = ExitStack()
        self.port = 0
        self.start()

    def start(self):
        self._server = self._running.enter_context(serving(port=self.port, **self._variables))
        self.url, self.port = self._server.mcp_url, self._server.port

    def kill(self):
        self._server.stop(signal.SIGKILL)

    def stop(self):
        self._server.stop()
        assert "Traceback" not in self._server.log()

    def close(self):
        with self._running:
            self.stop()
