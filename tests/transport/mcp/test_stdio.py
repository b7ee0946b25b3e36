import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.support import TERM_MCP, eventually, term_mcp
from tests.transport.mcp.harness import Stdio, message, only_plan, story

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
RUN = message("tools/call", 1, name="terminal_run", arguments={"command": "cat README.md"})


@pytest.fixture
def client(workspace):
    with closing(Stdio(APPROVAL_MODE="trusted")) as connected:
        yield connected


def line(sent):
    return json.dumps(sent).encode() + b"\n"


def measure(process, name):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(f"\n{name}:")[2].split()[0])


def has_process(argument):
    for entry in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if argument.encode() in entry.read_bytes().split(b"\0"):
                return True
    return False


def test_blank_lines_crlf_a_bom_and_split_writes_are_plain_input(client):
    client.write(b"\n\r\n  \n\xef\xbb\xbf")
    client.send(message("ping", "a"), end=b"\r\n\r\n")
    assert client.reply("a")["result"] == {}
    for byte in json.dumps(message("café", "b"), ensure_ascii=False).encode() + b"\n":
        client.write(bytes([byte]))
    assert "café" in client.reply("b")["error"]["message"]
    assert client.unread == []


def test_a_line_over_the_limit_is_refused_under_its_id(client):
    filler = {"name": "terminal_run", "arguments": {"id": 1, "stdin": "x" * 20_000_000}}
    id_last = {"method": "tools/call", "params": filler, "jsonrpc": "2.0", "id": "last"}
    for sent, request_id in ((message("tools/call", 5, **filler), 5), (id_last, "last")):
        client.send(sent)
        assert "MAX_REQUEST_BYTES" in client.reply(request_id)["error"]["message"]
    client.send({"params": {"filler": filler, "id": 6}})
    assert client.reply(None)["error"]["code"] == -32600
    assert client.result("ping") == {}


def test_the_limit_is_exact(workspace):
    with closing(Stdio(MAX_REQUEST_BYTES=1024)) as client:
        room = 1024 - len(json.dumps(message("ping", 9, pad="")))
        for size, outcome in ((room, "result"), (room + 1, "error")):
            client.send(message("ping", 9, pad="x" * size), end=b"\r\n")
            assert outcome in client.reply(9)


def test_files_serve_as_input_and_output_and_the_last_line_needs_no_break(workspace, tmp_path):
    pings = b"".join(line(message("ping", number)) for number in range(5000))
    (tmp_path / "in").write_bytes(pings.rstrip())
    with open(tmp_path / "in") as source, open(tmp_path / "out", "w") as sink:
        subprocess.run([TERM_MCP, "stdio"], stdin=source, stdout=sink, check=True)
    replies = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [reply["id"] for reply in replies] == list(range(5000))
    assert subprocess.check_output([TERM_MCP, "stdio"], stdin=subprocess.DEVNULL) == b""


def test_one_socket_serves_as_both(workspace):
    ours, theirs = socket.socketpair()
    with ours, subprocess.Popen([TERM_MCP, "stdio"], stdin=theirs, stdout=theirs) as server:
        theirs.close()
        ours.sendall(line(RUN))
        with ours.makefile() as replies:
            assert "# Sample" in replies.readline()
        ours.shutdown(socket.SHUT_WR)
    assert server.returncode == 0


def test_a_call_in_flight_at_the_end_of_input_still_answers(client):
    client.fields("run", command="pwd")
    request_id = client.start_tool("run", command="cat README.md")
    client.process.stdin.close()
    assert client.fields_of(request_id)["status"] == "succeeded"
    assert client.process.wait() == 0


def test_more_calls_than_may_be_in_flight_are_all_answered(client):
    started = [client.start_tool("run", command=f"echo {number}") for number in range(400)]
    assert [client.fields_of(i)["stdout"] for i in started] == [f"{n}\n" for n in range(400)]


def test_bad_settings_stop_the_server_with_nothing_on_stdout(workspace):
    done = term_mcp("stdio", APPROVAL_MODE="yolo")
    assert (done.returncode, done.stdout) == (2, "")
    assert "APPROVAL_MODE" in done.stderr


