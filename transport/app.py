"""Opens the engine that every interface uses, with AUDIT_LOG attached if it is set."""

import asyncio
import gc
import importlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING

from ledger.config.policy_file import load_operator_policy
from ledger.config.settings import Settings, check_workspace
from ledger.errors import BadInput, LedgerUnavailable, Problem
from transport.hosts.project import check_project

if TYPE_CHECKING:
    from ledger.engine.engine import Engine
    from ledger.engine.sessions import Session

# The command line puts collections off, which in a server would only let garbage pile up.
_OBJECTS_A_COLLECTION = 5_000


def new_engine(
    settings: Settings, *, one_run: bool = False
) -> "AbstractAsyncContextManager[Engine]":
    on_settled = _check_setup(settings)
    from ledger.engine.engine import open_engine

    return open_engine(settings, on_settled=on_settled, one_run=one_run)


class EngineLoader:
    """A server's engine, opened on demand. A host waits for the tool list, which needs none.

    This uses asyncio alone, because importing anyio is part of what it puts off.
    """

    def __init__(self, settings: Settings, *, started_by_host: bool = False) -> None:
        # Where a host starts us is no fault in the settings, and a host hides why a server died.
        self.refusal = _why_no_project(settings) if started_by_host else None
        if self.refusal is None:
            _check_setup(settings)
        self.settings = settings
        # The session of the host that started this process, for its hook's edits to join.
        self.connection: Session | None = None
        # By plan: how much of an interactive run's stdout and stderr our replies have shown.
        self.shown_bytes: dict[str, tuple[int, int]] = {}
        # By plan: how many events it had when a reply last said that an input was not typed.
        self.refusal_shown_at: dict[str, int] = {}
        self._engine: Engine | None = None
        self._opened: asyncio.Future[Engine] | None = None
        self._holder: asyncio.Task[None] | None = None
        self._is_stopped = False
        self._closing = asyncio.Event()

    @property
    def engine(self) -> "Engine":
        assert self._engine, "`load` comes first"
        return self._engine

    def check_project(self) -> None:
        if self.refusal:
            raise BadInput(self.refusal)

    async def load(self) -> "Engine":
        """After a failure the next call tries again, since the cause may have been mended."""
        if self._engine:
            return self._engine
        self.check_project()
        if self._is_stopped:
            raise LedgerUnavailable("term-mcp is shutting down. Nothing ran.")
        if self._opened is None or self._opened.done():
            self._opened = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._opened))
        return await asyncio.shield(self._opened)

    async def load_ahead(self, *modules: str) -> None:
        """Import in a thread, so that messages are answered meanwhile. A call reports any fault."""
        for module in ("transport.hosts.hooks.listener", *modules):
            await asyncio.to_thread(importlib.import_module, module)
        with suppress(Problem):
            await self.load()

    async def stop(self) -> None:
        """End every run on record and release every waiter, so that each call still answers."""
        self._is_stopped = True
        if self._opened:
            await asyncio.wait([self._opened])
        if self._engine:
            await self._engine.stop()

    async def aclose(self) -> None:
        await self.stop()
        self._closing.set()
        if self._holder:
            await self._holder

    async def _hold(self, opened: "asyncio.Future[Engine]") -> None:
        """An engine must be closed by the task that opened it."""
        try:
            from transport.hosts.hooks.listener import serving_hooks

            async with new_engine(self.settings) as engine, serving_hooks(engine, self.connection):
                self._engine = engine
                opened.set_result(engine)
                engine.save_ahead()
                # What is loaded by now stays, so no call need wait while it is searched for cycles.
                gc.freeze()
                gc.set_threshold(_OBJECTS_A_COLLECTION)
                await self._closing.wait()
        except Exception as error:
            if opened.done():
                raise
            opened.set_exception(error)


def _why_no_project(settings: Settings) -> str | None:
    try:
        if settings.workspace_root.is_dir():
            check_project(settings)
    except BadInput as refusal:
        return str(refusal)
    return None


def _check_setup(settings: Settings) -> Callable[[], None] | None:
    """Refuse bad settings at once. Returns what brings AUDIT_LOG up to date, if it is set."""
    # The workspace comes first, so that a bad one leaves no log file behind.
    check_workspace(settings)
    load_operator_policy(settings)
    if settings.audit_log is None:
        return None
    from projections.receipts.audit_log import AuditFile

    audit = AuditFile(settings.term_mcp_home, settings.workspace_root, settings.audit_log)
    audit.begin()
    return audit.catch_up
