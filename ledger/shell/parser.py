"""Reads bash's grammar, to see every command in a line. Running them is not its job.

Where bash might read a text in another way than we do, the parser stops. The commands seen until
then are kept, and policy counts the rest as project code.

tree-sitter-bash 0.25 would not do: it joins the line after a three-stage pipeline to the last
stage, without an error.
"""

import os
import re
from collections.abc import Mapping

from msgspec import Struct, structs

from ledger.shell import ast
from ledger.shell.ast import Command, Notes, Pipeline, Redirection, Refused, Script, Word, literal
from ledger.shell.budget import WORD_STEPS, Budget
from ledger.shell.words import Unreadable, WordReader

_CHECK_SECONDS = 2
_END = r"(?=[ \t\n;&|()]|[<>](?!\()|\Z)"
# The groups are an operator, a bare word, and a word that is one quoted string.
_TOKEN = re.compile(
    r"(?:[ \t]|\\\n)*(?:#[^\n]*)?(?:"
    r"(\d{0,9}(?:<<[<-]?|<[&>]|>[>&|]|[<>](?!\())|&>>?|&&|\|[|&]|;;&?|;&|\(\(|[\n;&|()]|\Z)"
    rf"""|([^ \t\n;&|<>()'"\\$`{{*?\[~]+){_END}"""
    rf"""|('[^']*'|"[^"\\$`]*"){_END}|)""",
    re.A,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[\w$+-]+\])?(\+?)=", re.A)
# Bash joins continued lines before it reads them, which can put an expansion together.
_SPLIT_EXPANSION = re.compile(r"[$(]\\\n|\$\w+(?:\\\n)+\w")
_HEREDOC_LINE = re.compile(r"([^\n]*)(?:\n|\Z)")
_CONTINUED_HEREDOC_LINE = re.compile(r"((?:[^\\\n]|\\.?)*)(?:\n|\Z)", re.S)
_ENDS_CASE = (";;", ";&", ";;&")
_CLOSERS = {"", ")", "}", "then", "elif", "else", "fi", "do", "done", "esac", *_ENDS_CASE}
_OPENERS = ("(", "{", "((", "[[", "if", "while", "until", "for", "select", "case", "function")
_COMPARES_NUMBERS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge", "-v")


class ParsedLine(Struct):
    script: Script
    # Its words and operators, in order.
    words: tuple[str, ...]
    # If false, `script` has only the simple commands that came before the parser stopped.
    is_whole: bool


