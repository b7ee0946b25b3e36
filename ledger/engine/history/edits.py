"""Edits that a host makes with its own tools, and reports before and after.

An edit is the host's word: no policy cleared it, no sandbox held it, and it has no receipt. What is
proven is each file's content when the host said it would begin, and when it said it was done.

The two reports may reach different processes, and the second never comes if a person refuses the
edit. They meet in the store of saved files, by the paths and the call that they name. An edit that
is never reported as done becomes an outside change.
"""

import os
from contextlib import closing
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ledger.clock import wall_clock_ms
from ledger.config.boundary import Boundary, nearest_root
from ledger.config.policy_file import load_operator_policy
from ledger.config.settings import Settings, check_workspace
from ledger.engine import sessions
from ledger.engine.sessions import Session
from ledger.ids import new_id
from ledger.plan.actions import Caller
from ledger.redaction.redactor import Redactor
from ledger.store.transaction import Transaction
from ledger.store.writer import Writer
from ledger.text import storable
from ledger.workspace.attribution import Cause
from ledger.workspace.batches import Batch, Batches
from ledger.workspace.layout import parents
from ledger.workspace.manifests import Record, record_all
from ledger.workspace.store import NotSaved, find_workspace
from ledger.workspace.tracker import Tracker

# How long a person may take over the host's prompt. A later change counts as an outside one.
PROMPT_MS = 30 * 60_000
# Edits that a model asked for in one turn begin within this time of each other.
_AT_ONCE_MS = 10_000


class Edit(Struct, frozen=True):
    # Both are names from our own list of hosts, so they need no redaction.
    host: str
    tool: str
    # Absolute, with no link among their folders.
    paths: tuple[str, ...]
    session: Session
    is_done: bool
    call: str = ""


def save_edit(tracker: Tracker, edit: Edit) -> list[Record]:
    """Save the edit's files as they are now. Returns what is due for the ledger. Blocks."""
    prefix = f"{tracker.root}/"
    inside = [path.removeprefix(prefix) for path in edit.paths if path.startswith(prefix)]
    due = _save(tracker, edit, inside) if inside else []
    for path in (Path(path) for path in edit.paths if not path.startswith(prefix)):
        if root := _root_for(tracker, edit, path):
            with closing(tracker.for_folder(root)) as other:
                due += _save(other, edit, [str(path.relative_to(root))])
    return due


def _root_for(tracker: Tracker, edit: Edit, path: Path) -> Path | None:
    """A file outside the workspace joins the history of its repository, or else of its folder."""
    if not edit.is_done:
        return nearest_root(path.parent) or next(filter(os.path.isdir, path.parents), None)
    # The edit may have made folders, so the nearest one may be another by now.
    with tracker.turn():
        for folder in path.parents:
            if _begun(_batches(tracker, folder), edit, [str(path.relative_to(folder))]):
                return folder
    return None


def _batches(tracker: Tracker, root: Path | str) -> Batches:
    return Batches(tracker.store.db, find_workspace(tracker.store, str(root)))


def _begun(batches: Batches, edit: Edit, paths: list[str]) -> list[Batch]:
    """The host's edits of just those paths that have not ended, oldest first."""
    wanted = ("edit", edit.host, _reach(paths))
    opened = (batch for batch in batches.unrecorded() if batch.is_open)
    return [b for b in opened if (b.cause.kind, b.cause.actor, b.cause.only) == wanted]


def _reach(paths: list[str]) -> frozenset[str]:
    """An edit may also make the folders above its files."""
    return frozenset(storable(each) for path in paths for each in (*parents(path), path))


def _save(tracker: Tracker, edit: Edit, paths: list[str]) -> list[Record]:
    with tracker.turn():
        begun = _begun(_batches(tracker, tracker.root), edit, paths)
        if edit.is_done:
            return _end(tracker, edit, paths, begun)
        # The same call comes again after a refusal. Another may be running beside this one.
        _give_up(tracker, [batch for batch in begun if batch.cause.call == edit.call])
        cause = Cause(
            stream=new_id(),
            kind="edit",
            only=_reach(paths),
            until_ms=wall_clock_ms() + PROMPT_MS,
            actor=edit.host,
            tool=edit.tool,
            session_id=edit.session.id,
            call=edit.call,
        )
        try:
            return tracker.begin(cause, paths)
        except NotSaved as failure:
            raise NotSaved(
                f"The edit was stopped, since it could not have been undone: {failure} "
                "The user can also set SAVE_FILES=false, to write without undo."
            ) from failure


def _end(tracker: Tracker, edit: Edit, paths: list[str], begun: list[Batch]) -> list[Record]:
    # A person may have changed the arguments at the host's prompt, and so the call.
    own = ([batch for batch in begun if batch.cause.call == edit.call] or begun)[-1:]
    if not own or wall_clock_ms() > own[0].cause.until_ms:
        return tracker.catch_up(paths)
    # An earlier edit may still be to come only if it began with this one and holds no change yet.
    refused = [
        batch
        for batch in begun[: begun.index(own[0])]
        if batch.cause.until_ms < own[0].cause.until_ms - _AT_ONCE_MS
        or tracker.batches().changes(batch, rebuilt=False)
    ]
    _give_up(tracker, refused)
    due = tracker.catch_up(paths) if refused else []
    ended = tracker.end(own[0].cause.stream, paths)
    return [*due, ended] if ended and (ended.manifest.files or ended.manifest.rebuilt) else due


def _give_up(tracker: Tracker, refused: list[Batch]) -> None:
    """The next scan turns their changes into outside ones."""
    for batch in refused:
        with tracker.store.transaction(durable=False):
            tracker.batches().update(batch._replace(cause=replace(batch.cause, until_ms=0)))


def record_edit(transaction: Transaction, edit: Edit, workspace: str, due: list[Record]) -> None:
    if edit.is_done:
        sessions.enter(transaction, edit.session, Caller("stdio", edit.host), workspace)
    record_all(transaction, due)


def note_edit_alone(settings: Settings, edit: Edit) -> None:
    """As `Engine.note_edit`, with no sandbox to start."""
    check_workspace(settings)
    is_secret = Boundary(settings, load_operator_policy(settings)).is_secret
    with Writer(settings.term_mcp_home) as writer:
        redactor = Redactor.for_workspace(settings, writer.home.key_texts())
        with closing(Tracker(settings, is_secret, redactor.text)) as tracker:
            if due := save_edit(tracker, edit):
                writer.transact(
                    lambda transaction: record_edit(transaction, edit, tracker.root, due)
                )
