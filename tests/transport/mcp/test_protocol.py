import json

import pytest

from tests.transport.mcp.harness import greeting, message, modern_meta, story
from tests.transport.mcp.wire_types import LEGACY, MODERN, PREFIX
from transport.mcp import catalog
from transport.mcp.tools import _TOOLS

DEEP = b"[" * 100_000 + b"]" * 100_000
PING = b'{"jsonrpc":"2.0","id":7,"method":"ping"'
BROKEN = [
    (b"{not json", -32700, None),
    (PING, -32700, None),
    (PING + b"} trailing", -32700, None),
    (b'{"id":[],', -32700, None),
    (b'{"jsonrpc":"2.0","id":7,"method":"\xff"}', -32700, None),
    (b"\x00\x01\x02", -32700, None),
    (DEEP, -32700, None),
    (PING + b',"params":{"x":' + DEEP + b"}}", -32700, None),
    (b"42", -32600, None),
    (b"null", -32600, None),
    (b"{}", -32600, None),
    (b"[]", -32600, None),
    (b"[" + PING + b"}]", -32600, None),
    (b'{"id":7,"method":"ping"}', -32600, 7),
    (b'{"jsonrpc":"2.0","id":7,"method":5}', -32600, 7),
    (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600, None),
    (b'{"jsonrpc":"2.0","id":1.5,"method":"ping"}', -32600, None),
    (b'{"jsonrpc":"2.0","id":true,"method":"ping"}', -32600, None),
    (b'{"jsonrpc":"2.0","id":"x","method":"no/such"}', -32601, "x"),
    (PING + b',"params":[1]}', -32602, 7),
    (b'{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":3}}', -32602, 7),
    (b'{"jsonrpc":"2.0","id":7,"method":"tools/call"}', -32602, 7),
    (b'{"jsonrpc":"2.0","id":7,"method":"resources/read"}', -32602, 7),
    (b'{"jsonrpc":"2.0","id":7,"method":"initialize"}', -32602, 7),
    (b'{"jsonrpc":"2.0","id":0,"method":"tools/list","params":{"cursor":"x"}}', -32602, 0),
]


def test_each_broken_message_gets_its_error_and_the_server_goes_on(connect):
    client = connect()
    for line, code, request_id in BROKEN:
        client.write(line + b"\n")
        reply = client.take()
        assert (reply["error"]["code"], reply.get("id")) == (code, request_id), line[:80]
    assert client.fields("run", command="pwd")["status"] == "succeeded"


def test_notifications_and_stray_responses_get_no_reply(connect):
    client = connect()
    client.send(message("no/such"))
    client.send(message("notifications/cancelled", requestId=99))
    client.send(message("notifications/cancelled", requestId={"not": "an id"}))
    client.send(message("tools/call", name="terminal_run", arguments={"command": "pwd"}))
    client.send({"jsonrpc": "2.0", "id": "unknown", "result": {}})
    client.send({"jsonrpc": "2.0", "id": None, "error": {"code": -32700, "message": "no"}})
    assert client.result("ping") == {}
    assert client.unread == []


def test_the_handshake_keeps_a_known_version_and_offers_one_otherwise(connect):
    client = connect(None)
    for asked in (LEGACY, "2025-06-18", "2025-03-26", "2024-11-05"):
        assert client.result("initialize", **greeting(asked))["protocolVersion"] == asked
    for asked in ("1999-01-01", MODERN):
        assert client.result("initialize", **greeting(asked))["protocolVersion"] == LEGACY


