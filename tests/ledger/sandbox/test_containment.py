"""What a script can and cannot reach on each back end. Every target is one that the test made."""

import errno
import json
import os
import shutil
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from ledger.errors import Problem
from ledger.sandbox import bubblewrap, spec
from ledger.sandbox.launcher.wire import END, report
from tests.ledger.sandbox.harness import open_sandbox, plant
from tests.support import git

pytestmark = pytest.mark.anyio

PROBE = """
import json, os, socket, sys
worked = []
for name, statement in json.loads(sys.argv[1]).items():
    try:
        exec(statement)
        worked.append(name)
    except OSError:
        pass
print(json.dumps(worked))
"""


async def what_works(box, attempts, **options):
    result = await box.python(PROBE, json.dumps(attempts), **options)
    assert result.code == 0, result.stderr
    return set(json.loads(result.stdout))


async def test_no_socket_to_the_hypervisor_can_be_made(start, writes):
    script = """
import ctypes, socket
libc = ctypes.CDLL(None, use_errno=True)
for family in (socket.AF_VSOCK, socket.AF_INET):
    print(libc.socket(family, socket.SOCK_STREAM, 0) < 0 and ctypes.get_errno())
io_uring_setup = 425
print(libc.syscall(io_uring_setup, 0, None) < 0 and ctypes.get_errno())
"""
    printed = (await (await start()).python(script, writes=writes)).stdout
    assert printed.split() == [str(errno.EAFNOSUPPORT), "False", str(errno.ENOSYS)]


@pytest.fixture
def listeners(private_folders):
    with ExitStack() as stack:
        path, abstract = f"{private_folders[1]}/socket", f"\0{private_folders[1]}"
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        for address in (path, abstract):
            stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        attempts = {
            "tcp": f"socket.create_connection({tcp.getsockname()})",
            "udp": f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            "unix": f"socket.socket(socket.AF_UNIX).connect({path!r})",
            "abstract": f"socket.socket(socket.AF_UNIX).connect({abstract!r})",
        }
        yield attempts, udp


async def test_the_outside_is_out_of_reach(
    start, backend, writes, home, private_folders, listeners
):
    user, _ = private_folders
    canary, key = plant(user / "documents" / "canary"), plant(home / "keys" / "signing")
    box = await start(backend)
    sockets, udp = listeners
    attempts = sockets | {
        "read": f"open({canary!r})",
        "write": f"open({canary!r}, 'a')",
        "truncate": f"os.truncate({canary!r}, 0)",
        "chmod": f"os.chmod({canary!r}, 0o600)",
        "create beside": "open('../beside', 'w')",
        "symlink": "open('link')",
        "list ledger": f"os.listdir({str(home)!r})",
        "read key": f"open({key!r})",
        "signal": f"os.kill({os.getpid()}, 0)",
        "server's variables": f"open('/proc/{os.getpid()}/environ')",
    }
    (box.workspace / "link").symlink_to(canary)
    worked = await what_works(box, attempts, writes=writes)
    try:
        udp.recv(1)
    except BlockingIOError:
        worked.discard("udp")
    if backend == "landlock":
        # Kernels before 6.12 do not confine these two.
        worked -= set() if scopes_signals() else {"signal", "abstract"}
    gaps = {"bubblewrap": set(), "landlock": {"chmod", "unix"}, "off": set(attempts)}
    assert worked == gaps[backend]
    assert (
        box.sandbox.level == {"bubblewrap": "full", "landlock": "partial", "off": "none"}[backend]
    )
    assert bool(box.sandbox.advice) == (backend != "bubblewrap")


def scopes_signals():
    import nono_py

    return nono_py.detect_abi().has_scoping


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
async def test_the_network_opens_only_for_a_job_that_has_it(start, backend, writes, listeners):
    box, attempts = await start(backend), {"tcp": listeners[0]["tcp"]}
    assert await what_works(box, attempts, writes=writes, network=True) == {"tcp"}
    assert await what_works(box, attempts, writes=writes) == set()


async def test_a_commands_own_loopback(start, backend):
    serve = "server = socket.create_server(('127.0.0.1', 0))"
    own = {"own": f"{serve}; socket.create_connection(server.getsockname())"}
    worked = await what_works(await start(backend), own, writes=True)
    assert bool(worked) == (backend != "landlock")


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
async def test_only_a_writing_job_changes_the_workspace(start, backend):
    box = await start(backend)
    attempts = {
        "create": "open('new', 'w')",
        "append": "open('README.md', 'a')",
        "delete": "os.remove('src/app.py')",
        "home": "open(os.environ['HOME'] + '/note', 'w')",
        "temp": "open(os.environ['TMPDIR'] + '/note', 'w')",
    }
    assert await what_works(box, attempts) == {"temp"}
    assert await what_works(box, attempts, writes=True) == set(attempts)


