"""Finds the secrets in a piece of text by a set of rules, and puts the marker in their place."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ledger.redaction.ends import remnant
from ledger.redaction.keys import BLOCK_EDGE, KEY_SIGNS
from ledger.redaction.rules import (
    MARKER,
    SecretPattern,
    Span,
    compiled,
    compiled_set,
    compiled_with_values,
)
from ledger.redaction.views import HAS_VIEWS, Screen, View


class Scanner:
    """A set of rules, and the one pattern that tells whether any of them could apply."""

    def __init__(
        self, rules: tuple[SecretPattern, ...], known_values: bytes, ends: Mapping[str, str]
    ) -> None:
        """`known_values` is a pattern, or empty. It also matches the keys of `ends`."""
        self._ends = ends
        self._rules = rules
        self._patterns = tuple(rule.pattern for rule in rules)
        self._known_values = compiled_with_values(known_values) if known_values else None
        self._signs = b"|".join(filter(None, (BLOCK_EDGE, *self._patterns, known_values)))
        suspect = b"|".join((HAS_VIEWS, KEY_SIGNS, self._signs))
        self.suspect: Any = compiled_with_values(suspect, groups=False)

    def has_sign(self, text: bytes) -> bool:
        """Whether a rule could apply to this very text, or a key's block begins or ends in it."""
        return bool(compiled_with_values(self._signs, groups=False).search(text))

    def spans(self, data: bytes, views: Iterable[View | Screen] = ()) -> list[Span]:
        """The secrets in `data` and in any of its `views`, as places in `data`."""
        spans, searched = list(self._spans(data)), [data]
        for view in views:
            if view.text not in searched:
                searched.append(view.text)
                # On a screen a piece joins what it was drawn over, and would take that with it.
                with_ends = not isinstance(view, Screen)
                spans += in_origin(view, self._spans(view.text, with_ends))
        return spans

    def _spans(self, text: bytes, with_ends: bool = True) -> Iterator[Span]:
        # Several rules often find the same secret, and to confirm it is the slow part.
        found: set[tuple[int, int]] = set()
        for index in sorted(compiled_set(self._patterns).Match(text) or ()):
            rule = self._rules[index]
            for match in compiled(rule.pattern).finditer(text):
                start, end = place = match.span(match.lastindex)
                if place not in found and (
                    not rule.confirm or rule.confirm(text[start:end], match)
                ):
                    found.add(place)
                    yield match.start(), start, end
        if self._known_values:
            for match in self._known_values.finditer(text):
                place = match.span()
                if value := self._ends.get(match[0].decode()):
                    place = remnant(text, place[0], place[1], value.encode()) if with_ends else None
                if place:
                    yield place[0], *place


def in_origin(view: View | Screen, spans: Iterable[Span]) -> Iterator[Span]:
    for found_at, start, end in spans:
        yield view.origin(found_at, end)[0], *view.origin(start, end)


def masked(data: bytes, spans: Iterable[Span], skip: int = 0) -> tuple[bytes, int]:
    """`data` from `skip` on, and how many markers it got. Overlapping secrets share one."""
    pieces: list[bytes] = []
    done = skip
    for start, end in sorted(span[1:] for span in spans):
        if end > done and (start >= done or not pieces):
            pieces += (data[done:start], MARKER)
        done = max(done, end)
    return b"".join((*pieces, data[done:])), len(pieces) // 2
