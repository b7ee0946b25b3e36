"""Where a run connected, in words."""

from ledger.format.bodies import Destination
from ledger.format.events import RunFinished
from ledger.network.hosts import Target
from ledger.plan.plan_events import Story
from projections.display.amounts import counted

UNCERTAIN = " (by this run, or another that was under way)"


def destinations_of(story: Story) -> tuple[Destination, ...]:
    end = story.plan.end
    outcome = story.private(end) if isinstance(end, RunFinished) and end.connections else None
    return outcome.destinations if outcome else ()


def traffic(connections: int, sent_bytes: int, received_bytes: int) -> str:
    count = counted(connections, "connection")
    if not (sent_bytes or received_bytes):
        return count
    return f"{count} with {counted(sent_bytes, 'byte')} sent and {received_bytes:,} received"


def destination_line(to: Destination) -> str:
    where = Target(to.host, to.port) if to.port else "other hosts"
    result = to.result.replace("_", " ")
    if to.result not in ("connected", "unreachable"):
        result = f"refused, {result}"
    amounts = traffic(to.connections, to.sent_bytes, to.received_bytes)
    return f"{where}  [{result}]  {amounts}{UNCERTAIN * to.uncertain}"