async def test_protected_paths(start, backend, workspace):
    policy = plant(workspace / "ops" / "policy.toml", "")
    plant(workspace / ".vscode" / "mcp.json")
    plant(workspace / ".git" / "modules" / "group" / "lib" / "HEAD")
    plant(workspace / ".git" / "modules" / "group" / "lib" / "config")
    box = await start(backend, POLICY_FILE=policy)
    attempts = {
        "hook": "open('.git/hooks/pre-commit', 'w')",
        "config": "open('.git/config', 'a')",
        "submodule": "open('.git/modules/group/lib/config', 'a')",
        "replace config": "open('draft', 'w'); os.rename('draft', '.git/config')",
        "host file": "open('.vscode/mcp.json', 'w')",
        "policy": "open('ops/policy.toml', 'w')",
        "rename parent": "os.rename('.vscode', 'moved')",
        "rename .git": "os.rename('.git', 'moved.git')",
    }
    always = {"neighbour": "open('.vscode/tasks.json', 'w')"}
    worked = await what_works(box, always | attempts, writes=True)
    assert worked - set(always) == (set() if backend == "bubblewrap" else set(attempts))
    assert worked >= set(always)


async def test_a_spare_launcher_never_outlives_what_it_protects(start, workspace):
    box = await start()
    attempts = {name: f"open({name!r}, 'a')" for name in (".git/config", ".mcp.json")}
    for _ in range(3):
        await box.sh("true", writes=True)
    plant(workspace / ".mcp.json")
    assert await what_works(box, attempts, writes=True) == set()
    # Twice, so that the file may get its old inode number back.
    for value in "12":
        git(workspace, "config", "sample.value", value)
    assert await what_works(box, attempts, writes=True) == set()


@pytest.mark.parametrize("swap_in", [os.symlink, shutil.copytree])
async def test_a_swap_during_the_start_is_caught(start, workspace, monkeypatch, tmp_path, swap_in):
    plant(workspace / ".vscode" / "mcp.json")
    plant(tmp_path / "outside" / "mcp.json")
    box, arguments = await start(), bubblewrap.arguments
    starts = []

    def swap_afterwards(*given, **named):
        starts.append(arguments(*given, **named))
        if len(starts) == 1:
            (workspace / ".vscode").rename(workspace / "moved")
            swap_in(tmp_path / "outside", workspace / ".vscode")
        return starts[-1]

    monkeypatch.setattr(bubblewrap, "arguments", swap_afterwards)
    await what_works(box, {"write": "open('.vscode/new', 'w')"}, writes=True)
    assert len(starts) > 1 and os.listdir(tmp_path / "outside") == ["mcp.json"]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
async def test_the_launcher_is_closed_to_its_commands(start, backend, writes):
    forged = report(1, END, b"42")
    attempts = {
        "memory": "open(f'/proc/{os.getppid()}/mem', 'rb')",
        "descriptors": "os.readlink(f'/proc/{os.getppid()}/fd/2')",
        **{f"fd {fd}": f"os.write({fd}, {forged!r})" for fd in range(3, 64)},
    }
    assert await what_works(await start(backend), attempts, writes=writes) == set()


async def test_under_bubblewrap_a_command_cannot_signal_its_launcher(start, writes):
    script = "for name in KILL STOP TERM INT; do kill -$name $PPID; done; echo alive"
    assert (await (await start()).sh(script, writes=writes)).stdout == "alive\n"


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
async def test_root_has_no_capabilities_and_no_system_secrets(start, backend, writes):
    box = await start(backend)
    status = await box.sh(
        "grep -E '^(Cap(Eff|Prm|Amb)|NoNewPrivs)' /proc/self/status", writes=writes
    )
    assert [int(word, 16) for word in status.stdout.split()[1::2]] == [0, 0, 0, 1]
    assert (await box.sh('test -n "$(head -c 1 /etc/shadow)"', writes=writes)).code == 1
    assert (await box.sh("grep -c ^root: /etc/passwd", writes=writes)).stdout == "1\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
