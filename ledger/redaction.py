"""Removes secrets from commands and output before they are stored or returned."""

import json
import os
import re
from collections.abc import Iterable
from itertools import islice
from urllib.parse import quote

import re2

from ledger.redaction_rules import COMMAND_RULES, TEXT_RULES, Rule
from ledger.redaction_stream import RedactingStream, Scanner, Span, masked
from ledger.redaction_values import MIN_SECRET_LENGTH, EnvFiles, lines_of, secret_values
from ledger.settings import Settings

MAX_FILE_VALUES = 1000
# A longer value is matched in parts, each well within the overlap of a long line's windows.
MAX_LITERAL_LENGTH = 256

# An agent can write an env file, so a value from one is hidden in a command only if it cannot be
# a flag, a host, an assignment, a plain word or more than one word. A slash passes in base64 alone.
_OPAQUE_WORD = re.compile(
    r"(?=.*\d)[A-Za-z0-9][A-Za-z0-9_+@%^!-]{7,}|(?=.*\d)(?=.*[A-Z])[A-Za-z0-9][A-Za-z0-9+/]{31,}"
)
_WITHOUT_SHELL_SYNTAX = re.compile(rb"[\w+@%^.,:/\x80-\xff-]+")


class Redactor:
    def __init__(self, own_values: Iterable[str], env_files: EnvFiles) -> None:
        self._own_values = list(own_values)
        self._env_files = env_files
        self._file_values = dict.fromkeys(islice(env_files.read(), MAX_FILE_VALUES))
        self._compile()

    @classmethod
    def for_workspace(cls, settings: Settings, extra_secrets: Iterable[str] = ()) -> "Redactor":
        given = (*settings.secrets(), *extra_secrets)
        values = [
            line for value in given for line in lines_of(value) if len(line) >= MIN_SECRET_LENGTH
        ]
        values += secret_values(os.environ.items())
        return cls(values, EnvFiles(str(settings.workspace_root)))

    def refresh(self) -> None:
        """Learn from new and changed env files. A value stays secret after its file is gone."""
        if not self._env_files.changed():
            return
        newest_first = dict.fromkeys((*self._env_files.read(), *self._file_values))
        values = dict.fromkeys(islice(newest_first, MAX_FILE_VALUES))
        if values != self._file_values:
            self._file_values = values
            self._compile()

    def command(self, text: str) -> str:
        """For what an approver reads: never hides whitespace or shell syntax."""
        data = text.encode(errors="surrogatepass")
        if self._command_scanner.suspect.search(data) is None:
            return text
        spans: list[Span] = [
            (found_at, *run.span())
            for found_at, start, end in self._command_scanner.spans(data)
            for run in _WITHOUT_SHELL_SYNTAX.finditer(data, start, end)
        ]
        return masked(data, spans).decode(errors="surrogatepass") if spans else text

    def text(self, text: str) -> str:
        """Full redaction, the same as `stream` gives."""
        data = text.encode(errors="surrogatepass")
        if self._text_scanner.suspect.search(data) is None:
            return text
        stream = self.stream()
        redacted = stream.feed(data) + stream.finish()
        return text if redacted == data else redacted.decode(errors="surrogatepass")

    def stream(self) -> RedactingStream:
        return RedactingStream(self._text_scanner)

    def _compile(self) -> None:
        unpadded = (value.rstrip("=") for value in self._file_values)
        in_commands = (*self._own_values, *filter(_OPAQUE_WORD.fullmatch, unpadded))
        in_text = (
            spelling
            for value in (*self._own_values, *self._file_values)
            for spelling in (value, quote(value, safe=""), json.dumps(value)[1:-1])
        )
        self._command_scanner = Scanner((*COMMAND_RULES, *_literal_rules(in_commands)))
        self._text_scanner = Scanner((*TEXT_RULES, *_literal_rules(in_text)))


def _literal_rules(values: Iterable[str]) -> list[Rule]:
    literals = set()
    for value in values:
        count = -(-len(value) // MAX_LITERAL_LENGTH)
        for part in range(count):
            literals.add(value[len(value) * part // count : len(value) * (part + 1) // count])
    # Longest first, so that a value that starts another does not leave the other's end showing.
    ordered = sorted(literals, key=lambda literal: (-len(literal), literal))
    escaped = b"|".join(re2.escape(literal.encode()) for literal in ordered)
    return [Rule(b"(" + escaped + b")")] if ordered else []
