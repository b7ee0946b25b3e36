"""Prints a run's output as it comes, whichever process runs it."""

import sys
import time
from collections.abc import Iterator

from ledger.clock import wall_clock_ms
from ledger.format.output import Output
from ledger.plan.plan_events import Story
from ledger.store.live_output import read_live_output
from ledger.store.reader import Reader
from ledger.text import visible, without_terminal_escapes

POLL_S = 0.1


def until_it_ends(reader: Reader, story: Story) -> Iterator[Story]:
    """The story at each poll, for as long as anything more can come of it."""
    while True:
        plan = story.plan
        is_abandoned = plan.start and not reader.home.is_alive(plan.start.engine)
        # Read after that look, since an owner records its outcome just before it goes.
        yield (story := reader.caught_up(story))
        has_lapsed = not story.plan.start and story.plan.is_overdue(wall_clock_ms())
        if story.plan.end or is_abandoned or has_lapsed:
            return
        time.sleep(POLL_S)


class OutputFollower:
    """Every line is indented, so that none can pass for a step of the story."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._shown = (0, 0)
        self._is_in_line = False

    def print_new(self, story: Story) -> None:
        if story.plan.end:
            new = (self._reader.output(story) or Output()).since(self._shown)
        else:
            new = read_live_output(self._reader.home, story.plan.id, self._shown) or Output()
        stdout_bytes, stderr_bytes = self._shown
        self._shown = stdout_bytes + new.stdout.total_bytes, stderr_bytes + new.stderr.total_bytes
        text = without_terminal_escapes(new.stdout.text() + new.stderr.text())
        *lines, rest = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        for line in lines:
            self._print(line, end="\n")
        if rest:
            self._print(rest, end="")
        sys.stdout.flush()

    def end_line(self) -> None:
        if self._is_in_line:
            self._print("", end="\n")

    def _print(self, text: str, end: str) -> None:
        print("  " * (not self._is_in_line) + visible(text, keep="\t"), end=end)
        self._is_in_line = not end
