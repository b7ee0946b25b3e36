import gc
import os
import shutil
import subprocess

import pytest
from hypothesis import settings as hypothesis_settings

from ledger.config.settings import PARSERS, load_settings
from tests.support import ROOT, git

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")
# At Python's default, the collector spends seconds searching the modules of all the tests.
gc.set_threshold(50_000)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has its own TERM_MCP_HOME and none of the user's settings."""
    for name in PARSERS:
        monkeypatch.delenv(name, raising=False)
    # A test must not reach the desktop of whoever runs it.
    monkeypatch.setenv("DESKTOP_NOTIFICATIONS", "false")
    path = tmp_path.resolve() / "home"
    monkeypatch.setenv("TERM_MCP_HOME", str(path))
    return path


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A git repository with one commit, set as WORKSPACE_ROOT."""
    path = tmp_path.resolve() / "workspace"
    (path / "src").mkdir(parents=True)
    (path / "README.md").write_text("# Sample\nhello\n")
    (path / "src" / "app.py").write_text("def greet():\n    return 'hello'\n")
    git(path, "init", "--quiet", "--initial-branch=main")
    git(path, "add", ".")
    git(path, "commit", "--quiet", "--message", "First commit")
    monkeypatch.setenv("WORKSPACE_ROOT", str(path))
    return path


@pytest.fixture
def make_settings(workspace):
    """`make_settings(APPROVAL_MODE="confirm")` gives settings for this test's workspace."""
    return lambda **variables: load_settings(variables, environ=os.environ)


@pytest.fixture(scope="session")
def node_modules():
    """The folder of the real hosts and clients that npm installed."""
    folder = ROOT / "tests/transport/clients/node_modules"
    version = shutil.which("node") and subprocess.check_output(["node", "--version"], text=True)
    if not version or int(version[1:].split(".")[0]) < 24 or not folder.exists():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("needs Node 24, and `npm install --ignore-scripts` in tests/transport/clients")
    return folder
