"""Redacts a stream line by line, with the same result however its bytes arrive.

One RE2 pass finds the few lines that may hold a secret; only those meet the single rules. A line
longer than a window is taken in overlapping windows, at offsets that the line alone decides.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ledger.redaction.rules import KEY_HEADER, MARKER, SecretPattern, compiled, compiled_set

WINDOW_BYTES = 32 * 1024
# A secret is found across windows if this much of it, with its name, suffices to recognise it.
OVERLAP_BYTES = 4 * 1024
# Encrypted and PGP keys put a few header lines and a blank one before the body.
KEY_PREAMBLE_LINES = 5

_LINE_END = re.compile(rb"[\r\n]")
_REST_OF_SECRET = re.compile(rb"""[^\s"']*""")
_REST_OF_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")
_LONG_BASE64 = re.compile(rb"[A-Za-z0-9+/=]{48,}")
_INLINE_KEY_BODY = rb"[A-Za-z0-9+/]{32}[A-Za-z0-9+/=\\ ]*"
# Applied to a reversed line: closing quotes and escapes, then the last run of base64.
_REVERSED_KEY_LINE = re.compile(rb"(?:[nr]\\+|M\^|[^A-Za-z0-9/=+]|\+ )*([A-Za-z0-9+/=]*)")
_MIN_KEY_LINE_BYTES = 32

# Start and end of a secret, after the start of the match that revealed it.
Span = tuple[int, int, int]


class Scanner:
    """A set of rules, and the one pattern that tells whether any of them could apply."""

    def __init__(self, rules: tuple[SecretPattern, ...], known_values: bytes) -> None:
        """`known_values` is a pattern, or empty."""
        self._rules = rules
        self._patterns = tuple(rule.pattern for rule in rules)
        self._known_values = compiled(known_values) if known_values else None
        union = b"|".join(filter(None, (KEY_HEADER, *self._patterns, known_values)))
        self.suspect: Any = compiled(union, groups=False)

    def spans(self, line: bytes) -> Iterator[Span]:
        for index in compiled_set(self._patterns).Match(line) or ():
            rule = self._rules[index]
            for match in compiled(rule.pattern).finditer(line):
                start, end = match.span(match.lastindex)
                if rule.confirm is None or rule.confirm(line[start:end], match):
                    yield match.start(), start, end
        if self._known_values:
            for match in self._known_values.finditer(line):
                yield match.start(), *match.span()


def masked(data: bytes, spans: Iterable[Span]) -> bytes:
    """Overlapping secrets share one marker."""
    pieces: list[bytes] = []
    done = 0
    for start, end in sorted(span[1:] for span in spans):
        if start >= done:
            pieces += (data[done:start], MARKER)
        done = max(done, end)
    return b"".join((*pieces, data[done:]))


class RedactingStream:
    """Holds back only the unfinished line, and at most one window of it."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._held = bytearray()
        self._in_long_secret = False
        # Above zero inside a key block: how many more lines may pass without key material.
        self._key_patience = 0
        self._key_line_prefix: bytes | None = None

    def feed(self, data: bytes) -> bytes:
        if self._held:
            self._held += data
            if len(self._held) < WINDOW_BYTES and b"\n" not in data and b"\r" not in data:
                return b""
            data = bytes(self._held)
            self._held.clear()
        pieces = []
        start = 0
        while start < len(data):
            if self._in_long_secret:
                start = _end_of_match(_REST_OF_SECRET, data, start)
                self._in_long_secret = start == len(data)
            limit = start + WINDOW_BYTES
            if end := _after_last_line_end(data, start, limit):
                pieces.append(self._lines(data[start:end]))
                start = end
            elif limit <= len(data):
                piece, used = self._window(data[start:limit])
                pieces.append(piece)
                start += used
            else:
                self._held += data[start:]
                break
        return b"".join(pieces)

    def finish(self) -> bytes:
        if not self._held:
            return b""
        rest = bytes(self._held)
        self._held.clear()
        return self._lines(rest)

    def _lines(self, data: bytes) -> bytes:
        pieces: list[bytes] = []
        done = 0
        while done < len(data):
            start = done
            if not self._key_patience:
                if (match := self._scanner.suspect.search(data, done)) is None:
                    break
                start = _after_last_line_end(data, done, match.start()) or done
            line_end = _LINE_END.search(data, start)
            end = line_end.start() if line_end else len(data)
            line = data[start:end]
            pieces += (data[done:start], masked(line, self._spans(line)), data[end : end + 1])
            done = end + 1
        return b"".join((*pieces, data[done:])) if pieces else data

    def _window(self, window: bytes) -> tuple[bytes, int]:
        """The redacted start of a long line, and how many bytes that used."""
        cut = _end_of_match(_REST_OF_CHARACTER, window, WINDOW_BYTES - OVERLAP_BYTES)
        if not self._key_patience and self._scanner.suspect.search(window) is None:
            return window[:cut], cut
        spans = []
        for span in sorted(self._spans(window)):
            if span[0] < cut:
                spans.append(span)
                cut = max(cut, span[2])
        self._in_long_secret = cut == WINDOW_BYTES
        return masked(window[:cut], spans), cut

    def _spans(self, line: bytes) -> list[Span]:
        if not line:
            return []
        spans = self._key_body(line) if self._key_patience else []
        if self._key_patience and spans and self._scanner.suspect.search(line) is None:
            return spans
        if b"PRIVATE KEY" in line:
            spans += self._key_starts(line)
        return [*spans, *self._scanner.spans(line)]

    def _key_starts(self, line: bytes) -> Iterator[Span]:
        """A key may sit on its header's line, as in JSON, or on the lines that follow."""
        headers = list(compiled(KEY_HEADER).finditer(line))
        limits = [header.start() for header in headers[1:]] + [len(line)]
        for header, limit in zip(headers, limits, strict=False):
            footer = line.find(b"-----END", header.end(), limit)
            self._key_patience = KEY_PREAMBLE_LINES if footer < 0 else 0
            self._key_line_prefix = None
            stop = limit if footer < 0 else footer
            for body in compiled(_INLINE_KEY_BODY).finditer(line, header.end(), stop):
                yield header.start(), *body.span()

    def _key_body(self, line: bytes) -> list[Span]:
        """The base64 that ends a line, whatever grep, nl, a diff or source code put around it."""
        footer = line.find(b"-----END")
        text = line if footer < 0 else line[:footer]
        match = _REVERSED_KEY_LINE.match(text[::-1])
        assert match
        start, end = len(text) - match.end(1), len(text) - match.start(1)
        prefix = text[:start].translate(None, b"0123456789 \t")
        is_full = end - start >= _MIN_KEY_LINE_BYTES
        # The last line is short, and known by standing where the full ones stood.
        is_last = prefix == self._key_line_prefix and end > start
        self._key_line_prefix = prefix if is_full else None
        # A log or a table may put more text after it.
        inner = [(run.start(), *run.span()) for run in _LONG_BASE64.finditer(text, 0, start)]
        if footer >= 0:
            self._key_patience = 0
        elif is_full or inner:
            self._key_patience = KEY_PREAMBLE_LINES
        else:
            self._key_patience -= 1
        return [*inner, (start, start, end)] if is_full or is_last else inner


def _after_last_line_end(data: bytes, start: int, limit: int) -> int:
    """Zero if there is none."""
    newline = data.rfind(b"\n", start, limit)
    return max(newline, data.rfind(b"\r", max(start, newline), limit)) + 1


def _end_of_match(pattern: re.Pattern[bytes], data: bytes, start: int) -> int:
    match = pattern.match(data, start)
    return match.end() if match else start
