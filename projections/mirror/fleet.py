"""The ledgers that a mirror holds, as it describes them. Nothing here is verified."""

from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from uuid import UUID

from msgspec import Struct

from ledger.errors import LedgerDamaged, NotFound
from ledger.format.checkpoint import BadCheckpoint, parse_note, to_base64
from ledger.format.codec import decode_public
from ledger.format.events import LedgerCreated
from projections.mirror.connection import Mirror, can_rewrite

_LEDGERS = """
SELECT l.id, l.machine, l.origin, l.key, l.size, l.signed_size, l.private_size, l.first_push,
    l.last_push,
    (SELECT note FROM term_mcp.checkpoints WHERE ledger = l.id ORDER BY size DESC LIMIT 1),
    (SELECT public::text FROM term_mcp.events WHERE ledger = l.id AND idx = 0)
FROM term_mcp.ledgers l ORDER BY l.machine, l.first_push, l.origin
"""
_FORKS = """
SELECT ledger, refused_at, held_note, offered_note, offered_key FROM term_mcp.forks
ORDER BY refused_at
"""


class Fork(Struct, frozen=True):
    """A refused push."""

    kind: str
    refused_at: datetime
    held_note: str
    offered_note: str
    offered_key: str


class Mirrored(Struct):
    id: UUID
    # The role that pushes it.
    machine: str
    origin: str
    key: str
    size: int
    signed_size: int
    private_size: int
    first_push: datetime
    last_push: datetime
    # The newest that was sent. After an interrupted push, it covers more than `size`.
    checkpoint: str | None
    can_rewrite: bool = False
    # Origins of the same role's ledgers, from before and after a `ledger archive`.
    succeeds: str | None = None
    succeeded_by: str | None = None
    forks: list[Fork] = []
    # Counts that only `fleet status` fills in.
    recent_runs: dict[str, int] = {}
    # What an auditor should know, though the mirror's copy may be sound.
    warnings: list[str] = []


def mirrored_ledgers(mirror: Mirror, only: str | None = None) -> list[Mirrored]:
    """`only` is a role, or the beginning of an origin with or without `term-mcp/`."""
    refused = defaultdict(list)
    for ledger_id, *evidence in mirror.execute(_FORKS):
        refused[ledger_id].append(evidence)
    found = [(Mirrored(*row), first) for *row, first in mirror.execute(_LEDGERS)]
    by_name = {(ledger.machine, ledger.origin): ledger for ledger, _ in found}
    may_rewrite = {role: can_rewrite(mirror, role) for role in {role for role, _ in by_name}}
    for ledger, first in found:
        ledger.can_rewrite = may_rewrite[ledger.machine]
        ledger.forks = [Fork(_kind(ledger, *e[1:]), *e) for e in refused[ledger.id]]
        ledger.warnings += _warnings(ledger)
        if previous := _cited(first):
            _link(by_name.get((ledger.machine, previous[0])), ledger, previous)
    ledgers = list(by_name.values())
    if only is None:
        return ledgers
    prefix = f"term-mcp/{only.strip().lower().removeprefix('term-mcp/')}"
    chosen = [ledger for ledger in ledgers if ledger.machine == only]
    if chosen := chosen or [ledger for ledger in ledgers if ledger.origin.startswith(prefix)]:
        return chosen
    raise NotFound("No role or origin matches --ledger. `term-mcp fleet status` lists them.")


def _claim(note: str | None) -> tuple[int, str]:
    """The size and root that a note states."""
    with suppress(BadCheckpoint):
        checkpoint = parse_note(note or "")[0]
        return checkpoint.size, to_base64(checkpoint.root)
    return 0, ""


def _kind(ledger: Mirrored, held_note: str, offered_note: str, offered_key: str) -> str:
    if offered_key != ledger.key:
        return "rekeyed"
    return "rolled_back" if _claim(offered_note)[0] < _claim(held_note)[0] else "forked"


def _warnings(ledger: Mirrored) -> list[str]:
    warnings = []
    if ledger.forks:
        kinds = ", ".join(sorted({fork.kind.replace("_", " ") for fork in ledger.forks}))
        warnings.append(f"Refused pushes are on record: {kinds}.")
    if (announced := _claim(ledger.checkpoint)[0]) > ledger.signed_size:
        warnings.append(
            f"A push is unfinished: events {ledger.signed_size:,} to {announced - 1:,} are left "
            "out until all have arrived."
        )
    if ledger.can_rewrite:
        warnings.append("Its role can change the mirror's tables, so the mirror is no witness.")
    return warnings


def _cited(first_public: str | None) -> tuple[str, int, str] | None:
    with suppress(LedgerDamaged):
        if isinstance(first := decode_public((first_public or "").encode()), LedgerCreated):
            return first.previous
    return None


def _link(old: Mirrored | None, new: Mirrored, cited: tuple[str, int, str]) -> None:
    if old is None or old is new:
        new.warnings.append(f"It cites {cited[0][:80]}, which this role never pushed.")
        return
    if old.succeeded_by:
        old.warnings.append("More than one ledger claims to succeed it.")
    new.succeeds, old.succeeded_by = old.origin, new.origin
    held = _claim(old.checkpoint)
    if cited[1] > held[0]:
        old.warnings.append(
            f"It was archived at {cited[1]:,} events, and its last {cited[1] - held[0]:,} were "
            "never pushed."
        )
    elif cited[1:] != held:
        old.warnings.append(
            f"Its successor cites it at {cited[1]:,} events, which is not the history of "
            f"{held[0]:,} that the mirror holds."
        )
