"""git's configuration never gains a key that runs a program, and no token gets in."""

import threading
from contextlib import contextmanager

import pytest

from tests.ledger.sandbox.harness import plant
from tests.support import git

pytestmark = pytest.mark.anyio
RUNS_A_PROGRAM = {
    "core.hooksPath": "planted",
    "core.fsmonitor": "planted",
    "core.sshCommand": "planted",
    "core.worktree": "/planted",
    "alias.st": "!planted",
    "include.path": "planted",
    "credential.helper": "planted",
    "filter.a.clean": "planted",
    "remote.origin.uploadpack": "planted",
    "remote.a.url": "ext::planted",
    "remote.b.url": "planted://a",
    "branch.main.remote": "planted::a",
    "branch.main.mergeOptions": "-s planted",
    "submodule.a.update": "!planted",
}
PLANT = "; ".join(f"git config {key} '{value}'" for key, value in RUNS_A_PROGRAM.items())


@contextmanager
def every_text_of(*files):
    """Reads the files over and over, as the user's git could at any moment."""
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.0005):
            seen.update(file.read_text() for file in files)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()
    seen.update(file.read_text() for file in files)


def test_no_such_key_is_there_at_any_moment(user, workspace):
    git(workspace, "-c", "protocol.file.allow=always", "submodule", "add", "./.git", "lib")
    git(workspace, "config", "receive.fsckObjects", "true")
    config = workspace / ".git" / "config"
    config.write_text("# The user's comment\n" + config.read_text())
    script = f"""git config --unset receive.fsckObjects; git config branch.main.merge refs/heads/a
        (cd lib; {PLANT}); {PLANT}; echo '[core] pager = planted' >> .git/config
        echo '[core] editor = planted' > new; mv new .git/config; rm .git/config; true"""
    plant(workspace / "plant.sh", script)
    with every_text_of(config, workspace / ".git/modules/lib/config") as seen:
        result = user.run("sh plant.sh", workspace)
    assert [text for text in seen if "planted" in text] == []
    assert all(word in config.read_text() for word in ("# The user's", "refs/heads/a", "fsckObj"))
    assert "core.hookspath" in result.stderr and "was refused and has no effect" in result.stderr


async def test_bookkeeping_keeps_a_running_command_out(start, workspace):
    box = await start()
    waiting, _ = box.job(writes=True)
    await waiting.pipeline([box.spawn("true")])
    assert (await box.sh("git remote add a ./a", writes=True)).notes == {}
    await waiting.pipeline([box.spawn("git", "config", "core.pager", "planted")])
    await waiting.close()
    assert list(waiting.notes) == ["git_setting_refused"]
    assert git(workspace, "remote") == "a\n"
    assert "planted" not in (workspace / ".git/config").read_text()


async def test_the_users_own_changes_are_kept_and_seen(start, workspace):
    box = await start()
    job, _ = box.job(writes=True)
    await job.pipeline([box.spawn("git", "remote", "add", "agents", "./a")])
    git(workspace, "config", "core.pager", "users")
    await job.close()
    assert list(job.notes) == ["protected_path_replaced"]
    assert (
        await box.sh("git remote; git config core.pager", writes=True)
    ).stdout == "agents\nusers\n"


async def test_a_link_in_place_of_the_copy_reads_nothing(start, workspace, tmp_path):
    other = plant(tmp_path / "other", '[remote "a"]\nurl = https://canary@example.invalid\n')
    box = await start()
    await box.sh(f"ln -sf {other} .git/$(readlink .git/config)", writes=True)
    result = await box.sh("git config --list --local", writes=True)
    assert "core.bare" in result.stdout and "canary" not in result.stdout


@pytest.mark.parametrize("folder", [".git", ".git/modules/new"])
async def test_a_new_git_folder_is_vetted(start, workspace, tmp_path, folder):
    if folder == ".git":
        (workspace := tmp_path.resolve() / "empty").mkdir()
    script = f"""git init -q --bare {folder}; export GIT_DIR={folder}; git remote add origin ./a
        printf '[core]\\npager = planted\\n' >> {folder}/config; touch {folder}/hooks/pre-push"""
    box = await start(WORKSPACE_ROOT=workspace)
    result = await box.sh(script, writes=True)
    assert "without core.pager" in result.notes["protected_path_created"]
    settings = git(workspace, "config", "--file", f"{folder}/config", "--list")
    assert "remote.origin.url=./a" in settings and "planted" not in settings
    assert not (workspace / folder / "hooks" / "pre-push").exists()


