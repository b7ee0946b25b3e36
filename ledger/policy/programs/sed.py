"""What a sed script can do besides print."""

import re

from ledger.policy.programs.options import IS_BSD, Parsed
from ledger.policy.programs.rule import Effects
from ledger.shell.ast import UNKNOWN

_BLANK = re.compile(r"[\s;]*", re.A)
_SPACE = re.compile(r"[ \t]*")
_LINE_ADDRESS = re.compile(r"\d+[ \t]*(?:~[ \t]*\d*)?|\$|[+~][ \t]*\d*", re.A)
_ADDRESS_FLAGS = re.compile(r"[ \tIM]*")
_NEGATION = re.compile(r"[ \t]*!?[ \t]*")
_BRACKET = re.compile(r"\[\^?\]?(?:\[:\w+:\]|\[(?![:.=])|[^\[\]\n])*\]")
_SUBSTITUTE_FLAGS = re.compile(r"[gpiImM\d \t]*", re.A)
_NUMBER = re.compile(r"[ \t]*\d*", re.A)
_LABEL = re.compile(r"[ \t]*[\w.-]*", re.A)
_TEXT = re.compile(r"[ \t]*(?![ \t]|\\\\)(?:[^\\\n]|\\.?)*", re.S)
_LINE = re.compile(r"[^\n]*")
_COMMAND_END = re.compile(r"[ \t]*(?=[;\n}#]|\Z)")
# Nearly every script that agents write.
_PRINTS_LINES = re.compile(r"(?:\d+(?:,(?:\d+|\$))?p(?:; ?|\Z))+", re.A)


class _NotUnderstood(Exception):
    pass


def refine_sed(effects: Effects, parsed: Parsed, cwd: str) -> None:
    scripts, files = parsed.values("-e", "--expression"), parsed.operands
    if parsed.has("-i") and files[:1] == [""] and IS_BSD:
        # BSD's `-i ''`.
        files = files[1:]
    if not scripts and not parsed.has("-f", "--file"):
        scripts, files = files[:1], files[1:]
    effects.paths += [(file, "read") for file in files]
    # A number stands in for a computed part, of which sed's guard allows no side effect.
    found = script_effects("\n".join(scripts).replace(UNKNOWN, "1"))
    if parsed.has("-f", "--file"):
        found = [("?", "")]
    for suffix in parsed.values("-i", "--in-place")[-1:]:
        effects.paths += [(file, "output") for file in files]
        effects.paths += [(file + suffix, "output") for file in files if suffix]
        if "/" in suffix or "*" in suffix:
            found.append(("?", ""))
    for command, file in found:
        if command == "r":
            effects.paths.append((file, "read"))
        elif command == "w" and file not in ("/dev/stdout", "/dev/stderr"):
            effects.paths.append((file, "output"))
            effects.kind, effects.why = "write", "sed's `w` writes a file"
    if any(command in "e?" for command, _ in found):
        effects.kind = "project"
        effects.why = "its script uses `e`, comes from a file, or is not understood"


def script_effects(script: str) -> list[tuple[str, str]]:
    """Each `r` and `w` with its file, each `e`, and `?` where we cannot read on."""
    if _PRINTS_LINES.fullmatch(script):
        return []
    reader = _Reader(script)
    try:
        while reader.skip(_BLANK) < len(script):
            reader.command()
    except _NotUnderstood:
        reader.effects.append(("?", ""))
    return reader.effects


class _Reader:
    def __init__(self, script: str) -> None:
        self.script = script
        self.at = 0
        self.effects: list[tuple[str, str]] = []

    def skip(self, pattern: re.Pattern[str]) -> int:
        if not (match := pattern.match(self.script, self.at)):
            raise _NotUnderstood
        self.at = match.end()
        return self.at

    def next(self) -> str:
        if self.at >= len(self.script):
            raise _NotUnderstood
        self.at += 1
        return self.script[self.at - 1]

    def accept(self, characters: str) -> str:
        ahead = self.script[self.at : self.at + 1]
        return self.next() if ahead and ahead in characters else ""

    def command(self) -> None:
        self.address()
        if self.accept(","):
            self.skip(_SPACE)
            self.address()
        self.skip(_NEGATION)
        letter = self.next()
        if letter in "sy":
            delimiter = self.next()
            self.delimited(delimiter, is_pattern=letter == "s")
            self.delimited(delimiter, is_pattern=False)
            self.skip(_SUBSTITUTE_FLAGS)
            letter = self.accept("we") or "p"
        if letter in "rRwWe":
            start = self.skip(_SPACE)
            self.effects.append((letter.lower(), self.script[start : self.skip(_LINE)]))
        elif letter in "aic":
            self.skip(_TEXT)
        elif letter == "#":
            self.skip(_LINE)
        elif letter in ":btT":
            self.skip(_LABEL)
            self.skip(_COMMAND_END)
            if self.accept("#"):
                raise _NotUnderstood
        elif letter in "qQl":
            self.skip(_NUMBER)
        elif letter not in "{}=dDFgGhHnNpPxz":
            raise _NotUnderstood
        if letter != "{":
            self.skip(_COMMAND_END)

    def address(self) -> None:
        if opener := self.accept("/\\"):
            self.delimited("/" if opener == "/" else self.next(), is_pattern=True)
            self.skip(_ADDRESS_FLAGS)
        elif _LINE_ADDRESS.match(self.script, self.at):
            self.skip(_LINE_ADDRESS)
            self.skip(_SPACE)

    def delimited(self, delimiter: str, *, is_pattern: bool) -> None:
        if delimiter in "\\\n[]" or not delimiter.isascii():
            raise _NotUnderstood
        while (character := self.next()) != delimiter:
            if character == "\\":
                self.next()
            elif character == "\n":
                raise _NotUnderstood
            elif character == "[" and is_pattern:
                self.at -= 1
                self.skip(_BRACKET)
