"""Times and durations as people type them."""

import re
from datetime import datetime, time, timedelta

from ledger.config.durations import parse_duration_ms
from ledger.errors import BadInput

_DAYS_BACK = {"today": 0, "yesterday": 1}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def duration_ms(text: str) -> int:
    milliseconds = parse_duration_ms(text)
    if not milliseconds:
        raise BadInput(f"{text[:80]!r} is not a duration. Give a number and a unit: 90s, 1h, 2d.")
    return milliseconds


def moment_ms(text: str, now: datetime, *, end_of_day: bool = False) -> int:
    """Without an offset, a time is in the zone of `now`, or local if that has none.

    A day means its start, or with `end_of_day` its end.
    """
    word = text.strip().lower()
    back_ms = 0 if word == "now" else parse_duration_ms(word.removesuffix(" ago"))
    if back_ms is not None:
        return round(now.timestamp() * 1000) - back_ms
    try:
        if word in _DAYS_BACK:
            moment = datetime.combine(now.date() - timedelta(days=_DAYS_BACK[word]), time())
        else:
            moment = datetime.fromisoformat(re.sub("Z$", "+00:00", word.upper()))
        if end_of_day and (word in _DAYS_BACK or _DATE.fullmatch(word)):
            moment += timedelta(days=1)
        return round(moment.replace(tzinfo=moment.tzinfo or now.tzinfo).timestamp() * 1000)
    except (ValueError, OverflowError) as error:
        raise BadInput(
            f"{text[:80]!r} is not a time. Use 2h, yesterday, 2027-01-31 or 2027-01-31T09:30:00Z."
        ) from error
