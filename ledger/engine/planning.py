"""Judges a request when it is planned, and again if it starts later."""

from msgspec import Struct
from msgspec.structs import replace

from ledger.consent.forecast import forecast, why_untrue
from ledger.engine.history.agent_undo import judge_undo
from ledger.engine.mark_guard import guarded
from ledger.engine.proposal import proposal, redacted_folder, ruling_for
from ledger.engine.request import Request
from ledger.engine.services import Services
from ledger.errors import Refusal
from ledger.format.bodies import Forecast, UndoTerms
from ledger.format.codec import map_text
from ledger.plan.actions import Caller, Propose
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.policy.policy import CheckedScript
from ledger.text import storable

# Plans whose exact text is only in memory. Past this many, the oldest must be made again.
MAX_REDACTED_PLANS = 256


class Runnable(Struct, frozen=True):
    """What a run needs of its plan, unredacted."""

    script: CheckedScript
    stdin: str
    max_output_bytes: int
    undo: UndoTerms | None = None


class StalePlan(Refusal):
    """The plan would no longer run on the terms that were recorded."""

    def __init__(self, plan: Plan, cause: str) -> None:
        message = f"Plan {plan.id} was not started: {cause}. Submit the command again."
        super().__init__("plan_stale", message)
        self.reason = f"It could not start, because {cause}."


class Planning:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._allowed_hosts = tuple(sorted(set(map(str, services.operator_policy.allowed_hosts))))
        # By plan id and version: requests that held a secret, which the ledger has redacted.
        self._unredacted: dict[tuple[str, int], Request] = {}

    def judge(self, request: Request, by: Caller, session_id: str) -> tuple[Propose, Runnable]:
        """What to record, whatever the verdict, and what to run if the plan is cleared."""
        services, script = self._services, self._check(request)
        propose = proposal(
            request,
            script.decision,
            by=by,
            session_id=session_id,
            engine=services.engine_id,
            settings=services.settings,
            allowed_hosts=self._allowed_hosts,
            sandbox=services.sandbox.level,
            redactor=services.redactor,
        )
        if script.decision.verdict == "ask":
            propose = replace(propose, forecast=self._forecast(request, script))
        return propose, Runnable(
            script, request.stdin, propose.draft.max_output_bytes, request.undo
        )

    def keep_unredacted(self, plan: Plan, request: Request) -> None:
        self._unredacted[plan.id, plan.version] = request
        if len(self._unredacted) > MAX_REDACTED_PLANS:
            del self._unredacted[next(iter(self._unredacted))]

    def forget_unredacted(self, plan: Plan) -> None:
        self._unredacted.pop((plan.id, plan.version), None)

    def judge_again(self, story: Story) -> Runnable:
        """Raises StalePlan unless the settings and the files still give the recorded decision."""
        plan, services = story.plan, self._services
        draft, recorded = story.private(plan.terms), story.private(plan.decision)
        assert plan.terms and plan.decision
        if draft is None or recorded is None:
            raise StalePlan(plan, "its private text is missing from the ledger")
        request = self._unredacted.get((plan.id, plan.version))
        if request is None and draft.redacted:
            raise StalePlan(plan, "it holds a secret that only the process that planned it knew")
        request = request or Request.from_draft(draft)
        script = self._check(request)
        now, then = script.decision, plan.decision
        ruling = map_text(ruling_for(now, services.redactor), storable)
        workspace = str(services.settings.workspace_root)
        limit = plan.terms.network_limit
        comparisons = {
            "mode": (plan.terms.mode, services.settings.approval_mode),
            "network setting": (limit or plan.terms.allow_network, services.settings.allow_network),
            "list of hosts": (
                draft.allowed_hosts,
                self._allowed_hosts if limit and then.network else (),
            ),
            "sandbox level": (plan.terms.sandbox, "none" if draft.undo else services.sandbox.level),
            "workspace": (draft.workspace, storable(workspace)),
            "verdict": (then.verdict, then.verdict if now.verdict == "run" else now.verdict),
            "class": ((then.kind, then.writes, then.network), (now.kind, now.writes, now.network)),
            "folder": (draft.cwd, storable(redacted_folder(now.cwd, workspace, services.redactor))),
            "list of programs and arguments": (
                [(stage.program, stage.argv) for stage in recorded.stages],
                [(stage.program, stage.argv) for stage in ruling.stages],
            ),
            "list of files, once links are followed,": (
                [stage.paths for stage in recorded.stages],
                [stage.paths for stage in ruling.stages],
            ),
        }
        for name, (planned, current) in comparisons.items():
            if planned != current:
                raise StalePlan(plan, f"its {name} has changed since it was planned")
        shown = story.private(plan.request)
        if shown and now.writes and (cause := why_untrue(shown, self._forecast(request, script))):
            raise StalePlan(plan, cause)
        return Runnable(script, request.stdin, draft.max_output_bytes, request.undo)

    def _forecast(self, request: Request, script: CheckedScript) -> Forecast:
        services = self._services
        return forecast(request.command, script, services.settings, services.redactor)

    def _check(self, request: Request) -> CheckedScript:
        self._services.redactor.refresh()
        if request.undo:
            return CheckedScript(judge_undo(self._services, request), self._services.policy)
        script = self._services.policy.judge(
            request.command,
            cwd=request.cwd,
            stdin=request.stdin,
            timeout_seconds=request.timeout_seconds,
            literal_globs=request.literal_globs,
            background=request.background,
            interactive=request.interactive,
        )
        return replace(script, decision=guarded(script.decision, request, self._services.redactor))
