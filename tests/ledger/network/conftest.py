import json
import os
import shutil
import sys
from contextlib import ExitStack

import pytest

from ledger.config.environment import CERTIFICATES
from tests import serving, support
from tests.ledger.network.world import running_world
from tests.ledger.sandbox.harness import lacking
from tests.transport.mcp import harness


@pytest.fixture(scope="session")
def shared_world(tmp_path_factory):
    with ExitStack() as stack:
        try:
            world = stack.enter_context(running_world(tmp_path_factory.mktemp("world")))
        except OSError as error:
            lacking(error)
        yield world


@pytest.fixture
def world(shared_world, workspace, tmp_path, monkeypatch):
    """Every `term-mcp` that the test starts runs in the world, with a HOME of its own."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.lower().startswith(("pip_", "npm_", "xdg_")):
            monkeypatch.delenv(name)
    for name in (*CERTIFICATES, "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    monkeypatch.setenv("SANDBOX", "required")
    program = shared_world.wrap(support.TERM_MCP)
    for module in (support, harness, serving):
        monkeypatch.setattr(module, "TERM_MCP", program)
    shutil.copy(shared_world.certificate, workspace)
    shared_world.forget()
    return shared_world


@pytest.fixture
def configure(world, tmp_path, monkeypatch):
    """`configure("listed", allowed_hosts=[...])` sets ALLOW_NETWORK and the policy file."""

    def configure(network, **keys):
        keys = {"readable": [sys.prefix, sys.base_prefix], **keys}
        policy = tmp_path / "policy.toml"
        policy.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        monkeypatch.setenv("POLICY_FILE", str(policy))
        monkeypatch.setenv("ALLOW_NETWORK", network)

    return configure


@pytest.fixture
def start(configure):
    """The same, and starts a stdio server. Upper-case keywords are added to its environment."""
    with ExitStack() as stack:

        def start(network, version=harness.LEGACY, capabilities=None, **given):
            variables = {name: given.pop(name) for name in list(given) if name.isupper()}
            configure(network, **given)
            client = harness.Stdio(version, capabilities, **variables)
            stack.callback(client.close)
            return client

        yield start
