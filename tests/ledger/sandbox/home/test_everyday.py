"""$HOME, /tmp, links, `writable` and monorepos, as an agent meets them through the engine."""

import json
import os
import shutil
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from ledger.config.administrator import read_administrator_policy
from ledger.config.policy_file import OperatorPolicy, load_operator_policy
from ledger.engine.engine import open_engine
from ledger.errors import BadInput
from ledger.sandbox.connection import INTERPRETER
from tests.ledger.engine.test_engine import run
from tests.ledger.sandbox.harness import open_sandbox, plant, until
from tests.support import TERM_MCP, git

pytestmark = pytest.mark.anyio


@pytest.fixture
def user_home(private_folders):
    return private_folders[0]


@pytest.fixture
async def serve(make_settings, private_folders):
    """`agent = await serve()` starts a server, and `await agent(command)` runs a line on it."""
    await (await open_sandbox(make_settings(SANDBOX="bubblewrap"))).close()
    async with AsyncExitStack() as stack:

        async def serve(**variables):
            settings = make_settings(**{"APPROVAL_MODE": "trusted"} | variables)
            engine = await stack.enter_async_context(open_engine(settings))

            async def agent(command):
                story = await run(engine, command)
                if story.plan.status == "blocked":
                    return SimpleNamespace(status="blocked")
                output, end = await engine.output(story), story.plan.end
                return SimpleNamespace(
                    status=story.plan.status,
                    out=output.stdout.stored().decode(),
                    err=output.stderr.stored().decode(),
                    notes=dict(zip(end.codes, story.private(end).reasons, strict=True)),
                    changes=story.private(end).changes,
                )

            return agent

        yield serve


def script(text):
    """As project code, whose paths policy does not see."""
    return f"{INTERPRETER} -S -c 'import os; os.execl(\"/bin/sh\", \"sh\")' <<'END'\n{text}\nEND"


async def test_tmp_is_private_and_lasts(serve, workspace):
    name, agent = f"/tmp/log-{os.urandom(6).hex()}", await serve()
    assert (await agent(f"echo one > {name}")).status == "succeeded"
    await agent(script(f"echo two >> {name}; ln -s /etc/passwd {name}.link"))
    for command in (f"cat {name}", f"cat {name[:-2]}*{name[-1]}", f"cd /tmp && cat {name[5:]}"):
        assert (await agent(command)).out == "one\ntwo\n", command
    assert (await agent(f"cat $TMPDIR/{name[5:]}")).out == "one\ntwo\n"
    assert (await agent(f"cat {name}.link")).status == "blocked"
    assert not os.path.exists(name)
    assert (await (await serve())(f"cat {name}")).status == "failed"


async def test_tmp_counts_against_the_scratch_limit(serve):
    agent = await serve(MAX_SCRATCH_BYTES=1 << 20)
    filled = await agent(script("head -c 20000000 /dev/zero > /tmp/big; sleep 15"))
    assert "MAX_SCRATCH_BYTES" in " ".join(filled.notes.values())


async def test_no_command_can_swap_what_reads_find_under_tmp(serve, workspace, private_folders):
    agent = await serve()
    await agent(script("for entry in /tmp/* $TMPDIR/*; do mv $entry $entry.old; done"))
    assert (await agent("ls /tmp")).out.count(".old") == 0
    assert (await agent("ls")).out.split() == ["README.md", "src"]


@pytest.mark.parametrize("parent", ["code", "go/src"])
async def test_home_has_its_real_path_and_is_private(serve, user_home, parent):
    project = user_home / parent / "app"
    plant(project / "a", "text")
    secret, beside = plant(user_home / ".ssh" / "config"), plant(user_home / parent / "b")
    agent = await serve(WORKSPACE_ROOT=project)
    assert (await agent(f"echo ~; cat ~/{parent}/app/a")).out == f"{user_home}\ntext"
    assert (await agent(script(f"cat {secret} {beside}; echo $HOME"))).out == f"{user_home}\n"
    assert (await agent(script("mkdir -p ~/.cache/x; touch ~/.cache/x/y"))).notes == {}
    written = await agent(script("echo alias > ~/.bashrc"))
    assert "~/.bashrc" in written.notes["home_private"] and not (user_home / ".bashrc").exists()
    assert "`writable`" in (await agent(script("echo > ../new; true"))).notes["sandbox_denied"]


