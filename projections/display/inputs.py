"""What is typed into a run, in words."""

import re

from ledger.format.bodies import Input


def key_lines(given: Input) -> list[str]:
    """Enter gets a mark, since a line without it does nothing yet. Show them through `visible`."""
    lines = [line.replace("\n", "⏎") for line in re.findall(r"[^\n]*\n|[^\n]+", given.text)]
    return lines + ["(end of input)"] * given.eof
