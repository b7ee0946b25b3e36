"""What a request would touch and whether that can be undone, in words for its approver."""

import posixpath

from ledger.files import within
from ledger.format.bodies import Draft, Forecast, Ruling, written_paths
from ledger.format.events import PlanDrafted, PolicyDecided
from ledger.text import first_few

_NAMED_PATHS = 8


def touched(decision: PolicyDecided, draft: Draft, ruling: Ruling) -> tuple[str, ...]:
    if draft.undo:
        return ("the files that the undone steps changed",)
    stages = [stage for stage in ruling.stages if stage.kind in ("project", "write", "network")]
    parts = [_named(written_paths(ruling.stages), draft.workspace)]
    if any(stage.rule == "git.write" for stage in stages):
        parts.append("the git repository and its files")
    if any(
        s.kind != "write" or s.computed or not s.unread for s in stages if s.rule != "git.write"
    ):
        parts.append("any file in the workspace")
    parts += ["the network"] * decision.network
    return ("; ".join(filter(None, parts)) or ("private files only" if stages else "no file"),)


def undo_outlook(
    terms: PlanDrafted, decision: PolicyDecided, draft: Draft, forecast: Forecast
) -> str:
    if not decision.writes:
        return ""
    if not forecast.saves_files:
        return "NO: files are not being saved"
    exceptions = [_named(list(forecast.not_saved), draft.workspace)]
    exceptions += ["what it sends"] * decision.network
    exceptions += ["with its own id, for files that it does not name"] * draft.background
    if decision.kind != "write" and terms.sandbox == "none" and not draft.undo:
        exceptions.append("what it does outside the workspace")
    if lost := "; ".join(filter(None, exceptions)):
        return f"partly: NOT {lost}"
    return "yes, except in rebuilt folders and very large files"


def _named(paths: list[str], workspace: str) -> str:
    shown, counted = paths[:_NAMED_PATHS], paths[_NAMED_PATHS:]
    names = [posixpath.relpath(p, workspace) if within(p, workspace) else p for p in shown]
    return first_few(names + counted, _NAMED_PATHS)
