"""What the HTML report adds up, in memory that does not grow with the ledger."""

from collections import Counter, deque

from ledger.format.events import RunFinished
from ledger.format.output import Changes
from ledger.plan.plan_events import Story
from projections.display.status import reason_codes, shown_status
from projections.exports.report_chart import GROUP_OF, ActivityBars
from projections.files.entries import HistoryEntry
from projections.query.tally import Tally

MAX_PLAN_ROWS = 200
MAX_LISTED_ROWS = 100
MAX_PATHS = 20_000


class Latest:
    """Ids, not stories: one story can take megabytes."""

    def __init__(self, most: int) -> None:
        self.ids: deque[str] = deque(maxlen=most)
        self.total = 0

    def add(self, entry: Story | HistoryEntry) -> None:
        self.ids.append(entry.plan.id if isinstance(entry, Story) else entry.id)
        self.total += 1


class Summary:
    def __init__(self) -> None:
        self.tally = Tally()
        self.timeline = ActivityBars()
        self.plans = Latest(MAX_PLAN_ROWS)
        self.refusals = Latest(MAX_LISTED_ROWS)
        self.approvals = Latest(MAX_LISTED_ROWS)
        self.edits = Latest(MAX_LISTED_ROWS)
        self.refusal_codes: Counter[str] = Counter()
        self.writing_runs = 0
        # (workspace, path) -> times created, modified and deleted.
        self.paths: dict[tuple[str, str], list[int]] = {}

    def add(self, story: Story | HistoryEntry) -> None:
        if isinstance(story, HistoryEntry):
            self.edits.add(story)
            return
        plan = story.plan
        group = GROUP_OF[shown_status(plan)]
        self.tally.count(plan)
        self.timeline.add(story.events[0].public.at_ms, group)
        self.plans.add(story)
        if plan.request:
            self.approvals.add(story)
        if group == "refused":
            self.refusals.add(story)
            codes = reason_codes(plan)
            self.refusal_codes.update(codes if plan.status == "blocked" else codes[-1:])
        if isinstance(plan.end, RunFinished) and plan.end.files_changed:
            self.writing_runs += 1
            draft, outcome = story.private(plan.terms), story.private(plan.end)
            if draft and outcome and outcome.changes:
                self._add_changes(draft.workspace, outcome.changes)

    def _add_changes(self, workspace: str, changes: Changes) -> None:
        for column, paths in enumerate((changes.created, changes.modified, changes.deleted)):
            for path in paths:
                self._count((workspace, path), column, 1)
        for folder in changes.folders:
            for column, times in enumerate((folder.created, folder.modified, folder.deleted)):
                self._count((workspace, f"{folder.path}/"), column, times)

    def _count(self, place: tuple[str, str], column: int, times: int) -> None:
        if place in self.paths or len(self.paths) < MAX_PATHS:
            self.paths.setdefault(place, [0, 0, 0])[column] += times
