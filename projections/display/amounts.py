"""Counts, durations and progress, as they are shown to people."""

from collections.abc import Callable

# Called with the events done and the events in all.
Progress = Callable[[int, int], None]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def time_limit(timeout_ms: int) -> str:
    return f"{timeout_ms / 1000:g} s" if timeout_ms else "no time limit"


def duration(milliseconds: int) -> str:
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if milliseconds >= (size if unit == "s" else 2 * size):
            whole, tenth = divmod((milliseconds * 10 + size // 2) // size, 10)
            return f"{whole:,}.{tenth} {unit}" if tenth else f"{whole:,} {unit}"
    return f"{milliseconds} ms"
