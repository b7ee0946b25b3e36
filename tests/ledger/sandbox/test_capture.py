import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ledger.format.output import Captured
from ledger.sandbox.capture import Capture
from tests.ledger.redaction.test_redaction import GITHUB, redactor_in


@pytest.fixture(scope="module")
def redactor(tmp_path_factory):
    return redactor_in(tmp_path_factory.mktemp("empty"))


def captured(redactor, data, max_bytes, size):
    """What is kept, and what was streamed live."""
    capture = Capture(redactor, max_bytes)
    live = b"".join(capture.feed(data[i : i + size]) for i in range(0, len(data), size))
    live += capture.finish()
    return capture.snapshot(), live


@pytest.mark.parametrize("data", [b"", b"no newline", b"caf\xe9\x00\n", "é".encode() * 32])
def test_what_fits_is_kept_whole(redactor, data):
    assert captured(redactor, data, 64, 3) == (Captured(data), data)


def test_one_byte_too_many(redactor):
    data = bytes(range(40, 105))
    assert captured(redactor, data, 64, 7)[0] == Captured(data[:32], 1, data[33:])


@given(st.text("a\né€😀", max_size=200), st.integers(8, 100), st.integers(1, 300))
def test_cuts_fall_between_characters_and_the_count_is_exact(redactor, text, max_bytes, size):
    data = text.encode()
    kept, live = captured(redactor, data, max_bytes, size)
    assert live == data
    assert text.startswith(kept.head.decode()) and text.endswith(kept.tail.decode())
    assert len(kept.head) + kept.omitted_bytes + len(kept.tail) == len(data)
    assert min(len(data), max_bytes - 6) <= len(kept.stored()) <= max_bytes
    assert bool(kept.omitted_bytes) == (len(data) > max_bytes)


def test_bytes_that_are_not_utf8_cost_at_most_three_at_a_cut(redactor):
    kept, _ = captured(redactor, b"\xa9" * 1000, 64, 9)
    assert kept == Captured(b"\xa9" * 32, 939, b"\xa9" * 29)


def test_a_secret_across_a_cut_or_a_read_leaves_no_part_behind(redactor):
    for padding in range(80):
        line = " " * padding + "{}" + " " * (80 - padding)
        kept, live = captured(redactor, line.format(GITHUB).encode(), 64, 5)
        redacted = line.format("[REDACTED]").encode()
        assert (kept, live) == (Captured(redacted[:32], 26, redacted[-32:], 1), redacted)


def test_a_snapshot_can_be_taken_while_output_goes_on(redactor):
    capture = Capture(redactor, 8)
    capture.feed(b"one\ntw")
    assert capture.snapshot() == Captured(b"one\n")
    capture.feed(b"o\nthree\n")
    assert capture.snapshot() == Captured(b"one\n", 6, b"ree\n")
    capture.feed(b"4\n")
    assert capture.snapshot() == Captured(b"one\n", 8, b"e\n4\n")


def test_live_pieces_of_a_long_line_hold_whole_characters(redactor):
    capture = Capture(redactor, 64)
    pieces = [capture.feed("€".encode() * 5000) for _ in range(20)] + [capture.finish()]
    assert "".join(piece.decode() for piece in pieces) == "€" * 100_000


@pytest.mark.parametrize(
    ("piece", "count"),
    [(b"test_one PASSED\n" * 4096, 3200), (b"x" * 65_536, 80)],
    ids=["200 MB of lines", "one 5 MB line"],
)
def test_memory_stays_flat(redactor, piece, count):
    max_bytes = 1 << 20
    capture = Capture(redactor, max_bytes)
    tracemalloc.start()
    for _ in range(count):
        capture.feed(piece)
    capture.feed(b"FAILED")
    capture.finish()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    kept = capture.snapshot()
    assert peak < 3 * max_bytes
    assert kept.head == piece * 8
    assert kept.tail == (piece * 8 + b"FAILED")[6:]
    assert kept.omitted_bytes == len(piece) * count + 6 - max_bytes


def test_the_middle_of_a_flood_is_dropped_unread_and_its_ends_are_redacted(redactor):
    data = b"".join(b"%06d %s\n" % (number, GITHUB.encode()) for number in range(100_000))
    capture = Capture(redactor, 4096)
    for start in range(0, len(data), 65_536):
        capture.feed(data[start : start + 65_536], may_skip=True)
    capture.finish()
    kept = capture.snapshot()
    assert kept.head.startswith(b"000000 [REDACTED]\n") and b"a1B2" not in kept.stored()
    assert kept.tail.endswith(b"099998 [REDACTED]\n099999 [REDACTED]\n")
    assert kept.redacted < 10_000 and kept.omitted_bytes > len(data) * 0.9


def test_a_prompt_shows_before_its_line_ends(redactor):
    capture = Capture(redactor, 4096)
    capture.feed(f"one\nUse {GITHUB}? [y/N] ".encode())
    assert capture.snapshot().head == b"one\nUse [REDACTED]? [y/N] "
