"""Splitting arguments into options and operands, as getopt would.

A table of options is a string of spellings. A suffix says what each takes: `=` a value, `==` two,
`?` a value only when joined to it, `<` a path to read, `>` a path to write. `-#` stands for any
number, as in `head -20`.
"""

import sys
from collections.abc import Sequence
from functools import cache

from msgspec import Struct

from ledger.policy.paths import Access

MAX_BUNDLED_OPTIONS = 24
# BSD programs take everything after their first operand as an operand.
IS_BSD = sys.platform != "linux"


class Parsed(Struct):
    arguments: Sequence[str]
    # Each option with its value, in order.
    options: list[tuple[str, str]]
    operands: list[str]
    paths: list[tuple[str, Access]]
    # The first option that the table does not have.
    unknown: str = ""
    # How many operands come before `--`.
    before_dashes: int | None = None

    def has(self, *names: str) -> bool:
        return any(name in names for name, _ in self.options)

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]


@cache
def table(spellings: str) -> dict[str, str]:
    return {(name := word.rstrip("=?<>")): word[len(name) :] for word in spellings.split()}


def parse(
    arguments: Sequence[str],
    spellings: str,
    *,
    stop_at_operand: bool = False,
    joins_values: bool = True,
) -> Parsed:
    """Only exact spellings are known: an abbreviation could be some other option's full name."""
    known = table(spellings)
    parsed = Parsed(arguments, [], [], [])
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            parsed.before_dashes = len(parsed.operands)
            parsed.operands += rest
        elif argument == "-" or not argument.startswith("-"):
            parsed.operands.append(argument)
            if stop_at_operand:
                parsed.operands += rest
        else:
            for name, value in _options_in(argument, known):
                takes = known.get(name)
                # Some programs read `-ab` as two options even if `-a` takes a value.
                is_unclear = value and not (joins_values or len(name) > 2 or value.isdigit())
                if takes is None or is_unclear or (value is not None and not takes):
                    parsed.unknown = parsed.unknown or name
                    continue
                if value is None and takes not in ("", "?"):
                    value = next(rest, "")
                    if takes == "==":
                        value = next(rest, "")
                    if IS_BSD and parsed.operands and "/" in value:
                        parsed.paths.append((value, "guess"))
                parsed.options.append((name, value or ""))
                if value and takes in ("<", ">"):
                    parsed.paths.append((value, "read" if takes == "<" else "output"))
    return parsed


def scan(arguments: Sequence[str], spellings: str) -> Parsed:
    """For a program that can neither write nor execute, whose table lists only what matters.

    We cannot tell its values from its operands, so whatever might be either counts as both.
    """
    known = table(spellings)
    parsed = Parsed(arguments, [], [], [])
    for argument in arguments:
        if not argument.startswith("-") or parsed.operands or argument == "--":
            parsed.operands.append(argument)
        if not (known and argument.startswith("-")) or argument == "--":
            continue
        if argument.startswith("--"):
            start, _, value = argument.partition("=")
            found = [(name, value) for name in known if name.startswith(start)]
        else:
            found = [(f"-{c}", argument.partition(c)[2]) for c in set(argument[1:])]
        for name, value in sorted(found):
            if name in known:
                parsed.options.append((name, value))
                if value and known[name] == "<":
                    parsed.paths.append((value, "read"))
    return parsed


def _options_in(argument: str, known: dict[str, str]) -> list[tuple[str, str | None]]:
    if argument.startswith("--"):
        name, equals, value = argument.partition("=")
        return [(name, value if equals else None)]
    found: list[tuple[str, str | None]] = []
    for index, letter in enumerate(argument[1:], 2):
        if index > MAX_BUNDLED_OPTIONS:
            return [(argument, None)]
        name = "-#" if letter.isdigit() and "-#" in known else f"-{letter}"
        if known.get(name):
            return [*found, (name, argument[index:] or None)]
        found.append((name, None))
    return found
