"""A command line becomes a decision: `line` finds its stages, and the strictest verdict wins."""

import os
import shlex
from collections.abc import Sequence

from msgspec import Struct, structs

from ledger.config.boundary import Boundary
from ledger.config.environment import Environment
from ledger.config.policy_file import OperatorPolicy, OperatorRule
from ledger.config.settings import Settings
from ledger.format.bodies import Stage
from ledger.format.vocabulary import Kind, SandboxLevel, Verdict
from ledger.policy import globs
from ledger.policy.classify import ClassifiedStage, Classifier, refused
from ledger.policy.decision import Decision
from ledger.policy.line import WRITING_KINDS, BashLine, LineWalk, PlainCommand, PlainLine
from ledger.policy.programs.rule import Effects
from ledger.policy.programs.writes import installs_from_cache
from ledger.policy.verdict import KINDS, RISKS, TABLE, VERDICTS, VerdictRules, only_reads
from ledger.shell.ast import Refused, quoted, too_large
from ledger.shell.budget import DECISION_STEPS, START_STEPS, Budget
from ledger.shell.parser import check_syntax

MAX_REASONS = 8
_READ_REASON = "Every stage only reads."
_DOES: dict[Kind, str] = {
    "read": "only reads",
    "long": "waits",
    "project": "counts as project code",
    "write": "writes in the workspace",
    "network": "uses the network",
    "never": "is never allowed",
}
_WAY_FORWARD = {
    "network_off": "The operator can set ALLOW_NETWORK to listed, ask or true, in confirm or "
    "trusted mode.",
    "publishes": "It publishes, which cannot be undone, so a person must approve it.",
    "weak_sandbox": "The sandbox here is not full, so a person must approve it.",
    "operator_allow": "The operator's policy allows it.",
    "operator_ask": "The operator's policy asks for a person's approval.",
    "operator_deny": "The operator's policy denies it.",
}
_OR_ALLOW = ", or allow it in policy.toml"
_BY_VERDICT: dict[Verdict, str] = {
    "run": "Trusted mode runs it.",
    "ask": "A person must approve it.",
    "block": "Inspect mode runs only reads. The operator can set APPROVAL_MODE=confirm"
    f"{_OR_ALLOW}.",
}
_BACKGROUND = Effects("long", "run.background", why="It goes on in the background.")
# Even a read can be told to start other programs, as a pager or an editor can.
_INTERACTIVE = Effects(
    "project",
    "run.interactive",
    why="It is interactive, and what is typed could make it do anything, so it is project code.",
)


class _Reason(Struct, frozen=True):
    verdict: Verdict
    kind: Kind
    # Among equals, a program explains a decision better than the syntax around it.
    is_program: bool
    code: str
    rule: str
    text: str


class BeyondPlan(Exception):
    def __init__(self, found: ClassifiedStage) -> None:
        self.found = found


class CheckedScript(Struct, frozen=True):
    """A decision, with what is needed to run the line."""

    decision: Decision
    policy: "Policy"
    line: PlainLine | BashLine | None = None
    literal_globs: bool = False


