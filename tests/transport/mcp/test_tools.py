import json
import re

from tests.support import eventually, git, term_mcp
from tests.transport.mcp.harness import (
    event_names,
    message,
    modern_meta,
    only_plan,
    stories,
    story,
    text_of,
)
from tests.transport.mcp.wire_types import LEGACY, PREFIX

UNKNOWN_ID = "00000000-0000-4000-8000-000000000000"


def test_the_text_and_the_fields_each_tell_the_whole_result(connect, era):
    result = connect(era).tool("run", command="cat README.md missing", intent="look around")
    fields, text = result["structuredContent"], text_of(result)
    assert (fields["status"], fields["exit_code"], result["isError"]) == ("failed", 1, False)
    assert fields["stdout"] == "# Sample\nhello\n"
    assert "missing" in fields["stderr"]
    for name, value in fields.items():
        assert name in text
        assert str(value).strip() in text
    told = story(fields["plan_id"])
    assert told.private(told.plan.intent).why == "look around"


def test_cwd_and_stdin_reach_the_command_and_the_protocol_does_not(connect, workspace):
    client = connect()
    assert client.fields("run", command="pwd", cwd="src")["stdout"] == f"{workspace}/src\n"
    assert client.fields("run", command="wc -l", stdin="a\nb\n")["stdout"].strip() == "2"
    searching, pinging = client.start_tool("run", command="grep jsonrpc"), client.start("ping")
    assert client.fields_of(searching)["exit_code"] == 1
    assert client.reply(pinging)["result"] == {}


def test_a_refused_or_unparsable_command_is_recorded_and_explained(connect, workspace):
    client = connect()
    for command in ("rm README.md", "cat ../x", "echo 'unclosed", ""):
        result = client.tool("run", command=command)
        fields = result["structuredContent"]
        assert (fields["status"], result["isError"]) == ("blocked", True)
        assert fields["reasons"][0] in text_of(result)
        assert fields["next"].startswith("Nothing ran")
        assert story(fields["plan_id"]).plan.status == "blocked"
    assert (workspace / "README.md").exists()


def test_bad_arguments_name_the_fault_and_run_nothing(connect):
    client = connect()
    for tool, arguments, words in [
        ("run", {}, "Give a command"),
        ("run", {"cmd": "ls"}, "`cmd`"),
        ("run", {"command": ["ls"]}, "$.command"),
        ("run", {"command": "ls", "wait_seconds": -1}, "wait_seconds"),
        ("run", {"command": "ls", "wait_seconds": "nan"}, "wait_seconds"),
        ("run", {"command": "ls", "plan_id": UNKNOWN_ID}, "not both"),
        ("run", {"command": "ls", "session_id": UNKNOWN_ID}, "no session"),
        ("run", {"plan_id": "é"}, "no plan"),
        ("plan", {}, "Give a command"),
        ("execute", {}, "Give plan_id"),
        ("output", {"plan_id": UNKNOWN_ID, "stream": "both"}, "$.stream"),
        ("receipt", {"session_id": UNKNOWN_ID}, "no session"),
    ]:
        assert words in client.refusal(tool, **arguments)
    assert stories() == []


def test_arguments_as_models_write_them_are_understood(connect):
    loose = {"plan_id": "", "cwd": None, "stdin": "", "session_id": "", "wait_seconds": "30"}
    client = connect()
    assert client.fields("run", command="pwd", **loose)["status"] == "succeeded"
    assert client.fields("plan", command="pwd", plan_id="")["status"] == "planned"


def test_an_unwritable_ledger_means_that_nothing_runs(connect, tmp_path, workspace):
    (tmp_path / "file").touch()
    client = connect(TERM_MCP_HOME=tmp_path / "file" / "home", APPROVAL_MODE="trusted")
    assert "Nothing runs without a record" in client.refusal("run", command="touch made")
    assert not (workspace / "made").exists()


def test_plan_execute_and_receipt_keep_the_earlier_tools_shapes(connect, tmp_path):
    client = connect()
    assert client.fields("receipt")["receipt"] is None
    plan = client.fields("plan", command="cat README.md")
    names = {"session_id": plan["session_id"], "plan_id": plan["id"]}
    assert (plan["status"], plan["approved_at"], plan["version"]) == ("planned", None, 1)
    assert plan["policy"]["argv"] == ["cat", "README.md"]
    assert plan["limits"] == {"timeout_seconds": 20, "max_output_bytes": 1 << 20}
    assert "no receipt until" in client.refusal("receipt", **names)
    assert client.fields("approve", **names)["status"] == "planned"
    assert client.fields("plan", command="sudo ls")["status"] == "blocked"
    result = client.tool("execute", **names)
    receipt = result["structuredContent"]
    assert json.loads(text_of(result)) == receipt
    assert client.fields("execute", **names) == receipt
    assert client.fields("receipt", session_id=plan["session_id"]) == receipt
    assert event_names(plan["id"]).count("RunStarted") == 1
    (tmp_path / "receipt.json").write_text(json.dumps(receipt))
    assert term_mcp("receipt", "validate", tmp_path / "receipt.json").returncode == 0


