"""Four hosts on one ledger and one workspace, whose servers are killed in the middle of their work.

SOAK_KILLS=1000 makes it long, and SOAK_SEED chooses other steps. `soak_host` checks the files after
each step, and that no process outlives a server. This module then checks the record.
"""

import json
import multiprocessing
import os
import random
import re
import sys
from collections import Counter
from functools import partial

import pytest

from ledger.engine.history.personal_undo import open_undo
from ledger.format.bodies import UndoTerms
from ledger.plan.lifecycle import ACTIVE
from ledger.store.home import Home
from ledger.store.writer import Writer
from ledger.workspace.store import saved_files
from ledger.workspace.undo.plan import DRAFT_NAME
from projections.files.diffs import net_changes
from projections.files.entries import open_timeline
from projections.query.filters import Filters
from tests.ledger.engine.soak_host import KINDS, Host
from tests.ledger.samples import PERSON
from tests.ledger.workspace.harness import picture, write
from tests.support import term_mcp

HOSTS = 4
KILLS = int(os.environ.get("SOAK_KILLS", "12"))
SEED = os.environ.get("SOAK_SEED", "0")
# With this many kills, each of the cases below is all but sure to occur.
LONG_FROM_KILLS = 300
CASES = (
    *(f"{kind} {fate}" for kind in KINDS for fate in ("heard", "cut short")),
    *(f"{kind} lost with changes" for kind in ("write", "job", "undo_by_agent", "undo_by_person")),
    *("undo_by_agent stopped halfway", "undo_by_person stopped halfway", "undo of changed files"),
    *("half an undo finished", "half an undo taken back", "edit made but not heard"),
    *("hook outlived its server", "detached child seen", "job succeeded", "append lost"),
)


def shown_by_diff(entry, store):
    """Each file that the entry changed, with the saved bytes before and after."""
    return {
        change.path: tuple(side and store.content(side) for side in (change.before, change.after))
        for change in net_changes([entry], store).files
        if not change.path.endswith(DRAFT_NAME)
    }


def check_replies(replies, entries, reader):
    for reply in replies:
        story = entries[reply["plan_id"]].story()
        assert reply["status"] == story.plan.status.replace("lost", "failed")
        assert reply.get("stdout", "") == reader.output(story).stdout.text()


def check_nothing_ran_twice(steps, entries, workspace):
    lines = Counter((workspace / "log").read_text().split())
    for step in steps:
        if step.kind == "append" and step.id:
            times = {"succeeded": (1,), "lost": (0, 1), "planned": (0,), "cleared": (0,)}
            assert lines.pop(step.what.split()[1], 0) in times[entries[step.id].status], step
    assert not lines
    for file in (workspace / "jobs").iterdir():
        numbers = file.read_text().split()
        assert numbers == [str(number + 1) for number in range(len(numbers))], file


def check_attribution(steps, entries, diffs, workspace):
    """Each entry has just the changes that its host saw it make, whether or not it was heard."""
    unclaimed = dict(diffs)
    for step in steps:
        if not step.id:
            continue
        entry, shown, made = entries[step.id], unclaimed.pop(step.id), step.changes
        if step.kind == "job":
            file = workspace / (path := re.search(r"jobs/[\w-]+", step.what)[0])
            made = {path: (None, file.read_bytes())} if file.exists() else {}
        if step.kind == "append":
            # Appends that overlap all name the file, so any of them may get the change.
            shown = {path: pair for path, pair in shown.items() if path != "log"}
        assert (entry.what, shown) == (step.what, made), (step, entry.status)
        assert step.kind != "edit" or entry.who == "claude-code"
    # All that is left are the edits whose end was not heard, as edits or as outside changes.
    unheard = (step.changes for step in steps if step.kind == "edit" and not step.is_heard)
    assert Counter(change for shown in unclaimed.values() for change in shown.items()) == Counter(
        change for changes in unheard for change in changes.items()
    )


def check_the_diff_command(steps):
    step = random.Random(SEED).choice([step for step in steps if step.id and step.changes])
    files = json.loads(term_mcp("diff", step.id, "--json").stdout)["files"]
    patches = {file["path"]: file["patch"] for file in files}
    for path, (_, after) in step.changes.items():
        assert not after or after.decode().split()[-1] in patches[path]


def count_cases(hosts, entries, diffs):
    counts = sum((host.counts for host in hosts), Counter())
    for step in (step for host in hosts for step in host.steps):
        counts[f"{step.kind} {'heard' if step.is_heard else 'cut short'}"] += 1
        counts[f"{step.kind} made but not heard"] += bool(step.changes) and not step.is_heard
        if step.id:
            counts[f"{step.kind} {(status := entries[step.id].status)}"] += 1
            counts[f"{step.kind} lost with changes"] += status == "lost" and bool(diffs[step.id])
    return {case: counts[case] for case in CASES}


@pytest.mark.skipif(sys.platform != "linux", reason="It finds processes through /proc.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.timeout(240 + 3 * KILLS)
def test_killed_servers_lose_nothing_and_repeat_nothing(
    workspace, home, tmp_path, monkeypatch, make_settings
):
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    (workspace / "jobs").mkdir()
    write(workspace, "log", text="")
    write(workspace, *(f"host{number}/a" for number in range(HOSTS)))
    at_first = picture(workspace)
    hosts = [Host(number, SEED, workspace, home, tmp_path / "plans") for number in range(HOSTS)]
    # A hook prefers the server that its own parent started, so each host is a process.
    with multiprocessing.get_context("fork").Pool(HOSTS) as pool:
        hosts = list(pool.imap_unordered(partial(Host.work, lives=KILLS // HOSTS), hosts))
    steps = [step for host in hosts for step in host.steps]

    # These are the next processes, which must close the last runs and record their changes.
    Writer(home).close()
    check_the_diff_command(steps)
    with open_timeline(home) as timeline, saved_files(Home(home)) as store:
        entries = {entry.id: entry for entry in timeline.entries(Filters())}
        diffs = {name: shown_by_diff(entry, store) for name, entry in entries.items()}
        check_replies([r for host in hosts for r in host.replies], entries, timeline.history.reader)
    counts = count_cases(hosts, entries, diffs)
    print(f"{KILLS} kills, {len(steps)} steps, {len(entries)} entries, {counts}")
    assert not ACTIVE & {e.story().plan.status for e in entries.values() if e.status != "recorded"}
    check_nothing_ran_twice(steps, entries, workspace)
    check_attribution(steps, entries, diffs, workspace)

    # Without --force, this works only if no change to any path is missing from the record.
    everything = UndoTerms(tuple(name for name, entry in entries.items() if entry.changed))
    with open_undo(make_settings(), everything) as undo:
        undo.check(undo.preview())
        assert undo.run(PERSON).plan.status == "succeeded"
    assert picture(workspace) == at_first
    report = json.loads(term_mcp("ledger", "verify", "--json").stdout)
    assert report["ok"] and report["contents"], report
    assert KILLS < LONG_FROM_KILLS or all(counts.values()), counts
