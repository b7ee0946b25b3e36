"""One run's connections, as the ledger sees them: held for a person, and recorded before use."""

from typing import TYPE_CHECKING

import anyio

from ledger.engine import grants
from ledger.engine.services import Services
from ledger.errors import Refusal
from ledger.format import events as e
from ledger.format.bodies import Destination, Endpoint, Question
from ledger.format.vocabulary import ConnectionResult
from ledger.ids import new_id
from ledger.network.hosts import Target
from ledger.network.traffic import MAX_DESTINATIONS, Traffic
from ledger.plan.actions import Action, Ask, Connect, Expire
from ledger.plan.plan_events import Story
from ledger.sandbox.job import Job
from ledger.store.transaction import Transaction
from ledger.store.watch import Watch

if TYPE_CHECKING:
    from ledger.network.private_network import PrivateNetwork


class RunConnections:
    """A `Gate`. An answer holds for that host and port until the run ends."""

    def __init__(self, services: Services, plan_id: str, job: Job, *, has_network: bool) -> None:
        self._services = services
        self._plan_id = plan_id
        self._job = job
        self._traffic = Traffic(self if has_network else None, job.leader, self._warn)
        self._network: PrivateNetwork | None = None
        self._warnings: dict[str, str] = {}
        self._recorded: set[Endpoint] = set()
        self._grant_ids: dict[Target, str] = {}
        self._appending = anyio.Lock()

    @property
    def _watch(self) -> Watch:
        """The supervisor keeps one for as long as the run lasts."""
        return self._services.watcher.watches[self._plan_id]

    async def attach(self) -> None:
        self._network = await self._services.network.started()
        if self._network:
            self._network.attach(self._traffic)

    def destinations(self) -> tuple[Destination, ...]:
        return self._traffic.destinations()

    async def detach(self) -> None:
        if self._network:
            await self._network.detach(self._traffic)

    def notes(self) -> dict[str, str]:
        """What the caller should know so far, by built-in code."""
        notes = self._traffic.notes(str(self._services.settings.policy_file))
        if "connection_denied" in notes:
            notes["connection_denied"] += _reasons_given(self._watch.story)
        return self._warnings | notes

    async def ask(self, target: Target) -> ConnectionResult:
        services, subject = self._services, str(target)
        while True:
            story, now_ms = self._watch.story, services.clock()
            result = _answer_in(story, subject)
            if result in ("connected", "denied"):
                return result
            # A server whose question expired may run on for hours, so a later grant still counts.
            if grant := grants.for_connection(services.reader, services.settings, subject, now_ms):
                self._grant_ids[target] = grant.stream
                return "connected"
            if result or story.plan.status not in ("running", "paused"):
                return "unanswered"
            if story.plan.question and not story.plan.is_overdue(now_ms):
                # The wall clock jumps when a laptop sleeps, so never trust it for long.
                await self._watch.changed(
                    min(1000, story.plan.question.expires_at_ms - now_ms) / 1000
                )
                continue
            async with self._appending:
                if self._watch.story is story:
                    await self._act(Expire() if story.plan.question else self._question(subject))

    async def record(self, endpoint: Endpoint) -> None:
        if endpoint in self._recorded:
            return
        async with self._appending:
            if endpoint in self._recorded:
                return
            if len(self._recorded) >= MAX_DESTINATIONS:
                raise Refusal("too_large", f"A run may reach {MAX_DESTINATIONS} hosts at most.")
            grant_id = self._grant_ids.get(Target(endpoint.host, endpoint.port))
            await self._act(Connect(endpoint, grant_id))
            self._recorded.add(endpoint)

    def _question(self, subject: str) -> Ask:
        settings = self._services.settings
        return Ask(
            about="connection",
            question=Question(subject=subject),
            approval_id=new_id(),
            timeout_ms=round(settings.approval_timeout * 1000),
            channels=settings.approval_channels,
        )

    async def _act(self, action: Action) -> None:
        watch, store = self._watch, self._services.store
        # A client may give up meanwhile, but those who wait must still learn of the commit.
        with anyio.CancelScope(shield=True):
            watch.update(story := await store.transact(Transaction.act, self._plan_id, action))
        self._services.notifier.tell(story)

    def _warn(self, code: str, text: str) -> None:
        """A server runs for hours, so its caller hears of this at once, and not only at the end."""
        if self._warnings.get(code) != text:
            self._warnings[code] = text
            self._job.emit("stderr", f"term-mcp: {text}\n".encode())


def _answer_in(story: Story, subject: str) -> ConnectionResult | None:
    approval_id = None
    for event in story.events:
        match event.public:
            case e.QuestionAsked(about="connection") as asked:
                question = story.private(asked)
                if question and question.subject == subject:
                    approval_id = asked.approval_id
            case e.QuestionAnswered() as answer if answer.approval_id == approval_id:
                return "connected" if answer.approved else "denied"
            case e.QuestionExpired() as expiry if expiry.approval_id == approval_id:
                return "unanswered"
    return None


def _reasons_given(story: Story) -> str:
    """For denying connections. An interactive run may also have had inputs denied."""
    publics = (event.public for event in story.events)
    answers = (each for each in publics if isinstance(each, e.QuestionAnswered))
    acts = (
        story.private(answer)
        for answer in answers
        if (asked := story.question(answer.approval_id)) and asked.about == "connection"
    )
    return "".join(f" Reason: {act.reason}" for act in acts if act and act.reason)
