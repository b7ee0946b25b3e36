"""The part of bash's grammar that we wire ourselves. Everything else is refused by name."""

import re

from msgspec import structs

from ledger.shell.ast import (
    USE_A_LOOP,
    Choice,
    Command,
    Group,
    Loop,
    Pipeline,
    Redirection,
    Script,
    Simple,
    Text,
    Word,
    malformed,
    quoted,
    too_large,
    unsupported,
)
from ledger.shell.budget import WORD_STEPS, Budget
from ledger.shell.words import expand_braces, heredoc_word, read_heredoc, read_word, simplest

MAX_NESTING = 16
_END = r"(?=[ \t\n;&|<>()]|\Z)"
# Groups: an operator; a plain word; a word that is one quoted string. None: any other word.
_TOKEN = re.compile(
    r"(?:[ \t]|\\\n)*(?:#[^\n]*)?(?:"
    r"(\d*(?:<<<|<<-|<<|<&|<>|<\(|<|>>|>&|>\||>\(|>)|&>>|&>|&&|\|\||\|&|;;|\(\(|[\n;&|()]|\Z)"
    rf"""|((?!~)[^ \t\n;&|<>()'"\\$`{{*?\[=]+){_END}"""
    rf"""|('[^']*'|"[^"\\$`]*"){_END}|)""",
    re.A,
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=", re.A)
_UNARY_TEST = re.compile("-[defLnrswxz]")
_CLOSERS = frozenset(("then", "elif", "else", "fi", "do", "done", "}"))
_SCRIPT = "Write the commands out, or put them in a script file and run that."
_BACKGROUND = "Run it in the foreground with a longer timeout: the call returns a handle."
_UNSUPPORTED = {
    "while": ("A `while` loop", USE_A_LOOP),
    "until": ("An `until` loop", USE_A_LOOP),
    "select": ("A `select` loop", USE_A_LOOP),
    "case": ("A `case` statement", "Use `if test ...; then ...; fi`."),
    "function": ("A function definition", _SCRIPT),
    "coproc": ("A coprocess", _BACKGROUND),
    "((": ("The arithmetic command `(( ))`", "Use `expr` or `test`."),
    "&": ("A background job (`&`)", _BACKGROUND),
    "<(": ("Process substitution `<(...)`", "Use a pipe, with `-` as the file's name."),
    ">(": ("Process substitution `>(...)`", "Use a pipe."),
}


def parse(source: str, work: Budget) -> tuple[Script, tuple[str, ...]]:
    """The script, and its words and operators in order."""
    parser = _Parser(source, work)
    script = parser.script(0)
    if parser.token != "":
        raise parser.unexpected()
    while parser.seen and parser.seen[-1] == ";":
        parser.seen.pop()
    return script, tuple(parser.seen)


class _Parser:
    """Holds one token: `token` is its source, and `word` is None if it is an operator."""

    def __init__(self, source: str, work: Budget) -> None:
        work.spend(len(source) // 8)
        self.source = source
        self.work = work
        self.at = 0
        self.token = ""
        self.word: Word | None = None
        self.pieces: list[str] = []
        self.seen: list[str] = []
        # Bodies start after the next newline; each replaces its entry in a list of redirections.
        self.heredocs: list[tuple[list[Redirection], int, bool, bool]] = []
        self.advance()

    def advance(self) -> None:
        self.work.spend(WORD_STEPS)
        match = _TOKEN.match(self.source, self.at)
        assert match
        self.at = match.end()
        self.pieces = []
        group = match.lastindex
        if group is None:
            parts, self.pieces, self.at = read_word(self.source, self.at, self.work)
            self.token = "".join(self.pieces)
            self.word = simplest(parts)
            self.seen.append(self.word if isinstance(self.word, str) else self.token)
        elif group > 1:
            self.token = match[group]
            self.word = self.token if group == 2 else self.token[1:-1]
            self.seen.append(self.word)
        else:
            self.token, self.word = match[1], None
            if self.token not in ("\n", ""):
                self.seen.append(self.token)
            elif self.heredocs:
                self.read_heredocs()

    def read_heredocs(self) -> None:
        for redirections, index, strip_tabs, literal in self.heredocs:
            delimiter = redirections[index].target
            assert isinstance(delimiter, str)
            body, self.at = read_heredoc(self.source, self.at, delimiter, strip_tabs)
            text = body if literal else heredoc_word(body, self.work)
            redirections[index] = Redirection(0, "data", text)
        self.heredocs = []

    def unexpected(self) -> Exception:
        if known := _UNSUPPORTED.get(self.token):
            return unsupported(*known)
        if self.token == "(":
            return unsupported(
                "A function, array, extended glob or bare `(`", "Quote a literal parenthesis."
            )
        if self.token in ("", "\n"):
            return malformed("a line ends too early")
        return malformed(f"{quoted(self.token)} is out of place")

    def expect(self, token: str) -> None:
        if self.token != token:
            raise self.unexpected() if self.token else malformed(f"`{token}` is missing")
        self.advance()

    def skip_newlines(self) -> None:
        while self.token == "\n":
            self.advance()

    def script(self, depth: int) -> Script:
        if depth > MAX_NESTING:
            raise too_large(f"The command nests over {MAX_NESTING} levels deep")
        script: Script = []
        self.skip_newlines()
        while self.token not in ("", ")") and self.token not in _CLOSERS:
            script.append(self.pipeline(";", depth))
            while (operator := self.token) in ("&&", "||"):
                self.advance()
                self.skip_newlines()
                script.append(self.pipeline(operator, depth))
            if self.token == "\n":
                self.seen.append(";")
            elif self.token != ";":
                break
            self.advance()
            self.skip_newlines()
        if depth and not script:
            raise self.unexpected()
        return script

    def pipeline(self, after: str, depth: int) -> Pipeline:
        pipeline = Pipeline([], after)
        while self.token in ("!", "time"):
            pipeline.negated ^= self.token == "!"
            pipeline.timed |= self.token == "time"
            self.advance()
        pipeline.commands.append(self.command(depth))
        while self.token in ("|", "|&"):
            if self.token == "|&":
                pipeline.commands[-1].redirections.append(Redirection(2, "duplicate", "1"))
            self.advance()
            self.skip_newlines()
            pipeline.commands.append(self.command(depth))
        return pipeline

    def command(self, depth: int) -> Command:
        command: Command
        if (opener := self.token) in ("(", "{"):
            self.advance()
            command = Group(self.script(depth + 1), opener == "(", [])
            self.expect(")" if opener == "(" else "}")
        elif opener == "for":
            command = self.loop(depth + 1)
        elif opener == "if":
            command = self.choice(depth + 1)
            self.expect("fi")
        elif opener == "[[":
            command = self.conditional()
        elif opener in _UNSUPPORTED or opener in _CLOSERS or opener == "!":
            raise self.unexpected()
        else:
            return self.simple()
        while self.at_redirection():
            self.redirection(command.redirections)
        return command

    def loop(self, depth: int) -> Loop:
        self.advance()
        name = self.token
        if not (name.isascii() and name.isidentifier()):
            raise unsupported("This form of `for` loop", USE_A_LOOP)
        self.advance()
        self.expect("in")
        words: list[Word] = []
        while self.word is not None:
            self.take_word(words)
        self.expect("\n" if self.token == "\n" else ";")
        self.skip_newlines()
        self.expect("do")
        body = self.script(depth)
        self.expect("done")
        return Loop(name, words, body, [])

    def choice(self, depth: int) -> Choice:
        self.advance()
        condition = self.script(depth)
        self.expect("then")
        choice = Choice(condition, self.script(depth), [], [])
        if self.token == "elif":
            choice.otherwise = [Pipeline([self.choice(depth + 1)])]
        elif self.token == "else":
            self.advance()
            choice.otherwise = self.script(depth)
        return choice

    def conditional(self) -> Simple:
        """With one operand, `[[ ]]` is `test` with that operand quoted."""
        self.advance()
        words: list[Word] = ["test"]
        if self.token == "!":
            self.take_word(words)
        if _UNARY_TEST.fullmatch(self.token):
            self.take_word(words)
            operand = self.word
            self.advance()
            if operand is not None and self.token == "]]":
                self.advance()
                if not isinstance(operand, str):
                    operand = tuple(structs.replace(part, quoted=True) for part in operand)
                return Simple([], [*words, operand], [])
        raise unsupported("This form of `[[ ]]`", "Use `test` or `[ ]`.")

    def simple(self) -> Simple:
        simple = Simple([], [], [])
        while True:
            if self.word is None:
                if not self.at_redirection():
                    break
                self.redirection(simple.redirections)
            elif not simple.words and self.pieces and (name := _ASSIGNMENT.match(self.token)):
                if name[0].endswith("+="):
                    raise unsupported("Appending with `+=`", 'Use NAME="$NAME more".')
                value = simplest(read_word(self.token, name.end(), self.work)[0])
                simple.assignments.append((name[0][:-1], value))
                self.advance()
            else:
                self.take_word(simple.words)
        if not (simple.words or simple.assignments or simple.redirections):
            raise self.unexpected()
        return simple

    def take_word(self, words: list[Word]) -> None:
        assert self.word is not None
        if "{" in self.pieces and self.token != "{}":
            sources = expand_braces(self.pieces, self.work)
            words += (simplest(read_word(source, 0, self.work)[0]) for source in sources if source)
        else:
            words.append(self.word)
        self.advance()

    def at_redirection(self) -> bool:
        return self.word is None and ("<" in self.token or ">" in self.token)

    def redirection(self, redirections: list[Redirection]) -> None:
        written = self.token
        operator = written.lstrip("0123456789")
        if operator in _UNSUPPORTED:
            raise unsupported(*_UNSUPPORTED[operator])
        number = written.removesuffix(operator)
        self.advance()
        target = self.word
        if target is None:
            raise self.unexpected()
        if operator[0] == "<":
            known = number in ("", "0") and operator not in ("<&", "<>")
        else:
            known = number in ("", "1", "2") and (operator != ">&" or target in ("1", "2"))
        names_a_file = not operator.startswith("<<")
        if not known or (names_a_file and len(expand_braces(self.pieces, self.work)) > 1):
            raise unsupported(
                f"The redirection {quoted(written + self.token)}",
                "Use <, >, >>, 2>, &>, 2>&1, >&2 or a heredoc, with one file.",
            )
        if operator in ("<<", "<<-"):
            if not isinstance(target, str):
                raise unsupported("This heredoc delimiter", "Use a plain word, such as 'EOF'.")
            literal = self.token != target
            self.heredocs.append((redirections, len(redirections), operator == "<<-", literal))
            redirections.append(Redirection(0, "data", target))
        elif operator == "<<<":
            line = target + "\n" if isinstance(target, str) else (*target, Text("\n", True))
            redirections.append(Redirection(0, "data", line))
        elif operator == "<":
            redirections.append(Redirection(0, "read", target))
        elif operator == ">&":
            redirections.append(Redirection(int(number or 1), "duplicate", target))
        else:
            appends = operator.endswith(">>")
            redirections.append(
                Redirection(int(number or 1), "append" if appends else "write", target)
            )
            if operator[0] == "&":
                redirections.append(Redirection(2, "duplicate", "1"))
        self.advance()
