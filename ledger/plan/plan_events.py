"""One plan's events together with their fold."""

from collections.abc import Iterable

from msgspec import Struct

from ledger.format.codec import Event, decode_private
from ledger.format.events import Body, Public, QuestionAsked
from ledger.format.output import Output
from ledger.plan.lifecycle import Plan
from ledger.plan.streams import fold


class Story(Struct, frozen=True):
    plan: Plan
    # In `seq` order.
    events: tuple[Event, ...] = ()
    # Spares the process that just stored the output from reading it back.
    output: Output | None = None

    def then(self, events: Iterable[Event]) -> "Story":
        added = tuple(events)
        return Story(fold(self.plan, added), self.events + added, self.output)

    def before(self, index: int) -> "Story":
        """As it stood before the ledger's event with that index."""
        return Story(Plan(self.plan.id)).then(e for e in self.events if e.public.index < index)

    def private(self, public: Public[Body] | None) -> Body | None:
        """The private body of one of this plan's events, unless it is erased or withheld."""
        data = None if public is None else self.events[public.seq].private
        return None if public is None or data is None else decode_private(public, data)

    def question(self, approval_id: str) -> QuestionAsked | None:
        """The question of this plan's run that has this id, whether or not it is still open."""
        asked = (event.public for event in self.events if isinstance(event.public, QuestionAsked))
        return next((each for each in asked if each.approval_id == approval_id), None)

    def public_only(self) -> "Story":
        return Story(self.plan, tuple(Event(event.public, None) for event in self.events))
