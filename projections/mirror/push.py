"""Sending the signed part of a ledger to the mirror, one transaction a batch.

Each batch locks the ledger's row in the mirror before it reads the ledger. So two pushers of one
ledger take turns, and the slower one is never mistaken for a rollback.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from uuid import UUID

from msgspec import Struct

from ledger.errors import BadInput, LedgerDamaged, LedgerUnavailable, Problem, Refusal
from ledger.format import merkle
from ledger.format.checkpoint import BadCheckpoint, VerifierKey
from ledger.format.codec import ZERO_HASH, event_hash
from ledger.plan.streams import begins_plan
from ledger.store.reader import reading
from projections.mirror.connection import (
    Mirror,
    can_rewrite,
    connect,
    create_schema,
    is_upgraded,
    one_row,
    upgrade_schema,
)
from projections.verification.signed_ledger import SignedLedger, require_bodies, signed_ledger

# The server's trigger holds a batch, and this many fit in its default work_mem.
BATCH_EVENTS = 8192
_BATCH_BODY_BYTES = 16 << 20
_MACHINE = "a member of term_mcp_machine"
_REFUSALS = {
    "rekeyed": "has another key than the one that the mirror pinned",
    "rolled_back": "has fewer events than it once signed for the mirror",
    "forked": "tells another history than it once signed for the mirror",
}

_EventRow = tuple[UUID, int, bytes, bytes]


class Pushed(Struct):
    origin: str = ""
    # What the mirror now holds, and what this push added to it.
    size: int = 0
    events: int = 0
    private_bodies: int = 0
    # Whether the pushing role could also change the mirror's history.
    can_rewrite: bool = False


class _Held(Struct, frozen=True):
    """Where a ledger stands in the mirror."""

    id: UUID
    key: str
    size: int
    private_size: int
    head: bytes | None
    note: str | None


class _PushBatch(Struct):
    """Read whole before it is sent, so that a slow network never holds the ledger's snapshot."""

    note: str
    signed_size: int
    refusal: str | None = None
    events: list[_EventRow] = []
    bodies: list[tuple[UUID, int, bytes]] = []
    is_last: bool = False


def set_up(url: str) -> bool:
    """False if the schema was there already, in which case it is brought up to date."""
    with connect(url, needs_role="the database's owner") as mirror:
        was_created = create_schema(mirror)
        upgrade_schema(mirror)
        return was_created


