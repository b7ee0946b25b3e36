"""One meter for parsing and path look-ups, so that no input holds the server up.

It counts steps rather than time, so that every process reaches the same decision. A step takes
about a microsecond.
"""

from ledger.shell.ast import too_large

# For a whole decision, and for each plain command as it starts, when its globs are expanded too.
DECISION_STEPS = 120_000
START_STEPS = 2_000_000
WORD_STEPS = 3
LOOKUP_STEPS = 4
PATH_STEPS = 6
COMMAND_STEPS = 30


class Budget:
    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise too_large("It has, or expands to, too many words, paths or commands")
