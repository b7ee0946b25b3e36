import itertools
import tempfile

import pytest

from tests.support import term_mcp
from tests.transport.mcp.harness import (
    CLIENT,
    FORMS,
    YES,
    approve,
    event_names,
    message,
    only_plan,
    stories,
    story,
    text_of,
)
from tests.transport.mcp.wire_types import LEGACY, MODERN

WRITE = "echo once >> made"
NOT_ANSWERS = [
    ({"action": "decline"}, "decline"),
    ({"action": "cancel"}, "cancel"),
    ({"action": "accept"}, "empty"),
    ({"action": "accept", "content": {}}, "empty"),
    ({"action": "accept", "content": {"approve": "true"}}, "empty"),
    ({"action": "accept", "content": {"approve": 1}}, "empty"),
    ({"action": "decline", "content": {"approve": True}}, "decline"),
    ({"content": {"approve": True}}, "cancel"),
]


@pytest.fixture(autouse=True)
def confirm_mode(home, monkeypatch):
    monkeypatch.setenv("APPROVAL_MODE", "confirm")


def through_form(client, era, answer, tool="run", **arguments):
    """The form that a call opens, and the call's result after `answer`."""
    request_id = client.start_tool(tool, **arguments)
    if era == LEGACY:
        form = client.sent("elicitation/create")
        client.answer(form, answer)
        return form["params"], client.reply(request_id)["result"]
    question = client.reply(request_id)["result"]
    reply = retry(client, question, answer, tool, **arguments)
    return question["inputRequests"]["approval"]["params"], reply["result"]


def retry(client, question, answer, tool="run", **arguments):
    return client.ask(
        "tools/call",
        name=f"terminal_{tool}",
        arguments=arguments,
        inputResponses={"approval": answer} if answer else {},
        **{name: question[name] for name in question.keys() & {"requestState"}},
    )


def test_a_waiting_call_runs_once_a_second_process_approves(connect, workspace, era):
    client = connect(era)
    waiting = client.start_tool("run", command=WRITE, wait_seconds=200)
    plan = only_plan("pending")
    assert not (workspace / "made").exists()
    approve(plan.request.approval_id)
    assert client.fields_of(waiting)["status"] == "succeeded"
    assert (workspace / "made").read_text() == "once\n"
    assert story(plan.id).plan.approval.channel == "cli"


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_pending_plan_survives_its_server(connect, workspace, ending):
    first = connect()
    result = first.tool("run", command=WRITE, wait_seconds=0)
    pending = result["structuredContent"]
    assert (pending["status"], result["isError"]) == ("pending_approval", False)
    assert f"term-mcp approve {pending['approval_id']}" in text_of(result)
    first.start_tool("run", plan_id=pending["plan_id"])
    first.result("ping")
    getattr(first.process, ending)()
    first.process.wait()
    approve(pending["approval_id"])
    assert not (workspace / "made").exists()
    assert connect().fields("run", plan_id=pending["plan_id"])["status"] == "succeeded"


def test_no_sequence_of_tool_calls_approves(connect, workspace, era):
    client = connect(era)
    plan_id = client.fields("plan", command=WRITE)["id"]
    calls = [(tool, {"wait_seconds": 0}) for tool in ("run", "approve", "execute")]
    calls += [("plan", {"command": WRITE}), ("output", {}), ("receipt", {})]
    calls += [("approve", {"approve": True})]
    for tool, arguments in itertools.chain(*itertools.product(calls, repeat=2)):
        retry(client, {}, YES, tool, plan_id=plan_id, **arguments)
    approval_id = story(plan_id).plan.request.approval_id
    client.answer({"id": approval_id}, YES)
    for command in (f"term-mcp approve {approval_id}", f"env term-mcp approve {approval_id}"):
        assert client.fields("run", command=command, wait_seconds=0)["status"] == "blocked"
    assert story(plan_id).plan.status == "pending"
    assert not (workspace / "made").exists()


def test_three_servers_racing_on_an_approved_plan_run_it_once(connect, workspace):
    clients = [connect() for _ in range(3)]
    for round_number in range(1, 4):
        plan = clients[0].fields("plan", command=WRITE)
        waiting = [client.start_tool("run", plan_id=plan["id"]) for client in clients]
        approve(plan["approval_id"])
        results = [client.fields_of(i) for client, i in zip(clients, waiting, strict=True)]
        assert results[0] == results[1] == results[2]
        assert results[0]["status"] == "succeeded"
        assert (workspace / "made").read_text() == "once\n" * round_number


def test_a_denial_and_an_expiry_reach_the_agent(connect):
    client = connect()
    waiting = client.start_tool("run", command=WRITE)
    term_mcp("deny", only_plan("pending").request.approval_id, "--reason", "use staging")
    result = client.reply(waiting)["result"]
    assert (result["structuredContent"]["status"], result["isError"]) == ("denied", True)
    assert "use staging" in text_of(result)
    result = connect(APPROVAL_TIMEOUT=0.2).tool("run", command=WRITE)
    assert (result["structuredContent"]["status"], result["isError"]) == ("expired", True)


