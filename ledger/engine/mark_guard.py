"""Refuses a command that would write the redaction mark over the value that the mark hid.

An agent that read a file through us has marks where its secrets were, and writing that text back
would destroy them. A mark may still go into any file that has no secret to lose, and may be added
to one that has.
"""

import os
import re
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from ledger.engine.request import Request
from ledger.files import read_regular_file
from ledger.format.bodies import Stage
from ledger.policy.decision import Decision
from ledger.redaction.redactor import Redactor
from ledger.redaction.rules import MARKER

CODE = "redaction_mark"
MAX_FILES = 64
MAX_FILE_BYTES = 1 << 20
_MARK = MARKER.decode()
# This much of the text before a mark tells which value it stands for.
_CONTEXT_CHARACTERS = 24
_COPIERS = frozenset({"cp", "mv", "install", "cat"})


def guarded(decision: Decision, request: Request, redactor: Redactor) -> Decision:
    """`decision`, or a blocked one in its place."""
    if not decision.writes or decision.verdict == "block":
        return decision
    typed = f"{request.command}\n{request.stdin}"
    # The text may have gone into a draft first, which this command puts in place.
    drafts = {path: text for path in _copied(decision) if _MARK in (text := _read(path))}
    if _MARK not in typed and not drafts:
        return decision
    for path, is_replaced in islice(_targets(decision, request.command), MAX_FILES):
        incoming = "\n".join([typed, *(text for draft, text in drafts.items() if draft != path)])
        if lines := _endangered_lines(_read(path), incoming, is_replaced, redactor):
            return _blocked(decision, os.path.relpath(path, decision.cwd), lines)
    return decision


def lines_lost_by_replacing(path: str, text: str, redactor: Redactor) -> list[int]:
    """For a host's own tool, which writes `text` as the whole file."""
    return _endangered_lines(_read(path), text, True, redactor)


def _copied(decision: Decision) -> list[str]:
    stages = [s for s in decision.stages if s.argv and os.path.basename(s.argv[0]) in _COPIERS]
    return [path for stage in stages for path in stage.paths][:MAX_FILES]


def _targets(decision: Decision, command: str) -> Iterator[tuple[str, bool]]:
    """The files that may be written, and whether all of the old content would go."""
    for stage in decision.stages:
        is_replaced = stage.argv[:1] == (">",) or (
            stage.argv[:1] == ("tee",) and {"-a", "--append"}.isdisjoint(stage.argv)
        )
        for position in stage.unread if stage.kind != "read" else ():
            yield stage.paths[position], is_replaced
    if any(s.kind == "project" or (s.kind == "write" and not s.unread) for s in decision.stages):
        # A script or a variable names its file somewhere in the text.
        for word in dict.fromkeys(re.findall(r"[\w./-]+", command)):
            path = os.path.realpath(os.path.join(decision.cwd, word))
            if path.startswith(f"{decision.cwd}/") and os.path.isfile(path):
                yield path, False


def _endangered_lines(old: str, incoming: str, is_replaced: bool, redactor: Redactor) -> list[int]:
    """The numbers of the lines whose secrets `incoming` has a mark for."""
    if _MARK not in incoming or (shown := redactor.text(old)) == old:
        return []
    # Where the whole file goes, any new mark may stand for a value that was moved or renamed.
    has_new_marks = is_replaced and incoming.count(_MARK) > old.count(_MARK)
    squeezed = _squeezed(incoming)
    numbers = []
    for number, (line, seen) in enumerate(zip(old.split("\n"), shown.split("\n"), strict=True), 1):
        if line != seen and line.strip() not in incoming:
            befores = _squeezed(seen).split(_MARK)[:-1]
            if has_new_marks or any(b[-_CONTEXT_CHARACTERS:] + _MARK in squeezed for b in befores):
                numbers.append(number)
    return numbers


def _squeezed(text: str) -> str:
    """Without what quoting for a shell or a script, or indenting, would change."""
    return re.sub(r"""[\s"'\\]+""", "", text)


def _read(path: str) -> str:
    try:
        if not os.path.isfile(path):
            return ""
        return read_regular_file(path, MAX_FILE_BYTES).decode(errors="replace")
    except OSError:
        return ""


def _blocked(decision: Decision, name: str, lines: list[int]) -> Decision:
    listed = ", ".join(map(str, lines[:10])) + ", ..." * (len(lines) > 10)
    reason = (
        f"This would write {_MARK} over real values in `{name}` (line{'s' * (len(lines) > 1)} "
        f"{listed}). The mark is only in the output that you were shown; the file still has the "
        "values. Leave those lines as they are: append with `>>`, or change the other lines with "
        "`sed -i` or a script that reads the file itself."
    )
    return replace(
        decision,
        verdict="block",
        kind="never",
        risk="blocked",
        codes=(CODE,),
        reasons=(reason,),
        rule=CODE,
        stages=(*decision.stages, Stage(argv=(), kind="never", rule=CODE)),
    )
