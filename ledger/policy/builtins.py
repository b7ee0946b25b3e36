"""Bash's own commands: which leave a line a read, and which a program can stand in for."""

import re
import shlex
from collections.abc import Sequence

from ledger.policy.programs.options import parse
from ledger.policy.programs.rule import Argv, names
from ledger.shell.ast import ANY_WORD, DECLARATIONS, UNKNOWN, Notes, Word, literal
from ledger.shell.parser import assigned_value

# Those that are also programs, such as echo, have rules instead.
BUILTINS = names(
    """. : alias bg bind break builtin caller cd command compgen complete compopt continue declare
    dirs disown enable eval exec exit export fc fg getopts hash help history jobs kill let local
    logout mapfile popd pushd read readarray readonly return set shift shopt source suspend times
    trap type typeset ulimit umask unalias unset wait"""
)
SHELL_OPTIONS = r"(?:[-+][euxvfCE]*(?:o (?:pipefail|errexit|nounset|xtrace|noglob))? )*"
# Each pattern matches the arguments, quoted and each followed by a space, that are harmless.
_HARMLESS = {
    **dict.fromkeys(names(": exit return break continue shift type cd pushd popd dirs"), ".*"),
    "command": "-[vV] .*",
    "exec": "",
    "set": SHELL_OPTIONS + "(?:-- .*)?",
    "shopt": "-[su] (?:(?:nullglob|dotglob|failglob|globstar|nocaseglob|nocasematch|lastpipe) )+",
}
# These set the variables that their operands name.
_BINDING_OPTIONS = {
    "read": "-r -s -a= -d= -n= -N= -p= -t= -u=",
    **dict.fromkeys(("mapfile", "readarray"), "-t -d= -n= -s= -u="),
    "unset": "-v",
}
_SETS_VARIABLE = re.compile(r"^-|%[^A-Za-z%]*[hjlLtz]*n")
# With these arguments, the program does exactly what the builtin does.
_LIKE_THE_PROGRAM = {
    "echo": re.compile(r"(?!--(help|version)\0\Z)(?!(-n\0)*-n*[eE]).*", re.S),
    "printf": re.compile(r"(?!-)(?=[^\0]*(%s|\0\Z))([^%\\\0]|%s|\\[nt])*\0.*", re.S),
    "test": re.compile(r"(!\0)?-[defLnrswxz]\0[^\0*]*\0"),
    "[": re.compile(r"(!\0)?-[defLnrswxz]\0[^\0*]*\0\]\0"),
    **dict.fromkeys(("pwd", "true", "false"), re.compile("")),
}


def is_like_its_program(argv: Argv) -> bool:
    pattern = _LIKE_THE_PROGRAM.get(argv[0])
    return not pattern or bool(pattern.fullmatch("".join(word + "\0" for word in argv[1:])))


def is_harmless(words: Sequence[Word], notes: Notes) -> bool:
    """Whether a builtin runs no command. The variables that it sets are added to `notes`."""
    name, arguments = words[0].text, words[1:]
    if name in _HARMLESS:
        text = "".join(shlex.quote(word.text) + " " for word in arguments)
        return bool(re.fullmatch(_HARMLESS[name], text, re.S))
    if name == "let":
        notes.evaluated += arguments
        return not any(word.globs for word in arguments)
    if name == "wait":
        notes.evaluated += arguments
        return all(word.text.isdigit() or word.text == UNKNOWN for word in arguments)
    if name in DECLARATIONS:
        flags = "".join(w.text for w in arguments[:1] if re.fullmatch("-[aAgr]+", w.text))
        for word in arguments[bool(flags) :]:
            variable, equals, _ = word.text.partition("=")
            value = assigned_value(word) if equals else literal("")
            # Bash splits a value into further names unless its own name is typed without quotes.
            is_one = word.is_assignment or word.is_literal
            notes.bindings.append((variable if is_one else UNKNOWN, value))
            notes.declared.update([variable] * len(equals))
            notes.arrays.update([variable] * ("a" in flags.lower()))
            if name == "export":
                notes.exported.add(variable)
        return True
    if name in _BINDING_OPTIONS:
        argv = [word.text for word in arguments]
        parsed = parse(argv, _BINDING_OPTIONS[name], stop_at_operand=True)
        variables = (*parsed.operands, *parsed.values("-a"))
        notes.bindings += [(variable, ANY_WORD) for variable in variables]
        notes.arrays.update(variables if name in ("mapfile", "readarray") else parsed.values("-a"))
        return not (parsed.unknown or any(word.may_shift for word in arguments))
    return False


def may_name_variable(words: Sequence[Word]) -> bool:
    """Whether `test` or `printf` may be given a variable, as in `-v 'a[$(command)]'` or `%n`."""
    if words[0].text == "printf":
        formats = [word for word in words[1:3] if word.text != "--"][:1]
        return any(not f.is_literal or _SETS_VARIABLE.search(f.text) for f in formats)
    may_be_v = (word.text.startswith(("-v", "-" + UNKNOWN, UNKNOWN)) for word in words)
    return any(
        word.splits or word.globs or (after_v and ("[" in word.text or UNKNOWN in word.text))
        for after_v, word in zip(may_be_v, words[1:], strict=False)
    )
