from contextlib import ExitStack, closing

import pytest

from tests.transport.mcp.harness import Served, Stdio
from tests.transport.mcp.recording import Relay, Tap
from tests.transport.mcp.wire_types import LEGACY, MODERN


@pytest.fixture
def opened(workspace):
    """`opened(thing)` closes the thing when the test ends."""
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def connect(opened):
    return lambda *arguments, **variables: opened(Stdio(*arguments, **variables))


@pytest.fixture
def serve(opened):
    return lambda **variables: opened(Served(**variables))


@pytest.fixture(params=[LEGACY, MODERN])
def era(request):
    return request.param


@pytest.fixture(params=["stdio", "http"])
def transport(request):
    return request.param


@pytest.fixture
def reach(transport, opened, serve, tmp_path, monkeypatch):
    """`reach(**settings)` gives a Tap or a Relay, to which a real client can connect."""

    def start(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return opened(Tap(tmp_path / "tap") if transport == "stdio" else Relay(serve()))

    return start
