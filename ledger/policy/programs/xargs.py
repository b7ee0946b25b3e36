"""xargs is ours to run, so that policy sees every command line that it builds."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from ledger.policy.programs.options import parse
from ledger.policy.programs.rule import Argv
from ledger.shell.ast import UNKNOWN, quoted, too_large, unsupported

# GNU's default. Each argument counts with its closing NUL.
BATCH_BYTES = 128 * 1024
_OPTIONS = """-0 -r -t -d= -n= -L= -I= -i? -P= --null --no-run-if-empty --verbose --delimiter=
--max-args= --max-procs= --replace?"""
_DELIMITERS = {"\\n": "\n", "\\t": "\t", "\\0": "\0", "\\\\": "\\"}
_PIECE = re.compile(r"""([ \t]+|\n)|'([^'\n]*)'|"([^"\n]*)"|\\(.?)|([^ \t\n'"\\]+)|.""", re.S)


class UnmatchedQuote(Exception):
    pass


class Xargs(Struct, frozen=True):
    command: Argv
    delimiter: str
    replace: str
    max_arguments: int
    max_lines: int
    runs_if_empty: bool
    verbose: bool

    @property
    def planned_command(self) -> Argv:
        return self._with_item(UNKNOWN) if self.replace else (*self.command, UNKNOWN)

    def _with_item(self, item: str) -> Argv:
        return (self.command[0], *(word.replace(self.replace, item) for word in self.command[1:]))

    def command_lines(self, text: str) -> Iterator[Argv]:
        """Raises UnmatchedQuote after the command lines that come before the quote."""
        faults: list[UnmatchedQuote] = []
        lines = self._lines(text, faults)
        if self.replace:
            count = sum(word.count(self.replace) for word in self.command)
            for (item,) in lines:
                if count * len(item) > BATCH_BYTES * 8:
                    raise too_large("A line of xargs' input makes a command of over 1 MB")
                yield self._with_item(item)
        else:
            groups = lines if self.max_lines else ([item] for line in lines for item in line)
            ran = False
            for argv in batches(self.command, groups, self.max_lines or self.max_arguments):
                ran = True
                yield argv
            if self.runs_if_empty and not ran and not faults:
                yield self.command
        if faults:
            raise faults[0]

    def _lines(self, text: str, faults: list[UnmatchedQuote]) -> Iterator[list[str]]:
        if self.delimiter:
            items = text.removesuffix(self.delimiter).split(self.delimiter) if text else []
            yield from ([item.partition("\0")[0]] for item in items)
            return
        line: list[str] = []
        item: list[str] = []
        continues = False
        for piece in _PIECE.finditer(text + "\n"):
            if piece.lastindex is None:
                faults.append(UnmatchedQuote())
                break
            blank = piece[1]
            if not blank or (self.replace and item and blank != "\n"):
                item.append(piece[piece.lastindex])
            elif item:
                line.append("".join(item).partition("\0")[0])
                item = []
            # A blank at the end of a line joins it to the next.
            if blank == "\n" and line and (self.replace or not continues):
                yield line
                line = []
            continues = bool(blank) and (continues or blank != "\n")
        yield from [line] if line else []


def batches(command: Argv, groups: Iterable[list[str]], most: int = 0) -> Iterator[Argv]:
    """`command` with as many groups of arguments as fit, and no more than `most` if that is set."""
    room = BATCH_BYTES - _size(command)
    batch: list[str] = []
    count = used = 0
    for group in groups:
        size = _size(group)
        if batch and used + size > room:
            yield (*command, *batch)
            batch, count, used = [], 0, 0
        batch += group
        count, used = count + 1, used + size
        if count == most:
            yield (*command, *batch)
            batch, count, used = [], 0, 0
    if batch:
        yield (*command, *batch)


def _size(arguments: Iterable[str]) -> int:
    return sum(len(argument.encode(errors="surrogateescape")) + 1 for argument in arguments)


def read_xargs(argv: Argv) -> Xargs:
    parsed = parse(argv[1:], _OPTIONS, stop_at_operand=True)
    if parsed.unknown:
        raise unsupported(
            f"The option {quoted(parsed.unknown)} of xargs",
            "Use -0, -d, -n, -L, -I, -r, -t or -P, and `<` for a file.",
        )
    delimiter, replace, max_arguments, max_lines = "", "", 0, 0
    for name, value in parsed.options:
        if name in ("-0", "--null", "-d", "--delimiter"):
            delimiter = _DELIMITERS.get(value, value or "\0")
        elif name in ("-I", "-i", "--replace"):
            replace, max_arguments, max_lines = value or "{}", 0, 0
        elif name in ("-n", "--max-args", "-L"):
            if not re.fullmatch(r"0*[1-9][0-9]{0,8}", value):
                raise unsupported(f"xargs {name} {quoted(value)}", "Give a number above 0.")
            if not (replace and name != "-L" and int(value) == 1):
                replace = ""
                max_arguments, max_lines = (0, int(value)) if name == "-L" else (int(value), 0)
    if len(delimiter) > 1:
        raise unsupported(f"The delimiter {quoted(delimiter)}", "Give one character, or '\\n'.")
    return Xargs(
        tuple(parsed.operands) or ("echo",),
        delimiter,
        replace,
        max_arguments,
        max_lines,
        runs_if_empty=not parsed.has("-r", "--no-run-if-empty"),
        verbose=parsed.has("-t", "--verbose"),
    )