def test_the_tool_list_needs_none_of_the_heavy_libraries(workspace, tmp_path):
    # Input from a file never leaves the server idle, which is when it would load the engine.
    (tmp_path / "input").write_text(json.dumps(message("tools/list", 1)))
    with open(tmp_path / "input") as requests:
        variables = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
        done = subprocess.run(
            [TERM_MCP, "stdio"], stdin=requests, env=variables, capture_output=True, text=True
        )
    imported = {entry.rpartition("|")[2].strip() for entry in done.stderr.splitlines()}
    assert "terminal_run" in done.stdout
    assert "transport.mcp.stdio" in imported
    heavy = {"aiosqlite", "anyio", "nacl", "re2", "rich", "starlette", "uvicorn"}
    assert not imported & {*heavy, "ledger.engine.engine", "transport.mcp.tools"}


def test_an_idle_server_gets_ready_for_its_first_call_and_records_nothing(workspace, home):
    with subprocess.Popen([TERM_MCP, "stdio"], stdin=subprocess.PIPE) as server:
        eventually(lambda: any((home / "owners").glob("*")))
    assert server.returncode == 0
    assert json.loads(term_mcp("ledger", "verify", "--json").stdout)["events"] == 1


def test_the_server_ends_when_its_reader_leaves(workspace):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([TERM_MCP, "stdio"], **pipes, bufsize=0) as server:
        server.stdout.close()
        server.stdin.write(line(RUN))
        assert (server.wait(60), server.stderr.read()) == (0, b"")


@on_linux
@pytest.mark.parametrize("ending", ["eof", "SIGTERM", "SIGINT", "SIGHUP", "SIGKILL"])
def test_however_the_server_ends_no_process_is_left_and_the_run_is_on_record(client, ending):
    seconds = f"100.{os.getpid()}"
    request_id = client.start_tool("run", command=f"sleep {seconds}", timeout_seconds=200)
    plan = only_plan("running")
    eventually(lambda: has_process(seconds))
    if ending == "eof":
        client.process.stdin.close()
    else:
        client.process.send_signal(getattr(signal, ending))
    client.process.wait(60)
    eventually(lambda: not has_process(seconds))
    if ending == "SIGKILL":
        with closing(Stdio()) as restarted:
            result = restarted.tool("run", plan_id=plan.id)
        assert (result["structuredContent"]["status"], result["isError"]) == ("failed", True)
        assert story(plan.id).plan.status == "lost"
    else:
        assert client.process.returncode == 0
        assert "shut down" in client.fields_of(request_id)["reasons"][0]
        assert story(plan.id).plan.status == "cancelled"


def test_the_end_of_input_leaves_a_pending_plan_pending(workspace):
    with closing(Stdio(APPROVAL_MODE="confirm")) as client:
        request_id = client.start_tool("run", command="touch made")
        plan = only_plan("pending")
        client.process.stdin.close()
        assert client.fields_of(request_id)["status"] == "pending_approval"
    assert story(plan.id).plan.status == "pending"


@on_linux
def test_memory_stays_flat_through_200_mb_of_output(client):
    command = "yes 'a line of the build log' | head -c 200000016; echo FAILED"
    fields = client.fields("run", command=command, timeout_seconds=200, wait_seconds=200)
    head, _, tail = fields["stdout"].partition(
        f"\n[... {fields['omitted_bytes']} bytes omitted ...]\n"
    )
    assert tail.endswith("log\nFAILED\n")
    assert len(head) + fields["omitted_bytes"] + len(tail) == 200_000_023
    assert measure(client.process, "VmHWM") < 100 * 1024


@on_linux
def test_a_client_that_stops_reading_is_held_back_and_loses_nothing(workspace):
    request, sent = line(message("tools/list", 1)), 0
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([TERM_MCP, "stdio"], **pipes) as server:
        select.select([], [server.stdin], [])
        while sent < 30_000:
            os.write(server.stdin.fileno(), request)
            sent += 1
            is_full = not select.select([], [server.stdin], [], 1)[1]
            if is_full and select.select([server.stdout], [], [], 0)[0]:
                break
        assert sent < 30_000
        assert measure(server, "VmHWM") < 100 * 1024
        assert server.communicate()[0].count(b"\n") == sent


@on_linux
def test_an_idle_server_never_wakes(client):
    client.fields("run", command="pwd")

    def sleeps_through_a_second():
        before = measure(client.process, "voluntary_ctxt_switches")
        time.sleep(1.1)
        return measure(client.process, "voluntary_ctxt_switches") == before

    assert eventually(sleeps_through_a_second)


def test_the_tool_list_waits_for_no_heavy_library():
    code = "import sys, cli.commands.stdio; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"typer", "anyio", "sqlite3", "nacl", "re2", "rich"} & set(loaded)