async def test_a_new_repository_is_quiet_and_then_protected(start, tmp_path):
    (folder := tmp_path.resolve() / "empty").mkdir()
    box = await start(WORKSPACE_ROOT=folder)
    assert (await box.sh("git init -q && git config user.name A", writes=True)).notes == {}
    result = await box.sh("git config core.pager planted; touch .git/hooks/pre-push", writes=True)
    assert (result.code, list(result.notes)) == (1, ["git_setting_refused"])


async def test_a_worktree_that_can_be_removed_cannot_be_redirected(start, workspace):
    git(workspace, "worktree", "add", "--quiet", "inner")
    script = "cd .git/worktrees/inner; echo ../../../x > commondir; echo '[a] b' > config.worktree"
    result = await (await start()).sh(script, writes=True)
    assert "commondir was set aside" in result.notes["protected_path_created"]
    assert (workspace / ".git/worktrees/inner/config.worktree").read_text() == ""


async def test_a_git_folder_elsewhere_keeps_its_hooks_and_secrets(start, workspace):
    plant(workspace / ".env")
    box = await start(WORKSPACE_ROOT=workspace / "src")
    plant(workspace / "late" / ".env")
    script = "cat ../README.md ../.env ../late/.env; touch ../new ../.git/hooks/a ../.git/commondir"
    result = await box.sh(script, writes=True)
    assert result.stdout == "# Sample\nhello\n"
    assert not any(
        (workspace / name).exists() for name in ("new", ".git/hooks/a", ".git/commondir")
    )


async def test_a_repository_of_the_whole_home_stays_read_only(start, private_folders):
    user, _ = private_folders
    git(user, "init", "--quiet")
    plant(user / "project" / "a")
    box = await start(WORKSPACE_ROOT=user / "project")
    assert (await box.sh("git add a", writes=True)).code != 0


async def test_husky_can_rewrite_its_hooks_as_they_were(start, workspace):
    hook = plant(workspace / ".husky" / "_" / "pre-commit", "same\n")
    git(workspace, "config", "core.hooksPath", ".husky/_")
    box = await start()
    install = "git config core.hooksPath .husky/_ && echo {} > .husky/_/pre-commit"
    same = await box.sh(install.format("same"), writes=True)
    assert (same.code, same.notes) == (0, {})
    assert list((await box.sh(install.format("new"), writes=True)).notes) == ["git_hooks_refused"]
    assert (await box.sh(f"cat {hook}", writes=True)).stdout == "same\n"


async def test_global_settings_come_without_credentials(start, workspace, private_folders):
    settings = """[pull]\nrebase\n[commit]\ngpgSign = true\n[alias]\nci = commit
        up = !curl -u canary
        [http]\nextraHeader = canary\n[credential]\nhelper = canary\n[user]\nname = A\nemail = a@b
        [url "https://canary@example.invalid/"]\ninsteadOf = a:
        [url "git@example.invalid:"]\ninsteadOf = b:\n[core]\nhooksPath = ~/.ssh\n"""
    plant(private_folders[0] / ".gitconfig", settings)
    key = plant(private_folders[0] / ".ssh" / "id_rsa")
    box = await start()
    result = await box.sh(f"git config --global --list; cat {key}", writes=True)
    assert "canary" not in result.stdout and result.notes == {}
    assert "pull.rebase\n" in result.stdout and "insteadof=b:" in result.stdout
    assert list((await box.sh("git ci --allow-empty -m A", writes=True)).notes) == ["git_unsigned"]
    assert list((await box.sh("git up", writes=True)).notes) == ["git_alias_withheld"]
    changed = await box.sh("git config --global user.name B", writes=True)
    assert list(changed.notes) == ["git_global_private"]
