"""The shape of a parsed command, and the error that refuses one."""

from typing import Literal

from msgspec import Struct

# In a plan, this stands for what only the run can know, such as a name from xargs or find.
UNKNOWN = "{}"
USE_A_LOOP = "Use `for name in words; do ...; done`, or `xargs -I{} sh -c '...'`."


class Refused(Exception):
    """`code` is a key of `verdict.CODES`; `reason` gives the cause and a form that works."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code
        self.reason = reason


def unsupported(what: str, instead: str) -> Refused:
    return Refused("unsupported_syntax", f"{what} is not supported. {instead}")


def malformed(what: str) -> Refused:
    return Refused("syntax_error", f"The command does not parse: {what}. Check its quoting.")


def too_large(what: str) -> Refused:
    return Refused("too_large", f"{what}. Split the command or narrow it.")


def quoted(text: str) -> str:
    """The user's text inside a reason."""
    return f"`{text}`" if len(text) <= 120 else f"`{text[:120]}...`"


class Text(Struct, frozen=True):
    text: str
    quoted: bool


class Variable(Struct, frozen=True):
    name: str
    quoted: bool
    default: str | None = None
    # As written in `${NAME%.py}`: the operator, then the pattern.
    trim: tuple[str, str] | None = None


Part = Text | Variable
# A plain string needs no expansion.
Word = str | tuple[Part, ...]


class Redirection(Struct, frozen=True):
    fd: int
    action: Literal["read", "write", "append", "duplicate", "data"]
    target: Word


class Simple(Struct):
    assignments: list[tuple[str, Word]]
    words: list[Word]
    redirections: list[Redirection]


class Group(Struct):
    body: "Script"
    subshell: bool
    redirections: list[Redirection]


class Loop(Struct):
    name: str
    words: list[Word]
    body: "Script"
    redirections: list[Redirection]


class Choice(Struct):
    """`elif` is a Choice inside `otherwise`."""

    condition: "Script"
    body: "Script"
    otherwise: "Script"
    redirections: list[Redirection]


Command = Simple | Group | Loop | Choice


class Pipeline(Struct):
    commands: list[Command]
    # What joins it to the pipeline before: ";", "&&" or "||".
    after: str = ";"
    negated: bool = False
    timed: bool = False


Script = list[Pipeline]
