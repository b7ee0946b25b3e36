"""Lists of plans in which each is proven or marked, and a damaged one hides no other."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from ledger.errors import LedgerDamaged, NotFound
from ledger.format.events import IntentStated, PlanDrafted
from ledger.plan.plan_events import Story
from ledger.store.reader import Reader
from projections.query.filters import Filters
from projections.query.history import History
from projections.receipts.proven import ProvenPlan, prove_plan, proven_in
from projections.verification.signed_ledger import SignedLedger, trusted_key


class Listed(Struct, frozen=True):
    id: str
    # The index of its first event that is still stored.
    index: int
    # None where its events cannot even be read.
    story: Story | None
    is_proven: bool = False
    damage: str | None = None


def listed_plans(
    history: History, filters: Filters, most: int, *, newest_first: bool, beyond: int | None = None
) -> tuple[list[Listed], bool]:
    """Up to `most` plans, and whether more follow."""
    reader = history.reader

    def page(entries: Iterator[Listed]) -> tuple[list[Listed], bool]:
        found = list(islice(entries, most + 1))
        ended = _proven_together(reader, found[:most])
        checked = [ended.get(entry.id) or _checked(reader, entry) for entry in found[:most]]
        return checked, len(found) > most

    with suppress(LedgerDamaged, NotFound):
        stories = history.plans(filters, newest_first=newest_first, beyond_index=beyond)
        found, has_more = page(map(_unproven, stories))
        # The index passes over a plan that has lost its first event, so any doubt means a scan.
        is_timeline = newest_first and filters == Filters()
        has_gap = is_timeline and _has_gap(reader, found[-1].index if has_more else 0, beyond)
        if not (has_gap or any(entry.damage for entry in found)):
            return found, has_more
    return page(_scan(reader, filters, newest_first, beyond))


def proven_plan(reader: Reader, plan_id: str) -> ProvenPlan:
    """A plan whose first event is gone is damaged, not unknown."""
    try:
        return prove_plan(reader, plan_id)
    except NotFound:
        if _is_plan(reader, plan_id):
            raise _lost_start(plan_id) from None
        raise


def _scan(
    reader: Reader, filters: Filters, newest_first: bool, beyond: int | None
) -> Iterator[Listed]:
    """The slow way, for a damaged ledger: it reads every stream, and needs no index."""
    for stream, index in reader.stream_starts(beyond, newest_first=newest_first):
        name = stream.decode(errors="replace")
        try:
            if filters.matches(story := reader.story(name)):
                yield _unproven(story)
        except (LedgerDamaged, NotFound) as fault:
            # Nothing tells whose it is, so a list of one session or workspace leaves it out.
            if filters.session or filters.workspace:
                continue
            if isinstance(fault, LedgerDamaged):
                yield Listed(name, index, None, damage=str(fault))
            elif _is_plan(reader, name):
                yield Listed(name, index, None, damage=str(_lost_start(name)))


def _has_gap(reader: Reader, start: int, end: int | None) -> bool:
    return reader.has_gap(start, min(end or reader.size(), reader.size()))


def _unproven(story: Story) -> Listed:
    return Listed(story.plan.id, story.events[0].public.index, story)


def _proven_together(reader: Reader, entries: list[Listed]) -> dict[str, Listed]:
    """Plans that have ended and are signed share one pass. It stops at the first damage."""
    ended = [entry for entry in entries if entry.story and entry.story.plan.end]
    proven: dict[str, Listed] = {}
    if not ended:
        return proven
    with suppress(LedgerDamaged):
        key = trusted_key(reader)
        with reader.snapshot():
            ledger = SignedLedger(reader, key)
            for entry in ended:
                if entry.story and (story := ledger.story(entry.id)).events == entry.story.events:
                    proven[entry.id] = replace(
                        entry, story=proven_in(ledger, story).story, is_proven=True
                    )
    return proven


def _checked(reader: Reader, entry: Listed) -> Listed:
    if entry.damage:
        return entry
    try:
        proven = proven_plan(reader, entry.id)
    except LedgerDamaged as damage:
        return Listed(entry.id, entry.index, entry.story, damage=str(damage))
    return Listed(entry.id, entry.index, proven.story, proven.is_proven)


def _is_plan(reader: Reader, name: str) -> bool:
    return any(isinstance(e.public, IntentStated | PlanDrafted) for e in reader.stream(name))


def _lost_start(plan_id: str) -> LedgerDamaged:
    return LedgerDamaged(
        f"The first event of plan {plan_id} is missing. Run `term-mcp ledger verify`."
    )
