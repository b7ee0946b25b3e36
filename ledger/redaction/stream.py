"""Redacts a stream line by line, with the same result however its bytes arrive.

One RE2 pass finds the few lines that may hold a secret; only those meet the single rules. A line
longer than a window is taken in overlapping windows, at offsets that the line alone decides.

An unfinished line is held back, because its end may be the start of a secret. The part before any
such start is settled: `unfinished` shows it, and `feed` passes on the redrawn frames in it.
"""

import re
from copy import copy
from itertools import chain

from ledger.redaction.keys import PrivateKeys, has_base64_run, has_body_line
from ledger.redaction.rules import Span
from ledger.redaction.scanner import Scanner, in_origin, masked
from ledger.redaction.views import views_of

WINDOW_BYTES = 32 * 1024
# A secret is found across windows if this much of it, with its name, suffices to recognise it.
OVERLAP_BYTES = 4 * 1024
# How far back in an unfinished line a secret of several words may start.
_PHRASE_BYTES = 512
_SAMPLE_BYTES = 512

_REST_OF_SECRET = re.compile(rb"""[^ \t\n"']*""")
_REST_OF_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")
_OPEN_ESCAPE = rb"\x1b(?:[\]PX^_][^\x07\x1b]*\x1b?|\[[0-?]*[ -/]*|[ -/]*)\Z"
_SECRET_NAME = rb"""(?i)(?:pass\w{0,6}|pwd|secret|token|key|cookie)["'\]]* *[:=]+>? *"""
# The last word of a prompt, such as `Name:`, `[y/N]` or `>>>`, or a run of percentages.
_CLOSING_WORD = (
    rb"[A-Za-z/\[(\x80-\xff]{0,24}(?:[:?>\])$#]{1,3}|\.\.\.|\xef\xbc[\x9a\x9f])|[\d.%]*%"
)


