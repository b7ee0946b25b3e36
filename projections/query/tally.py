"""What a set of plans adds up to, from public bodies alone."""

from msgspec import Struct

from ledger.format.events import RunFinished
from ledger.plan.lifecycle import Plan
from projections.display.status import shown_status


class Tally(Struct):
    # Plans by the status that users see.
    statuses: dict[str, int] = {}
    # Approved plans by channel.
    approvals: dict[str, int] = {}
    files_changed: int = 0
    # Those of them that are git's own or in rebuilt folders. 0.1.0 did not tell them apart.
    other_files_changed: int = 0
    erased: int = 0

    @property
    def plans(self) -> int:
        return sum(self.statuses.values())

    def count(self, plan: Plan, times: int = 1) -> None:
        """With -1, takes back the count of a plan that has since moved on."""
        _add(self.statuses, shown_status(plan), times)
        if plan.approval:
            _add(self.approvals, plan.approval.channel, times)
        if type(plan.end) is RunFinished and plan.end.files_changed:
            self.files_changed += times * plan.end.files_changed
            if (source := plan.end.source_changed) is not None:
                self.other_files_changed += times * (plan.end.files_changed - source)
        if plan.erasure:
            self.erased += times

    def merge(self, other: "Tally") -> None:
        for ours, theirs in ((self.statuses, other.statuses), (self.approvals, other.approvals)):
            for name, times in theirs.items():
                _add(ours, name, times)
        self.files_changed += other.files_changed
        self.other_files_changed += other.other_files_changed
        self.erased += other.erased


def _add(counts: dict[str, int], name: str, times: int) -> None:
    if total := counts.get(name, 0) + times:
        counts[name] = total
    else:
        counts.pop(name, None)
