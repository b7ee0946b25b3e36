"""Whether an awk program does anything but read its input and print."""

import re

from ledger.policy.programs.options import Parsed
from ledger.policy.programs.rule import Effects
from ledger.shell.ast import UNKNOWN, quoted

_TOKEN = re.compile(
    r"""(?P<blank>[ \t]+|\\\n|#[^\n]*)|(?P<value>"(?:[^"\\\n]|\\.)*"|\d+\.?\d*(?:[eE][-+]?\d+)?)"""
    r"|(?P<name>[A-Za-z_]\w*)|\|\||>=|<=|\+\+|--|.",
    re.S | re.A,
)
# Awks differ over the odder bracket expressions, so those are left out.
_REGEX = re.compile(r"/(?:[^/\\\n\[]|\\.|\[\^?(?!\^)(?:\[:\w+:\]|\\.|[^\[\]\\\n])+\])*/")
_STANDARD_STREAM = re.compile(r'[ \t]*"/dev/std(?:err|out)"[ \t]*(?=[;}\n]|\Z)')
# ARGV and SYMTAB can add input files.
_FORBIDDEN_NAMES = ("system", "ARGV", "SYMTAB", "extension")
_PUNCTUATION = frozenset(("||", ">=", "<=", "++", "--", *"\n{}()[];,+-*/%^!<>=?:~$&."))
_BEFORE_EXPRESSION = frozenset(("print", "printf", "return", "do", "else", "exit", "in"))
# After these, a slash starts a regular expression in some awks and divides in others.
_UNCLEAR = frozenset(("++", "--", "length", "getline", "case", "end of a condition"))


def refine_awk(effects: Effects, parsed: Parsed, cwd: str) -> None:
    culprit = "-f" if parsed.has("-f") else side_effect("".join(parsed.operands[:1]))
    effects.script_end = 2 + len(parsed.arguments) - len(parsed.operands)
    if UNKNOWN in "".join(parsed.operands[:1]):
        effects.kind, effects.why = "project", "its program is computed. Pass values with -v"
    elif culprit:
        effects.kind = "project"
        effects.why = f"{quoted(culprit)} in an awk program can run commands or open files"


def side_effect(program: str) -> str:
    """The first token that is, or may hide, a side effect."""
    at, previous, ends_value = 0, "", False
    opened: list[str] = []
    print_depth: int | None = None
    in_getline = False
    while match := _TOKEN.match(program, at):
        token, at = match[0], match.end()
        if match.lastgroup == "blank":
            continue
        is_name = match.lastgroup == "name"
        is_value = bool(match.lastgroup) and token not in _BEFORE_EXPRESSION
        if token in _FORBIDDEN_NAMES or not (match.lastgroup or token in _PUNCTUATION):
            return token
        if is_name and program[match.start() - 1 : match.start()].isdigit():
            # Awks differ over where a number such as 0xA ends.
            return previous + token
        if token == "/" and (previous in _UNCLEAR or not ends_value or program[at : at + 1] == "="):
            regex = _REGEX.match(program, at - 1)
            if ends_value and previous not in _UNCLEAR:
                # `/=` divides, unless a second slash could close it as a regular expression.
                if regex:
                    return "/="
            elif previous in _UNCLEAR or not regex:
                return token
            else:
                at, is_value = regex.end(), True
        elif token in ("print", "printf"):
            print_depth = len(opened)
        elif token == "getline":
            in_getline = True
        elif token[0] == "<" and in_getline:
            return "getline <"
        elif token[0] == ">" and print_depth is not None and len(opened) <= print_depth:
            if not _STANDARD_STREAM.match(program, at):
                return "print >"
        elif token == "(":
            opened.append(previous)
        elif token == ")" and opened and opened.pop() in ("if", "while", "for", "switch"):
            token = "end of a condition"
        elif not opened and (token in (";", "{", "}") or (token == "\n" and ends_value)):
            print_depth, in_getline = None, False
        previous, ends_value = token, is_value or token in (")", "]", "++", "--")
    return ""
