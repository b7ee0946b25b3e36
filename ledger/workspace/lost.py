"""Tells a command that only reads whether it must first record what a dead process left."""

import os
from contextlib import suppress

from ledger.errors import Problem
from ledger.format.events import RunFinished, RunLost
from ledger.store.home import Home
from ledger.store.reader import reading
from ledger.workspace.batches import Batches, recorded_event
from ledger.workspace.store import NotSaved, find_workspace, saved_files


def has_lost_changes(home: Home, root: str) -> bool:
    """Whether the ledger lacks changes there that no process is about to record."""
    if not (home.saved_files.exists() and os.access(home.path, os.W_OK) and os.path.isdir(root)):
        return False
    # The ledger can still be read beside a damaged store, which the next write reports.
    with suppress(NotSaved), saved_files(home) as store, reading(home.path) as reader:
        for batch in Batches(store.db, find_workspace(store, root)).unrecorded():
            cause, events = batch.cause, reader.stream(batch.cause.stream)
            is_in_hand = home.is_alive(cause.owner) if cause.owner else batch.is_open
            # On a full disk, a run can end without its manifest while its owner lives on.
            has_ended = any(isinstance(event.public, RunFinished | RunLost) for event in events)
            if (has_ended or not is_in_hand) and not recorded_event(events):
                return True
    return False


def left_out(problem: Problem) -> str:
    """What to say where they could not be recorded."""
    return f"Some changes are not on record yet, and are left out: {problem}"
