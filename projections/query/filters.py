"""The filters that every listing shares, as one pure test on a plan's story."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from datetime import datetime, tzinfo
from functools import lru_cache
from itertools import chain
from typing import Literal, cast, get_args

from msgspec import Struct

from ledger.errors import BadInput
from ledger.files import within
from ledger.format.codec import Event, decode_private
from ledger.format.events import IntentStated, PlanDrafted, RunFinished
from ledger.format.manifest import Manifest
from ledger.format.output import Changes
from ledger.network.hosts import HostPattern, parse_pattern
from ledger.plan.plan_events import Story
from ledger.text import original, storable
from ledger.workspace.batches import recorded_event
from ledger.workspace.layout import selects
from ledger.workspace.manifests import changed_files
from projections.display.connections import known_destinations
from projections.display.status import ShownStatus, shown_status
from projections.display.times import moment_ms


class Filters(Struct, frozen=True, kw_only=True):
    """Times bound when the plan was first asked for: `since_ms` <= time < `until_ms`."""

    since_ms: int | None = None
    until_ms: int | None = None
    # Absolute and resolved.
    workspace: str | None = None
    # An id, or the beginning of one.
    session: str | None = None
    plan: str | None = None
    statuses: tuple[ShownStatus, ...] = ()
    # A regular expression, sought in the command and the stated intent.
    grep: str | None = None
    # A changed file, a folder above one, or a glob.
    path: str | None = None
    # The folder that `path` may be relative to, besides each plan's workspace.
    typed_in: str | None = None
    # `path` may also be the end of a path. For searching only: an undo must not reach that far.
    path_in_any_folder: bool = False
    # A host that the run connected to, or tried to. Without a port, on any.
    host: HostPattern | None = None
    # Only plans that wait for a person's answer, to their own request or to their run's question.
    awaiting: bool = False

    @property
    def reads_private(self) -> bool:
        return bool(self.workspace or self.grep or self.path or self.host)

    def matches(self, story: Story) -> bool:
        plan, asked_ms = story.plan, story.events[0].public.at_ms
        if (
            (self.since_ms is not None and asked_ms < self.since_ms)
            or (self.until_ms is not None and asked_ms >= self.until_ms)
            or (self.plan and not plan.id.startswith(self.plan))
            or (self.awaiting and not plan.awaited)
            or (self.statuses and shown_status(plan) not in self.statuses)
            or (
                self.session
                and not (plan.intent and plan.intent.session_id.startswith(self.session))
            )
        ):
            return False
        return self._matches_private(story) if self.reads_private else True

    def _matches_private(self, story: Story) -> bool:
        plan = story.plan
        draft = story.private(plan.terms)
        if draft is None or (self.workspace and draft.workspace != storable(self.workspace)):
            return False
        if self.grep and not mentions(story.events, self.grep):
            return False
        if self.host and not has_connected(story, self.host):
            return False
        return not self.path or self.path_match(story) is not None

    def path_match(self, story: Story) -> Literal["exact", "possible"] | None:
        """Only a record of 0.1.0, which has no manifest, can leave it open."""
        changed = recorded_event(story.events)
        if manifest := story.private(changed):
            return "exact" if self.touches(manifest) else None
        end, draft = story.plan.end, story.private(story.plan.terms)
        outcome = story.private(end) if isinstance(end, RunFinished) and end.files_changed else None
        if not (draft and outcome and outcome.changes):
            return None
        return _match_in_summary(outcome.changes, self.wanted_paths(original(draft.workspace)))

    def touches(self, manifest: Manifest) -> bool:
        wanted = self.wanted_paths(original(manifest.workspace))
        paths = chain((c.path for c in manifest.files), (p for p, _ in changed_files(manifest)))
        return any(selects(one, original(path)) for path in paths for one in wanted)

    def wanted_paths(self, workspace: str) -> tuple[str, ...]:
        """What `path` may mean, relative to that workspace."""
        if not self.path:
            return ()
        starts = [workspace]
        if self.typed_in and self.typed_in.startswith(f"{workspace}/"):
            starts.append(self.typed_in)
        paths = (posixpath.relpath(posixpath.join(s, self.path), workspace) for s in starts)
        wanted = tuple(dict.fromkeys(paths))
        if self.path_in_any_folder and not self.path.startswith(("/", "./")):
            name = glob.escape(self.path.rstrip("/"))
            wanted += (f"*/{name}", f"*/{name}/*", f"*/{self.path}")
        return wanted


def has_connected(story: Story, wanted: HostPattern) -> bool:
    tried = known_destinations(story)
    return any(wanted.names(to.host) and wanted.port in (None, to.port) for to in tried)


def mentions(events: Iterable[Event], pattern: str) -> bool:
    """In the command or the stated intent of any version."""
    search = searcher(pattern)
    for event in events:
        public, private = event.public, event.private
        if private and isinstance(public, PlanDrafted):
            if search(decode_private(public, private).command):
                return True
        elif private and isinstance(public, IntentStated):
            why = decode_private(public, private).why
            if why and search(why):
                return True
    return False


@lru_cache(32)
def searcher(pattern: str) -> Callable[[str], object]:
    """RE2 takes linear time, whatever the pattern."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        search: Callable[[str], object] = re2.compile(storable(pattern), options).search
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise BadInput(
            f"{pattern[:80]!r} is not a regular expression ({cause}). "
            "Put a backslash before a literal ( [ * + or ?."
        ) from error
    return search


def _match_in_summary(
    changes: Changes, wanted: tuple[str, ...]
) -> Literal["exact", "possible"] | None:
    listed = map(original, (*changes.created, *changes.modified, *changes.deleted))
    folders = [original(folder.path) for folder in changes.folders]
    if any(selects(one, path) for path in listed for one in wanted) or any(
        one == "." or within(folder, one) for folder in folders for one in wanted
    ):
        return "exact"
    for one in wanted:
        # A glob's match begins with its literal start, and its wildcards can span folders.
        start, *wildcard = re.split(r"[*?[]", one, maxsplit=1)
        for folder in folders:
            is_inside = folder == "." or start.startswith(f"{folder}/")
            if is_inside or (wildcard and f"{folder}/".startswith(start)):
                return "possible"
    return None


def parse_filters(
    *,
    since: str | None = None,
    until: str | None = None,
    workspace: str | None = None,
    session: str | None = None,
    plan: str | None = None,
    status: str | None = None,
    grep: str | None = None,
    path: str | None = None,
    host: str | None = None,
    zone: tzinfo | None = None,
) -> Filters:
    """From the text that a person typed. `status` may list several, with commas."""
    now = datetime.now(zone)
    statuses = tuple((status or "").lower().replace("-", "_").replace(",", " ").split())
    for name in statuses:
        if name not in get_args(ShownStatus):
            raise BadInput(
                f"{name[:80]!r} is not a status. Use {', '.join(get_args(ShownStatus))}."
            )
    if grep:
        searcher(grep)
    try:
        wanted_host = parse_pattern(host.strip()) if host else None
    except ValueError as error:
        raise BadInput(f"The filter by host, {str(host)[:80]!r}, is faulty: {error}.") from None
    return Filters(
        since_ms=moment_ms(since, now) if since else None,
        until_ms=moment_ms(until, now, end_of_day=True) if until else None,
        workspace=os.path.realpath(os.path.expanduser(workspace)) if workspace else None,
        session=session.strip().lower() if session else None,
        plan=plan.strip().lower() if plan else None,
        statuses=cast(tuple[ShownStatus, ...], statuses),
        grep=grep or None,
        path=path or None,
        host=wanted_host,
    )
