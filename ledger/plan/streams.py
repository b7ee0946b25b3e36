"""The one fold of streams. Every verifier, export and query reads events through it.

    state = opened_by(first)
    state = advance(state, public)  # for each event, the first included

A stream that begins with an intent is a plan, and `lifecycle` has its rules. Those of every other
stream are in FOLLOWS. In any stream:

- An annotation takes the next `seq` and changes nothing else.
- After an event that this release does not understand, only `seq` is checked.

To add a type, declare it in `ledger.format.events`. Then give it a row in `lifecycle.STEPS` if it
stands in plans, and one in FOLLOWS if it stands elsewhere. An annotation needs neither.
"""

from collections.abc import Iterable
from typing import Any, TypeVar, cast

from msgspec import Struct

from ledger.errors import LedgerDamaged
from ledger.format import events as e
from ledger.format.codec import Event, type_name
from ledger.format.events import LEDGER_STREAM, Public, only_annotates
from ledger.plan.lifecycle import STEPS, Plan, evolve, violation

_IN_LEDGER_STREAM = (e.LedgerCreated, e.OutputsPruned, e.FilesExpired, e.FeaturesRequired)

# Event type -> the types that it may directly follow. None is the start of a stream.
FOLLOWS: dict[type, tuple[type | None, ...]] = {
    e.LedgerCreated: (None,),
    e.OutputsPruned: _IN_LEDGER_STREAM,
    e.FilesExpired: _IN_LEDGER_STREAM,
    e.FeaturesRequired: _IN_LEDGER_STREAM,
    e.SettingsRecorded: (None,),
    e.SessionOpened: (None,),
    e.ReceiptRead: (e.SessionOpened, e.ReceiptRead),
    e.GrantCreated: (None, e.GrantCreated, e.GrantRevoked),
    e.PrefixGranted: (None, e.PrefixGranted, e.GrantRevoked),
    e.ConnectionGranted: (None, e.ConnectionGranted, e.GrantRevoked),
    e.GrantRevoked: (e.GrantCreated, e.PrefixGranted, e.ConnectionGranted),
    e.ChangeObserved: (None,),
    # A kind of stream can be erased once its last type is listed here.
    e.PlanErased: (e.ChangeObserved,),
}


class Stream(Struct, frozen=True, gc=False):
    """The fold of a stream that is not a plan."""

    id: str
    # How many events were folded, which is the next `seq`.
    length: int = 0
    # The newest event that is understood and is no annotation.
    last: Public[Any] | None = None
    has_unknown: bool = False


State = Plan | Stream
S = TypeVar("S", bound=State)


def begins_plan(public: Public[Any]) -> bool:
    return public.seq == 0 and type(public) is e.IntentStated


def is_never_in_plans(public: Public[Any]) -> bool:
    return type(public) in FOLLOWS and type(public) not in STEPS


def is_only_in_plans(public: Public[Any]) -> bool:
    return type(public) in STEPS and not FOLLOWS.get(type(public))


def opened_by(first: Public[Any]) -> State:
    """The state before a stream's first event."""
    return Plan(first.stream) if begins_plan(first) else Stream(first.stream)


def resumed_after(newest: Public[Any]) -> Stream | None:
    """The state after this event without folding those before, where its type is enough.

    It may be stricter than the whole fold, since it misses an earlier unknown event.
    """
    return Stream(newest.stream, newest.seq + 1, newest) if is_never_in_plans(newest) else None


def advance(state: S, public: Public[Any]) -> S:
    """Raises LedgerDamaged, with words that complete "Event N: ...", at an illegal step."""
    if isinstance(state, Plan) and public.index:
        if fault := violation(state, public):
            raise LedgerDamaged(f"it is not a legal step of plan {state.id[:80]}, as {fault}")
        return evolve(state, public)  # type: ignore[return-value]
    return cast(S, _advance_outside_plans(state, public))


def _advance_outside_plans(state: State, public: Public[Any]) -> Stream:
    is_first = public.index == 0
    if is_first != isinstance(public, e.LedgerCreated) or (is_first and state.id != LEDGER_STREAM):
        raise LedgerDamaged("the first event, and no other, must create the ledger")
    assert isinstance(state, Stream)
    if fault := _violation(state, public):
        raise LedgerDamaged(fault)
    if only_annotates(public) and state.length:
        return Stream(state.id, state.length + 1, state.last, state.has_unknown)
    if isinstance(public, e.Unknown):
        return Stream(state.id, state.length + 1, state.last, has_unknown=True)
    return Stream(state.id, state.length + 1, public, state.has_unknown)


def fold(state: S, events: Iterable[Event]) -> S:
    """`advance` over stored events, with a whole message for damage."""
    for event in events:
        try:
            state = advance(state, event.public)
        except LedgerDamaged as fault:
            raise damaged_event(event.public.index, fault) from fault
    return state


def damaged_event(index: int, fault: object) -> LedgerDamaged:
    return LedgerDamaged(f"Event {index} is damaged: {fault}. Run `term-mcp ledger verify`.")


def erased_by(public: Public[Any]) -> tuple[int, ...]:
    """The indexes of the events of its stream whose private bodies this event deleted."""
    return public.indexes if isinstance(public, e.PlanErased | e.Unknown) else ()


def missing_body(events: Iterable[Event]) -> int | None:
    """The first index in a stream whose private body is absent with no erasure to explain it."""
    missing: set[int] = set()
    for event in events:
        if missing:
            missing.difference_update(erased_by(event.public))
        if event.private is None:
            missing.add(event.public.index)
    return min(missing, default=None)


def _violation(stream: Stream, public: Public[Any]) -> str | None:
    if stream.length and not public.seq:
        return f"it opens stream {stream.id[:80]} a second time"
    if public.seq != stream.length:
        return f"its seq is {public.seq} where {stream.length} comes next"
    last = stream.last
    if stream.has_unknown:
        return None
    if only_annotates(public) and last:
        is_legal = not isinstance(last, e.PlanErased)
    else:
        follows = FOLLOWS.get(type(public), ())
        is_legal = isinstance(public, e.Unknown) or (type(last) if last else None) in follows
    if not is_legal:
        place = f"follow {type_name(last)}" if last else "open a stream"
        return f"{type_name(public)} cannot {place}"
    if isinstance(public, e.OutputsPruned) and public.before_index > public.index:
        return "it prunes outputs that did not exist yet"
    if isinstance(public, e.FilesExpired) and public.before_index > public.index:
        return "it expires contents that did not exist yet"
    if isinstance(public, e.PlanErased) and len(public.indexes) != stream.length:
        return "erasure takes a whole stream"
    return None
