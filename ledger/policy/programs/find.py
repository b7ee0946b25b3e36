"""find: what its expression reads, writes and starts."""

from ledger.policy.programs.rule import Argv, Effects, names, unknown_option
from ledger.shell.ast import UNKNOWN

STARTS_PROGRAM = ("-exec", "-execdir", "-ok", "-okdir")
_PLAIN = names(
    """( ) ! , -a -and -o -or -not -print -print0 -ls -prune -quit -true -false -empty -readable
    -writable -executable -depth -xdev -mount -noleaf -daystart -nouser -nogroup -follow -nowarn
    -ignore_readdir_race --version --help"""
)
_WITH_FILE = names("-newer -anewer -cnewer -samefile")
_NARROWING = _WITH_FILE | names(
    """-name -iname -path -ipath -wholename -iwholename -regex -iregex -lname -ilname -size -mtime
    -mmin -atime -amin -ctime -cmin -newermt -newerct -newerat -perm -links -inum"""
)
_WITH_VALUE = _NARROWING | names(
    "-type -xtype -maxdepth -mindepth -regextype -user -group -uid -gid -fstype -printf"
)
_WRITING = {"-fprint": 1, "-fprint0": 1, "-fls": 1, "-fprintf": 2, "-delete": 0}


def read_find(argv: Argv) -> Effects:
    at = 1
    while argv[at : at + 1] in (("-H",), ("-L",), ("-P",), ("-E",), ("--",)):
        at += 1
    first = at
    while at < len(argv) and argv[at] not in ("(", "!") and not argv[at][:2].startswith("-", 0, -1):
        at += 1
    starts = argv[first:at] or (".",)
    effects = Effects("read", "read.find", [(start, "list") for start in starts])
    primaries, unknown, removes = set(), "", False
    while at < len(argv):
        primaries.add(word := argv[at])
        at += 1
        if word in STARTS_PROGRAM:
            end = _end_of_command(argv, at)
            effects.starts.append((at, end))
            removes |= "".join(argv[at : at + 1]).rpartition("/")[2] == "rm"
            at = end + 1
            continue
        if word in _WRITING:
            effects.kind, effects.rule, effects.why = "write", "write.find", f"it has `{word}`"
        count = _WRITING.get(word, int(word in _WITH_VALUE))
        if count and at < len(argv) and (word in _WITH_FILE or word in _WRITING):
            effects.paths.append((argv[at], "output" if word in _WRITING else "list"))
        elif not (count or word in _PLAIN or word in _WRITING or word.startswith(UNKNOWN)):
            unknown = unknown or word
        at += count
    if "-L" in argv[:first] or "-follow" in primaries:
        effects.follows = starts
    if removes or "-delete" in primaries:
        narrows = not primaries.isdisjoint((*_NARROWING, "-empty"))
        effects.paths += [(start, "guess" if narrows else "remove") for start in starts]
    effects.needs_bash = bool(effects.starts) or "-delete" in primaries
    if unknown:
        effects.kind, effects.rule = "project", "project"
        effects.why = unknown_option(argv, unknown).why
    return effects


def _end_of_command(argv: Argv, start: int) -> int:
    takes_many = argv[start - 1].startswith("-exec")
    for at in range(start, len(argv)):
        if argv[at] == ";" or (takes_many and argv[at] == "+" and "{}" in argv[at - 1]):
            return at
    return len(argv)
