"""With the real notify-send, on a session bus of the test's own."""

import os
import shutil
import subprocess
import tempfile
import time

import anyio
import pytest

from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.plan.actions import Caller
from tests.ledger.samples import AGENT

pytestmark = pytest.mark.anyio
SECRET = "hunter2-" + "9f8e7d6c5b4a"
NAME = "org.freedesktop.Notifications"
SERVICE = ["/usr/bin/python3", "-u", "-m", "dbusmock", "--session", "-t", "notification_daemon"]
BUS = """<busconfig><type>session</type><listen>unix:path={folder}/bus</listen>
<policy context="default"><allow own="*"/><allow send_destination="*" eavesdrop="true"/>
<allow eavesdrop="true"/></policy></busconfig>"""


@pytest.fixture
def desktop(monkeypatch, tmp_path):
    """The file in which a notification service notes each call that it gets."""
    if not shutil.which("notify-send") and not os.environ.get("CI"):
        pytest.skip("notify-send is not installed")
    log, started = tmp_path / "bus.log", []
    with tempfile.TemporaryDirectory() as folder, open(log, "w") as file:
        (tmp_path / "bus.conf").write_text(BUS.format(folder=folder))
        daemon = ["dbus-daemon", f"--config-file={tmp_path}/bus.conf", "--print-address"]
        try:
            started.append(subprocess.Popen(daemon, stdout=subprocess.PIPE, text=True))
            address = started[0].stdout.readline().strip()
            monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", address)
            monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
            started.append(subprocess.Popen(SERVICE, stdout=file))
            subprocess.run(["gdbus", "wait", "--session", "--timeout=60", NAME], check=True)
            yield log
        finally:
            for process in started:
                process.terminate()
                process.communicate()


async def shown(log, text):
    with anyio.fail_after(20):
        while text not in log.read_text():
            await anyio.sleep(0.02)
    return log.read_text()


async def test_a_request_is_told_as_text_and_without_its_secret(desktop, desks):
    silent, desk = await desks(), await desks(DESKTOP_NOTIFICATIONS="true")
    await silent.submit("touch unannounced")
    await desk.submit("cat README.md")
    request = Request(command=f"'./<b>&\\033\x1b' -p{SECRET} | make")
    story = await desk.engine.submit(request, Caller("stdio", "--icon=<i>"), Session.mint())
    sent = await shown(desktop, story.plan.request.approval_id[:8])
    assert "--icon=&lt;i&gt;, in workspace," in sent and sent.count(" Notify ") == 1
    assert "asks to run &lt;b&gt;&amp;\\033\\e, make." in sent
    assert not any(text in sent for text in (SECRET, "touch", "run cat"))


async def test_a_flood_of_requests_shares_few_notifications(desktop, desks):
    desk = await desks(DESKTOP_NOTIFICATIONS="true")
    stories = [await desk.submit(f"touch {number}") for number in range(20)]
    sent = await shown(desktop, stories[-1].plan.request.approval_id[:8])
    assert "more came before it" in sent and sent.count(" Notify ") < 10


async def test_a_server_that_is_too_busy_to_attend_to_the_program_lives_on(desktop, desks):
    desk = await desks(DESKTOP_NOTIFICATIONS="true")
    await desk.submit("touch a")
    with anyio.fail_after(60):
        while " Notify " not in desktop.read_text():
            # The program starts and ends within one turn of the event loop.
            time.sleep(0.1)
            await anyio.sleep(0)
    await anyio.sleep(0.2)
    assert (await desk.finish(await desk.submit("pwd"))).plan.status == "succeeded"


async def test_the_person_hears_at_once_of_what_is_set_aside(desktop, desks, workspace, caplog):
    desk = await desks(DESKTOP_NOTIFICATIONS="true", APPROVAL_MODE="trusted")
    (workspace / "up").write_text("")
    story = await desk.submit("echo up > up; sleep 60", background=True)
    await desk.engine.follow(story, AGENT, 0)
    await shown(workspace / "up", "up")
    (workspace / ".mcp.json").write_text("{}")
    assert ".mcp.json" not in await shown(desktop, "rename it back")
    assert "was set aside as .mcp.json.set-aside" in caplog.text
