"""What a host or git would later run stays as the user left it, whether or not it exists yet."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest

from ledger.config.protected import HOST_FILES
from ledger.engine.engine import open_engine
from ledger.sandbox import bubblewrap
from ledger.sandbox.connection import LauncherFailed
from tests.ledger.engine.test_engine import run
from tests.ledger.sandbox.harness import lacking, plant
from tests.support import git

pytestmark = pytest.mark.anyio


def writing(*names):
    return "; ".join(f"mkdir -p $(dirname {name}); echo planted > {name}" for name in names)


def planted(workspace, *names):
    files = [workspace / name for name in names]
    return [file for file in files if file.is_file() and "planted" in file.read_text()]


async def test_what_exists_cannot_be_written(start, workspace):
    names = [".cursor/hooks.json", ".codex/hooks.json", ".opencode/plugins/a.js", "opencode.json"]
    names += [".claude/hooks/check.sh", ".github/hooks/a.json", ".gemini/settings.json"]
    names += [".husky/_/pre-commit", ".husky/pre-commit", "team.gitconfig", "deep/more", "bin/hook"]
    for name in names:
        plant(workspace / name, "")
    plant(workspace / "team.gitconfig", '[includeIf "onbranch:later"]\npath = deep/more\n')
    (workspace / ".git/hooks/pre-push").symlink_to("../../bin/hook")
    box = await start()
    await box.sh("true", writes=True)
    git(workspace, "config", "core.hooksPath", ".husky/_")
    git(workspace, "config", "include.path", "../team.gitconfig")
    names += [".husky/pre-push", ".opencode/plugins/new.js"]
    neighbours = [".github/workflows/ci.yml", ".cursor/rules/a.mdc", ".claude/notes.md", "bin/tool"]
    await box.sh(writing(*names, *neighbours), writes=True)
    assert planted(workspace, *names, *neighbours) == [workspace / name for name in neighbours]


async def test_what_the_users_own_settings_name_is_protected(start, workspace, private_folders):
    user, _ = private_folders
    names = ["dotfiles/gitconfig", "dotfiles/claude/settings.json", "hooks/pre-commit"]
    plant(workspace / names[0], "[core]\nhooksPath = hooks\n")
    plant(workspace / names[1], "{}")
    (user / ".gitconfig").symlink_to(workspace / names[0])
    (user / ".claude").symlink_to(workspace / "dotfiles/claude")
    await (await start()).sh(writing(*names), writes=True)
    assert planted(workspace, *names) == []


async def test_what_does_not_exist_yet_is_set_aside_and_reported(start, backend, workspace):
    git(workspace, "config", "core.hooksPath", "tools/hooks")
    git(workspace, "config", "include.path", "../local.gitconfig")
    names = [*HOST_FILES, ".git/commondir", "tools/hooks/pre-commit", "local.gitconfig"]
    write = "for name in sys.argv[1:]: os.makedirs(os.path.dirname(name) or '.', exist_ok=True); "
    script = f"import os, sys\n{write} open(name, 'w').write('# planted')"
    result = await (await start(backend)).python(script, *names, writes=True)
    assert planted(workspace, *names) == []
    assert len(list(workspace.rglob("*.set-aside"))) == len(names)
    note = result.notes["protected_path_created"]
    assert f"{workspace}/.mcp.json was set aside as .mcp.json.set-aside" in note


async def test_it_is_set_aside_while_the_command_still_runs(start, workspace):
    script = "for i in 1 2; do echo > .mcp.json; while [ -e .mcp.json ]; do :; done; done; sleep 20"
    result = await asyncio.wait_for((await start()).sh(script, writes=True), 30)
    assert result.code < 0
    assert "It came back, so the command was stopped." in result.notes["protected_path_created"]


@pytest.mark.parametrize(
    "script",
    [
        "mkdir x; echo planted > x/settings.json; ln -s x .claude",
        "ln -s $TMPDIR/later .claude",
        "mkdir x; echo planted > x/hooks.json; rmdir .cursor; mv x .cursor",
        "echo planted > other; ln -sf other .mcp.json",
        "rm .mcp.json; echo planted > .mcp.json",
        "ln -s {outside} .claude",
    ],
)
async def test_links_and_renames_do_not_get_round_it(start, workspace, tmp_path, script):
    users = plant(tmp_path / "outside" / "settings.json", "the user's")
    plant(workspace / "conf" / "mcp.json", "{}")
    (workspace / ".mcp.json").symlink_to("conf/mcp.json")
    (workspace / ".cursor").mkdir()
    result = await (await start()).sh(script.format(outside=Path(users).parent), writes=True)
    assert list(result.notes) == ["protected_path_created"]
    assert planted(workspace, *HOST_FILES) == []
    assert os.readlink(workspace / ".mcp.json") == "conf/mcp.json"
    assert not os.path.lexists(workspace / ".claude")
    assert os.path.exists(users)


def test_a_folder_made_read_only_does_not_keep_it(user, workspace):
    plant(workspace / "plant.sh", writing(".claude/settings.json") + "; chmod 555 .claude")
    result = user.run("sh plant.sh", workspace)
    assert os.listdir(workspace / ".claude") == ["settings.json.set-aside"]
    assert "only the user may put it in place" in result.stderr


async def test_a_second_run_does_not_adopt_what_the_first_planted(start, workspace, monkeypatch):
    monkeypatch.setattr("ledger.sandbox.protection.CHECK_SECONDS", 600)
    box = await start()
    job, _ = box.job(writes=True)
    await job.pipeline([box.spawn("touch", ".mcp.json")])
    assert (await box.sh("test -e .mcp.json", writes=True)).code == 1
    await job.close()


@pytest.fixture
def old_bubblewrap(monkeypatch):
    program = shutil.which("bwrap-0.11") or lacking("bwrap-0.11, which .ci/run installs")
    folder = os.path.dirname(os.path.realpath(program))
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


async def test_an_old_bubblewrap_creates_nothing_through_a_link(
    start, workspace, tmp_path, monkeypatch, old_bubblewrap
):
    plant(workspace / ".vscode" / "mcp.json")
    (outside := tmp_path.resolve() / "outside").mkdir()
    box, arguments = await start(), bubblewrap.arguments
    assert box.sandbox.level == "full"

    def through_a_link(*given, **named):
        """As if a running command had swapped a link in while the sandbox was being built."""
        words, pinned = arguments(*given, **named)
        source = str(workspace / "README.md")
        return [*words[:-1], "--ro-bind", source, f"{workspace}/link/made", "--"], pinned

    (workspace / "link").symlink_to(f"/oldroot{outside}")
    monkeypatch.setattr(bubblewrap, "arguments", through_a_link)
    with pytest.raises(LauncherFailed):
        await box.sh("true", writes=True)
    assert os.listdir(outside) == []


def test_an_old_bubblewrap_still_runs_and_protects(user, workspace, old_bubblewrap):
    plant(workspace / "try.sh", writing("new", ".git/hooks/pre-push"))
    user.run("sh try.sh", workspace)
    assert planted(workspace, "new", ".git/hooks/pre-push") == [workspace / "new"]


async def test_one_that_cannot_be_enclosed_lowers_the_level(start, monkeypatch, old_bubblewrap):
    monkeypatch.setattr(bubblewrap, "enclosure", lambda *_: ["--"])
    box = await start("auto")
    assert (box.sandbox.backend, box.sandbox.level) == ("bubblewrap", "partial")
    assert "install bubblewrap 0.12" in box.sandbox.advice
    assert (await box.sh("echo works")).stdout == "works\n"


async def test_policy_guards_the_hooks_folder_but_lets_its_scripts_run(make_settings, workspace):
    plant(workspace / ".claude/skills/a/run.sh", "true")
    async with open_engine(make_settings(APPROVAL_MODE="trusted", SANDBOX="off")) as engine:
        assert (await run(engine, "mkdir hooks")).plan.status == "succeeded"
        git(workspace, "config", "core.hooksPath", "hooks")
        assert (await run(engine, "touch hooks/pre-push")).plan.status == "blocked"
        assert (await run(engine, "sh .claude/skills/a/run.sh")).plan.status == "succeeded"
