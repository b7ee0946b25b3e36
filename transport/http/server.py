"""One engine behind one port: MCP at `/mcp`, the console at `/`, and `/health`."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path

from msgspec.structs import replace
from starlette.types import ASGIApp

from ledger.config.settings import Settings
from ledger.engine.engine import Engine
from ledger.errors import LedgerDamaged
from ledger.format.vocabulary import SandboxLevel
from ledger.tasks import first_of
from ledger.text import visible
from transport.app import EngineLoader
from transport.console.api import Console
from transport.http.access import with_tokens
from transport.http.guard import Guard
from transport.http.listener import bind, listen
from transport.http.public import PublicFiles
from transport.mcp.streamable import McpEndpoint

_CONSOLE_FILES = Path(__file__).parent.parent / "console" / "static"

log = logging.getLogger(__name__)


async def serve_http(
    settings: Settings,
    stop: asyncio.Event,
    on_ready: Callable[[Settings, SandboxLevel | None], None],
) -> None:
    """`on_ready` gets the settings in force, with both tokens and the port that was bound.

    It gets no sandbox level where the ledger is too damaged for anything to run.
    """
    with bind(settings.host, settings.port) as bound:
        # The engine redacts the tokens that its settings hold.
        settings = replace(with_tokens(settings), port=bound.getsockname()[1])
        async with aclosing(EngineLoader(settings)) as loader:
            engine: Engine | LedgerDamaged
            try:
                engine = await loader.load()
            except LedgerDamaged as damage:
                log.error("The console can only read this ledger. %s", visible(str(damage)))
                engine = damage
            console = Console(settings, engine)

            async def until_stopped() -> None:
                on_ready(settings, engine.sandbox_level if isinstance(engine, Engine) else None)
                await first_of(stop.wait, console.run)
                await loader.stop()

            guarded: dict[str, ASGIApp] = {"mcp": McpEndpoint(loader), "api": console.app}
            await listen(
                Guard(settings, guarded, PublicFiles(_CONSOLE_FILES)), bound, until_stopped
            )
