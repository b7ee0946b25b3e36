"""Remembered approvals: of one command, of a prefix, or of a connection.

A grant's id is a keyed digest of the terms that it covers, so a plan finds its grant by folding
one stream, and the id tells a stranger nothing about the command. A grant's own events hold no
text: they point at the plan that was approved, so erasing that plan leaves none behind.

The ids are part of the stored format: a later release finds a grant only if it makes the same one.
Each is the first 16 bytes, as a UUID, of HMAC-SHA256 under the receipt key over `grant`, a newline
and the terms. Those are the stored values in `command_id`, `prefix_id` or `_connection_id`, as a
JSON array with no spaces and non-ASCII unescaped. A prefix's words are in their usual spelling,
such as `pytest` for `python -m pytest`, and `cat >` for heredoc edits.
"""

import hmac
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ledger.config.settings import Settings
from ledger.consent import prefixes
from ledger.consent.prefixes import Prefix
from ledger.errors import BadInput, NotFound, Refusal
from ledger.format import events as e
from ledger.format.bodies import Act, Draft, Forecast, Ruling, Stage
from ledger.format.codec import Event, decode_private, map_text
from ledger.ids import id_from
from ledger.plan.actions import Approve, Caller, Cancel, Propose, Remembered
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.store.home import read_key
from ledger.store.reader import Reader
from ledger.store.transaction import Transaction
from ledger.text import storable

if TYPE_CHECKING:
    from ledger.policy.verdict import VerdictRules

MAX_REMEMBERED_DAYS = 366
# How long an answer of one key is remembered.
ONE_KEY_MS = 3_600_000
# These stages say how a line runs. A grant is bound to that, so it need not cover them.
_MANNER_RULES = ("run.background", "run.interactive")


class _Terms(Struct, frozen=True):
    """One version of a plan in its stored form, and the ids of the grants that could cover it."""

    key: bytes
    terms: e.PlanDrafted
    draft: Draft
    ruling: Ruling
    forecast: Forecast

    def command_id(self) -> str:
        """The command's text covers its pipes and redirections."""
        terms, draft = self.terms, self.draft
        covered: tuple[object, ...] = (
            (terms.mode, terms.sandbox, terms.allow_network),
            (draft.command, draft.stdin, draft.cwd, draft.workspace, draft.literal_globs),
            (draft.timeout_ms, draft.max_output_bytes),
            [(stage.program, stage.argv, stage.paths) for stage in self.ruling.stages],
        )
        if terms.network_limit:
            covered += (terms.network_limit, draft.allowed_hosts)
        if draft.background or draft.interactive:
            covered += (draft.background, draft.interactive)
        return _keyed_id(self.key, covered)

    def prefix_id(self, prefix: Prefix) -> str:
        terms, draft = self.terms, self.draft
        # A plan lists the hosts only where a stage of these classes gives it the network.
        hosts = draft.allowed_hosts if prefix.kind in ("project", "network") else ()
        covered = (
            ("prefix", draft.workspace, prefix.words, prefix.kind),
            (terms.mode, terms.sandbox, terms.allow_network, terms.network_limit, hosts),
            (draft.background, draft.interactive),
        )
        return _keyed_id(self.key, covered)

    def prefixes_of(self, position: int) -> Iterator[Prefix]:
        stages, edits = self.ruling.stages, self.forecast.edits
        return prefixes.prefixes_of(stages, position, self.draft.workspace, edits)


def _terms_of(key: bytes, story: Story) -> _Terms | None:
    """None once the plan is erased."""
    terms = story.plan.terms
    draft, ruling = story.private(terms), story.private(story.plan.decision)
    forecast = story.private(story.plan.request) or Forecast()
    return _Terms(key, terms, draft, ruling, forecast) if terms and draft and ruling else None


def _connection_id(key: bytes, workspace: str, connection: str) -> str:
    return _keyed_id(key, ("connection", workspace, connection))


def _keyed_id(key: bytes, covered: object) -> str:
    return id_from(hmac.digest(key, b"grant\n" + msgspec.json.encode(covered), "sha256"))


