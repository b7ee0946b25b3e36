"""Reading one word: quotes, escapes, variables and brace lists."""

import itertools
import os
import re
from collections.abc import Iterator

from ledger.shell.ast import (
    Part,
    Refused,
    Text,
    Variable,
    Word,
    malformed,
    quoted,
    too_large,
    unsupported,
)
from ledger.shell.budget import WORD_STEPS, Budget

MAX_BRACE_WORDS = 4096
MAX_BRACES = 200
_BARE = re.compile(r"""[^ \t\n;&|<>()'"\\$`{},]+|[{},]""")
_IN_DOUBLE_QUOTES = re.compile(r'[^"\\$`]+')
_IN_HEREDOC = re.compile(r"[^\\$`]+")
_VARIABLE = re.compile(
    r"""\$(?:([A-Za-z_]\w*|[\d?@#])|\{([A-Za-z_]\w*|\d{1,4}|[?@#])(?::-([^{}$`'"\\~]*))?\})""", re.A
)
# A pattern is plain text, with one `*` at most, on the side that is cut off.
_PLAIN = r"""[^{}$`'"\\~*?\[]+"""
_TRIMMED = re.compile(
    rf"\$\{{([A-Za-z_]\w*|\d)(?:(##|#(?!#))(\*?{_PLAIN})|(%%|%(?!%))({_PLAIN}\*?))\}}", re.A
)
_PWD = re.compile(r"\$\(pwd\)|`pwd`")
_SPLIT_NAME = re.compile(r"\$\w*\\\n[^\s\"]")
_ANSI_STRING = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.S)
_ANSI_ESCAPE = re.compile(r"\\([0-7]{1,3}|x[\da-fA-F]{1,2}|u[\da-fA-F]{1,4}|.)", re.S | re.A)
_ANSI_LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
_CAT_HEREDOC = re.compile(r"""\$\(\s*cat[ \t]*<<(-?)[ \t]*(['"]?)([\w-]+)\2[ \t]*\n""")
_CLOSING = re.compile(r"\s*\)")
_RANGE = re.compile(r"(-?\d{1,18}|[A-Za-z])\.\.(-?\d{1,18}|[A-Za-z])(?:\.\.-?(\d{1,18}))?", re.A)
_GLOB = re.compile(r"[*?\[]")
_TILDE = re.compile(r"([A-Za-z_]\w*=)?~([^/]*)", re.A)
_BASH_ONLY = re.compile(r"RANDOM|E?UID|PPID|SECONDS|LINENO|PIPESTATUS|OSTYPE|HOSTNAME|IFS|BASH\w*")


def read_word(source: str, start: int, work: Budget) -> tuple[list[Part], list[str], int]:
    """The word's parts, the source text of each step through it, and where it ends."""
    parts: list[Part] = []
    pieces: list[str] = []
    at = start
    while at < len(source) and (character := source[at]) not in " \t\n;&|<>()":
        before = at
        work.spend(WORD_STEPS)
        if character == "'":
            at = source.find("'", at + 1) + 1
            if not at:
                raise malformed("a single quote is never closed")
            parts.append(Text(source[before + 1 : at - 1], True))
        elif character == '"':
            at = _read_quoted(source, at + 1, parts, work, heredoc=False)
        elif character == "\\":
            at += 2
            if source[before:at] == "\\\n":
                continue
            parts.append(Text(source[before + 1 : at] or "\\", True))
        elif bare := _BARE.match(source, at):
            parts.append(Text(bare[0], False))
            at = bare.end()
        else:
            at = _read_dollar(source, at, parts, in_quotes=False)
        pieces.append(source[before:at])
    return parts, pieces, at


def heredoc_word(body: str, work: Budget) -> Word:
    parts: list[Part] = []
    _read_quoted(body, 0, parts, work, heredoc=True)
    return simplest(parts)