def test_a_revision_voids_the_approval_of_the_version_before(connect):
    client = connect()
    first = client.fields("plan", command=WRITE)
    approve(first["approval_id"])
    assert client.fields("approve", plan_id=first["id"])["status"] == "approved"
    second = connect().fields("plan", command="rm README.md", plan_id=first["id"])
    assert (second["id"], second["version"], second["approved_at"]) == (first["id"], 2, None)
    assert term_mcp("approve", first["approval_id"]).returncode != 0
    waiting = client.fields("execute", plan_id=first["id"], wait_seconds=0)
    assert (waiting["status"], waiting["approval_id"]) == (
        "pending_approval",
        second["approval_id"],
    )


def test_terminal_approve_counts_only_where_the_operator_says_so(connect):
    lenient = connect(APPROVAL_CHANNELS="tool")
    plan_id = lenient.fields("run", command=WRITE, wait_seconds=0)["plan_id"]
    assert connect().fields("approve", plan_id=plan_id, wait_seconds=0)["approved_at"] is None
    assert lenient.fields("approve", plan_id=plan_id)["status"] == "approved"
    assert story(plan_id).plan.approval.channel == "tool"
    strict_id = connect().fields("plan", command=WRITE)["id"]
    assert lenient.fields("approve", plan_id=strict_id, wait_seconds=0)["approved_at"] is None


def test_a_form_approves_and_shows_hidden_characters_spelled_out(connect, workspace, era):
    client = connect(era, FORMS)
    arguments = {
        "command": "tee made '\u202eb'",
        "stdin": "a\r\x1b[2Kb",
        "intent": "x\nCommand: ls",
    }
    form, result = through_form(client, era, YES, **arguments)
    assert form["requestedSchema"]["required"] == ["approve"]
    assert form["message"].replace("\n", "").isprintable()
    for spelled in (r"\u202eb", r"a\r\e[2Kb", r"x\nCommand: ls", "tester 1.0"):
        assert spelled in form["message"]
    assert result["structuredContent"]["status"] == "succeeded"
    (told,) = stories()
    assert told.plan.approval.channel == "elicitation"
    assert (workspace / "made").exists()


def test_the_form_begins_with_the_command(connect):
    form, _ = through_form(connect(LEGACY, FORMS), LEGACY, YES, command=WRITE)
    assert form["message"].startswith(f"Command: {WRITE}\n")


def test_claude_code_gets_a_form_only_where_it_shows_all_that_matters(connect, monkeypatch, era):
    monkeypatch.setitem(CLIENT, "name", "claude-code")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        client = connect(era, FORMS, WORKSPACE_ROOT=folder)
        form, _ = through_form(client, era, YES, command=WRITE, intent="Count")
        command, place, risk = form["message"].split("\n")
        assert (command, place) == (f"$ {WRITE}", f"In {folder}") and "network off" in risk
        assert "Count" in form["requestedSchema"]["properties"]["approve"]["description"]
        for arguments in (
            {"command": "echo tidy\necho one\nrm made"},
            {"command": f"echo {'語' * 70}; rm made"},
            {"command": "tee made", "stdin": "text " * 40},
        ):
            assert "term-mcp approve" in client.fields("run", **arguments, wait_seconds=0)["next"]
        assert client.unread == []


def test_a_no_in_the_form_is_a_denial_with_its_reason(connect, era):
    no = {"action": "accept", "content": {"approve": False, "reason": "not that file"}}
    _, result = through_form(connect(era, FORMS), era, no, command=WRITE)
    assert (result["structuredContent"]["status"], result["isError"]) == ("denied", True)
    assert "not that file" in text_of(result)


def test_any_other_answer_leaves_the_plan_in_the_queue(connect, workspace, era):
    client = connect(era, FORMS)
    for answer, recorded in NOT_ANSWERS:
        fields = through_form(client, era, answer, command=WRITE)[1]["structuredContent"]
        assert fields["status"] == "pending_approval"
        assert "term-mcp approve" in fields["next"]
        assert story(fields["plan_id"]).events[-1].public.action == recorded
    plan = {"plan_id": fields["plan_id"]}
    assert client.fields("run", **plan, wait_seconds=0.05)["status"] == "pending_approval"
    assert client.unread == []
    approved = through_form(client, era, YES, "approve", **plan)[1]["structuredContent"]
    assert approved["status"] == "approved"
    assert not (workspace / "made").exists()


def test_a_host_that_fails_to_show_the_form_leaves_the_plan_in_the_queue(connect):
    client = connect(LEGACY, FORMS)
    waiting = client.start_tool("run", command=WRITE)
    error = {"code": -32601, "message": "no forms here"}
    client.send({"jsonrpc": "2.0", "id": client.sent("elicitation/create")["id"], "error": error})
    assert client.fields_of(waiting)["status"] == "pending_approval"


