"""From classes to verdicts. Pure, so that history can be judged again from the ledger alone."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import get_args

from msgspec import Struct

from ledger.config.policy_file import OperatorPolicy, OperatorRule
from ledger.config.secret_files import SecretFiles
from ledger.format.bodies import Stage
from ledger.format.vocabulary import Kind, Mode, NetworkLimit, Risk, SandboxLevel, Verdict
from ledger.policy.classify import RULES
from ledger.policy.programs.network import publishes, stays_on_loopback

_SYSTEM_PROGRAMS = frozenset({*RULES, "git", "find"})
KINDS: tuple[Kind, ...] = get_args(Kind)
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
TABLE: dict[Kind, dict[Mode, Verdict]] = {
    "read": {"inspect": "run", "confirm": "run", "trusted": "run"},
    "long": {"inspect": "ask", "confirm": "ask", "trusted": "run"},
    "project": {"inspect": "block", "confirm": "ask", "trusted": "run"},
    "write": {"inspect": "block", "confirm": "ask", "trusted": "run"},
    "network": {"inspect": "block", "confirm": "ask", "trusted": "run"},
    "never": {"inspect": "block", "confirm": "block", "trusted": "block"},
}
RISKS: dict[Kind, Risk] = {
    "read": "low",
    "long": "medium",
    "project": "medium",
    "write": "high",
    "network": "high",
    "never": "blocked",
}
CODES = {
    "read_only": "The command only reads.",
    "long_running": "It waits, or asks for more than the default duration.",
    "project_code": "It runs project code, or a program or option that policy does not know.",
    "writes_workspace": "It changes files in the workspace.",
    "uses_network": "It uses the network.",
    "network_off": "It needs the network, and ALLOW_NETWORK is off.",
    "publishes": "It publishes, which cannot be undone, and ALLOW_NETWORK is listed or ask.",
    "weak_sandbox": "Project code would run without a full sandbox.",
    "operator_allow": "A rule of the operator's allows it.",
    "operator_ask": "A rule of the operator's asks for approval.",
    "operator_deny": "A rule of the operator's denies it.",
    "never_allowed": "It concerns privilege, devices, containers or term-mcp itself.",
    "outside_workspace": "A path leads outside the workspace.",
    "secret_file": "It would read a secret file.",
    "protected_path": "It would change configuration that only the operator may change.",
    "redaction_mark": "It would write the redaction mark over a value that the mark hid.",
    "wipes_workspace": "It would wipe the workspace.",
    "syntax_error": "It is not valid bash.",
    "empty_command": "There is nothing to run.",
    "invalid_text": "The command, its folder or its input holds a NUL or a broken character.",
    "too_large": "It is past a limit of length, nesting or expansion.",
    "bad_cwd": "The working folder is not a folder in the workspace.",
    "bad_timeout": "The timeout is not above zero, or is above the maximum.",
    "changed_at_start": "Once expanded, a stage went beyond the plan that was cleared.",
}
CODE_OF_KIND: dict[Kind, str] = {
    "read": "read_only",
    "long": "long_running",
    "project": "project_code",
    "write": "writes_workspace",
    "network": "uses_network",
    "never": "never_allowed",
}


class VerdictRules(Struct, frozen=True, kw_only=True):
    """Everything besides the stage that a verdict depends on."""

    mode: Mode
    allow_network: bool
    network_limit: NetworkLimit | None
    sandbox_level: SandboxLevel
    sandbox_choice: str
    operator_policy: OperatorPolicy

    def decide(self, kind: Kind, stage: Stage) -> tuple[Verdict, str, OperatorRule | None]:
        """The verdict, its code, and the operator's rule if that decided."""
        verdict, code = TABLE[kind][self.mode], CODE_OF_KIND[kind]
        if kind == "never":
            return verdict, code, None
        rule = self._rule_for(stage)
        if rule and rule.action == "deny":
            return "block", "operator_deny", rule
        if kind == "network" and not self.allow_network and not self._is_on_loopback(stage):
            return "block", "network_off", None
        if rule and rule.action == "allow":
            return "run", "operator_allow", rule
        if rule and verdict != "block":
            return "ask", "operator_ask", rule
        may_send = self.network_limit and kind in ("project", "network")
        if may_send and verdict != "block" and publishes(stage):
            return "ask", "publishes", None
        if kind == "project" and verdict == "run" and self.sandbox_level != "full":
            accepted = self.sandbox_choice in ("off", "landlock", "seatbelt")
            return ("run", code, None) if accepted else ("ask", "weak_sandbox", None)
        return verdict, code, None

    def _is_on_loopback(self, stage: Stage) -> bool:
        """Below the full level, the loopback is the host's own, or there is none."""
        return self.sandbox_level == "full" and stays_on_loopback(stage)

    def _rule_for(self, stage: Stage) -> OperatorRule | None:
        """An ask or a deny also applies if a computed argument could make the stage match it."""
        found = self.operator_policy.rule_for(stage.argv)
        if found and found.action == "allow" and found.program in _SYSTEM_PROGRAMS:
            # `python -m mkdir` and `.venv/bin/git` would be the project's code under such a name.
            found = found if stage.argv[0] == found.program else None
        for rule in self.operator_policy.rules if stage.computed else ():
            if rule.action == "deny" or (
                rule.action == "ask" and not (found and found.action == "deny")
            ):
                before, after = stage.argv[: stage.computed[0]], stage.argv[stage.computed[0] + 1 :]
                rests = (rule.subcommand[n:] for n in range(len(rule.subcommand) + 1))
                if any(rule.matches((*before, *rest, *rule.flags, *after)) for rest in rests):
                    found = rule
        return found


def only_reads(stages: Iterable[Stage]) -> bool:
    """Whether a line gets the default timeout of reads, wherever its paths lead."""
    return all((stage.kind_but_for_paths or stage.kind) == "read" for stage in stages)


def rejudge(
    stages: Sequence[Stage], rules: VerdictRules, workspace: str, *, is_long: bool
) -> Verdict:
    """The verdict that a recorded plan would get under another operator's policy."""
    secret_files = SecretFiles(rules.operator_policy.secret_files)
    roots = (PurePath(workspace), *rules.operator_policy.readable, *rules.operator_policy.writable)
    verdicts = []
    for stage in stages:
        kind = stage.kind_but_for_paths or stage.kind
        outside = any(not any(map(PurePath(path).is_relative_to, roots)) for path in stage.paths)
        unread = set(stage.unread)
        read = (path for index, path in enumerate(stage.paths) if index not in unread)
        if outside or any(map(secret_files.has, read)):
            kind = "never"
        verdicts.append(rules.decide(kind, stage)[0])
    if stages and is_long:
        verdicts.append(TABLE["long"][rules.mode])
    return max(verdicts, key=VERDICTS.index, default="block")