class Policy:
    def __init__(
        self,
        settings: Settings,
        operator_policy: OperatorPolicy,
        boundary: Boundary,
        environment: Environment,
        sandbox_level: SandboxLevel,
    ) -> None:
        self._settings = settings
        self._classifier = Classifier(boundary, environment)
        self.paths, self.environment = self._classifier.paths, environment
        self.sandbox_level = sandbox_level
        self.rules = VerdictRules(
            mode=settings.approval_mode,
            allow_network=bool(settings.allow_network),
            network_limit=settings.network_limit,
            sandbox_level=sandbox_level,
            sandbox_choice=settings.sandbox,
            operator_policy=operator_policy,
        )

    def judge(
        self,
        command: str,
        *,
        cwd: str | None = None,
        stdin: str = "",
        timeout_seconds: float | None = None,
        literal_globs: bool = False,
        background: bool = False,
        interactive: bool = False,
    ) -> CheckedScript:
        """Never raises: whatever is wrong with the request becomes a blocked decision."""
        folder = self.paths.workspace
        timeout_ms: int | None = None
        words: tuple[str, ...] = ()
        try:
            self._check_text(command, cwd or "", stdin)
            if timeout_seconds is not None:
                timeout_ms = self._timeout_ms(timeout_seconds)
            if cwd:
                folder = self._folder(cwd)
            # Where the operator allows longer commands, the work allowed grows with them.
            walk = LineWalk(self._classifier, Budget(max(DECISION_STEPS, len(command))), command)
            parsed = walk.parse(command)
            if not parsed.is_whole:
                check_syntax(self._classifier.system_program("bash"), command)
            elif not parsed.script:
                raise Refused(
                    "empty_command", "There is no command to run. Give one, such as `ls`."
                )
            words = parsed.words
            self.paths.look_again()
            # One process must lead the terminal's session.
            line = walk.finish(parsed.script, folder, self.sandbox_level, needs_bash=interactive)
        except Refused as refusal:
            return CheckedScript(
                self._decide([refused((), refusal)], folder, timeout_ms, words), self
            )
        background = background or (isinstance(line, BashLine) and line.ends_in_ampersand)
        if timeout_seconds is None and (background or interactive):
            timeout_ms = 0 if background else _milliseconds(self._settings.max_command_timeout)
        for effects in [_BACKGROUND] * background + [_INTERACTIVE] * interactive:
            stage = Stage(argv=(), kind=effects.kind, rule=effects.rule)
            walk.stages.append(ClassifiedStage(stage, effects))
        decision = self._decide(walk.stages, folder, timeout_ms, words)
        if background or interactive:
            decision = structs.replace(decision, background=background, interactive=interactive)
        return CheckedScript(decision, self, line, literal_globs)

    def judge_again(self, planned: PlainCommand, cwd: str, literal_globs: bool) -> ClassifiedStage:
        """A plain command as it is about to start. Raises BeyondPlan if it may not.

        What runs unasked may vary within its class. What needed approval must run where it was
        shown, and only its globs may stand for other text.
        """
        own, *others = planned.stages
        varies = others or own.stage.patterns or own.effects.paths or own.effects.git
        is_fixed = not (varies or own.effects.replacement)
        if own.stage.kind == "read" and is_fixed and cwd == planned.cwd:
            return own
        self.paths.look_again()
        classifier, budget, words = self._classifier, Budget(START_STEPS), planned.command.words
        argv: list[str] = []
        for word in words:
            expands = word.globs and not literal_globs
            found = expands and globs.expand(self.paths, self.environment.read, cwd, word.text)
            argv += found or [word.text]
        if argv[0] == "cd":
            effects = Effects("read", "shell.builtin", [(argv[1], "read")])
            own = classifier.stage(tuple(argv), effects, cwd, budget)
        else:
            expanded = any(word.globs for word in words)
            own = classifier.command(tuple(argv), cwd, budget, expanded=expanded)
        files = (classifier.redirection(one, cwd, budget) for one in planned.command.redirections)
        for now, shown in zip((own, *filter(None, files)), planned.stages, strict=True):
            kind = now.stage.kind
            if (kind, shown.stage.kind) == ("project", "network"):
                # An earlier stage has made git's remote a folder, so it needs less than planned.
                kind = "network"
            verdict = self.rules.decide(kind, now.stage)[0]
            is_cleared = verdict == "run" and kind in ("read", shown.stage.kind)
            if verdict == "ask" and (kind, cwd) == (shown.stage.kind, planned.cwd):
                is_cleared = self.rules.decide(kind, shown.stage)[0] == "ask"
            if not is_cleared or now.effects.needs_bash:
                raise BeyondPlan(now)
        return own

    def stopped(self, plan: Decision, cause: BeyondPlan | Refused) -> Decision:
        """Why a run ended before one of its commands."""
        found = refused((), cause) if isinstance(cause, Refused) else cause.found
        late = self._decide([found], plan.cwd, 0, plan.words)
        reason = "The run stopped here: once expanded, a stage went beyond the plan."
        if late.verdict != "block":
            reason += " Plan it again with its folder and arguments written out."
        return structs.replace(
            late,
            verdict="block",
            risk="blocked",
            codes=("changed_at_start", *late.codes),
            reasons=(reason, *late.reasons),
            timeout_ms=plan.timeout_ms,
        )

    def _decide(
        self,
        stages: Sequence[ClassifiedStage],
        cwd: str,
        timeout_ms: int | None,
        words: tuple[str, ...],
    ) -> Decision:
        reasons = [self._reason_for(found) for found in stages]
        is_read = only_reads(found.stage for found in stages)
        default_seconds = self._settings.default_timeout(is_read=is_read)
        if timeout_ms is None:
            timeout_ms = _milliseconds(default_seconds)
        # An interactive run has the longest limit unasked, and a stricter class than that gives.
        if timeout_ms > _milliseconds(default_seconds) and stages[-1].effects is not _INTERACTIVE:
            verdict = TABLE["long"][self.rules.mode]
            text = (
                f"It asks for more than the default {default_seconds:g} s. {_BY_VERDICT[verdict]}"
            )
            reasons.append(_Reason(verdict, "long", True, "long_running", "long.timeout", text))
        kinds = {reason.kind for reason in reasons}
        kind = max(kinds, key=KINDS.index)
        if len(reasons) > 1:
            reasons.sort(key=_severity, reverse=True)
        verdict = reasons[0].verdict
        deciding = [r for r in reasons if r.verdict == verdict and r.code != "read_only"]
        deciding = deciding or reasons[:1]
        # Build tools download as they go, so project code gets the network where it could ask.
        may_download = "project" in kinds and self.rules.mode != "inspect"
        return Decision(
            verdict=verdict,
            kind=kind,
            risk="blocked" if verdict == "block" else RISKS[kind],
            codes=tuple({reason.code: None for reason in deciding}),
            reasons=tuple({reason.text: None for reason in deciding})[:MAX_REASONS],
            rule=deciding[0].rule,
            cwd=cwd,
            timeout_ms=timeout_ms,
            words=words,
            stages=tuple([found.stage for found in stages]),
            writes=not kinds.isdisjoint(WRITING_KINDS),
            network=self.rules.allow_network and ("network" in kinds or may_download),
        )

    def _reason_for(self, found: ClassifiedStage) -> _Reason:
        stage = found.stage
        if refusal := found.refusal:
            return _Reason("block", "never", True, refusal.code, stage.rule, refusal.reason)
        verdict, code, rule = self.rules.decide(stage.kind, stage)
        text = _READ_REASON if code == "read_only" else _explain(found, verdict, code, rule)
        is_program = bool(rule or (stage.program and stage.argv))
        return _Reason(verdict, stage.kind, is_program, code, rule.id if rule else stage.rule, text)

    def _check_text(self, command: str, cwd: str, stdin: str) -> None:
        limit = self._settings.max_command_length
        if len(command) > limit:
            raise too_large(f"The command is over MAX_COMMAND_LENGTH, {limit:,} characters")
        try:
            os.fsencode(command + cwd + stdin)
        except UnicodeEncodeError:
            raise Refused(
                "invalid_text", "The request holds half of a surrogate pair. Send valid Unicode."
            ) from None
        if "\0" in command or "\0" in cwd:
            raise Refused(
                "invalid_text", "No argument can hold a NUL. To print one, use `printf '\\0'`."
            )

    def _timeout_ms(self, seconds: float) -> int:
        most = self._settings.max_command_timeout
        if not 0 < seconds <= most:
            raise Refused(
                "bad_timeout",
                f"Ask for a timeout above 0 and up to {most:g} s, which is MAX_COMMAND_TIMEOUT.",
            )
        return _milliseconds(seconds)

    def _folder(self, cwd: str) -> str:
        paths = self.paths
        real = paths.resolve(paths.workspace, cwd)
        if not paths.may_read(real) or paths.is_scratch(real):
            raise paths.outside(cwd)
        if not os.path.isdir(real):
            raise Refused(
                "bad_cwd",
                f"The working folder {quoted(cwd)} is not a folder. Give one relative to the "
                f"workspace ({paths.workspace}), or leave it out.",
            )
        return real


