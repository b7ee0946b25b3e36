"""A preview's result as lines for a terminal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cli.terminal.diff_text import terminal_lines
from cli.terminal.output import BOLD, YELLOW, paint
from ledger.text import visible, without_terminal_escapes
from projections.display import preview_text
from projections.files.diffs import NetChanges

if TYPE_CHECKING:
    from ledger.consent.preview import Previewed

# What a preview's diff leaves out is told in its summary.
NO_NOTES = NetChanges(files=(), git_files=0, rebuilt={}, is_complete=True)


def preview_lines(result: "Previewed", *, colour: bool) -> Iterator[str]:
    for sentence in preview_text.summary(result):
        yield paint(f"# {visible(sentence)}", YELLOW, colour)
    yield from terminal_lines(NO_NOTES, preview_text.patches(result), colour=colour)
    output = result.end.output
    for name, captured in (("stdout", output.stdout), ("stderr", output.stderr)):
        if text := without_terminal_escapes(captured.text()).replace("\r\n", "\n"):
            yield paint(f"# Its {name}:", BOLD, colour)
            # Indented, so that no output can pass for a part of the diff.
            lines = text.removesuffix("\n").split("\n")
            yield from ("#   " + visible(line, keep="\t") for line in lines)