def push(
    home: Path,
    url: str,
    *,
    with_private: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Pushed | None:
    """None where nothing was ever recorded."""
    with connect(url, needs_role=_MACHINE) as mirror:
        create_schema(mirror)
        with signed_ledger(home, sign_first=True) as ledger:
            if ledger is None:
                return None
            key = ledger.key
        # A pusher that hangs must not keep its ledger's row from the next one.
        mirror.execute("SET idle_in_transaction_session_timeout = '5min'")
        (role,) = one_row(mirror, "SELECT session_user")
        pushed = Pushed(key.origin, can_rewrite=can_rewrite(mirror, role))
        erases_only_plans = not is_upgraded(mirror)
        while True:
            with mirror.transaction():
                held = _Held(*one_row(mirror, "SELECT * FROM term_mcp.open_ledger(%s)", str(key)))
                batch = _read_batch(home, key, held, with_private)
                if erases_only_plans and (with_private or held.private_size):
                    _require_only_plans_erased(home, held.size, held.size + len(batch.events))
                _send(mirror, key, held, batch)
            if batch.refusal:
                raise _refusal(key, batch.refusal)
            pushed.size = held.size + len(batch.events)
            pushed.events += len(batch.events)
            pushed.private_bodies += len(batch.bodies)
            if batch.is_last:
                return pushed
            if progress:
                progress(batch.bodies[-1][1] if batch.bodies else pushed.size, batch.signed_size)


def _read_batch(home: Path, key: VerifierKey, held: _Held, with_private: bool) -> _PushBatch:
    with signed_ledger(home) as ledger:
        if ledger is None or ledger.key != key:
            raise LedgerUnavailable("The ledger was replaced during the push. Push again.")
        size = ledger.checkpoint.size
        batch = _PushBatch(ledger.note, size, _conflict(ledger, held))
        if batch.refusal:
            return batch
        end = min(size, held.size + BATCH_EVENTS)
        batch.events = _proven_events(ledger, held, end)
        batch.is_last = end == size and (not with_private or _add_bodies(ledger, held, batch))
        return batch


def _require_only_plans_erased(home: Path, start: int, end: int) -> None:
    """A mirror that 0.1.0 made would keep the private bodies of any other erased stream."""
    with reading(home) as reader:
        for _, stream, _, public, _ in reader.rows(start, end):
            is_erasure = b'"plan.erased.v1"' in public
            if is_erasure and not begins_plan(reader.stream(stream.decode(), limit=1)[0].public):
                raise BadInput(
                    "This mirror would keep text that was erased here, so the push stopped. Have "
                    "its owner run `term-mcp ledger push URL --schema-only` with this release."
                )


def _conflict(ledger: SignedLedger, held: _Held) -> str | None:
    """Why this ledger is no extension of what the mirror holds, if it is not."""
    if held.key != str(ledger.key):
        return "rekeyed"
    if held.note is None:
        return None
    try:
        witnessed = ledger.key.open(held.note)
    except BadCheckpoint as fault:
        raise _mirror_damaged(f"checkpoint of this ledger {fault}") from fault
    if witnessed.size > ledger.checkpoint.size:
        return "rolled_back"
    # The next event's proof takes in the stored nodes from which the older root comes. So damage
    # on this side is reported as damage, and not kept as a fork.
    list(ledger.span(witnessed.size, min(witnessed.size + 1, ledger.checkpoint.size)))
    if merkle.range_root(0, witnessed.size, ledger.reader.subtree) != witnessed.root:
        return "forked"
    if held.size > witnessed.size or held.head != ledger.reader.hash_at(held.size - 1):
        raise _mirror_damaged("events of this ledger are not those that were signed")
    return None


def _proven_events(ledger: SignedLedger, held: _Held, end: int) -> list[_EventRow]:
    """The mirror takes nothing back, so the chain from its head must lead to a signed event."""
    rows, head = [], held.head or ZERO_HASH
    for index, _, _, public, _ in ledger.reader.rows(held.size, end):
        head = event_hash(head, public if isinstance(public, bytes) else b"")
        rows.append((held.id, index, head, public))
    (last,) = ledger.span(end - 1, end)
    if head != event_hash(last.previous, last.public):
        raise LedgerDamaged(
            f"Events {held.size} to {end - 1} are not those that were signed, and were not pushed. "
            "Run `term-mcp ledger verify`."
        )
    return rows


def _add_bodies(ledger: SignedLedger, held: _Held, batch: _PushBatch) -> bool:
    """False if some must wait for the next batch."""
    size_bytes, erased_stream = 0, ""
    for proven in ledger.span(held.private_size, batch.signed_size):
        public, private = proven.event.public, proven.event.private
        if private is not None:
            if len(batch.bodies) == BATCH_EVENTS or size_bytes > _BATCH_BODY_BYTES:
                return False
            batch.bodies.append((held.id, public.index, private))
            size_bytes += len(private)
        elif public.stream != erased_stream:
            events = ledger.reader.stream(erased_stream := public.stream)
            require_bodies(events)
            # The gap would pass for tampering until the erasure is signed and pushed.
            if events[-1].public.index >= batch.signed_size:
                break
    return True


def _send(mirror: Mirror, key: VerifierKey, held: _Held, batch: _PushBatch) -> None:
    if batch.refusal:
        mirror.execute("SELECT term_mcp.add_fork(%s, %s, %s)", (held.id, batch.note, str(key)))
        return
    mirror.execute("SELECT term_mcp.add_checkpoint(%s, %s)", (held.id, batch.note))
    if batch.events:
        _copy(mirror, "events (ledger, idx, hash, public)", batch.events, blobs=2)
    if batch.bodies:
        _copy(mirror, "bodies (ledger, idx, private)", batch.bodies, blobs=1)


def _copy(mirror: Mirror, table: str, rows: Iterable[tuple[object, ...]], blobs: int) -> None:
    with mirror.cursor().copy(f"COPY term_mcp.{table} FROM STDIN (FORMAT BINARY)") as copy:
        # In binary, text and json are their UTF-8 bytes.
        copy.set_types(["uuid", "int8", *["bytea"] * blobs])
        for row in rows:
            copy.write_row(row)


def _refusal(key: VerifierKey, code: str) -> Refusal:
    return Refusal(
        code,
        f"The push was refused: the ledger {key.origin} {_REFUSALS[code]}. The mirror's history is "
        "unchanged, and it keeps both checkpoints as evidence. If you restored a backup or copied "
        "TERM_MCP_HOME, run `term-mcp ledger archive` and push the new ledger.",
    )


def _mirror_damaged(fault: str) -> Problem:
    return Problem(
        f"The mirror's {fault}. Nothing was pushed. Ask an auditor to run `term-mcp fleet verify`."
    )
