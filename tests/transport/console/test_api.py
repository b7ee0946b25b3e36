import asyncio
import json
import sqlite3
import threading
from contextlib import closing

import anyio
import pytest

from ledger.store.async_writer import open_writer
from ledger.store.home import Home
from tests.ledger import samples
from tests.serving import serving
from tests.support import eventually, term_mcp
from tests.transport.deepseek import STALL, answer, chunk, deepseek
from tests.transport.mcp.harness import Stdio
from transport.console.api import FOR_ANY_TOKEN, FOR_THE_OPERATOR
from transport.console.threads import from_history


@pytest.fixture
def server(workspace):
    with serving(APPROVAL_MODE="confirm") as server:
        yield server
        assert server.log() == ""


def record(home, work):
    """Write to the ledger as a server in another workspace would."""

    async def write():
        async with open_writer(home) as store:
            return await store.transact(lambda transaction: work(transaction, store.writer.id))

    return asyncio.run(write())


def submit(client, command, **more):
    return "/api/plans/" + client.post("/api/plans", json={"command": command, **more}).json()["id"]


def until(client, plan, status):
    return eventually(lambda: (shown := client.get(plan).json())["status"] == status and shown)


def approve(server, plan, **more):
    approval_id = server.operator.get(plan).json()["review"]["id"]
    return server.operator.post(f"{plan}/approve", json={"approval_id": approval_id, **more})


def test_the_agent_token_runs_but_cannot_approve(server, workspace):
    assert until(server.agent, submit(server.agent, "pwd", start=True), "succeeded")["signature"]
    plan = submit(server.agent, "touch made", start=True)
    body = {"approval_id": server.agent.get(plan).json()["review"]["id"]}
    assert "POST /plans/{id}/approve" in FOR_THE_OPERATOR
    for route in FOR_THE_OPERATOR:
        method, path = route.format(id=plan.rpartition("/")[2]).split()
        assert server.agent.request(method, f"/api{path}", json=body).status_code == 403
    assert server.agent.post(f"{plan}/execute").json() == {"status": "pending_approval"}
    assert approve(server, plan).is_success
    assert not (workspace / "made").exists()
    server.agent.post(f"{plan}/execute")
    assert until(server.agent, plan, "succeeded")["files_changed"] == 1


def test_the_agent_token_sees_no_other_workspace(server, home):
    story = record(home, lambda t, engine: samples.add_plan(t, engine, "rm private", "ask"))
    kept = record(home, lambda t, engine: samples.add_plan(t, engine, "mv private b", "ask"))
    assert approve(server, f"/api/plans/{kept.plan.id}", remember="1h").is_success
    for route in filter(lambda route: "{id}" in route, FOR_ANY_TOKEN):
        method, path = route.format(id=story.plan.id).split()
        assert server.agent.request(method, f"/api{path}").status_code == 404
    session = story.plan.intent.session_id
    queries = ("", f"plan={story.plan.id}", f"session={session}", f"workspace={samples.WORKSPACE}")
    for path in ("approvals", *(f"plans?{query}" for query in queries)):
        assert "private" in server.operator.get(f"/api/{path}").text
        assert "private" not in server.agent.get(f"/api/{path}").text
    assert server.operator.get("/api/activity").json()["hours"]
    assert not server.agent.get("/api/activity").json()["hours"]
    with server.operator.stream("GET", "/api/feed") as feed:
        assert any(json.loads(line)["waiting"] for line in feed.iter_lines())
    with server.agent.stream("GET", "/api/feed") as feed:
        assert json.loads(next(feed.iter_lines()))["waiting"] == 0
    # Not even the operator makes this server run it.
    assert server.operator.post(f"/api/plans/{kept.plan.id}/execute").status_code == 404