def test_discovery_and_the_modern_errors(connect, workspace):
    client = connect(None)
    found = client.result("server/discover", _meta=modern_meta())
    assert found["supportedVersions"][0] == MODERN
    assert found["_meta"][f"{PREFIX}serverInfo"]["name"] == "term-mcp"
    assert str(workspace) in found["instructions"]
    assert client.ask("server/discover")["error"]["code"] == -32602
    half = {f"{PREFIX}protocolVersion": MODERN}
    assert client.ask("tools/list", _meta=half)["error"]["code"] == -32602
    future = modern_meta() | {f"{PREFIX}protocolVersion": "2099-01-01"}
    error = client.ask("tools/list", _meta=future)["error"]
    assert (error["code"], error["data"]["requested"]) == (-32022, "2099-01-01")
    assert error["data"]["supported"] == found["supportedVersions"]
    for removed in ("initialize", "ping", "logging/setLevel", "resources/subscribe"):
        assert client.ask(removed, _meta=modern_meta())["error"]["code"] == -32601


def test_both_eras_share_a_connection_and_each_names_its_own_client(connect):
    client = connect()
    meta = modern_meta() | {f"{PREFIX}clientInfo": {"name": "other", "version": "2"}}
    call = {"name": "terminal_run", "arguments": {"command": "pwd"}}
    for params, actor in (({"_meta": meta}, "other 2"), ({}, "tester 1.0")):
        told = story(client.result("tools/call", **call, **params)["structuredContent"]["plan_id"])
        assert (told.private(told.plan.intent).actor, told.plan.intent.channel) == (actor, "stdio")


def test_the_one_version_with_batches_gets_one_reply_for_them(connect):
    client = connect("2025-03-26")
    run = message("tools/call", "b", name="terminal_run", arguments={"command": "pwd"})
    client.send([message("ping", "a"), message("notifications/initialized"), run, 5, []])
    replies = client.take()
    assert sorted(reply.get("id", "") for reply in replies) == ["", "", "a", "b"]
    client.send([message("notifications/initialized")])
    client.result("ping")
    assert client.unread == []


def test_an_id_in_flight_cannot_be_used_again(connect):
    client = connect(APPROVAL_MODE="trusted")
    first = client.start_tool("run", command="sleep 15")
    client.write(json.dumps(message("ping", first)).encode() + b"\n")
    assert client.reply(first)["error"]["code"] == -32600


def test_a_probe_that_lists_everything_writes_nothing(connect, home, era):
    client = connect(era)
    for kind in ("tools", "prompts", "resources", "resources/templates"):
        assert "nextCursor" not in client.result(f"{kind}/list")
    client.close()
    assert not home.exists()


def test_the_prompt_takes_a_task(connect, era):
    client = connect(era)
    (listed,) = client.result("prompts/list")["prompts"]
    got = client.result("prompts/get", name=listed["name"], arguments={"task": "tidy the logs"})
    assert listed["name"] == "safe_terminal_task"
    assert got["messages"][0]["content"]["text"].endswith("tidy the logs")
    for wrong in ({"name": "other"}, {"name": listed["name"]}):
        assert client.ask("prompts/get", **wrong)["error"]["code"] == -32602


def test_the_catalog_stays_under_10_kb():
    everything = [catalog.TOOLS, catalog.PROMPTS, catalog.RESOURCE_TEMPLATES]
    assert len(json.dumps(everything, separators=(",", ":"))) < 10_000


def _keywords(schema):
    assert isinstance(schema["type"], str)
    inner = [*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])]
    return set(schema).union(*map(_keywords, inner))


@pytest.mark.parametrize("tool", catalog.TOOLS, ids=lambda tool: tool["name"])
def test_a_tool_takes_what_its_schema_says_in_keywords_that_every_host_knows(tool):
    known = {"type", "properties", "required", "additionalProperties", "items", "enum"}
    for schema in (tool["inputSchema"], tool["outputSchema"]):
        assert schema["type"] == "object"
        assert _keywords(schema) <= known | {"description", "default"}
    kind = _TOOLS[tool["name"]][1]
    unlisted = {"session_id"} if tool["name"].endswith(("output", "input", "undo")) else set()
    assert set(tool["inputSchema"]["properties"]) | unlisted == set(kind.__struct_fields__)
