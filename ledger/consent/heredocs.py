"""Shows a heredoc that writes a file as a diff against that file. Nothing runs."""

import os
from collections.abc import Callable, Iterator

from msgspec import Struct

from ledger.config.secret_files import is_private_key
from ledger.files import read_regular_file, within
from ledger.format.bodies import HeredocWrite
from ledger.patches import Version, patch
from ledger.policy.line import PlainCommand, PlainLine
from ledger.policy.policy import CheckedScript
from ledger.redaction.redactor import Redactor
from ledger.shell.ast import Redirection

# Past these, the heredoc itself is the shorter thing to read.
MAX_FILE_BYTES = 1 << 20
MAX_REMOVED_LINES = 1000
MAX_FILES = 32


class _Write(Struct, frozen=True):
    heredoc: Redirection
    # The positions, among the stages of the line, of the heredoc and of what writes it.
    stage: int
    writer: int
    path: str
    appends: bool


def as_diffs(
    command: str, script: CheckedScript, redactor: Redactor
) -> tuple[str, dict[int, HeredocWrite]]:
    """The command without the heredocs that have a diff, and those diffs, all redacted.

    Each diff is under the position of the stage that writes its file.
    """
    paths, contents = script.policy.paths, dict[str, str | None]()
    found, kept, kept_from = dict[int, HeredocWrite](), list[str](), 0
    for write in _writes(script):
        path = write.path
        is_open = within(path, paths.workspace) and not paths.is_secret(path)
        if len(found) == MAX_FILES or not is_open or is_private_key(path):
            continue
        try:
            old = contents[path] if path in contents else _text_of(path)
        except (OSError, ValueError):
            continue
        contents[path] = (old or "") * write.appends + write.heredoc.target.text
        if (diff := _diff(old or "", write, redactor.text)) is None:
            continue
        name = redactor.command(os.path.relpath(path, paths.workspace))
        shown = HeredocWrite(stage=write.stage, path=name, is_new=old is None, diff=diff)
        found[write.writer] = shown
        start, end = write.heredoc.span
        kept += command[kept_from:start], "[shown as a diff]\n"
        kept_from = end
    short = redactor.command("".join([*kept, command[kept_from:]])) if found else ""
    return short, found


def removed_lines(write: HeredocWrite) -> set[str]:
    return {line for line in write.diff.split("\n") if line.startswith("-")}


def _writes(script: CheckedScript) -> Iterator[_Write]:
    """Only in a plain line is a heredoc's text known, and the folder in which it is written."""
    position = 0
    for _, commands in script.line.pipelines if isinstance(script.line, PlainLine) else ():
        for planned in commands:
            if len(commands) == 1 and (write := _write_of(planned, position)):
                yield write
            position += len(planned.stages)


def _write_of(planned: PlainCommand, position: int) -> _Write | None:
    """Knows `cat > FILE`, `cat >> FILE`, `tee FILE` and `tee -a FILE`, each with one heredoc."""
    stages = [found.stage for found in planned.stages]
    inputs = [each for each in planned.command.redirections if each.fd == 0]
    writers = [stage for stage in stages if stage.kind == "write" and stage.paths]
    if len(inputs) != 1 or inputs[0].span == (0, 0) or len(writers) != 1:
        return None
    own, (writer,) = stages[0].argv, writers
    outputs = [each for each in planned.command.redirections if each.fd == 1]
    is_cat = own == ("cat",) and writer.argv[0] in (">", ">>") and len(outputs) == 1
    is_tee = writer is stages[0] and own[:-1] in (("tee",), ("tee", "-a")) and not writer.patterns
    if not (is_cat or is_tee):
        return None
    heredoc = next(at for at, stage in enumerate(stages) if stage.argv[0] == "<<")
    positions = position + heredoc, position + stages.index(writer)
    return _Write(inputs[0], *positions, writer.paths[0], writer.argv[-2] in (">>", "-a"))


def _text_of(path: str) -> str | None:
    """None if there is no such file. Raises ValueError unless it is a short text."""
    if not os.path.lexists(path):
        return None
    data = read_regular_file(path, MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES or b"\0" in data:
        raise ValueError("not a short text")
    return data.decode()


def _diff(old: str, write: _Write, redact: Callable[[str], str]) -> str | None:
    """The hunks, or None where they would mislead or be too long."""
    text = write.heredoc.target.text
    if redact(text) != text:
        # Code dressed up as a secret would be hidden from the approver.
        return None
    # The whole file is redacted, because a hunk may hold only the middle of a key.
    before = redact(old)
    sides = (
        side.encode(errors="surrogateescape") for side in (before, before * write.appends + text)
    )
    found = patch("file", *(Version("100644", data) for data in sides))
    hunks = found.text[found.text.find(b"\n@@") + 1 :].decode(errors="surrogateescape")
    return hunks if found.removed <= MAX_REMOVED_LINES else None
