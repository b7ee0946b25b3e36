"""An undo that an agent asks for: a write like any other, which policy may hold or block."""

import os
from functools import partial

from anyio import to_thread
from msgspec.structs import replace

from ledger.config.protected import survey
from ledger.engine.history.undo import Ending, carry_out, refuse_conflicts, undo_decision
from ledger.engine.request import Request
from ledger.engine.services import Services
from ledger.errors import Refusal
from ledger.files import within
from ledger.format.bodies import Stage, UndoTerms
from ledger.format.manifest import is_a_folder
from ledger.format.output import Output
from ledger.plan.plan_events import Story
from ledger.policy.decision import Decision
from ledger.sandbox.git.vetting import would_steer_git
from ledger.workspace.layout import inside_git, is_git_data, steers_git
from ledger.workspace.manifests import net_kinds
from ledger.workspace.undo import wording
from ledger.workspace.undo.git_refs import unexplained_refs
from ledger.workspace.undo.plan import Restoration
from ledger.workspace.undo.undo import Undo, UndoPreview, manifest_of

_WHAT_NEXT = {
    "run": "This mode runs it.",
    "ask": "A person must approve it.",
    "block": "This mode or policy lets no agent do that. A person can run `term-mcp undo`.",
}


class AgentUndo:
    """Stands in for the Run of an undo that an agent asked for. It never forces."""

    def __init__(self, services: Services, plan_id: str, terms: UndoTerms, most_bytes: int) -> None:
        self._services = services
        self._plan_id = plan_id
        self._terms = terms
        self._most_bytes = most_bytes
        self._is_stopped = False
        self._protected: list[str] | None = None

    def output(self) -> Output:
        return Output()

    def steer(self, story: Story) -> None:
        if story.plan.status not in ("running", "paused"):
            self.stop("cancelled")

    def stop(self, _: str) -> None:
        self._is_stopped = True

    async def execute(self) -> Ending:
        services = self._services
        work = partial(
            carry_out,
            partial(Undo, services.tracker, self._terms, self._is_protected),
            self._plan_id,
            services.engine_id,
            check=self._check,
            is_stopped=lambda: self._is_stopped,
            redactor=services.redactor,
            max_output_bytes=self._most_bytes,
        )
        return await to_thread.run_sync(work)

    def _check(self, preview: UndoPreview) -> None:
        """An agent cannot be asked whether a part will do, so it gets a whole undo or none."""
        way_on = "A person can review it with `term-mcp undo`."
        refuse_conflicts(preview, way_on)
        left = (*preview.plan.left, *((path, "protected") for path in self._steering_git(preview)))
        if preview.former_git_folder or any(why != "not_empty" for _, why in left):
            gaps = " ".join(wording.gaps(replace(preview, plan=replace(preview.plan, left=left))))
            message = f"Nothing was changed: it cannot be whole. {gaps} {way_on}"
            raise Refusal("undo_not_whole", message)

    def _steering_git(self, preview: UndoPreview) -> list[str]:
        """A git folder can have any name, so it takes the whole plan to tell what lies in one."""
        locate = self._services.tracker.roots().locate
        steps = {locate(step.path): step for step in preview.plan.steps}

        def will_exist(path: str) -> bool:
            return bool(steps[path].wanted) if path in steps else os.path.lexists(path)

        return [
            step.path
            for path, step in steps.items()
            if step.wanted and would_steer_git(path, will_exist, is_new=step.now is None)
        ]

    def _is_protected(self, step: Restoration) -> bool:
        services = self._services
        if self._protected is None:
            listed = services.boundary.protected_now(services.sandbox.environment.read["PATH"])
            found = survey(listed)
            # Compared in lower case, as macOS compares names.
            self._protected = [p.lower() for p in (*found.present, *found.absent, *found.links)]
        path = services.tracker.roots().locate(step.path).lower()
        in_git = inside_git(step.path.lower())
        if (in_git and steers_git(in_git)) or any(within(path, p) for p in self._protected):
            return True
        # A link or a file in the place of a folder above one would decide what is found there.
        is_plain = all(state is None or is_a_folder(state) for state in (step.now, step.wanted))
        return not is_plain and (in_git == "" or any(within(p, path) for p in self._protected))


def judge_undo(services: Services, request: Request) -> Decision:
    """Raises a Refusal where there is nothing that an agent could take back."""
    assert request.undo
    workspace, paths = services.tracker.root, []
    for stream in request.undo.entries:
        manifest = manifest_of(services.reader, stream, workspace)
        doubt = "ran in the background, so a person may have made some of its changes"
        if refs := unexplained_refs(services.reader.story(stream), manifest):
            doubt = f"has no git command, so a person may have changed {wording.some(refs)}"
        if manifest.background or refs:
            raise Refusal(
                "undo_needs_person",
                f"Plan {stream} {doubt}. Nothing was changed. Ask the user to run "
                f"`term-mcp undo {stream[:8]}`.",
            )
        paths += [path for path, _ in net_kinds(manifest.files)]
    shown = [path for path in paths if not is_git_data(path)]
    what = wording.some(shown + ["git's own files"] * (len(shown) < len(paths)), 20) or "folders"
    stage = Stage(argv=("term-mcp", "undo"), kind="write", rule="undo")
    verdict, code, _ = services.policy.rules.decide("write", stage)
    reason = f"It takes back the changes to {what}. {_WHAT_NEXT[verdict]}"
    return undo_decision(request, workspace, verdict, code, reason, shown)
