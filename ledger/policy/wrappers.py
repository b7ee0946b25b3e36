"""Seeing through the programs that only start another."""

import re

from msgspec import Struct

from ledger.policy.builtins import shell_options
from ledger.policy.programs.options import parse
from ledger.policy.programs.rule import Argv
from ledger.shell.ast import quoted, unsupported

SHELLS = ("bash", "sh", "zsh", "dash")
WRAPPERS = {
    "env": "-i -u= --ignore-environment --unset=",
    "timeout": "-k= -s= -v --kill-after= --signal= --foreground --preserve-status --verbose",
    "nice": "-# -n= --adjustment=",
    "nohup": "",
    "stdbuf": "-i= -o= -e=",
    "command": "-p",
}
_DURATION = re.compile(r"(\d{1,9}\.?\d{0,9}|\.\d{1,9})([smhd]?)", re.A)
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_LOADER_VARIABLE = re.compile(r"(LD|DYLD|MALLOC|GLIBC|GCONV|BASH)_.*|.*PATH", re.S)
_HARMLESS_VARIABLE = re.compile(
    r"LANGUAGE|TZ|TERM|COLUMNS|LINES|(NO|FORCE)_COLOR|CLICOLOR(_FORCE)?|CI|DEBUG"
    r"|(NODE|RAILS|APP)_ENV|RUST_(LOG|BACKTRACE)|CARGO_TERM_COLOR|GIT_OPTIONAL_LOCKS"
    r"|PYTHON(UNBUFFERED|DONTWRITEBYTECODE|HASHSEED)"
)
_PLAIN_LOCALE = re.compile(r"|C|POSIX|(\w+\.)?UTF-?8", re.I | re.A)
_HARMLESS_VALUE = re.compile(r"(?![/:])(?!.*\.\.)[\w.,:@=+*/ -]*")


class Wrapped(Struct, frozen=True):
    inner: Argv
    # The wrapper's own argv, if the real program is needed.
    prefix: Argv = ()
    variables: tuple[tuple[str, str], ...] = ()
    # timeout's limit, which follows `prefix`.
    seconds: float | None = None


class InlineScript(Struct, frozen=True):
    source: str
    arguments: Argv
    options: frozenset[str]


def unwrap(name: str, argv: Argv) -> Wrapped | None:
    """None if it wraps nothing."""
    parsed = parse(argv[1:], WRAPPERS[name], stop_at_operand=True)
    if parsed.unknown or (name == "env" and parsed.operands[:1] == ["-"]):
        raise unsupported(
            f"The option {quoted(parsed.unknown or '-')} of {name}", "Run the command without it."
        )
    inner = tuple(parsed.operands)
    prefix = argv[: len(argv) - len(inner)]
    if not inner:
        return None
    if name == "timeout":
        if not (duration := _DURATION.fullmatch(inner[0])) or not inner[1:]:
            raise unsupported("This form of timeout", "Use `timeout 30 command`.")
        return Wrapped(inner[1:], prefix, seconds=float(duration[1]) * _UNIT_SECONDS[duration[2]])
    if name != "env":
        return Wrapped(inner, () if name == "command" else prefix)
    count = next((index for index, word in enumerate(inner) if "=" not in word), len(inner))
    variables = tuple((word.partition("=")[0], word.partition("=")[2]) for word in inner[:count])
    if not all(name for name, _ in variables):
        raise unsupported("A variable without a name", "Use `env NAME=value command`.")
    prefix = (*prefix, *inner[:count]) if parsed.options else ()
    return Wrapped(inner[count:] or argv[:1], prefix, variables)


def inline_script(argv: Argv) -> InlineScript | None:
    """What `bash -c` would run. No start-up file is read, so -l and its kin change nothing."""
    flags: list[str] = []
    for word in argv[1:]:
        if not (word.startswith("-") or (flags and flags[-1].endswith("o"))):
            break
        flags.append(word)
    rest = argv[1 + len(flags) :]
    if not rest or not any(re.match("-[a-z]*c", flag) for flag in flags):
        return None
    kept = [flag for flag in flags if flag not in ("--login", "--noprofile", "--norc", "--")]
    settings = [re.sub("[cl]", "", flag) if flag.startswith("-") else flag for flag in kept]
    return InlineScript(rest[0], rest[1:] or argv[:1], shell_options(frozenset(), settings))


def is_harmless(name: str, value: str, *, only_printed: bool) -> bool:
    """Whether a variable leaves a program doing what its rule says."""
    if name in ("PAGER", "GIT_PAGER"):
        return value in ("", "cat")
    if only_printed:
        return not _LOADER_VARIABLE.fullmatch(name)
    if name == "LANG" or name.startswith("LC_"):
        # In encodings such as GBK, a script would split into other characters than we read.
        return bool(_PLAIN_LOCALE.fullmatch(value))
    return bool(_HARMLESS_VARIABLE.fullmatch(name) and _HARMLESS_VALUE.fullmatch(value))
