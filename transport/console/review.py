"""The Review view's routes: what happened in one workspace over a period, and its net change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ledger.config.boundary import Boundary
from ledger.config.policy_file import load_operator_policy
from ledger.config.settings import Settings
from ledger.engine import sessions
from ledger.engine.engine import Engine
from ledger.engine.history.personal_undo import recover
from ledger.errors import BadInput, LedgerDamaged, NotFound, Problem, Refusal
from ledger.format.events import RunFinished
from ledger.network.hosts import HostPattern
from ledger.redaction.redactor import Redactor
from ledger.store.home import Home
from ledger.store.reader import Reader
from ledger.text import original, storable
from ledger.workspace.lost import has_lost_changes, left_out
from ledger.workspace.store import FileStore, saved_files
from projections.display.amounts import Progress
from projections.display.connections import HostTotals
from projections.display.status import RUNNING, UNFINISHED
from projections.files.choice import Choice, choose
from projections.files.diffs import Concealment, NetChange, net_changes, notes, patch_of
from projections.files.entries import HistoryEntry, WorkspaceTimeline, open_timeline
from projections.query.filters import Filters
from projections.query.history import History
from transport.console.diff_view import file_view
from transport.console.request_context import RequestContext
from transport.console.text import readable
from transport.console.threads import in_thread
from transport.console.typed_filters import typed_filters

T = TypeVar("T")
MAX_SHOWN_ENTRIES = 5000
MAX_SHOWN_FILES = 1000
MAX_SHOWN_HOSTS = 100
# Past this much content, a file is compared only when the person opens it.
_COMPARED_AT_ONCE_BYTES = 4 << 20
_STEPS_NAMED_FOR_A_FILE = 4
_WHAT_CHARACTERS = 300
_ANY_HOST = HostPattern("*")


class ReviewScope(Struct, frozen=True):
    """What the page has chosen: one workspace, and in it a period, a session or a single step."""

    settings: Settings
    filters: Filters
    step: str | None
    # The engine's, where this is the server's own workspace.
    known_redactor: Redactor | None

    def recover(self, *, must_be_whole: bool = False) -> list[str]:
        """Record what dead processes left. Gives a note if that failed."""
        settings = self.settings
        try:
            if has_lost_changes(Home(settings.term_mcp_home), str(settings.workspace_root)):
                recover(settings)
        except Problem as problem:
            if must_be_whole:
                raise
            return [left_out(problem)]
        return []

    @contextmanager
    def timeline(self, progress: Progress) -> Iterator[WorkspaceTimeline]:
        with open_timeline(self.settings.term_mcp_home, progress) as timeline:
            if timeline.history:
                _require_every_event(timeline.history.reader)
            yield timeline

    def entry(self, timeline: WorkspaceTimeline) -> HistoryEntry | None:
        """The single step. An id could name one of a workspace whose secrets are not known here."""
        entry = timeline.find(self.step) if self.step else None
        if entry and original(entry.workspace) != self.filters.workspace:
            raise NotFound("That step is erased, or in another workspace.")
        return entry

    def choice(self, timeline: WorkspaceTimeline, *, to_undo: bool) -> Choice:
        if entry := self.entry(timeline):
            filters = Filters(workspace=self.filters.workspace)
            return choose(timeline, entry.id, filters, to_undo=to_undo)
        return choose(timeline, None, self.filters, to_undo=to_undo)

    def concealment(self) -> Concealment:
        settings = self.settings
        keys = Home(settings.term_mcp_home).key_texts()
        redactor = self.known_redactor or Redactor.for_workspace(settings, keys)
        is_secret = Boundary(settings, load_operator_policy(settings)).is_secret
        return Concealment(redactor.text, lambda p: is_secret(f"{settings.workspace_root}/{p}"))


async def in_scope(context: RequestContext, work: Callable[[ReviewScope, Progress], T]) -> T:
    typed, own = await typed_filters(context), context.settings.workspace_root
    workspace, redactor = Path(typed.workspace or own), None
    if workspace == own and isinstance(context.opened, Engine):
        redactor = context.opened.redactor()
    filters = Filters(
        workspace=str(workspace),
        since_ms=typed.since_ms or 0,
        until_ms=typed.until_ms,
        session=typed.session,
    )
    settings = replace(context.settings, workspace_root=workspace)
    scope = ReviewScope(settings, filters, context.query("step"), redactor)
    return await in_thread(lambda progress: work(scope, progress))


async def overview(context: RequestContext) -> object:
    most, only_writes = context.query("shown") or "100", bool(context.query("writes"))
    if not (most.isdecimal() and len(most) < 9 and 0 < int(most) <= MAX_SHOWN_ENTRIES):
        raise BadInput(f"`shown` takes a number from 1 to {MAX_SHOWN_ENTRIES}.")

    def gather(scope: ReviewScope, progress: Progress) -> object:
        filters, hosts = scope.filters, HostTotals()
        under_way = Filters(workspace=filters.workspace, statuses=RUNNING)
        # The list of changes beside it says so if this fails.
        scope.recover()
        with scope.timeline(progress) as timeline:
            found = list(islice(timeline.entries(filters, only_writes=only_writes), int(most) + 1))
            jobs = list(timeline.entries(under_way))
            for entry in timeline.entries(replace(filters, host=_ANY_HOST)):
                hosts.add(entry.story())
            choices = _choices(timeline.history, filters, context.workspace)
        reached = hosts.ranked()
        return {
            "workspace": _named_workspace(str(scope.settings.workspace_root)),
            "entries": list(map(entry_view, found[: int(most)])),
            "more": len(found) > int(most),
            "jobs": [entry_view(job) | {"asks": bool(job.story().plan.awaited)} for job in jobs],
            "hosts": [replace(h, name=readable(h.name)) for h in reached[:MAX_SHOWN_HOSTS]],
            "host_count": len(reached),
            **choices,
        }

    return await in_scope(context, gather)


async def changes(context: RequestContext) -> object:
    """With `file`, that one alone, whatever its size."""
    wanted = context.query("file")

    def gather(scope: ReviewScope, progress: Progress) -> object:
        gaps = scope.recover()
        with scope.timeline(progress) as timeline:
            entry = scope.entry(timeline)
            step = entry and entry_view(entry)
            try:
                choice = scope.choice(timeline, to_undo=False)
            except Refusal as why:
                # The step is still running, or its release saved no contents.
                return {"step": step, "files": [], "file_count": 0, "notes": [str(why)]}
        concealment = scope.concealment()
        with saved_files(Home(scope.settings.term_mcp_home)) as store:
            net = net_changes(choice.entries, store)
            files = [f for f in net.files if not wanted or is_file(wanted, f.path, concealment)]
            shown = list(_file_views(files[:MAX_SHOWN_FILES], choice, store, concealment, progress))
        return {
            "step": step,
            "files": shown,
            "file_count": len(files),
            "notes": [readable(concealment.redact(note)) for note in (*gaps, *notes(net))],
            "has_changes": any(entry.changed for entry in choice.entries),
        }

    return await in_scope(context, gather)


def is_file(file_id: str, path: str, concealment: Concealment) -> bool:
    """The page knows a file only by its redacted name."""
    return storable(concealment.redact(path)) == file_id


def entry_view(entry: HistoryEntry) -> dict[str, object]:
    changed, manifest = entry.changed, entry.manifest() if entry.kind == "outside" else None
    is_open = entry.status in UNFINISHED
    exit_codes = (e.public.exit_code for e in entry.events if isinstance(e.public, RunFinished))
    return {
        "id": entry.id,
        "kind": entry.kind,
        "at_ms": entry.at_ms,
        "who": readable(entry.who),
        "status": entry.status if entry.is_proven or is_open else "unproven",
        "what": readable(entry.what[:_WHAT_CHARACTERS]) if entry.workspace else "(erased)",
        # The background runs that may have made an outside change.
        "during": manifest.during if manifest else (),
        "exit_code": next(exit_codes, None),
        "files": changed.source if changed else entry.files_without_manifest,
        "git": changed.git if changed else 0,
        "rebuilt": changed.rebuilt if changed else 0,
    }


def _require_every_event(reader: Reader) -> None:
    """Each step that is shown is proven, but the index passes over one that has lost its start."""
    if reader.has_gap(0, reader.size()):
        raise LedgerDamaged(
            "An event is missing from the ledger, so a step may be too. "
            "Run `term-mcp ledger verify`."
        )


def _file_views(
    files: list[NetChange],
    choice: Choice,
    store: FileStore,
    concealment: Concealment,
    progress: Progress,
) -> Iterator[dict[str, object]]:
    makers = {name for change in files for name in change.entries[-_STEPS_NAMED_FOR_A_FILE:]}
    steps = {entry.id: entry_view(entry) for entry in choice.entries if entry.id in makers}
    room_bytes = _COMPARED_AT_ONCE_BYTES
    for done, change in enumerate(files):
        progress(done, len(files))
        size = sum(state.size for state in (change.before, change.after) if state)
        patch = None
        if size <= room_bytes or len(files) == 1:
            patch, room_bytes = patch_of(change, store, concealment), room_bytes - size
        named = change.entries[-_STEPS_NAMED_FOR_A_FILE:]
        yield file_view(concealment.redact(change.path), change.kind, patch) | {
            "steps": [steps[name] for name in named],
            "earlier_steps": len(change.entries) - len(named),
        }


def _choices(history: History | None, filters: Filters, only: str | None) -> dict[str, object]:
    """The workspaces and sessions that were at work in the period, and how much there is."""
    if history is None:
        return {"workspaces": [], "sessions": [], "total": 0}
    period = replace(filters, session=None)
    places = history.workspaces(replace(period, workspace=only))
    return {
        "workspaces": list(map(_named_workspace, places)),
        "sessions": [
            {"id": name, "who": readable(place.actor), "steps": steps}
            for name, steps in history.sessions(period)
            if (place := sessions.place_of(history.reader, name))
        ],
        "total": history.count(filters, with_observed=True),
    }


def _named_workspace(path: str) -> dict[str, str]:
    return {"id": storable(path), "name": readable(path)}