class RedactingStream:
    """Holds back only the unfinished line, and at most one window of it."""

    def __init__(self, scanner: Scanner, first_words: tuple[bytes, ...]) -> None:
        """`first_words` are those of the known values that have several."""
        self.secret_count = 0
        # How much has needed more than the one quick pass.
        self.examined_bytes = 0
        self._scanner = scanner
        self._first_words = first_words
        self._keys = PrivateKeys()
        self._held = bytearray()
        # How much of the held line has been passed on already, as frames.
        self._passed_bytes = 0
        self._in_long_secret = False

    def learn(self, scanner: Scanner, first_words: tuple[bytes, ...]) -> None:
        self._scanner, self._first_words = scanner, first_words

    def feed(self, data: bytes) -> bytes:
        is_redrawn = b"\r" in data
        if self._held:
            self._held += data
            if len(self._held) < WINDOW_BYTES and b"\n" not in data:
                return self._settled_frames() if is_redrawn else b""
            data = bytes(self._held)
            self._held.clear()
        pieces = []
        start = 0
        while start < len(data):
            if self._in_long_secret:
                start = _end_of_match(_REST_OF_SECRET, data, start)
                self._in_long_secret = start == len(data)
            limit = start + WINDOW_BYTES
            if end := data.rfind(b"\n", start, limit) + 1:
                pieces.append(self._lines(data[start:end]))
                start = end
            elif limit <= len(data):
                piece, used = self._window(data[start:limit])
                pieces.append(piece)
                start += used
            else:
                self._held += data[start:]
                pieces.append(self._settled_frames() if b"\r" in self._held else b"")
                break
        return b"".join(pieces)

    def unfinished(self) -> bytes:
        """What can safely be shown of the line so far, such as a prompt. It stays held."""
        if not self._held:
            return b""
        line = bytes(self._held)
        end = self._settled_bytes(line)
        spans = self._scanner.spans(line, chain(*views_of(line)))
        return masked(line[:end], [s for s in spans if s[1] < end], self._passed_bytes)[0]

    def finish(self) -> bytes:
        rest = bytes(self._held)
        self._held.clear()
        return self._lines(rest) if rest else b""

    def _lines(self, data: bytes) -> bytes:
        if _defeats_one_pass(data):
            return self._pass_on(data, self._spans(data))
        spans: list[Span] = []
        done = stride = 0
        while done < len(data):
            start = done
            if not self._keys.patience:
                if (match := self._scanner.suspect.search(data, done)) is None:
                    break
                start = data.rfind(b"\n", done, match.start()) + 1 or done
            # Where suspect lines crowd, ever more are taken at once, which costs less for each.
            stride = 4 * stride + 64 if done and start - done <= stride + 256 else 0
            done = data.find(b"\n", start + stride) + 1 or len(data)
            spans += [
                (start + a, start + b, start + c) for a, b, c in self._spans(data[start:done])
            ]
        return self._pass_on(data, spans)

    def _window(self, window: bytes) -> tuple[bytes, int]:
        """The redacted start of a long line, and how many bytes that used."""
        cut = _end_of_match(_REST_OF_CHARACTER, window, WINDOW_BYTES - OVERLAP_BYTES)
        spans = []
        if self._keys.patience or self._scanner.suspect.search(window):
            for span in sorted(self._spans(window)):
                if span[0] < cut:
                    spans.append(span)
                    cut = max(cut, span[2])
        ends_in_secret = any(span[2] == cut for span in spans)
        self._in_long_secret = ends_in_secret and (
            cut == WINDOW_BYTES or bool(re.match(_OPEN_ESCAPE, window[cut:]))
        )
        return self._pass_on(window[:cut], spans), cut

    def _spans(self, data: bytes) -> list[Span]:
        self.examined_bytes += len(data)
        joined, shown = views_of(data)
        texts = {data, *(view.text for view in (*joined, *shown))}
        may_be_key = self._keys.patience or any(has_body_line(view.text) for view in joined)
        if not (may_be_key or any(map(self._scanner.has_sign, texts))):
            return []
        spans = self._scanner.spans(data, (*joined, *shown))
        # Each view goes on from the same state, and one that ends inside a key is believed.
        readers = [copy(self._keys) for _ in joined]
        for view, keys in zip(joined, readers, strict=True):
            spans += in_origin(view, keys.spans(view.text))
        self._keys = max(readers, key=lambda keys: keys.patience)
        return spans

    def _pass_on(self, data: bytes, spans: list[Span]) -> bytes:
        if not (spans or self._passed_bytes):
            return data
        redacted, count = masked(data, spans, self._passed_bytes)
        self._passed_bytes = max(0, self._passed_bytes - len(data))
        self.secret_count += count
        return redacted

    def _settled_frames(self) -> bytes:
        """A progress bar is live up to the first secret in its line. The rest waits for the end."""
        start = max(0, self._passed_bytes - _PHRASE_BYTES)
        recent, passed = bytes(self._held[start:]), self._passed_bytes - start
        spans = self._scanner.spans(recent, chain(*views_of(recent)))
        settled = min([self._settled_bytes(recent), *(span[1] for span in spans)])
        frames = recent[passed : recent.rfind(b"\r", passed, settled) + 1]
        self._passed_bytes += len(frames)
        return frames

    def _settled_bytes(self, line: bytes) -> int:
        """How much of an unfinished line cannot become part of a secret.

        The start of a known value is not compared with the line's end: what was withheld would
        then tell a command, letter by letter, whether it had guessed right.
        """
        if open_escape := re.search(_OPEN_ESCAPE, line):
            line = line[: open_escape.start()]
        settled = len(line)
        for view in views_of(line)[0]:
            text, recent = view.text, max(0, len(view.text) - _PHRASE_BYTES)
            if self._keys.patience or b"-----BEGIN " in text:
                return 0
            last_word = max(text.rfind(b" "), text.rfind(b"\t")) + 1
            starts = [text.find(word, recent) for word in self._first_words]
            if not re.fullmatch(_CLOSING_WORD, text[last_word:]):
                starts.append(last_word)
            if name := re.compile(_SECRET_NAME).search(text, recent):
                starts.append(name.end())
            for start in starts:
                if 0 <= start < len(text):
                    settled = min(settled, view.origin(start, start + 1)[0])
        return settled


def _defeats_one_pass(lines: bytes) -> bool:
    """Only speed hangs on this guess.

    In coloured text every line is suspect. In base64, counting the length of a key's line beside
    all the other patterns takes RE2 through so many states that it is ten times slower.
    """
    sample = lines[:_SAMPLE_BYTES]
    return len(lines) > _SAMPLE_BYTES and (b"\x1b" in sample or has_base64_run(sample, 40))


def _end_of_match(pattern: re.Pattern[bytes], data: bytes, start: int) -> int:
    match = pattern.match(data, start)
    return match.end() if match else start
