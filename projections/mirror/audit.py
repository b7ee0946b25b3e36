"""Verifying a mirrored ledger: the verifier of every ledger, then what only a mirror stores."""

from collections.abc import Generator, Iterator
from contextlib import closing

from msgspec.structs import replace

from ledger.format import merkle
from ledger.format.checkpoint import BadCheckpoint, VerifierKey
from projections.display.amounts import Progress
from projections.mirror.connection import Mirror, one_row
from projections.mirror.fleet import Mirrored
from projections.mirror.source import MirrorSource, checkpoint_name
from projections.query.replay import Replay
from projections.verification.ranges import Fault, stored_hashes
from projections.verification.verifier import verify

_PAGE_HASHES = 16_384
_EXTENT = """
SELECT count(*), coalesce(min(idx), 0), coalesce(max(idx), -1) + 1,
    (SELECT coalesce(max(size), 0) FROM term_mcp.checkpoints WHERE ledger = %s AND size <= %s),
    (SELECT coalesce(max(size), 0) FROM term_mcp.checkpoints WHERE ledger = %s)
FROM term_mcp.events WHERE ledger = %s
"""
# The first index that has a body and should not, or should have one and has not.
_ODD_BODY = """
SELECT coalesce(due.idx, held.idx), held.idx IS NULL
FROM (SELECT generate_series(0, %(private_size)s::bigint - 1) AS idx
    EXCEPT SELECT term_mcp.erased(%(ledger)s, 0, %(signed_size)s)) due
FULL JOIN (SELECT idx FROM term_mcp.bodies WHERE ledger = %(ledger)s) held ON held.idx = due.idx
WHERE due.idx IS NULL OR held.idx IS NULL ORDER BY 1 LIMIT 1
"""


def audit(
    mirror: Mirror,
    ledger: Mirrored,
    *,
    against: str | None = None,
    with_bodies: bool = True,
    progress: Progress | None = None,
) -> Replay:
    """`against` is a signed note of this ledger that was kept elsewhere."""
    source = MirrorSource(mirror, ledger, with_bodies)
    report = verify(source, against=against, progress=progress)
    with closing(_faults(mirror, ledger, with_bodies)) as faults:
        fault = next(faults, None) if report.ok else None
    if fault:
        index = max(0, min(fault[0], report.events))
        head = b"".join(stored_hashes(source, index - 1, index)).hex() if index else ""
        failure = {"ok": False, "index": index, "error": fault[1], "tally": None, "against": None}
        report = replace(report, **failure, head=head, signed=min(report.signed, index), unsigned=0)
    return Replay(source, report)


def _faults(mirror: Mirror, ledger: Mirrored, with_bodies: bool) -> Generator[Fault, None, None]:
    """Only the first counts: each check relies on those before it."""
    signed_size = ledger.signed_size
    count, first, end, covered, announced = one_row(
        mirror, _EXTENT, ledger.id, ledger.size, ledger.id, ledger.id
    )
    if (first, count, end, covered) != (0, ledger.size, ledger.size, signed_size) or not (
        end <= announced and 0 <= ledger.private_size <= signed_size
    ):
        yield covered, "The mirror's sizes, events and checkpoints of this ledger do not add up."
    try:
        key = VerifierKey.parse(ledger.key)
    except ValueError:
        yield 0, "The pinned key is not a verifier key."
        return
    sizes = {"ledger": ledger.id, "private_size": ledger.private_size, "signed_size": signed_size}
    for index, is_missing in mirror.execute(_ODD_BODY, sizes) if with_bodies else ():
        state = "missing, and no erasure lists it" if is_missing else "stored, and should not be"
        yield index, f"Event {index}: its private body is {state}."
    yield from _checkpoint_faults(mirror, ledger, key)
    for fork in ledger.forks:
        try:
            key.open(fork.held_note)
            if VerifierKey.parse(fork.offered_key).open(fork.offered_note).origin != key.origin:
                raise BadCheckpoint("is another ledger's")
        except (BadCheckpoint, ValueError):
            yield signed_size, "The evidence of a refused push is not two signed checkpoints."


def _checkpoint_faults(mirror: Mirror, ledger: Mirrored, key: VerifierKey) -> Iterator[Fault]:
    """Every checkpoint ever sent, in one pass over the hashes. There may be one an event."""
    frontier, leaves, proven = merkle.Frontier(), list[bytes](), 0
    hashes = _hashes(mirror, ledger)
    query = "SELECT size, note FROM term_mcp.checkpoints WHERE ledger = %s ORDER BY size"
    with mirror.cursor("checkpoints") as rows:
        for size, note in rows.execute(query, (ledger.id,)):
            try:
                checkpoint = key.open(note)
                if checkpoint.size != size:
                    raise BadCheckpoint(f"covers {checkpoint.size}")
                # The verifier has compared the newest with the events; a later one has none yet.
                if size >= ledger.signed_size:
                    continue
                for _ in range(proven, size):
                    leaves.append(next(hashes))
                    if len(leaves) == merkle.TILE_SIZE:
                        frontier.add_tile(merkle.root_of(leaves))
                        leaves.clear()
                if frontier.root(leaves) != checkpoint.root:
                    raise BadCheckpoint("signs a different history")
            except BadCheckpoint as fault:
                index = proven if size < ledger.signed_size else size
                yield index, f"{checkpoint_name(size)} {fault}."
            proven = size


def _hashes(mirror: Mirror, ledger: Mirrored) -> Iterator[bytes]:
    query = "SELECT hash FROM term_mcp.events WHERE ledger = %s AND idx >= %s AND idx < %s"
    for start in range(0, ledger.signed_size, _PAGE_HASHES):
        page = mirror.execute(f"{query} ORDER BY idx", (ledger.id, start, start + _PAGE_HASHES))
        yield from (row[0] for row in page)
