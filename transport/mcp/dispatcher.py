"""Routes each message to its method, in both protocol eras and for every transport.

A request that carries the modern `_meta` is served on its own. Any other is legacy, and takes its
client's name and capabilities from that peer's `initialize`.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import cache
from importlib import import_module
from typing import Any

import msgspec
from msgspec import Raw

from ledger.errors import BadInput, Problem
from ledger.plan.actions import Caller
from ledger.text import storable
from transport.app import EngineLoader
from transport.mcp import catalog, wire
from transport.mcp.call import UNNAMED, Call, Outlet, Peer
from transport.mcp.wire import Json, Message, Response, RpcError, RpcRequest

MAX_BATCH_MESSAGES = 100

_CATALOG_TTL_MS = 3_600_000
_MODERN_RESULT = {
    "resultType": "complete",
    "_meta": {f"{wire.META_PREFIX}serverInfo": catalog.SERVER_INFO},
}
_UNCHANGING = {"ttlMs": _CATALOG_TTL_MS, "cacheScope": "public"}
_CHANGING = {"ttlMs": 0, "cacheScope": "private"}
_CACHING = {
    "server/discover": _CHANGING,
    "tools/list": _UNCHANGING,
    "prompts/list": _UNCHANGING,
    "resources/templates/list": _UNCHANGING,
    "resources/list": _CHANGING,
    "resources/read": _CHANGING,
}
_LEGACY_ONLY = ("initialize", "ping")

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, loader: EngineLoader) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._loader = loader

    def receive(self, data: bytes | bytearray | Raw, peer: Peer, outlet: Outlet) -> None:
        """Never blocks or raises. `outlet.finish` is called now or later."""
        try:
            message = wire.parse(data)
        except RpcError as error:
            outlet.finish(wire.error_message(error.request_id, error), error.code)
        else:
            self.dispatch(message, peer, outlet)

    def dispatch(self, message: Message | list[Raw], peer: Peer, outlet: Outlet) -> None:
        if isinstance(message, list):
            self._batch(message, peer, outlet)
        elif isinstance(message, Response):
            self._take_answer(message, peer)
            outlet.finish(None)
        elif message.id is None:
            withdrawn = withdrawn_id(message)
            if withdrawn is not None and (call := peer.calls.get(withdrawn)):
                call.withdraw()
            outlet.finish(None)
        else:
            try:
                self._serve(message.method, self._call(message, peer, outlet))
            except RpcError as error:
                outlet.finish(wire.error_message(message.id, error), error.code)

    def _call(self, request: RpcRequest, peer: Peer, outlet: Outlet) -> Call:
        assert request.id is not None
        actor, has_forms = peer.actor, peer.has_forms
        if is_modern := request.is_modern():
            meta = wire.modern_meta(request)
            if meta.version != wire.MODERN:
                raise wire.unsupported_version(meta.version or "")
            actor = (meta.client and meta.client.actor()) or peer.fallback_actor
            has_forms = bool(meta.capabilities and meta.capabilities.has_forms())
        if request.id in peer.calls:
            raise RpcError(wire.INVALID_REQUEST, "That id belongs to a request in flight.")
        by = Caller(peer.transport, actor)
        return Call(
            self._loader, peer, outlet, request.id, request.params, by, is_modern, has_forms
        )

    def _serve(self, method: str, call: Call) -> None:
        if method in _SLOW:
            call.peer.calls[call.id] = call
            call.task = self._spawn(_answer_later(method, call))
            # A task that is cancelled before its first step never runs a `finally`.
            call.task.add_done_callback(lambda task: _end_if_withdrawn(call))
        elif method in _QUICK and _is_offered(method, call):
            call.outlet.finish(_reply(method, call, _QUICK[method](call)))
        else:
            raise RpcError(wire.METHOD_NOT_FOUND, f"There is no method {method[:80]!r}.")

    def _take_answer(self, response: Response, peer: Peer) -> None:
        if isinstance(response.id, str) and (form := peer.forms.pop(response.id, None)):
            from transport.mcp.approval import settle

            self._spawn(settle(self._loader.engine, form, response.id, response.result))

    def _batch(self, members: list[Raw], peer: Peer, outlet: Outlet) -> None:
        is_allowed = peer.version == wire.ONLY_WITH_BATCHES and not isinstance(outlet, _RpcBatch)
        if not (is_allowed and 0 < len(members) <= MAX_BATCH_MESSAGES):
            error = RpcError(
                wire.INVALID_REQUEST,
                f"Send one message at a time. Only protocol {wire.ONLY_WITH_BATCHES} has batches, "
                f"of 1 to {MAX_BATCH_MESSAGES} messages.",
            )
            outlet.finish(wire.error_message(None, error), error.code)
            return
        batch = _RpcBatch(outlet, len(members))
        for member in members:
            self.receive(member, peer, batch)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task


class _RpcBatch:
    def __init__(self, outlet: Outlet, size: int) -> None:
        self._outlet = outlet
        self._unfinished = size
        self._replies: list[bytes] = []

    def send(self, data: bytes) -> None:
        self._outlet.send(data)

    def finish(self, reply: bytes | None, error_code: int | None = None) -> None:
        self._replies += [reply] if reply else []
        self._unfinished -= 1
        if not self._unfinished:
            self._outlet.finish(b"[%b]" % b",".join(self._replies) if self._replies else None)


def _is_offered(method: str, call: Call) -> bool:
    if method != "server/discover":
        return not (call.is_modern and method in _LEGACY_ONLY)
    # In the modern era no server can close a form, so one that was answered in the console would
    # stay on the screen and hold the agent. Refused here, Claude Code opens with `initialize`.
    shows_forms = (
        call.has_forms and call.peer.form_channel in call.loader.settings.approval_channels
    )
    return not (call.client == "claude-code" and shows_forms and call.peer.transport == "stdio")


def withdrawn_id(notification: RpcRequest) -> wire.Id | None:
    is_withdrawal = notification.id is None and notification.method == "notifications/cancelled"
    return notification.params.request_id if is_withdrawal else None


async def _answer_later(method: str, call: Call) -> None:
    code = None
    try:
        reply = _reply(method, call, await _slow_method(method)(call))
    except Exception as error:
        fault = _as_rpc_error(method, error)
        reply, code = wire.error_message(call.id, fault), fault.code
    if not call.is_withdrawn:
        del call.peer.calls[call.id]
        call.task = None
        call.outlet.finish(reply, code)


def _end_if_withdrawn(call: Call) -> None:
    if call.is_withdrawn:
        del call.peer.calls[call.id]
        call.outlet.finish(None)


def _as_rpc_error(method: str, error: Exception) -> RpcError:
    if isinstance(error, RpcError):
        return error
    if isinstance(error, Problem):
        code = wire.INVALID_PARAMS if isinstance(error, BadInput) else wire.INTERNAL_ERROR
        return RpcError(code, storable(str(error)))
    log.error("%s failed.", method, exc_info=error)
    return RpcError(wire.INTERNAL_ERROR, "term-mcp failed. Its log, on stderr, has the cause.")


def _reply(method: str, call: Call, result: Json) -> bytes:
    if call.is_modern:
        result = {**_MODERN_RESULT, **_CACHING.get(method, {}), **result}
    return wire.result_message(call.id, result)


def _initialize(call: Call) -> Json:
    params, peer = call.params, call.peer
    asked = params.protocol_version
    if asked is None:
        raise RpcError(wire.INVALID_PARAMS, "initialize needs a protocolVersion.")
    peer.version = asked if asked in wire.LEGACY else wire.LEGACY[0]
    peer.actor = (params.client_info and params.client_info.actor()) or UNNAMED
    has_forms = bool(params.capabilities and params.capabilities.has_forms())
    peer.has_forms = has_forms and peer.version >= wire.FIRST_WITH_FORMS
    return {"protocolVersion": peer.version, "serverInfo": catalog.SERVER_INFO, **_about(call)}


def _about(call: Call) -> Json:
    instructions = call.loader.refusal or catalog.instructions(call.loader.settings)
    return {"capabilities": catalog.CAPABILITIES, "instructions": storable(instructions)}


def _whole_list(name: str, items: list[Json]) -> Callable[[Call], Json]:
    def serve(call: Call) -> Json:
        if call.params.cursor:
            raise RpcError(wire.INVALID_PARAMS, "This list has one page. Leave the cursor out.")
        return {name: items}

    return serve


def _get_prompt(call: Call) -> Json:
    if call.params.name != catalog.PROMPT_NAME:
        raise RpcError(wire.INVALID_PARAMS, f"The only prompt is {catalog.PROMPT_NAME}.")
    try:
        task = msgspec.json.decode(call.params.arguments, type=dict[str, str]).get("task", "")
    except wire.UNREADABLE:
        task = ""
    if not task.strip():
        raise RpcError(wire.INVALID_PARAMS, "This prompt needs the argument `task`, as text.")
    content = {"type": "text", "text": catalog.prompt_text(task)}
    return {"messages": [{"role": "user", "content": content}]}


@cache
def _slow_method(method: str) -> Callable[[Call], Awaitable[Json]]:
    """A host waits for the tool list at every launch, so these are imported only when needed."""
    module, name = _SLOW[method].split(":")
    serve: Callable[[Call], Awaitable[Json]] = getattr(import_module(module), name)
    return serve


_QUICK: dict[str, Callable[[Call], Json]] = {
    "initialize": _initialize,
    "ping": lambda call: {},
    "server/discover": lambda call: {"supportedVersions": wire.VERSIONS, **_about(call)},
    "tools/list": _whole_list("tools", catalog.TOOLS),
    "prompts/list": _whole_list("prompts", catalog.PROMPTS),
    "prompts/get": _get_prompt,
    "resources/templates/list": _whole_list("resourceTemplates", catalog.RESOURCE_TEMPLATES),
}
_SLOW = {
    "tools/call": "transport.mcp.tools:call_tool",
    "resources/list": "transport.mcp.listing:list_resources",
    "resources/read": "transport.mcp.resources:read_resource",
}
