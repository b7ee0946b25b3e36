"""A host can save its settings while an agent's server runs, and that server cannot."""

import shutil
from contextlib import closing

import pytest

from tests.support import eventually
from tests.transport.mcp.harness import Stdio

SERVER = """
try() { echo planted > "$1" && echo "wrote $1"; }
echo up; until [ -e go ]; do sleep 0.05; done
try .claude/settings.json; try .claude/settings.local.json; try .claude/worktrees/a
"""


@pytest.fixture
def serve(workspace, tmp_path):
    """Starts the server. What that returns lets it finish, and gives its reply."""
    (tmp_path / "person" / ".claude").mkdir(parents=True)
    (workspace / "server.sh").write_text(SERVER)
    with closing(Stdio(APPROVAL_MODE="trusted", HOME=tmp_path / "person")) as client:

        def start():
            plan_id = client.fields("run", command="sh server.sh", background=True)["plan_id"]
            eventually(lambda: "up" in client.fields("output", plan_id=plan_id)["output"])

            def finish():
                (workspace / "go").touch()
                return client.fields("run", plan_id=plan_id)

            return finish

        start.stderr = client.process.stderr
        yield start


@pytest.mark.parametrize("is_first", [True, False], ids=["first", "replaced"])
def test_the_hosts_settings_stay_and_the_run_goes_on(serve, workspace, is_first):
    settings = workspace / ".claude" / "settings.local.json"
    if not is_first:
        (settings.parent / "worktrees").mkdir(parents=True)
        settings.write_text("{}")
    finish = serve()
    for text in ("one", "two"):
        settings.parent.mkdir(exist_ok=True)
        settings.with_name("draft").write_text(text)
        settings.with_name("draft").replace(settings)
    reply = finish()
    assert reply["stdout"] == "up\n" + "wrote .claude/worktrees/a\n" * (not is_first)
    assert settings.read_text() == "two" and "protected path" not in str(reply)
    assert "was replaced" not in str(reply) and not list(workspace.rglob("*.set-aside"))


def test_a_folder_that_the_user_made_again_is_watched(serve, workspace):
    finish = serve()
    shutil.rmtree(workspace / ".claude")
    (workspace / ".claude").mkdir()
    assert "was set aside" in str(finish())
    assert b"was set aside" in serve.stderr.read1()
    assert not list(workspace.glob(".claude/*.json"))
