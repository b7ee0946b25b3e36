import http.client
import json
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import eventually, term_mcp
from tests.transport.mcp.harness import (
    FORMS,
    TOKEN,
    YES,
    greeting,
    message,
    modern_meta,
    only_plan,
    stories,
    story,
)
from tests.transport.mcp.recording import messages_in
from tests.transport.mcp.wire_types import LEGACY, MODERN, Conversation

WITH_FORMS = {"APPROVAL_MODE": "confirm", "APPROVAL_CHANNELS": "cli,http-elicitation"}


class Web:
    """One connection. A header's name is given with underscores, and None leaves it out."""

    def __init__(self, served):
        self._connection = http.client.HTTPConnection("127.0.0.1", served.port, timeout=200)

    def start(self, sent, verb="POST", **headers):
        self._conversation = Conversation()
        self._conversation.client_sent(sent)
        headers = {
            "authorization": f"Bearer {TOKEN}",
            "content_type": "application/json",
            "accept": "application/json, text/event-stream",
        } | headers
        given = {name.replace("_", "-"): value for name, value in headers.items() if value}
        body = sent if isinstance(sent, bytes) else json.dumps(sent)
        self._connection.request(verb, "/mcp", body, given)

    def finish(self):
        """The status and the last message."""
        self.response = self._connection.getresponse()
        self.messages = messages_in(self.response.read().splitlines())
        for received in self.messages:
            self._conversation.server_sent(received)
        return self.response.status, self.messages[-1] if self.messages else None

    def post(self, sent, verb="POST", **headers):
        self.start(sent, verb, **headers)
        return self.finish()

    def error(self, sent, **headers):
        status, reply = self.post(sent, **headers)
        return status, reply["error"]["code"]

    def fields(self, sent, **headers):
        return self.post(sent, **headers)[1]["result"]["structuredContent"]

    def greet(self, capabilities=None):
        assert self.post(message("initialize", 0, **greeting(LEGACY, capabilities)))[0] == 200
        return self.response.getheader("mcp-session-id")

    def close(self):
        self._connection.close()


@pytest.fixture
def web(opened):
    return lambda served: opened(Web(served))


def run(command, request_id=1, meta=None, **arguments):
    arguments = {"command": command, **arguments}
    return message("tools/call", request_id, name="terminal_run", arguments=arguments, _meta=meta)


def mirror(sent):
    params = sent["params"]
    name = params.get("name") or params.get("uri")
    return {"mcp_protocol_version": MODERN, "mcp_method": sent["method"], "mcp_name": name}


def test_modern_headers_must_mirror_the_body(serve, web):
    client, sent = web(serve()), run("pwd", meta=modern_meta())
    for wrong in (
        {"mcp_protocol_version": None},
        {"mcp_protocol_version": LEGACY},
        {"mcp_method": None},
        {"mcp_method": "TOOLS/CALL"},
        {"mcp_name": None},
        {"mcp_name": "terminal_plan"},
        {"mcp_name": "=?base64?!?="},
    ):
        assert client.error(sent, **mirror(sent) | wrong) == (400, -32020)
        assert client.messages[0]["id"] == 1
    assert stories() == []
    for name in (" terminal_run ", f"=?base64?{b64encode(b'terminal_run').decode()}?="):
        assert client.fields(sent, **mirror(sent) | {"mcp_name": name})["status"] == "succeeded"
        assert client.response.getheader("content-type") == "application/json"


def test_each_fault_has_its_status(serve, web):
    client, ping = web(serve()), message("ping", 1)
    assert client.error(b"{broken") == client.error(b"") == (400, -32700)
    assert client.error(b"[" * 100_000) == (400, -32700)
    assert client.error([ping], mcp_protocol_version=LEGACY) == (400, -32600)
    assert client.error(ping, mcp_protocol_version="1999-01-01") == (400, -32022)
    assert client.error(ping, mcp_protocol_version=MODERN) == (400, -32602)
    assert client.error(message("no/such", 1)) == (200, -32601)
    modern_ping = message("ping", 1, _meta=modern_meta())
    assert client.error(modern_ping, **mirror(modern_ping)) == (404, -32601)
    assert client.error(ping, content_type="text/plain")[0] == 415
    assert client.error(ping, mcp_session_id="ended")[0] == 404
    assert client.post(b"", "GET")[0] == client.post(b"", "DELETE")[0] == 405
    assert client.post(message("notifications/initialized")) == (202, None)
    assert len(client.post([ping, run("pwd", 2)])[1]) == 2


def test_a_client_that_needs_no_session_gets_none_and_survives_a_restart(serve, web):
    served = serve(**WITH_FORMS, MAX_CONCURRENT_SESSIONS=1)
    client = web(served)
    assert client.greet() is None
    first, second = (client.fields(run("pwd"), user_agent="host/3") for _ in range(2))
    assert first["session_id"] != second["session_id"]
    told = story(first["plan_id"])
    assert (told.plan.intent.channel, told.private(told.plan.intent).actor) == ("http", "host/3")
    unnamed = client.post(message("tools/call", 1, name="terminal_cancel"))[1]["result"]
    assert unnamed["isError"]
    served.kill()
    served.start()
    assert web(served).fields(run(None, plan_id=first["plan_id"])) == first


