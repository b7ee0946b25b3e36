"""The event types of format 1, by their public bodies.

A public body holds no free text. Tags are permanent: a change of meaning takes a new tag.
`Public[X]` says that the event's private body is an X.
`ledger.plan.streams` says how to add a type.
"""

from typing import Any, ClassVar, Generic, Literal, TypeVar

from msgspec import Struct

from ledger.format.bodies import (
    Act,
    Draft,
    Endpoint,
    Forecast,
    Input,
    Intent,
    Outcome,
    Private,
    Question,
    Ruling,
    SessionPlace,
    SettingsInForce,
)
from ledger.format.manifest import Manifest
from ledger.format.vocabulary import (
    ApprovalChannel,
    Channel,
    Kind,
    Mode,
    NetworkLimit,
    QuestionTopic,
    Risk,
    SandboxBackend,
    SandboxLevel,
    Verdict,
)

# Names the hashing, the envelope and the tables. New types and features do not raise it.
FORMAT = 1
# The features that this release knows. An event names one in `requires` when a reader that ignored
# some field of it would go wrong, as with a field that restricts a plan.
FEATURES: frozenset[str] = frozenset({"background", "grants", "hosts", "interactive", "undo"})
# The stream of events about the ledger itself. Every other stream is named by a UUID.
LEDGER_STREAM = "ledger"

Body = TypeVar("Body", bound=Private)
RunStatus = Literal["succeeded", "failed", "cancelled", "timed_out"]


class Public(
    Struct, Generic[Body], frozen=True, kw_only=True, omit_defaults=True, gc=False, tag_field="type"
):
    """The envelope. All but `requires` is filled in when the event is appended."""

    # Set by a type on which no decision and no receipt depends.
    is_annotation: ClassVar[bool] = False

    index: int = -1
    at_ms: int = -1
    stream: str = ""
    seq: int = -1
    private: str = ""
    requires: tuple[str, ...] = ()
    annotation: bool = False


class LedgerCreated(Public[Private], frozen=True, kw_only=True, tag="ledger.created.v1"):
    format: int
    key: str
    # The origin, size and root of the ledger that was archived to make way for this one.
    previous: tuple[str, int, str] | None = None


class OutputsPruned(Public[Act], frozen=True, kw_only=True, tag="outputs.pruned.v1"):
    """The output of every outcome below `before_index` was deleted."""

    before_index: int


class FilesExpired(Public[Act], frozen=True, kw_only=True, tag="files.expired.v1"):
    """The saved contents of every manifest below `before_index` may have been deleted."""

    before_index: int


class FeaturesRequired(Public[Private], frozen=True, kw_only=True, tag="features.required.v1"):
    """In the ledger's stream: whoever writes the ledger must know the features in `requires`.

    In a plan it stops release 0.1.0, which ignores `requires` but not an unknown type.
    """


class SettingsRecorded(
    Public[SettingsInForce], frozen=True, kw_only=True, tag="settings.recorded.v1"
):
    """Opens the stream of one engine. Decisions and starts cite that stream."""

    release: str
    mode: Mode
    allow_network: bool
    sandbox: SandboxLevel
    # The hex digest of its text, if one was in force.
    administrator_policy: str = ""


class SessionOpened(Public[SessionPlace], frozen=True, kw_only=True, tag="session.opened.v1"):
    channel: Channel


class ReceiptRead(Public[Act], frozen=True, kw_only=True, tag="receipt.read.v1"):
    plan_id: str


class GrantCreated(Public[Act], frozen=True, kw_only=True, tag="grant.created.v1"):
    plan_id: str
    channel: Channel
    expires_at_ms: int


class PrefixGranted(Public[Act], frozen=True, kw_only=True, tag="grant.prefix_granted.v1"):
    """Remembers the first `words` words of a stage of the version that was just approved.

    It has a tag of its own, since release 0.1.0 would list it as a grant for that one command.
    """

    plan_id: str
    channel: Channel
    expires_at_ms: int
    stage: int
    words: int


class ConnectionGranted(Public[Act], frozen=True, kw_only=True, tag="grant.connection_granted.v1"):
    """Remembers the answer to a question of the plan's run. It approves no plan."""

    plan_id: str
    channel: Channel
    expires_at_ms: int
    approval_id: str


class GrantRevoked(Public[Act], frozen=True, kw_only=True, tag="grant.revoked.v1"):
    channel: Channel


class IntentStated(Public[Intent], frozen=True, kw_only=True, tag="intent.stated.v1"):
    session_id: str
    channel: Channel


class PlanDrafted(Public[Draft], frozen=True, kw_only=True, tag="plan.drafted.v1"):
    version: int
    mode: Mode
    sandbox: SandboxLevel
    allow_network: bool = False
    # A plan that gets a limited network requires the feature `hosts`.
    network_limit: NetworkLimit | None = None


class PolicyDecided(Public[Ruling], frozen=True, kw_only=True, tag="policy.decided.v1"):
    verdict: Verdict
    kind: Kind
    risk: Risk
    codes: tuple[str, ...]
    engine: str
    writes: bool = False
    network: bool = False


class ApprovalRequested(Public[Forecast], frozen=True, kw_only=True, tag="approval.requested.v1"):
    approval_id: str
    expires_at_ms: int
    channels: tuple[ApprovalChannel, ...]


