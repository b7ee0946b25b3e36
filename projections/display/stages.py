"""A stage's words, as every view shows them."""

import shlex

from ledger.format.bodies import Stage

_WITHOUT_WORDS = {
    "shell.bash": "(bash runs the whole line)",
    "run.background": "(it goes on in the background)",
    "run.interactive": "(it takes input on a terminal)",
}


def stage_text(stage: Stage) -> str:
    """Literal words are quoted, so that `rm '*.log'` differs from `rm *.log`."""
    if stage.rule in _WITHOUT_WORDS:
        return _WITHOUT_WORDS[stage.rule]
    words = enumerate(stage.argv)
    return " ".join(word if n in stage.patterns else shlex.quote(word) for n, word in words)
