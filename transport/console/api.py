"""The console's JSON API, behind the guard in `transport.http`."""

import asyncio
import sqlite3
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from ledger.engine.engine import Engine
from ledger.engine.sessions import Session
from ledger.errors import BadInput, NotFound, Problem, Refusal
from ledger.store.reader import storage_problem
from ledger.text import visible
from transport.console import audit, plans
from transport.console.change_feed import ChangeFeed
from transport.console.request_context import PRIVATE_HEADERS, RequestContext, json_lines
from transport.console.verifier import Verifier
from transport.http.replies import Rejection

Handler = Callable[[RequestContext], Coroutine[Any, Any, object]]
_STATUSES = ((NotFound, 404), (BadInput, 400), (Refusal, 409), (Problem, 503))


async def _server(context: RequestContext) -> object:
    settings = context.engine.settings
    has_advisor = settings.deepseek_api_key and context.role == "operator"
    return {
        "role": context.role,
        "mode": settings.approval_mode,
        "workspace": visible(str(settings.workspace_root)),
        "network": settings.allow_network,
        "sandbox": context.engine.sandbox_level,
        "timeout_s": settings.command_timeout,
        "advisor": visible(settings.deepseek_model) if has_advisor else None,
    }


async def _feed(context: RequestContext) -> Response:
    return json_lines(context.feed.beats(context.workspace))


async def _advice(context: RequestContext) -> Response:
    from transport.console.advice import Conversation, advice

    engine = context.engine
    return json_lines(advice(engine.settings, engine.redact, context.body(Conversation)))


# Where one of these names a plan or lists plans, the agent token reaches only its own workspace.
FOR_ANY_TOKEN: dict[str, Handler] = {
    "GET /server": _server,
    "GET /pulse": _feed,
    "GET /plans": audit.timeline,
    "GET /activity": audit.activity,
    "GET /approvals": plans.queue,
    "POST /plans": plans.submit,
    "GET /plans/{id}": plans.show,
    "GET /plans/{id}/receipt": plans.receipt,
    "POST /plans/{id}/execute": plans.execute,
    "POST /plans/{id}/pause": plans.pause,
    "POST /plans/{id}/resume": plans.resume,
    "POST /plans/{id}/cancel": plans.cancel,
}
FOR_THE_OPERATOR: dict[str, Handler] = {
    "POST /plans/{id}/approve": plans.approve,
    "POST /plans/{id}/deny": plans.deny,
    "POST /grants/{id}/revoke": plans.revoke,
    "GET /verification": audit.verification,
    "POST /verification": audit.verify,
    "GET /bundle": audit.bundle,
    "POST /receipts/check": audit.check,
    # For an agent, this would be a way onto the network at the operator's expense.
    "POST /advisor": _advice,
}


class Console:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._feed = ChangeFeed(engine)
        self._verifier = Verifier(engine.settings.term_mcp_home)
        self._sessions = {"operator": Session.mint(), "agent": Session.mint()}
        routes = map(self._route, (FOR_ANY_TOKEN | FOR_THE_OPERATOR).items())
        self.app = Router(list(routes), redirect_slashes=False)

    async def stop(self) -> None:
        self._verifier.stop()
        await self._feed.stop()

    def _route(self, entry: tuple[str, Handler]) -> Route:
        name, handler = entry
        method, path = name.split()

        async def endpoint(request: Request) -> Response:
            role = request.state.role
            if role != "operator" and name in FOR_THE_OPERATOR:
                raise Rejection(403, "operator_only", "Only OPERATOR_TOKEN may do this.")
            parts = (self._engine, self._feed, self._verifier)
            work = self._answer(
                handler, RequestContext(*parts, request, role, self._sessions[role])
            )
            return await (_while_connected(work, request) if method == "GET" else work)

        return Route(f"/api{path}", endpoint, methods=[method])

    async def _answer(self, handler: Handler, context: RequestContext) -> Response:
        try:
            try:
                result = await handler(context)
            except (sqlite3.Error, OSError) as error:
                raise storage_problem(self._engine.reader.home, error) from error
        except Problem as problem:
            status = next(status for kind, status in _STATUSES if isinstance(problem, kind))
            message = visible(self._engine.redact(str(problem)))
            raise Rejection(status, problem.code, message) from problem
        if isinstance(result, Response):
            return result
        body = msgspec.json.encode({} if result is None else result) + b"\n"
        return Response(body, media_type="application/json", headers=PRIVATE_HEADERS)


async def _while_connected(work: Coroutine[Any, Any, Response], request: Request) -> Response:
    """Each key typed into a search drops the search before it, which must not run on."""
    answering, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() else Response(status_code=204)
    finally:
        answering.cancel()
        leaving.cancel()