def standing(events: list[Event]) -> Remembered | None:
    """The fold of a grant's stream: the grant and its giver, unless it was revoked."""
    events = [event for event in events if not e.only_annotates(event.public)]
    if not events or any(isinstance(event.public, e.Unknown) for event in events):
        return None
    last = events[-1]
    if isinstance(last.public, e.GrantEvent) and last.private is not None:
        return last.public, decode_private(last.public, last.private).actor
    return None


def _holds(grant: e.GrantEvent, now_ms: int, channels: Collection[str]) -> bool:
    return now_ms < grant.expires_at_ms and grant.channel in channels


def prefix_of(grant: e.PrefixGranted, story: Story) -> Prefix | None:
    """`story` is the approved plan as it stood then. None once that is erased."""
    terms = _terms_of(b"", story)
    found = terms.prefixes_of(grant.stage) if terms else ()
    return next((prefix for prefix in found if prefix.length == grant.words), None)


def find(
    transaction: Transaction, propose: Propose, rules: "VerdictRules"
) -> tuple[Remembered, ...]:
    """The grants that together approve a plan: one for its command, or one for each stage."""
    if propose.draft.redacted:
        return ()
    reader, forecast = transaction.read(), propose.forecast
    draft, ruling = map_text(propose.draft, storable), map_text(propose.ruling, storable)
    terms = _Terms(read_key(reader.home.receipt_key), propose.terms, draft, ruling, forecast)

    def in_force(name: str) -> Remembered | None:
        found = standing(reader.stream(name))
        is_valid = found and _holds(found[0], transaction.now_ms, propose.channels)
        return found if is_valid else None

    def covers(grant: e.GrantEvent) -> bool:
        # Release 0.1.0 can erase the plan without knowing to revoke its prefix.
        approved = _terms_of(b"", reader.story(grant.plan_id).before(grant.index))
        # What was approved as something that can be undone covers nothing that cannot.
        if approved is None or (approved.forecast.saves_files and not forecast.saves_files):
            return False
        if "long_running" not in propose.decision.codes:
            return True
        return not approved.draft.timeout_ms or 0 < draft.timeout_ms <= approved.draft.timeout_ms

    if (exact := in_force(terms.command_id())) and covers(exact[0]):
        return (exact,)
    if not prefixes.stays_in(draft.workspace, draft.cwd, ruling.stages):
        return ()
    stages, used = ruling.stages, dict[str, Remembered]()
    for position in (at for at in forecast.asking if stages[at].rule not in _MANNER_RULES):
        if not prefixes.can_be_covered(draft.command, stages, position):
            return ()
        fitting = (p for p in terms.prefixes_of(position) if _heeds(rules, stages[position], p))
        found = filter(None, (in_force(terms.prefix_id(prefix)) for prefix in fitting))
        if (grant := next((each for each in found if covers(each[0])), None)) is None:
            return ()
        used[grant[0].stream] = grant
    return tuple(used.values())


def _heeds(rules: "VerdictRules", stage: Stage, prefix: Prefix) -> bool:
    """A rule that asks about `git push --force` is not answered by a grant for `git push`."""
    matching = [rule for rule in rules.operator_policy.rules if rule.matches(stage.argv)]
    # A glob could find a file with the name of a flag.
    _, _, possible = rules.decide(stage.kind, replace(stage, computed=stage.patterns))
    restricting = (rule for rule in (*matching, possible) if rule and rule.action != "allow")
    return all(rule.matches(stage.argv[: prefix.length]) for rule in restricting)


def for_connection(
    reader: Reader, settings: Settings, connection: str, now_ms: int
) -> e.GrantEvent | None:
    """The grant in force that lets this workspace's commands connect to a host and port."""
    key, workspace = read_key(reader.home.receipt_key), storable(str(settings.workspace_root))
    found = standing(reader.stream(_connection_id(key, workspace, connection)))
    return found[0] if found and _holds(found[0], now_ms, settings.approval_channels) else None


def revocation(transaction: Transaction, plan: Plan) -> Cancel | None:
    """What ends a plan whose grant was revoked after it was approved and before it started."""
    if (approval := plan.approval) is None:
        return None
    for name in approval.grant_ids:
        for event in transaction.read().stream(name, approval.index):
            if isinstance(event.public, e.GrantRevoked) and event.private is not None:
                by = Caller(event.public.channel, decode_private(event.public, event.private).actor)
                return Cancel(by, "The remembered approval was revoked.")
    return None


