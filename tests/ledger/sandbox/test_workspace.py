"""What commands see of the workspace, of git and of toolchains, as these change."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from ledger.errors import Problem
from ledger.sandbox import hidden_files
from ledger.sandbox.connection import INTERPRETER
from ledger.workspace import libc
from tests.ledger.sandbox.harness import plant
from tests.support import git

pytestmark = pytest.mark.anyio
confined = pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])


async def showing_canary(box, **options):
    result = await box.sh("grep -rl --exclude-dir=.git canary .", **options)
    assert result.stderr == ""
    return sorted(result.stdout.split())


async def test_secrets_are_hidden_from_reads(start, backend, workspace):
    shown = ["./.env.example", "./tests/.env.test"]
    secret = ["./.env", "./deploy/id_rsa", "./local.cfg", "./tests/tracked.key"]
    for name in shown + secret:
        plant(workspace / name)
    (workspace / ".env.local").symlink_to("local.cfg")
    git(workspace, "add", "tests")
    box, everything = await start(backend), sorted(shown + secret)
    for network in (False, True):
        seen = await showing_canary(box, network=network)
        assert seen == (shown if backend == "bubblewrap" else everything)
    assert await showing_canary(box, writes=True) == everything


@pytest.mark.parametrize("watched", [True, False])
async def test_secrets_stay_hidden_as_files_change(start, workspace, monkeypatch, watched):
    if not watched:
        monkeypatch.setattr(libc, "sys", SimpleNamespace(platform="without inotify"))
    box = await start()
    plant(workspace / ".env")
    plant(workspace / "new" / "deep" / "server.key", "canary key")
    assert await showing_canary(box) == []
    for _ in range(2):
        os.replace(plant(workspace / "draft"), workspace / ".env")
    assert await showing_canary(box) == []
    (workspace / "new").rename(workspace / "renamed")
    plant(workspace / "renamed" / "deep" / ".env", "another canary")
    assert await showing_canary(box) == []
    git(workspace, "add", ".env")
    assert await showing_canary(box) == ["./.env"]
    git(workspace, "rm", "--cached", ".env")
    assert await showing_canary(box) == []
    (workspace / ".env").rename(workspace / "notes.txt")
    assert await showing_canary(box) == ["./notes.txt"]


async def test_a_large_workspace_is_searched_before_its_first_read(start, workspace, monkeypatch):
    monkeypatch.setattr(hidden_files, "QUICK_ENTRIES", 2)
    plant(workspace / "a" / "b" / ".env")
    box = await start()
    assert await showing_canary(box) == []
    workspace.rename(workspace.with_name("old"))
    plant(workspace / "c" / "d" / ".env")
    plant(workspace / "README.md", "")
    assert await showing_canary(box) == []


async def test_ordinary_edits_keep_the_read_launcher(start, workspace):
    plant(workspace / ".env")
    box = await start()
    await box.sh("true")
    plant(workspace / "src" / "more" / "module.py")
    git(workspace, "add", "src")
    # Process ids count up from the start of a sandbox.
    assert (await box.sh("echo $$")).stdout == "3\n"


async def test_looking_for_secrets_runs_nothing_from_the_repository(start, workspace, tmp_path):
    git(workspace, "config", "core.fsmonitor", f"touch {tmp_path}/ran")
    plant(workspace / ".env")
    await start()
    assert not (tmp_path / "ran").exists()


async def test_a_named_env_file_in_the_workspace_is_closed_to_project_code(start, workspace):
    plant(workspace / "ops" / "settings", "# canary")
    box = await start(env_file=workspace / "ops" / "settings")
    assert await showing_canary(box) == []
    result = await box.sh("cat ops/settings || mv ops moved || rm ops/settings", writes=True)
    assert (result.code, result.stdout) == (1, "")


async def test_a_recreated_workspace_is_seen(start, backend, workspace, writes):
    box = await start(backend)
    for _ in range(2):
        await box.sh("true", writes=writes)
    shutil.rmtree(workspace)
    with pytest.raises(Problem, match="is gone"):
        await box.sh("true", writes=writes)
    plant(workspace / "fresh")
    assert (await box.sh("ls", writes=writes)).stdout == "fresh\n"


async def test_a_temp_folder_that_was_cleaned_away_comes_back(start, writes):
    box = await start()
    shutil.rmtree(box.sandbox.environment.temp)
    assert (await box.sh("mktemp", writes=writes)).code == 0


@confined
@pytest.mark.parametrize("kind", ["worktree", "subfolder", "submodule"])
async def test_git_reads_work_where_the_git_folder_is_outside(start, backend, workspace, kind):
    folder = workspace / "src"
    if kind == "worktree":
        folder = workspace.parent / "tree"
        git(workspace, "worktree", "add", "--quiet", str(folder))
    elif kind == "submodule":
        folder = workspace / "inner"
        git(workspace, "-c", "protocol.file.allow=always", "submodule", "add", "./.git", "inner")
    plant(folder / "new")
    plant(workspace / ".env")
    box = await start(backend, WORKSPACE_ROOT=folder)
    result = await box.sh("git --no-optional-locks status --short; git log --format=%s")
    assert result.stdout == git(folder, "status", "--short") + "First commit\n"
    seen = await box.sh(f"cat {workspace}/README.md", writes=True)
    assert (seen.code == 0) == (kind == "subfolder")
    if backend == "bubblewrap":
        assert "canary" not in (await box.sh(f"cat {workspace}/.env")).stdout


@confined
@pytest.mark.parametrize(
    "script",
    [
        "echo gitdir: {0}/.git > .git",
        "ln -s {0}/.git .git",
        "ln -s {0} .venv",
        "mkdir .venv; echo home = {0}/bin > .venv/pyvenv.cfg; ln -s {0}/lib {0}/bin .venv",
        "mkdir -p node_modules/.bin; ln -s {0}/lib/canary node_modules/.bin/tool",
        "git init -q; echo {0}/.git > .git/commondir",
    ],
)
async def test_a_command_cannot_widen_the_next_sandbox(start, backend, workspace, script):
    os.chmod(plant(workspace / "lib" / "canary"), 0o755)
    folder = workspace.parent / "other"
    folder.mkdir()
    box = await start(backend, WORKSPACE_ROOT=folder)
    assert (await box.sh(script.format(workspace), writes=True)).code == 0
    box = await start(backend, WORKSPACE_ROOT=folder)
    for writes in (False, True):
        seen = await box.sh(f"cat {workspace}/.git/HEAD {workspace}/lib/canary", writes=writes)
        assert seen.stdout == ""


@confined
async def test_git_has_the_users_identity_and_none_of_their_tokens(
    start, backend, workspace, private_folders
):
    user, _ = private_folders
    config = (
        '[user]\nname = "Zoë \\"Z\\" Li"\nemail = z@example.invalid\n[github]\ntoken = canary\n'
    )
    plant(user / ".gitconfig", config)
    plant(user / ".config" / "git" / "ignore", "*.swp\n")
    plant(workspace / "a.swp")
    box = await start(backend)
    assert (await box.sh("git --no-optional-locks status --short")).stdout == ""
    script = "git commit -q --allow-empty -m Second; git config --list; cat ~/.gitconfig"
    assert "canary" not in (await box.sh(script, writes=True)).stdout
    assert git(workspace, "log", "-1", "--format=%an %ae") == 'Zoë "Z" Li z@example.invalid\n'


@confined
async def test_toolchains_are_readable_and_their_neighbours_are_not(
    start, backend, private_folders, home, monkeypatch
):
    user, _ = private_folders
    shown = ["sdk/lib/a", ".local/share/tools/x/lib/a", ".cargo/registry/a", "extra/a", "bin/a"]
    private = [".cargo/credentials.toml", ".local/share/keyrings/a", ".ssh/id_rsa", "lib/a"]
    private += ["project/lib/a", "project/.git/HEAD"]
    files = [plant(user / name) for name in shown + private]
    for name in ("sdk/bin/a", ".local/share/tools/x/bin/x", ".local/bin/a", "project/bin/a"):
        os.chmod(plant(user / name), 0o755)
    (user / ".local/lib").mkdir()
    (user / ".local/bin/x").symlink_to("../share/tools/x/bin/x")
    folders = [f"{user}/{name}" for name in ("sdk/bin", ".local/bin", "bin", "project/bin", "")]
    monkeypatch.setenv("PATH", ":".join([*folders, "/usr/bin", "/bin"]))
    monkeypatch.delenv("CARGO_HOME", raising=False)
    plant(home / "policy.toml", 'readable = ["~/extra"]')
    box = await start(backend)
    result = await box.sh(f"grep -ls canary {' '.join(files)}", writes=True)
    assert result.stdout.split() == files[: len(shown)]


@confined
@pytest.mark.parametrize("place", ["made by a command", "linked", "activated"])
async def test_the_virtualenv_is_found(
    start, backend, workspace, private_folders, monkeypatch, place
):
    make = [INTERPRETER, "-m", "venv", "--without-pip"]
    expected = private_folders[0] / "environments" / "sample"
    if place != "made by a command":
        subprocess.run([*make, expected], check=True)
    if place == "activated":
        monkeypatch.setenv("VIRTUAL_ENV", str(expected))
    box = await start(backend)
    for _ in range(2):
        await box.sh("true", writes=True)
    if place == "linked":
        (workspace / ".venv").symlink_to(expected)
    elif place == "made by a command":
        assert (await box.pipeline(box.spawn(*make, ".venv"), writes=True)).code == 0
    expected = expected if place == "activated" else workspace / ".venv"
    result = await box.sh("python -c 'import sys; print(sys.prefix)'", writes=True)
    assert result.stdout == f"{expected}\n", result.stderr


async def test_reads_take_no_program_from_the_workspace(start, workspace, tmp_path, monkeypatch):
    (tmp_path / "alias").symlink_to(workspace)
    monkeypatch.setenv("PATH", f".::bin:{workspace}/bin:{tmp_path}/alias/bin:/usr/bin")
    environment = (await start()).sandbox.environment
    assert environment.read["PATH"] == "/usr/bin"
    assert environment.project["PATH"].startswith(f"{workspace}/node_modules/.bin:{workspace}/bin:")


async def test_a_cache_belongs_to_one_workspace_and_goes_with_it(start, tmp_path):
    first, second, third = (tmp_path.resolve() / name for name in "abc")
    script = "mkdir -p $XDG_CACHE_HOME; cd $XDG_CACHE_HOME; ls; mkdir -p built/x"

    async def build(folder):
        folder.mkdir(exist_ok=True)
        box = await start(WORKSPACE_ROOT=folder)
        return (await box.sh(script, writes=True)).stdout, box.sandbox.environment.cache

    assert [(await build(folder))[0] for folder in (first, first, second)] == ["", "built\n", ""]
    _, cache = await build(first)
    (cache / "home" / ".cache" / "built").chmod(0o500)
    first.rmdir()
    await build(third)
    assert sorted(path.name[0] for path in cache.parent.iterdir()) == ["b", "c"]
