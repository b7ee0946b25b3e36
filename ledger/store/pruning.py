"""Finds and deletes old output. An event records each deletion."""

from msgspec import Struct

from ledger.format.bodies import Act
from ledger.format.codec import decode_public
from ledger.format.events import LEDGER_STREAM, OutputsPruned
from ledger.plan.actions import Caller
from ledger.store.outputs import rows_table
from ledger.store.reader import Reader
from ledger.store.transaction import Transaction

# Output may outlive its time by this share, so that not every run is followed by a pruning.
_MARGIN = 0.01
# A stream that is stored in pieces has its length in place of its bytes.
_LENGTH = "CASE typeof({0}) WHEN 'integer' THEN {0} ELSE length({0}) END"


class OldOutputs(Struct, frozen=True):
    before_index: int = 0
    runs: int = 0
    size_bytes: int = 0


def outputs_before(reader: Reader, before_ms: int) -> OldOutputs:
    """Stops at the first newer run, so a clock that was set back never costs newer output."""
    before_index = runs = size_bytes = 0
    for index, public, length in reader.db.execute(
        f"SELECT idx, public, {_LENGTH.format('stdout')} + {_LENGTH.format('stderr')} "
        f"FROM {rows_table(reader.db)} AS stored CROSS JOIN events USING (idx) ORDER BY stored.idx"
    ):
        if decode_public(public).at_ms >= before_ms:
            break
        before_index, runs, size_bytes = index + 1, runs + 1, size_bytes + length
    return OldOutputs(before_index, runs, size_bytes)


def prune(transaction: Transaction, before_index: int, by: Caller) -> None:
    pruned = OutputsPruned(before_index=before_index)
    transaction.extend(LEDGER_STREAM, [(pruned, Act(actor=by.actor))])
    transaction.delete_outputs(before_index)


def prune_older(transaction: Transaction, keep_ms: int, by: Caller) -> None:
    reader, before_ms = transaction.read(), transaction.now_ms - keep_ms
    if outputs_before(reader, before_ms - round(keep_ms * _MARGIN)).runs:
        prune(transaction, outputs_before(reader, before_ms).before_index, by)
