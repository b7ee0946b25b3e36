"""A client, and one of its requests while it is being answered."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec import Struct

from ledger.engine.sessions import Session
from ledger.errors import Refusal
from ledger.format.vocabulary import ApprovalChannel
from ledger.plan.actions import Caller, Cancel
from transport.app import EngineLoader
from transport.hosts.known import session_at_launch
from transport.mcp.wire import ONLY_WITH_BATCHES, Id, Params

if TYPE_CHECKING:
    import anyio

    from ledger.engine.engine import Engine

UNNAMED = "unnamed client"


class Outlet(Protocol):
    """Where the messages that belong to one incoming message go."""

    def send(self, data: bytes) -> None:
        """A notification or a request that comes before the reply."""

    def finish(self, reply: bytes | None, error_code: int | None = None) -> None:
        """Called exactly once. There is no reply to a notification or a cancelled request."""


class OpenForm(Struct):
    """An approval form that a legacy client has yet to answer. It may outlast its call."""

    plan_id: str
    by: Caller
    settled: "anyio.Event"


class Peer:
    """A stdio connection, an HTTP session, or a single HTTP request that has no session."""

    def __init__(self, transport: Literal["stdio", "http"], actor: str = "") -> None:
        self.transport = transport
        self.form_channel: ApprovalChannel = (
            "elicitation" if transport == "stdio" else "http-elicitation"
        )
        # The ledger's session for legacy calls that name none. Over HTTP each gets a new one.
        self.session = Session.mint() if transport == "stdio" else None
        # Who is recorded for a client that gives no name.
        self.fallback_actor = actor or UNNAMED
        # `initialize` sets these three. A modern request brings its own.
        self.actor = self.fallback_actor
        self.version = ONLY_WITH_BATCHES
        self.has_forms = False
        self.calls: dict[Id, Call] = {}
        # By approval id, which is also the id of our request.
        self.forms: dict[str, OpenForm] = {}


class Call(Struct):
    loader: EngineLoader
    peer: Peer
    outlet: Outlet
    id: Id
    params: Params
    by: Caller
    is_modern: bool
    has_forms: bool
    task: "asyncio.Task[None] | None" = None
    # The client withdrew the request. A shutdown does not set this.
    is_withdrawn: bool = False

    @property
    def engine(self) -> "Engine":
        """For the methods that have loaded it."""
        return self.loader.engine

    @property
    def client(self) -> str:
        """Its name, without its version."""
        return self.by.actor.partition(" ")[0]

    @property
    def shared_session(self) -> Session | None:
        """A modern request takes no state from its connection, which many callers may share."""
        return None if self.is_modern else self.peer.session

    def session(self, named: str | None = None) -> Session:
        """The one that the caller names, else the host's own, else the connection's."""
        if named:
            return Session(named)
        hosts_id = self.params.meta and self.params.meta.session_id
        if not hosts_id and self.peer.transport == "stdio":
            hosts_id = session_at_launch(self.client)
        if hosts_id and isinstance(hosts_id, str):
            return Session.of_host(hosts_id, self.loader.settings.workspace_root)
        return self.shared_session or Session.mint()

    def withdraw(self) -> None:
        if self.task and not self.is_withdrawn:
            self.is_withdrawn = True
            self.task.cancel()

    async def cancel_if_withdrawn(self, plan_id: str) -> None:
        if self.is_withdrawn:
            # The plan may have ended meanwhile.
            with suppress(Refusal):
                await self.engine.act(plan_id, Cancel(self.by, "The request was cancelled."))
