"""Entering the shared loopback, as each kind of user and with an old bubblewrap."""

import pytest

from ledger.network.hosts import PROXY_PORT
from tests.ledger.sandbox.test_protection import old_bubblewrap  # noqa: F401

# The request names no host, so the proxy answers it without going anywhere.
SCRIPT = f"""
exec 3<>/dev/tcp/127.0.0.1/{PROXY_PORT} && printf 'GET / HTTP/1.1\\r\\n\\r\\n' >&3 && head -c 12 <&3
"""


@pytest.mark.parametrize("is_old", [False, True])
def test_a_command_finds_the_proxy_on_it(user, workspace, request, is_old):
    if is_old:
        request.getfixturevalue("old_bubblewrap")
    (workspace / "script").write_text(SCRIPT)
    result = user.run("bash script", workspace, ALLOW_NETWORK="listed")
    assert result.stdout == "HTTP/1.1 400", result.stderr
