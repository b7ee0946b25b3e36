"""What the one path appends. Each function runs under the write lock, within one commit."""

from msgspec import Struct
from msgspec.structs import replace

from ledger.engine import grants, sessions
from ledger.engine.proposal import settings_entry
from ledger.engine.services import Services
from ledger.engine.sessions import Session
from ledger.plan.actions import Caller, Cancel, Propose, Start
from ledger.plan.lifecycle import STARTABLE, Plan
from ledger.plan.plan_events import Story
from ledger.store.transaction import Transaction

_REMEMBERED_STREAMS = 1024


class Submission(Struct, frozen=True):
    """A new plan, or a new version of one, that is not yet on record."""

    plan_id: str
    is_revision: bool
    session: Session
    propose: Propose


class Recorder:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._workspace = str(services.settings.workspace_root)
        # The streams of this engine and its sessions that are on disk, which saves looking.
        self._opened: set[str] = set()

    def propose(self, transaction: Transaction, submission: Submission) -> Story:
        """The intent, the plan, the decision and, where policy asks, the request for approval."""
        plan_id, propose = submission.plan_id, submission.propose
        self._settings_in_force(transaction)
        if submission.session.id not in self._opened:
            sessions.enter(transaction, submission.session, propose.by, self._workspace)
        if propose.decision.verdict == "ask":
            remembered = grants.find(transaction, propose, self._services.policy.rules)
            propose = replace(propose, remembered=remembered)
        story = transaction.story(plan_id) if submission.is_revision else Story(Plan(plan_id))
        return transaction.apply(story, propose)

    def start(
        self, transaction: Transaction, what: Submission | Plan, by: Caller
    ) -> tuple[Story, bool]:
        """The start, and whether it was ours to make. Another process may have been first."""
        if isinstance(what, Submission):
            story = self.propose(transaction, what)
        else:
            self._settings_in_force(transaction)
            story = transaction.story(what.id)
            if not _awaits_start(story.plan, what.version, transaction.now_ms):
                return story, False
            if revocation := grants.revocation(transaction, story.plan):
                return transaction.apply(story, revocation), False
        # An undo starts no process.
        sandbox, is_undo = self._services.sandbox, story.plan.is_undo
        start = Start(
            by=by,
            version=story.plan.version,
            engine=self._services.engine_id,
            sandbox="none" if is_undo else sandbox.level,
            backend="none" if is_undo else sandbox.backend,
        )
        return transaction.apply(story, start), True

    def note_committed(self, submission: Submission) -> None:
        if len(self._opened) >= _REMEMBERED_STREAMS:
            self._opened.clear()
        self._opened |= {self._services.engine_id, submission.session.id}

    def _settings_in_force(self, transaction: Transaction) -> None:
        """Recorded with the first plan, so a server that is never called leaves no event."""
        services, settings = self._services, self._services.settings
        name = services.engine_id
        if name in self._opened or transaction.read().stream(name, limit=1):
            return
        entry = settings_entry(
            settings, services.operator_policy, services.sandbox.level, services.redactor
        )
        transaction.append(name, 0, [entry])


def close_stale(transaction: Transaction, plan: Plan, cancel: Cancel) -> Story:
    """Cancel this version of a plan, unless it has been revised or started meanwhile."""
    story = transaction.story(plan.id)
    is_unchanged = _awaits_start(story.plan, plan.version, transaction.now_ms)
    return transaction.apply(story, cancel) if is_unchanged else story


def _awaits_start(plan: Plan, version: int, now_ms: int) -> bool:
    return plan.status in STARTABLE and plan.version == version and not plan.is_overdue(now_ms)
