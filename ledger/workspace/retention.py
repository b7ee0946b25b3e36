"""Keeps the store within its limits of age and size, and takes erased plans out of it.

The ledger records an expiry before the store drops anything, so a content that is absent is always
explained. A workspace's current contents go only when the workspace itself is forgotten.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import closing

from msgspec import Struct

from ledger.clock import wall_clock_ms
from ledger.format.bodies import Act
from ledger.format.codec import decode_public
from ledger.format.events import LEDGER_STREAM, FilesExpired
from ledger.store.reader import Reader, reading
from ledger.store.transaction import Transaction
from ledger.text import original, storable
from ledger.workspace.batches import Batches, mark_recorded, recorded_event
from ledger.workspace.saver import SaveLimits
from ledger.workspace.store import FileStore, removal_lock, workspace_lock

# Expiry goes a little past each limit, so that it need not follow every write.
_SIZE_MARGIN, _AGE_MARGIN = 0.9, 1.01
# Longer than a host may take over an edit. After it, only a run may still wait to be recorded.
_RECORDED_WITHIN_MS = 3_600_000
_USES = """
    SELECT batch, before AS digest FROM noticed WHERE before IS NOT NULL
    UNION SELECT batch, after FROM noticed WHERE after IS NOT NULL"""
_CURRENT = "SELECT digest FROM files WHERE digest IS NOT NULL"


class Expiry(Struct, frozen=True):
    # The contents of every manifest below this index go.
    before_index: int = 0
    manifests: int = 0
    size_bytes: int = 0
    # Stored text.
    idle_workspaces: tuple[str, ...] = ()


def is_over_limits(store: FileStore, limits: SaveLimits, now_ms: int) -> bool:
    """Cheap enough to ask often."""
    (oldest_ms,) = store.db.execute(
        "SELECT min(at) FROM (SELECT step / 1000 AS at FROM workspaces "
        "UNION SELECT (SELECT at_ms FROM batches WHERE event IS NOT NULL ORDER BY id LIMIT 1))"
    ).fetchone()
    is_old = oldest_ms is not None and now_ms - oldest_ms > limits.keep_ms * _AGE_MARGIN
    return is_old or store.used_bytes() > limits.max_bytes


def find_expiry(
    store: FileStore, reader: Reader, before_ms: int, max_bytes: int | None = None, in_use: str = ""
) -> Expiry:
    """What is older than `before_ms`, and then the oldest of the rest while there is too much."""
    settle(store, reader)
    excess = 0
    if max_bytes is not None and store.used_bytes() > max_bytes:
        excess = store.used_bytes() - round(max_bytes * _SIZE_MARGIN)
    db, before_index, manifests, size_bytes, idle = store.db, 0, 0, 0, []
    freed = dict(
        db.execute(
            f"""SELECT last, sum(length(data)) FROM contents JOIN (
                SELECT digest, max(coalesce(event, 1 << 62)) AS last
                FROM ({_USES}) JOIN batches ON id = batch GROUP BY digest) USING (digest)
            WHERE digest NOT IN ({_CURRENT}) GROUP BY last"""
        )
    )
    query = "SELECT step / 1000, size, path FROM workspaces WHERE path != ? ORDER BY step DESC"
    workspaces = db.execute(query, (storable(in_use),)).fetchall()
    batches = db.execute("SELECT at_ms, event FROM batches WHERE event ORDER BY event").fetchall()
    for at_ms, event in (*batches, (1 << 62, 0)):
        while workspaces and workspaces[-1][0] <= at_ms:
            used_ms, size, path = workspaces.pop()
            if used_ms < before_ms or size_bytes < excess:
                idle.append(path.decode())
                size_bytes += size
        # The newest change can be undone however large it is.
        is_crowded_out = size_bytes < excess and event and event != batches[-1][1]
        if at_ms < before_ms or is_crowded_out:
            before_index, manifests = event + 1, manifests + 1
            size_bytes += freed.get(event, 0)
        elif size_bytes >= excess:
            break
    idle += [path.decode() for used_ms, _, path in workspaces if used_ms < before_ms]
    return Expiry(before_index, manifests, size_bytes, tuple(idle))


def manifests_before(reader: Reader, before_ms: int) -> Expiry:
    """By the ledger alone, so that contents can be given up after the store has been lost."""
    before_index = manifests = 0
    for index, public in reader.db.execute(
        "SELECT idx, public FROM events WHERE idx >= ? AND (public GLOB ? OR public GLOB ?)",
        (expired_before(reader), '{"type":"files.changed.*', '{"type":"change.observed.*'),
    ):
        if decode_public(public).at_ms >= before_ms:
            break
        before_index, manifests = index + 1, manifests + 1
    return Expiry(before_index, manifests)


def record_expiry(transaction: Transaction, expiry: Expiry, actor: str) -> None:
    if expiry.before_index > expired_before(transaction.read()):
        expired = FilesExpired(before_index=expiry.before_index)
        transaction.extend(LEDGER_STREAM, [(expired, Act(actor=actor))])


def expired_before(reader: Reader) -> int:
    """Manifests below this index need have no contents any more."""
    publics = (event.public for event in reader.stream(LEDGER_STREAM))
    return max((p.before_index for p in publics if isinstance(p, FilesExpired)), default=0)


def drop_expired(store: FileStore, expiry: Expiry) -> None:
    """Call it once the ledger has recorded the expiry."""
    for path in expiry.idle_workspaces:
        _forget(store, path)
    with closing(removal_lock(store.home)) as lock, lock, store.transaction() as db:
        batches = db.execute("SELECT id FROM batches WHERE event < ?", (expiry.before_index,))
        _drop(db, batches.fetchall())
    _shrink(store)


def drop_stream(store: FileStore, stream: str) -> int:
    """Drops what only an erased stream needed. Returns how many of its contents others keep."""
    with closing(removal_lock(store.home)) as lock, lock, store.transaction() as db:
        query = "SELECT id FROM batches WHERE stream = ? AND NOT is_open"
        batches = db.execute(query, (stream,)).fetchall()
        query = f"SELECT digest FROM ({_USES}) WHERE batch = ?"
        digests = {row for batch in batches for row in db.execute(query, batch)}
        _drop(db, batches)
        return sum(store.holds(digest) for (digest,) in digests)


def settle(store: FileStore, reader: Reader) -> None:
    """Mark the batches of every workspace that have reached the ledger."""
    with store.transaction(durable=False) as db:
        query = "SELECT id, stream FROM batches WHERE event IS NULL AND NOT is_open"
        for batch_id, stream in db.execute(query).fetchall():
            if event := recorded_event(reader.stream(stream.decode())):
                mark_recorded(db, batch_id, event)


def _forget(store: FileStore, path: str) -> None:
    """Changes that never reached the ledger go with it, or a killed run would keep it for ever."""
    with closing(workspace_lock(store.home, original(path))) as lock:
        # One that is being scanned is not idle after all.
        if not lock.take_if_free():
            return
        with reading(store.home.path) as reader:
            settle(store, reader)
        with store.transaction() as db:
            query = "SELECT id, step / 1000 FROM workspaces WHERE path = ?"
            workspace_id, used_ms = db.execute(query, (path,)).fetchone() or (-1, 0)
            unrecorded = Batches(db, workspace_id).unrecorded()
            is_recent = wall_clock_ms() - used_ms < _RECORDED_WITHIN_MS
            owners = (batch.cause.owner for batch in unrecorded if batch.cause.owner)
            if (unrecorded and is_recent) or any(map(store.home.is_alive, owners)):
                return
            _delete_batches(db, [(batch.id,) for batch in unrecorded])
            db.execute("DELETE FROM files WHERE workspace = ?", (workspace_id,))
            db.execute("DELETE FROM rebuilt_files WHERE workspace = ?", (workspace_id,))
            db.execute("DELETE FROM workspaces WHERE id = ?", (workspace_id,))


def _delete_batches(db: sqlite3.Connection, batches: Sequence[tuple[int]]) -> None:
    db.executemany("DELETE FROM noticed WHERE batch = ?", batches)
    db.executemany("DELETE FROM batches WHERE id = ?", batches)


def _drop(db: sqlite3.Connection, batches: Sequence[tuple[int]]) -> None:
    """Also every content that no file and no other batch has."""
    _delete_batches(db, batches)
    db.execute(
        f"""DELETE FROM contents WHERE digest IN (
            SELECT digest FROM contents EXCEPT {_CURRENT} EXCEPT SELECT digest FROM ({_USES}))"""
    )


def _shrink(store: FileStore) -> None:
    with store.lock:
        # Each step of this statement frees one page, and only a script runs it to its end.
        store.db.executescript("PRAGMA incremental_vacuum")
    store.checkpoint()
