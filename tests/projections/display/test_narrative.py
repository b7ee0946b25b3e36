from contextlib import closing

import pytest

from ledger.format.output import Changes, FolderChanges
from ledger.plan.lifecycle import STEPS
from ledger.store.reader import Reader
from ledger.store.writer import Writer
from projections.display.amounts import duration
from projections.display.narrative import steps
from projections.query.filters import Filters
from projections.query.history import History
from tests import golden
from tests.ledger.samples import add_run
from tests.projections import audited


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    home = tmp_path_factory.mktemp("told")
    plans = audited.build(home)
    audited.forge_unknown(home, plans["running"])
    with closing(Reader.open(home)) as reader:
        return {name: reader.story(plan_id) for name, plan_id in plans.items()}


def test_a_revised_approved_write(stories):
    told = steps(stories["revised"])
    assert [step.index for step in told] == [e.public.index for e in stories["revised"].events]
    assert [f"{step.stage}: {step.text}" for step in told[4:]] == [
        "approval: Voided for a revision by test-agent 1.0 through stdio",
        "intent: Revised by test-agent 1.0 through stdio",
        "plan: Version 2, confirm mode, in /srv/project",
        "policy: Needs approval: class write, high risk, by rule touch",
        "approval: Requested, to be answered within 15 min through cli, console, elicitation",
        "approval: Approved by operator@example.invalid through cli",
        "process: Started by test-agent 1.0 through stdio, with a full sandbox (bubblewrap)",
        "receipt: Succeeded after 2 ms, exit 0, 2 files changed",
    ]
    assert ("Why", "To be revised") in told[0].details
    assert [dict(told[n].details)["Command"] for n in (1, 6)] == [
        "rm revised.txt",
        "touch notes.txt",
    ]
    assert told[-1].details[-2:] == (("Created", "notes.txt"), ("Modified", "src/app.py"))


def test_every_type_of_step_has_words_of_its_own(stories, home):
    golden.write_ledger(home)
    with closing(Reader.open(home)) as reader:
        stages = {
            type(event.public): step.stage
            for story in History(reader).plans(Filters())
            for event, step in zip(story.events, steps(story), strict=True)
        }
    assert set(stages) >= set(STEPS) and "unknown" not in stages.values()
    assert steps(stories["running"])[-1].text.endswith("newer term-mcp: run.teleported.v1")


def test_without_private_bodies_it_tells_only_what_is_public(stories):
    told = str([steps(story.public_only()) for story in stories.values()])
    for private in ("test-agent", "operator@", "/srv", ".txt", "not that file", "To be"):
        assert private not in told
    assert [step.text for step in steps(stories["erased"])][::5] == [
        "Asked through stdio",
        "Its text and output were erased by operator@example.invalid through cli",
    ]


def test_recorded_text_cannot_act_on_a_terminal_or_pass_for_another_file(home):
    changes = Changes(
        created=("a\nb", "\udcff"),
        folders=(FolderChanges("build", 1200, 0, 3),),
        counts=(1202, 0, 3),
        complete=False,
    )
    with Writer(home) as writer:
        story = writer.transact(
            lambda t: add_run(t, writer.id, "ls\x1b[2J \u202e", changes=changes, why="a\rb")
        )
    told = steps(story)
    details = dict(detail for step in told for detail in step.details)
    assert (details["Why"], details["Command"]) == ("a\\rb", "ls\\e[2J \\u202e")
    assert details["Created"] == "a\\nb\n\\xff"
    assert details["Folders"] == "build/: 1,200 created, 0 modified, 3 deleted"
    assert "could not be examined" in details["Caution"]
    assert all(step.text.isprintable() for step in told)


def test_durations():
    told = [duration(ms) for ms in (0, 999, 1000, 1250, 90_000, 900_000, 9_000_000, 259_200_000)]
    assert told == ["0 ms", "999 ms", "1 s", "1.3 s", "90 s", "15 min", "2.5 h", "3 d"]
