"""SIGKILL at random moments of saving and undoing loses no content."""

import os
import random
import shutil
import signal
import sys
from contextlib import closing

import pytest

from ledger.engine.history.personal_undo import recover
from ledger.workspace import saver
from projections.display.status import ending_reasons
from projections.files.entries import open_timeline
from projections.query.filters import Filters
from projections.verification.verifier import verify_ledger
from tests.ledger.workspace.harness import Recorded, picture, write

# The child is killed at the n-th call into C from these, which covers every system call of theirs.
_MODULES = ("ledger/workspace/saver", "ledger/workspace/store", "ledger/workspace/undo/apply")


def killed_during(work, calls):
    """Whether a child process that does `work` was killed before it ended."""

    def count_down(frame, event, _):
        nonlocal calls
        is_ours = event == "c_call" and any(name in frame.f_code.co_filename for name in _MODULES)
        if is_ours and (calls := calls - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        code = 1
        try:
            sys.setprofile(count_down)
            work()
            code = 0
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def in_turn(settings, act):
    with closing(Recorded(settings, watch=False)) as recorded:
        return act(recorded)


def destroy(recorded):
    root = recorded.root
    with recorded.run() as plan_id:
        shutil.rmtree(root / "docs")
        write(root, "docs", "src/app.py", "made/here")
        (root / "README.md").unlink()
        write(root, "README.md/inner")
    return plan_id


def changes_on_record(settings):
    recover(settings)
    with open_timeline(settings.term_mcp_home) as timeline:
        return [entry.id for entry in timeline.entries(Filters(), only_writes=True)]


@pytest.fixture
def settings(workspace, make_settings, monkeypatch):
    monkeypatch.setattr(saver, "_COMMIT_ROWS", 3)
    shutil.rmtree(workspace / ".git")
    for name in ("a", "b", "deep/c"):
        write(workspace, f"docs/{name}", text=name)
    (workspace / "docs/link").symlink_to("a")
    return make_settings()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_while_saving(settings, workspace):
    before, kills = picture(workspace), 0
    for calls in random.Random(1).sample(range(420), 25):
        shutil.rmtree(settings.term_mcp_home, ignore_errors=True)
        kills += killed_during(lambda: in_turn(settings, destroy), calls)
        if names := changes_on_record(settings):
            in_turn(settings, lambda recorded, names=names: recorded.undo(*names))
        assert picture(workspace) == before
        assert verify_ledger(settings.term_mcp_home).ok
    assert kills > 12


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("then", ["finished", "undone"])
def test_a_kill_while_undoing(settings, workspace, then):
    before, kills = picture(workspace), 0
    plan_id = in_turn(settings, destroy)
    after = picture(workspace)

    def undo(*names):
        story = in_turn(settings, lambda recorded: recorded.undo(*names))
        assert story.plan.status == "succeeded", ending_reasons(story)

    for calls in random.Random(then).sample(range(100, 560), 15):
        earlier = changes_on_record(settings)
        kills += killed_during(lambda: undo(plan_id), calls)
        if then == "finished":
            undo(plan_id)
            assert picture(workspace) == before
        if since := [name for name in changes_on_record(settings) if name not in earlier]:
            undo(*since)
        assert picture(workspace) == after
    assert kills > 7 and verify_ledger(settings.term_mcp_home).ok
