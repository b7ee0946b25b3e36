"""A git command that meets a read-only file finishes, or changes nothing and says why."""

import subprocess

import pytest

from ledger.sandbox.git import preflight, wrapper
from tests.ledger.sandbox.harness import plant
from tests.support import git

pytestmark = pytest.mark.anyio
# `touches` changes a protected file, `adds` makes one, and `plain` does neither.
SET_UP = """set -e; git config user.name A; git config user.email a@b; git config pull.rebase false
echo 1 > .mcp.json; git add .; git commit -qm Host
change() { git switch -qc $1 main; echo $1 | tee $2; git add .; git commit -qm $1; }
change touches '.mcp.json src/app.py'; change adds 'opencode.json src/app.py'
change plain src/app.py; change wide 'README.md src/app.py'
git switch -q main; git remote add origin .; git fetch -q; git branch -qD adds
git worktree add -q ../wt; echo draft > src/draft; mkdir .cursor; echo {} > .cursor/mcp.json
"""
STATE = "git for-each-ref; git symbolic-ref HEAD; git status -s; git diff; git worktree list"
REFUSED = {
    "git merge touches": ".mcp.json",
    "git checkout -b mine touches": ".mcp.json",
    "git switch adds": "opencode.json",
    "git -C src co touches": ".mcp.json",
    "git rebase touches": ".mcp.json",
    "git reset --hard touches": ".mcp.json",
    "git cherry-pick touches": ".mcp.json",
    "git revert --no-edit HEAD": ".mcp.json",
    "git checkout touches -- .": ".mcp.json",
    "git restore -s touches .": ".mcp.json",
    "git pull origin touches": ".mcp.json",
    "git stash -um note": ".cursor/mcp.json",
    "git worktree remove --force wt": "../wt",
}


def sh(script, folder):
    return subprocess.run(["sh", "-c", script], cwd=folder, check=True, capture_output=True).stdout


@pytest.fixture
def branches(workspace, private_folders):
    plant(private_folders[0] / ".gitconfig", "[alias]\nco = checkout\n")
    sh(SET_UP, workspace)


async def test_it_changes_nothing_and_says_why(start, workspace, branches):
    box, before = await start(), sh(STATE, workspace)
    for line, file in REFUSED.items():
        result = await box.sh(line, writes=True)
        assert (result.code, sh(STATE, workspace)) == (1, before), line
        assert f"changed nothing, as it would change {file}." in result.stderr, line
        assert list(result.notes) == ["git_refused"]


async def test_what_meets_no_such_file_goes_through(start, workspace, branches):
    script = """set -e; git checkout touches -- src; git reset -q --hard; git switch -q plain
        git rebase -q main; git switch -q -
        git stash -qu -- . ':/!.cursor/mcp.json'; git stash pop -q
        git pull -q origin plain; git revert --no-edit HEAD; git merge -qX theirs --no-edit wide"""
    result = await (await start()).sh(script, writes=True)
    assert (result.code, result.notes) == (0, {}), result.stderr
    assert git(workspace, "status", "-s") == "?? .cursor/\n?? src/draft\n"


async def test_in_a_subfolder_the_rest_of_the_repository_counts(start, workspace, branches):
    box, before = await start(WORKSPACE_ROOT=workspace / "src"), sh(STATE, workspace)
    result = await box.pipeline(box.spawn("git", "merge", "wide"), writes=True)
    assert (result.code, sh(STATE, workspace)) == (1, before)
    assert "README.md. That is outside the workspace" in result.notes["git_refused"]
    assert (await box.sh("git merge plain", writes=True)).code == 0


def test_the_wrapper_calls_it_for_each_subcommand_that_it_knows():
    assert wrapper.CHECKED.split() == list(preflight.CHANGES)
