"""Reads one word: its quotes, its expansions, and the commands inside them."""

import re
import shlex
from collections.abc import Mapping

from ledger.shell import ast
from ledger.shell.ast import ANY_TEXT, UNKNOWN, Command, Notes, Script, Word, quoted, too_large
from ledger.shell.budget import WORD_STEPS, Budget

MAX_NESTING = 64
# Each matches a run of characters that mean nothing special in its place.
_BARE = re.compile(r"""[^ \t\n;&|<>()'"\\$`]+""")
_IN_QUOTES = re.compile(r'[^"\\$`]+')
_IN_HEREDOC = re.compile(r"[^\\$`]+")
_IN_BRACES = re.compile(r"""(?:[^{}'"\\$`<>]|[<>](?!\()|'[^{}'"\\$`()]*')+""")
_IN_ARITHMETIC = re.compile(r"""[^()\]'"\\$`]+""")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])", re.A)
_BRACED = re.compile(r"\$\{([#!]?)([A-Za-z_]\w*|\d+|[@*#?$!-])(\[[@*]\]|\[)?", re.A)
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_ANSI_QUOTED = re.compile(r"\$'(?:[^'\\]|\\.)*'", re.S)
_SEPARATORS = re.compile(r"\$'((?:\\[tnr])+)'")
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*)`", re.S)
_BRACE_LIST = re.compile(r"\{[^{]*?(?:,|\.\.)")
_NUMBER_RANGE = re.compile(r"\{-?\d+(\.\.-?\d+){1,2}\}")
# Braces expand first, so `{$,}{x}` becomes `${x}`, and `{Z..a}` includes a backtick.
_BUILDS_EXPANSION = re.compile(r"\$[,}]|[A-Z]\.\.[a-z]|[a-z]\.\.[A-Z]|\\\n")
# This matches the end of a pipeline, with each word quoted as by `shlex`.
_PRINTS_NUMBERS = re.compile(
    r"(wc -[lwcm]( \| tr -d ' ')?|nproc|date \+%s|tr -(dc|cd) 0-9|seq( -?\d+| '\0')+"
    r"|(grep -c[iwEF]* (\w[\w.]*|'[^-'\0][^'\0]*')|stat -c ?%s)( [\w.][\w./-]*)?)"
)
_NUMBER = "(0)"
_DIGITS = "-0123456789"


class Unreadable(Exception):
    """The text is not bash, or is a corner of bash that the parser does not follow."""


class WordReader:
    """`known` holds the variables whose values are settled before bash starts."""

    def __init__(
        self, source: str, notes: Notes, known: Mapping[str, str], budget: Budget, depth: int
    ) -> None:
        self.source, self.at, self.depth = source, 0, depth
        self.notes, self.known, self.budget = notes, known, budget

    def nested_script(self, backticks: str | None = None) -> Script:
        """Read up to the `)` of a substitution, or else all the text between two backticks."""
        raise NotImplementedError

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise too_large(f"The command nests over {MAX_NESTING} levels deep")

    def doubt(self, why: str) -> None:
        self.notes.is_plain = False
        self.notes.doubts.append(why)

    def skip(self, text: str) -> bool:
        found = self.source.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.source, self.at):
            self.at = match.end()
        return match

    def read_word(self) -> Word:
        start, word, unquoted = self.at, Word("", "", ""), ""
        if self.skip("~"):
            is_home = self.source[self.at : self.at + 1] in "/ \t\n;&|)"
            self._expansion(word, self.known["HOME"] if is_home else UNKNOWN, ANY_TEXT)
        while True:
            if run := self.take(_BARE):
                unquoted += _add(word, run[0])
            elif self.skip("<(") or self.skip(">("):
                # Bash passes the name of a pipe, which like /dev/null is no file to judge.
                word.scripts += (self.nested_script(),)
                is_alone = not word.text and self.source[self.at : self.at + 1] in " \t\n;&|)"
                self._expansion(word, "/dev/null" if is_alone else UNKNOWN, ANY_TEXT)
            elif not self._special(word, in_quotes=False):
                break
        typed = self.source[start : self.at]
        if not typed:
            raise Unreadable
        if typed[0] + typed[-1] == "{}" and self.source.startswith(("<", ">"), self.at):
            self.doubt(f"{quoted(typed)} may name a variable for a descriptor")
        if "}" in unquoted and _BRACE_LIST.search(unquoted):
            if _BUILDS_EXPANSION.search(typed):
                self.doubt(f"the braces in {quoted(typed)} may put a command together")
            formula = _NUMBER if _NUMBER_RANGE.fullmatch(typed) else ANY_TEXT
            word.text, word.splits = word.text.partition("{")[0], True
            self._expansion(word, UNKNOWN, "")
            word.formula = formula
        word.globs = is_pattern(unquoted)
        has_other_globs = is_pattern(unquoted.replace("*", ""))
        is_odd = word.globs and (unquoted.count("*") != word.text.count("*") or "//" in word.text)
        if has_other_globs or is_odd or "=~" in unquoted or ":~" in unquoted:
            self.notes.is_plain = False
        word.shown = typed if word.shown else word.text
        return word

    def read_heredoc_text(self) -> Word:
        word = Word("", "", "")
        while run := self.take(_IN_HEREDOC) or self.at < len(self.source):
            if run is not True:
                _add(word, run[0])
            elif self.skip('\\"'):
                _add(word, '\\"')
            else:
                self._special(word, in_quotes=True)
        word.shown = self.source if word.shown else word.text
        return word

    def read_arithmetic(self, closer: str) -> Word:
        start, word, opened = self.at, Word("", "", ""), 0
        self.descend()
        while opened or not self.skip(closer):
            if run := self.take(_IN_ARITHMETIC):
                _add(word, run[0])
            elif (mark := self.source[self.at : self.at + 1]) in ("(", ")", "]"):
                opened += (mark == "(") - (mark == ")")
                self.at += len(_add(word, mark))
            elif not self._special(word, in_quotes=True):
                raise Unreadable
            if opened < 0:
                raise Unreadable
        self.depth -= 1
        word.shown = self.source[start : self.at - len(closer)]
        self.notes.evaluated.append(word)
        return word

    def _special(self, word: Word, *, in_quotes: bool) -> bool:
        """Read one quoted string, escape or expansion, if one is next."""
        self.budget.spend(WORD_STEPS + len(word.text) // 4096)
        start = self.at
        if self.skip('"'):
            while not self.skip('"'):
                if run := self.take(_IN_QUOTES):
                    _add(word, run[0])
                elif not self._special(word, in_quotes=True):
                    raise Unreadable
        elif self.skip("\\"):
            escaped = self.source[self.at : self.at + 1]
            self.at += len(escaped)
            stays = not escaped or (in_quotes and escaped not in '$`"\\\n')
            _add(word, "\\" * stays + escaped.strip("\n"))
        elif not in_quotes and (string := self.take(_SINGLE_QUOTED)):
            _add(word, string[1])
        elif not in_quotes and (escapes := self.take(_SEPARATORS)):
            self._expansion(word, escapes[1].encode().decode("unicode_escape"), ANY_TEXT)
        elif not in_quotes and self.take(_ANSI_QUOTED):
            self._expansion(word, UNKNOWN, ANY_TEXT)
        elif command := self.take(_BACKTICKS):
            if '\\"' in command[1]:
                raise Unreadable
            script = self.nested_script(re.sub(r"\\([$`\\])", r"\1", command[1]))
            self._substitution(word, script, in_quotes)
        elif self.source.startswith("$", self.at):
            self._dollar(word, in_quotes)
        else:
            return False
        if in_quotes and self.source[start] in '"`' and _has_braces(self.source[start : self.at]):
            # To brace expansion, a quote inside quotes closes them.
            self.doubt("bash may expand the braces in its nested quotes")
        return True

    def _dollar(self, word: Word, in_quotes: bool) -> None:
        if self.skip("$(("):
            word.scripts += self.read_arithmetic("))").scripts
            self._expansion(word, UNKNOWN, _NUMBER)
            self.notes.unsplit.update(_DIGITS * (not in_quotes))
        elif self.skip("$("):
            self._substitution(word, self.nested_script(), in_quotes)
        elif variable := self.take(_VARIABLE):
            name = variable[1]
            self._expansion(word, self.known.get(name, UNKNOWN), _formula(name))
            value = _DIGITS if name in "#?$" else self.known.get(name, "")
            self.notes.unsplit.update(value * (not in_quotes))
            word.splits |= name == "@" or not (in_quotes or value)
        elif braced := self.take(_BRACED):
            self._braced(word, braced, in_quotes)
        elif self.skip("${") or self.skip("$["):
            raise Unreadable
        elif not in_quotes and self.source.startswith('$"', self.at):
            # Bash may translate the string that follows.
            self.at += 1
            self._expansion(word, UNKNOWN, ANY_TEXT)
        else:
            self.at += len(_add(word, "$"))

    def _braced(self, word: Word, opening: re.Match[str], in_quotes: bool) -> None:
        prefix, name, subscript = opening.groups("")
        if subscript:
            self.notes.arrays.add(name)
        if subscript == "[":
            word.scripts += self.read_arithmetic("]").scripts
        # Bash takes the operator as it is typed, so `${x:""-y}` is a substring.
        rest, operator = Word("", "", ""), self.source[self.at : self.at + 2]
        self.descend()
        while not self.skip("}"):
            if run := self.take(_IN_BRACES):
                _add(rest, run[0])
            elif not self._special(rest, in_quotes=in_quotes):
                raise Unreadable
        self.depth -= 1
        rest.shown = self.source[opening.start() : self.at]
        is_indirect = prefix == "!" and (rest.text or len(subscript) < 3)
        if is_indirect or operator[0] not in "}:-+=?#%/^," or operator == ":\\":
            self.doubt(f"{quoted(rest.shown)} can run commands that a value holds")
        elif operator.startswith(("=", ":=")):
            self.notes.bindings.append((name, ast.ANY_WORD))
        elif re.match(":[^-+?]", operator):
            self.notes.evaluated.append(rest)
        is_whole = not prefix and subscript != "[*]" and re.fullmatch(r"(:?-\d+)?", rest.text)
        formula = _formula(name) if is_whole else _NUMBER if prefix == "#" else ANY_TEXT
        is_known = name in self.known and not (prefix or subscript or rest.text)
        self.notes.unsplit.update(self.known[name] if is_known and not in_quotes else "")
        word.scripts += rest.scripts
        word.splits |= not is_known and (not in_quotes or "@" in rest.shown)
        self._expansion(word, self.known[name] if is_known else UNKNOWN, formula)

    def _substitution(self, word: Word, script: Script, in_quotes: bool) -> None:
        output = ANY_TEXT
        if len(script) == 1:
            last = script[0].commands[-1]
            ends, inputs = script[0].commands[-2:], last.redirections
            argv = " | ".join(map(_as_text, ends))
            if in_quotes and argv == "cat" and [r.action for r in inputs] == ["data"]:
                # Agents write commit messages so, and policy and the approver should see them.
                if inputs[0].target.shown == inputs[0].target.text:
                    _add(word, inputs[0].target.text.rstrip("\n"))
                    return
            elif _PRINTS_NUMBERS.fullmatch(argv) or _PRINTS_NUMBERS.fullmatch(_as_text(last)):
                output = _NUMBER + "".join(w.formula for w in last.words if not w.is_literal)
        word.scripts += (script,)
        word.splits |= not in_quotes
        self._expansion(word, UNKNOWN, output)

    def _expansion(self, word: Word, text: str, formula: str) -> None:
        self.notes.is_plain = False
        word.text += text
        word.formula += formula
        # Whoever finishes the word sees by this that it must be shown as it was typed.
        word.shown = UNKNOWN


def _add(word: Word, text: str) -> str:
    word.text += text
    word.formula += text
    return text


def _as_text(command: Command) -> str:
    """`?` if the words alone do not tell what it prints."""
    targets = [(each.fd, each.target.shown) for each in command.redirections]
    prints_more = any(to != "/dev/null" if fd else ">(" in to for fd, to in targets)
    is_unclear = prints_more or command.assignments or any(word.globs for word in command.words)
    words = (word.text for word in command.words)
    return "?" if is_unclear or command.form != "simple" else shlex.join(words)


def _has_braces(text: str) -> bool:
    return '"' in text and bool(_BRACE_LIST.search(text.replace("${", "")))


def _formula(name: str) -> str:
    return f"({name})" if name.isidentifier() else _NUMBER if name in "#?$!" else ANY_TEXT


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or -1 < text.find("[") < text.rfind("]")
