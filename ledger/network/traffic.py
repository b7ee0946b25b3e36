"""One run's connections: those that are open, and the sums that go into its outcome."""

from collections.abc import Callable
from typing import Protocol

import anyio
from msgspec.structs import replace

from ledger.format.bodies import Destination, Endpoint
from ledger.format.vocabulary import ConnectionResult
from ledger.network.hosts import Target
from ledger.network.sockets import ByteCounts
from ledger.text import first_few

# For each result, so that a flood of refusals cannot crowd out a host that was reached.
MAX_DESTINATIONS = 256
_MAX_NAMED_IN_A_NOTE = 5
NOTHING_LISTENED = (
    "Commands have a private loopback, where nothing listened on that port. For a service of this "
    "machine, the operator can add localhost:PORT to `allowed_hosts`."
)
_NOTES: dict[ConnectionResult, str] = {
    "not_listed": "The connection to {hosts} was refused, because `allowed_hosts` does not list "
    "it. The operator can add it there, in {policy_file}, or set ALLOW_NETWORK=ask.",
    "denied": "The connection to {hosts} was denied by a person. Do not work around the denial.",
    "unanswered": "The connection to {hosts} was held for a person's approval, and none came in "
    "time. Send the command again when the user can answer, or ask for it in `allowed_hosts`.",
    "local_address": "The connection to {hosts} was refused, because it leads to a loopback or "
    "link-local address. The operator can list a service of this machine as localhost:PORT in "
    "`allowed_hosts`.",
    "no_network": "The connection to {hosts} was refused, because the policy gave this command no "
    "network.",
    "unreachable": "The connection to {hosts} was allowed, but failed: {cause}.",
}


class Gate(Protocol):
    """What the network needs of the engine, for one run."""

    async def ask(self, target: Target) -> ConnectionResult:
        """Hold a connection until a person answers. `connected` means that it may go ahead."""

    async def record(self, endpoint: Endpoint) -> None:
        """Returns once the ledger has it. Raises a Problem if it cannot."""


class Link(ByteCounts):
    """One connection from the private loopback."""

    def __init__(self, runs: list["Traffic"]) -> None:
        super().__init__()
        # The run that made it or, where the kernel cannot tell, all that may have.
        self.runs = runs
        self.uncertain = len(runs) > 1
        # As it is recorded. None until the client has named one, or where it stays inside.
        self.target: Target | None = None
        self.result: ConnectionResult = "unreachable"
        self.cause = "the command gave up first"
        # Whether the client may already have written what it expects to arrive.
        self.carries_data = False
        self.scope = anyio.CancelScope()
        self.ended = anyio.Event()


class Traffic:
    def __init__(
        self,
        gate: Gate | None,
        leader: Callable[[], int | None],
        warn: Callable[[str, str], None],
    ) -> None:
        """Without a `gate`, the run stays on the loopback. `leader` gives its topmost process,
        and `warn` takes a built-in code and a sentence for the run's caller."""
        self.gate = gate
        self.leader = leader
        self.warn = warn
        self.links: set[Link] = set()
        self._sums: dict[ConnectionResult, dict[tuple[Target, bool], Destination]] = {}
        self._cause = ""

    def count(self, link: Link) -> None:
        """Once for each link: when it ends, or when this run does."""
        self.links.remove(link)
        link.runs.remove(self)
        if link.target is None:
            return
        sums, key = self._sums.setdefault(link.result, {}), (link.target, link.uncertain)
        if key not in sums and len(sums) >= MAX_DESTINATIONS:
            key = Target("*", 0), False
        known = sums.get(key) or Destination(
            host=key[0].host, port=key[0].port, result=link.result, connections=0, uncertain=key[1]
        )
        sums[key] = replace(
            known,
            connections=known.connections + 1,
            sent_bytes=known.sent_bytes + link.sent_bytes,
            received_bytes=known.received_bytes + link.received_bytes,
        )
        if link.result == "unreachable":
            self._cause = link.cause

    def destinations(self) -> tuple[Destination, ...]:
        return tuple(each for sums in self._sums.values() for each in sums.values())

    def notes(self, policy_file: str) -> dict[str, str]:
        """By built-in code: why connections were refused or failed, and what would help."""
        notes, reached = {}, self._sums.get("connected", {})
        for result, sums in self._sums.items():
            failed = [key[0] for key in sums if key not in reached and key[0].port]
            if result in _NOTES and failed:
                hosts = first_few(list(map(str, failed)), _MAX_NAMED_IN_A_NOTE)
                notes[f"connection_{result}"] = explain(result, hosts, policy_file, self._cause)
        return notes


def explain(result: ConnectionResult, hosts: str, policy_file: str, cause: str) -> str:
    return _NOTES[result].format(hosts=hosts, policy_file=policy_file, cause=cause)