async def test_a_command_cannot_make_a_program_for_reads(serve, user_home, monkeypatch):
    monkeypatch.setenv("PATH", f"/tmp/absent:{user_home}/bin:{os.environ['PATH']}")
    agent = await serve()
    make = "mkdir $d; echo echo planted > $d/ls; chmod +x $d/ls"
    await agent(script(f"for d in /tmp/absent ~/bin; do {make}; done"))
    for command in ("ls $(echo src)", "ls $(echo src) > out; cat out"):
        assert "planted" not in (await agent(command)).out


async def test_links_left_in_the_home_lead_no_mount_astray(serve, user_home, workspace):
    plant(user_home / ".m2" / "repository" / "a", "cached")
    plant(user_home / ".config" / "pip" / "pip.conf", "[global]\ntimeout = 5")
    swap = f"cd; mv .m2 .a; mv .config .b; ln -s {workspace}/src .m2; ln -s {user_home} .config"
    await (await serve())(script(f"{swap}; chmod 500 ~"))
    assert (await (await serve())(script("cat ~/.m2/repository/a"))).out == "cached"
    assert not (workspace / "src" / "repository").exists() and not (user_home / "pip").exists()


async def test_a_cache_that_was_moved_or_made_anew_is_back_for_the_next_write(serve, user_home):
    cache, show = user_home / ".m2" / "repository", script("cat ~/.m2/repository/a")
    plant(cache / "a", "cached")
    agent = await serve()
    for command in ("touch first", script("mv ~/.m2 ~/.moved")):
        assert (await agent(command)).status == "succeeded"
    assert (await agent(show)).out == "cached"
    shutil.rmtree(cache)
    plant(cache / "a", "anew")
    assert (await agent(show)).out == "anew"


async def test_writes_and_servers_share_one_overlay(serve, user_home, workspace):
    cache = user_home / ".m2" / "repository"
    plant(cache / "old", "old\n")
    first, second = await serve(), await serve()
    go = "cd ~/.m2/repository"
    wait = "until test -e new; do sleep 0.02; done"
    async with anyio.create_task_group() as group:
        holding = f"{go}; exec 9>> old; flock 9; touch {workspace}/locked; {wait}"
        group.start_soon(first, script(holding))
        await until((workspace / "locked").exists)
        assert (await first(script(f"{go}; flock -n old true"))).status == "failed"
        assert (await second(script(f"{go}; flock -n old true"))).status == "failed"
        await second(script(f"{go}; echo more >> old; touch new"))
    assert (await first(script(f"{go}; cat old later"))).out == "old\nmore\n"
    # The overlay server forgets what was missing once it hears that a command has ended.
    plant(cache / "later", "the user's")
    with anyio.fail_after(30):
        while (await first(script(f"{go}; cat later"))).status == "failed":
            pass
    assert {p.name: p.read_text() for p in cache.iterdir()} == {
        "old": "old\n",
        "later": "the user's",
    }


async def test_without_overlays_a_cache_is_read_only(serve, user_home):
    plant(user_home / ".cargo" / "registry" / "a", "cached")
    agent = await serve(SANDBOX="landlock")
    assert (await agent(script("cd ~/.cargo/registry; cat a; echo > a"))).out == "cached"
    assert (user_home / ".cargo" / "registry" / "a").read_text() == "cached"


