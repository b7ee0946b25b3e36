"""Decides on one connection from the private loopback, and carries it if it is allowed.

The order matters. A name is looked up only once it is allowed, since a look-up can itself carry
data out. The ledger has the destination before that. And the connection goes to the very
addresses that were checked, so a second look-up cannot change them.

nono-py's proxy would not do: it counts no bytes, cannot hold a connection for a person, and does
not know which run connected.
"""

import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import anyio
from msgspec import Struct

from ledger.errors import Problem
from ledger.format.bodies import Endpoint
from ledger.format.vocabulary import ConnectionResult
from ledger.network import http
from ledger.network.hosts import LOCALHOST, PROXY_PORT, HostPattern, Target, as_address, is_local
from ledger.network.sockets import LOOPBACKS, MakeSocket, connect, hang_up_of, relay
from ledger.network.traffic import NOTHING_LISTENED, Link, explain
from ledger.network.upstream import Upstream, Upstreams
from ledger.tasks import first_of

# Behind a further proxy, this machine often cannot look up outside names at all.
_LOOK_UP_BEHIND_A_PROXY_S = 1
# An installer opens many connections to one host at once.
_REMEMBER_NAMES_S = 5


class _Addresses(Struct, frozen=True):
    every: list[str]
    outside: list[str]


class _ConnectionRefused(Exception):
    def __init__(self, result: ConnectionResult) -> None:
        self.result = result


class Proxy:
    def __init__(
        self,
        allowed: Sequence[HostPattern],
        *,
        asks: bool,
        environ: Mapping[str, str],
        redact: Callable[[str], str],
        policy_file: str,
    ) -> None:
        self._allowed = allowed
        self._asks = asks
        self._upstreams = Upstreams(environ)
        self._redact = redact
        self._policy_file = policy_file
        self._known_names: dict[str, _Addresses] = {}
        self._forget_names_at_s = 0.0

    async def serve(self, client: socket.socket, link: Link, make_inside: MakeSocket) -> None:
        """A client of the proxy's own port."""
        try:
            request = http.parse_request(await http.read_head(client))
        except ValueError as error:
            return http.refuse(client, HTTPStatus.BAD_REQUEST, f"The request is faulty: {error}.")
        target = request.target
        upstream = None if target.host == LOCALHOST else self._upstreams.choose(request)
        try:
            if target.host == LOCALHOST and target.port != PROXY_PORT and not self._lists(target):
                # A program that ignores NO_PROXY still means the loopback that it is on.
                server = await connect(LOOPBACKS, target.port, make_inside)
            else:
                link.target = self._as_recorded(request)
                await self._admit(target, link, client)
                server = await self._open(target, upstream, request.is_tunnel)
        except (_ConnectionRefused, OSError, Problem) as error:
            _note_failure(link, error)
            why = explain(link.result, str(link.target or target), self._policy_file, link.cause)
            if link.target is None and isinstance(error, ConnectionRefusedError):
                why = NOTHING_LISTENED
            is_refusal = isinstance(error, _ConnectionRefused)
            status = HTTPStatus.FORBIDDEN if is_refusal else HTTPStatus.BAD_GATEWAY
            return http.refuse(client, status, why)
        with server:
            link.result, link.carries_data, upload = "connected", True, None
            if request.is_tunnel:
                client.sendall(http.TUNNEL_OPEN)
            else:
                upload = http.one_request(request, client, upstream.fields if upstream else None)
            return await relay(client, server, link, upload)

    async def serve_local(self, client: socket.socket, link: Link, port: int) -> None:
        """A client of a service of this machine, which appears on the same port inside."""
        target = link.target = Target(LOCALHOST, port)
        try:
            await self._admit(target, link, client)
            server = await connect(LOOPBACKS, port)
        except (_ConnectionRefused, OSError, Problem) as error:
            return _note_failure(link, error)
        with server:
            link.result = "connected"
            return await relay(client, server, link)

    def _lists(self, target: Target) -> bool:
        return any(pattern.matches(target) for pattern in self._allowed)

    def _as_recorded(self, request: http.ProxyRequest) -> Target:
        """A secret is found as it was written, which is before the name is put in lower case."""
        written = request.authority.removesuffix(f":{request.target.port}")
        clean = self._redact(written)
        return request.target if clean == written else Target(clean, request.target.port)

    async def _admit(self, target: Target, link: Link, client: socket.socket) -> None:
        """Raises _ConnectionRefused, or returns once the ledger has the destination."""
        gates = [run.gate for run in link.runs if run.gate]
        if not gates or len(gates) < len(link.runs):
            raise _ConnectionRefused("no_network")
        if not self._lists(target):
            if target.host == LOCALHOST or is_local(target.host):
                raise _ConnectionRefused("local_address")
            # An approval is for one run, and for a name that the person can be shown in full.
            if not self._asks or link.uncertain or link.target != target:
                raise _ConnectionRefused("not_listed")
            link.result = "unanswered"
            answer = await first_of(partial(gates[0].ask, target), partial(_gives_up, client))
            if answer != "connected":
                raise _ConnectionRefused(answer)
            link.result = "unreachable"
        assert link.target
        for gate in gates:
            await gate.record(
                Endpoint(host=link.target.host, port=target.port, uncertain=link.uncertain)
            )

    async def _open(self, target: Target, upstream: Upstream | None, tunnel: bool) -> socket.socket:
        if upstream is None:
            return await connect(await self._outside_addresses(target.host), target.port)
        with suppress(OSError), anyio.move_on_after(_LOOK_UP_BEHIND_A_PROXY_S):
            await self._outside_addresses(target.host)
        server = await connect((await self._look_up(upstream.host)).every, upstream.port)
        try:
            if tunnel:
                await upstream.open_tunnel(server, target)
        except BaseException:
            server.close()
            raise
        return server

    async def _outside_addresses(self, host: str) -> Sequence[str]:
        """Where an allowed host is. Only a name is checked: an address means what it says."""
        if host == LOCALHOST:
            return LOOPBACKS
        if addresses := (await self._look_up(host)).outside:
            return addresses
        raise _ConnectionRefused("local_address")

    async def _look_up(self, host: str) -> _Addresses:
        now_s = anyio.current_time()
        if now_s >= self._forget_names_at_s:
            self._known_names, self._forget_names_at_s = {}, now_s + _REMEMBER_NAMES_S
        if known := self._known_names.get(host):
            return known
        found = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        every = list(dict.fromkeys(entry[4][0] for entry in found))
        outside = every if as_address(host) else [each for each in every if not is_local(each)]
        known = self._known_names[host] = _Addresses(every, outside)
        return known


async def _gives_up(client: socket.socket) -> ConnectionResult:
    await hang_up_of(client)
    return "unanswered"


def _note_failure(link: Link, error: Exception) -> None:
    link.result = error.result if isinstance(error, _ConnectionRefused) else "unreachable"
    link.cause = str(getattr(error, "strerror", None) or error).rstrip(".") or "it timed out"