def parse(source: str, notes: Notes, known: Mapping[str, str], budget: Budget) -> ParsedLine:
    budget.spend(len(source) // 8)
    parser = _Parser(source, notes, known, budget, 0)
    try:
        script = parser.whole(0, "")
        is_whole = not ("\\\n" in source and _SPLIT_EXPANSION.search(source))
    except Unreadable:
        script, is_whole = [Pipeline([command]) for command in parser.simple_commands], False
    while parser.seen[-1:] == [";"]:
        parser.seen.pop()
    return ParsedLine(script, tuple(parser.seen), is_whole)


def check_syntax(bash: str, source: str) -> None:
    """Refuse what is not bash, in bash's own words. With -n, bash runs none of the text."""
    import subprocess

    options = ("-O", "extglob") if "extglob" in source else ()
    try:
        done = subprocess.run(
            ("bash", "--noprofile", "--norc", *options, "-n"),
            executable=bash or "/bin/bash",
            input=os.fsencode(source),
            env={},
            capture_output=True,
            timeout=_CHECK_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        # The line is project code anyway, and bash will report any fault when it runs.
        return
    if done.returncode:
        faults = done.stderr.decode(errors="replace").replace("bash: ", "").splitlines()
        fault = "; ".join(line[:200] for line in faults[:3])
        fault += ". Its lines end in CRLF, and bash needs LF alone." * ("\r\n" in source)
        raise Refused("syntax_error", f"This is not valid bash, so nothing ran. Bash says: {fault}")


class _Parser(WordReader):
    """Holds one token: `token` is its source, and `word` is None if it is an operator."""

    def whole(self, start: int, closer: str) -> Script:
        self.at, self.token, self.closer = start, "", closer
        self.word: Word | None = None
        self.seen: list[str] = []
        self.simple_commands: list[Command] = []
        # Bodies start after the next newline. The flags say: strip tabs, expand nothing.
        self.heredocs: list[tuple[Redirection, bool, bool]] = []
        self.descend()
        self.advance()
        script = self.script(may_be_empty=True)
        if self.token != closer or self.heredocs:
            raise Unreadable
        return script

    def nested_script(self, backticks: str | None = None) -> Script:
        if backticks is not None:
            return self.reader_of(backticks).whole(0, "")
        inner = self.reader_of(self.source)
        script = inner.whole(self.at, ")")
        if self.heredocs and "\n" in self.source[self.at : inner.at]:
            raise Unreadable
        self.at = inner.at
        return script

    def reader_of(self, source: str) -> "_Parser":
        reader = _Parser(source, self.notes, self.known, self.budget, self.depth)
        reader.heredocs = []
        return reader

    def advance(self) -> None:
        self.budget.spend(WORD_STEPS)
        match = self.take(_TOKEN)
        assert match
        if match.lastindex == 1:
            self.token, self.word = match[1], None
            if self.token not in ("\n", ""):
                self.seen.append(self.token)
            while self.token in ("\n", "") and self.heredocs:
                self.read_heredoc(*self.heredocs.pop(0))
            return
        if match.lastindex:
            self.token = match[match.lastindex]
            self.word = literal(match[2] or self.token[1:-1])
        else:
            self.word = self.read_word()
            self.token = self.source[match.end() : self.at]
            self.word.is_assignment = bool(_ASSIGNMENT.match(self.token))
        self.seen.append(self.token if self.word.globs else self.word.shown)

    def read_heredoc(self, redirection: Redirection, strips_tabs: bool, is_literal: bool) -> None:
        delimiter, lines, start = redirection.target.text, [], self.at
        while self.at < len(self.source):
            match = self.take(_HEREDOC_LINE if is_literal else _CONTINUED_HEREDOC_LINE)
            assert match
            line = match[1].replace("\\\n", "")
            line = line.lstrip("\t") if strips_tabs else line
            if line == delimiter:
                break
            if self.closer and line.startswith(delimiter) and ")" in line:
                # Inside a substitution, bash lets `EOF)` end the heredoc.
                raise Unreadable
            lines.append(line + "\n")
            redirection.span = start, self.at
        else:
            # Bash takes the end of the text for the delimiter, and prints a warning.
            self.notes.is_plain = False
        redirection.target = literal(body := "".join(lines))
        if not is_literal:
            redirection.target = self.reader_of(body).read_heredoc_text()

    def accept(self, *tokens: str) -> bool:
        if found := self.token in tokens:
            self.advance()
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise Unreadable

    def take_word(self) -> Word:
        if (word := self.word) is None:
            raise Unreadable
        self.advance()
        return word

    def skip_newlines(self) -> None:
        while self.accept("\n"):
            pass

    def script(self, closer: str = "", *, may_be_empty: bool = False) -> Script:
        self.descend()
        script: Script = []
        self.skip_newlines()
        while self.token not in _CLOSERS:
            chain = [self.pipeline(";")]
            while (operator := self.token) in ("&&", "||"):
                self.advance()
                self.skip_newlines()
                chain.append(self.pipeline(operator))
            if self.token == "&":
                self.notes.is_plain = False
                chain = [Pipeline([Command("subshell", bodies=[chain])], is_background=True)]
            script += chain
            self.seen += [";"] * (self.token == "\n")
            if not self.accept(";", "&", "\n"):
                break
            self.skip_newlines()
        if not (script or may_be_empty):
            raise Unreadable
        self.depth -= 1
        if closer:
            self.expect(closer)
        return script

    def pipeline(self, after: str) -> Pipeline:
        while (keyword := self.token) in ("!", "time", "coproc"):
            self.notes.is_plain = False
            if keyword == "coproc":
                self.doubt("policy does not follow `coproc`")
            self.advance()
            if keyword == "time":
                self.accept("-p")
        commands = [self.command()]
        while self.token in ("|", "|&"):
            if self.token == "|&":
                commands[-1].redirections.append(Redirection(2, "duplicate", literal("1")))
            self.advance()
            self.skip_newlines()
            commands.append(self.command())
        return Pipeline(commands, after)

    def command(self) -> Command:
        if self.token in _CLOSERS or self.token in ("!", "coproc"):
            raise Unreadable
        if self.token not in _OPENERS:
            return self.simple()
        self.notes.is_plain = False
        command = self.compound()
        while self.redirection(command.redirections):
            pass
        return command

    def compound(self) -> Command:
        if self.token == "((":
            return Command("branching", [self.arithmetic()])
        if self.accept("("):
            return Command("subshell", bodies=[self.script(")")])
        if self.accept("{"):
            return Command("group", bodies=[self.script("}")])
        if self.accept("while", "until"):
            return Command("branching", bodies=[self.script("do"), self.script("done")])
        if self.accept("function"):
            return self.function(self.take_word())
        if self.accept("[["):
            return self.test()
        if self.accept("for", "select"):
            return self.loop()
        if self.accept("case"):
            return self.case()
        bodies: list[Script] = []
        while self.accept("elif" if bodies else "if"):
            bodies += self.script("then"), self.script()
        if self.accept("else"):
            bodies.append(self.script())
        self.expect("fi")
        return Command("branching", bodies=bodies)

    def arithmetic(self) -> Word:
        word = self.read_arithmetic("))")
        self.seen += word.shown, "))"
        self.advance()
        return word

    def function(self, name: Word) -> Command:
        self.notes.is_plain = False
        if self.accept("("):
            self.expect(")")
        self.skip_newlines()
        if self.token not in _OPENERS[:-1]:
            raise Unreadable
        self.notes.functions.append(name.text)
        return Command("function", bodies=[[Pipeline([self.command()])]])

    def test(self) -> Command:
        """Inside `[[ ]]`, operators only join words. A regular expression may hold any of them."""
        words: list[Word] = []
        opened = 0
        while opened or not self.accept("]]"):
            if self.token in ("", "\n"):
                raise Unreadable
            if self.token in ("&&", "||") and not opened:
                # Any other newline may end what we took for a comment, and bash for a pattern.
                self.skip("\n")
            elif self.word:
                words.append(self.word)
            else:
                opened += self.token.count("(") - self.token.count(")")
            self.advance()
        for index, word in enumerate(words):
            if word.text in _COMPARES_NUMBERS:
                self.notes.evaluated += words[index - 1 : index] * (word.text != "-v")
                self.notes.evaluated += words[index + 1 : index + 2]
        return Command("branching", words)

    def loop(self) -> Command:
        if self.token == "((":
            words = [self.arithmetic()]
        else:
            name = self.take_word().text
            self.skip_newlines()
            words = [] if self.accept("in") else [ast.ANY_WORD]
            while self.word and words != [ast.ANY_WORD]:
                words.append(self.take_word())
            self.notes.bindings += [(name, word) for word in words]
        self.accept(";")
        self.skip_newlines()
        self.expect("do")
        return Command("branching", words, bodies=[self.script("done")])

    def case(self) -> Command:
        command = Command("branching", [self.take_word()])
        self.skip_newlines()
        self.expect("in")
        self.skip_newlines()
        while not self.accept("esac"):
            self.accept("(")
            command.words.append(self.take_word())
            while self.accept("|"):
                command.words.append(self.take_word())
            self.expect(")")
            command.bodies.append(self.script(may_be_empty=True))
            if not self.accept(*_ENDS_CASE) and self.token != "esac":
                raise Unreadable
            self.skip_newlines()
        return command

    def simple(self) -> Command:
        command = Command("simple")
        self.simple_commands.append(command)
        while self.word or self.redirection(command.redirections):
            may_assign = not command.words or self.source.startswith("(", self.at)
            if self.word and may_assign and (start := _ASSIGNMENT.match(self.token)):
                if not command.words:
                    command.assignments += self.assignment(start)
                elif command.words[0].text in ast.DECLARATIONS:
                    command.words.append(self.declared_list(start))
                else:
                    raise Unreadable
            elif self.word:
                command.words.append(self.take_word())
        if self.token == "(" and len(command.words) == 1 and not command.assignments:
            return self.function(self.simple_commands.pop().words[0])
        if not (command.words or command.assignments or command.redirections):
            raise Unreadable
        return command

    def assignment(self, start: re.Match[str]) -> list[tuple[str, Word]]:
        """The name with its value, or with each element of an array."""
        self.notes.is_plain = False
        name, subscript, appends = start.groups("")
        is_list = self.token == start[0] and self.source.startswith("(", self.at)
        values = [assigned_value(self.take_word(), ast.UNKNOWN * len(appends))]
        if subscript or is_list:
            self.notes.arrays.add(name)
            self.notes.evaluated.append(literal(re.sub(r"\$([A-Za-z]\w*)", r"(\1)", subscript)))
        if is_list:
            self.expect("(")
            while not self.accept(")"):
                if self.token.startswith("["):
                    self.doubt(f"bash may evaluate the keys in the list for {ast.quoted(name)}")
                values += [] if self.accept("\n") else [self.take_word()]
        return [(name, value) for value in values]

    def declared_list(self, start: re.Match[str]) -> Word:
        """In `local l=(a b)`, the builtin is judged as if it were given only the name."""
        self.notes.bindings += (values := self.assignment(start))
        shown = " ".join(value.shown for _, value in values[1:])
        scripts = tuple(script for _, value in values for script in value.scripts)
        return Word(f"{start[0]}({shown})", start[1], start[1], scripts=scripts)

    def redirection(self, redirections: list[Redirection]) -> bool:
        """Read one redirection, if one is next."""
        operator = self.token.lstrip("0123456789")
        if self.word or not ("<" in operator or ">" in operator):
            return False
        fd = int(self.token.removesuffix(operator) or operator[0] != "<")
        self.advance()
        if (target := self.word) is None:
            raise Unreadable
        if operator in ("<<", "<<-"):
            if target.shown != target.text or "\n" in self.token:
                raise Unreadable
            is_literal = self.token != target.text
            redirections.append(Redirection(fd, "data", target))
            self.heredocs.append((redirections[-1], operator == "<<-", is_literal))
        elif operator == "<<<":
            line = structs.replace(target, shown=target.shown + "\n", text=target.text + "\n")
            redirections.append(Redirection(fd, "data", line))
        elif operator == "<&" or (operator == ">&" and re.fullmatch(r"\d+|-", target.text, re.A)):
            redirections.append(Redirection(fd, "duplicate", target))
        elif operator == "<":
            redirections.append(Redirection(fd, "read", target))
        else:
            redirections.append(Redirection(fd, "append" if ">>" in operator else "write", target))
            if operator[0] == "&":
                redirections.append(Redirection(2, "duplicate", literal("1")))
        is_usual = fd == 0 if operator[0] == "<" else fd in (1, 2)
        is_usual &= operator != ">&" or target.text in ("1", "2")
        self.notes.is_plain &= is_usual and operator not in ("<&", "<>") and not target.globs
        self.advance()
        return True


def assigned_value(word: Word, before: str = "") -> Word:
    """What follows the `=` in `NAME=value`."""
    shown, text, formula = (s.partition("=")[2] for s in (word.shown, word.text, word.formula))
    formula = formula if "=" in word.formula else ast.ANY_TEXT
    return Word(shown, before + text, formula, scripts=word.scripts)
