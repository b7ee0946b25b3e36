"""A plan's events in words, for `show`, the replay, the console and the HTML report.

Every string has been through `visible`; only a detail's value may hold newlines and tabs. Where a
private body is erased or withheld, a step says what its public body does.
"""

import shlex
from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct

from ledger.format import events as e
from ledger.format.bodies import (
    Act,
    Draft,
    Endpoint,
    Input,
    Intent,
    Outcome,
    Question,
    Ruling,
    Stage,
)
from ledger.format.manifest import Manifest
from ledger.format.output import Changes
from ledger.network.hosts import Target
from ledger.plan.plan_events import Story
from ledger.text import visible
from projections.display.amounts import counted, duration
from projections.display.connections import UNCERTAIN, destination_line, traffic
from projections.display.inputs import key_lines
from projections.display.stages import stage_text

StageName = Literal[
    "intent", "plan", "policy", "approval", "process", "receipt", "erasure", "unknown"
]
Details = list[tuple[str, str]]
Telling = tuple[str, Details]

_VERDICTS = {"run": "Cleared to run", "ask": "Needs approval", "block": "Blocked"}
_SANDBOXES = {"full": "a full sandbox", "partial": "a partial sandbox", "none": "no sandbox"}
_UNANSWERED = {"decline": "declined", "cancel": "dismissed", "empty": "returned an empty answer to"}


class Step(Struct, frozen=True):
    index: int
    at_ms: int
    stage: StageName
    # One line.
    text: str
    # Label and value.
    details: tuple[tuple[str, str], ...]


def steps(story: Story) -> list[Step]:
    told = []
    for event in story.events:
        public = event.public
        stage, tell = _TELLERS.get(type(public), _UNKNOWN)
        text, details = tell(public, story.private(public))
        safe = tuple([(label, visible(value, keep="\n\t")) for label, value in details if value])
        told.append(Step(public.index, public.at_ms, stage, visible(text), safe))
    return told


def _lines(lines: Iterable[str]) -> str:
    """A newline inside one of them is spelled out, so that it cannot pass for another."""
    return "\n".join(map(visible, lines))


def _by(event: Any, act: Act | Input | Intent | None) -> str:
    return f"{f'by {act.actor} ' if act else ''}through {event.channel}"


def _act(verb: str) -> Callable[[Any, Act | None], Telling]:
    return lambda event, act: (f"{verb} {_by(event, act)}", [("Reason", act.reason if act else "")])


def _intent(event: e.IntentStated, intent: Intent | None) -> Telling:
    details = [("Why", intent.why if intent else ""), ("Session", event.session_id)]
    if origin := intent and intent.origin:
        details += [("Recipe", origin.recipe_id), ("Resource", origin.resource)]
    return f"{'Revised' if event.seq else 'Asked'} {_by(event, intent)}", details


def _draft(event: e.PlanDrafted, draft: Draft | None) -> Telling:
    network = f", network {event.network_limit or 'allowed'}" if event.allow_network else ""
    terms = f"{event.mode} mode{network}"
    terms += "".join(f", {way}" for way in ("background", "interactive") if way in event.requires)
    if draft is None:
        return f"Version {event.version}, {terms}", []
    limit = duration(draft.timeout_ms) if draft.timeout_ms else "no time limit"
    return f"Version {event.version}, {terms}, in {draft.cwd}", [
        ("Command", draft.command),
        ("Stdin", draft.stdin),
        ("Workspace", draft.workspace if draft.workspace != draft.cwd else ""),
        ("Limits", f"{limit}, {draft.max_output_bytes:,} bytes a stream"),
        ("Hosts", ", ".join(draft.allowed_hosts)),
        ("Secrets", "shown as [REDACTED], never stored" if draft.redacted else ""),
    ]


def _decision(event: e.PolicyDecided, ruling: Ruling | None) -> Telling:
    risk = "" if event.risk == "blocked" else f", {event.risk} risk"
    text = f"{_VERDICTS[event.verdict]}: class {event.kind}{risk}"
    if ruling is None:
        return text, [("Reason", ", ".join(event.codes))]
    stages = _lines(map(_stage, ruling.stages))
    rule = f", by rule {ruling.rule}" if ruling.rule else ""
    return text + rule, [("Reason", _lines(ruling.reasons)), ("Stages", stages)]


def _stage(stage: Stage) -> str:
    return f"{stage_text(stage)}  [{', '.join(filter(None, (stage.kind, stage.program)))}]"


def _request(event: e.ApprovalRequested, _: object) -> Telling:
    within = duration(event.expires_at_ms - event.at_ms)
    text = f"Requested, to be answered within {within} through {', '.join(event.channels)}"
    return text, [("Approval", event.approval_id)]


def _approval(event: e.ApprovalGranted, act: Act | None) -> Telling:
    if event.grant_id is None:
        return f"Approved {_by(event, act)}", []
    giver = f" from {act.actor}" if act else ""
    return f"Approved by a remembered approval{giver}", [("Grant", _lines(event.grant_ids))]


def _unanswered(event: e.ApprovalUnanswered, act: Act | None) -> Telling:
    host = f"The host {act.actor}" if act else "The host"
    return f"{host} {_UNANSWERED[event.action]} the form; the request still stood", []


def _start(event: e.RunStarted, act: Act | None) -> Telling:
    backend = "" if event.backend == "none" else f" ({event.backend})"
    return f"Started {_by(event, act)}, with {_SANDBOXES[event.sandbox]}{backend}", []


