"""What policy concluded about a command."""

import re

from msgspec import Struct

from ledger.format.bodies import Stage
from ledger.format.vocabulary import Kind, Risk, Verdict


class Decision(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    kind: Kind
    risk: Risk
    # Built-in reason codes. They are public, so they never come from the user or the operator.
    codes: tuple[str, ...]
    # For the agent and the approver: the cause and a way forward.
    reasons: tuple[str, ...]
    rule: str
    # Absolute and resolved.
    cwd: str
    # Zero for a background run with no limit.
    timeout_ms: int
    # The command's words and operators, in order.
    words: tuple[str, ...]
    stages: tuple[Stage, ...]
    # Whether any stage may change the workspace, and so needs a writable sandbox.
    writes: bool = False
    # Whether the command's sandbox gets the network.
    network: bool = False
    # Whether it lasts as long as any of its processes, with no caller waiting for it.
    background: bool = False
    # Whether it gets a terminal, and takes input while it runs.
    interactive: bool = False

    @property
    def is_job(self) -> bool:
        """Whether it is meant to go on while other commands come and go."""
        return self.background or self.interactive

    @property
    def compares_work_tree(self) -> bool:
        """Whether a git read in it tells which files are modified."""
        return any(map(_compares_work_tree, self.stages))


def _compares_work_tree(stage: Stage) -> bool:
    if stage.rule != "git.files":
        return stage.rule in ("git.status", "git.diff")
    # Of `ls-files`, that is only -m, --modified and --eol.
    return bool(stage.computed) or any(re.match(r"-\w*m|--modified|--eol", w) for w in stage.argv)
