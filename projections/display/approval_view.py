"""Everything that an approver is shown, whether in a terminal, the console or a host's form."""

import difflib
import posixpath
from collections.abc import Callable

from msgspec import Struct

from ledger.consent import prefixes
from ledger.errors import LedgerDamaged
from ledger.format.bodies import Draft, Forecast, HeredocWrite, Input, Stage
from ledger.format.events import PlanDrafted, QuestionAsked
from ledger.format.vocabulary import (
    ApprovalChannel,
    Channel,
    Kind,
    Mode,
    NetworkLimit,
    Risk,
    SandboxLevel,
)
from ledger.plan.plan_events import Story
from ledger.text import visible
from projections.display.amounts import time_limit
from projections.display.effects import touched, undo_outlook
from projections.display.inputs import key_lines
from projections.display.stages import stage_text
from projections.display.status import iso_time

# Past this many lines, a diff could take quadratic time; the new text is shown in full anyway.
_MAX_DIFF_LINES = 2000


class Review(Struct, frozen=True, kw_only=True):
    approval_id: str
    plan_id: str
    session_id: str
    version: int
    requested_at: str
    expires_at: str
    channels: tuple[ApprovalChannel, ...]
    actor: str
    channel: Channel
    intent: str
    command: str
    stdin: str
    cwd: str
    workspace: str
    stages: tuple[Stage, ...]
    mode: Mode
    kind: Kind
    risk: Risk
    rule: str
    reasons: tuple[str, ...]
    timeout_ms: int
    max_output_bytes: int
    network: bool
    sandbox: SandboxLevel
    redacted: bool
    # What differs from the version before, a line each.
    changes: tuple[str, ...]
    # Where its network is limited: how, and to which hosts.
    network_limit: NetworkLimit | None
    allowed_hosts: tuple[str, ...]
    # Set where the command is running already, and what is asked for is a connection to this.
    connection: str | None
    # Set where it is running already, and what is asked for is to type this into it.
    input: Input | None
    background: bool
    interactive: bool
    # The files that it is known to change, and whether that can be taken back, in words.
    touches: tuple[str, ...]
    undo: str
    can_undo: bool
    # Heredocs that are shown as diffs, and the command without their texts.
    heredocs: tuple[HeredocWrite, ...]
    short_command: str
    # The prefixes that are offered for remembering, and what they would allow.
    prefixes: tuple[str, ...]
    reach: str

    @property
    def is_question(self) -> bool:
        return bool(self.connection or self.input)

    @property
    def can_remember(self) -> bool:
        return not self.input and (bool(self.connection) or not self.redacted)

    @property
    def network_word(self) -> str:
        return (self.network_limit or "ON") if self.network else "off"

    @property
    def summary(self) -> str:
        if self.input:
            return f"type {' '.join(key_lines(self.input))} into {self.command}"
        return (
            f"connect to {self.connection} for {self.command}" if self.connection else self.command
        )


def review(story: Story, approval_id: str = "") -> Review:
    """Of the run's question with that id, else of what waits, else of the plan's own request."""
    plan, asked = story.plan, story.question(approval_id) or story.plan.awaited
    request = asked or plan.request
    assert plan.intent and plan.terms and plan.decision and request
    question = story.private(asked) if isinstance(asked, QuestionAsked) else None
    intent, draft = story.private(plan.intent), story.private(plan.terms)
    ruling = story.private(plan.decision)
    if not (intent and draft and ruling) or (isinstance(asked, QuestionAsked) and not question):
        raise LedgerDamaged(f"Plan {plan.id} has lost its text. Run `term-mcp ledger verify`.")
    drafts = [event.public for event in story.events if isinstance(event.public, PlanDrafted)]
    earlier = story.private(drafts[-2]) if len(drafts) > 1 and not question else None
    forecast = story.private(plan.request) or Forecast()
    offered = () if question or draft.redacted else forecast.asking
    proposed = prefixes.proposed(ruling.stages, offered, draft.workspace, forecast.edits)
    return Review(
        approval_id=request.approval_id,
        plan_id=plan.id,
        session_id=plan.intent.session_id,
        version=plan.version,
        requested_at=iso_time(request.at_ms),
        expires_at=iso_time(request.expires_at_ms),
        channels=request.channels,
        actor=intent.actor,
        channel=plan.intent.channel,
        intent=intent.why,
        command=draft.command,
        stdin=draft.stdin,
        cwd=draft.cwd,
        workspace=draft.workspace,
        stages=ruling.stages,
        mode=plan.terms.mode,
        kind=plan.decision.kind,
        risk=plan.decision.risk,
        rule=ruling.rule,
        reasons=ruling.reasons,
        timeout_ms=draft.timeout_ms,
        max_output_bytes=draft.max_output_bytes,
        network=plan.decision.network,
        sandbox=plan.terms.sandbox,
        redacted=draft.redacted,
        changes=_differences(earlier, draft) if earlier else (),
        network_limit=plan.terms.network_limit,
        allowed_hosts=draft.allowed_hosts,
        connection=question.subject if question and not question.input else None,
        input=question.input if question else None,
        background=draft.background,
        interactive=draft.interactive,
        touches=() if question else touched(plan.decision, draft, ruling),
        undo="" if question else undo_outlook(plan.terms, plan.decision, draft, forecast),
        can_undo=not plan.decision.writes or (forecast.saves_files and not forecast.not_saved),
        heredocs=forecast.heredocs,
        short_command=forecast.short_command or draft.command,
        prefixes=tuple(prefix.text for prefix in proposed),
        reach=prefixes.reach(proposed, draft.workspace) if proposed else "",
    )