class ApprovalGranted(Public[Act], frozen=True, kw_only=True, tag="approval.granted.v1"):
    approval_id: str
    channel: Channel
    expires_at_ms: int
    grant_id: str | None = None
    # The grants for its other stages. With any, it requires the feature `grants`.
    other_grant_ids: tuple[str, ...] = ()

    @property
    def grant_ids(self) -> tuple[str, ...]:
        return (self.grant_id, *self.other_grant_ids) if self.grant_id is not None else ()


class PlanPreviewed(Public[Act], frozen=True, kw_only=True, tag="plan.previewed.v1"):
    """On disk before a person runs a pending version over a throwaway copy."""

    is_annotation = True

    approval_id: str
    channel: Channel


class ApprovalDenied(Public[Act], frozen=True, kw_only=True, tag="approval.denied.v1"):
    approval_id: str
    channel: Channel


class ApprovalUnanswered(Public[Act], frozen=True, kw_only=True, tag="approval.unanswered.v1"):
    """A host closed its form without a person's yes or no. The request still stands."""

    approval_id: str
    channel: Channel
    action: Literal["decline", "cancel", "empty"]


class ApprovalExpired(Public[Private], frozen=True, kw_only=True, tag="approval.expired.v1"):
    approval_id: str


class ApprovalVoided(Public[Act], frozen=True, kw_only=True, tag="approval.voided.v1"):
    approval_id: str
    channel: Channel


class PlanCancelled(Public[Act], frozen=True, kw_only=True, tag="plan.cancelled.v1"):
    """Withdrawn before it started."""

    channel: Channel


class RunStarted(Public[Act], frozen=True, kw_only=True, tag="run.started.v1"):
    channel: Channel
    engine: str
    sandbox: SandboxLevel
    backend: SandboxBackend


class RunPaused(Public[Act], frozen=True, kw_only=True, tag="run.paused.v1"):
    channel: Channel


class RunResumed(Public[Act], frozen=True, kw_only=True, tag="run.resumed.v1"):
    channel: Channel


class RunCancelRequested(Public[Act], frozen=True, kw_only=True, tag="run.cancel_requested.v1"):
    channel: Channel


class QuestionAsked(Public[Question], frozen=True, kw_only=True, tag="question.asked.v1"):
    """A run that is under way needs a person's approval for something. It asks one at a time."""

    approval_id: str
    expires_at_ms: int
    channels: tuple[ApprovalChannel, ...]
    about: QuestionTopic


class QuestionAnswered(Public[Act], frozen=True, kw_only=True, tag="question.answered.v1"):
    approval_id: str
    channel: Channel
    approved: bool


class QuestionExpired(Public[Private], frozen=True, kw_only=True, tag="question.expired.v1"):
    approval_id: str


class InputGiven(Public[Input], frozen=True, kw_only=True, tag="input.given.v1"):
    """Typed into a run that needed no approval. Any other run takes input only as a question."""

    input_id: str
    channel: Channel


class ConnectionAllowed(Public[Endpoint], frozen=True, kw_only=True, tag="connection.allowed.v1"):
    """On disk before a run first connects to a host and port, so that a lost run has it too."""

    is_annotation = True

    # The remembered approval that allowed it.
    grant_id: str | None = None


class FilesChanged(Public[Manifest], frozen=True, kw_only=True, tag="files.changed.v1"):
    """What changed while a run ran. It comes just before the outcome, or after `run.lost`."""

    is_annotation = True

    # How many files changed: git's own, those in rebuilt folders, and as `source` all others.
    source: int = 0
    git: int = 0
    rebuilt: int = 0


class ChangeObserved(Public[Manifest], frozen=True, kw_only=True, tag="change.observed.v1"):
    """An edit that a host reported, or what changed while nothing ran. It opens a stream."""

    cause: Literal["edit", "outside"]
    source: int = 0
    git: int = 0
    rebuilt: int = 0
    session_id: str = ""
    # An outside change is noticed later than it is made. The files' own times say when that was.
    changed_at_ms: int = 0

    @property
    def happened_at_ms(self) -> int:
        return min(self.changed_at_ms or self.at_ms, self.at_ms)


class RunFinished(Public[Outcome], frozen=True, kw_only=True, tag="run.finished.v1"):
    status: RunStatus
    exit_code: int | None
    duration_ms: int
    signal: int | None = None
    truncated: bool = False
    codes: tuple[str, ...] = ()
    # None where the run could not write.
    files_changed: int | None = None
    # Those of them that are neither git's own nor in a rebuilt folder. None under 0.1.0.
    source_changed: int | None = None
    # Sums over the outcome's destinations.
    connections: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0


class RunLost(Public[Private], frozen=True, kw_only=True, tag="run.lost.v1"):
    """The run's owner died, or could not record the outcome."""


class PlanErased(Public[Act], frozen=True, kw_only=True, tag="plan.erased.v1"):
    """The private bodies at `indexes`, and the plan's output, were deleted."""

    indexes: tuple[int, ...]
    channel: Channel


class Unknown(Public[Private], frozen=True, kw_only=True, tag="unknown"):
    """An event of a later release: its type, a word or a required feature is new to this one.

    Never stored under this tag.
    """

    name: str
    # What it lists, if it is an erasure.
    indexes: tuple[int, ...] = ()


# An event that puts a grant in force.
GrantEvent = GrantCreated | PrefixGranted | ConnectionGranted
# An event whose private body is a manifest.
ChangeEvent = FilesChanged | ChangeObserved
# An event before it is appended.
Entry = tuple[Public[Any], Private]


def only_annotates(public: Public[Any]) -> bool:
    """A type that this release knows keeps its own rules, whatever its envelope says."""
    return public.annotation if isinstance(public, Unknown) else public.is_annotation
