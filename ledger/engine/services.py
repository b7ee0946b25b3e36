"""The parts that an engine works with. Nothing outside `ledger.engine` uses them."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing

import anyio
from anyio import to_thread
from msgspec import Struct

from ledger.config.boundary import Boundary
from ledger.config.policy_file import OperatorPolicy, load_operator_policy
from ledger.config.settings import Settings, check_workspace
from ledger.consent.notifier import Notifier, open_notifier
from ledger.engine.network import SharedNetwork, open_network
from ledger.policy.policy import Policy
from ledger.redaction.redactor import Redactor
from ledger.sandbox.sandbox import Sandbox
from ledger.store.async_writer import AsyncWriter, open_writer
from ledger.store.proof import ProvingReader
from ledger.store.reader import Reader
from ledger.store.watch import Watcher
from ledger.tasks import task_group
from ledger.workspace.tracker import Tracker


class Services(Struct, frozen=True, kw_only=True):
    settings: Settings
    operator_policy: OperatorPolicy
    clock: Callable[[], int]
    store: AsyncWriter
    reader: Reader
    watcher: Watcher
    boundary: Boundary
    sandbox: Sandbox
    policy: Policy
    redactor: Redactor
    tracker: Tracker
    notifier: Notifier
    network: SharedNetwork

    @property
    def engine_id(self) -> str:
        """Names this process's use of the ledger in the events that it writes."""
        return self.store.writer.id


@asynccontextmanager
async def open_services(
    settings: Settings, clock: Callable[[], int], *, one_run: bool
) -> AsyncIterator[Services]:
    check_workspace(settings)
    operator_policy = load_operator_policy(settings)
    boundary = Boundary(settings, operator_policy)
    async with (
        open_writer(settings.term_mcp_home, clock) as store,
        _open_watcher(settings) as (reader, watcher),
        _open_sandbox(settings, boundary) as sandbox,
        open_notifier(
            sandbox.environment.read["PATH"], is_on=settings.desktop_notifications
        ) as notifier,
    ):
        redactor = Redactor.for_workspace(settings, reader.home.key_texts())
        tracker = Tracker(settings, boundary.is_secret, redactor.text, watch=True)
        try:
            async with open_network(
                settings, operator_policy, sandbox, redactor, one_run=one_run
            ) as network:
                yield Services(
                    settings=settings,
                    operator_policy=operator_policy,
                    clock=clock,
                    store=store,
                    reader=reader,
                    watcher=watcher,
                    boundary=boundary,
                    sandbox=sandbox,
                    policy=Policy(
                        settings, operator_policy, boundary, sandbox.environment, sandbox.level
                    ),
                    redactor=redactor,
                    tracker=tracker,
                    network=network,
                    notifier=notifier,
                )
        finally:
            if tracker.is_open:
                with anyio.CancelScope(shield=True):
                    await to_thread.run_sync(tracker.close)


@asynccontextmanager
async def _open_watcher(settings: Settings) -> AsyncIterator[tuple[Reader, Watcher]]:
    with closing(ProvingReader.open(settings.term_mcp_home)) as reader:
        watcher = Watcher(reader)
        async with task_group() as tasks:
            tasks.start_soon(watcher.poll)
            yield reader, watcher
            tasks.cancel_scope.cancel()


@asynccontextmanager
async def _open_sandbox(settings: Settings, boundary: Boundary) -> AsyncIterator[Sandbox]:
    sandbox = await Sandbox.open(settings, boundary)
    try:
        if settings.administrator:
            settings.administrator.check_sandbox(sandbox.level, sandbox.advice)
        yield sandbox
    finally:
        with anyio.CancelScope(shield=True):
            await sandbox.close()
