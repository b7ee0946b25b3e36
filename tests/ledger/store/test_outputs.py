"""Large output is stored once, and is gone when the last plan that printed it lets go of it."""

import random

import pytest
from msgspec.structs import replace

from ledger.format.output import Captured, Output
from ledger.store.outputs import LARGE_STREAM_BYTES
from ledger.store.writer import Writer
from ledger.upkeep import backup, deletion
from projections.verification.verifier import verify_ledger
from tests.ledger import samples
from tests.ledger.samples import PERSON, long_text
from tests.projections.audited import sql

TEXT = long_text(20_000)
KINDS = {
    "text": TEXT,
    "not UTF-8": TEXT.replace(b"e", b"\xe9"),
    "binary": random.Random(0).randbytes(len(TEXT)),
    "one line": TEXT.replace(b"\n", b" "),
    "one byte": b"x" * len(TEXT),
}


@pytest.fixture
def writer(home):
    with Writer(home) as opened:
        yield opened


def run(writer, stdout, stderr=b""):
    def work(t):
        output, end = Output(Captured(stdout), Captured(stderr)), samples.finish(writer.id, stdout)
        outcome = replace(end.outcome, stderr=output.stderr.digest())
        story = t.apply(samples.add_plan(t, writer.id), samples.start(writer.id))
        return t.apply(story, replace(end, output=output, outcome=outcome)).plan

    return writer.transact(work)


def printed(writer, plan):
    output = writer.reader.output(writer.reader.story(plan.id))
    return output and (output.stdout.stored(), output.stderr.stored())


def in_files(home):
    return b"".join(path.read_bytes() for path in home.glob("ledger.db*"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_repeat_takes_no_room_in_either_stream(writer, home, kind):
    data = KINDS[kind]
    run(writer, data)
    before = writer.size_bytes()
    for streams in ((data, b""), (b"small", data), (data, data)):
        assert printed(writer, run(writer, *streams)) == streams
    assert writer.size_bytes() - before < len(data) / 20
    assert verify_ledger(home).ok


def test_output_that_differs_a_little_takes_little_room(writer):
    run(writer, TEXT)
    before, middle = writer.size_bytes(), len(TEXT) // 2
    changed = (b"new\n" + TEXT, TEXT + b"new\n", TEXT[:middle] + TEXT[middle + 100 :], TEXT[300:])
    for data in changed:
        assert printed(writer, run(writer, data)) == (data, b"")
    assert writer.size_bytes() - before < len(changed) * len(TEXT) / 10


def test_the_tables_change_only_with_the_first_large_output(writer, home):
    kind = "SELECT type FROM sqlite_master WHERE name = 'outputs'"
    sql(home, "CREATE VIEW mine AS SELECT length(stdout) FROM outputs")
    run(writer, TEXT[: LARGE_STREAM_BYTES - 1])
    assert sql(home, kind) == [(b"table",)]
    with Writer(home) as other:
        run(other, TEXT[:LARGE_STREAM_BYTES])
    run(writer, b"small")
    assert sql(home, kind) == [(b"view",)]
    assert sql(home, "SELECT * FROM mine") == [(LARGE_STREAM_BYTES - n,) for n in (1, 0)] + [(5,)]


def test_a_failed_commit_takes_the_new_tables_with_it(writer):
    def fail(t):
        samples.add_run(t, writer.id, stdout=TEXT)
        t.flush()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        writer.transact(fail)
    assert printed(writer, run(writer, TEXT)) == (TEXT, b"")


def test_erasing_and_pruning_keep_only_what_another_plan_printed(writer, home, tmp_path):
    pruned, erased, last = (run(writer, TEXT + end) for end in (b"<pruned>", b"<erased>", b""))
    assert b"<pruned>" in in_files(home) and b"<erased>" in in_files(home)
    writer.transact(lambda t: deletion.prune(t, pruned.end.index + 1, PERSON))
    assert deletion.erase_from_files(home, erased.id, PERSON).unfinished is None
    assert b"<pruned>" not in in_files(home) and b"<erased>" not in in_files(home)
    backup.back_up(home, copy := tmp_path / "copy", lambda *_: None)
    for folder in (home, copy):
        with Writer(folder) as opened:
            assert [printed(opened, p) for p in (pruned, erased, last)] == [None, None, (TEXT, b"")]
        deletion.erase_from_files(folder, last.id, PERSON)
        assert b" is line " not in in_files(folder) and verify_ledger(folder).ok


def test_a_damaged_piece_does_not_spoil_a_new_output(writer, home):
    run(writer, TEXT)
    sql(home, "UPDATE pieces SET data = x'41' WHERE id = 2")
    assert printed(writer, run(writer, TEXT)) == (TEXT, b"")


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("UPDATE pieces SET data = x'41' WHERE id = 2", "output was changed"),
        ("DELETE FROM pieces WHERE id = 2", "output was changed"),
        ("DELETE FROM output_parts", "output was changed"),
        ("UPDATE output_parts SET position = -position", "output was changed"),
        ("DELETE FROM output_rows", "output is missing"),
        ("INSERT INTO pieces VALUES (999, x'', x'41')", "no outcome vouches"),
        ("INSERT INTO output_parts VALUES (1, 'stdout', 0, 1)", "no outcome vouches"),
        ("INSERT INTO output_parts SELECT idx, 'stderr', 0, 1 FROM outputs", "no outcome vouches"),
        ("DROP TABLE pieces", "no such table"),
    ],
)
def test_verify_finds_an_edit_of_the_pieces(home, statement, words):
    with Writer(home) as writer:
        run(writer, TEXT[:150_000])
    sql(home, statement)
    assert words in verify_ledger(home).error
