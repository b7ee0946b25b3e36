"""A request and its decision, in the redacted form that is recorded."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from ledger.config.policy_file import OperatorPolicy
from ledger.config.settings import Settings
from ledger.engine.request import Request
from ledger.format.bodies import Draft, Intent, Ruling, SettingsInForce
from ledger.format.codec import map_text
from ledger.format.events import Entry, PlanDrafted, PolicyDecided, SettingsRecorded
from ledger.format.vocabulary import SandboxLevel
from ledger.ids import new_id
from ledger.plan.actions import Caller, Propose
from ledger.policy.decision import Decision
from ledger.redaction.redactor import Redactor
from ledger.version import VERSION

MAX_INTENT_CHARACTERS = 4000

T = TypeVar("T")


def redacted(body: T, redact: Callable[[str], str]) -> T:
    """`body` itself where no string in it holds a secret, which one scan usually shows."""
    try:
        # Each string gets a line of its own.
        text = msgspec.json.encode(body).replace(b'"', b"\n").decode()
    except UnicodeEncodeError:
        return map_text(body, redact)
    # An escape could disguise a secret from the scan.
    return body if "\\" not in text and redact(text) == text else map_text(body, redact)


def redacted_folder(folder: str, workspace: str, redactor: Redactor) -> str:
    """The workspace's own path stays whole: plans are found by it, and the operator chose it."""
    if folder == workspace:
        return folder
    kept = workspace if folder.startswith(f"{workspace}/") else ""
    return kept + redactor.command(folder[len(kept) :])


def ruling_for(decision: Decision, redactor: Redactor) -> Ruling:
    ruling = Ruling(
        rule=decision.rule, reasons=decision.reasons, words=decision.words, stages=decision.stages
    )
    return redacted(ruling, redactor.command)


def settings_entry(
    settings: Settings, policy: OperatorPolicy, sandbox: SandboxLevel, redactor: Redactor
) -> Entry:
    """Opens an engine's stream."""
    administrator = settings.administrator
    recorded = SettingsRecorded(
        release=VERSION,
        mode=settings.approval_mode,
        allow_network=bool(settings.allow_network),
        sandbox=sandbox,
        administrator_policy=administrator.digest if administrator else "",
    )
    body = SettingsInForce(
        settings=settings.described(),
        policy=policy.text,
        administrator_policy=administrator.policy.text if administrator else "",
    )
    return recorded, map_text(body, redactor.text)


def proposal(
    request: Request,
    decision: Decision,
    *,
    by: Caller,
    session_id: str,
    engine: str,
    settings: Settings,
    sandbox: SandboxLevel,
    redactor: Redactor,
    allowed_hosts: tuple[str, ...] = (),
) -> Propose:
    most_bytes, workspace = settings.max_output_bytes, str(settings.workspace_root)
    command = redactor.command(request.command)
    stdin = request.stdin and redactor.command(request.stdin)
    cwd = redacted_folder(decision.cwd, workspace, redactor)
    is_limited = decision.network and settings.network_limit is not None
    draft = Draft(
        command=command,
        stdin=stdin,
        cwd=cwd,
        workspace=workspace,
        timeout_ms=decision.timeout_ms,
        max_output_bytes=min(request.max_output_bytes or most_bytes, most_bytes),
        literal_globs=request.literal_globs,
        background=decision.background,
        interactive=decision.interactive,
        undo=request.undo and redacted(request.undo, redactor.command),
        redacted=(command, stdin, cwd) != (request.command, request.stdin, decision.cwd),
        allowed_hosts=allowed_hosts if is_limited else (),
    )
    features = ("hosts",) * is_limited + ("background",) * draft.background
    features += ("interactive",) * draft.interactive
    why = redactor.text(request.intent)[:MAX_INTENT_CHARACTERS] if request.intent else ""
    origin = request.origin and redacted(request.origin, redactor.command)
    return Propose(
        by=by,
        session_id=session_id,
        intent=Intent(actor=by.actor, why=why, origin=origin),
        terms=PlanDrafted(
            version=0,
            mode=settings.approval_mode,
            sandbox="none" if request.undo else sandbox,
            requires=("undo",) if request.undo else features,
            allow_network=bool(settings.allow_network),
            network_limit=settings.network_limit,
        ),
        draft=draft,
        decision=PolicyDecided(
            verdict=decision.verdict,
            kind=decision.kind,
            risk=decision.risk,
            codes=decision.codes,
            engine=engine,
            writes=decision.writes,
            network=decision.network,
        ),
        ruling=ruling_for(decision, redactor),
        approval_id=new_id() if decision.verdict == "ask" else "",
        approval_timeout_ms=round(settings.approval_timeout * 1000),
        channels=settings.approval_channels,
    )
