"""Sees through the programs that start another: env, timeout, xargs, `sh -c` and their kin."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct, structs

from ledger.policy.builtins import SHELL_OPTIONS
from ledger.policy.programs.options import parse
from ledger.shell.ast import ANY_TEXT, ANY_WORD, UNKNOWN, Command, Word, literal, quoted

SHELLS = ("bash", "sh", "zsh", "dash")
WRAPPERS = {
    "env": "-i -v -u= -C= -S= --ignore-environment --unset= --chdir= --split-string=",
    "time": "-p -v -f= --verbose --format=",
    "exec": "-a=",
    "timeout": "-k= -s= -v --kill-after= --signal= --foreground --preserve-status --verbose",
    "nice": "-# -n= --adjustment=",
    "stdbuf": "-i= -o= -e=",
    "xargs": """-0 -r -t -x -a= -E= -d= -n= -L= -I= -i? -P= -s= --null --no-run-if-empty --verbose
    --delimiter= --max-args= --max-procs= --replace?""",
    **dict.fromkeys(("nohup", "command", "builtin"), ""),
    **dict.fromkeys(("setsid", "taskset", "chrt"), ""),
    "ionice": "-c= -n= --class= --classdata=",
    "flock": "-w= -E= --timeout= --wait=",
}
_WITH_OPERAND = ("timeout", "taskset", "chrt", "flock")
# What another shell would read in another way than bash does.
_ONLY_BASH = re.compile(r"\$'|\[\[|(?<!\$)\(\(|&>|\+=|\]=|\btime\b")


class Wrapped(Struct, frozen=True):
    own: Sequence[Word]
    inner: Sequence[Word]
    # Why it may start something else than `inner`, or start it unguarded.
    doubt: str = ""


def unwrap(name: str, words: Sequence[Word]) -> Wrapped | None:
    """None if it starts nothing. With env, `own` ends in the variables that it sets."""
    parsed = parse([word.text for word in words[1:]], WRAPPERS[name], stop_at_operand=True)
    start = len(words) - len(parsed.operands) + (name in _WITH_OPERAND)
    while name == "env" and start < len(words) and re.match(r"(?s)-\Z|.+=", words[start].text):
        start += 1
    own, inner, doubt = words[:start], words[start:], ""
    if name == "command" and parsed.unknown in ("-v", "-V"):
        return None
    if parsed.unknown:
        doubt = f"policy does not know its option {quoted(parsed.unknown)}"
    elif name in ("setsid", "taskset", "chrt", "ionice", "flock"):
        doubt = "it changes how the program runs"
    elif name in ("env", "exec") and (parsed.options or any(word.text == "-" for word in own)):
        doubt = "its options change what the program starts with; use NAME= or cd"
    elif parsed.has("-a"):
        doubt = "`-a` names a file that policy does not judge; use < instead"
    elif not all(word.is_literal for word in own):
        doubt = "its own arguments are computed"
    for text in parsed.values("-S", "--split-string")[:1]:
        # env reads the words of this text, then those after it, as its arguments anew.
        end = next(n for n, word in enumerate(words) if n and word.text.endswith(text)) + 1
        with suppress(ValueError):
            parts = shlex.split(text.replace("\\_", " "))
            split = [Word(part.replace(UNKNOWN, "..."), part, ANY_TEXT) for part in parts]
            own, inner = words[:end], [words[0], *split, *words[end:]]
    if name == "xargs":
        inner = inner or [literal("echo")]
        for mark in parsed.values("-I", "-i", "--replace"):
            inner = with_names(inner, mark or "{}")
        # Of -I, -n and -L, the last one decides whether names are appended.
        if not parsed.has("-I", "-i", "--replace") or parsed.has("-n", "-L", "--max-args"):
            inner = [*inner, structs.replace(ANY_WORD, splits=True)]
    return Wrapped(own, inner, doubt) if inner or doubt or start > 1 else None


def with_names(words: Sequence[Word], mark: str, *, several: bool = False) -> list[Word]:
    """The words, once xargs or find has put names in the place of `mark`."""
    found = list(words)
    for index, word in enumerate(words):
        if mark in word.text:
            splits = several or word.splits or word.globs
            found[index] = Word(word.shown, word.text.replace(mark, UNKNOWN), ANY_TEXT, splits)
    return found


def text_to_run(command: Command) -> str:
    """What `eval`, `trap` or a shell that reads a heredoc is given. They are project code anyway,
    but the never class and the operator's rules should meet the commands in it."""
    name, *texts = (word.text for word in command.words)
    if name in SHELLS and all(text.startswith("-") for text in texts):
        return "".join(one.target.text for one in command.redirections if one.action == "data")
    texts = texts[texts[:1] == ["--"] :]
    if name == "trap" and texts[1:] and not texts[0].startswith("-"):
        return texts[0]
    return " ".join(texts) if name == "eval" else ""


def inline_script(name: str, words: Sequence[Word]) -> tuple[Word, str] | None:
    """What `sh -c` runs, and why it may do more than that text shows."""
    flags: list[str] = []
    for word in words[1:]:
        is_value = re.fullmatch(r"[-+]\w*[oO]", "".join(flags[-1:]))
        if not (is_value or word.text.startswith(("-", "+"))):
            break
        flags.append(word.text)
    if len(words) <= 1 + len(flags) or not any(re.match("-[a-z]*c", flag) for flag in flags):
        return None
    script = words[1 + len(flags)]
    # The guard of bash keeps a login shell from reading start-up files.
    skipped = r"--(login|noprofile|norc)|(?<=-)[cl]+|[cl]+$" if name == "bash" else r"(?<=-)c|c$"
    options = "".join(re.sub(skipped, "", flag) + " " for flag in flags if flag != "--")
    if not script.is_literal:
        return script, "its script is computed"
    if not re.fullmatch(SHELL_OPTIONS, re.sub("^ +|(?<= ) +", "", options)):
        return script, "policy does not know its options"
    if name == "zsh" or (name != "bash" and _ONLY_BASH.search(script.text)):
        return script, f"{name} may read its script in another way than bash"
    return script, ""
