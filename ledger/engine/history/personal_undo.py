"""What a person does with the workspace's history. It needs no server and starts no sandbox.

    recover(settings)                  # where `has_lost_changes`: records what dead processes left
    with open_undo(settings, terms) as undo:
        undo.preview()                 # changes nothing
        story = undo.run(by)           # a plan like any other, cleared in every mode

Everything here blocks, so from an event loop use a thread.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial

from ledger.config.boundary import Boundary
from ledger.config.policy_file import load_operator_policy
from ledger.config.settings import Settings, check_workspace
from ledger.engine import sessions
from ledger.engine.history.undo import (
    carry_out,
    record_ending,
    refuse_conflicts,
    undo_decision,
    undo_request,
)
from ledger.engine.proposal import proposal, settings_entry
from ledger.errors import BadInput
from ledger.format.bodies import UndoTerms
from ledger.ids import new_id
from ledger.plan.actions import Caller, Start
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.redaction.redactor import Redactor
from ledger.store.transaction import Transaction
from ledger.store.writer import Writer
from ledger.workspace.manifests import record_all
from ledger.workspace.tracker import Tracker
from ledger.workspace.undo.undo import Undo, UndoPreview

_REASON = "A person's undo is allowed in every mode."
FORCE_ADVICE = "With --force, what is there now is saved, and the undo goes on."


class _Local:
    def __init__(self, settings: Settings) -> None:
        # An undo runs no command, and a host's edit may lie in the folder that holds our own.
        if not settings.term_mcp_home.is_relative_to(settings.workspace_root):
            check_workspace(settings)
        self.settings = settings
        self.operator_policy = load_operator_policy(settings)
        is_secret = Boundary(settings, self.operator_policy).is_secret
        self.tracker = Tracker(settings, is_secret, lambda text: self.redactor.text(text))

    @cached_property
    def redactor(self) -> Redactor:
        return Redactor.for_workspace(self.settings, self.tracker.home.key_texts())


def recover(settings: Settings) -> None:
    # Opening a writer closes the runs whose owners are dead.
    with Writer(settings.term_mcp_home) as writer, closing(_Local(settings).tracker) as tracker:
        due = tracker.recover()
        writer.transact(lambda transaction: record_all(transaction, due))


class PersonalUndo:
    def __init__(self, local: _Local, terms: UndoTerms) -> None:
        self._local = local
        self._terms = terms
        self._undo = Undo(local.tracker, terms)

    def preview(self) -> UndoPreview:
        return self._undo.preview()

    def check(self, preview: UndoPreview) -> None:
        """Raises a Refusal if a file has changed since or is in use, unless the undo is forced."""
        if not self._terms.force:
            refuse_conflicts(preview, FORCE_ADVICE)

    def run(self, by: Caller) -> Story:
        local, plan_id = self._local, new_id()
        with Writer(local.settings.term_mcp_home) as writer:
            writer.transact(partial(self._start, writer.id, plan_id, by))
            ending = carry_out(
                lambda: self._undo,
                plan_id,
                writer.id,
                check=self.check,
                is_stopped=lambda: False,
                redactor=local.redactor,
                max_output_bytes=local.settings.max_output_bytes,
            )
            return writer.transact(lambda transaction: record_ending(transaction, plan_id, ending))

    def _start(self, engine: str, plan_id: str, by: Caller, transaction: Transaction) -> None:
        local, session = self._local, sessions.Session.mint()
        settings, workspace, request = local.settings, local.tracker.root, undo_request(self._terms)
        in_force = settings_entry(settings, local.operator_policy, "none", local.redactor)
        transaction.append(engine, 0, [in_force])
        sessions.enter(transaction, session, by, workspace)
        propose = proposal(
            request,
            undo_decision(request, workspace, "run", "undo_by_person", _REASON, ()),
            by=by,
            session_id=session.id,
            engine=engine,
            settings=settings,
            sandbox="none",
            redactor=local.redactor,
        )
        story = transaction.apply(Story(Plan(plan_id)), propose)
        start = Start(by=by, version=1, engine=engine, sandbox="none", backend="none")
        transaction.apply(story, start)


@contextmanager
def open_undo(settings: Settings, terms: UndoTerms) -> Iterator[PersonalUndo]:
    """`settings.workspace_root` is the workspace of the entries in `terms`."""
    if not settings.workspace_root.is_dir():
        raise BadInput(
            f"That was recorded in {settings.workspace_root}, which is gone. History goes by a "
            "folder's path, so first move the folder back, or make it again."
        )
    local = _Local(settings)
    with closing(local.tracker):
        yield PersonalUndo(local, terms)
