import json
import os
import socket
import subprocess

import anyio
import pytest

from ledger.consent import preview
from ledger.consent.preview import run_preview
from ledger.engine.engine import open_engine
from ledger.errors import Refusal
from ledger.format.events import PlanPreviewed
from ledger.plan.actions import Caller
from projections.display import preview_text
from projections.verification.verifier import verify_ledger
from tests.ledger.consent.conftest import Desk
from tests.ledger.samples import AGENT, PERSON
from tests.ledger.sandbox.users import as_nobody
from tests.support import TERM_MCP, git, term_mcp

pytestmark = pytest.mark.anyio
SECRET = "hunter2-" + "9f8e7d6c5b4a"


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "TMPDIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))


def contents(*folders):
    paths = [path for folder in folders for path in folder.rglob("*")]
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


async def previewed(desk, command, by=PERSON, **details):
    story = await desk.submit(command, **details)
    return await run_preview(desk.engine.settings, story, story.plan.request.approval_id, by)


async def run(desk, command):
    story = await desk.finish(await desk.approve(await desk.submit(command)))
    return story.output.stdout.text()


async def test_it_shows_the_effect_and_leaves_everything_as_it_was(
    desks, workspace, home, tmp_path
):
    (shared := tmp_path / "shared").mkdir()
    home.mkdir(mode=0o700)
    (home / "policy.toml").write_text(f'writable = ["{shared}"]')
    git(workspace, "config", "user.name", "Test")
    git(workspace, "config", "user.email", "test@example.invalid")
    desk = await desks()
    (workspace / "work.sh").write_text("echo kept > ~/a; echo kept > /tmp/a")
    await run(desk, "sh work.sh")
    (workspace / "work.sh").write_text(
        f"set -e; cat ~/a; for f in ~/a ~/b /tmp/a /tmp/b {shared}/c; do echo new > $f; done\n"
        "sed -i s/hello/goodbye/ README.md; rm -r src; mkdir src; echo 1 > src/new.py\n"
        "git remote add origin https://example.invalid/a; git commit -qam Second; echo done >&2\n"
    )
    story = await desk.submit("sh work.sh")
    folders = workspace, shared, tmp_path / "XDG_CACHE_HOME", tmp_path / "TMPDIR"
    await anyio.sleep(0.3)
    before = contents(*folders)
    shown = term_mcp("preview", story.plan.request.approval_id[:8], WORKSPACE_ROOT=shared)
    assert shown.returncode == 0, shown.stderr
    assert contents(*folders) == before
    for line in ("# It exited with code 0.", "-hello", "+goodbye", "#   kept", "#   done"):
        assert line in shown.stdout.splitlines(), shown.stdout
    assert "the real run may differ" in shown.stdout and "also changed .git/" in shown.stdout
    subprocess.run(["git", "apply"], cwd=workspace, input=shown.stdout, text=True, check=True)
    assert os.listdir(workspace / "src") == ["new.py"]
    after = await desk.engine.story(story.plan.id)
    assert after.plan.status == "pending" and isinstance(after.events[-1].public, PlanPreviewed)
    assert "Previewed" in term_mcp("show", story.plan.id).stdout and verify_ledger(home).ok


REACH = """python3 -c "import socket, sys
for family, address in ((2, ('127.0.0.1', {port})), (1, '\\0term-mcp-test-{port}')):
    print(socket.socket(family).connect_ex(address) == 0)"
"""
SERVE = """python3 -c "import socket, time
a = socket.create_server(('127.0.0.1', 8123))
b = socket.create_server('\\0term-mcp-test-8123', family=1)
open('ready', 'w'); time.sleep(60)"
"""


async def test_it_reaches_neither_the_network_nor_the_shared_loopback(desks, workspace):
    with socket.create_server(("127.0.0.1", 0)) as server:
        desk, line = await desks(ALLOW_NETWORK="true"), REACH.format(port=server.getsockname()[1])
        assert await run(desk, line) == "True\nFalse\n"
        assert (await previewed(desk, line)).end.output.stdout.text() == "False\nFalse\n"
    desk, line = await desks(), REACH.format(port=8123)
    await desk.engine.follow(await desk.approve(await desk.submit(SERVE)), AGENT, 0)
    with anyio.fail_after(30):
        while not (workspace / "ready").exists():
            await anyio.sleep(0.02)
    assert await run(desk, line) == "True\nTrue\n"
    assert (await previewed(desk, line)).end.output.stdout.text() == "False\nFalse\n"


