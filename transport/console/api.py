"""The console's JSON API, behind the guard in `transport.http`."""

import sqlite3
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from ledger.config.settings import Settings
from ledger.engine.engine import Engine
from ledger.engine.sessions import Session
from ledger.errors import BadInput, LedgerDamaged, NotFound, Problem, Refusal
from ledger.store.home import Home
from ledger.store.reader import storage_problem
from ledger.tasks import first_of
from ledger.text import visible
from transport.console import audit, plans, review, undoing
from transport.console.change_feed import ChangeFeed
from transport.console.request_context import PRIVATE_HEADERS, RequestContext, json_lines
from transport.console.starter import ApprovedRunStarter
from transport.console.verifier import Verifier
from transport.http.replies import Rejection

Handler = Callable[[RequestContext], Coroutine[Any, Any, object]]
_STATUSES = ((NotFound, 404), (BadInput, 400), (Refusal, 409), (Problem, 503))


async def _server(context: RequestContext) -> object:
    settings = context.settings
    is_read_only = isinstance(context.opened, LedgerDamaged)
    has_advisor = settings.deepseek_api_key and context.role == "operator" and not is_read_only
    return {
        "role": context.role,
        "mode": settings.approval_mode,
        "workspace": visible(str(settings.workspace_root)),
        "network": settings.network_word,
        "sandbox": "unknown" if is_read_only else context.engine.sandbox_level,
        "timeout_s": settings.command_timeout,
        "advisor": visible(settings.deepseek_model) if has_advisor else None,
    }


async def _feed(context: RequestContext) -> Response:
    return json_lines(context.feed.beats(context.workspace))


async def _advice(context: RequestContext) -> Response:
    from transport.console.advice import Conversation, advice

    engine = context.engine
    return json_lines(advice(engine.settings, engine.redactor().text, context.body(Conversation)))


# Through these routes, the agent token reaches only the plans of its own workspace.
FOR_ANY_TOKEN: dict[str, Handler] = {
    "GET /server": _server,
    "GET /feed": _feed,
    "GET /plans": audit.timeline,
    "GET /matches": audit.matches,
    "GET /review": review.overview,
    "GET /changes": review.changes,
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
    "POST /plans/{id}/preview": plans.preview,
    "POST /plans/{id}/deny": plans.deny,
    "POST /grants/{id}/revoke": plans.revoke,
    "POST /undo/preview": undoing.preview,
    "POST /undo": undoing.undo,
    "GET /verification": audit.verification,
    "POST /verification": audit.verify,
    "GET /bundle": audit.bundle,
    "POST /receipts/check": audit.check,
    # For an agent, this would be a way onto the network at the operator's expense.
    "POST /advisor": _advice,
}


class Console:
    """Without an engine it still shows the ledger, which is when a person most needs to look."""

    def __init__(self, settings: Settings, engine: Engine | LedgerDamaged) -> None:
        self._settings = settings
        self._engine = engine
        self._feed = ChangeFeed(settings.term_mcp_home, engine)
        self._verifier = Verifier(settings.term_mcp_home, self._feed)
        self._starter = ApprovedRunStarter()
        self._sessions = {"operator": Session.mint(), "agent": Session.mint()}
        routes = map(self._route, (FOR_ANY_TOKEN | FOR_THE_OPERATOR).items())
        self.app = Router(list(routes), redirect_slashes=False)

    async def run(self) -> None:
        """The work that no request waits for. It goes on until it is cancelled."""
        await first_of(self._feed.run, self._verifier.run, self._starter.run)

    def _route(self, entry: tuple[str, Handler]) -> Route:
        name, handler = entry
        method, path = name.split()

        async def endpoint(request: Request) -> Response:
            role = request.state.role
            if role != "operator" and name in FOR_THE_OPERATOR:
                raise Rejection(403, "operator_only", "Only OPERATOR_TOKEN may do this.")
            parts = (self._settings, self._engine, self._feed, self._verifier, self._starter)
            context = RequestContext(*parts, request, role, self._sessions[role])
            if method != "GET":
                return await self._answer(handler, context)
            # Each key typed into a search drops the search before it, which must not run on.
            return await first_of(partial(self._answer, handler, context), partial(_left, request))

        return Route(f"/api{path}", endpoint, methods=[method])

    async def _answer(self, handler: Handler, context: RequestContext) -> Response:
        try:
            try:
                result = await handler(context)
            except (sqlite3.Error, OSError) as error:
                raise storage_problem(Home(self._settings.term_mcp_home), error) from error
        except Problem as problem:
            status = next(status for kind, status in _STATUSES if isinstance(problem, kind))
            message = str(problem)
            if isinstance(self._engine, Engine):
                message = self._engine.redactor().text(message)
            raise Rejection(status, problem.code, visible(message)) from problem
        if isinstance(result, Response):
            return result
        body = msgspec.json.encode({} if result is None else result) + b"\n"
        return Response(body, media_type="application/json", headers=PRIVATE_HEADERS)


async def _left(request: Request) -> Response:
    """Returns once the client has disconnected."""
    await request.receive()
    return Response(status_code=204)
