"""One mirrored ledger, up to its newest complete checkpoint, as a source for the verifier."""

from collections.abc import Iterator

from ledger.format.checkpoint import VerifierKey
from ledger.store.reader import Row
from projections.mirror.connection import Mirror, one_row
from projections.mirror.fleet import Mirrored

_PAGE_EVENTS = 2048
_MOST_PLANS_AHEAD = 256
# The newest, 2nd, 4th, 8th newest and so on: enough to tell about where trust ends. The verifier
# goes over these once a tile. `projections.mirror.audit` checks all the others.
_SOME_CHECKPOINTS = """
SELECT size, note FROM (
    SELECT size, note, row_number() OVER (ORDER BY size DESC) AS age, min(size) OVER () AS first
    FROM term_mcp.checkpoints WHERE ledger = %s AND size <= %s
) ranked WHERE age & (age - 1) = 0 OR size = first ORDER BY size DESC
"""
_ROWS = """
SELECT idx, convert_to(stream, 'UTF8'), hash, convert_to(public::text, 'UTF8'),
    (SELECT convert_to(private, 'UTF8') FROM term_mcp.bodies b
    WHERE b.ledger = e.ledger AND b.idx = e.idx AND %(has_bodies)s)
FROM term_mcp.events e WHERE ledger = %(ledger)s AND idx < %(end)s
"""
_PAGE = f"{_ROWS} AND idx >= %(start)s ORDER BY idx"
_STREAM_AND_NEXT_PLANS = f"""
{_ROWS} AND stream = ANY (%(name)s::text || ARRAY(
    SELECT stream FROM term_mcp.events WHERE ledger = %(ledger)s AND type = 'intent.stated.v1'
        AND idx > (SELECT min(idx + 0) FROM term_mcp.events
            WHERE stream = %(name)s AND ledger = %(ledger)s)
    ORDER BY idx LIMIT %(ahead)s))
ORDER BY idx + 0 DESC
"""


class MirrorSource:
    original = None

    def __init__(self, mirror: Mirror, ledger: Mirrored, with_bodies: bool) -> None:
        self._mirror = mirror
        self._ledger = ledger
        self._has_bodies = with_bodies and ledger.private_size > 0
        self._streams: dict[bytes, list[Row]] = {}
        self._hits = 0

    def size(self) -> int:
        return max(self._ledger.signed_size, 0)

    def rows(self, start: int, end: int) -> Iterator[Row]:
        end = min(end, self.size())
        for page in range(start, end, _PAGE_EVENTS):
            yield from self._fetch(_PAGE, start=page, end=min(end, page + _PAGE_EVENTS))

    def stream_rows(self, name: str, end: int) -> list[Row]:
        """A replay may ask for plan after plan, so this reads ahead for as long as that pays."""
        if name.encode() in self._streams:
            self._hits += 1
        elif "\0" not in name:
            ahead = min(2 * self._hits + 1, _MOST_PLANS_AHEAD)
            self._streams, self._hits = {name.encode(): []}, 0
            for row in self._fetch(_STREAM_AND_NEXT_PLANS, name=name, ahead=ahead, end=self.size()):
                self._streams.setdefault(row[1], []).append(row)
        return [row for row in self._streams.get(name.encode(), ()) if row[0] < end]

    def count_streams(self, end: int) -> int:
        query = "SELECT count(DISTINCT stream) FROM term_mcp.events WHERE ledger = %s AND idx < %s"
        return int(one_row(self._mirror, query, self._ledger.id, end)[0])

    def checkpoints(self) -> list[tuple[str, str]]:
        rows = self._mirror.execute(_SOME_CHECKPOINTS, (self._ledger.id, self.size()))
        return [(checkpoint_name(size), note) for size, note in rows]

    def accepts_key(self, key: VerifierKey) -> bool:
        return str(key) == self._ledger.key

    def _fetch(self, query: str, **values: object) -> list[Row]:
        values |= {"ledger": self._ledger.id, "has_bodies": self._has_bodies}
        return self._mirror.execute(query, values, binary=True, prepare=False).fetchall()


def checkpoint_name(size: int) -> str:
    return f"The mirror's checkpoint at {size} events"
