"""Remembered approvals.

A grant's id is a keyed digest of the terms that it covers, so a plan finds its grant by folding
one stream, and the id tells a stranger nothing about the command.
"""

import hmac

import msgspec

from ledger.config.settings import Settings
from ledger.errors import BadInput, NotFound, Refusal
from ledger.format.bodies import Act, Draft, Ruling
from ledger.format.codec import Event, decode_private, map_text
from ledger.format.events import GrantCreated, GrantRevoked, PlanDrafted, Unknown, only_annotates
from ledger.ids import id_from
from ledger.plan.actions import Approve, Caller, Cancel
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.store.home import read_key
from ledger.store.reader import Reader
from ledger.store.transaction import Transaction
from ledger.text import storable

MAX_REMEMBERED_DAYS = 366


def grant_id(key: bytes, terms: PlanDrafted, draft: Draft, ruling: Ruling) -> str:
    """`draft` and `ruling` are in their stored form. The command covers pipes and redirects."""
    covered: tuple[object, ...] = (
        (terms.mode, terms.sandbox, terms.allow_network),
        (draft.command, draft.stdin, draft.cwd, draft.workspace, draft.literal_globs),
        (draft.timeout_ms, draft.max_output_bytes),
        [(stage.program, stage.argv, stage.paths) for stage in ruling.stages],
    )
    if terms.network_limit:
        covered += (terms.network_limit, draft.allowed_hosts)
    if draft.background or draft.interactive:
        covered += (draft.background, draft.interactive)
    return _keyed_id(key, covered)


def _connection_grant_id(key: bytes, workspace: str, connection: str) -> str:
    return _keyed_id(key, ("connection", workspace, connection))


def _keyed_id(key: bytes, covered: object) -> str:
    return id_from(hmac.digest(key, b"grant\n" + msgspec.json.encode(covered), "sha256"))


def standing(events: list[Event]) -> tuple[GrantCreated, str] | None:
    """The fold of a grant's stream: the grant and its giver, unless it was revoked."""
    events = [event for event in events if not only_annotates(event.public)]
    if not events or any(isinstance(event.public, Unknown) for event in events):
        return None
    last = events[-1]
    if isinstance(last.public, GrantCreated) and last.private is not None:
        return last.public, decode_private(last.public, last.private).actor
    return None


def find(
    transaction: Transaction, terms: PlanDrafted, draft: Draft, ruling: Ruling
) -> tuple[GrantCreated, str] | None:
    if draft.redacted:
        return None
    reader = transaction.read()
    key = read_key(reader.home.receipt_key)
    name = grant_id(key, terms, map_text(draft, storable), map_text(ruling, storable))
    return standing(reader.stream(name))


def for_connection(
    reader: Reader, settings: Settings, connection: str, now_ms: int
) -> GrantCreated | None:
    """The grant in force that lets this workspace's commands connect to a host and port."""
    key, workspace = read_key(reader.home.receipt_key), storable(str(settings.workspace_root))
    found = standing(reader.stream(_connection_grant_id(key, workspace, connection)))
    if found and now_ms < found[0].expires_at_ms and found[0].channel in settings.approval_channels:
        return found[0]
    return None


def revocation(transaction: Transaction, plan: Plan) -> Cancel | None:
    """What ends a plan whose grant was revoked after it was approved and before it started."""
    approval = plan.approval
    if approval and approval.grant_id:
        for event in transaction.read().stream(approval.grant_id, approval.index):
            if isinstance(event.public, GrantRevoked) and event.private is not None:
                by = Caller(event.public.channel, decode_private(event.public, event.private).actor)
                return Cancel(by, "The remembered approval was revoked.")
    return None


def approve(
    transaction: Transaction, plan_id: str, command: Approve, remember_ms: int | None = None
) -> Story:
    """Approve one version of a plan or a held connection and, with `remember_ms`, its like."""
    if remember_ms and remember_ms > MAX_REMEMBERED_DAYS * 86_400_000:
        raise BadInput(
            f"An approval can be remembered for up to {MAX_REMEMBERED_DAYS} days. Nothing was "
            "approved. To allow a command for good, add a rule to policy.toml."
        )
    story = transaction.story(plan_id)
    plan, draft = story.plan, story.private(story.plan.terms)
    question = story.private(story.question(command.approval_id))
    if remember_ms and question and question.input:
        raise Refusal(
            "cannot_remember",
            "What an input does depends on all that came before it, so it cannot be remembered. "
            "Nothing was approved. Approve it without remembering.",
        )
    if remember_ms and draft and draft.redacted and not question:
        raise Refusal(
            "cannot_remember",
            f"Plan {plan.id} holds a redacted secret, so a later one cannot be shown to be the "
            "same. Nothing was approved. Approve it without remembering.",
        )
    story = transaction.apply(story, command)
    ruling = story.private(plan.decision)
    if remember_ms and plan.terms and draft and ruling:
        reader = transaction.read()
        key = read_key(reader.home.receipt_key)
        if question:
            name = _connection_grant_id(key, draft.workspace, question.subject)
        else:
            name = grant_id(key, plan.terms, draft, ruling)
        grant = GrantCreated(
            plan_id=plan.id,
            channel=command.by.channel,
            expires_at_ms=transaction.now_ms + remember_ms,
            approval_id=command.approval_id if question else "",
        )
        transaction.append(name, len(reader.stream(name)), [(grant, Act(actor=command.by.actor))])
    return story


def revoke(transaction: Transaction, name: str, by: Caller) -> None:
    events = transaction.read().stream(name)
    if standing(events) is None:
        raise NotFound(f"No grant {name[:80]} is in force. `term-mcp grants` lists those that are.")
    transaction.append(name, len(events), [(GrantRevoked(channel=by.channel), Act(actor=by.actor))])
