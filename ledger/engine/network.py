"""Gives an engine's writes and project code their shared loopback, at the first of them.

Reads start nothing, and neither does a lone run that has no way in or out.
"""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import TYPE_CHECKING

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from ledger.config.policy_file import OperatorPolicy
from ledger.config.settings import Settings
from ledger.errors import Problem
from ledger.network.hosts import local_ports
from ledger.redaction.redactor import Redactor
from ledger.sandbox.connection import PYTHON, python_variables
from ledger.sandbox.sandbox import Sandbox, SandboxUnavailable
from ledger.tasks import task_group

if TYPE_CHECKING:
    from ledger.network.private_network import PrivateNetwork

log = logging.getLogger(__name__)


class SharedNetwork:
    def __init__(
        self,
        settings: Settings,
        policy: OperatorPolicy,
        sandbox: Sandbox,
        redactor: Redactor,
        tasks: TaskGroup,
        opened: ExitStack,
        *,
        one_run: bool,
    ) -> None:
        self._policy = policy
        self._sandbox = sandbox
        self._tasks = tasks
        self._opened = opened
        self._starting = anyio.Lock()
        self._network: PrivateNetwork | None = None
        is_whole = settings.allow_network is True
        # The setting that cannot do without the loopback, if there is one.
        self._needed_by = "`forward_ports`" if policy.forward_ports and not is_whole else ""
        self._proxy = None
        if limit := settings.network_limit:
            from ledger.network.proxy import Proxy

            self._needed_by = f"ALLOW_NETWORK={limit}"
            self._proxy = Proxy(
                policy.allowed_hosts,
                asks=limit == "ask",
                environ=os.environ,
                redact=redactor.text,
                policy_file=str(settings.policy_file),
            )
        is_wanted = bool(self._needed_by) or not (is_whole or one_run)
        self._must_start = is_wanted and sandbox.level == "full"
        if self._needed_by and sandbox.level != "full":
            raise SandboxUnavailable(
                f"{self._needed_by} needs the full sandbox, but the level here is {sandbox.level}, "
                f"so nothing runs. {sandbox.advice} Or do without {self._needed_by}."
            )

    async def started(self) -> "PrivateNetwork | None":
        """None where no connection can enter or leave the loopback."""
        if self._must_start:
            async with self._starting:
                if self._must_start:
                    await self._start()
                    self._must_start = False
        return self._network

    async def _start(self) -> None:
        from ledger.network.loopback import Loopback

        search_path = self._sandbox.environment.read["PATH"]
        try:
            with ExitStack() as opened:
                loopback = await to_thread.run_sync(
                    Loopback, search_path, PYTHON, python_variables()
                )
                opened.callback(loopback.close)
                if self._needed_by:
                    from ledger.network.private_network import PrivateNetwork

                    ports = local_ports(self._policy.allowed_hosts), self._policy.forward_ports
                    self._network = PrivateNetwork(loopback, self._tasks, self._proxy, *ports)
                    opened.callback(self._network.close)
                self._opened.push(opened.pop_all())
        except OSError as error:
            cause = f"Commands cannot share a private loopback here: {str(error).rstrip('.')}."
            if self._needed_by:
                raise Problem(f"{cause} {self._needed_by} needs one, so nothing ran.") from error
            log.warning("%s Each has one of its own.", cause)
        else:
            self._sandbox.share_loopback(loopback.enter)


@asynccontextmanager
async def open_network(
    settings: Settings,
    policy: OperatorPolicy,
    sandbox: Sandbox,
    redactor: Redactor,
    *,
    one_run: bool,
) -> AsyncIterator[SharedNetwork]:
    with ExitStack() as opened:
        async with task_group() as tasks:
            yield SharedNetwork(settings, policy, sandbox, redactor, tasks, opened, one_run=one_run)
            tasks.cancel_scope.cancel()
