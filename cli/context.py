"""What commands share: the settings, the person and the history of this invocation."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ledger.config.settings import Settings, load_settings
from ledger.errors import BadInput

if TYPE_CHECKING:
    from ledger.engine.answers import Answer
    from ledger.plan.actions import Caller
    from ledger.plan.plan_events import Story
    from projections.query.history import History

env_file: Path | None = None


def take_env_file(arguments: list[str]) -> list[str]:
    """Remove `--env-file`, so that it works before or after any command. The last one wins."""
    global env_file
    rest: list[str] = []
    words = iter(arguments)
    for word in words:
        name, joined, value = word.partition("=")
        if word == "--":
            rest += [word, *words]
        elif name == "--env-file":
            if not (value := value if joined else next(words, "")):
                raise BadInput("--env-file needs the path of a settings file.")
            env_file = Path(value)
        else:
            rest.append(word)
    return rest


def settings(**flags: object) -> Settings:
    """`flags` are named as their variables, such as PORT."""
    return load_settings(flags, env_file=env_file)


def operator() -> "Caller":
    """Whoever is at this terminal, as the system names them."""
    import pwd

    from ledger.plan.actions import Caller

    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = f"uid {os.getuid()}"
    return Caller("cli", f"{user}@{os.uname().nodename}")


def answer(plan_id: str, given: "Answer", remember_ms: int | None = None) -> "Story":
    from ledger.engine.answers import record_alone

    return record_alone(settings(), plan_id, given, remember_ms)


@contextmanager
def history() -> Iterator["History"]:
    from cli.terminal.progress import progress_bar
    from ledger.store.reader import reading
    from projections.query.history import History

    with reading(settings().term_mcp_home) as reader, progress_bar("Indexing") as bar:
        yield History(reader, bar)