def read_heredoc(source: str, at: int, delimiter: str, strip_tabs: bool) -> tuple[str, int]:
    lines: list[str] = []
    while at < len(source):
        end = source.find("\n", at) + 1 or len(source)
        line = source[at:end].lstrip("\t") if strip_tabs else source[at:end]
        at = end
        if line.removesuffix("\n") == delimiter:
            return "".join(lines), at
        lines.append(line)
    raise malformed(f"the heredoc has no closing line that is exactly {quoted(delimiter)}")


def simplest(parts: list[Part]) -> Word:
    """A plain string, if nothing in the parts expands."""
    parts = _with_home(parts)
    texts = []
    for part in parts:
        if isinstance(part, Variable) or (not part.quoted and _GLOB.search(part.text)):
            return tuple(parts)
        texts.append(part.text)
    return "".join(texts)


def _with_home(parts: list[Part]) -> list[Part]:
    first = parts[0] if parts else None
    if not isinstance(first, Text) or first.quoted or "~" not in first.text:
        return parts
    tilde = _TILDE.match(first.text)
    if not tilde or (tilde.end() == len(first.text) and len(parts) > 1):
        return parts
    if tilde[2]:
        if tilde[1]:
            return parts
        raise unsupported(f"The home folder {quoted(tilde[0])}", "Write the path, or quote it.")
    rest = Text(first.text[tilde.end() :], False)
    return [Text(tilde[1] or "", False), Variable("HOME", True), rest, *parts[1:]]


def _read_quoted(source: str, at: int, parts: list[Part], work: Budget, *, heredoc: bool) -> int:
    plain, escapable = (_IN_HEREDOC, "$`\\") if heredoc else (_IN_DOUBLE_QUOTES, '$`\\"')
    count = len(parts)
    while at < len(source):
        work.spend(1)
        if run := plain.match(source, at):
            parts.append(Text(run[0], True))
            at = run.end()
        elif source[at] == '"':
            if len(parts) == count:
                parts.append(Text("", True))
            return at + 1
        elif source[at] == "\\":
            following = source[at + 1 : at + 2]
            if following != "\n":
                parts.append(Text(following if following in escapable else "\\" + following, True))
            at += 2
        else:
            work.spend(WORD_STEPS)
            at = _read_dollar(source, at, parts, in_quotes=True)
    if not heredoc:
        raise malformed("a double quote is never closed")
    return at


def _read_dollar(source: str, at: int, parts: list[Part], *, in_quotes: bool) -> int:
    following = source[at + 1 : at + 2]
    if _SPLIT_NAME.match(source, at):
        raise unsupported("A line break inside a variable's name", "Write ${NAME} on one line.")
    if variable := _VARIABLE.match(source, at):
        name = variable[1] or variable[2]
        if _BASH_ONLY.fullmatch(name):
            raise unsupported(f"The shell's own variable ${name}", "Write the value out.")
        parts.append(Variable(name, in_quotes, variable[3]))
        return variable.end()
    if (trimmed := _TRIMMED.match(source, at)) and not _BASH_ONLY.fullmatch(trimmed[1]):
        trim = (trimmed[2] or trimmed[4], trimmed[3] or trimmed[5])
        parts.append(Variable(trimmed[1], in_quotes, trim=trim))
        return trimmed.end()
    if pwd := _PWD.match(source, at):
        parts.append(Variable("PWD", in_quotes))
        return pwd.end()
    if in_quotes and (opening := _CAT_HEREDOC.match(source, at)):
        body, end = read_heredoc(source, opening.end(), opening[3], bool(opening[1]))
        if (closing := _CLOSING.match(source, end)) and (opening[2] or not set(body) & set("$`\\")):
            parts.append(Text(body.rstrip("\n"), True))
            return closing.end()
    if source[at] == "`" or (following and following in "({[$!*-"):
        raise _unsupported_expansion(source[at : at + 3])
    if in_quotes or following not in ("'", '"'):
        parts.append(Text("$", in_quotes))
    elif following == "'":
        if not (string := _ANSI_STRING.match(source, at)):
            raise malformed("a single quote is never closed")
        text = _ANSI_ESCAPE.sub(_unescape, string[1]).partition("\0")[0]
        parts.append(Text(os.fsdecode(os.fsencode(text)), True))
        return string.end()
    return at + 1


