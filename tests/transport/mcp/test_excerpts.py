from hypothesis import given
from hypothesis import strategies as st

from ledger.format.output import Captured, Output, omission_marker
from projections.query.filters import searcher
from transport.mcp.excerpts import excerpts, matches, page

TEXT = st.text("ab\né😀", max_size=400)
STREAMS = st.builds(Captured, TEXT.map(str.encode)) | st.builds(
    Captured, TEXT.map(str.encode), st.integers(1, 10**12), TEXT.map(str.encode)
)


@given(STREAMS, STREAMS, st.integers(200, 900))
def test_excerpts_fit_and_account_for_every_byte(stdout, stderr, most_bytes):
    shown = excerpts(Output(stdout, stderr), most_bytes)
    assert sum(len(excerpt.text.encode()) for excerpt in shown) <= most_bytes
    for stream, excerpt in zip((stdout, stderr), shown, strict=True):
        head, _, tail = excerpt.text.partition(omission_marker(excerpt.omitted_bytes))
        assert stream.head.startswith(head.encode())
        assert stream.stored().endswith(tail.encode())
        assert len((head + tail).encode()) + excerpt.omitted_bytes == stream.total_bytes
    if not stdout.omitted_bytes + stderr.omitted_bytes:
        fits = stdout.total_bytes + stderr.total_bytes <= most_bytes
        assert fits == (shown[0].omitted_bytes + shown[1].omitted_bytes == 0)


def pages(stream, limit):
    offset = 0
    while offset < stream.total_bytes:
        found = page(stream, offset, limit)
        assert found.next_offset > offset
        offset = found.next_offset
        yield found.text


@given(STREAMS, st.integers(1, 50))
def test_pages_of_any_size_add_up_to_what_was_kept(stream, limit):
    gap = omission_marker(stream.omitted_bytes).lstrip()
    assert "".join(pages(stream, limit)).replace(gap, "") == stream.stored().decode()


@given(st.binary(max_size=60), st.integers(1, 9))
def test_paging_ends_whatever_the_bytes(data, limit):
    assert len(list(pages(Captured(data), limit))) <= len(data)


def test_a_search_gives_offsets_past_the_gap_and_resumes_where_it_stopped():
    stream, search = Captured(b"hit 1\r\nmiss\nhit 2\n", 100, b"miss\nhit 3"), searcher(r"hit \d$")
    assert matches(stream, 0, 1000, search).text == "0: hit 1\n12: hit 2\n123: hit 3\n"
    first = matches(stream, 0, 1, search)
    assert (first.text, first.next_offset) == ("0: hit 1\n", 12)
    assert matches(stream, first.next_offset, 1000, search).text == "12: hit 2\n123: hit 3\n"


def test_a_match_in_a_huge_line_is_shown_with_its_surroundings():
    text = matches(Captured(b"x" * 10**6 + b"hit" + b"y" * 10**6), 0, 1000, searcher("hit")).text
    assert "xhity" in text
    assert len(text) < 600
