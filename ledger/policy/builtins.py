"""The commands that change the shell itself, and so have no program."""

import os
from collections.abc import Sequence

from ledger.policy.paths import resolve
from ledger.policy.programs.rule import Argv, names
from ledger.shell.ast import USE_A_LOOP, quoted, unsupported
from ledger.shell.state import Shell

BUILTINS = frozenset(("cd", "export", "set", "exit", ":", "break", "continue", "source", "."))
REFUSED_BUILTINS = {
    "deactivate": "Leave it out: a virtualenv is active only until the command line ends.",
    **dict.fromkeys(("eval", "exec"), "Write the command out, without it."),
    "read": USE_A_LOOP,
    "unset": "Use `env -u NAME command`.",
    **dict.fromkeys(("pushd", "popd"), "Use `(cd folder && command)`."),
    "return": "Use `exit`.",
    **dict.fromkeys(("declare", "local", "readonly", "typeset", "let"), "Use NAME=value."),
    **dict.fromkeys(
        names("alias trap shopt ulimit umask wait jobs shift builtin mapfile hash history"),
        "Leave it out, or put the commands in a script file and run that.",
    ),
}
_OPTIONS = {"e": "errexit", "u": "nounset", "x": "xtrace"}
_STEERS_THE_SHELL = ("IFS", "CDPATH", "GLOBIGNORE", "PWD", "OLDPWD")


def shell_options(options: frozenset[str], words: Sequence[str]) -> frozenset[str]:
    rest = iter(words)
    for word in rest:
        for letter in word[1:] if word[:1] in ("-", "+") else "?":
            name = next(rest, "") if letter == "o" else _OPTIONS.get(letter)
            if name not in (*_OPTIONS.values(), "pipefail"):
                raise unsupported(
                    f"The shell option {quoted(name or word)}", "Use -e, -u, -x or -o pipefail."
                )
            options = options | {name} if word[0] == "-" else options - {name}
    return options


def assign(shell: Shell, name: str, value: str) -> None:
    if name in _STEERS_THE_SHELL or not (name.isascii() and name.isidentifier()):
        raise unsupported(f"Setting {quoted(name)}", "Use another variable's name.")
    shell.variables[name] = value


def _cd_target(shell: Shell, argv: Argv) -> str:
    operands = [word for word in argv[1:] if word not in ("--", "-P", "-L")]
    if len(operands) != 1:
        raise unsupported("`cd` without exactly one folder", "Name a folder in the workspace.")
    return (shell.previous_cwd or ".") if operands[0] == "-" else operands[0]


def _virtualenv(argv: Argv) -> str:
    if len(argv) != 2 or argv[1].split("/")[-2:] != ["bin", "activate"]:
        raise unsupported(
            "`source` of anything but a virtualenv's bin/activate",
            "Use `export NAME=value`, or put the commands in a script file and run that.",
        )
    return argv[1].removesuffix("bin/activate") or "."


def paths_read(shell: Shell, argv: Argv) -> list[str]:
    if argv[0] == "cd":
        return [_cd_target(shell, argv)]
    if argv[0] in ("source", "."):
        return [_virtualenv(argv)]
    return []


def _activate(shell: Shell, folder: str) -> None:
    """What the script would do. It is never run, so what it holds does not matter."""
    shell.virtualenv = folder
    search_path = shell.variables.get("PATH", shell.environment["PATH"])
    changed = {"VIRTUAL_ENV": folder, "PATH": f"{folder}/bin:{search_path}"}
    shell.work.spend_on_text(len(search_path), len(shell.environment))
    shell.environment = {**shell.environment, **changed}
    shell.variables.update({n: value for n, value in changed.items() if n in shell.variables})


def apply(shell: Shell, argv: Argv) -> None:
    """Change the shell as `argv` does when it succeeds."""
    if argv[0] == "cd":
        shell.previous_cwd, shell.cwd = shell.cwd, resolve(shell.cwd, _cd_target(shell, argv))
    elif argv[0] in ("source", "."):
        _activate(shell, resolve(shell.cwd, _virtualenv(argv)))
    elif argv[0] in ("break", "continue") and argv[1:]:
        raise unsupported(f"`{argv[0]}` with a number", "Leave one loop at a time.")
    elif argv[0] == "set":
        shell.options = shell_options(shell.options, argv[1:] or ["set"])
    elif argv[0] == "export":
        for word in argv[1:]:
            name, equals, value = word.partition("=")
            if equals or name.startswith("-"):
                assign(shell, name, value)
        shell.exported |= {word.partition("=")[0] for word in argv[1:]}
    elif argv[0] == "exit" and (
        argv[2:] or not all(n.isdecimal() and len(n) < 10 for n in argv[1:])
    ):
        raise unsupported("This form of `exit`", "Give it one number.")


def failure(shell: Shell, argv: Argv) -> str:
    """The message with which `argv` fails here and now, if it does."""
    if argv[0] in ("source", "."):
        settings = os.path.join(shell.cwd, _virtualenv(argv), "pyvenv.cfg")
        if not os.path.isfile(settings):
            return f"{argv[0]}: {argv[1]}: No such virtualenv\n"
    return _cd_failure(shell, argv) if argv[0] == "cd" else ""


def _cd_failure(shell: Shell, argv: Argv) -> str:
    path = os.path.join(shell.cwd, target := _cd_target(shell, argv))
    if os.path.isdir(path):
        return "" if os.access(path, os.X_OK) else f"cd: {target}: Permission denied\n"
    cause = "Not a directory" if os.path.exists(path) else "No such file or directory"
    return f"cd: {target}: {cause}\n"
