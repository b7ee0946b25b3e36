"""What a shell would remember between commands, and the expansion of words against it."""

import re
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct, field, structs

from ledger.shell.ast import UNKNOWN, Refused, Text, Variable, Word
from ledger.shell.budget import Budget

_BLANKS = re.compile(r"[ \t\n]+")
_WILDCARD = re.compile(r"[*?\[]")
# Takes a folder and a pattern for `fnmatch`, and gives the paths that match. None: no globs.
Globber = Callable[[str, str], Sequence[str]] | None


class Shell(Struct):
    cwd: str
    # The job's environment. `variables` lies on top of it.
    environment: Mapping[str, str]
    variables: dict[str, str] = {}
    exported: frozenset[str] = frozenset()
    options: frozenset[str] = frozenset()
    arguments: tuple[str, ...] = ("bash",)
    previous_cwd: str = ""
    # The folder of the virtualenv that `source` has activated.
    virtualenv: str = ""
    # -N for death by signal N.
    status: int = 0
    is_planning: bool = False
    # Shared with every copy.
    work: Budget = field(default_factory=Budget)

    def copy(self) -> "Shell":
        return structs.replace(self, variables=dict(self.variables))

    def passed_on(self) -> dict[str, str]:
        """The variables that this command line has set for its programs."""
        return {
            name: value
            for name, value in self.variables.items()
            if name in self.exported or name in self.environment
        }

    def value(self, variable: Variable) -> str:
        name = variable.name
        value: str | None
        if name in self.variables:
            value = self.variables[name]
        elif name.isdigit():
            value = self.arguments[int(name)] if int(name) < len(self.arguments) else None
        else:
            value = {
                "?": UNKNOWN if self.is_planning else str(as_shell_status(self.status)),
                "#": str(len(self.arguments) - 1),
                "@": " ".join(self.arguments[1:]) if name == "@" else "",
                "PWD": self.cwd,
                "OLDPWD": self.previous_cwd,
            }.get(name, self.environment.get(name))
        if value is None and variable.default is None and "nounset" in self.options:
            raise Refused("unset_variable", f"${name} is not set, and `set -u` is on. Set it.")
        value = value or variable.default or ""
        self.work.spend_on_text(len(value), 1)
        return _trimmed(value, *variable.trim) if variable.trim else value

    def text(self, word: Word) -> str:
        """Expand without splitting or globs, as for an assignment or a heredoc."""
        if isinstance(word, str):
            return word
        self.work.spend(len(word))
        return "".join(part.text if isinstance(part, Text) else self.value(part) for part in word)

    def fields(self, words: Sequence[Word], glob: Globber) -> tuple[str, ...]:
        fields: list[str] = []
        for word in words:
            if isinstance(word, str):
                fields.append(word)
                continue
            for chunks in self._split(word):
                pattern = "".join(
                    _WILDCARD.sub(r"[\g<0>]", chunk.text) if chunk.quoted else chunk.text
                    for chunk in chunks
                )
                active = "".join(chunk.text for chunk in chunks if not chunk.quoted)
                matches = glob(self.cwd, pattern) if glob and is_pattern(active) else ()
                matches = matches or ["".join(chunk.text for chunk in chunks)]
                fields += matches
                self.work.spend_on_text(sum(map(len, matches)), len(matches) + len(chunks))
        return tuple(fields)

    def _split(self, word: tuple[Text | Variable, ...]) -> list[list[Text]]:
        fields: list[list[Text]] = [[]]
        for part in word:
            if isinstance(part, Text):
                fields[-1].append(part)
                continue
            value = self.value(part)
            values: Sequence[str]
            if not part.quoted:
                values = _BLANKS.split(value)
            elif part.name == "@" and (value or not part.default):
                values = self.arguments[1:]
            else:
                values = [value]
            for index, text in enumerate(values):
                if index:
                    fields.append([])
                if text or part.quoted:
                    fields[-1].append(Text(text, part.quoted))
        return [chunks for chunks in fields if chunks]


def _trimmed(value: str, operator: str, pattern: str) -> str:
    text = pattern.strip("*")
    from_start = operator[0] == "#"
    if text == pattern:
        return value.removeprefix(text) if from_start else value.removesuffix(text)
    before, found, after = (value.partition if operator in ("#", "%%") else value.rpartition)(text)
    if not found:
        return value
    return after if from_start else before


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or -1 < text.find("[") < text.rfind("]")


def as_shell_status(exit_code: int) -> int:
    return 128 - exit_code if exit_code < 0 else exit_code