def approve(
    transaction: Transaction, plan_id: str, command: Approve, remember_ms: int | None = None
) -> Story:
    """Approve one version of a plan or a run's question and, with `remember_ms`, its like."""
    story = transaction.story(plan_id)
    if command.prefixes and not remember_ms:
        raise BadInput("A prefix needs a time, as in --remember 1h. Nothing was approved.")
    # A Problem does not undo a transaction, so whatever can raise one comes before the events.
    granted = _grants_for(transaction, story, command, remember_ms) if remember_ms else {}
    story = transaction.apply(story, command)
    for name, grant in granted.items():
        seq = len(transaction.read().stream(name))
        transaction.append(name, seq, [(grant, Act(actor=command.by.actor))])
    return story


def _grants_for(
    transaction: Transaction, story: Story, command: Approve, remember_ms: int
) -> dict[str, e.GrantEvent]:
    if remember_ms > MAX_REMEMBERED_DAYS * 86_400_000:
        raise BadInput(
            f"An approval can be remembered for up to {MAX_REMEMBERED_DAYS} days. Nothing was "
            "approved. To allow a command for good, add a rule to policy.toml."
        )
    terms = _terms_of(read_key(transaction.read().home.receipt_key), story)
    if terms is None:
        return {}
    question, draft = story.private(story.question(command.approval_id)), terms.draft
    if question and question.input:
        raise _cannot_remember("What an input does depends on all that came before it")
    if question and command.prefixes:
        raise _cannot_remember("This asks for a connection, which has no prefix")
    if draft.redacted and not question:
        raise _cannot_remember(
            f"Plan {story.plan.id} holds a redacted secret, so a later one cannot be shown to be "
            "the same"
        )
    common: dict[str, Any] = {
        "plan_id": story.plan.id,
        "channel": command.by.channel,
        "expires_at_ms": transaction.now_ms + remember_ms,
    }
    if question:
        name = _connection_id(terms.key, draft.workspace, question.subject)
        return {name: e.ConnectionGranted(**common, approval_id=command.approval_id)}
    if not command.prefixes:
        return {terms.command_id(): e.GrantCreated(**common)}
    line = terms.ruling.stages, draft.workspace, terms.forecast.edits
    chosen = (prefixes.chosen(storable(text), *line) for text in command.prefixes)
    return {
        terms.prefix_id(prefix): e.PrefixGranted(**common, stage=prefix.stage, words=prefix.length)
        for prefix in chosen
    }


def _cannot_remember(cause: str) -> Refusal:
    message = f"{cause}. Nothing was approved. Approve it without remembering."
    return Refusal("cannot_remember", message)


def made_from(transaction: Transaction, story: Story) -> tuple[str, ...]:
    """The grants in force that were made by approving any version or question of this plan."""
    reader, names = transaction.read(), list[str]()
    for public in (event.public for event in story.events):
        # An input is never remembered, and a run may have asked about thousands.
        is_about_connection = isinstance(public, e.QuestionAsked) and public.about == "connection"
        if not (is_about_connection or isinstance(public, e.ApprovalGranted)):
            continue
        if (
            terms := _terms_of(read_key(reader.home.receipt_key), story.before(public.index))
        ) is None:
            continue
        if isinstance(public, e.ApprovalGranted):
            positions = range(len(terms.ruling.stages))
            names.append(terms.command_id())
            names += (terms.prefix_id(p) for at in positions for p in terms.prefixes_of(at))
        elif question := story.private(public):
            names.append(_connection_id(terms.key, terms.draft.workspace, question.subject))
    found = filter(None, (standing(reader.stream(name)) for name in dict.fromkeys(names)))
    return tuple(
        grant.stream
        for grant, _ in found
        if grant.plan_id == story.plan.id and grant.expires_at_ms > transaction.now_ms
    )


def revoke(transaction: Transaction, name: str, by: Caller) -> None:
    events = transaction.read().stream(name)
    if standing(events) is None:
        raise NotFound(f"No grant {name[:80]} is in force. `term-mcp grants` lists those that are.")
    revoked = e.GrantRevoked(channel=by.channel)
    transaction.append(name, len(events), [(revoked, Act(actor=by.actor))])