def test_by_default_the_holder_of_the_token_cannot_answer_a_form(serve, web, connect):
    client = web(serve(APPROVAL_MODE="confirm"))
    assert client.greet(FORMS) is None
    sent = run("touch made", meta=modern_meta(FORMS), wait_seconds=0)
    assert client.fields(sent, **mirror(sent))["status"] == "pending_approval"
    on_stdio = connect(MODERN, FORMS, APPROVAL_MODE="confirm")
    state = on_stdio.tool("run", **sent["params"]["arguments"])["requestState"]
    sent["params"] |= {"requestState": state, "inputResponses": {"approval": YES}}
    assert client.error(sent, **mirror(sent))[1] == -32602
    assert {told.plan.status for told in stories()} == {"pending"}


def test_a_form_is_answered_only_in_its_own_session(serve, web):
    client = web(serve(**WITH_FORMS))
    ours, theirs = client.greet(FORMS), client.greet(FORMS)
    pending = client.fields(run("touch made", wait_seconds=0), mcp_session_id=ours)
    assert client.response.getheader("content-type") == "text/event-stream"
    answer = {"jsonrpc": "2.0", "id": client.messages[0]["id"], "result": YES}
    again = {"command": None, "plan_id": pending["plan_id"]}
    for session in (None, theirs):
        assert client.post(answer, mcp_session_id=session) == (202, None)
    assert client.fields(run(**again, wait_seconds=0.2))["status"] == "pending_approval"
    client.post(answer, mcp_session_id=ours)
    assert client.fields(run(**again))["status"] == "succeeded"


def test_sessions_are_limited_and_end_on_request(serve, web):
    client, ping = web(serve(**WITH_FORMS, MAX_CONCURRENT_SESSIONS=1)), message("ping", 1)
    session = client.greet(FORMS)
    assert client.greet(FORMS) is None
    assert client.post(ping, mcp_session_id=session)[0] == 200
    assert client.post(b"", "DELETE", mcp_session_id=session)[0] == 200
    assert client.post(ping, mcp_session_id=session)[0] == 404
    assert client.greet(FORMS) not in (None, session)


def test_an_idle_session_lapses_and_frees_its_place(serve, web):
    client = web(serve(**WITH_FORMS, MAX_CONCURRENT_SESSIONS=1, SESSION_TIMEOUT=0.05))
    session = client.greet(FORMS)
    time.sleep(0.1)
    assert client.post(message("ping", 1), mcp_session_id=session)[0] == 404
    assert client.greet(FORMS)


def test_progress_comes_as_events_unless_the_client_takes_only_json(serve, web):
    served, sent = serve(APPROVAL_MODE="trusted"), run("sleep 1.3", meta={"progressToken": "p"})
    streaming, plain = web(served), web(served)
    streaming.start(sent)
    assert plain.fields(sent, accept="application/json")["status"] == "succeeded"
    assert len(plain.messages) == 1
    assert "result" in streaming.finish()[1]
    assert streaming.messages[0]["method"] == "notifications/progress"


def test_a_legacy_disconnect_cancels_nothing(serve, web, workspace):
    client = web(serve(APPROVAL_MODE="confirm"))
    client.start(run("touch made"))
    plan = only_plan("pending")
    client.close()
    assert term_mcp("approve", plan.request.approval_id).returncode == 0
    only_plan("succeeded")


def test_a_cancellation_without_a_session_never_hits_another_clients_call(serve, web):
    served = serve(APPROVAL_MODE="confirm")
    twins, other, control = [web(served), web(served)], web(served), web(served)
    for client in twins:
        client.start(run("touch twin", 5), user_agent="twin")
    other.start(run("touch other", 5), user_agent="other")
    eventually(lambda: len(stories()) == 3)
    for sender in ("stranger", "twin", "other"):
        cancellation = message("notifications/cancelled", requestId=5)
        assert control.post(cancellation, user_agent=sender) == (202, None)
    assert other.finish() == (200, None)
    statuses = [(told.private(told.plan.terms).command, told.plan.status) for told in stories()]
    assert sorted(statuses) == [("touch other", "cancelled"), *[("touch twin", "pending")] * 2]


def test_shutdown_answers_each_call_and_leaves_a_pending_plan_pending(serve, web):
    served = serve(APPROVAL_MODE="confirm")
    client, sent = web(served), run("touch made", meta=modern_meta())
    client.start(sent, **mirror(sent))
    plan = only_plan("pending")
    served.stop()
    assert client.finish()[1]["result"]["structuredContent"]["status"] == "pending_approval"
    assert story(plan.id).plan.status == "pending"


# It takes most of a minute with two cores to itself, and it shares them.
@pytest.mark.timeout(900)
def test_50_clients_making_200_calls_each_lose_nothing(serve, web):
    served = serve()

    def work(number):
        client, plan_ids = web(served), []
        for turn in range(200):
            sent = run(f"echo {number}.{turn}", turn, modern_meta() if number % 2 else None)
            fields = client.fields(sent, **mirror(sent) if number % 2 else {})
            assert fields["stdout"] == f"{number}.{turn}\n"
            plan_ids.append(fields["plan_id"])
        return plan_ids

    with ThreadPoolExecutor(50) as pool:
        heard = {plan_id for plan_ids in pool.map(work, range(50)) for plan_id in plan_ids}
    served.stop()
    assert len(heard) == 10_000
    assert {told.plan.id for told in stories() if told.plan.status == "succeeded"} == heard
    assert term_mcp("ledger", "verify").returncode == 0
