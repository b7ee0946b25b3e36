"""Which first words of a command a grant can cover, and which to propose. Pure.

A prefix covers one stage: a program with its arguments, in the class that was approved. It never
covers the syntax around it. A redirection that writes, a variable that steers a program, and bash
running text that policy cannot see are stages of their own, which ask as they would anyway.

The one exception is `cat >`. It covers only the stage that writes a heredoc to a file, where
planning could show that as a diff. Those stages are the `edits` below.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from msgspec import Struct

from ledger.config.spellings import Argv, usual_spelling
from ledger.errors import BadInput
from ledger.files import within
from ledger.format.bodies import Stage, written_paths
from ledger.format.vocabulary import Kind

MAX_PREFIX_WORDS = 12
# More than a person would weigh at one key.
MAX_PROPOSED = 4
# A read comes last, because it seldom is what needed the approval.
_MILDEST_FIRST: tuple[Kind, ...] = ("long", "write", "project", "network", "read", "never")
_HEREDOC_EDIT = ("cat", ">")
_CHANGE_FOLDER = ("cd", "pushd", "popd")
_SYNTAX_RULES = ("shell.", "wrapper", "write.redirect")
_EXPANDS = re.compile(r"[$`]|[<>]\(")
_SUBSTITUTES = re.compile(r"`|[$<>]\(")
_SUBCOMMAND = re.compile(r"[A-Za-z][\w:.-]*")
_SCRIPT = re.compile(r"(?!/)[\w./-]*\w\.\w+")
_INTERPRETER = re.compile(
    r"((r?ba|da|a|z|m?k|t?c|fi|pw|tcl|xon|elvi|ya)?sh|nu|i?python|pypy|node(js)?|deno|bun|tsx"
    r"|ts-node|perl|j?ruby|irb|php|lua(jit)?|r|rscript|julia|java|jshell|groovy|scala|elixir"
    r"|guile|racket|osascript|expect)[\d.]*",
    re.I,
)
# Their arguments are code, or name any other program.
_NEVER_PROPOSED = """awk gawk mawk sed find xargs env time watch setsid flock script strace ltrace
    gdb lldb tmux screen parallel busybox sqlite3 psql mysql ed ex vi vim nvim emacs eval shell repl
    console source . trap alias exec command builtin enable hash""".split()  # noqa: SIM905
# The program that follows these words decides what is proposed.
_LAUNCHERS = (
    *[(name,) for name in ("npx", "bunx", "uvx")],
    *[(name, "run") for name in ("uv", "poetry", "pdm", "pipenv", "hatch", "pipx")],
    *[(name, "exec") for name in ("npm", "pnpm", "yarn", "bundle")],
)
# Tools with one job, whose name says enough.
_WHOLE_PROGRAMS = """pytest tox nox mypy pyright black isort flake8 pylint tsc eslint prettier jest
    vitest mocha rspec rubocop phpunit ctest gofmt rustfmt shellcheck mkdir touch cp mv chmod
    sleep""".split()  # noqa: SIM905
_PYTHON_MODULES = ("unittest", "compileall", "py_compile", "venv")


class Prefix(Struct, frozen=True):
    # The first `length` words of the stage at this position, as they were typed. With none, it
    # stands for any heredoc that is written to a file.
    stage: int
    length: int
    # Those words in their usual spelling, with a program's path taken from the workspace.
    words: Argv
    kind: Kind

    @property
    def text(self) -> str:
        return shlex.join(self.words) if self.length else " ".join(self.words)


def prefixes_of(
    stages: Sequence[Stage], position: int, workspace: str, edits: Sequence[int]
) -> Iterator[Prefix]:
    """Each prefix that would cover this stage, the shortest first."""
    stage = stages[position]
    if position in edits:
        yield Prefix(position, 0, _HEREDOC_EDIT, stage.kind)
    if not stage.argv or stage.rule.startswith(_SYNTAX_RULES):
        return
    program = stage.argv[0]
    if "/" in program:
        program = str(PurePosixPath(stage.program or program))
        program = re.sub(f"^{re.escape(workspace)}/", "./", program)
    for length in range(1, min(len(stage.argv), MAX_PREFIX_WORDS, *stage.patterns) + 1):
        words = usual_spelling((program, *stage.argv[1:length]))
        yield Prefix(position, length, words, stage.kind)


def can_be_covered(command: str, stages: Sequence[Stage], position: int) -> bool:
    """Whether policy saw all that this stage will be given, and which program it will start."""
    stage = stages[position]
    is_expanded = any(_EXPANDS.search(stage.argv[at]) for at in stage.patterns)
    if stage.computed or is_expanded or not stage.argv:
        return False
    if stages[0].rule != "shell.bash":
        return True
    if stages[0].kind != "read" or _SUBSTITUTES.search(command):
        return False
    inputs = (word for each in stages if each.rule == "shell.input" for word in each.argv)
    # Bash may be in another folder than policy expects, where a path names another program.
    is_by_path = "/" in usual_spelling(stage.argv)[0] and not stage.argv[0].startswith("/")
    return not is_by_path and not any(map(_EXPANDS.search, inputs))


def stays_in(workspace: str, cwd: str, stages: tuple[Stage, ...]) -> bool:
    """Whether a line runs and writes only there. Undo does not reach a `writable` folder."""
    moves = [stage for stage in stages if stage.argv and stage.argv[0] in _CHANGE_FOLDER]
    places = (cwd, *(path for move in moves for path in move.paths), *written_paths(stages))
    return all(move.paths for move in moves) and all(within(path, workspace) for path in places)


def chosen(text: str, stages: Sequence[Stage], workspace: str, edits: Sequence[int]) -> Prefix:
    """What a person's words stand for. Of several stages that they begin, the mildest counts."""
    try:
        typed = tuple(shlex.split(text))
    except ValueError:
        raise _bad_prefix(text, "has a quote that is not closed") from None
    if not 0 < len(typed) <= MAX_PREFIX_WORDS:
        raise _bad_prefix(text, f"must have from 1 to {MAX_PREFIX_WORDS} words")
    wanted, found = usual_spelling(typed), list[Prefix]()
    for position, stage in enumerate(stages):
        for prefix in prefixes_of(stages, position, workspace, edits):
            if wanted in (
                prefix.words,
                usual_spelling(stage.argv[: prefix.length] or prefix.words),
            ):
                found.append(prefix)
    if not found:
        raise _bad_prefix(text, "does not begin a command of this request")
    return min(found, key=lambda prefix: _MILDEST_FIRST.index(prefix.kind))