def _milliseconds(seconds: float) -> int:
    """Rounded to the nearest, so that a recorded timeout gives the same number when read back."""
    return max(1, round(seconds * 1000))


def _severity(reason: _Reason) -> tuple[int, int, bool]:
    return VERDICTS.index(reason.verdict), KINDS.index(reason.kind), reason.is_program


def _explain(found: ClassifiedStage, verdict: Verdict, code: str, rule: OperatorRule | None) -> str:
    stage, why = found.stage, found.effects.why
    is_as_typed = stage.computed or not stage.program
    shown = " ".join(stage.argv[:40]) if is_as_typed else shlex.join(stage.argv[:40])
    subject = quoted(shown) if stage.argv else "This line, which bash runs,"
    if stage.kind == "never":
        return f"{subject} {_DOES['never']}: it {why}."
    way_forward = _WAY_FORWARD.get(code) or _BY_VERDICT[verdict]
    if found.effects in (_BACKGROUND, _INTERACTIVE):
        # No rule of the operator's could allow it.
        return f"{why} {way_forward.replace(_OR_ALLOW, '')}"
    if rule and not rule.matches(stage.argv):
        way_forward += " A computed argument could match its rule; write the arguments out."
    if code == "network_off" and installs_from_cache(stage.argv):
        way_forward += " With --offline it needs none, if the packages are cached."
    cause = f"{subject} {_DOES[stage.kind]}{': ' * bool(why)}{why}."
    return f"{cause} {way_forward} {rule.reason if rule else ''}".rstrip()
