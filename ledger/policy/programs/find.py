"""find. It only lists; its closing -exec and -delete are ours to run, once policy has seen each
name."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ledger.policy.programs.rule import Argv, Effects, names, unknown_option
from ledger.shell.ast import Refused, unsupported

_OPERATORS = names("( ) ! , -a -and -o -or -not")
_PRINTS = frozenset(("-print", "-print0", "-printf", "-ls"))
_PLAIN = names(
    """-print -print0 -ls -prune -quit -true -false -empty -readable -writable -executable -depth
    -xdev -mount -noleaf -daystart -nouser -nogroup -follow -nowarn -ignore_readdir_race --version
    --help"""
)
_NARROWING = names(
    """-name -iname -path -ipath -wholename -iwholename -regex -iregex -lname -ilname -size -mtime
    -mmin -atime -amin -ctime -cmin -newermt -newerct -newerat -perm -links -inum"""
)
_WITH_TEXT = _NARROWING | names(
    "-type -xtype -maxdepth -mindepth -regextype -user -group -uid -gid -fstype -printf"
)
_WITH_FILE = frozenset(("-newer", "-anewer", "-cnewer", "-samefile"))
_WRITING = {"-fprint": 1, "-fprint0": 1, "-fls": 1, "-fprintf": 2}


class Action(Struct, frozen=True):
    # each: once for a name. batch: once for many. print: `argv[0]` ends each name.
    how: Literal["each", "batch", "print"]
    argv: Argv
    in_folder: bool = False


_DELETE = Action("batch", ("rm", "-d", "--", "{}"))


class Find(Struct, frozen=True):
    # A find that prints, ended by NULs, the names that reach the actions.
    listing: Argv
    actions: tuple[Action, ...]
    # The starting points, if no test picks among what is below them.
    sweeps: tuple[str, ...]


def read_find(argv: Argv) -> tuple[Effects, Find | None]:
    at = 1
    while argv[at : at + 1] in (("-H",), ("-L",), ("-P",), ("-E",), ("--",)):
        at += 1
    first_start = at
    while (
        at < len(argv) and (argv[at] == "-" or argv[at][:1] != "-") and argv[at] not in ("(", "!")
    ):
        at += 1
    starts = argv[first_start:at] or (".",)
    reading = Effects("read", "read.find", [(start, "list") for start in starts])
    rest = iter(argv[at:])
    tests: list[str] = []
    primaries: list[str] = []
    actions: list[Action] = []
    for word in rest:
        if action := _action(word, rest, bool(actions)):
            actions.append(action)
            continue
        if actions:
            raise _actions_must_close()
        primaries.append(word)
        count = _WRITING.get(word) or int(word in _WITH_TEXT or word in _WITH_FILE)
        values = [next(rest, "") for _ in range(count)]
        tests += (word, *values)
        if word in _WITH_FILE:
            reading.paths.append((values[0], "list"))
        elif word in _WRITING:
            reading.kind, reading.why = "write", f"`{word}` writes a file"
            reading.paths.append((values[0], "output"))
        elif not count and word not in _PLAIN and word not in _OPERATORS:
            return unknown_option(argv, word), None
    if "-L" in argv[:first_start] or "-follow" in primaries:
        reading.follows = starts
    if not actions:
        return reading, None
    if primaries[-1:] == ["-print"] and primaries[-2:-1] not in (["!"], ["-not"]):
        del primaries[-1], tests[-1]
        actions.insert(0, Action("print", ("\n",)))
    if not _PRINTS.isdisjoint(primaries) or primaries[-1:] in (["!"], ["-not"]):
        raise _actions_must_close()
    depth = ("-depth",) if _DELETE in actions else ()
    listing = (*argv[:first_start], *starts, *depth, *tests, "-print0")
    narrows = any(word in _NARROWING or word in _WITH_FILE or word == "-empty" for word in tests)
    return reading, Find(listing, tuple(actions), () if narrows else starts)


def _action(word: str, rest: Iterator[str], after_action: bool) -> Action | None:
    if word == "-delete":
        return _DELETE
    if word in ("-print", "-print0") and after_action:
        return Action("print", ("\n" if word == "-print" else "\0",))
    if word in ("-ok", "-okdir"):
        raise unsupported(f"find's {word}, which asks at a terminal,", "Use -exec.")
    if word not in ("-exec", "-execdir"):
        return None
    command: list[str] = []
    for part in rest:
        if command and (part == ";" or (part == "+" and command[-1] == "{}")):
            in_batches = part == "+" and word == "-exec"
            return Action("batch" if in_batches else "each", tuple(command), word == "-execdir")
        command.append(part)
    raise Refused("syntax_error", f"find's {word} has no end. End it with `\\;` or `{{}} +`.")


def _actions_must_close() -> Refused:
    return unsupported(
        "-exec or -delete in the middle of find's expression",
        "Put them last, with no other action than -print, or pipe `-print0` to `xargs -0`.",
    )
