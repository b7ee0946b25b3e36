"""A server's end of the hook's socket. `client` describes the exchange."""

import hmac
import json
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
from anyio import to_thread
from anyio.abc import SocketListener, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec.structs import asdict

from ledger.config.settings import Settings
from ledger.engine.engine import Engine
from ledger.engine.sessions import Session
from ledger.errors import Problem
from ledger.files import entries
from ledger.tasks import serve_each, task_group
from transport.hosts.hooks import client
from transport.hosts.hooks.answer import HookCall, HookReply, HookRequest

_MAX_HEADER_BYTES = 4 << 20
_HEADER_S = 5

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving_hooks(engine: Engine, connection: Session | None) -> AsyncIterator[None]:
    """`connection` is the session of the host that started this process, if one did."""
    token = os.urandom(32).hex()
    async with task_group() as tasks:
        with ExitStack() as resources:
            try:
                bound = _announce(engine, token, connection is not None, resources)
            except OSError as error:
                log.warning("Hooks cannot reach this server, so they will be slower: %s", error)
            else:
                listener = await SocketListener.from_socket(bound)
                tasks.start_soon(serve_each, listener, partial(_serve, engine, connection, token))
            try:
                yield
            finally:
                tasks.cancel_scope.cancel()


def _announce(engine: Engine, token: str, has_host: bool, resources: ExitStack) -> socket.socket:
    folder = engine.settings.term_mcp_home / client.FOLDER
    folder.mkdir(mode=0o700, exist_ok=True)
    for entry in entries(str(folder)):
        if not engine.reader.home.is_alive(entry.name.partition(".")[0]):
            Path(entry.path).unlink(missing_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    resources.callback(os.close, descriptor)
    socket_name = engine.id + client.SOCKET_ENDING
    notice = folder / (engine.id + client.NOTICE_ENDING)
    for path in (folder / socket_name, notice):
        resources.callback(path.unlink, missing_ok=True)
    bound = socket.create_server(
        client.socket_address(str(folder), descriptor, socket_name), family=socket.AF_UNIX
    )
    facts = {
        "workspace": str(engine.settings.workspace_root),
        "host_process": os.getppid() if has_host else None,
        "token": token,
    }
    notice.write_text(json.dumps(facts))
    return bound


async def _serve(
    engine: Engine, connection: Session | None, token: str, stream: SocketStream
) -> None:
    """A client that gets no reply answers by itself, and so reports any fault to the host."""
    try:
        async with stream:
            incoming = BufferedByteReceiveStream(stream)
            with anyio.fail_after(_HEADER_S):
                await stream.send(b"\n")
                header = await incoming.receive_until(b"\n", _MAX_HEADER_BYTES)
            request = HookRequest(**json.loads(header))
            if not hmac.compare_digest(request.token, token):
                return
            payload = b"".join([chunk async for chunk in incoming])
            call = HookCall(request, payload)
            reply = await to_thread.run_sync(
                lambda: call.judge(*_in_force(request, engine.settings))
            )
            reply = reply or await _record(
                engine, call, connection if request.is_own_server else None
            )
            await stream.send(json.dumps(asdict(reply)).encode())
    except Exception as error:
        log.info("A hook was not answered: %r", error)


async def _record(engine: Engine, call: HookCall, connection: Session | None) -> HookReply:
    try:
        await engine.note_edit(call.edit(engine.settings.workspace_root, connection))
    except Problem as problem:
        return call.reply(problem)
    return call.reply()


def _in_force(request: HookRequest, own: Settings) -> list[Settings]:
    """The hook's settings count. Ours do too if it states none, or if its host started us."""
    if not request.environ.get("APPROVAL_MODE"):
        return [own]
    places = {"WORKSPACE_ROOT": own.workspace_root, "TERM_MCP_HOME": own.term_mcp_home}
    stated = request.settings(places)
    names = ("approval_mode", "policy_file", "env_files")
    is_alike = all(getattr(stated, name) == getattr(own, name) for name in names)
    return [stated, own] if request.is_own_server and not is_alike else [stated]