@pytest.mark.parametrize(
    ("version", "capabilities", "channels", "stdin"),
    [
        (LEGACY, FORMS, "cli", ""),
        (MODERN, {"elicitation": {"url": {}}}, "cli,elicitation", ""),
        ("2025-03-26", FORMS, "cli,elicitation", ""),
        (LEGACY, FORMS, "cli,elicitation", "too long to review in a form " * 4000),
    ],
    ids=["channel off", "links only", "old protocol", "too long"],
)
def test_no_form_is_sent_where_it_could_not_count(connect, version, capabilities, channels, stdin):
    client = connect(version, capabilities, APPROVAL_CHANNELS=channels)
    fields = client.fields("run", command="tee made", stdin=stdin, wait_seconds=0)
    assert fields["status"] == "pending_approval"
    assert client.unread == []


def test_an_approval_from_the_terminal_ends_the_wait_and_closes_the_form(connect):
    client = connect(LEGACY, FORMS)
    waiting = client.start_tool("run", command=WRITE, wait_seconds=200)
    form = client.sent("elicitation/create")
    approve(only_plan("pending").request.approval_id)
    assert client.fields_of(waiting)["status"] == "succeeded"
    assert client.sent("notifications/cancelled")["params"]["requestId"] == form["id"]


def test_a_form_outlasts_its_call_and_is_not_opened_twice(connect, workspace):
    client = connect(LEGACY, FORMS)
    plan = {"plan_id": client.fields("run", command=WRITE, wait_seconds=0)["plan_id"]}
    client.fields("run", **plan, wait_seconds=0)
    client.answer(client.sent("elicitation/create"), YES)
    only_plan("approved")
    assert client.unread == []
    assert not (workspace / "made").exists()
    assert client.fields("run", **plan)["status"] == "succeeded"


def test_cancelling_a_request_withdraws_its_plan_and_its_form(connect):
    client = connect(LEGACY, FORMS)
    waiting = client.start_tool("run", command=WRITE)
    form = client.sent("elicitation/create")
    client.send(message("notifications/cancelled", requestId=waiting))
    assert client.sent("notifications/cancelled")["params"]["requestId"] == form["id"]
    client.answer(form, YES)
    assert "ApprovalGranted" not in event_names(only_plan("cancelled").id)


def test_a_yes_to_an_old_version_does_not_cover_the_new_one(connect, era):
    client = connect(era, FORMS)
    plan = {"plan_id": client.fields("plan", command=WRITE)["id"]}
    question = client.tool("run", **plan, wait_seconds=0)
    connect().fields("plan", command="rm README.md", **plan)
    if era == LEGACY:
        client.answer(client.sent("elicitation/create"), YES)
        client.fields("run", **plan, wait_seconds=0)
        form = client.sent("elicitation/create")
    else:
        again = retry(client, question, YES, **plan, wait_seconds=0)["result"]
        form = again["inputRequests"]["approval"]
    assert "rm README.md" in form["params"]["message"]
    assert "ApprovalGranted" not in event_names(plan["plan_id"])


def test_the_request_state_is_tied_to_its_call_and_runs_the_plan_once(connect, workspace):
    client = connect(MODERN, FORMS)
    question = client.tool("run", command=WRITE)
    state, other = question["requestState"], client.fields("plan", command="rm README.md")
    for changed in ("", "é", state[:-1], f"{other['id']}.{other['approval_id']}.{state[74:]}"):
        reply = retry(client, {"requestState": changed}, YES, command=WRITE)
        assert reply["error"]["code"] == -32602
    assert retry(client, question, YES, command="rm README.md")["error"]["code"] == -32602
    reply = retry(client, question, YES, "approve", plan_id=other["id"])
    assert reply["error"]["code"] == -32602
    assert retry(client, question, None, command=WRITE)["result"] == question
    client.close()
    restarted = connect(MODERN, FORMS)
    for _ in range(2):
        result = retry(restarted, question, YES, command=WRITE)["result"]
        assert result["structuredContent"]["status"] == "succeeded"
    assert (workspace / "made").read_text() == "once\n"
    assert len(stories()) == 2


def test_a_form_offers_the_prefix_and_remembers_it_only_when_ticked(connect, era):
    client = connect(era, FORMS)
    form, _ = through_form(client, era, YES, command="touch a")
    assert "touch" in form["requestedSchema"]["properties"]["remember"]["title"]
    ticked = {"action": "accept", "content": {"approve": True, "remember": True}}
    through_form(client, era, ticked, command="touch b")
    assert client.fields("run", command="touch c")["status"] == "succeeded"
    form, _ = through_form(client, era, ticked, command="python3 -c 1")
    assert "remember" not in form["requestedSchema"]["properties"]
    assert term_mcp("grants", "--json").stdout.count("grant_id") == 1
