"""The parts that an engine needs once it has work: store, sandbox, policy and redactor."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from msgspec import Struct

from ledger.config.boundary import Boundary
from ledger.config.policy_file import OperatorPolicy
from ledger.config.settings import Settings
from ledger.format.bodies import SettingsInForce
from ledger.format.codec import map_text
from ledger.format.events import SettingsRecorded
from ledger.policy.policy import Policy
from ledger.redaction.redactor import Redactor
from ledger.sandbox.sandbox import Sandbox
from ledger.store.async_writer import AsyncWriter
from ledger.store.reader import Reader
from ledger.store.watch import Watcher
from ledger.version import VERSION


class Services(Struct, frozen=True):
    store: AsyncWriter
    reader: Reader
    watcher: Watcher
    boundary: Boundary
    sandbox: Sandbox
    policy: Policy
    redactor: Redactor
    resources: AsyncExitStack


async def open_toolkit(
    settings: Settings, operator_policy: OperatorPolicy, clock: Callable[[], int]
) -> Services:
    """Open everything or nothing, and record the settings in force."""
    async with AsyncExitStack() as resources:
        store = await AsyncWriter.open(settings.term_mcp_home, clock)
        resources.push_async_callback(store.close)
        home = store.writer.home
        reader = Reader.open(home.path)
        resources.callback(reader.close)
        watcher = Watcher(reader)
        resources.callback(watcher.close)
        boundary = Boundary(settings, operator_policy)
        sandbox = await Sandbox.open(settings, boundary)
        resources.push_async_callback(sandbox.close)
        policy = Policy(settings, operator_policy, boundary, sandbox.environment, sandbox.level)
        redactor = Redactor.for_workspace(settings, home.key_texts())
        recorded = SettingsRecorded(
            release=VERSION,
            mode=settings.approval_mode,
            allow_network=settings.allow_network,
            sandbox=sandbox.level,
        )
        in_force = SettingsInForce(settings=settings.described(), policy=operator_policy.text)
        entry = (recorded, map_text(in_force, redactor.text))
        await store.transact(lambda transaction: transaction.append(store.writer.id, 0, [entry]))
        parts = (store, reader, watcher, boundary, sandbox, policy, redactor)
        return Services(*parts, resources.pop_all())
