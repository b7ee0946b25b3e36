"""Reads a file of the workspace, or a receipt, by its URI."""

import asyncio
import shlex
from base64 import b64encode
from contextlib import suppress
from urllib.parse import unquote

from ledger.engine.engine import Engine
from ledger.engine.request import Request
from ledger.errors import BadInput, NotFound, Refusal
from ledger.format.bodies import Origin
from ledger.format.output import Output
from ledger.plan.actions import Cancel
from ledger.plan.plan_events import Story
from ledger.text import storable
from projections.display.status import reasons
from transport.mcp import wire
from transport.mcp.call import Call
from transport.mcp.catalog import DEFAULT_WAIT_S, RECEIPT_URI, WORKSPACE_URI
from transport.mcp.replies import how_to_export
from transport.mcp.wire import Json, RpcError

# The TypeScript SDK drops its connection at a message of 10 MiB.
MAX_CONTENT_BYTES = 8 << 20


async def read_resource(call: Call) -> Json:
    uri = call.params.uri
    if uri is None:
        raise RpcError(wire.INVALID_PARAMS, "resources/read needs a uri.")
    try:
        await call.loader.load()
        if uri.startswith(WORKSPACE_URI):
            content = await _file(call, uri)
        elif uri.startswith(RECEIPT_URI):
            content = await _receipt(call, uri.removeprefix(RECEIPT_URI))
        else:
            raise NotFound(f"A resource is {WORKSPACE_URI}PATH or {RECEIPT_URI}ID.")
    except (BadInput, Refusal) as problem:
        is_missing = isinstance(problem, NotFound) and not call.is_modern
        code = wire.LEGACY_RESOURCE_NOT_FOUND if is_missing else wire.INVALID_PARAMS
        raise RpcError(code, storable(str(problem)), {"uri": uri}) from None
    return {"contents": [{"uri": uri, **content}]}


async def encoded_receipt(engine: Engine, story: Story) -> bytes:
    from projections.receipts.proven import receipt_of

    encoded = wire.encode(await receipt_of(engine.reader, story.plan.id, story))
    if len(encoded) > MAX_CONTENT_BYTES:
        raise Refusal(
            "too_large",
            f"Plan {story.plan.id} has ended as {story.plan.status}, but its receipt is too "
            f"large to send. {how_to_export(story.plan)}",
        )
    return encoded


async def _receipt(call: Call, plan_id: str) -> Json:
    story = await call.engine.story(plan_id)
    if story.plan.end is None:
        raise NotFound(f"Plan {plan_id} has no receipt until it ends.")
    receipt = await encoded_receipt(call.engine, story)
    await call.engine.record_receipt_read(plan_id, call.by, call.session())
    return {"mimeType": "application/json", "text": receipt.decode()}


async def _file(call: Call, uri: str) -> Json:
    engine, path = call.engine, unquote(uri.removeprefix(WORKSPACE_URI), errors="surrogateescape")
    # Even after `--`, cat takes a lone dash for its standard input.
    command = f"cat -- {shlex.quote('./-' if path == '-' else path)}"
    request = Request(command=command, origin=Origin(resource=uri))
    story = await engine.submit(request, call.by, call.session())
    try:
        if story.plan.status != "pending":
            story = await engine.follow(story, call.by, DEFAULT_WAIT_S)
    except asyncio.CancelledError:
        await call.cancel_if_withdrawn(story.plan.id)
        raise
    if story.plan.end is None:
        why = "A resource read cannot wait. Use terminal_run."
        story = await engine.act(story.plan.id, Cancel(call.by, why))
    output = await engine.output(story) or Output()
    if story.plan.status == "failed" and output.stderr.head:
        raise NotFound(f"{output.stderr.text().strip()[:500]}. Check the path.")
    if story.plan.status != "succeeded":
        raise BadInput(f"The file was not read. {' '.join(reasons(story))}")
    # Half a file would pass for the whole of it.
    if output.stdout.omitted_bytes or len(output.stdout.head) > MAX_CONTENT_BYTES:
        raise BadInput("The file is too large for a resource. Read parts of it with terminal_run.")
    return _content(output.stdout.head)


def _content(data: bytes) -> Json:
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return {"mimeType": "text/plain", "text": data.decode()}
    return {"mimeType": "application/octet-stream", "blob": b64encode(data).decode()}
