"""Everyday git, once in plain bash and once through `term-mcp run`, with the same result."""

import os
import shutil

import pytest

from tests.ledger.sandbox.harness import plant
from tests.support import git

GLOBAL_SETTINGS = """
[user]
name = Test
email = me@example.invalid
[init]
defaultBranch = main
[alias]
co = checkout
[protocol "file"]
allow = always
[push]
default = upstream
[core]
hooksPath = ~/hooks
"""
REFUSING_HOOK = "#!/bin/sh\n! grep -q WIP \"$1\" || { echo 'No WIP here' >&2; exit 1; }\n"
VARIABLES = {
    "GIT_AUTHOR_DATE": "2020-01-01T00:00:00Z",
    "GIT_COMMITTER_DATE": "2020-01-01T00:00:00Z",
}
# A repository with a subfolder, a submodule, a remote inside it, and a live worktree beside it.
SET_UP = """set -e
git init -q lib; (cd lib; echo lib > a; git add .; git commit -qm Lib)
git init -q main; cd main; mkdir app other; echo 1 | tee app/a other/a > .mcp.json
echo '*.git' > .gitignore; git clone -q --bare ../lib lib.git; git init -q --bare remote.git
git submodule -q add "$PWD/lib.git" lib; git add .; git commit -qm First
git remote add origin "$PWD/remote.git"; git push -q origin main main:topic
git worktree add -q ../wt; echo staged > ../wt/new; git -C ../wt add new
git worktree add -q ../gone; rm -r ../gone
"""
STATE = """for tree in main wt main/lib; do (cd $tree
git config --list --local | sort; git for-each-ref; git symbolic-ref HEAD; git status --short
git worktree list; git stash list; git log -3 --format='%h %s'; git diff HEAD) 2>&1; done
"""
COMMITS = """echo 2 > a; git stash; git stash pop; git add a; git commit -m WIP; echo $?
git commit -m Second && git co -b feature && git branch -m renamed && git branch -u origin/main
git status -sb; git worktree prune; git gc -q"""
CASES = {
    "tracking and remotes": (
        "main",
        "git switch -c new && git push -u origin new && git switch topic && git branch -m renamed "
        "&& git remote add up https://example.invalid/a.git && git remote rename up upstream "
        "&& git config pull.rebase true && git pull && git branch -D new && git branch -vv",
    ),
    "worktrees and submodules": (
        "main",
        """git worktree prune -v; git gc -q --prune=now; git worktree list
        git worktree add inner && git -C inner commit --allow-empty -m In
        git worktree remove inner
        git submodule add "$PWD/lib.git" second && git commit -m Second
        git submodule deinit -f lib && git submodule update --init
        git -C lib switch -c fix --track origin/main && git -C lib commit --allow-empty -m Fix""",
    ),
    "new repositories": (
        "main",
        """git init fresh && git -C fresh remote add origin ../remote.git && git -C fresh fetch
        git clone lib.git copy && git -C copy config --list --local && cp -a .git backup.git
        git -C backup.git remote remove origin && git -C backup.git config --list --local""",
    ),
    "a linked worktree": ("wt", COMMITS.replace("> a", "> app/a").replace("add a", "add app")),
    "a subfolder": ("main/app", COMMITS),
    "a submodule": ("main/lib", COMMITS),
}


@pytest.fixture
def users_settings(private_folders, home, monkeypatch):
    plant(private_folders[0] / ".gitconfig", GLOBAL_SETTINGS)
    os.chmod(plant(private_folders[0] / "hooks" / "commit-msg", REFUSING_HOOK), 0o755)
    plant(home / "policy.toml", f"pass_variables = {list(VARIABLES)}")
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("case", CASES)
def test_git_does_what_it_does_in_bash(user, users_settings, tmp_path, case):
    top, (folder, line) = tmp_path.resolve() / "top", CASES[case]
    top.mkdir()
    made = user.bash(SET_UP, top)
    assert made.returncode == 0, made.stderr
    shutil.copytree(top, top.with_name("untouched"), symlinks=True)

    def outcome(result):
        state = user.bash(STATE, top).stdout
        return result.returncode, result.stdout, result.stderr, state

    expected = outcome(user.bash(line, top / folder))
    assert expected[0] == 0, expected[2]
    shutil.rmtree(top)
    top.with_name("untouched").rename(top)
    got = outcome(user.run(line, top / folder, ALLOW_NETWORK="true"))
    assert got == expected, got[2]


@pytest.mark.anyio
async def test_a_read_sees_a_new_worktree_as_alive(start, workspace):
    box = await start()
    for name in ("one", "two"):
        git(workspace, "worktree", "add", "--quiet", f"../{name}")
        assert (await box.sh("git worktree list")).stdout == git(workspace, "worktree", "list")
    assert (await box.sh("cat ../one/README.md")).code == 1
