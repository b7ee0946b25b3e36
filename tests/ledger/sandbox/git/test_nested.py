"""A repository inside the workspace gains no hook, and no key that runs a program."""

import anyio
import pytest

from ledger.engine.engine import open_engine
from tests.ledger.engine.test_engine import run
from tests.ledger.sandbox.harness import plant, until
from tests.support import git

pytestmark = pytest.mark.anyio
COMMIT = "git -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m a"
STAGE = f"(cd lib; {COMMIT}); git add lib 2> /dev/null"
WAIT = "touch ready; until test -e go; do sleep 0.02; done"


@pytest.mark.parametrize(
    "steps",
    [
        ["git init -q lib; git -C lib config core.pager planted; touch lib/.git/hooks/pre-push"],
        ["git init -q lib", "git -C lib config core.fsmonitor planted"],
        ["git init -q lib; ln lib/.git/config other", "echo '[core] pager = planted' >> other"],
        ["git init -q --bare x; rm x/HEAD", "echo '[core] pager = planted' >> x/config",
         "mkdir lib; echo gitdir: ../x > lib/.git; cp .git/HEAD x"],
        ["git init -q --separate-git-dir $TMPDIR/x lib; git -C lib config core.pager planted"],
    ],
)  # fmt: skip
async def test_a_nested_repository_is_vetted(make_settings, private_folders, workspace, steps):
    async with open_engine(make_settings(APPROVAL_MODE="trusted")) as engine:
        codes = set()
        for step in steps:
            plant(workspace / "step.sh", step)
            codes.update((await run(engine, "sh step.sh")).plan.end.codes)
    assert codes == {"protected_path_created"}
    assert "planted" not in git(workspace / "lib", "config", "--list")
    assert not (workspace / "lib/.git/hooks/pre-push").exists()


async def test_the_users_nested_repository_keeps_what_it_had(
    make_settings, private_folders, workspace
):
    git(workspace, "init", "--quiet", "lib")
    git(workspace / "lib", "config", "core.pager", "users")
    plant(workspace / "lib/.git/hooks/pre-push")
    async with open_engine(make_settings(APPROVAL_MODE="trusted")) as engine:
        for line in ("git -C lib remote add a ./a", "mv lib moved", "git clone -q ./moved copy"):
            end = (await run(engine, line)).plan.end
            assert (end.status, end.codes) == ("succeeded", ())
    assert git(workspace / "moved", "config", "core.pager") == "users\n"
    assert (workspace / "moved/.git/hooks/pre-push").exists()


async def test_in_a_workspace_too_large_to_scan_the_users_repository_keeps_what_it_had(
    make_settings, private_folders, workspace, monkeypatch
):
    monkeypatch.setattr("ledger.workspace.survey.MAX_SOURCE_ENTRIES", 5)
    git(workspace, "init", "--quiet", "lib")
    git(workspace / "lib", "config", "core.pager", "users")
    plant(workspace / "lib/.git/hooks/pre-push")
    everyday = f"mv lib own; cd own; git checkout -qb b; {COMMIT}; git remote add a ./a"
    half = "git init -q --bare x; rm x/HEAD; echo '[core] pager = planted' >> x/config"
    planting = "git -C own config core.editor planted; touch own/.git/hooks/pre-commit"
    async with open_engine(make_settings(APPROVAL_MODE="trusted", SAVE_FILES="false")) as engine:
        for step, is_set_aside in (
            (everyday, False),
            (planting, True),
            (f"mkdir later; cp own/.git/HEAD later/head; (cd later; {half})", False),
            ("mv later/head later/x/HEAD; mv later/x later/.git", True),
        ):
            plant(workspace / "step.sh", step)
            end = (await run(engine, "sh step.sh")).plan.end
            assert (end.status, "protected_path_created" in end.codes) == (
                "succeeded",
                is_set_aside,
            )
    assert git(workspace / "own", "config", "core.pager") == "users\n"
    assert all("planted" not in git(workspace / n, "config", "--list") for n in ("own", "later"))
    hooks = workspace / "own/.git/hooks"
    assert (hooks / "pre-push").exists() and not (hooks / "pre-commit").exists()


async def test_a_key_is_not_the_users_because_a_scan_came_between_two_changes(
    make_settings, private_folders, workspace
):
    planting = "git init -q lib; git -C lib config core.pager planted"
    plant(workspace / "step.sh", f"{planting}; {WAIT}; git -C lib config user.name a")
    async with (
        open_engine(make_settings(APPROVAL_MODE="trusted")) as engine,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(run, engine, "sh step.sh")
        await until((workspace / "ready").exists)
        await run(engine, "touch go")
    assert "planted" not in git(workspace / "lib", "config", "--list")


@pytest.mark.parametrize(
    ("before", "planted"),
    [
        ("true", "lib"),
        ("git config -f lib/.git/config user.name a; git update-index --split-index", "lib"),
        (f"(cd lib; git init -q lib; {STAGE})", "lib/lib"),
    ],
)
async def test_a_staged_repository_is_vetted_while_the_run_lasts(
    make_settings, private_folders, workspace, before, planted
):
    git(workspace, "init", "--quiet", "lib")
    git(workspace / "lib", "config", "core.pager", "users")
    planting = f"git -C {planted} config core.fsmonitor planted"
    plant(workspace / "step.sh", f"{STAGE}; {before}; {planting}; {WAIT}")
    async with (
        open_engine(make_settings(APPROVAL_MODE="trusted")) as engine,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(run, engine, "sh step.sh")
        await until((workspace / "ready").exists)
        try:
            await until(lambda: "planted" not in git(workspace / planted, "config", "--list"))
        finally:
            (workspace / "go").touch()
    assert git(workspace / "lib", "config", "core.pager") == "users\n"


@pytest.mark.parametrize("user", ["ordinary user"], indirect=True)
def test_a_repository_is_vetted_in_a_folder_that_cannot_be_listed(user, workspace):
    def planting(name):
        return f"git init -q {name}; git -C {name} config core.fsmonitor planted"

    steps = (
        f"{planting('a/b/lib')}; touch a/b/lib/.git/hooks/pre-push; chmod 0 a/b; chmod 311 a",
        f"chmod 755 a/b; {planting('a/b/later')}",
        f"chmod 755 a; {planting('a/opened')}",
        f"{planting('top')}; chmod 311 .",
    )
    modes = []
    for step in steps:
        plant(workspace / "step.sh", step)
        assert "set aside" in user.run("sh step.sh", workspace).stderr
        modes.append((workspace / "a").stat().st_mode & 0o777)
    assert modes == [0o311, 0o311, 0o755, 0o755]
    assert not (workspace / "a/b/lib/.git/hooks/pre-push").exists()
    workspace.chmod(0o755)
    for name in ("a/b/lib", "a/b/later", "a/opened", "top"):
        assert "planted" not in (workspace / name / ".git/config").read_text()