def review_lines(
    shown: Review, first: str = "Asked by", spell: Callable[[str], str] = visible
) -> list[tuple[str, str]]:
    """(label, one line of safe text). A field's further lines have an empty label."""
    limits = f"{time_limit(shown.timeout_ms)}, {shown.max_output_bytes:,} bytes a stream"
    held = f"{shown.connection}, for this running command, which may send it anything"
    hosts = ", ".join(shown.allowed_hosts) or "(none listed)"
    given = shown.input
    is_redacted = given.redacted if given else shown.redacted
    lead = {
        "Connect to": [held] if shown.connection else [],
        "Type": key_lines(given) if given else [],
        "After": [given.prompt] if given and given.prompt else [],
        first: [],
    }
    fields = {
        "Asked by": [given.actor if given else f"{shown.actor} through {shown.channel}"],
        "Folder": [shown.cwd],
        "Workspace": [shown.workspace] if shown.workspace != shown.cwd else [],
        "Touches": shown.touches,
        "Undo": _lines(shown.undo),
        "Intent": [shown.intent or "(none stated)"],
        "Command": _lines(shown.short_command),
        "Diff": [line for write in shown.heredocs for line in _diff_lines(write)],
        "Runs": manner(shown),
        "Stages": _stages(shown),
        "Stdin": _lines(shown.stdin),
        "Risk": [f"{shown.risk} ({shown.kind}), by rule {shown.rule} in {shown.mode} mode"],
        "Reasons": () if shown.is_question else shown.reasons,
        "Limits": [f"{limits}, network {shown.network_word}"],
        "Hosts": [hosts] if shown.network and shown.network_limit else [],
        "Sandbox": [shown.sandbox],
        "Secrets": ["shown as [REDACTED]; it runs with their values"] if is_redacted else [],
        f"Since v{shown.version - 1}": shown.changes,
        "Prefix": [f"If remembered: {shown.reach}"] if shown.reach else [],
    }
    return [
        ("" if number else label, spell(line))
        for label, lines in (lead | fields).items()
        for number, line in enumerate(lines)
    ]


def manner(shown: Review) -> list[str]:
    """One line, if it is a background or an interactive run."""
    ways = ["in the background"] * shown.background + ["on a terminal"] * shown.interactive
    inputs = "; each input needs approval" * shown.interactive
    return [", ".join(ways) + inputs] if ways else []


def _diff_lines(write: HeredocWrite) -> list[str]:
    """Each line of a hunk begins with its sign, so none can pass for a file's heading."""
    state = "new" if write.is_new else "changed" if write.diff else "unchanged"
    return [f"File {write.path} ({state})", *_lines(write.diff)]


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def unwritten_paths(stage: Stage, cwd: str) -> list[str]:
    """The files that a stage reaches although no word of it says so, as through a link."""
    written = {posixpath.normpath(posixpath.join(cwd, word)) for word in stage.argv}
    return [path for path in dict.fromkeys(stage.paths) if path != cwd and path not in written]


def _stages(shown: Review) -> list[str]:
    lines = []
    for number, stage in enumerate(shown.stages, 1):
        program = f", {stage.program}" if stage.program else ""
        # A heredoc stands in the command or its diff already, unless it was expanded.
        is_shown = stage.argv[:1] == ("<<",) and (
            any(write.stage == number - 1 for write in shown.heredocs)
            or ("\n" in stage.argv[1][:-1] and stage.argv[1] in shown.short_command)
        )
        text = "<< (the text above)" if is_shown else stage_text(stage)
        lines.append(f"{number}. {text}  [{stage.kind}{program}]")
        lines += (f"   reaches {path}" for path in unwritten_paths(stage, shown.cwd))
    return lines


def _differences(old: Draft, new: Draft) -> tuple[str, ...]:
    found = []
    for name, before, after in (
        ("command", old.command, new.command),
        ("stdin", old.stdin, new.stdin),
    ):
        if before == after:
            continue
        found.append(f"{name} changed:")
        lines = before.split("\n"), after.split("\n")
        if max(map(len, lines)) <= _MAX_DIFF_LINES:
            diff = list(difflib.unified_diff(*lines, n=0, lineterm=""))[2:]
            found += [f"{line[0]} {line[1:]}" for line in diff if not line.startswith("@@")]
    if old.cwd != new.cwd:
        found.append(f"folder was {old.cwd}")
    if old.timeout_ms != new.timeout_ms:
        found.append(f"timeout was {time_limit(old.timeout_ms)}")
    for name in ("background", "interactive"):
        if getattr(old, name) != getattr(new, name):
            found.append(f"it was {'' if getattr(old, name) else 'not '}{name}")
    return tuple(found) or ("the command, stdin, folder and timeout are the same",)
