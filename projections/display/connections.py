"""Where a run connected, in words."""

from msgspec import Struct

from ledger.format.bodies import Destination
from ledger.format.events import ConnectionAllowed, RunFinished
from ledger.network.hosts import Target
from ledger.plan.plan_events import Story
from projections.display.amounts import counted

UNCERTAIN = " (by this run, or another that was under way)"
OTHER_HOSTS = "other hosts"
MAX_COUNTED_HOSTS = 20_000
_LET_THROUGH = ("connected", "unreachable")


class HostTotal(Struct):
    name: str
    runs: int = 0
    # Those that were let through. A run without an outcome counts as one, with no bytes.
    connections: int = 0
    refused: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0


class HostTotals:
    """What many runs' connections add up to, by host and port."""

    def __init__(self) -> None:
        self._totals: dict[str, HostTotal] = {}

    def add(self, story: Story) -> None:
        destinations = known_destinations(story)
        for to in destinations:
            total = self._total(to)
            if to.result in _LET_THROUGH:
                total.connections += to.connections
            else:
                total.refused += to.connections
            total.sent_bytes += to.sent_bytes
            total.received_bytes += to.received_bytes
        for name in {self._total(to).name for to in destinations}:
            self._totals[name].runs += 1

    def ranked(self) -> list[HostTotal]:
        """Those that were sent the most come first."""
        return sorted(self._totals.values(), key=lambda total: (-total.sent_bytes, total.name))

    def _total(self, to: Destination) -> HostTotal:
        name = _where(to)
        if name not in self._totals and len(self._totals) >= MAX_COUNTED_HOSTS:
            name = OTHER_HOSTS
        return self._totals.setdefault(name, HostTotal(name))


def destinations_of(story: Story) -> tuple[Destination, ...]:
    end = story.plan.end
    outcome = story.private(end) if isinstance(end, RunFinished) and end.connections else None
    return outcome.destinations if outcome else ()


def known_destinations(story: Story) -> tuple[Destination, ...]:
    """A run that is lost or still under way has no outcome, but its allowed hosts are on record."""
    publics = (event.public for event in story.events)
    allowed = (story.private(each) for each in publics if isinstance(each, ConnectionAllowed))
    listed = destinations_of(story)
    named = {(to.host, to.port) for to in listed}
    return listed + tuple(
        Destination(host=to.host, port=to.port, result="connected", connections=int(not listed))
        for to in allowed
        if to and (to.host, to.port) not in named
    )


def traffic(connections: int, sent_bytes: int, received_bytes: int) -> str:
    count = counted(connections, "connection")
    if not (sent_bytes or received_bytes):
        return count
    return f"{count} with {counted(sent_bytes, 'byte')} sent and {received_bytes:,} received"


def destination_line(to: Destination) -> str:
    result = to.result.replace("_", " ")
    if to.result not in _LET_THROUGH:
        result = f"refused, {result}"
    amounts = traffic(to.connections, to.sent_bytes, to.received_bytes)
    return f"{_where(to)}  [{result}]  {amounts}{UNCERTAIN * to.uncertain}"


def _where(to: Destination) -> str:
    return str(Target(to.host, to.port)) if to.port else OTHER_HOSTS