def _question(event: e.QuestionAsked, question: Question | None) -> Telling:
    details = [("Approval", event.approval_id)]
    if event.about == "input":
        given = question.input if question else None
        sender = f" from {given.actor}" if given else ""
        return f"Held an input{sender} for approval", _typed(given) + details
    subject = f" to {question.subject}" if question else ""
    return f"Held a connection{subject} for approval", details


def _input(event: e.InputGiven, given: Input | None) -> Telling:
    return f"Typed into {_by(event, given)}", _typed(given)


def _typed(given: Input | None) -> Details:
    return [("After", visible(given.prompt)), ("Input", _lines(key_lines(given)))] if given else []


def _answer(event: e.QuestionAnswered, act: Act | None) -> Telling:
    return _act("Approved" if event.approved else "Denied")(event, act)


def _connection(event: e.ConnectionAllowed, endpoint: Endpoint | None) -> Telling:
    where = f" to {Target(endpoint.host, endpoint.port)}" if endpoint else ""
    doubt = UNCERTAIN if endpoint and endpoint.uncertain else ""
    return f"Allowed a connection{where}{doubt}", [("Grant", event.grant_id or "")]


def _finish(event: e.RunFinished, outcome: Outcome | None) -> Telling:
    parts = [f"{event.status.replace('_', ' ').capitalize()} after {duration(event.duration_ms)}"]
    if event.signal:
        parts.append(f"signal {event.signal}")
    elif event.exit_code is not None:
        parts.append(f"exit {event.exit_code}")
    if event.files_changed is not None and not (event.files_changed and event.source_changed == 0):
        parts.append(f"{counted(event.source_changed or event.files_changed, 'file')} changed")
    if event.connections:
        parts.append(traffic(event.connections, event.sent_bytes, event.received_bytes))
    if event.truncated:
        parts.append("output truncated")
    if outcome is None:
        return ", ".join(parts), [("Reason", ", ".join(event.codes))]
    ran = _lines(f"{shlex.join(end.argv)}  [exit {end.exit_code}]" for end in outcome.stages)
    details = [("Reason", _lines(outcome.reasons)), ("Ran", ran)]
    details.append(("Network", _lines(map(destination_line, outcome.destinations))))
    return ", ".join(parts), details + (_changes(outcome.changes) if outcome.changes else [])


def _files_changed(event: e.FilesChanged, manifest: Manifest | None) -> Telling:
    counts = (
        (event.source, counted(event.source, "file")),
        (event.git, f"{event.git:,} of git's own"),
        (event.rebuilt, f"{event.rebuilt:,} in rebuilt folders"),
    )
    text = f"Changed while it ran: {', '.join(t for n, t in counts if n) or 'folders'}"
    return text, [("Diff", f"term-mcp diff {event.stream[:8]}" if manifest else "")]


def _is_cache(path: str) -> bool:
    """These go last, so that a shortened list shows the files that a person cares about."""
    return any(name.endswith(("cache", "cache__")) for name in path.split("/")[:-1])


def _changes(changes: Changes) -> Details:
    folders = (
        f"{f.path}/: {f.created:,} created, {f.modified:,} modified, {f.deleted:,} deleted"
        for f in changes.folders
    )
    doubts = (
        ("Part of the workspace could not be examined.", not changes.complete),
        ("Another run wrote meanwhile, so some changes may be its own.", changes.overlapped),
    )
    return [
        ("Created", _lines(sorted(changes.created, key=_is_cache))),
        ("Modified", _lines(sorted(changes.modified, key=_is_cache))),
        ("Deleted", _lines(sorted(changes.deleted, key=_is_cache))),
        ("Folders", _lines(folders)),
        ("Not saved", _lines(changes.not_saved)),
        ("Caution", _lines(doubt for doubt, holds in doubts if holds)),
    ]


def _says(text: str) -> Callable[[Any, Any], Telling]:
    return lambda event, body: (text, [])


_Teller = tuple[StageName, Callable[[Any, Any], Telling]]
_UNKNOWN: _Teller = (
    "unknown",
    lambda event, _: (f"An event from a newer term-mcp: {getattr(event, 'name', '')}", []),
)
_TELLERS: dict[type, _Teller] = {
    e.IntentStated: ("intent", _intent),
    e.PlanDrafted: ("plan", _draft),
    e.PolicyDecided: ("policy", _decision),
    e.ApprovalRequested: ("approval", _request),
    e.ApprovalGranted: ("approval", _approval),
    e.PlanPreviewed: ("approval", _act("Previewed on a throwaway copy")),
    e.ApprovalDenied: ("approval", _act("Denied")),
    e.ApprovalUnanswered: ("approval", _unanswered),
    e.ApprovalExpired: ("approval", _says("Expired: not given, or not used, in time")),
    e.ApprovalVoided: ("approval", _act("Voided for a revision")),
    e.PlanCancelled: ("plan", _act("Cancelled before it started,")),
    e.RunStarted: ("process", _start),
    e.RunPaused: ("process", _act("Paused")),
    e.RunResumed: ("process", _act("Resumed")),
    e.RunCancelRequested: ("process", _act("Told to stop")),
    e.QuestionAsked: ("approval", _question),
    e.QuestionAnswered: ("approval", _answer),
    e.QuestionExpired: ("approval", _says("Expired: not answered in time")),
    e.InputGiven: ("process", _input),
    e.ConnectionAllowed: ("process", _connection),
    e.FilesChanged: ("process", _files_changed),
    e.RunFinished: ("receipt", _finish),
    e.RunLost: ("receipt", _says("Lost: its process ended before it could record the outcome")),
    e.FeaturesRequired: ("plan", lambda event, _: (f"Uses {', '.join(event.requires)}", [])),
    e.PlanErased: ("erasure", _act("Its text and output were erased")),
}
