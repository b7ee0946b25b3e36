"""A plan's story as lines for a terminal.

Each line of a story hangs from a rail that only we draw, so no recorded text can pass for a step.
"""

import sys
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

from cli.terminal.output import BOLD, CYAN, DIM, STATUS_STYLES, YELLOW, paint, uses_colour
from cli.terminal.review import one_line
from ledger.plan.plan_events import Story
from ledger.text import visible
from projections.display.amounts import counted
from projections.display.narrative import Step, steps
from projections.display.status import shown_status
from projections.files.entries import HistoryEntry
from projections.files.host_edit import changes_of, is_erased

# What a brief story leaves to `show`.
_FINE_PRINT = frozenset({"Session", "Limits", "Stages", "Ran", "Workspace", "Approval"})
_BRIEF_LINES = 8
_LABEL_WIDTH = 10


class Timeline:
    def __init__(self, *, last_index: int, brief: bool) -> None:
        self._brief = brief
        self._index_width = len(f"#{last_index}")
        self.paint = partial(paint, enabled=uses_colour(sys.stdout))
        self._rail = self.paint("│", DIM)
        self._day = ""

    def lines(self, story: Story, notes: Sequence[str] = (), *, after: int = 0) -> Iterator[str]:
        """`notes` go under the heading, and the first `after` steps are left out.

        Times are local, below a line that names the day.
        """
        plan, told = story.plan, steps(story)
        if day := self._new_day(told[0].at_ms):
            yield from (self.paint(day, BOLD), "")
        status, draft = shown_status(plan), story.private(plan.terms)
        style = STATUS_STYLES.get(status, YELLOW)
        absent = "(erased)" if plan.erasure else "(text not available)"
        command = f"$ {one_line(draft.command)}" if draft else absent
        name = visible(plan.id[:8] if self._brief else plan.id)
        yield f"{self.paint(f'● {name}  {status}', style)}  {self.paint(command, BOLD)}"
        for note in notes:
            yield f"{self._rail} {self.paint(visible(note), YELLOW)}"
        # A plain read is cleared for one reason, which its class has already given.
        decision = plan.decision
        routine = decision.index if decision and decision.codes == ("read_only",) else None
        for step in told[after:]:
            if day := self._new_day(step.at_ms):
                yield f"{self._rail} {self.paint(day, BOLD)}"
            yield self._step_line(step)
            for label, value in step.details:
                is_repeat = label == "Command" and f"$ {value}" == command
                is_minor = is_repeat or step.index == routine or label in _FINE_PRINT
                if not (self._brief and is_minor):
                    yield from self._detail_lines(label, value, name)

    def edit_lines(self, edit: HistoryEntry) -> Iterator[str]:
        """A host's edit or an outside change, which is one step."""
        if day := self._new_day(edit.at_ms):
            yield from (self.paint(day, BOLD), "")
        name = visible(edit.id[:8] if self._brief else edit.id)
        absent = "(erased)" if is_erased(edit) else "(text not available)"
        what = self.paint(one_line(edit.what) or absent, BOLD)
        yield f"{self.paint(f'● {name}  {edit.kind}', CYAN)}  {what}"
        text = f"Reported by {visible(edit.who) or 'a host'}, with no sandbox and no receipt"
        text = text if edit.kind == "edit" else "Changed while nothing ran"
        yield self._step_line(Step(edit.events[0].public.index, edit.at_ms, "process", text, ()))
        details = {
            kind.title(): "\n".join(map(visible, paths)) for kind, paths in changes_of(edit).items()
        }
        details["In"] = visible(edit.workspace)
        details["Session"] = "" if self._brief else visible(edit.session_id)
        details["Diff"] = f"term-mcp diff {name[:8]}" if edit.what else ""
        for label, value in details.items():
            yield from self._detail_lines(label, value, name) if value else ()

    def _new_day(self, at_ms: int) -> str | None:
        day, _ = _day_and_clock(at_ms // 1000)
        is_new, self._day = day != self._day, day
        return day if is_new else None

    def _step_line(self, step: Step) -> str:
        _, clock = _day_and_clock(step.at_ms // 1000)
        place = self.paint(f"│ {clock}  {f'#{step.index}':>{self._index_width}}", DIM)
        return f"{place}  {self.paint(f'{step.stage:<9}', CYAN)} {step.text}"

    def _detail_lines(self, label: str, value: str, plan: str) -> Iterator[str]:
        margin = self._rail + " " * (self._index_width + 23)
        lines = value.removesuffix("\n").split("\n")
        hidden = len(lines) - _BRIEF_LINES if self._brief else 0
        for number, line in enumerate(lines[:_BRIEF_LINES] if hidden > 1 else lines):
            name = "" if number else f"{label}:"
            yield f"{margin}{self.paint(f'{name:<{_LABEL_WIDTH}}', DIM)} {line}"
        if hidden > 1:
            rest = f"… and {counted(hidden, 'more line')}: term-mcp show {plan}"
            yield margin + self.paint(rest, DIM)


@lru_cache(maxsize=16)
def _day_and_clock(at_s: int) -> tuple[str, str]:
    local = time.localtime(at_s)
    return time.strftime("%A %Y-%m-%d (UTC%z)", local), time.strftime("%H:%M:%S", local)
