"""A request for approval, as plain lines."""

from ledger.text import visible
from projections.display.approval_view import Review, review_lines

LABEL_WIDTH = 11
_SUMMARY_CHARACTERS = 100


def heading(shown: Review) -> str:
    return f"Approval {shown.approval_id[:8]}, plan {shown.plan_id[:8]} version {shown.version}"


def review_text(shown: Review) -> str:
    lines = (f"  {label:<{LABEL_WIDTH}}{text}" for label, text in review_lines(shown))
    return "\n".join((heading(shown), *lines))


def wrapped_lines(lines: list[tuple[str, str]], columns: int) -> list[tuple[str, str]]:
    """(label, text) for each row that these lines take on a screen this wide."""
    from rich.cells import chop_cells

    return [
        ("" if number else label, part)
        for label, text in lines
        for number, part in enumerate(chop_cells(text, max(2, columns - LABEL_WIDTH)) or [""])
    ]


def named(shown: Review) -> str:
    """How a message names a request."""
    return f"{shown.approval_id[:8]}: {one_line(shown.summary)}"


def one_line(command: str) -> str:
    cut = command[:_SUMMARY_CHARACTERS]
    return visible(cut) + ("…" if cut != command else "")


def time_left(until_ms: int, now_ms: int) -> str:
    minutes, seconds = divmod(max(0, until_ms - now_ms) // 1000, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"
