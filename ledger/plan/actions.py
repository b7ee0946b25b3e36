"""What can be asked of a plan. `ledger.plan.lifecycle.decide` answers with events or a refusal."""

from typing import Literal

from msgspec import Struct

from ledger.format.bodies import Draft, Endpoint, Forecast, Input, Intent, Outcome, Question, Ruling
from ledger.format.events import FilesChanged, GrantEvent, PlanDrafted, PolicyDecided, RunFinished
from ledger.format.manifest import Manifest
from ledger.format.output import Output
from ledger.format.vocabulary import (
    ApprovalChannel,
    Channel,
    QuestionTopic,
    SandboxBackend,
    SandboxLevel,
)

# A grant, and who gave it.
Remembered = tuple[GrantEvent, str]


class Caller(Struct, frozen=True):
    channel: Channel
    # As the caller names itself: the ledger proves the channel, not the person.
    actor: str


class Propose(Struct, frozen=True, kw_only=True):
    """A new plan, or a new version of one that has not started."""

    by: Caller
    session_id: str
    intent: Intent
    # Its `version` is set by the lifecycle.
    terms: PlanDrafted
    draft: Draft
    decision: PolicyDecided
    ruling: Ruling
    # Used only if the verdict is to ask.
    approval_id: str
    approval_timeout_ms: int
    channels: tuple[ApprovalChannel, ...]
    forecast: Forecast = Forecast()
    # The grants in force that together cover it.
    remembered: tuple[Remembered, ...] = ()


class Approve(Struct, frozen=True):
    by: Caller
    approval_id: str
    # Where the approval is remembered: the first words to remember in place of the whole command.
    prefixes: tuple[str, ...] = ()


class Preview(Struct, frozen=True):
    by: Caller
    approval_id: str


class Deny(Struct, frozen=True):
    by: Caller
    approval_id: str
    reason: str = ""


class LeaveUnanswered(Struct, frozen=True):
    by: Caller
    approval_id: str
    action: Literal["decline", "cancel", "empty"]


class Expire(Struct, frozen=True):
    """Close a request, an unused approval or a question that is overdue; otherwise do nothing."""


class Start(Struct, frozen=True, kw_only=True):
    by: Caller
    version: int
    engine: str
    sandbox: SandboxLevel
    backend: SandboxBackend


class Pause(Struct, frozen=True):
    by: Caller


class Resume(Struct, frozen=True):
    by: Caller
    # Set for an agent, which must not undo a person's pause.
    only_own_pause: bool = False


class Cancel(Struct, frozen=True):
    by: Caller
    reason: str = ""


class Ask(Struct, frozen=True, kw_only=True):
    """Put a run's question to a person. Approve, Deny, LeaveUnanswered and Expire apply to it."""

    about: QuestionTopic
    question: Question
    approval_id: str
    timeout_ms: int
    channels: tuple[ApprovalChannel, ...]


class GiveInput(Struct, frozen=True):
    channel: Channel
    input_id: str
    input: Input


class Connect(Struct, frozen=True):
    endpoint: Endpoint
    grant_id: str | None = None


class RecordChanges(Struct, frozen=True):
    event: FilesChanged
    manifest: Manifest


class Finish(Struct, frozen=True, kw_only=True):
    engine: str
    summary: RunFinished
    outcome: Outcome
    output: Output


class Lose(Struct, frozen=True):
    """Close a run whose owner will never record its outcome."""


class Erase(Struct, frozen=True):
    by: Caller
    indexes: tuple[int, ...]


Action = (
    Propose
    | Approve
    | Preview
    | Deny
    | LeaveUnanswered
    | Expire
    | Start
    | Pause
    | Resume
    | Cancel
    | Ask
    | GiveInput
    | Connect
    | RecordChanges
    | Finish
    | Lose
    | Erase
)