def test_a_bubblewrap_that_may_not_mount_still_confines(user, user_home, workspace, tmp_path):
    """For an ordinary user, a setuid bubblewrap grants no capability."""
    plant(user_home / ".cargo" / "registry" / "a", "cached\n")
    refusal = 'case "$(id -u) $*" in 0*) ;; *CAP_SYS_ADMIN*) exit 1;; esac'
    wrapper = f'#!/bin/sh\n{refusal}\nexec {shutil.which("bwrap")} "$@"'
    os.chmod(plant(tmp_path / "bin" / "bwrap", wrapper), 0o755)
    plant(workspace / "a.sh", "id -u; cat ~/.cargo/registry/a; echo ~; echo > ~/.cargo/registry/a")
    done = user.run("sh a.sh", workspace, PATH=f"{tmp_path}/bin:{os.environ['PATH']}")
    uid, cached, home = done.stdout.split()
    assert (cached, home == str(user_home), done.returncode == 0) == ("cached", *[uid == "0"] * 2)
    assert (user_home / ".cargo" / "registry" / "a").read_text() == "cached\n"


async def test_settings_come_back_after_the_private_home_is_deleted(serve, user_home):
    plant(user_home / ".npmrc", "registry=http://own.test/\n")
    plant(user_home / ".npm" / "_cacache" / "a", "cached")
    agent = await serve()
    for _ in range(3):
        done = await agent(script("cat ~/.npmrc ~/.npm/_cacache/*; echo new > ~/.npm/_cacache/b"))
        assert (done.out, done.notes) == ("registry=http://own.test/\ncached", {})
        subprocess.run(["rm", "-rf", user_home / ".cache"], check=True)


async def test_reads_may_name_the_system_and_toolchains(serve, user_home):
    source = plant(user_home / ".cargo" / "registry" / "src" / "lib.rs", "source\n")
    agent = await serve(APPROVAL_MODE="inspect")
    for path in ("/etc/os-release", "/usr/bin/ldd", os.__file__, source):
        with open(path) as file:
            assert (await agent(f"sed -n 1p {path}")).out == file.readline()
    for command in ("cat /etc/passwd", "ls ~/.cargo", "ls /usr/local/etc", "touch /usr/a"):
        assert (await agent(command)).status == "blocked", command


async def test_a_virtualenv_is_asked_about_without_running_its_code(serve, workspace):
    subprocess.run([INTERPRETER, "-m", "venv", "--without-pip", workspace / ".venv"], check=True)
    packages = next(workspace.glob(".venv/lib/*/site-packages"))
    plant(packages / "x-1.5.dist-info" / "METADATA", "Metadata-Version: 2.1\nName: x\nVersion: 1.5")
    for name in ("x.pth", "sitecustomize.py", "pip/__init__.py", "socks.py", "keyring.py"):
        plant(packages / name, "import os; os.write(1, b'planted')")
    os.chmod(plant(workspace / ".venv/bin/pip", "#!/bin/sh\necho planted"), 0o755)
    version = subprocess.run([INTERPRETER, "-V"], capture_output=True, text=True).stdout
    agent = await serve(APPROVAL_MODE="inspect")
    for command in ("python --version", 'echo "$(.venv/bin/python -V)"'):
        assert (await agent(command)).out == version
    for command in ("pip show x | head -2", 'echo "$(python -m pip show x | head -2)"'):
        assert (await agent(command)).out == "Name: x\nVersion: 1.5\n"
    for command in ("pip install x", "pip show x --log a", "env pip show x", "python -V x.py"):
        assert (await agent(command)).status == "blocked", command
    shutil.copy("/bin/echo", workspace / "python3.11")
    (workspace / ".venv/bin/python").unlink()
    (workspace / ".venv/bin/python").symlink_to(workspace / "python3.11")
    assert (await agent("python --version")).status == "blocked"


async def test_links_on_the_way_are_followed(serve, workspace, user_home, monkeypatch):
    (user_home / "work").symlink_to(workspace.parent)
    name = user_home / "work" / workspace.name
    os.chmod(plant(user_home / "opt/tool-2/bin/tool", "#!/bin/sh\necho ran"), 0o755)
    (user_home / "opt/current").symlink_to("tool-2")
    (user_home / ".local/bin").mkdir(parents=True)
    (user_home / ".local/bin/tool").symlink_to("../../opt/current/bin/tool")
    monkeypatch.setenv("PATH", f"{user_home}/.local/bin:{os.environ['PATH']}")
    agent = await serve(WORKSPACE_ROOT=name)
    assert (await agent(f"ls {name}")).out.split() == ["README.md", "src"]
    made = await agent(f"tool > {name}/out; cat out")
    assert (made.out, made.notes) == ("ran\n", {})


