"""The operator's undo. It is shown first, and is carried out only if it is still what was shown."""

import glob

import msgspec
from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from ledger.engine.history.personal_undo import open_undo
from ledger.errors import NotFound, Problem, Refusal
from ledger.format.bodies import UndoTerms
from ledger.store.home import Home
from ledger.workspace.store import saved_files
from ledger.workspace.undo import wording
from ledger.workspace.undo.undo import UndoPreview
from projections.display.amounts import Progress
from projections.display.status import ending_reasons
from projections.files.choice import Choice
from projections.files.diffs import Concealment, net_changes
from transport.console.request_context import RequestContext
from transport.console.review import ReviewScope, entry_view, in_scope, is_file

# A person must scroll through all that is shown, so the rest is counted.
_SHOWN_ENTRIES, _SHOWN_PATHS = 8, 200


class _Consent(Struct, frozen=True, forbid_unknown_fields=True):
    # From the preview that the page showed.
    seen: str


async def preview(context: RequestContext) -> object:
    def describe(scope: ReviewScope, progress: Progress) -> object:
        concealment = scope.concealment()
        choice, terms = _chosen(context, scope, concealment, progress)
        with open_undo(scope.settings, terms) as undo:
            found = undo.preview()
        lines = wording.step_lines(found)
        return {
            "seen": _fingerprint(terms, found),
            "entries": list(map(entry_view, choice.entries[::-1][:_SHOWN_ENTRIES])),
            "entry_count": len(choice.entries),
            "paths": list(map(concealment.redact, lines[:_SHOWN_PATHS])),
            "path_count": len(lines),
            "cautions": list(
                map(concealment.redact, dict.fromkeys((*wording.gaps(found), *choice.cautions())))
            ),
            "conflict": concealment.redact(wording.conflicts(found)) or None,
        }

    return await in_scope(context, describe)


async def undo(context: RequestContext) -> object:
    seen, by = context.body(_Consent).seen, context.caller

    def carry_out(scope: ReviewScope, progress: Progress) -> object:
        _, terms = _chosen(context, scope, scope.concealment(), progress)
        with open_undo(scope.settings, terms) as personal:
            found = personal.preview()
            if _fingerprint(terms, found) != seen:
                raise Refusal(
                    "undo_changed",
                    "The files or the steps changed after this was shown. Nothing was undone.",
                )
            personal.check(found)
            story = personal.run(by)
        if story.plan.status != "succeeded":
            raise Problem(" ".join(ending_reasons(story)))
        return {"id": story.plan.id}

    return await in_scope(context, carry_out)


def _chosen(
    context: RequestContext, scope: ReviewScope, concealment: Concealment, progress: Progress
) -> tuple[Choice, UndoTerms]:
    # An undo of a period would pass over what is not on record.
    scope.recover(must_be_whole=not scope.step)
    with scope.timeline(progress) as timeline:
        choice = scope.choice(timeline, to_undo=True)
    if wanted := context.query("file"):
        everything = (*choice.entries, *choice.passed_over)
        with saved_files(Home(scope.settings.term_mcp_home)) as store:
            changed = net_changes(everything, store).files
        files = [file for file in changed if is_file(wanted, file.path, concealment)]
        if not files:
            raise NotFound("These steps leave no change in that file.")
        makers = {name for file in files for name in file.entries}
        choice = replace(
            choice,
            entries=tuple(entry for entry in choice.entries if entry.id in makers),
            passed_over=tuple(entry for entry in choice.passed_over if entry.id in makers),
            # A name such as `[id].tsx` must not be taken for a glob.
            paths=tuple(glob.escape(file.path) for file in files),
        )
    if choice.passed_over and not choice.entries:
        raise Refusal(
            "nothing_to_undo",
            "These are outside changes, or were made during a background run, so they may be a "
            "person's work. To undo one, open that step.",
        )
    choice.require_changes()
    return choice, choice.undo_terms(force=bool(context.query("force")))


def _fingerprint(terms: UndoTerms, found: UndoPreview) -> str:
    # A name that is not UTF-8 has no JSON form, but it has a repr.
    return blake3(ascii(msgspec.to_builtins((terms, found.plan))).encode()).hexdigest()
