"""The settings of this invocation."""

from pathlib import Path

from ledger.errors import BadInput
from ledger.settings import Settings, load_settings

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
