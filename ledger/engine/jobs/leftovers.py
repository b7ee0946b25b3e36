"""Tells a caller that processes were killed because their command had ended."""

from ledger.text import first_few, visible

_NAMES_SHOWN = 5


def leftovers_note(names: list[str]) -> dict[str, str]:
    """By built-in code. git detaches its own housekeeping, which nobody meant to keep."""
    if not (kinds := [name for name in dict.fromkeys(names) if name != "git"]):
        return {}
    listed = visible(first_few([name[:40] for name in kinds], _NAMES_SHOWN))
    return {
        "leftovers_killed": f"The command ended and left processes running ({listed}), so they "
        "were killed. To keep them, run it with the option `background`, or end the line in `&`."
    }
