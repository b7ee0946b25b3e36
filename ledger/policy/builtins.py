"""The commands that change the shell itself, and so have no program."""

import os
from collections.abc import Sequence

from ledger.policy.paths import resolve
from ledger.policy.rule import Argv, names
from ledger.policy.shell import Shell
from ledger.policy.tree import quoted, unsupported

BUILTINS = frozenset(("cd", "export", "set", "exit", ":"))
_RUN_IT = "Run the script as a program, or write its commands out."
REFUSED_BUILTINS = {
    "source": f"{_RUN_IT} The project's virtualenv is already on PATH.",
    ".": f"{_RUN_IT} The project's virtualenv is already on PATH.",
    **dict.fromkeys(("eval", "exec"), "Write the command out, without it."),
    "read": "Use `xargs`, or `for name in words; do ...; done`.",
    "unset": "Use `env -u NAME command`.",
    **dict.fromkeys(("pushd", "popd"), "Use `(cd folder && command)`."),
    **dict.fromkeys(("break", "continue", "return"), "Use `if ...; then ...; fi`, or `exit`."),
    **dict.fromkeys(("declare", "local", "readonly", "typeset", "let"), "Use NAME=value."),
    **dict.fromkeys(
        names("alias trap shopt ulimit umask wait jobs shift builtin mapfile hash history"),
        "Leave it out, or put the commands in a script file and run that.",
    ),
}
_OPTIONS = {"e": "errexit", "u": "nounset"}
_STEERS_THE_SHELL = ("IFS", "CDPATH", "GLOBIGNORE", "PWD", "OLDPWD")


def shell_options(options: frozenset[str], words: Sequence[str]) -> frozenset[str]:
    rest = iter(words)
    for word in rest:
        for letter in word[1:] if word[:1] in ("-", "+") else "?":
            name = next(rest, "") if letter == "o" else _OPTIONS.get(letter)
            if name not in ("errexit", "nounset", "pipefail"):
                raise unsupported(
                    f"The shell option {quoted(name or word)}", "Use -e, -u or -o pipefail."
                )
            options = options | {name} if word[0] == "-" else options - {name}
    return options


def assign(shell: Shell, name: str, value: str) -> None:
    if name in _STEERS_THE_SHELL or not (name.isascii() and name.isidentifier()):
        raise unsupported(f"Setting {quoted(name)}", "Use another variable's name.")
    shell.variables[name] = value


def cd_target(shell: Shell, argv: Argv) -> str:
    operands = [word for word in argv[1:] if word not in ("--", "-P", "-L")]
    if len(operands) != 1:
        raise unsupported("`cd` without exactly one folder", "Name a folder in the workspace.")
    return (shell.previous_cwd or ".") if operands[0] == "-" else operands[0]


def apply(shell: Shell, argv: Argv) -> None:
    """Change the shell as `argv` does when it succeeds."""
    if argv[0] == "cd":
        shell.previous_cwd, shell.cwd = shell.cwd, resolve(shell.cwd, cd_target(shell, argv))
    elif argv[0] == "set":
        shell.options = shell_options(shell.options, argv[1:] or ["set"])
    elif argv[0] == "export":
        for word in argv[1:]:
            name, equals, value = word.partition("=")
            if equals or name.startswith("-"):
                assign(shell, name, value)
            shell.exported |= {name}
    elif argv[0] == "exit" and (
        argv[2:] or not all(n.isdecimal() and len(n) < 10 for n in argv[1:])
    ):
        raise unsupported("This form of `exit`", "Give it one number.")


def cd_failure(shell: Shell, argv: Argv) -> str:
    path = os.path.join(shell.cwd, target := cd_target(shell, argv))
    if os.path.isdir(path):
        return "" if os.access(path, os.X_OK) else f"cd: {target}: Permission denied\n"
    cause = "Not a directory" if os.path.exists(path) else "No such file or directory"
    return f"cd: {target}: {cause}\n"
