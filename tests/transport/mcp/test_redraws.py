import pytest

from ledger.format.output import Captured, Output
from transport.mcp.excerpts import excerpts_as_drawn
from transport.mcp.redraws import last_frames

BAR = b"".join(b"\r%d of 2000 [%s]" % (n, b"#" * (n // 100)) for n in range(1, 2001))
LAST = b"2000 of 2000 [" + b"#" * 20 + b"]"


@pytest.mark.parametrize("is_read", [True, False])
@pytest.mark.parametrize("bar", [BAR, BAR + b"\r", BAR.replace(b"\r", b"\x1b[1G")])
def test_a_progress_bar_gives_its_last_frame(bar, is_read):
    assert last_frames(b"a\r\n" + bar + b"\nb", is_read=is_read) == (b"a\r\n" + LAST + b"\nb", 3)


@pytest.mark.parametrize(
    "data", [b"a\r\nb\r\n", b"a\r\r\nb\r", b"line 1\rline 2\rline 3\r", b'1,"a\rb"\n']
)
def test_a_file_with_carriage_returns_is_read_as_it_is(data):
    assert last_frames(data, is_read=True) == (data, len(data))


def test_a_long_file_with_only_carriage_returns_is_no_progress_bar():
    data = b"\r".join(b"word " + bytes([97 + n % 26, 97 + n // 26]) for n in range(600))
    assert last_frames(data, is_read=True)[0] == data


def test_a_cleared_line_is_empty_and_colour_alone_is_no_frame():
    assert last_frames(b"wait\r\x1b[K\nx\ry\r\x1b[m\n", is_read=False)[0] == b"\x1b[K\ny\n"


def test_reading_on_from_the_given_offset_misses_nothing():
    data = b"start\n" + BAR + b"\n" + b"line\n" * 1000
    shown, _ = excerpts_as_drawn(Output(Captured(data)), 1000, is_read=False)
    assert shown.text.startswith(f"start\n{LAST.decode()}\nline\n")
    assert shown.omitted_bytes and shown.omitted_from == len("start\n")