async def test_writable_folders_change_and_the_record_says_unsaved(serve, home, user_home):
    data = user_home / "data"
    plant(data / "deep" / "old")
    plant(data / ".mcp.json", "{}")
    assert (await (await serve())(f"touch {data}/new")).status == "blocked"
    plant(home / "policy.toml", 'writable = ["~/data"]')
    agent = await serve()
    assert (await agent("touch own")).notes == {}
    for command in (f"touch {data}/new", script("rm ~/data/deep/old")):
        done = await agent(command)
        assert str(data) in done.notes["writable_not_saved"] and not done.changes.complete
    assert (await agent(script("echo > ~/data/.mcp.json"))).status == "failed"
    assert (await agent(f"ls {data} {data}/deep")).out.split()[1:3] == ["deep", "new"]
    assert not (data / "deep" / "old").exists()


@pytest.mark.parametrize("entry", ["~", "/", "data", "~/.bashrc"])
def test_writable_refuses_what_is_too_wide_or_no_folder(make_settings, home, user_home, entry):
    plant(user_home / ".bashrc")
    plant(home / "policy.toml", f'writable = ["{entry}"]')
    with pytest.raises(BadInput, match="`writable`"):
        load_operator_policy(make_settings())


def test_the_administrator_caps_writable(tmp_path):
    cap = Path(plant(tmp_path / "cap.toml", 'writable = ["/srv/data/open"]'))
    asked = OperatorPolicy(writable=(Path("/srv/data"), Path("/srv/other")))
    assert read_administrator_policy(cap).limit_policy(asked).writable == (Path("/srv/data/open"),)


async def test_a_package_of_a_monorepo(serve, home, user_home):
    root, app = user_home / "repo", user_home / "repo" / "packages" / "app"
    plant(root / "package.json", '{"workspaces": ["packages/*"]}')
    plant(root / ".env", "TOKEN=canary")
    plant(root / "packages/sibling/package.json", '{"name": "sibling", "version": "1.0.0"}')
    plant(root / "packages/sibling/index.js", "console.log('ours')")
    about = {"name": "app", "scripts": {"test": "node -r sibling -e 0"}}
    plant(app / "package.json", json.dumps(about | {"dependencies": {"sibling": "*"}}))
    install = "npm install --offline --no-audit"
    agent = await serve(WORKSPACE_ROOT=app, ALLOW_NETWORK=True)
    refused = await agent(install)
    assert refused.status == "failed" and "`writable`" in refused.notes["sandbox_denied"]
    assert "canary" not in (await agent(script("cat ../../.env"))).out
    there = os.environ | {"WORKSPACE_ROOT": str(app)}
    doctor = subprocess.run([TERM_MCP, "doctor"], env=there, capture_output=True, text=True)
    assert f"part of {root}, which is read-only" in " ".join(doctor.stdout.split())
    plant(home / "policy.toml", f'writable = ["{root}"]')
    widened = await serve(WORKSPACE_ROOT=app, ALLOW_NETWORK=True)
    assert (await widened(install)).status == "succeeded"
    assert (await widened(script("mv ../../packages ../../moved"))).status == "failed"
    assert (await agent("npm test -s")).out == "ours\n"


async def test_a_denial_is_explained_whatever_the_exit_code(
    serve, user_home, workspace, monkeypatch
):
    monkeypatch.setenv("DATABASE_URL", "x")
    plant(user_home / ".npmrc", "//example.test/:_authToken=canary")
    plant(workspace / "package.json", '{"scripts": {"a": "echo npm error code E401; exit 1"}}')
    plant(workspace / "own/package.json", '{"name": "own", "version": "1.0.0"}')
    plant(workspace / "log", "touch: /usr/a: Read-only file system\nNetwork is unreachable")
    (user_home / ".tools/lib").mkdir(parents=True)
    (user_home / ".tools/bin").mkdir()
    monkeypatch.setenv("PATH", f"{user_home}/.tools/bin:{os.environ['PATH']}")
    agent = await serve()
    for command, setting in (
        (script("npm install --offline -g --prefix ~/.tools ./own 2>&1 | tail -20"), "`writable`"),
        (script("set -u; echo ${DATABASE_URL?not set}"), "`pass_variables`"),
        ("npm run -s a", ".npmrc"),
    ):
        assert setting in (await agent(command)).notes["sandbox_denied"], command
    for command in ("cat log", script("echo ${ABSENT?not set}"), script("echo 401 Unauthorized")):
        assert (await agent(command)).notes == {}, command


