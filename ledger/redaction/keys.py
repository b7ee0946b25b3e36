"""Finds the bodies of private keys, which span lines and so need to know what came before."""

import re
from collections.abc import Iterator

from ledger.config.secret_files import KEY_HEADER
from ledger.redaction.rules import Span, compiled

# Encrypted and PGP keys put a few header lines and a blank one before the body.
KEY_PREAMBLE_LINES = 5

# PEM breaks lines at 64 characters and OpenSSH at 70. A diff, grep or nl may put more in front.
_BODY_LINE = rb"(?m:(?:^ *(?:[+]|[<>] )?|[\t:-])((?:%s)[A-Za-z0-9+/]{52}(?:[A-Za-z0-9+/]{6})?)\r?$)"
# A SHA-256 in hex is as long, so one of the first twelve characters must be no hex digit.
_BODY_LINE %= b"|".join(
    rb"[a-f0-9]{%d}[A-Zg-z+/][A-Za-z0-9+/]{%d}" % (n, 11 - n) for n in range(12)
)
BLOCK_EDGE = rb"-----BEGIN |-----END"
KEY_SIGNS = BLOCK_EDGE + b"|" + _BODY_LINE
_BASE64_AS_ONES = bytes(bytes([byte]).isalnum() or byte in b"+/" for byte in range(256))

_LONG_BASE64 = re.compile(rb"[A-Za-z0-9+/=]{48,}")
_INLINE_KEY_BODY = rb"[A-Za-z0-9+/]{32}[A-Za-z0-9+/=\\ ]*"
# Applied to a reversed line: closing quotes and escapes, then the last run of base64.
_REVERSED_KEY_LINE = re.compile(rb"(?:[nr]\\+|M\^|[^A-Za-z0-9/=+]|\+ )*([A-Za-z0-9+/=]*)")
_MIN_KEY_LINE_BYTES = 32
_CAPITALS = bytes(range(ord("A"), ord("Z") + 1))


class PrivateKeys:
    def __init__(self) -> None:
        # Above zero inside a key: how many more lines may pass without key material.
        self.patience = 0
        self._line_prefix: bytes | None = None
        self._saw_header = False
        # Inside a certificate, a signature or a public key, whose lines look the same.
        self._in_public_block = False

    def spans(self, text: bytes) -> Iterator[Span]:
        """`text` is the next lines of the stream."""
        done = 0
        while done < len(text):
            start = done
            if not self.patience:
                signs = BLOCK_EDGE if self._in_public_block else KEY_SIGNS
                if (sign := compiled(signs, groups=False).search(text, done)) is None:
                    return
                start = text.rfind(b"\n", done, sign.start()) + 1 or done
            done = text.find(b"\n", start) + 1 or len(text)
            if line := text[start:done].rstrip(b"\r\n"):
                for found_at, first, last in self._in_line(line):
                    yield start + found_at, start + first, start + last

    def _in_line(self, line: bytes) -> list[Span]:
        if not (self.patience or self._in_public_block) and _looks_like_body(line):
            self.patience, self._saw_header = 1, False
        spans = self._body(line) if self.patience else []
        if b"-----" in line:
            is_private = b"PRIVATE KEY" in line
            opens = line.rfind(b"-----BEGIN ") > line.rfind(b"-----END")
            self._in_public_block = opens and not is_private and line.endswith(b"-----")
            if is_private:
                spans += self._starts(line)
        return spans

    def _starts(self, line: bytes) -> Iterator[Span]:
        """A key may sit on its header's line, as in JSON, or on the lines that follow."""
        headers = list(compiled(KEY_HEADER).finditer(line))
        limits = [header.start() for header in headers[1:]] + [len(line)]
        for header, limit in zip(headers, limits, strict=False):
            footer = line.find(b"-----END", header.end(), limit)
            self.patience = KEY_PREAMBLE_LINES if footer < 0 else 0
            self._line_prefix, self._saw_header = None, True
            stop = limit if footer < 0 else footer
            for body in compiled(_INLINE_KEY_BODY).finditer(line, header.end(), stop):
                yield header.start(), *body.span()

    def _body(self, line: bytes) -> list[Span]:
        """The base64 that ends a line, whatever grep, nl, a diff or source code put around it."""
        footer = line.find(b"-----END")
        text = line if footer < 0 else line[:footer]
        match = _REVERSED_KEY_LINE.match(text[::-1])
        assert match
        start, end = len(text) - match.end(1), len(text) - match.start(1)
        prefix = text[:start].translate(None, b"0123456789 \t")
        is_full = end - start >= _MIN_KEY_LINE_BYTES
        # The last line is short, and known by standing where the full ones stood.
        is_last = prefix == self._line_prefix and end > start
        if not self._saw_header:
            # Part of a key may be followed by anything, such as the next command's output.
            is_last = is_last and bool(re.search(rb"[a-z\d][A-Z]|=", text[start:end]))
            is_full = is_full and _looks_like_body(line)
        self._line_prefix = prefix if is_full else None
        # A log or a table may put more text after it.
        inner = [(run.start(), *run.span()) for run in _LONG_BASE64.finditer(text, 0, start)]
        if footer >= 0:
            self.patience = 0
        elif is_full or inner:
            self.patience = KEY_PREAMBLE_LINES if self._saw_header else 1
        else:
            self.patience -= 1
        return [*inner, (start, start, end)] if is_full or is_last else inner


def has_base64_run(text: bytes, length: int) -> bool:
    return b"\1" * length in text.translate(_BASE64_AS_ONES)


def has_body_line(text: bytes) -> bool:
    return has_base64_run(text, 64) and bool(compiled(_BODY_LINE, groups=False).search(text))


def _looks_like_body(line: bytes) -> bool:
    """Two fifths of random base64 are capitals; a hash in hex, a path or a name has far fewer."""
    match = compiled(_BODY_LINE).search(line)
    if match is None or line.endswith(b"sha384-", 0, match.start(1)):
        return False
    rest = match[1].translate(None, _CAPITALS)
    return len(match[1]) - len(rest) > 12 and rest.islower() and not rest.isalpha()
