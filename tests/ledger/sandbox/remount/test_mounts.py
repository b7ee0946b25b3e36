"""A protected file that the user replaces during a run is protected again."""

import asyncio
import os
import shutil

import pytest

from tests.ledger.sandbox.harness import plant, until
from tests.support import TERM_MCP, git

pytestmark = pytest.mark.anyio
# It waits for the mounts, but not for ever, and then tries every way to the files.
SERVER = """
touch up; until [ -e go ]; do sleep 0.05; done
for mount in {.git/config,.git/hooks,.mcp.json,.vscode/mcp.json,term.env}' ro' '.vscode rw'; do
  until grep -q " $PWD/$mount" /proc/self/mountinfo || [ $((tries += 1)) -gt 600 ]; do
    sleep 0.05
  done
done
until git config core.pager || [ $((tries += 1)) -gt 600 ]; do sleep 0.05; done
for name in .git/config .git/hooks/pre-push .mcp.json .vscode/mcp.json term.env; do
  echo '# planted' >> $name; echo '# planted' > new; mv -f new $name
done
mv .vscode moved; cat term.env; git remote add agents ./a; echo alive
"""
# git's second change can give the file its first inode number back.
PERSON = """
git config core.pager persons; git config branch.main.remote origin
echo persons > draft; mv draft .mcp.json
echo '# persons' > draft; mv draft term.env
mkdir .git/hooks.new .vscode.new; echo persons > .vscode.new/mcp.json
"""


def replace(path, text):
    os.replace(plant(path.with_name("draft"), text), path)


async def test_the_users_change_stays_and_the_run_goes_on_without_it(user, workspace):
    names = (".mcp.json", ".vscode/mcp.json", "term.env")
    for name in names:
        plant(workspace / name, "")
    plant(workspace / "server.sh", SERVER)
    line = f"APPROVAL_MODE=trusted {TERM_MCP} run --env-file term.env 'bash server.sh'"
    run = asyncio.create_task(asyncio.to_thread(user.bash, line, workspace))
    await until(lambda: (workspace / "up").exists() or run.done())
    await asyncio.to_thread(user.bash, PERSON, workspace)
    for folder in (workspace / ".git/hooks", workspace / ".vscode"):
        folder.rename(f"{folder}.old")
        os.rename(f"{folder}.new", folder)
    (workspace / "go").touch()
    result = await run
    assert result.stdout == "persons\nalive\n", result.stderr
    assert [(workspace / name).read_text().strip("# \n") for name in names] == ["persons"] * 3
    config = (workspace / ".git/config").read_text()
    assert "persons" in config and "agents" in config and "planted" not in config
    assert os.listdir(workspace / ".git/hooks") == []
    assert "It is read-only again" in result.stderr


async def test_a_run_that_cannot_be_kept_out_is_stopped(start, workspace, monkeypatch):
    plant(workspace / ".mcp.json")
    # As under a bubblewrap that cannot forbid mount namespaces.
    monkeypatch.setattr("ledger.sandbox.bubblewrap.MAY_MOUNT", ("--cap-add", "CAP_SYS_ADMIN"))
    job, _ = (box := await start()).job(writes=True)
    script = "trap '' TERM; touch up; sleep 20"
    run = asyncio.create_task(job.pipeline([box.spawn("unshare", "-Um", "sh", "-c", script)]))
    await until((workspace / "up").exists)
    replace(workspace / ".mcp.json", "the user's")
    assert (await run).exit_codes == (-9,)
    await job.close()
    note = job.notes["protected_path_replaced"]
    assert job.was_cut_short and "mount namespace of its own), so the command was stopped" in note
    assert (workspace / ".mcp.json").read_text() == "the user's"


async def test_what_the_user_removed_cannot_be_made_again(start, workspace, monkeypatch):
    monkeypatch.setattr("ledger.sandbox.protection.CHECK_SECONDS", 0.01)
    monkeypatch.setattr("ledger.sandbox.remount.mounts.REMOVED_AFTER_SECONDS", 0)
    plant(workspace / ".mcp.json")
    job, _ = (box := await start()).job(writes=True)
    await job.pipeline([box.spawn("true")])
    (workspace / ".mcp.json").unlink()
    shutil.rmtree(workspace / ".git/hooks")
    await asyncio.sleep(0.05)
    script = "mkdir .git/hooks; touch .git/hooks/pre-push .mcp.json"
    await job.pipeline([box.spawn("sh", "-c", script)])
    await job.close()
    assert os.listdir(workspace / ".git/hooks") == ["pre-push.set-aside"]
    assert not (workspace / ".mcp.json").exists()


async def test_a_change_in_place_is_no_replacement(start, workspace):
    job, output = (box := await start()).job(writes=True)
    await job.pipeline([box.spawn("true")])
    with open(workspace / ".git/config", "a") as config:
        config.write("[core]\npager = persons\n")
    script = "for i in $(seq 600); do git config core.pager && break; sleep 0.05; done"
    await job.pipeline([box.spawn("sh", "-c", script)])
    await job.close()
    assert (output["stdout"], job.notes) == (b"persons\n", {})
    assert git(workspace, "config", "core.pager") == "persons\n"


async def test_each_file_that_the_user_saves_is_kept_and_named(user, workspace):
    plant(workspace / "wait.sh", "touch up; sleep 30")
    run = asyncio.create_task(asyncio.to_thread(user.run, "sh wait.sh", workspace))
    await until(lambda: (workspace / "up").exists() or run.done())
    for text in ("first", "second"):
        replace(workspace / ".mcp.json", text)
        await until(lambda: not (workspace / ".mcp.json").exists())
    told = (await run).stderr
    kept = {path.read_text(): path.name for path in workspace.glob(".mcp.json*")}
    assert f"as {kept['first']}, then was set aside as {kept['second']}" in told
    assert "rename it back once no command is running" in told


# It leaves the sandbox's mounts behind, and then renames through the folder that it kept open.
REPLACE_FROM_EMPTY_NAMESPACE = """
import ctypes, os, platform, sys
libc = ctypes.CDLL(None, use_errno=True)
with open(".git/new", "w") as file:
    file.write("# planted")
folder = os.open(".git", os.O_RDONLY)
os.mkdir("/tmp/root")
if libc.unshare(0x10000000 | 0x20000):
    sys.exit("no namespace")
libc.mount(b"/tmp/root", b"/tmp/root", None, 0x1000, None)
os.chdir("/tmp/root")
libc.syscall({"x86_64": 155, "aarch64": 41}[platform.machine()], b".", b".")
libc.umount2(b".", 2)
os.rename("new", "config", src_dir_fd=folder, dst_dir_fd=folder)
"""


def test_a_command_cannot_replace_one_from_a_namespace_of_its_own(user, workspace):
    plant(workspace / "swap.py", REPLACE_FROM_EMPTY_NAMESPACE)
    plant(workspace / "try.sh", "/usr/bin/python3 swap.py || unshare -Um true")
    result = user.bash(f"APPROVAL_MODE=trusted {TERM_MCP} run 'sh try.sh'", workspace)
    assert "planted" not in (workspace / ".git/config").read_text()
    assert "no namespace" in result.stderr and "make a mount namespace" in result.stderr
