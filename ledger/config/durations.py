"""Durations as people type them, such as 90s or 1h 30m."""

import re

_UNIT_SECONDS = {
    name: seconds
    for names, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    )
    for name in names.split()
}
_PART = re.compile(r"(\d{1,7}(?:\.\d+)?) ?([a-z]+) ?")


def parse_duration_ms(text: str) -> int | None:
    text = text.strip().lower()
    parts = _PART.findall(text[:80])
    if not parts or _PART.sub("", text[:80]) or any(unit not in _UNIT_SECONDS for _, unit in parts):
        return None
    return round(sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts) * 1000)
