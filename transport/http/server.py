"""One engine behind one port: MCP at `/mcp`, the console at `/`, and `/health`."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path

from msgspec.structs import replace
from starlette.types import ASGIApp

from ledger.config.settings import Settings
from ledger.format.vocabulary import SandboxLevel
from transport.app import EngineLoader
from transport.console.api import Console
from transport.http.access import with_tokens
from transport.http.guard import Guard
from transport.http.listener import bind, listen
from transport.http.public import PublicFiles
from transport.mcp.streamable import McpEndpoint

_CONSOLE_FILES = Path(__file__).parent.parent / "console" / "static"


async def serve_http(
    settings: Settings, stop: asyncio.Event, on_ready: Callable[[Settings, SandboxLevel], None]
) -> None:
    """`on_ready` gets the settings in force, with both tokens and the port that was bound."""
    with bind(settings.host, settings.port) as bound:
        # The engine redacts the tokens that its settings hold.
        settings = replace(with_tokens(settings), port=bound.getsockname()[1])
        async with aclosing(EngineLoader(settings)) as loader:
            engine = await loader.load()
            console = Console(engine)

            async def until_stopped() -> None:
                on_ready(settings, engine.sandbox_level)
                await stop.wait()
                await console.stop()
                await engine.stop()

            guarded: dict[str, ASGIApp] = {"mcp": McpEndpoint(loader), "api": console.app}
            await listen(
                Guard(settings, guarded, PublicFiles(_CONSOLE_FILES)), bound, until_stopped
            )
