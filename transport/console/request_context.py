"""What every route of the console is given: the server's parts, and who is asking."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import TypeVar

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import StreamingResponse

from ledger.config.settings import Settings
from ledger.engine.engine import Engine
from ledger.engine.sessions import Session
from ledger.errors import BadInput, LedgerDamaged
from ledger.plan.actions import Caller
from projections.query.history import History
from transport.console.change_feed import ChangeFeed
from transport.console.starter import ApprovedRunStarter
from transport.console.threads import from_history
from transport.console.verifier import Verifier
from transport.http.access import Role

T = TypeVar("T")
PRIVATE_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


class RequestContext(Struct, frozen=True):
    settings: Settings
    # The damage, where that kept the engine from opening. The ledger can then only be read.
    opened: Engine | LedgerDamaged
    feed: ChangeFeed
    verifier: Verifier
    starter: ApprovedRunStarter
    request: Request
    role: Role
    # Each role has one for as long as the server runs.
    session: Session

    @property
    def engine(self) -> Engine:
        if isinstance(self.opened, LedgerDamaged):
            raise LedgerDamaged(str(self.opened))
        return self.opened

    @property
    def caller(self) -> Caller:
        return Caller("console", f"{self.role} token at {self.request.state.address}")

    @property
    def workspace(self) -> str | None:
        """The only one that this caller may see, or None for all of them."""
        return None if self.role == "operator" else str(self.settings.workspace_root)

    @property
    def id(self) -> str:
        return str(self.request.path_params["id"])

    def owns(self, plan_id: str) -> bool:
        return isinstance(self.opened, Engine) and self.opened.owns(plan_id)

    def query(self, name: str) -> str | None:
        return self.request.query_params.get(name) or None

    def body(self, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.request.state.body, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadInput(f"The request's body is not the JSON expected: {error}.") from error

    async def plan_id(self) -> str:
        """The plan that the path names, if this caller may see it."""
        return self.id if self.role == "operator" else (await self.engine.story(self.id)).plan.id

    async def history(self, ask: Callable[[History], T]) -> T:
        return await from_history(self.settings.term_mcp_home, ask)


def json_lines(values: AsyncGenerator[object, None]) -> StreamingResponse:
    async def lines() -> AsyncIterator[bytes]:
        async with aclosing(values):
            async for value in values:
                yield msgspec.json.encode(value) + b"\n"

    headers = {**PRIVATE_HEADERS, "x-accel-buffering": "no"}
    return StreamingResponse(lines(), media_type="application/x-ndjson", headers=headers)
