"""A command line becomes a decision."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from msgspec import Struct

from ledger.config.boundary import Boundary
from ledger.config.environment import Environment
from ledger.config.policy_file import OperatorPolicy, OperatorRule
from ledger.config.settings import Settings
from ledger.format.bodies import Stage
from ledger.format.codec import map_text
from ledger.format.vocabulary import Kind, SandboxLevel, Verdict
from ledger.policy.classify import ClassifiedStage, Classifier, refused
from ledger.policy.decision import Decision
from ledger.policy.paths import resolve
from ledger.policy.planner import Planner
from ledger.policy.verdict import KINDS, RISKS, TABLE, VERDICTS, VerdictRules
from ledger.shell.ast import Refused, Script, quoted, too_large
from ledger.shell.budget import for_decision
from ledger.shell.parser import parse
from ledger.shell.state import Shell

MAX_REASONS = 8
_READ_REASON = "Every stage only reads."
_WRITING_KINDS = ("project", "write", "network")
# An expansion that may have another value in the environment of writes and project code.
_DIFFERS_FOR_WRITES = re.compile(r"~|\$(?!\?|TMPDIR/)")
_DOES: dict[Kind, str] = {
    "read": "only reads",
    "long": "waits",
    "project": "counts as project code",
    "write": "writes in the workspace",
    "network": "uses the network",
    "never": "is never allowed",
}
_WAY_FORWARD = {
    "network_off": "The operator can set ALLOW_NETWORK=true, in confirm or trusted mode.",
    "weak_sandbox": "The sandbox here is not full, so a person must approve it.",
    "operator_allow": "The operator's policy allows it.",
    "operator_ask": "The operator's policy asks for a person's approval.",
    "operator_deny": "The operator's policy denies it.",
}
_BY_VERDICT: dict[Verdict, str] = {
    "run": "Trusted mode runs it.",
    "ask": "A person must approve it.",
    "block": "Inspect mode runs only reads. The operator can set APPROVAL_MODE=confirm, or allow "
    "it in policy.toml.",
}


class StageVerdict(Struct, frozen=True):
    verdict: Verdict
    kind: Kind
    code: str
    rule: str
    reason: str


class CheckedScript(Struct, frozen=True):
    decision: Decision
    policy: "Policy"
    script: Script = []
    # What was found in each command of `script`, by identity. Its run may not go beyond that.
    cleared: Mapping[int, list[ClassifiedStage]] = {}
    environment: Mapping[str, str] = {}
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
        self.examiner = Classifier(boundary, environment)
        self.terms = VerdictRules(
            mode=settings.approval_mode,
            allow_network=settings.allow_network,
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
    ) -> CheckedScript:
        """Never raises: whatever is wrong with the request becomes a blocked decision."""
        folder = self.examiner.paths.workspace
        timeout_ms = _milliseconds(self._settings.command_timeout)
        words: tuple[str, ...] = ()
        expands = "$" in command or "~" in command
        try:
            self._check_text(command, cwd or "", stdin)
            if timeout_seconds is not None:
                timeout_ms = self._timeout_ms(timeout_seconds)
            if cwd:
                folder = self._folder(cwd)
            work = for_decision(command)
            script, words = parse(command, work)
            self.examiner.paths.look_again()
            environment = self.examiner.environment.read
            planner = self._plan(script, Shell(folder, environment, work=work), literal_globs)
            if _writes(planner.findings):
                environment = self.examiner.environment.project
                if expands and _DIFFERS_FOR_WRITES.search(command):
                    second = self._plan(
                        script, Shell(folder, environment, work=work), literal_globs
                    )
                    planner = second if _writes(second.findings) else planner
        except Refused as refusal:
            decision = self.decide([refused((), refusal)], folder, timeout_ms, words)
            return CheckedScript(self._alike_in_any_process(decision), self)
        decision = self.decide(planner.findings, folder, timeout_ms, words)
        if expands and str(self.examiner.environment.temp) in repr(decision.stages):
            decision = self._alike_in_any_process(decision)
        return CheckedScript(decision, self, script, planner.by_command, environment, literal_globs)

    def decide(
        self, findings: Sequence[ClassifiedStage], cwd: str, timeout_ms: int, words: tuple[str, ...]
    ) -> Decision:
        rulings = [self._rule_on(finding) for finding in findings]
        default_seconds = self._settings.command_timeout
        if timeout_ms > _milliseconds(default_seconds):
            verdict = TABLE["long"][self.terms.mode]
            reason = f"It asks for more than the default {default_seconds:g} s."
            reason += f" {_BY_VERDICT[verdict]}"
            rulings.append(StageVerdict(verdict, "long", "long_running", "long.timeout", reason))
        kinds = {ruling.kind for ruling in rulings}
        kind = max(kinds, key=KINDS.index)
        if len(rulings) > 1:
            rulings.sort(key=_severity, reverse=True)
        verdict = rulings[0].verdict
        deciding = [r for r in rulings if r.verdict == verdict and r.code != "read_only"]
        deciding = deciding or rulings[:1]
        # Build tools download as they go, so project code gets the network where it could ask.
        may_download = "project" in kinds and self.terms.mode != "inspect"
        return Decision(
            verdict=verdict,
            kind=kind,
            risk="blocked" if verdict == "block" else RISKS[kind],
            codes=tuple({ruling.code: None for ruling in deciding}),
            reasons=tuple({ruling.reason: None for ruling in deciding})[:MAX_REASONS],
            rule=deciding[0].rule,
            cwd=cwd,
            timeout_ms=timeout_ms,
            words=words,
            stages=tuple([finding.stage for finding in findings]),
            writes=not kinds.isdisjoint(_WRITING_KINDS),
            network=self.terms.allow_network and ("network" in kinds or may_download),
        )

    def _rule_on(self, finding: ClassifiedStage) -> StageVerdict:
        stage = finding.stage
        if refusal := finding.refusal:
            return StageVerdict("block", "never", refusal.code, stage.rule, refusal.reason)
        verdict, code, rule = self.terms.decide(stage.kind, stage.argv)
        reason = _READ_REASON if code == "read_only" else _reason(finding, verdict, code, rule)
        return StageVerdict(verdict, stage.kind, code, rule.id if rule else stage.rule, reason)

    def _plan(self, script: Script, shell: Shell, literal_globs: bool) -> Planner:
        planner = Planner(self.examiner, shell.work, literal_globs)
        planner.script(script, shell)
        if not script:
            raise Refused("empty_command", "There is no command to run. Give one, such as `ls`.")
        if not planner.findings:
            planner.findings.append(
                ClassifiedStage(Stage(argv=(":",), kind="read", rule="shell.builtin"))
            )
        return planner

    def _alike_in_any_process(self, decision: Decision) -> Decision:
        """Each process has its own private folder, and a plan may start in another process."""
        temp = str(self.examiner.environment.temp)
        return map_text(decision, lambda text: text.replace(temp, "<private>"))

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
        paths = self.examiner.paths
        real = resolve(paths.workspace, cwd)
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


def _writes(findings: Sequence[ClassifiedStage]) -> bool:
    return any(finding.stage.kind in _WRITING_KINDS for finding in findings)


def _severity(ruling: StageVerdict) -> tuple[int, int, bool]:
    is_glue = ruling.rule.startswith(("wrapper", "shell."))
    return VERDICTS.index(ruling.verdict), KINDS.index(ruling.kind), not is_glue


def _reason(
    finding: ClassifiedStage, verdict: Verdict, code: str, rule: OperatorRule | None
) -> str:
    stage = finding.stage
    shown = " ".join(stage.argv) if stage.rule == "write.redirect" else shlex.join(stage.argv[:40])
    if stage.kind == "never":
        return f"{quoted(shown)} {_DOES['never']}: it {finding.why}."
    cause = f"{quoted(shown)} {_DOES[stage.kind]}{': ' * bool(finding.why)}{finding.why}."
    way_forward = _WAY_FORWARD.get(code) or _BY_VERDICT[verdict]
    return f"{cause} {way_forward} {rule.reason if rule else ''}".rstrip()
