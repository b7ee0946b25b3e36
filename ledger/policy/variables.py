"""Which uses of variables leave a line doing only what its commands say.

A variable can change the program that a name finds (PATH), make a program load code (LD_PRELOAD),
or run commands itself: bash evaluates a value such as `a[$(command)]` wherever it wants a number.
"""

import re
from collections.abc import Container, Iterator

from ledger.shell.ast import UNKNOWN, Notes, quoted

_STEERS_BASH = re.compile(
    r"(BASH|COMP_|TEXTDOMAIN|EPOCH|TERM_MCP_)\w*|(OLD)?PWD|S?RANDOM|PS\d|_|(CD)?PATH|ENV"
    r"|SHELL(OPTS)?|POSIXLY_CORRECT|SECONDS|LINENO|PIPESTATUS|GROUPS|HISTCMD|MAILCHECK|FUNCNAME"
    r"|OPT(IND|ARG)|HOME|TMPDIR|DIRSTACK|MAPFILE|REPLY|(GLOB|EXEC)IGNORE"
)
_BASH_NUMBERS = ("RANDOM", "SECONDS", "LINENO", "PIPESTATUS")
_BASH_TEXTS = ("HOSTNAME", "HOSTTYPE", "MACHTYPE", "OSTYPE", "TERM", "IFS")
_LOADER_VARIABLE = re.compile(r"(LD|DYLD|MALLOC|GLIBC|GCONV|BASH)_.*|.*PATH", re.S)
_HARMLESS_VARIABLE = re.compile(
    r"LANGUAGE|TZ|TERM|COLUMNS|LINES|(NO|FORCE)_COLOR|CLICOLOR(_FORCE)?|CI|DEBUG"
    r"|(NODE|RAILS|APP)_ENV|RUST_(LOG|BACKTRACE)|CARGO_TERM_COLOR|GIT_OPTIONAL_LOCKS"
    r"|PYTHON(UNBUFFERED|DONTWRITEBYTECODE|HASHSEED)"
)
_LOCALE = re.compile(r"LANG|LC_\w+")
_PLAIN_LOCALE = re.compile(r"|C|POSIX|(\w+\.)?UTF-?8", re.I | re.A)
_HARMLESS_VALUE = re.compile(r"(?![/:])(?!.*\.\.)[\w.,:@=+*/ -]*")
_NAME = re.compile(r"(?<![\w#])[A-Za-z_]\w*", re.A)
_NUMBER = re.compile(r"(?:[-\d]|\(\w+\))*", re.A)
# A letter beside an expansion would make a name that we cannot see.
_ARITHMETIC = re.compile(r"(?:(?!\w\(|\)\w)[\w\s()\[\]#+*/%<>=!&|^~?:,;-])*", re.A)


def doubts_about(notes: Notes, environment: Container[str], *, only_prints: bool) -> Iterator[str]:
    """`only_prints` says that no program in the line does more with a variable than print it."""
    holds_text = set(_BASH_TEXTS)
    formulas = " ".join(word.formula for word in notes.evaluated)
    arrays = notes.arrays.union(re.findall(r"\b(\w+)\[", formulas))
    copied_to: dict[str, list[str]] = {}
    for name, value in notes.bindings:
        is_passed = name in notes.exported or name in environment or _LOCALE.fullmatch(name)
        steers = _STEERS_BASH.fullmatch(name) or not (name.isascii() and name.isidentifier())
        if steers or (is_passed and not _is_harmless(name, value.text, only_prints)):
            yield f"{quoted(name)} may change what a program loads or runs"
        if name in notes.declared and name in arrays:
            yield f"bash may run commands in a value that is declared for the array {quoted(name)}"
        if name == "IFS" and notes.unsplit and not {UNKNOWN, *notes.unsplit}.isdisjoint(value.text):
            yield "`IFS` may split an unquoted value such as `$?` or `$HOME`; quote it"
        if not _NUMBER.fullmatch(value.formula):
            holds_text.add(name)
        for source in _NAME.findall(value.formula):
            copied_to.setdefault(source, []).append(name)
    bound = {name for name, _ in notes.bindings}

    def starts_as_text(name: str) -> bool:
        may_be_set = name in environment or not (name in bound or name.islower())
        return (may_be_set or bool(_STEERS_BASH.fullmatch(name))) and name not in _BASH_NUMBERS

    pending = [*holds_text, *filter(starts_as_text, copied_to)]
    while pending:
        holds_text.add(name := pending.pop())
        pending += copied_to.pop(name, ())
    for word in notes.evaluated:
        has_text = any(n in holds_text or starts_as_text(n) for n in _NAME.findall(word.formula))
        if has_text or not _ARITHMETIC.fullmatch(word.formula):
            yield (
                f"arithmetic on {quoted(word.shown)} can run commands that a value holds. Use "
                "`test` or `expr`, or end the value's command with `| tr -dc 0-9`"
            )


def _is_harmless(name: str, value: str, only_prints: bool) -> bool:
    if name in ("PAGER", "GIT_PAGER"):
        return value in ("", "cat")
    if _LOCALE.fullmatch(name):
        # In encodings such as GBK, a script would split into other characters than we read.
        return bool(_PLAIN_LOCALE.fullmatch(value))
    if only_prints:
        return not _LOADER_VARIABLE.fullmatch(name)
    return bool(_HARMLESS_VARIABLE.fullmatch(name) and _HARMLESS_VALUE.fullmatch(value))