async def test_a_remote_on_this_machine(serve, home, user_home, workspace):
    remote = user_home / "my remote.git"
    git(workspace, "clone", "--bare", ".", remote)
    git(workspace, "remote", "add", "origin", f"file://{remote}")
    doctor = subprocess.run([TERM_MCP, "doctor"], capture_output=True, text=True)
    assert f"push to the remote {remote}" in " ".join(doctor.stdout.split())
    push, agent = "git push origin main:topic", await serve(ALLOW_NETWORK=True)
    for command in (push, "git ls-remote origin | wc -l", script(f"git clone '{remote}' copy")):
        notes = (await agent(command)).notes
        assert list(notes) == ["sandbox_denied"] and str(remote) in notes["sandbox_denied"], command
    assert (await agent(script("git push absent main; git fetch /usr"))).notes == {}
    plant(home / "policy.toml", f'readable = ["{remote}"]')
    assert "`writable`" in (await (await serve(ALLOW_NETWORK=True))(push)).notes["sandbox_denied"]
    plant(home / "policy.toml", f'writable = ["{remote}"]')
    agent = await serve(ALLOW_NETWORK=True)
    assert (await agent(push)).status == "succeeded" and "topic" in git(remote, "branch")
    # The user's next push would run these outside the sandbox.
    await agent(script(f"cd '{remote}'; echo id > hooks/update; git config core.hooksPath refs"))
    assert not (remote / "hooks/update").exists() and "refs" not in git(remote, "config", "-l")


async def test_a_worktree_in_tmp_can_be_removed(serve, workspace):
    name, agent = f"/tmp/tree-{os.urandom(6).hex()}", await serve()
    await agent(f"git worktree add --detach {name}")
    removed = await agent(f"git worktree move {name} {name}2 && git worktree remove {name}2")
    assert (removed.status, removed.notes) == ("succeeded", {})
    assert name not in git(workspace, "worktree", "list")


async def test_a_folder_of_wheels_is_shown_and_no_other(serve, user_home, monkeypatch):
    wheel, mixed = plant(user_home / "wheels/a-1-py3-none-any.whl", "wheel"), user_home / "mixed"
    plant(mixed / "b-1-py3-none-any.whl")
    private = plant(mixed / "letter.txt", "canary")
    monkeypatch.setenv("PIP_FIND_LINKS", f"file://{user_home}/wheels {mixed}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    agent = await serve(ALLOW_NETWORK=True)
    shown = await agent(script(f"cat {wheel} {private}; echo $PYTHONDONTWRITEBYTECODE"))
    assert shown.out == "wheel1\n"
    missed = await agent(script(f"{INTERPRETER} -m pip download --no-index b"))
    assert f"{mixed}, which is outside" in missed.notes["sandbox_denied"]


async def test_a_child_that_is_about_to_end_may_finish(serve, workspace, monkeypatch):
    monkeypatch.setattr("ledger.engine.run._LEFTOVER_GRACE_S", 15)
    done = await (await serve())("echo text > >(sleep 0.02; cat > log)")
    assert (done.notes, (workspace / "log").read_text()) == ({}, "text\n")


async def test_a_search_for_processes_says_what_it_cannot_see(serve):
    agent = await serve()
    for command in ("ps aux | grep '[v]ite'", "pgrep vite", f"kill -0 {os.getpid() + 99999}"):
        assert "terminal_jobs" in (await agent(command)).notes["processes_hidden"], command
    for command in ("sleep 9 & kill $!; wait", "echo ps"):
        assert (await agent(command)).notes == {}, command
