"""Deleting a stream's private part, or old output. An event records each deletion.

Use `erase_from_files` and `prune_from_files`. They commit the event with the deletion, sign it so
that no export meets an unexplained gap, and only then rewrite the database's files.
"""

import sqlite3
import time
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from ledger.engine import grants
from ledger.errors import LedgerUnavailable
from ledger.format.bodies import Act
from ledger.format.codec import Event, decode_public
from ledger.format.events import (
    LEDGER_STREAM,
    ApprovalGranted,
    OutputsPruned,
    PlanDrafted,
    PlanErased,
    PolicyDecided,
)
from ledger.plan.actions import Caller, Erase, Expire
from ledger.plan.plan_events import Story
from ledger.plan.streams import begins_plan
from ledger.store.home import LedgerBusy, read_key
from ledger.store.reader import BUSY_TIMEOUT_S, Reader
from ledger.store.schema import unknown_tables
from ledger.store.space import is_nearly_full
from ledger.store.transaction import Transaction
from ledger.store.writer import Writer

READER_PATIENCE_S = 5.0
_RETRY_S = 0.05


class Erasure(Struct, frozen=True):
    # Where the `plan.erased` event stands.
    index: int
    was_erased_already: bool
    revoked_grants: tuple[str, ...] = ()
    # Why the files may still hold the text, and what to do about it, as a clause.
    unfinished: str | None = None


class OldOutputs(Struct, frozen=True):
    before_index: int = 0
    runs: int = 0
    size_bytes: int = 0


def erase_from_files(writer: Writer, name: str, by: Caller) -> Erasure:
    done = writer.transact(lambda transaction: erase(transaction, name, by))
    unfinished = _sign_and_compact(writer)
    if tables := ", ".join(unknown_tables(writer.db)):
        unfinished = f"this release cannot clear the tables {tables[:200]}. Upgrade term-mcp"
    return replace(done, unfinished=unfinished)


def prune_from_files(writer: Writer, before_index: int, by: Caller) -> str | None:
    """Returns why the space was not given back, if it was not. Index 0 only compacts."""
    writer.transact(Transaction.require_known_features)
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
    return _sign_and_compact(writer)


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
    remembered = _grants_from(transaction, story)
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


def outputs_before(reader: Reader, before_ms: int) -> OldOutputs:
    """Stops at the first newer run, so a clock that was set back never costs newer output."""
    before_index = runs = size_bytes = 0
    for index, public, length in reader.db.execute(
        "SELECT idx, public, length(stdout) + length(stderr) "
        "FROM outputs CROSS JOIN events USING (idx) ORDER BY outputs.idx"
    ):
        if decode_public(public).at_ms >= before_ms:
            break
        before_index, runs, size_bytes = index + 1, runs + 1, size_bytes + length
    return OldOutputs(before_index, runs, size_bytes)


def prune(transaction: Transaction, before_index: int, by: Caller) -> None:
    pruned = OutputsPruned(before_index=before_index)
    transaction.extend(LEDGER_STREAM, [(pruned, Act(actor=by.actor))])
    transaction.delete_outputs(before_index)


def compact(writer: Writer, patience_s: float = READER_PATIENCE_S) -> None:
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


def _try_to_empty_wal(writer: Writer) -> None:
    with suppress(sqlite3.Error, LedgerUnavailable):
        _empty_wal(writer, patience_s=0)


def _empty_wal(writer: Writer, patience_s: float) -> None:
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


def _grants_from(transaction: Transaction, story: Story) -> tuple[str, ...]:
    """The grants in force that were made by approving any version of this plan."""
    reader, names = transaction.read(), {}
    terms = draft = ruling = None
    for event in story.events:
        public = event.public
        if isinstance(public, PlanDrafted):
            terms, draft = public, story.private(public)
        elif isinstance(public, PolicyDecided):
            ruling = story.private(public)
        elif isinstance(public, ApprovalGranted) and terms and draft and ruling:
            name = grants.grant_id(read_key(reader.home.receipt_key), terms, draft, ruling)
            if standing := grants.standing(reader.stream(name)):
                names[name] = standing[0]
    return tuple(
        name
        for name, grant in names.items()
        if grant.plan_id == story.plan.id and grant.expires_at_ms > transaction.now_ms
    )
