"""The ways to start one program: `pytest`, `python -m pytest`, `.venv/bin/pytest`."""

import os
import re
import sys

Argv = tuple[str, ...]

# Project code finds the programs in these folders by their bare names.
_ON_PROJECT_PATH = re.compile(r"(?:\./)?(?:(?:\.venv|venv|env)/bin|node_modules/\.bin)/([^/]+)")
_PYTHON = re.compile(r"python(?:3(?:\.\d+)?)?")
_ALIASES = {"py.test": "pytest", "pip3": "pip"}
_MODULE_OPTION = re.compile(r"-[A-Za-z]*?m(.*)")
_LAUNCHERS = frozenset(
    "uv uvx pipx poetry pdm pipenv hatch npx bunx npm pnpm yarn bundle".split()  # noqa: SIM905
)
_MAX_LAUNCHER_WORDS = 32


def usual_spelling(argv: Argv) -> Argv:
    """For what widens: only spellings that surely start the same program become one."""
    found = _ON_PROJECT_PATH.fullmatch(argv[0])
    name, rest = found[1] if found else argv[0], argv[1:]
    if _PYTHON.fullmatch(name) and rest[:1] == ("-m",) and rest[1:] and rest[1].isidentifier():
        # `python -m code` and `python -m gzip` are not the programs of those names.
        if rest[1] in sys.stdlib_module_names:
            return ("python", *rest)
        name, rest = rest[1], rest[2:]
    return (_ALIASES.get(name, name), *rest)


def likely_spellings(argv: Argv) -> list[Argv]:
    """For what restricts: `argv`, and each command that Python or a launcher may start for it."""
    name = os.path.basename(argv[0]).lower()
    found = [argv, usual_spelling((name, *argv[1:]))]
    is_python, is_launching = name.startswith(("python", "pypy")), name in ("uvx", "npx", "bunx")
    if not (is_python or name in _LAUNCHERS):
        return found
    is_launching |= name in ("pnpm", "yarn")
    after_option = False
    for at, word in enumerate(argv[1:_MAX_LAUNCHER_WORDS], 1):
        if is_python and (option := _MODULE_OPTION.fullmatch(word)):
            inner = (option[1], *argv[at + 1 :]) if option[1] else argv[at + 1 :]
            return [*found, usual_spelling(inner)] if inner else found
        if not is_python and word in ("run", "exec", "dlx", "tool"):
            is_launching = name != "npm" or word == "exec"
        elif not word.startswith("-"):
            if is_launching:
                is_last = os.path.basename(word) in _LAUNCHERS
                found += [argv[at:]] if is_last else likely_spellings(argv[at:])
            # After an option, this word may have been the option's value.
            if not after_option:
                break
        after_option = word.startswith("-") and "=" not in word
    return found
