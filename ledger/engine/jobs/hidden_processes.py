"""Tells a caller who looks for a process that each command sees only its own."""

import os
from collections.abc import Iterable

from ledger.format.bodies import Stage
from ledger.format.output import Captured

_LIST_PROCESSES = frozenset(("ps", "pgrep", "pkill", "pidof", "killall", "lsof", "fuser", "top"))


def hidden_processes_note(stages: Iterable[Stage], stderr: Captured) -> dict[str, str]:
    """By built-in code. An empty answer would otherwise pass for proof that a server has ended."""
    programs = {os.path.basename(stage.argv[0]) for stage in stages if stage.argv}
    has_missed = "kill" in programs and b"No such process" in stderr.stored()
    if not has_missed and programs.isdisjoint(_LIST_PROCESSES):
        return {}
    return {
        "processes_hidden": "In the sandbox a command sees only its own processes, not those of "
        "jobs or of the user. terminal_jobs lists the jobs, and terminal_cancel stops one."
    }
