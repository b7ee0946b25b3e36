"""The shape of a parsed line, and the error that refuses one."""

from typing import Literal

from msgspec import Struct

# Stands in a word's text for a part that only bash can know. No real argument can hold a NUL.
UNKNOWN = "\0"
# Stands in a word's formula for a part that may be any text.
ANY_TEXT = "`"
DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")


class Refused(Exception):
    """`code` is a key of `verdict.CODES`; `reason` gives the cause and a form that works."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code
        self.reason = reason


def too_large(what: str) -> Refused:
    return Refused("too_large", f"{what}. Split the command or narrow it.")


def quoted(text: str) -> str:
    """The user's text inside a reason."""
    text = text.replace(UNKNOWN, "...")
    if len(text) <= 120:
        return f"`{text}`"
    # Redaction would not recognise the first half of a secret, so no word is cut.
    return f"`{text[: max(text.rfind(' ', 0, 120), text.rfind('/', 0, 120)) + 1]}...`"


class Word(Struct):
    # What people are shown: the text if it is literal, or else the word as it was typed.
    shown: str
    # Without its quotes, and with UNKNOWN for each computed part. Globs stay as written.
    text: str
    # What arithmetic would see: `(n)` for $n, `(0)` for any other number, or ANY_TEXT.
    formula: str
    # A computed part may become any number of arguments.
    splits: bool = False
    globs: bool = False
    # It starts with an unquoted `NAME=`.
    is_assignment: bool = False
    # The commands in its substitutions.
    scripts: "tuple[Script, ...]" = ()

    @property
    def is_literal(self) -> bool:
        return not self.globs and UNKNOWN not in self.text

    @property
    def may_shift(self) -> bool:
        """Whether the words after it may change roles. An empty `-F"$x"` takes the next one."""
        is_bare_option = self.text[:1] == "-" and self.text.rstrip(UNKNOWN)[-1].isalpha()
        return self.splits or self.globs or (is_bare_option and self.text.endswith(UNKNOWN))


def literal(text: str) -> Word:
    return Word(text, text, text)


ANY_WORD = Word("{}", UNKNOWN, ANY_TEXT)


class Redirection(Struct):
    fd: int
    action: Literal["read", "write", "append", "duplicate", "data"]
    target: Word
    # Where a heredoc's lines begin and end in the text that was parsed.
    span: tuple[int, int] = (0, 0)


class Command(Struct):
    # `branching` is a loop, an `if`, a `case` or a test: any of its bodies may run, or none.
    form: Literal["simple", "group", "subshell", "branching", "function"]
    # A simple command's argv, or the words that another form expands.
    words: list[Word] = []
    assignments: list[tuple[str, Word]] = []
    redirections: list[Redirection] = []
    bodies: "list[Script]" = []


class Pipeline(Struct):
    commands: list[Command]
    # What joins it to the pipeline before: ";", "&&" or "||".
    after: str = ";"
    # It is followed by `&`.
    is_background: bool = False


Script = list[Pipeline]


class Notes(Struct):
    """What the parser saw anywhere in a line, besides its commands."""

    # False once there is syntax that only bash can run.
    is_plain: bool = True
    # Every value that a variable may be given.
    bindings: list[tuple[str, Word]] = []
    exported: set[str] = set()
    arrays: set[str] = set()
    # Those that `local`, `declare` or their kin give a value.
    declared: set[str] = set()
    functions: list[str] = []
    # What unquoted expansions may hold that are taken for one word, as $? and $HOME are.
    unsplit: set[str] = set()
    # What bash evaluates as arithmetic.
    evaluated: list[Word] = []
    # Why the line may run commands that cannot be seen, if it may.
    doubts: list[str] = []
