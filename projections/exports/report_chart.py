"""The report's timeline: plans counted in bars that widen as the span of time grows."""

from collections import Counter

from projections.display.status import iso_time

# From the bottom of a bar up.
GROUPS = {
    "succeeded": "Succeeded",
    "failed": "Failed or stopped",
    "refused": "Refused",
    "open": "Not ended",
}
GROUP_OF = {
    "succeeded": "succeeded",
    **dict.fromkeys(("failed", "timed_out", "cancelled", "lost"), "failed"),
    **dict.fromkeys(("blocked", "denied", "expired"), "refused"),
    **dict.fromkeys(("planned", "pending_approval", "approved", "running", "paused"), "open"),
}
MAX_BARS = 96
_MIN_BARS = 24
_DAY_S = 86_400
# Each is a multiple of the one before, so that narrow bars merge exactly into wide ones.
_WIDTHS_S = {
    1: "second", 5: "5 seconds", 15: "15 seconds", 60: "minute", 300: "5 minutes",
    900: "15 minutes", 3600: "hour", 3 * 3600: "3 hours", 6 * 3600: "6 hours", _DAY_S: "day",
    **{days * _DAY_S: f"{days} days" for days in (7, 28, 364, 3640, 36_400)},
}  # fmt: skip


class ActivityBars:
    def __init__(self) -> None:
        self.width_s = 1
        self.first_ms, self.last_ms = 1 << 62, 0
        # (the bar's start in seconds, group) -> plans.
        self.counts: Counter[tuple[int, str]] = Counter()

    def add(self, at_ms: int, group: str) -> None:
        self.first_ms, self.last_ms = min(self.first_ms, at_ms), max(self.last_ms, at_ms)
        while self._start(self.last_ms) - self._start(self.first_ms) >= MAX_BARS * self.width_s:
            self.width_s = next(width for width in _WIDTHS_S if width > self.width_s)
            narrow, self.counts = self.counts, Counter()
            for (start_s, name), count in narrow.items():
                self.counts[self._start(start_s * 1000), name] += count
        self.counts[self._start(at_ms), group] += 1

    def starts(self) -> range:
        first = self._start(self.first_ms)
        end = max(self._start(self.last_ms) + 1, first + _MIN_BARS * self.width_s)
        return range(first, end, self.width_s)

    def _start(self, at_ms: int) -> int:
        return at_ms // 1000 // self.width_s * self.width_s


def moment(at_ms: int) -> str:
    return iso_time(at_ms)[:19].replace("T", " ")


def chart(timeline: ActivityBars) -> tuple[str, str]:
    """A caption and the chart. It is boxes, not a picture, so its labels keep their size."""
    starts, counts = timeline.starts(), timeline.counts
    top = _even_top(max(sum(counts[start, group] for group in GROUPS) for start in starts))
    bars = []
    for start in starts:
        parts = [(group, counts[start, group]) for group in GROUPS if counts[start, group]]
        said = ", ".join(f"{count:,} {GROUPS[group].lower()}" for group, count in parts)
        boxes = (f'<i class="{g}" style="height:{100 * n / top:.2f}%"></i>' for g, n in parts)
        bars.append(f'<div title="{moment(start * 1000)}: {said or "none"}">{"".join(boxes)}</div>')
    edges = (starts[0], (starts[0] + starts[-1] + starts.step) // 2, starts[-1] + starts.step)
    length = 10 if starts.step >= _DAY_S else 16 if starts.step >= 60 else 19
    times = "".join(f"<span>{moment(edge * 1000)[:length]}</span>" for edge in edges)
    legend = "".join(
        f'<span class="{name}"><i></i>{label}</span>' for name, label in GROUPS.items()
    )
    caption = f"Plans by outcome, one bar for each {_WIDTHS_S[timeline.width_s]} (UTC)."
    return caption, (
        f'<div class="chart"><div class="scale"><span>{top:,}</span><span>{top // 2:,}</span>'
        f'<span>0</span></div><div class="plot" role="img" aria-label="{caption}">{"".join(bars)}'
        f'</div><div class="times">{times}</div></div><div class="legend">{legend}</div>'
    )


def _even_top(highest: int) -> int:
    step = 2 * 10 ** max(0, len(str(highest)) - 2)
    return int(-(-highest // step) * step)
