"""What policy concluded about a command. `Stage` and `StageEnd` are stored."""

from msgspec import Struct

from ledger.vocabulary import Kind, Risk, Verdict


class Stage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One argv, with the facts that its verdict rests on."""

    argv: tuple[str, ...]
    kind: Kind
    rule: str
    program: str = ""
    # Resolved.
    paths: tuple[str, ...] = ()
    # Positions in `paths` of those that it writes or merely mentions, which may be secret files.
    unread: tuple[int, ...] = ()
    # Its class, had it not read a path that the operator's policy could open to it.
    kind_but_for_paths: Kind | None = None


class StageEnd(Struct, frozen=True):
    """A program that ran, with its arguments after expansion. -N is death by signal N."""

    argv: tuple[str, ...]
    cwd: str
    exit_code: int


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
    timeout_ms: int
    # The command's words and operators, in order.
    words: tuple[str, ...]
    stages: tuple[Stage, ...]
    # Whether any stage may change the workspace, and so needs a writable sandbox.
    writes: bool = False
    # Whether the command's sandbox gets the network.
    network: bool = False
