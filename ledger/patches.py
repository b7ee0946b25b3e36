"""Two versions of a file as a patch that `git apply` takes. Pure, and on bytes throughout."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from io import BytesIO
from typing import NamedTuple

CONTEXT_LINES = 3
# difflib takes time by the product of the two lengths. Past this, a stretch is replaced whole.
_MAX_COMPARISONS = 1_000_000
_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f"\\\x7f]')

# Lines `old_start` to `old_end` give way to `new_start` to `new_end`.
Edit = tuple[int, int, int, int]


class Version(NamedTuple):
    """A file's or a link's content, with one of git's three modes."""

    mode: str
    data: bytes

    @classmethod
    def of(cls, data: bytes, *, is_link: bool, permissions: int) -> "Version":
        return cls("120000" if is_link else "100755" if permissions & 0o100 else "100644", data)


class Patch(NamedTuple):
    text: bytes
    added: int
    removed: int


def patch(path: str, old: Version | None, new: Version | None) -> Patch:
    """Empty where git would see no difference."""
    if old == new:
        return Patch(b"", 0, 0)
    if old and new and (old.mode == "120000") != (new.mode == "120000"):
        gone, made = patch(path, old, None), patch(path, None, new)
        return Patch(gone.text + made.text, made.added, gone.removed)
    names = [_quoted(side + path) for side in ("a/", "b/")]
    lines = [b"diff --git %s %s\n" % tuple(names)]
    if old is None or new is None:
        only = old or new
        assert only
        lines.append(f"{'deleted' if old else 'new'} file mode {only.mode}\n".encode())
    elif old.mode != new.mode:
        lines.append(f"old mode {old.mode}\nnew mode {new.mode}\n".encode())
    before, after = (BytesIO(one.data).readlines() if one else [] for one in (old, new))
    edits = _edits(before, after)
    if edits:
        # A tab ends a name that holds a space.
        end = b"\t\n" if " " in path else b"\n"
        lines.append(b"--- " + (names[0] + end if old else b"/dev/null\n"))
        lines.append(b"+++ " + (names[1] + end if new else b"/dev/null\n"))
        for hunk in _hunks(edits):
            lines += _hunk_lines(hunk, before, after)
    added, removed = sum(e[3] - e[2] for e in edits), sum(e[1] - e[0] for e in edits)
    return Patch(b"".join(lines), added, removed)


def _quoted(name: str) -> bytes:
    data = name.encode(errors="surrogateescape")
    if not _NEEDS_QUOTES.search(data):
        return data
    return b'"' + _NEEDS_QUOTES.sub(lambda found: b"\\%03o" % found[0][0], data) + b'"'


def _edits(old: Sequence[bytes], new: Sequence[bytes]) -> list[Edit]:
    """Lines that occur once on each side split the work, which keeps it close to linear."""
    edits: list[Edit] = []
    old_at = new_at = 0
    for old_anchor, new_anchor in (*_anchors(old, new), (len(old), len(new))):
        if old_at != old_anchor or new_at != new_anchor:
            edits += _edits_between(old, new, (old_at, old_anchor, new_at, new_anchor))
        old_at, new_at = old_anchor + 1, new_anchor + 1
    return edits


def _anchors(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    """The longest run of such lines that stands in the same order on both sides."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: at for at, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    pairs = [(at, places[line]) for at, line in enumerate(old) if line in places]
    if [new_at for _, new_at in pairs] == list(places.values()):
        # No line has moved, as in most edits.
        return pairs
    ends: list[int] = []
    # By the place in `new`: the place in `old`, and the anchor before it in its run.
    links: dict[int, tuple[int, int]] = {}
    for old_at, new_at in pairs:
        length = bisect_left(ends, new_at)
        links[new_at] = old_at, ends[length - 1] if length else -1
        ends[length : length + 1] = [new_at]
    anchors, at = [], ends[-1]
    while at >= 0:
        anchors.append((links[at][0], at))
        at = links[at][1]
    return anchors[::-1]


def _edits_between(old: Sequence[bytes], new: Sequence[bytes], stretch: Edit) -> list[Edit]:
    a, a_end, b, b_end = stretch
    while a < a_end and b < b_end and old[a] == new[b]:
        a, b = a + 1, b + 1
    while a < a_end and b < b_end and old[a_end - 1] == new[b_end - 1]:
        a_end, b_end = a_end - 1, b_end - 1
    gone, came = old[a:a_end], new[b:b_end]
    if len(gone) * len(came) > _MAX_COMPARISONS or set(gone).isdisjoint(came):
        return [(a, a_end, b, b_end)] if a < a_end or b < b_end else []
    operations = SequenceMatcher(None, gone, came).get_opcodes()
    return [(a + i, a + j, b + k, b + m) for kind, i, j, k, m in operations if kind != "equal"]


def _hunks(edits: list[Edit]) -> Iterator[list[Edit]]:
    hunk = [edits[0]]
    for edit in edits[1:]:
        if edit[0] - hunk[-1][1] > 2 * CONTEXT_LINES:
            yield hunk
            hunk = []
        hunk.append(edit)
    yield hunk


def _hunk_lines(hunk: list[Edit], old: Sequence[bytes], new: Sequence[bytes]) -> Iterator[bytes]:
    lead, tail = min(CONTEXT_LINES, hunk[0][0]), min(CONTEXT_LINES, len(old) - hunk[-1][1])
    at, new_start = hunk[0][0] - lead, hunk[0][2] - lead
    yield b"@@ -%s +%s @@\n" % (_span(at, hunk[-1][1] + tail), _span(new_start, hunk[-1][3] + tail))
    for a, a_end, b, b_end in hunk:
        yield _signed(b" ", old[at:a]) + _signed(b"-", old[a:a_end]) + _signed(b"+", new[b:b_end])
        at = a_end
    yield _signed(b" ", old[at : at + tail])


def _signed(sign: bytes, lines: Sequence[bytes]) -> bytes:
    text = sign.join((b"", *lines))
    return text + b"\n\\ No newline at end of file\n" if text and text[-1:] != b"\n" else text


def _span(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)
