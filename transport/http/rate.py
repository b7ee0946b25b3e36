"""A token bucket for each caller."""

from collections import OrderedDict
from collections.abc import Hashable

# Past this many callers, the one that has been quiet the longest is forgotten.
MAX_CALLERS = 16_384


class RateLimit:
    """A caller may spend a minute's allowance at once, and earns it back evenly."""

    def __init__(self, per_minute: int) -> None:
        self._most = per_minute
        self._per_second = per_minute / 60
        self._buckets: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def wait_s(self, caller: Hashable, now_s: float) -> float:
        """0 if the request may go ahead, in which case it is counted."""
        left, then_s = self._buckets.pop(caller, (self._most, now_s))
        left = min(self._most, left + (now_s - then_s) * self._per_second)
        self._buckets[caller] = (left - 1 if left >= 1 else left, now_s)
        if len(self._buckets) > MAX_CALLERS:
            self._buckets.popitem(last=False)
        return max(0, 1 - left) / self._per_second
