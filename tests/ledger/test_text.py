import pytest
from hypothesis import given
from hypothesis import strategies as st

from ledger.format.bodies import Act
from ledger.format.codec import decode_private, seal
from ledger.format.events import RunPaused
from ledger.text import first_few, original, visible, without_terminal_escapes

AWKWARD = [b"\xe9", b"\xf4\x8f", b"\xbf\xa9", "\U0010ffe9".encode(), "é".encode(), b"\\", b'"']


@given(st.lists(st.sampled_from(AWKWARD) | st.binary(max_size=3)).map(b"".join))
def test_any_bytes_survive_storage(data):
    entry = RunPaused(channel="cli"), Act(actor=data.decode(errors="surrogateescape"))
    event, _ = seal(entry, 0, 0, "stream", 0)
    stored = decode_private(event.public, event.private).actor
    assert original(stored).encode(errors="surrogateescape") == data


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("café 日本", "café 日本"),
        ("a\rb\x1b[2K\x00", "a\\rb\\e[2K\\x00"),
        ("\u202eevil\u200b\u00a0\x9b", "\\u202eevil\\u200b\\u00a0\\u009b"),
        ("caf\udce9 caf\U0010ffe9", "caf\\xe9 caf\\xe9"),
        ("\U000e0041", "\\U000e0041"),
    ],
)
def test_what_could_hide_is_spelled_out(text, shown):
    assert visible(text) == shown


def test_terminal_escapes_are_removed():
    text = "\x1b[1;31mred\x1b[0m \x1b]0;title\x07\x1b]8;;http://x\x1b\\link\x1b(B\x1b"
    assert without_terminal_escapes(text) == "red link"


@pytest.mark.parametrize(
    ("count", "shown"),
    [(0, ""), (2, "0, 1"), (3, "0, 1 and 1 more"), (1202, "0, 1 and 1,200 more")],
)
def test_a_long_list_is_cut_and_counted(count, shown):
    assert first_few(list(map(str, range(count))), 2) == shown
