"""The hints, from the messages of real programs that the sandbox stopped."""

import socket

import pytest

from ledger.sandbox.connection import INTERPRETER
from tests.ledger.sandbox.harness import plant

pytestmark = pytest.mark.anyio


async def hint(box, script, writes=True):
    result = await box.sh(script, writes=writes)
    assert result.code != 0
    return box.sandbox.explain(result.stderr, writes=writes, network=False)


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
async def test_a_denial_names_the_path_and_the_setting(start, backend, tmp_path, home):
    outside, box = plant(tmp_path.resolve() / "data" / "file"), await start(backend)
    for script in (f"cat {outside}", "cat ../data/file", f"{INTERPRETER} {outside}"):
        assert f"{outside}, which is outside" in await hint(box, script)
    assert f"`readable` in {home}/policy.toml" in await hint(box, f"cat {outside}")
    assert "denied a write to" in await hint(box, "/bin/sh -c 'echo > ../new'")
    assert "No setting opens it" in await hint(box, f"cat {plant(home / 'key')}")


async def test_protected_paths_are_named(start, workspace):
    box = await start()
    assert f"keeps {workspace}/.git/config read-only" in await hint(box, "rm .git/config")
    assert "classed this command as a read" in await hint(box, "touch new", writes=False)
    assert ".git/hooks/pre-push read-only" in await hint(box, "echo > .git/hooks/pre-push")


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
@pytest.mark.parametrize("allowed", [False, True])
async def test_the_network_is_named(start, backend, allowed):
    box = await start(backend, ALLOW_NETWORK=allowed)
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        said = await hint(box, f'{INTERPRETER} -c "{connect}"')
    assert "loopback" in said
    assert ("ALLOW_NETWORK" in said) == (backend == "bubblewrap" or not allowed)
    no_route = "curl: (7) Failed to connect to 192.0.2.1 port 80: Couldn't connect to server"
    assert "no network" in box.sandbox.explain(no_route, writes=True, network=False)
    lookup = "curl: (6) Could not resolve host: example.invalid"
    assert "no network" in box.sandbox.explain(lookup, writes=True, network=False)
    assert box.sandbox.explain(lookup, writes=True, network=True) is None


async def test_git_is_told_how_to_do_without_an_editor(start):
    box, amend = await start(), "git -c user.name=A -c user.email=a@example.invalid commit --amend"
    assert "`GIT_EDITOR=true`" in await hint(box, amend)
    assert (await box.sh(f"GIT_EDITOR=true {amend}", writes=True)).code == 0


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
async def test_a_commands_own_failure_gets_no_hint(start, backend):
    box = await start(backend)
    for script in ("cat absent", "cat /absent/file", "/bin/sh -c ./README.md", "nothing", "false"):
        for writes in (False, True):
            assert await hint(box, script, writes) is None


async def test_without_a_sandbox_there_is_no_hint(start):
    sandbox = (await start("off")).sandbox
    assert sandbox.explain("Read-only file system", writes=True, network=False) is None


async def test_words_that_only_resemble_a_denial_get_no_hint(start, workspace):
    box = await start()
    assert await hint(box, f"{INTERPRETER} -c 'import absent'") is None
    assert await hint(box, f"{INTERPRETER} -c 'open(\"absent\")'") is None
    for text in (
        "java.io.FileNotFoundException: data.csv",
        "ElementNotFound: #submit",
        "npm error ERESOLVE could not resolve",
        '[ERROR] Could not resolve "./absent"',
        "assert leadingZerofs == 2",
        "KeyError: 'filePerms' in .git/config",
        "error: cordial tcp handshake",
    ):
        assert box.sandbox.explain(text, writes=True, network=False) is None, text
    real = "Error: getaddrinfo ENOTFOUND example.invalid"
    assert "no network" in box.sandbox.explain(real, writes=True, network=False)
