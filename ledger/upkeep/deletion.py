"""Deleting a stream's private part, or old output. An event records each deletion.

Use `erase_from_files` and `prune_from_files`. They commit the event with the deletion, sign it so
that no export meets an unexplained gap, and only then rewrite the database's files.
"""

import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ledger.engine import grants
from ledger.errors import LedgerUnavailable, Problem
from ledger.format.bodies import Act
from ledger.format.codec import Event
from ledger.format.events import PlanErased
from ledger.plan.actions import Caller, Erase, Expire
from ledger.plan.streams import begins_plan
from ledger.store.home import LedgerBusy
from ledger.store.pruning import OldOutputs, outputs_before, prune
from ledger.store.reader import BUSY_TIMEOUT_S
from ledger.store.schema import unknown_tables
from ledger.store.space import is_nearly_full
from ledger.store.transaction import Transaction
from ledger.store.writer import Writer
from ledger.workspace import retention
from ledger.workspace.store import FileStore, saved_files

READER_PATIENCE_S = 5.0
_RETRY_S = 0.05


class Erasure(Struct, frozen=True):
    # Where the `plan.erased` event stands.
    index: int
    was_erased_already: bool
    revoked_grants: tuple[str, ...] = ()
    # Why the files may still hold the text, and what to do about it, as a clause.
    unfinished: str | None = None
    # Its saved contents that stay, since a file or another entry has them too.
    contents_kept: int = 0


class Pruning(Struct, frozen=True):
    outputs: OldOutputs
    contents: retention.Expiry
    # Why the disk did not get the space back, and what to do about it, as a clause.
    unfinished: str | None = None


def erase_from_files(home: Path, name: str, by: Caller) -> Erasure:
    with Writer.existing(home) as writer:
        done = writer.transact(lambda transaction: erase(transaction, name, by))
        unfinished, kept = _sign_and_compact(writer), 0
        # After a kill at this point, the same command carries on.
        if writer.home.saved_files.exists():
            try:
                with saved_files(writer.home) as store:
                    kept = retention.drop_stream(store, name)
                    compact(store)
            except Problem as cause:
                unfinished = unfinished or str(cause).rstrip(".")
        if tables := ", ".join(unknown_tables(writer.db)):
            unfinished = f"this release cannot clear the tables {tables[:200]}. Upgrade term-mcp"
    return replace(done, unfinished=unfinished, contents_kept=kept)


def prune_from_files(
    home: Path, before_ms: int, by: Caller, confirm: Callable[[Pruning], None]
) -> Pruning:
    """`confirm` sees what would go, and raises to keep it. The database is always compacted."""
    with Writer.existing(home) as writer:
        writer.transact(Transaction.require_known_features)
        old = Pruning(outputs_before(writer.reader, before_ms), _old_contents(writer, before_ms))
        confirm(old)
        _expire_contents(writer, old.contents, by)
        _prune_outputs(writer, old.outputs.before_index, by)
        return replace(old, unfinished=_sign_and_compact(writer))


def _prune_outputs(writer: Writer, before_index: int, by: Caller) -> None:
    done, step = 0, before_index
    while done < before_index:
        end = min(done + step, before_index)
        try:
            writer.transact(partial(prune, before_index=end, by=by))
            done = end
            _try_to_empty_wal(writer)
        except LedgerUnavailable as error:
            # On a full disk the WAL has little room, so delete less at a time.
            step //= 2
            if isinstance(error, LedgerBusy) or not (step and is_nearly_full(writer.home.path)):
                raise


def _old_contents(writer: Writer, before_ms: int) -> retention.Expiry:
    by_ledger = retention.manifests_before(writer.reader, before_ms)
    with saved_files(writer.home) as store:
        found = retention.find_expiry(store, writer.reader, before_ms)
    before_index = by_ledger.before_index or retention.expired_before(writer.reader)
    return replace(found, before_index=before_index, manifests=by_ledger.manifests)


def _expire_contents(writer: Writer, expiry: retention.Expiry, by: Caller) -> None:
    writer.transact(lambda transaction: retention.record_expiry(transaction, expiry, by.actor))
    if writer.home.saved_files.exists():
        with saved_files(writer.home) as store:
            retention.drop_expired(store, expiry)
            _try_to_empty_wal(store)


def erase(transaction: Transaction, name: str, by: Caller) -> Erasure:
    """Erase a plan, or another stream that allows it. The files keep the text until `compact`."""
    transaction.require_known_features()
    stored = transaction.read().stream(name)
    if stored and not begins_plan(stored[0].public):
        return _erase_stream(transaction, stored, by)
    story = transaction.act(name, Expire())
    if story.plan.erasure and not story.plan.has_unknown:
        return Erasure(story.plan.erasure.index, was_erased_already=True)
    # A Problem does not undo a transaction, so whatever can raise one comes before the event.
    remembered = grants.made_from(transaction, story)
    indexes = tuple(event.public.index for event in story.events)
    index = transaction.apply(story, Erase(by, indexes)).events[-1].public.index
    transaction.delete_private(indexes)
    for grant in remembered:
        grants.revoke(transaction, grant, by)
    return Erasure(index, was_erased_already=False, revoked_grants=remembered)


def _erase_stream(transaction: Transaction, events: list[Event], by: Caller) -> Erasure:
    last = events[-1].public
    if isinstance(last, PlanErased):
        return Erasure(last.index, was_erased_already=True)
    erased = PlanErased(indexes=tuple(event.public.index for event in events), channel=by.channel)
    (event,) = transaction.extend(last.stream, [(erased, Act(actor=by.actor))])
    transaction.delete_private(erased.indexes)
    return Erasure(event.public.index, was_erased_already=False)


def compact(writer: Writer | FileStore, patience_s: float = READER_PATIENCE_S) -> None:
    """Rewrite the database from its live rows and empty the WAL. Other writers wait meanwhile.

    `secure_delete` is not enough: when SQLite moves a row to a neighbouring page, it can leave a
    copy in the unused part of the old one. The message of a failure is a clause that says why.
    """
    try:
        # Behind a reader, the rewrite would only add a whole copy of the database to the WAL.
        _empty_wal(writer, patience_s)
        with writer.lock:
            writer.db.execute("VACUUM")
        _empty_wal(writer, patience_s)
    except sqlite3.Error as error:
        # The failed rewrite has filled the WAL, and perhaps the disk.
        _try_to_empty_wal(writer)
        raise LedgerUnavailable(
            f"the database could not be rewritten ({error}), which takes free space of its size "
            "both beside it and in TMPDIR. Make room"
        ) from error


def _sign_and_compact(writer: Writer) -> str | None:
    writer.sign()
    try:
        compact(writer)
    except LedgerUnavailable as cause:
        return str(cause)
    return None


def _try_to_empty_wal(writer: Writer | FileStore) -> None:
    with suppress(sqlite3.Error, LedgerUnavailable):
        _empty_wal(writer, patience_s=0)


def _empty_wal(writer: Writer | FileStore, patience_s: float) -> None:
    db, deadline = writer.db, time.monotonic() + patience_s
    # Wait between attempts, not inside one, where every other writer would wait too.
    db.execute("PRAGMA busy_timeout = 0")
    try:
        while True:
            with writer.lock:
                is_busy = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            if not is_busy:
                return
            if time.monotonic() >= deadline:
                raise LedgerUnavailable(
                    "another process, such as an export, a replay or a backup, is still reading "
                    "an older state of the ledger. Let it finish"
                )
            time.sleep(_RETRY_S)
    finally:
        db.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_S * 1000}")
