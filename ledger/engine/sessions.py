"""Sessions group plans. They authenticate nobody."""

from pathlib import Path
from typing import TYPE_CHECKING

from blake3 import blake3
from msgspec import Struct

from ledger.errors import NotFound
from ledger.format.bodies import Act, SessionPlace
from ledger.format.codec import decode_private
from ledger.format.events import ReceiptRead, SessionOpened
from ledger.ids import id_from, new_id
from ledger.plan.actions import Caller
from ledger.text import original

# A server needs `Session` before it lists its tools, and the store only after.
if TYPE_CHECKING:
    from ledger.plan.plan_events import Story
    from ledger.store.reader import Reader
    from ledger.store.transaction import Transaction


class Session(Struct, frozen=True):
    """`Session(id)` is one that a caller named, which must be on record already."""

    id: str
    is_ours: bool = False

    @classmethod
    def mint(cls) -> "Session":
        """A new session. It is recorded when first used."""
        return cls(new_id(), is_ours=True)

    @classmethod
    def of_host(cls, hosts_id: str, workspace: Path) -> "Session":
        """The same in every process for one of a host's own sessions. A new one if it has no id."""
        if not hosts_id:
            return cls.mint()
        name = f"{workspace}\0{hosts_id}".encode(errors="backslashreplace")
        return cls(id_from(blake3(name).digest(16)), is_ours=True)


def place_of(reader: "Reader", session_id: str) -> SessionPlace | None:
    for event in reader.stream(session_id, limit=1):
        if isinstance(event.public, SessionOpened) and event.private is not None:
            return decode_private(event.public, event.private)
    return None


def workspace_of(reader: "Reader", session_id: str) -> str | None:
    place = place_of(reader, session_id)
    return original(place.workspace) if place else None


def workspace_of_plan(reader: "Reader", story: "Story") -> str | None:
    """An erased plan is placed by its session."""
    if draft := story.private(story.plan.terms):
        return original(draft.workspace)
    return workspace_of(reader, story.plan.intent.session_id) if story.plan.intent else None


def unknown_session(session_id: str) -> NotFound:
    return NotFound(
        f"There is no session {session_id[:80]} in this workspace. Leave session_id out, or use "
        "one that an earlier call returned."
    )


def enter(transaction: "Transaction", session: Session, by: Caller, workspace: str) -> None:
    known = workspace_of(transaction.read(), session.id)
    if known is None and session.is_ours:
        place = SessionPlace(actor=by.actor, workspace=workspace)
        transaction.append(session.id, 0, [(SessionOpened(channel=by.channel), place)])
    elif known != workspace:
        raise unknown_session(session.id)


def record_receipt_read(
    transaction: "Transaction", session: Session, by: Caller, workspace: str, plan_id: str
) -> None:
    enter(transaction, session, by, workspace)
    query = "SELECT count(*) FROM events WHERE stream = ?"
    (seq,) = transaction.read().db.execute(query, (session.id,)).fetchone()
    transaction.append(session.id, seq, [(ReceiptRead(plan_id=plan_id), Act(actor=by.actor))])