def test_the_agent_token_cannot_undo_the_operators_pause(workspace):
    with serving(APPROVAL_MODE="trusted") as server:
        plan = submit(server.agent, "sleep 600", start=True)
        assert server.agent.post(f"{plan}/pause").is_success
        assert server.agent.post(f"{plan}/resume").is_success
        assert server.operator.post(f"{plan}/pause").is_success
        assert server.agent.post(f"{plan}/resume").status_code == 409
        assert server.agent.get(plan).json()["actions"] == ["cancel"]


def test_the_console_approves_only_where_it_is_a_channel(workspace):
    with serving(APPROVAL_CHANNELS="cli") as server:
        refused = approve(server, submit(server.operator, "sleep 15"))
    assert refused.status_code == 409
    assert "only through cli" in refused.text


def test_a_remembered_approval_lasts_until_it_is_revoked(server):
    assert approve(server, submit(server.agent, "touch a"), remember="1h").is_success
    until(server.agent, submit(server.agent, "touch a", start=True), "succeeded")
    (grant,) = server.operator.get("/api/approvals").json()["remembered"]
    assert server.operator.post(f"/api/grants/{grant['id']}/revoke").is_success
    until(server.agent, submit(server.agent, "touch a", start=True), "pending_approval")


def test_an_open_page_sees_a_request_expire(workspace):
    with serving(APPROVAL_TIMEOUT=1) as server, server.operator.stream("GET", "/api/feed"):
        assert until(server.agent, submit(server.agent, "sleep 15"), "expired")["signature"]


def test_bad_input_is_explained_and_changes_nothing(server):
    plan = submit(server.operator, "touch a")
    bodies = (b"", b"[]", b'{"command":1}', b'{"command":"\xff"}', b"[" * 100_000)
    for body in (*bodies, b'{"command":"ls","mode":"trusted"}'):
        for path in ("/api/plans", f"{plan}/approve", "/api/receipts/check", "/api/advisor"):
            assert server.operator.post(path, content=body).status_code == 400
    for query in ("grep=(", "since=soon", "status=fine", "before=-1", "workspace=%00"):
        assert server.operator.get(f"/api/plans?{query}").status_code == 400
    assert approve(server, plan, remember="ever").status_code == 400
    assert approve(server, plan, approval_id="another").status_code == 409
    assert server.operator.get(f"{plan}/receipt").status_code == 409
    assert server.operator.get("/api/plans/caf%C3%A9").status_code == 404
    assert server.operator.post("/api/receipts/check", json={"text": " "}).status_code == 400
    assert [row["status"] for row in server.operator.get("/api/plans").json()["plans"]] == [
        "pending_approval"
    ]


def test_control_characters_are_spelled_out_and_long_output_is_clipped(server, workspace):
    lines = b"".join(b"line %d\r\n" % number for number in range(20_000))
    (workspace / "log").write_bytes(b"\x1b[31mred\x1b[0m\rover \xe2\x80\xae\n" + lines)
    plan = submit(server.operator, "cat log", start=True)
    output = until(server.operator, plan, "succeeded")["output"]
    assert output["stdout"].startswith("red\\rover \\u202e\nline 0\n")
    assert output["stdout"].endswith("line 19999\n")
    assert output["clipped"]
    assert "line 9999\n" not in output["stdout"]
    assert "line 9999\n" in server.operator.get(f"{plan}?whole=1").json()["output"]["stdout"]
    plan = submit(server.operator, "touch 'a\u202eb'", intent="\u202e")
    for path in (plan, "/api/plans", "/api/approvals"):
        assert "\u202e" not in (text := server.operator.get(path).text)
        assert "a\\\\u202eb" in text


def test_the_timeline_pages_without_gaps(server, home):
    record(home, lambda t, engine: [samples.add_run(t, engine, f"echo {n}") for n in range(100)])
    first = server.operator.get("/api/plans").json()
    until(server.operator, submit(server.operator, "pwd", start=True), "succeeded")
    second = server.operator.get("/api/plans", params={"before": first["older"]}).json()
    commands = [row["command"] for row in first["plans"] + second["plans"]]
    assert commands == [f"echo {n}" for n in reversed(range(100))]
    assert second["older"] is None


