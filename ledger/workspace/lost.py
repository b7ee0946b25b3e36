"""Tells a command that only reads whether it must first record what a dead process left."""

import os
from contextlib import suppress

from ledger.store.home import Home
from ledger.store.reader import reading
from ledger.workspace.batches import Batches, recorded_event
from ledger.workspace.store import NotSaved, find_workspace, saved_files


def has_lost_changes(home: Home, root: str) -> bool:
    """Whether a process died before the ledger had all that it noticed, or would have, there."""
    if not (home.saved_files.exists() and os.access(home.path, os.W_OK) and os.path.isdir(root)):
        return False
    # The ledger can still be read beside a damaged store, which the next write reports.
    with suppress(NotSaved), saved_files(home) as store, reading(home.path) as reader:
        for batch in Batches(store.db, find_workspace(store, root)).unrecorded():
            cause = batch.cause
            is_in_hand = home.is_alive(cause.owner) if cause.owner else batch.is_open
            if not (is_in_hand or recorded_event(reader.stream(cause.stream))):
                return True
    return False
