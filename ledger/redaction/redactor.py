"""Removes secrets from commands and output before they are stored or returned."""

import json
import os
import re
from collections.abc import Iterable
from urllib.parse import quote

import re2

from ledger.config.settings import Settings
from ledger.redaction.ends import ends_of
from ledger.redaction.rules import COMMAND_RULES, TEXT_RULES, Span
from ledger.redaction.scanner import Scanner, masked
from ledger.redaction.stream import RedactingStream
from ledger.redaction.values import MIN_SECRET_LENGTH, EnvFiles, lines_of, secret_values
from ledger.redaction.views import ESCAPE_IN_COMMAND, command_views

MAX_FILE_VALUE_CHARACTERS = 128 * 1024
# A longer value is matched in parts, each well within the overlap of a long line's windows.
MAX_LITERAL_LENGTH = 256

# An agent can write an env file, so a value from one is hidden in a command only if it cannot be
# a flag, a host, an assignment, a plain word or more than one word. A slash passes in base64 alone.
_OPAQUE_WORD = re.compile(r"(?=.*\d)[A-Za-z0-9][A-Za-z0-9_+@%^!-]{7,}")
_BASE64 = re.compile(r"[A-Za-z0-9][A-Za-z0-9+/]{31,}")
# The group is a run without shell syntax. An escape is passed over whole, so that it stays visible.
_PLAIN_RUN = ESCAPE_IN_COMMAND + rb"|((?:(?!\^\[)[\w+@%^.,:/\x08\x80-\xff-])+)"


class Redactor:
    def __init__(self, own_values: Iterable[str], env_files: EnvFiles) -> None:
        self._own_values = list(own_values)
        self._env_files = env_files
        self._file_values: set[str] = set()
        self._learn_from_files()
        self._compile()

    @classmethod
    def for_workspace(cls, settings: Settings, extra_secrets: Iterable[str] = ()) -> "Redactor":
        given = (*settings.secrets(), *extra_secrets)
        values = [
            line for value in given for line in lines_of(value) if len(line) >= MIN_SECRET_LENGTH
        ]
        # PWD looks like a password's name, and a path of any shape may stand under SSH_KEY.
        values += secret_values(
            (name, value)
            for name, value in os.environ.items()
            if not (os.path.isabs(value) and os.path.exists(value))
        )
        return cls(values, EnvFiles(str(settings.workspace_root)))

    def refresh(self) -> None:
        """Learn from new and changed env files. A value stays secret after its file is gone."""
        if self._env_files.changed() and self._learn_from_files():
            self._compile()

    def command(self, text: str) -> str:
        """For what an approver reads: never hides whitespace or shell syntax."""
        data = text.encode(errors="surrogatepass")
        if self._command_scanner.suspect.search(data) is None:
            return text
        spans: list[Span] = [
            (found_at, *run.span())
            for found_at, start, end in self._command_scanner.spans(data, command_views(data))
            for run in re.compile(_PLAIN_RUN).finditer(data, start, end)
            if run[1]
        ]
        return masked(data, spans)[0].decode(errors="surrogatepass") if spans else text

    def text(self, text: str) -> str:
        """Full redaction, the same as `stream` gives."""
        data = text.encode(errors="surrogatepass")
        if self._text_scanner.suspect.search(data) is None:
            return text
        stream = self.stream()
        redacted = stream.feed(data) + stream.finish()
        return text if redacted == data else redacted.decode(errors="surrogatepass")

    def stream(self) -> RedactingStream:
        return RedactingStream(self._text_scanner, self._first_words)

    def update(self, stream: RedactingStream) -> None:
        """Have a stream that lasts for hours hide the values that env files hold now."""
        self.refresh()
        stream.learn(self._text_scanner, self._first_words)

    def _learn_from_files(self) -> bool:
        """Past the limit new values are passed over, so a flood cannot push out the real ones."""
        count_before = len(self._file_values)
        room = MAX_FILE_VALUE_CHARACTERS - sum(map(len, self._file_values))
        for value in self._env_files.read_changed():
            if len(value) <= room and value not in self._file_values:
                self._file_values.add(value)
                room -= len(value)
        return len(self._file_values) > count_before

    def _compile(self) -> None:
        unpadded = (value.rstrip("=") for value in self._file_values)
        in_commands = (*self._own_values, *filter(_is_opaque, unpadded))
        in_text = [*self._own_values, *self._file_values]
        ends = ends_of(_in_parts(in_text))
        for value in list(filter(str.isascii, in_text)):
            in_text += (quote(value, safe=""), json.dumps(value)[1:-1])
        self._command_scanner = Scanner(COMMAND_RULES, _any_of(in_commands), {})
        self._text_scanner = Scanner(TEXT_RULES, _any_of([*in_text, *ends]), ends)
        phrases = (words for value in in_text if len(words := value.split()) > 1)
        self._first_words = tuple({words[0].encode() for words in phrases})


def _is_opaque(value: str) -> bool:
    # No real path is one quarter capitals; random base64 nearly always is.
    is_base64 = _BASE64.fullmatch(value) and sum(map(str.isupper, value)) * 4 >= len(value)
    return bool(is_base64 or _OPAQUE_WORD.fullmatch(value))


def _in_parts(values: Iterable[str]) -> set[str]:
    literals = set()
    for value in values:
        count = -(-len(value) // MAX_LITERAL_LENGTH)
        for part in range(count):
            literals.add(value[len(value) * part // count : len(value) * (part + 1) // count])
    return literals


def _any_of(values: Iterable[str]) -> bytes:
    # Longest first, so that a value that starts another does not leave the other's end showing.
    ordered = sorted(_in_parts(values), key=lambda literal: (-len(literal), literal))
    return b"|".join(re2.escape(literal.encode()) for literal in ordered)