def _bad_prefix(text: str, fault: str) -> BadInput:
    return BadInput(
        f"The prefix {text[:200]!r} {fault}. Nothing was approved. Give the first whole words of "
        'a program in its stages, with no wildcard or redirection, as in "git commit".'
    )


def proposed(
    stages: Sequence[Stage], asking: Sequence[int], workspace: str, edits: Sequence[int]
) -> list[Prefix]:
    """For the stages at the positions in `asking`, wherever a prefix is narrow enough to offer."""
    found: dict[Argv, Prefix] = {}
    for position in asking:
        if prefixes := list(prefixes_of(stages, position, workspace, edits)):
            words, kind = prefixes[-1].words, stages[position].kind
            words = _HEREDOC_EDIT if position in edits else words[: _sensible_length(words, kind)]
            found |= {prefix.words: prefix for prefix in prefixes if prefix.words == words}
    return list(found.values()) if len(found) <= MAX_PROPOSED else []


def _sensible_length(words: Argv, kind: Kind) -> int:
    """How many words name one task. Zero where no prefix would, as for an interpreter."""
    name, second, third, *_ = posixpath.basename(words[0]), *words[1:], "", ""
    if kind == "network":
        # What is sent cannot be taken back.
        return 2 * (name == "git" and second in ("fetch", "pull"))
    if kind == "write" and name == "sed":
        # A script that starts a program would be in another class.
        return 2 * second.startswith(("-i", "--in-place"))
    if name in _WHOLE_PROGRAMS or (name == "make" and second[:1] in ("", "-")):
        return 1
    if name in _NEVER_PROPOSED or kind != ("write" if name == "git" else "project"):
        return 0
    for launcher in _LAUNCHERS:
        if words[: len(launcher)] == launcher:
            inner = usual_spelling(words[len(launcher) :] or ("-",))
            length = 0 if inner[0].startswith("-") else _sensible_length(inner, kind)
            return length and len(words) - len(inner) + length
    if words[:2] == ("python", "-m"):
        return 3 * (third in _PYTHON_MODULES)
    if second == "run" and name != "cargo":
        return 3 * bool(_names_a_task(third) or _SCRIPT.fullmatch(third))
    if name in ("bun", "deno") and second in ("test", "lint", "fmt", "check"):
        return 2
    if _INTERPRETER.fullmatch(name):
        # As in `python manage.py test`.
        return (2 + (second.endswith("manage.py") and _names_a_task(third))) * _is_script(second)
    if words[0].startswith("./"):
        return 1 + _names_a_task(second)
    return 2 * (_names_a_task(second) and second not in ("dlx", "x"))


def _names_a_task(word: str) -> bool:
    is_program = word in _NEVER_PROPOSED or _is_interpreter(word)
    return bool(_SUBCOMMAND.fullmatch(word)) and not is_program


def _is_script(word: str) -> bool:
    return bool(_SCRIPT.fullmatch(word)) and not word.startswith("-")


def _is_interpreter(word: str) -> bool:
    return bool(_INTERPRETER.fullmatch(posixpath.basename(word)))


def reach(prefixes: Sequence[Prefix], workspace: str) -> str:
    """What remembering them allows, as a sentence for the approver."""
    listed = " or ".join(dict.fromkeys(f"`{each.text}`" for each in prefixes if each.length))
    covered = [f"command that begins {listed}, with any further arguments"] if listed else []
    if not all(prefix.length for prefix in prefixes):
        covered.append("heredoc that is written to a file, whatever its text")
    text = f"Every {', and every '.join(covered)}, in {workspace}."
    if any(_runs_any_code(prefix.words) for prefix in prefixes):
        return f"{text} That is any code at all."
    if any(prefix.kind == "project" for prefix in prefixes):
        return f"{text} It runs the project's code, whatever that has become."
    return text


def _runs_any_code(words: Argv) -> bool:
    operands = [word for word in words if not word.startswith("-")]
    return words in _LAUNCHERS or (bool(operands) and _is_interpreter(operands[-1]))
