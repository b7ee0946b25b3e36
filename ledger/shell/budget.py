"""One meter for parsing, expansion and path look-ups, so that no input holds the server up.

It counts steps rather than time, so that every process reaches the same decision. A step takes
about a microsecond.
"""

from ledger.shell.ast import too_large

# For a whole decision, and for each command as it starts, when its globs are expanded too.
DECISION_STEPS = 120_000
START_STEPS = 2_000_000
CHARACTERS_PER_STEP = 16
WORD_STEPS = 3
LOOKUP_STEPS = 4
PATH_STEPS = 6
COMMAND_STEPS = 30


class Budget:
    def __init__(self, steps: int = START_STEPS) -> None:
        self._steps = self._left = steps

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise too_large("It has, or expands to, too many words, paths or commands")

    def spend_on_text(self, characters: int, words: int) -> None:
        self.spend(characters // CHARACTERS_PER_STEP + words * WORD_STEPS)

    def renew(self) -> None:
        self._left = self._steps


def for_decision(command: str) -> Budget:
    # Where the operator allows longer commands, the work allowed grows with them.
    return Budget(max(DECISION_STEPS, len(command)))
