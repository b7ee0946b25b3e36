"""The official Python SDK as the client, in both eras and on both transports."""

import json
import os
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import httpx2
import mcp
import pytest
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult, Implementation

from tests.transport.mcp.harness import TOKEN, approve, only_plan, story
from tests.transport.mcp.recording import Tap
from tests.transport.mcp.wire_types import LEGACY, MODERN

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def sdk_client(server, era, **options):
    async with AsyncExitStack() as stack:
        if isinstance(server, Tap):
            program, *arguments = server.command
            start = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
            streams = stdio_client(start)
        else:
            headers = {"Authorization": f"Bearer {TOKEN}"}
            web = httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False)
            streams = streamable_http_client(
                server.url, http_client=await stack.enter_async_context(web)
            )
        mode = "auto" if era == MODERN else "legacy"
        name = Implementation(name="sdk", version="2")
        async with mcp.Client(streams, mode=mode, client_info=name, **options) as client:
            assert client.protocol_version == era
            yield client


async def fields(client, tool, **arguments):
    return (await client.call_tool(f"terminal_{tool}", arguments)).structured_content


async def test_every_tool_resource_and_prompt_in_a_git_repository(reach, era, workspace):
    (workspace / "café 1.txt").write_text("é")
    heard = []

    async def on_progress(progress, total, message):
        heard.append(message)

    async with sdk_client(reach(APPROVAL_MODE="trusted"), era) as client:
        assert len((await client.list_tools()).tools) == 10
        ran = await fields(client, "run", command="git log --format=%s | head -3")
        assert ran["stdout"] == "First commit\n"
        assert (await fields(client, "output", plan_id=ran["plan_id"]))["output"] == ran["stdout"]
        assert (await client.call_tool("terminal_run", {"command": "sudo ls"})).is_error
        assert (await client.call_tool("terminal_run", {"nonsense": 1})).is_error
        plan = await fields(client, "plan", command="git status --short --branch")
        names = {"session_id": plan["session_id"], "plan_id": plan["id"]}
        assert (await fields(client, "approve", **names))["status"] == "planned"
        receipt = await fields(client, "execute", **names)
        assert receipt["stdout"].startswith("## main")
        assert await fields(client, "receipt", session_id=plan["session_id"]) == receipt
        assert not (await fields(client, "cancel", session_id=plan["session_id"]))["cancelled"]
        stored = await client.read_resource(f"ledger:///receipts/{receipt['id']}")
        assert json.loads(stored.contents[0].text) == receipt
        assert len((await client.list_resources()).resources) == 3
        assert len((await client.list_resource_templates()).resource_templates) == 2
        assert (await client.read_resource("workspace:///café 1.txt")).contents[0].text == "é"
        prompt = await client.get_prompt("safe_terminal_task", {"task": "count lines"})
        assert "count lines" in prompt.messages[0].content.text
        slow = {"command": "sleep 1.3"}
        await client.call_tool("terminal_run", slow, progress_callback=on_progress)
        assert heard[0] == "Running"


async def test_a_form_approves_denies_or_leaves_the_plan_waiting(reach, era, transport, workspace):
    answers = [
        ElicitResult(action="accept", content={"approve": True}),
        ElicitResult(action="accept", content={"approve": False}),
        ElicitResult(action="decline"),
    ]

    async def answer(context, params):
        assert "touch made" in params.message
        return answers.pop(0)

    channel = "elicitation" if transport == "stdio" else "http-elicitation"
    server = reach(APPROVAL_MODE="confirm", APPROVAL_CHANNELS=f"cli,{channel}")
    async with sdk_client(server, era, elicitation_callback=answer) as client:
        results = [await fields(client, "run", command=f"touch made{n}") for n in range(3)]
    assert [result["status"] for result in results] == ["succeeded", "denied", "pending_approval"]
    assert [path.name for path in workspace.glob("made*")] == ["made0"]
    told = story(results[0]["plan_id"])
    assert (told.plan.approval.channel, told.private(told.plan.approval).actor) == (
        channel,
        "sdk 2",
    )


async def test_giving_up_on_a_call_cancels_its_command(serve, era):
    async with sdk_client(serve(APPROVAL_MODE="trusted"), era) as client:
        async with anyio.create_task_group() as calls:
            calls.start_soon(client.call_tool, "terminal_run", {"command": "sleep 19"})
            await anyio.to_thread.run_sync(only_plan, "running")
            calls.cancel_scope.cancel()
        await anyio.to_thread.run_sync(only_plan, "cancelled")


async def test_the_terminal_can_approve_while_a_form_is_open(reach):
    async def never_answer(context, params):
        await anyio.to_thread.run_sync(lambda: approve(only_plan("pending").request.approval_id))
        await anyio.sleep_forever()

    server = reach(APPROVAL_MODE="confirm", APPROVAL_CHANNELS="cli,elicitation,http-elicitation")
    async with sdk_client(server, LEGACY, elicitation_callback=never_answer) as client:
        assert (await fields(client, "run", command="touch made"))["status"] == "succeeded"
