"""An undo as a plan: what policy says of it, and its outcome.

No process runs, so there is no sandbox. The applier itself keeps to the paths of the manifests.
"""

import shlex
import time
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ledger.engine.proposal import redacted
from ledger.engine.request import Request
from ledger.errors import Problem, Refusal
from ledger.format.bodies import Outcome, Stage, UndoTerms
from ledger.format.events import RunFinished
from ledger.format.output import Changes, Output
from ledger.format.vocabulary import Verdict
from ledger.plan.actions import Finish
from ledger.plan.plan_events import Story
from ledger.policy.decision import Decision
from ledger.redaction.redactor import Redactor
from ledger.sandbox.capture import Capture
from ledger.store.transaction import Transaction
from ledger.workspace.manifests import Record, record_all
from ledger.workspace.summary import summarise
from ledger.workspace.undo import wording
from ledger.workspace.undo.undo import Undo, UndoPreview, UndoResult

# An undo is never stopped for taking long. Every plan names a limit, so it names a nominal one.
_TIMEOUT_MS = 1000
_IDS_IN_A_COMMAND = 20
_PATHS_IN_A_STAGE = 100


class Ending(Struct, frozen=True):
    """All that one commit records when a run ends."""

    finish: Finish
    # Changes that were not its own come first, and its manifest, if any, last.
    records: Sequence[Record] = ()


def record_ending(transaction: Transaction, plan_id: str, ending: Ending) -> Story:
    story = transaction.story(plan_id)
    if isinstance(story.plan.end, RunFinished):
        # An earlier attempt reported failure, but its commit had reached the disk.
        return story
    record_all(transaction, ending.records)
    return transaction.act(plan_id, ending.finish)


def undo_request(terms: UndoTerms, intent: str = "") -> Request:
    """The command is only a name for it, in the words that a person would use."""
    words = ["term-mcp", "undo", *(name[:8] for name in terms.entries[:_IDS_IN_A_COMMAND])]
    words += ["..."] * (len(terms.entries) > _IDS_IN_A_COMMAND)
    words += [word for path in terms.paths for word in ("--path", path)]
    return Request(command=shlex.join(words + ["--force"] * terms.force), intent=intent, undo=terms)


def undo_decision(
    request: Request, workspace: str, verdict: Verdict, code: str, reason: str, paths: Sequence[str]
) -> Decision:
    words = tuple(shlex.split(request.command))
    touched = tuple(f"{workspace}/{path}" for path in paths[:_PATHS_IN_A_STAGE])
    stage = Stage(
        argv=words, kind="write", rule="undo", paths=touched, unread=tuple(range(len(touched)))
    )
    return Decision(
        verdict=verdict,
        kind="write",
        risk="blocked" if verdict == "block" else "high",
        codes=(code,),
        reasons=(reason,),
        rule="undo",
        cwd=workspace,
        timeout_ms=_TIMEOUT_MS,
        words=words,
        stages=(stage,),
        writes=True,
    )


def refuse_conflicts(preview: UndoPreview, way_on: str) -> None:
    if conflicts := wording.conflicts(preview):
        raise Refusal("undo_conflict", f"{conflicts} Nothing was changed. {way_on}")


def carry_out(
    make_undo: Callable[[], Undo],
    plan_id: str,
    engine: str,
    *,
    check: Callable[[UndoPreview], None],
    is_stopped: Callable[[], bool],
    redactor: Redactor,
    max_output_bytes: int,
) -> Ending:
    """Blocks. Whatever goes wrong becomes the outcome."""
    began_s = time.monotonic()
    result: UndoResult | None = None
    try:
        result = make_undo().run(plan_id, engine, check, is_stopped)
        problem = result.problem
    except Problem as failure:
        problem = failure
    capture = Capture(redactor, max_output_bytes)
    reasons = [str(problem)] if problem else []
    codes = [problem.code] if problem else []
    if result and not problem:
        lines = wording.step_lines(result.preview) or ["Everything is as it was already."]
        capture.feed("\n".join([*lines, ""]).encode())
        reasons = wording.gaps(result.preview)
        codes = ["undo_not_whole"] if reasons else []
    capture.finish()
    output, record = Output(capture.snapshot()), result.record if result else None
    changes = summarise(record.manifest) if record else Changes()
    outcome = Outcome(reasons=tuple(reasons), changes=changes, stdout=output.stdout.digest())
    summary = RunFinished(
        status="succeeded" if not problem else "cancelled" if is_stopped() else "failed",
        exit_code=int(bool(problem)),
        duration_ms=round((time.monotonic() - began_s) * 1000),
        truncated=bool(output.stdout.omitted_bytes),
        codes=tuple(codes),
        files_changed=sum(changes.counts),
        source_changed=record.event.source if record else 0,
    )
    outcome = replace(redacted(outcome, redactor.text), stdout=outcome.stdout)
    finish = Finish(engine=engine, summary=summary, outcome=outcome, output=output)
    return Ending(finish, [*(result.due if result else ()), *filter(None, [record])])
