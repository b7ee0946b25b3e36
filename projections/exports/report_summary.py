"""What the HTML report adds up, in memory that does not grow with the ledger."""

from collections import Counter, deque

from ledger.format.events import RunFinished
from ledger.format.manifest import Manifest
from ledger.format.output import Changes
from ledger.plan.plan_events import Story
from ledger.workspace.batches import recorded_event
from ledger.workspace.layout import inside_git, is_git_data, through_rebuilt_folder
from ledger.workspace.manifests import net_kinds
from projections.display.connections import HostTotals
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
        self.writing_runs = self.connecting_runs = 0
        self._edited_files = 0
        self.hosts = HostTotals()
        # (workspace, path) -> times created, modified and deleted.
        self.paths: dict[tuple[str, str], list[int]] = {}

    @property
    def source_changes(self) -> int:
        return self.tally.files_changed - self.tally.other_files_changed + self._edited_files

    def add(self, story: Story | HistoryEntry) -> None:
        if isinstance(story, HistoryEntry):
            self.edits.add(story)
            self._edited_files += story.changed.source if story.changed else 0
            if manifest := story.manifest():
                self._add_manifest(manifest)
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
        if isinstance(plan.end, RunFinished) and plan.end.connections:
            self.connecting_runs += 1
        self.hosts.add(story)
        if isinstance(plan.end, RunFinished) and plan.end.files_changed:
            self.writing_runs += 1
        if manifest := story.private(recorded_event(story.events)):
            self._add_manifest(manifest)
        elif isinstance(plan.end, RunFinished) and plan.end.files_changed:
            draft, outcome = story.private(plan.terms), story.private(plan.end)
            if draft and outcome and outcome.changes:
                self._add_changes(draft.workspace, outcome.changes)

    def _add_manifest(self, manifest: Manifest) -> None:
        """Only source files go by name, so that an install cannot bury them."""
        for path, column in net_kinds(manifest.files):
            shown = path.removesuffix(inside_git(path) or "") if is_git_data(path) else path
            self._count((manifest.workspace, shown), column, 1)
        for folder in manifest.rebuilt:
            place = (manifest.workspace, f"{through_rebuilt_folder(f'{folder.path}/')}/")
            for column, names in enumerate((folder.created, folder.modified, folder.deleted)):
                self._count(place, column, len(names))

    def _add_changes(self, workspace: str, changes: Changes) -> None:
        """For a run of 0.1.0, which has no manifest."""
        for column, paths in enumerate((changes.created, changes.modified, changes.deleted)):
            for path in paths:
                self._count((workspace, path), column, 1)
        for folder in changes.folders:
            for column, times in enumerate((folder.created, folder.modified, folder.deleted)):
                self._count((workspace, f"{folder.path}/"), column, times)

    def _count(self, place: tuple[str, str], column: int, times: int) -> None:
        if place in self.paths or len(self.paths) < MAX_PATHS:
            self.paths.setdefault(place, [0, 0, 0])[column] += times