def test_a_client_sees_only_its_own_workspace_and_names_the_right_session(connect, tmp_path):
    ours = connect().fields("run", command="cat README.md")
    (tmp_path / "other").mkdir()
    stranger, neighbour = connect(WORKSPACE_ROOT=tmp_path / "other"), connect()
    for tool in ("run", "output", "approve", "execute", "cancel", "receipt"):
        assert "no plan" in stranger.refusal(tool, plan_id=ours["plan_id"])
    assert "no plan" in stranger.refusal("plan", command="ls", plan_id=ours["plan_id"])
    for tool in ("cancel", "receipt"):
        assert "no session" in stranger.refusal(tool, session_id=ours["session_id"])
    assert "error" in stranger.ask("resources/read", uri=f"ledger:///receipts/{ours['plan_id']}")
    assert "no plan" in neighbour.refusal("run", plan_id=ours["plan_id"][:8])
    theirs = neighbour.fields("run", command="pwd")["session_id"]
    assert "another session" in neighbour.refusal("run", plan_id=ours["plan_id"], session_id=theirs)
    assert neighbour.fields("run", plan_id=ours["plan_id"]) == ours
    joined = neighbour.fields("run", command="pwd", session_id=ours["session_id"])
    assert joined["session_id"] == ours["session_id"] != theirs


def test_long_output_is_cut_and_the_rest_can_be_paged_and_searched(connect, workspace):
    whole = "".join(f"line {number} é\n" for number in range(20_000))
    (workspace / "big.txt").write_text(whole)
    client = connect()
    ran = client.fields("run", command="cat big.txt")
    head, count, tail = re.split(r"\n\[\.\.\. (\d+) bytes omitted \.\.\.\]\n", ran["stdout"])
    assert len(ran["stdout"]) <= 30_000
    assert int(count) == ran["omitted_bytes"] == len(whole.encode()) - len((head + tail).encode())
    assert f"offset {len(head.encode())}" in ran["next"]
    plan, pages, page = {"plan_id": ran["plan_id"]}, [], {"next": "", "next_offset": 0}
    while "next" in page:
        page = client.fields("output", **plan, offset=page["next_offset"], limit=10**9)
        pages.append(page["output"])
    assert "".join(pages) == whole
    assert client.fields("output", **plan, offset=-14)["output"] == "line 19999 é\n"
    found = client.fields("output", **plan, pattern=r"^line 1234 .$")["output"]
    assert found == f"{whole.encode().index(b'line 1234 ')}: line 1234 é\n"
    assert "No line matches" in text_of(client.tool("output", **plan, pattern="absent"))
    assert "not a regular expression" in client.refusal("output", **plan, pattern="(")
    result = client.tool("receipt", **plan)
    assert result["structuredContent"]["stdout"] == whole
    assert len(json.loads(text_of(result))["stdout"]) <= 30_000


def test_a_receipt_that_would_break_a_client_is_pointed_to_instead(connect, workspace):
    (workspace / "zeros").write_bytes(bytes(2 << 20))
    client = connect(MAX_OUTPUT_BYTES=2 << 20)
    plan_id = client.fields("plan", command="cat zeros")["id"]
    assert "term-mcp export" in client.refusal("execute", plan_id=plan_id)


def test_escapes_are_dropped_and_other_bytes_become_text(connect, workspace):
    (workspace / "odd").write_bytes(b"\x1b[31mred\x1b[0m caf\xe9 \x1b]0;title\x07\0end")
    assert connect().fields("run", command="cat odd")["stdout"] == "red caf\ufffd \0end"


def test_deleted_output_is_said_to_be_deleted(connect):
    client = connect()
    plan_id = client.fields("run", command="cat README.md")["plan_id"]
    assert term_mcp("ledger", "erase", plan_id, "--yes").returncode == 0
    assert "deleted" in client.refusal("output", plan_id=plan_id)
    assert "deleted" in client.fields("run", plan_id=plan_id)["reasons"][0]
    assert client.fields("receipt", plan_id=plan_id)["sharing_redacted"]
    assert client.fields("approve", plan_id=plan_id)["command"] is None


def until_released(workspace):
    """A command that prints, then runs until the test makes the file `go`."""
    (workspace / "wait.sh").write_text("echo begun; until [ -e go ]; do sleep 0.05; done; echo ok")
    git(workspace, "add", "wait.sh")
    return {"command": "sh wait.sh", "timeout_seconds": 200}


def trusted(connect, *arguments):
    return connect(*arguments, APPROVAL_MODE="trusted", SANDBOX="off")


