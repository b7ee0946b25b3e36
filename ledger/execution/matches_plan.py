"""Whether a stage that is about to start is one that its plan showed."""

import re
from collections.abc import Sequence

from ledger.policy.classify import ClassifiedStage
from ledger.policy.verdict import VerdictRules

# A planned word is open from its first glob character or `{}` to its last.
_OPENER = re.compile(r"[*?\[]|\{\}")


def is_cleared(
    finding: ClassifiedStage, cwd: str, planned: Sequence[ClassifiedStage], terms: VerdictRules
) -> bool:
    """What runs unasked may vary within its class; what needs approval must be as it was shown."""
    stage = finding.stage
    verdict = terms.decide(stage.kind, stage.argv)[0]
    if (stage.kind, verdict) == ("read", "run"):
        return True
    return verdict != "block" and any(
        verdict == "run"
        or (
            _fits((cwd, *stage.argv), (other.cwd, *other.stage.argv))
            and terms.decide(stage.kind, other.stage.argv)[0] == verdict
        )
        for other in planned
        if other.stage.kind == stage.kind
    )


def _fits(words: Sequence[str], planned: Sequence[str]) -> bool:
    text = "\0".join(words)
    pieces = _fixed_pieces(planned)
    # Given no input, xargs adds no word.
    return _has_in_order(text, pieces) or _has_in_order(text + "\0", pieces)


def _fixed_pieces(planned: Sequence[str]) -> list[str]:
    """The text of the words, joined by NULs, that lies around their open parts."""
    pieces: list[list[str]] = [[]]
    for word in planned:
        if opener := _OPENER.search(word):
            end = max(opener.end(), *(word.rfind(closer) + 1 for closer in "*?]}"))
            pieces[-1].append(word[: opener.start()])
            pieces.append([word[end:]])
        else:
            pieces[-1].append(word)
    return ["\0".join(piece) for piece in pieces]


def _has_in_order(text: str, pieces: list[str]) -> bool:
    first, *rest = pieces
    if not rest:
        return text == first
    at = len(first)
    for piece in rest[:-1]:
        if (at := text.find(piece, at)) < 0:
            return False
        at += len(piece)
    return text.startswith(first) and text.endswith(rest[-1], at)