def test_an_erased_plan_is_shown_without_its_text(server):
    plan = submit(server.operator, "echo private", start=True)
    until(server.operator, plan, "succeeded")
    assert term_mcp("ledger", "erase", plan.rpartition("/")[2], "--yes").returncode == 0
    assert server.operator.get(plan).json()["output_note"] == "The output was erased."
    for path in (plan, f"{plan}/receipt", "/api/plans"):
        assert "private" not in server.operator.get(path).raise_for_status().text


def test_verification_and_export_report_damage(server, home):
    def verified():
        server.operator.post("/api/verification")
        get = server.operator.get
        return eventually(lambda: not (now := get("/api/verification").json())["running"] and now)

    until(server.operator, submit(server.operator, "pwd", start=True), "succeeded")
    state = verified()
    assert (state["result"]["error"], state["result"]["events"]) == (None, state["size"])
    with closing(sqlite3.connect(Home(home).database)) as db, db:
        db.execute("UPDATE outputs SET stdout = x'00'")
    assert "output" in verified()["result"]["error"]
    assert server.operator.get("/api/bundle").status_code == 503


def test_the_advisor_gets_redacted_text_and_starts_nothing(workspace):
    commands = answer("Run these now:\n```sh\ntouch made\n```\n", "pwd \u202e")
    with (
        deepseek(commands, [chunk("Well"), STALL]) as mock,
        serving(APPROVAL_MODE="trusted", **mock.variables) as server,
    ):
        (workspace / ".env").write_text("DB_PASSWORD=hunter2hunter2\n")
        size = server.operator.get("/api/verification").json()["size"]
        said = [{"role": "user", "content": f"Why? {server.operator_token} hunter2hunter2"}]
        reply = server.operator.post("/api/advisor", json={"messages": said}).text
        assert "touch made" in reply
        assert "\u202e" not in reply
        (_, sent) = mock.requests[0]["messages"]
        assert sent["content"] == "Why? [REDACTED] [REDACTED]"
        assert server.operator.get("/api/verification").json()["size"] == size
        assert not (workspace / "made").exists()
        assert server.agent.get("/api/server").json()["advisor"] is None
        with server.operator.stream("POST", "/api/advisor", json={"messages": said}) as stream:
            assert "Well" in next(stream.iter_lines())
        assert mock.client_left.wait(15)


def test_a_search_stops_once_nobody_waits_for_it(home):
    story = record(home, samples.add_run)
    began, ended = threading.Event(), threading.Event()

    def search(history):
        try:
            while history.reader.story(story.plan.id):
                began.set()
        finally:
            ended.set()

    async def abandon():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(from_history, home, search)
            await asyncio.to_thread(began.wait)
            assert not ended.is_set()
            tasks.cancel_scope.cancel()

    asyncio.run(abandon())
    assert ended.wait(30)


def test_it_shows_and_answers_a_run_that_another_process_owns(server):
    with closing(Stdio(APPROVAL_MODE="confirm")) as agent:
        command = "read -p 'Sure? ' answer; echo got $answer"
        asked = agent.fields("run", command=command, interactive=True, wait_seconds=0)
        named, plan = {"plan_id": asked["plan_id"]}, f"/api/plans/{asked['plan_id']}"
        assert approve(server, plan).is_success
        agent.fields("run", **named, wait_seconds=60)
        live = eventually(lambda: server.operator.get(plan).json().get("output"))
        assert (live["stdout"], live["live"]) == ("Sure? ", True)
        agent.fields("input", **named, text="yes\n", wait_seconds=0)
        shown = server.operator.get(plan).json()["review"]
        assert shown["lines"][0] == ["Type", "yes⏎"] and not shown["can_remember"]
        body = {"approval_id": shown["id"]}
        assert server.agent.post(f"{plan}/approve", json=body).status_code == 403
        assert approve(server, plan).is_success
        assert until(server.operator, plan, "succeeded")["output"]["stdout"].endswith("got yes\n")
