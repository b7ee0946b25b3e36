"""A stage's words, as every view shows them."""

import shlex

from ledger.format.bodies import Stage


def stage_text(stage: Stage) -> str:
    """Literal words are quoted, so that `rm '*.log'` differs from `rm *.log`."""
    if stage.rule == "shell.bash":
        return "(bash runs the whole line)"
    words = enumerate(stage.argv)
    return " ".join(word if n in stage.patterns else shlex.quote(word) for n, word in words)
