"""What an interactive run's output says about the input that it waits for.

Nothing tells us that a program waits. A line that it leaves unfinished is taken for a prompt, and
a silence for a program that has none. Only its prompt marks a line as a password, so no line is
typed ahead of a prompt that may still come.
"""

import re
import time

from ledger.format.output import Output
from ledger.text import without_terminal_escapes

PROMPT_SILENCE_S = 0.05
LONG_SILENCE_S = 3.0
_PROMPT_CHARACTERS = 200
# As in `Password:`, `Enter passphrase for key 'id':` or `PIN (again): **`.
_PASSWORD_PROMPT = re.compile(
    r"(?<![a-z])(pass ?(word|phrase|code)|pin|token|secret|api key)"
    r"( for .*| \((?!y(es)?/n).*\)| again)? ?[:\u203a][ *]*\Z",
    re.IGNORECASE,
)
# As in `Name:` or `Go on? [y/N]`, but not IPython's `In [1]:` and `...:`, which take code.
_QUESTION = re.compile(r"(?<!\d\])(?<!\.\.\.)[:?\u203a]( ?[\[(].*[\])])?[ *]*\Z")
# As in `>>> `, `sqlite> ` or `(Pdb) `. A progress bar that stalls seldom ends in a space.
_PROMPT_ENDING = re.compile(r"[>$#%:?\])\u203a] \Z")


class PromptWatch:
    """Waits for a prompt that follows byte `after` of the output, and the echo of `lines` lines."""

    def __init__(self, after: int, lines: int) -> None:
        self._after, self._lines = after, lines
        self._size = 0
        self._began_at = self._changed_at = time.monotonic()

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._changed_at >= LONG_SILENCE_S

    @property
    def is_overdue(self) -> bool:
        """A program that keeps printing is never silent, and may take input all the same."""
        return time.monotonic() - self._began_at >= LONG_SILENCE_S

    def sees_prompt(self, printed: Output) -> bool:
        new = printed.stdout.since(self._after)
        if new.total_bytes != self._size:
            self._size, self._changed_at = new.total_bytes, time.monotonic()
        if time.monotonic() - self._changed_at < PROMPT_SILENCE_S:
            return False
        text = new.stored()
        return text[-1:] not in (b"", b"\n", b"\r") and text.count(b"\n") >= self._lines


def ends_in_prompt(printed: bytes) -> bool:
    return bool(_PROMPT_ENDING.search(without_terminal_escapes(printed.decode(errors="ignore"))))


def prompts_for_password(printed: Output) -> bool:
    """Many such prompts read key by key, so the terminal's modes look like a line editor's."""
    return bool(_PASSWORD_PROMPT.search(_ending(printed)[-_PROMPT_CHARACTERS:]))


def split_at_answer(text: str, printed: Output) -> tuple[str, str]:
    """What can be typed now, and what must wait: the question after this one may be a password."""
    first, rest = re.findall(r"([^\r\n]*(?:\r\n?|\n)?)(.*)", text, re.DOTALL)[0]
    is_question = _QUESTION.search(_ending(printed)[-_PROMPT_CHARACTERS:])
    return (first, rest) if is_question and has_words(rest) else (text, "")


def has_words(text: str) -> bool:
    """Enter, Ctrl-C and their like can be no password."""
    return any(key.isprintable() and not key.isspace() for key in text)


def last_line(printed: Output) -> str:
    lines = _ending(printed).rstrip().splitlines()
    return lines[-1][-_PROMPT_CHARACTERS:] if lines else ""


def _ending(printed: Output) -> str:
    ending = printed.stdout.stored()[-16 * _PROMPT_CHARACTERS :].decode(errors="ignore")
    return without_terminal_escapes(ending)