async def test_it_shows_no_secret_and_follows_no_link(desk, workspace, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "private").write_text("not the project's\n")
    (workspace / "link").symlink_to(outside)
    (workspace / ".env").write_text(f"API_TOKEN={SECRET}\n")
    (workspace / "work.sh").write_text(
        "cat .env; cp .env copy; echo A=1 >> .env; rm link; mkdir link node_modules; mkfifo pipe\n"
        f"touch link/private node_modules/a README.md; ln -s {outside}/private made; exit 3\n"
    )
    result = await previewed(desk, "sh work.sh")
    patches = {change.path: (change.kind, patch) for change, patch in preview_text.patches(result)}
    assert list(patches) == [".env", "copy", "link", "link/private", "made"]
    assert patches[".env"] == ("modified", "secret") and patches["link/private"][0] == "created"
    assert result.end.exit_code == 3 and result.changes.folders == ["node_modules/"]
    shown = f"{patches} {result.end}"
    assert SECRET not in shown and "not the project's" not in shown


async def test_it_stops_at_the_plans_limit(desk):
    story = await desk.submit("touch a; sleep 60", timeout_seconds=1)
    result = json.loads(term_mcp("preview", story.plan.request.approval_id, "--json").stdout)
    assert result["exit_code"] is None and result["notes"][0] == "It was stopped after 1 s."


async def test_only_a_channel_that_could_approve_may_start_one(desks):
    desk = await desks(APPROVAL_CHANNELS="console")
    for by in (AGENT, Caller("cli", "a host's own shell")):
        with pytest.raises(Refusal, match="only through console"):
            await previewed(desk, "touch a", by)
    assert (await desk.submit("term-mcp preview 1")).plan.status == "blocked"


async def test_what_cannot_be_previewed_is_refused_by_name(desks):
    desk, unconfined = await desks(), await desks(SANDBOX="off")
    with pytest.raises(Refusal, match="needs the full sandbox"):
        await previewed(unconfined, "touch a")
    with pytest.raises(Refusal, match="holds a secret"):
        await previewed(desk, f"make https://me:{SECRET}@example.invalid")
    story = await desk.submit("touch a")
    await desk.approve(story)
    with pytest.raises(Refusal, match="is approved"):
        await run_preview(desk.engine.settings, story, story.plan.request.approval_id, PERSON)


async def test_an_ordinary_user_gets_one_too(make_settings, workspace, tmp_path, monkeypatch):
    (users_home := tmp_path / "user").mkdir()
    for name in ("RUSTUP_HOME", "PYENV_ROOT"):
        monkeypatch.setenv(name, os.environ.get(name, ""))
    async with open_engine(make_settings(APPROVAL_MODE="confirm")) as engine:
        story = await Desk(engine).submit("rm -r src && mkdir src && chmod 555 src")
    switch = as_nobody(tmp_path) if os.geteuid() == 0 else []
    shown = subprocess.run(
        [*switch, TERM_MCP, "preview", story.plan.request.approval_id],
        env=os.environ | {"HOME": str(users_home)},
        capture_output=True,
        text=True,
    )
    assert "-def greet():" in shown.stdout, shown.stderr
    assert (workspace / "src/app.py").exists() and not os.listdir(tmp_path / "TMPDIR")


async def test_a_bubblewrap_that_fails_at_once_is_quoted(desk, monkeypatch):
    # More than a pipe holds, and a folder that can have no overlay.
    story = await desk.submit("touch a", stdin="x" * 200_000)
    monkeypatch.setattr(preview, "_writable_folders", lambda *_: ["/proc/sys"])
    with pytest.raises(Refusal, match="There is no preview: bwrap: "):
        await run_preview(desk.engine.settings, story, story.plan.request.approval_id, PERSON)
