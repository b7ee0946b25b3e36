import os
import tempfile
from pathlib import Path

import pytest

from ledger.config.settings import load_settings
from tests.ledger.sandbox.harness import BACKENDS, Driver, open_sandbox
from tests.ledger.sandbox.users import User


@pytest.fixture
def private_folders(tmp_path, monkeypatch):
    """A HOME and a TMPDIR for this test. The latter is short, as a socket's name must be."""
    for name, folder in (("RUSTUP_HOME", ".rustup"), ("PYENV_ROOT", ".pyenv")):
        monkeypatch.setenv(name, os.environ.get(name, str(Path.home() / folder)))
    user = tmp_path.resolve() / "user"
    user.mkdir()
    monkeypatch.setenv("HOME", str(user))
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "VIRTUAL_ENV"):
        monkeypatch.delenv(name, raising=False)
    with tempfile.TemporaryDirectory(dir="/tmp") as temp:
        monkeypatch.setenv("TMPDIR", temp)
        yield user, Path(temp).resolve()


@pytest.fixture
async def start(workspace, private_folders):
    """`await start("landlock")` gives a driver for a sandbox that is closed after the test."""
    sandboxes = []

    async def start(backend="bubblewrap", env_file=None, **variables):
        settings = load_settings({"SANDBOX": backend, **variables}, env_file=env_file)
        sandboxes.append(await open_sandbox(settings))
        return Driver(sandboxes[-1])

    yield start
    for sandbox in sandboxes:
        await sandbox.close()


@pytest.fixture(params=["root", "ordinary user"])
def user(request, private_folders, tmp_path):
    is_root = os.geteuid() == 0
    if request.param == "root" and not is_root:
        pytest.skip("needs root")
    return User(is_root and request.param != "root", (tmp_path.resolve(), private_folders[1]))


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["read", "write"])
def writes(request):
    return request.param
