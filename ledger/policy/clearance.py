"""Whether a stage that is about to start is one that its plan showed."""

import re
from collections.abc import Sequence

from ledger.policy.examiner import Finding
from ledger.policy.verdict import Terms

# In a planned word, the part that only the run can know: a glob, or a name from xargs or find.
_OPEN_PART = re.compile(r"(?:[*?\[]|\{\})(?:[^\0]*(?:[*?\]]|\{\}))?")


def is_cleared(finding: Finding, cwd: str, planned: Sequence[Finding], terms: Terms) -> bool:
    """What runs unasked may vary within its class; what needs approval must be as it was shown."""
    stage = finding.stage
    verdict = terms.decide(stage.kind, stage.argv)[0]
    if verdict == "block" or (stage.kind, verdict) == ("read", "run"):
        return verdict != "block"
    return any(
        verdict == "run"
        or (
            _fits(cwd, other.cwd)
            and _words_fit(stage.argv, other.stage.argv)
            and terms.decide(stage.kind, other.stage.argv)[0] == verdict
        )
        for other in planned
        if other.stage.kind == stage.kind
    )


def _words_fit(words: Sequence[str], planned: Sequence[str]) -> bool:
    text, pattern = "\0".join(words), "\0".join(planned)
    # Given no input, xargs adds no word.
    return _fits(text, pattern) or _fits(text + "\0", pattern)


def _fits(text: str, pattern: str) -> bool:
    first, *rest = _OPEN_PART.split(pattern)
    if not rest:
        return text == first
    at = len(first)
    for piece in rest[:-1]:
        if (at := text.find(piece, at)) < 0:
            return False
        at += len(piece)
    return text.startswith(first) and text.endswith(rest[-1], at)