def test_a_long_run_gives_a_handle_then_live_output_then_the_result(connect, workspace):
    client, other = trusted(connect), trusted(connect)
    result = client.tool("run", **until_released(workspace), wait_seconds=0)
    handle = result["structuredContent"]
    plan = {"plan_id": handle["plan_id"]}
    assert (handle["status"], result["isError"]) == ("running", False)
    assert handle["plan_id"] in handle["next"]
    eventually(lambda: client.fields("output", **plan)["output"] == "begun\n")
    assert client.fields("execute", **plan, wait_seconds=0)["stdout"] == "begun\n"
    eventually(lambda: other.fields("output", **plan)["output"] == "begun\n")
    assert term_mcp("pause", handle["plan_id"]).returncode == 0
    assert "paused" in client.fields("run", **plan, wait_seconds=0.1)["reasons"][0]
    assert term_mcp("resume", handle["plan_id"]).returncode == 0
    waiting = other.start_tool("run", **plan)
    (workspace / "go").touch()
    assert client.fields("run", **plan)["stdout"] == "begun\nok\n"
    assert other.fields_of(waiting)["stdout"] == "begun\nok\n"


def test_a_ping_and_thirty_calls_are_answered_during_a_slow_command(connect, workspace):
    client = trusted(connect)
    slow = client.start_tool("run", **until_released(workspace), wait_seconds=200)
    assert client.result("ping") == {}
    quick = [client.start_tool("run", command=f"echo {number}") for number in range(30)]
    assert [client.fields_of(i)["stdout"] for i in quick] == [f"{n}\n" for n in range(30)]
    assert client.unread == []
    (workspace / "go").touch()
    assert client.fields_of(slow)["status"] == "succeeded"


def test_progress_rises_shows_the_last_line_and_ends_with_the_reply(connect, workspace, era):
    client = trusted(connect, era)
    call = {"name": "terminal_run", "arguments": until_released(workspace)}
    running = client.start("tools/call", **call, _meta={"progressToken": 0})
    seen = [client.sent("notifications/progress")["params"]]
    while len(seen) < 2 or seen[-1]["message"] != "Running: begun":
        seen.append(client.sent("notifications/progress")["params"])
    assert seen[0]["progress"] < seen[1]["progress"]
    assert seen[0]["progressToken"] == 0
    (workspace / "go").touch()
    client.reply(running)
    client.unread.clear()
    client.fields("run", command="sleep 1.2")
    assert client.unread == []


def test_cancelling_a_request_cancels_its_command_and_gets_no_reply(connect, workspace, era):
    client = trusted(connect, era)
    running = client.start_tool("run", **until_released(workspace))
    only_plan("running")
    client.send(message("notifications/cancelled", requestId=running))
    result = client.tool("run", plan_id=only_plan("cancelled").id)
    assert result["isError"]
    assert "request was cancelled" in text_of(result)
    assert client.unread == []


def test_a_request_cancelled_at_any_moment_leaves_nothing_running(connect):
    client = connect(APPROVAL_MODE="trusted")
    client.fields("run", command="pwd")
    for pings in range(12):
        request_id = client.start_tool("run", command="sleep 100", timeout_seconds=200)
        for _ in range(pings):
            client.result("ping")
        client.send(message("notifications/cancelled", requestId=request_id))
    client.fields("run", command="pwd")
    eventually(lambda: all(told.plan.end for told in stories()))
    assert client.unread == []


def test_cancel_stops_one_plan_or_all_of_a_session(connect):
    client = connect(APPROVAL_MODE="trusted", MAX_PROCESSES=2)
    first, *others = [client.fields("run", command="sleep 19", wait_seconds=0) for _ in range(4)]
    assert others[-1]["reasons"] == ["It waits for its turn."]
    assert client.fields("cancel", plan_id=first["plan_id"])["plan_ids"] == [first["plan_id"]]
    assert client.fields("receipt", plan_id=first["plan_id"])["status"] == "cancelled"
    cancelled = client.fields("cancel", session_id=first["session_id"])
    assert set(cancelled["plan_ids"]) == {other["plan_id"] for other in others}
    assert {told.plan.status for told in stories()} == {"cancelled"}
    assert client.fields("cancel")["cancelled"] is False


def test_a_timeout_is_an_error_that_keeps_the_output(connect):
    client = connect(APPROVAL_MODE="trusted")
    result = client.tool("run", command="echo so far; sleep 19", timeout_seconds=4)
    fields = result["structuredContent"]
    assert (fields["status"], fields["stdout"], result["isError"]) == (
        "timed_out",
        "so far\n",
        True,
    )
    assert "timeout_seconds" in fields["next"]


def test_a_modern_request_takes_no_state_from_its_connection(connect):
    client = connect(LEGACY)
    waiting = client.fields("run", command="sleep 15", wait_seconds=0)
    nameless = modern_meta()
    del nameless[f"{PREFIX}clientInfo"]

    def modern(tool, **arguments):
        name = f"terminal_{tool}"
        return client.result("tools/call", name=name, arguments=arguments, _meta=nameless)

    first, second = (modern("run", command="pwd")["structuredContent"] for _ in range(2))
    assert len({fields["session_id"] for fields in (waiting, first, second)}) == 3
    for tool in ("cancel", "receipt"):
        assert "Give plan_id or session_id" in text_of(modern(tool))
    assert story(waiting["plan_id"]).plan.status == "pending"
    told = story(first["plan_id"])
    assert told.private(told.plan.intent).actor == "unnamed client"
