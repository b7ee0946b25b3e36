"""The signed part of a ledger, read so that each event is proven before anyone sees it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from ledger.errors import LedgerDamaged, LedgerUnavailable
from ledger.format.checkpoint import BadCheckpoint, VerifierKey, parse_note
from ledger.format.codec import Event
from ledger.format.events import LEDGER_STREAM, OutputsPruned
from ledger.format.output import Output
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.plan.streams import missing_body
from ledger.store import signing
from ledger.store.home import Home, read_key
from ledger.store.proof import SignedRows, damaged
from ledger.store.reader import Reader, checked_event, reading


class Proven(Struct, frozen=True, gc=False):
    event: Event
    # The hash of the event before, and this one's public body as stored.
    previous: bytes
    public: bytes


class SignedLedger(SignedRows):
    """Use it inside one `reader.snapshot()`, as that snapshot's first read."""

    def span(self, start: int, end: int) -> Iterator[Proven]:
        for (index, _, _, public, private), previous in self.rows(start, end):
            yield Proven(checked_event(index, public, private), previous, public)

    def stream(self, name: str) -> list[Event]:
        """The signed events of any stream."""
        events: list[Event] = []
        for stored in self.reader.stream(name):
            index = stored.public.index
            if index < self.checkpoint.size:
                events += (proven.event for proven in self.span(index, index + 1))
        return events

    def story(self, plan_id: str) -> Story:
        """A plan as far as it is signed, which may be no events at all."""
        story = Story(Plan(plan_id)).then(self.stream(plan_id))
        require_bodies(story.events)
        return story

    def unsigned_events(self) -> int:
        return self.reader.size() - self.checkpoint.size

    @cached_property
    def pruning(self) -> OutputsPruned | None:
        """The pruning that reached furthest."""
        publics = (event.public for event in self.stream(LEDGER_STREAM))
        prunings = (public for public in publics if isinstance(public, OutputsPruned))
        return max(prunings, key=lambda pruning: pruning.before_index, default=None)

    def is_pruned(self, plan: Plan) -> bool:
        return bool(plan.end and self.pruning and plan.end.index < self.pruning.before_index)

    def output(self, story: Story) -> Output | None:
        output, plan = self.reader.output(story), story.plan
        if output is None and not (plan.erasure or plan.has_unknown or self.is_pruned(plan)):
            raise _unexplained(f"The output of plan {plan.id}")
        return output

    @cached_property
    def receipt_key(self) -> bytes:
        return read_key(self.reader.home.receipt_key)


@contextmanager
def signed_ledger(home: Path, *, sign_first: bool = False) -> Iterator[SignedLedger | None]:
    """None where nothing was ever recorded. `sign_first` does nothing on a read-only copy."""
    with reading(home) as reader:
        if not reader.size() and not reader.home.checkpoint.exists():
            yield None
            return
        if sign_first:
            sign_tail(reader)
        key = trusted_key(reader)
        with reader.snapshot():
            yield SignedLedger(reader, key)


def trusted_key(reader: Reader) -> VerifierKey:
    """The key file, unlike the first event, cannot be replaced by rewriting the database.

    An auditor's copy has no key files. It is held to the key that it names, and signs nothing.
    """
    home = reader.home
    if any(os.access(key, os.R_OK) for key in (home.signing_key, home.receipt_key)):
        return signing.load_signer(reader).key
    try:
        return VerifierKey.parse(reader.genesis().key)
    except ValueError as error:
        raise damaged("Event 0 does not name the ledger's key") from error


def require_bodies(events: Iterable[Event]) -> None:
    """Of one stream."""
    if (index := missing_body(events)) is not None:
        raise _unexplained(f"The private body of event {index}")


def _unexplained(what: str) -> LedgerDamaged:
    return LedgerDamaged(
        f"{what} is gone, and no signed event says why. If an erasure or a pruning has just "
        "happened, try again; otherwise run `term-mcp ledger verify`."
    )


def sign_tail(reader: Reader, through: int | None = None) -> None:
    """Have the events up to index `through`, or all, signed if they are not. Appends nothing."""
    # A bad note is reported by the reads that follow. A full disk leaves what is signed.
    with suppress(BadCheckpoint, LedgerUnavailable):
        last = reader.size() - 1 if through is None else through
        if parse_note(reader.note())[0].size <= last:
            sign_all(reader.home)


def sign_all(home: Home) -> str | None:
    """The new checkpoint. None for a copy that is read-only or has no key."""
    if not (os.access(home.path, os.W_OK) and home.signing_key.exists()):
        return None
    from ledger.store.writer import Writer

    with Writer(home.path, only_to_sign=True) as writer:
        return writer.sign()