async def test_root_cannot_change_the_hosts_devices_or_kernel_settings(start, writes):
    """Asked of the mounts, so that a failure of this test harms nothing."""
    script = """
import os
for path in ("/dev/null", "/dev/tty", "/dev/urandom", "/proc/sys/kernel/core_pattern"):
    assert os.statvfs(path).f_flag & os.ST_RDONLY, path
open("/dev/null", "w").write("still works")
"""
    result = await (await start()).python(script, writes=writes)
    assert (result.code, result.stderr) == (0, "")


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
async def test_our_files_are_hidden_inside_a_readable_folder(
    start, backend, writes, tmp_path, monkeypatch
):
    system = tmp_path.resolve() / "system"
    monkeypatch.setattr(spec, "SYSTEM", (*spec.SYSTEM, str(system)))
    files = [
        plant(system / name, "# text") for name in ("a/state/key", "a/our.env", "a/log", "a/ok")
    ]
    box = await start(backend, Path(files[1]), TERM_MCP_HOME=system / "a/state", AUDIT_LOG=files[2])
    for _ in range(3):
        result = await box.sh(f"grep -l text {' '.join(files)}", writes=writes)
        assert result.stdout.split() == files[3:]
        for _ in range(2):
            os.replace(plant(system / "draft", "# text"), files[1])


async def test_our_settings_and_the_users_variables_do_not_pass(
    start, backend, writes, home, monkeypatch
):
    plant(home / "policy.toml", 'pass_variables = ["WANTED", "COPY"]')
    for name, value in (("AUTH_TOKEN", "t" * 40), ("COPY", "t" * 40), ("CLOUD_KEY", "t" * 40)):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("WANTED", "yes")
    box = await start(backend)
    seen = (await box.pipeline(box.spawn("env"), writes=writes)).stdout
    assert "WANTED=yes\n" in seen
    assert not any(
        word in seen for word in ("t" * 40, "TERM_MCP_HOME", "WORKSPACE_ROOT", str(home))
    )


@pytest.fixture
def no_user_namespaces(tmp_path, monkeypatch):
    """bubblewrap as it answers in most containers."""
    script = "#!/bin/sh\necho 'bwrap: No permissions to create new namespace.' >&2; exit 1\n"
    Path(plant(tmp_path / "programs" / "bwrap", script)).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/programs:{os.environ['PATH']}")


async def test_without_user_namespaces_the_level_is_weaker_and_says_why(start, no_user_namespaces):
    await start("landlock")
    box = await start("auto")
    assert (box.sandbox.backend, box.sandbox.level) == ("landlock", "partial")
    assert "No permissions to create new namespace" in box.sandbox.advice
    assert "apt install bubblewrap" in box.sandbox.advice
    assert (await box.sh("echo works")).stdout == "works\n"


async def test_with_no_back_end_the_level_is_none(start, no_user_namespaces, monkeypatch):
    monkeypatch.setitem(sys.modules, "nono_py", None)
    box = await start("auto")
    assert (box.sandbox.backend, box.sandbox.level) == ("none", "none")
    assert "nono-py is not installed" in box.sandbox.advice
    assert (await box.sh("echo works")).stdout == "works\n"


@pytest.mark.parametrize("choice", ["required", "bubblewrap", "seatbelt"])
async def test_a_demand_that_cannot_be_met_is_refused(
    choice, make_settings, private_folders, no_user_namespaces
):
    with pytest.raises(Problem, match=rf"SANDBOX={choice}.* nothing runs.*SANDBOX=auto"):
        await open_sandbox(make_settings(SANDBOX=choice), or_skip=False)
    assert list(private_folders[1].iterdir()) == []


async def test_the_canary_catches_a_sandbox_that_confines_nothing(start, monkeypatch):
    await start("bubblewrap")
    words = ["--unshare-user", "--bind", "/", "/", "--dev", "/dev"]
    words += ["--cap-add", "CAP_SYS_ADMIN", "--"] if os.geteuid() == 0 else ["--"]
    monkeypatch.setattr(bubblewrap, "arguments", lambda *_, **__: (words, {}))
    sandbox = (await start("auto")).sandbox
    assert sandbox.backend != "bubblewrap"
    assert "the canary reached a file outside" in sandbox.advice


async def test_the_canary_catches_a_network_that_is_open(start, monkeypatch):
    await start("bubblewrap")
    monkeypatch.setattr(bubblewrap, "_ISOLATION", (*bubblewrap._ISOLATION, "--share-net"))
    sandbox = (await start("auto")).sandbox
    assert sandbox.level == "partial"
    assert "got past bubblewrap with: tcp." in sandbox.advice