def _unsupported_expansion(start: str) -> Refused:
    literal = "For the literal text, use single quotes, or <<'EOF' for a heredoc."
    if start.startswith(("$((", "$[")):
        return unsupported("Arithmetic expansion `$((...))`", f"Use `expr 1 + 2`. {literal}")
    if start.startswith(("`", "$(")):
        return unsupported(
            "Command substitution, `$(...)` or backticks,",
            "Run the inner command first and write out its result, or pipe it to `xargs`; "
            f"`$(pwd)` and \"$(cat <<'EOF' ...)\" work. {literal}",
        )
    return unsupported(
        f"The parameter expansion `{start[:2]}`",
        f"Use $NAME, ${{NAME:-text}}, ${{NAME%.py}}, ${{NAME##*/}}, $? or $1. {literal}",
    )


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    if code in ("c", "U") or (code[0] == "u" and code[1:] and 0xD800 <= int(code[1:], 16) < 0xE000):
        raise unsupported(f"The escape {escape[0]} in $'...'", "Write the character itself.")
    if code[0] == "u" and code[1:]:
        return chr(int(code[1:], 16))
    if code[0] in "01234567" or (code[0] == "x" and code[1:]):
        return os.fsdecode(bytes([int(code[1:], 16) if code[0] == "x" else int(code, 8) & 255]))
    return _ANSI_LETTERS.get(code, escape[0])


def expand_braces(pieces: list[str], work: Budget) -> list[str]:
    """The source of each word that `a{b,c}` or `{1..3}` stands for. Bash does this on text too."""
    if pieces.count("{") > MAX_BRACES:
        raise too_large(f"A word has over {MAX_BRACES} braces")
    words: list[str] = []
    for word in _brace_words(pieces, work):
        words.append(word)
        work.spend_on_text(len(word), 0)
        if len(words) > MAX_BRACE_WORDS:
            raise too_large(f"A brace list stands for over {MAX_BRACE_WORDS:,} words")
    return words


def _brace_words(pieces: list[str], work: Budget) -> Iterator[str]:
    work.spend(1 + len(pieces))
    opened: list[list[int]] = []
    first: tuple[list[int], list[list[str]]] | None = None
    for index, piece in enumerate(pieces):
        if piece == "{":
            opened.append([index])
        elif piece == "," and opened:
            opened[-1].append(index)
        elif piece == "}" and opened:
            marks = [*opened.pop(), index]
            if first and first[0][0] < marks[0]:
                continue
            choices = [pieces[a + 1 : b] for a, b in itertools.pairwise(marks)]
            if len(choices) > 1 or (choices := _range(choices[0])):
                work.spend(len(choices))
                first = (marks, choices)
    if first is None:
        yield "".join(pieces)
        return
    marks, choices = first
    before = "".join(pieces[: marks[0]])
    for choice in choices:
        for middle in _brace_words(choice, work):
            for after in _brace_words(pieces[marks[-1] + 1 :], work):
                yield before + middle + after


def _range(pieces: list[str]) -> list[list[str]]:
    match = _RANGE.fullmatch(pieces[0]) if len(pieces) == 1 else None
    if not match or match[1].isalpha() != match[2].isalpha():
        return []
    letters = match[1].isalpha()
    if letters and match[1].islower() != match[2].islower():
        raise unsupported("A brace range across cases", "Use {A..Z} and {a..z}.")
    first, last = (ord(end) if letters else int(end) for end in match.group(1, 2))
    direction = 1 if first <= last else -1
    values = range(first, last + direction, direction * (int(match[3] or 1) or 1))
    padded = any(re.match(r"-?0\d", end) for end in match.group(1, 2))
    width = max(len(match[1]), len(match[2])) if padded else 0
    return [[chr(n) if letters else f"{n:0{width}}"] for n in values[: MAX_BRACE_WORDS + 1]]
