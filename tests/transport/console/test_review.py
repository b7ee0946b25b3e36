"""The review of a day or a session, and undoing from it, in Chromium."""

import json
import re
import shutil
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from ledger.ids import new_id
from ledger.workspace.attribution import Cause
from ledger.workspace.tracker import Tracker
from tests.serving import serving
from tests.support import eventually, term_mcp
from tests.transport.console.test_damage import EDITS, edit
from tests.transport.console.test_page import MARKUP, button, go_to, sign_in
from tests.transport.hosts.test_hooks import TOKEN, payload
from tests.transport.mcp.harness import Stdio

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.fixture
def server(workspace, tmp_path, monkeypatch):
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("APPROVAL_MODE", "trusted")
    with serving(RATE_LIMIT_PER_MINUTE=10**6) as server:
        yield server


def ran(server, command):
    plan_id = server.agent.post("/api/plans", json={"command": command, "start": True}).json()["id"]
    eventually(lambda: server.agent.get(f"/api/plans/{plan_id}").json()["signature"])
    return plan_id


def host_edit(path, text):
    given = {"file_path": str(path), "content": text}
    assert term_mcp("hook", "claude-code", stdin=payload("Write", given)).returncode == 0
    path.write_text(text)
    term_mcp("hook", "claude-code", stdin=payload("Write", given, "PostToolUse"))


def open_review(page, server, token=None):
    sign_in(page, server, token)
    go_to(page, "Review")


def card(page, path):
    return page.locator(".file-diff").filter(
        has=page.locator(".path").get_by_text(path, exact=True)
    )


def undo(page, opener, effects):
    undos = page.locator(".moment", has_text="term-mcp undo")
    earlier = undos.count()
    opener.click()
    expect(page.locator("dialog .effects pre")).to_have_text(effects)
    button(page.locator("dialog"), "Undo").click()
    expect(page.locator("dialog")).to_have_count(0)
    # Its row moves the others down, which must not happen in the middle of the next click.
    expect(undos).to_have_count(earlier + 1)


def test_one_timeline_and_the_net_change_with_the_steps_that_made_it(page, server, workspace):
    ran(server, "sed -i s/hello/hi/ src/app.py && touch passing")
    host_edit(workspace / "src/app.py", "def greet():\n    return 'hey'\n")
    (workspace / "README.md").write_text("# Sample\nhello\nmine\n")
    ran(server, "rm passing")
    ran(server, "ls")
    open_review(page, server)
    steps = page.locator(".moment .what")
    written = ["$rm passing", "outsideREADME.md", "Write src/app.py", re.compile(r"\$sed -i")]
    expect(steps).to_have_text(["$ls", *written])
    expect(page.locator(".file-diff .path")).to_have_text(["README.md", "src/app.py"])
    app = card(page, "src/app.py")
    expect(app.locator(".removed, .added")).to_have_text(["return 'hello'", "return 'hey'"])
    expect(app.locator(".added")).to_have_attribute("data-after", "2")
    expect(app.locator(".chip .what")).to_have_text(written[:1:-1])
    app.locator(".chip").first.click()
    expect(app.locator(".added")).to_have_text("return 'hi'")
    page.get_by_label("Only changes").check()
    expect(steps).to_have_text(written)
    page.locator(".moment", has_text="sed").click()
    page.reload()
    expect(steps).to_have_text(written)
    expect(page.locator(".file-diff .path")).to_have_text(["passing", "src/app.py"])
    page.get_by_role("combobox", name="Period").select_option("Yesterday")
    expect(page.get_by_text("Nothing happened")).to_be_visible()
    expect(page.locator(".file-diff")).to_have_count(0)


def test_undo_a_file_a_step_and_everything_since(page, server, workspace):
    ran(server, "touch first")
    ran(server, "touch '[ab]' a b")
    ran(server, "rm README.md")
    ran(server, "touch last")
    open_review(page, server)
    undo(page, button(card(page, "[ab]"), "Undo…"), ["remove [ab]"])
    assert not (workspace / "[ab]").exists() and (workspace / "a").exists()
    page.locator(".moment", has_text="rm README.md").click()
    undo(page, button(page, "Undo this step…"), ["bring back README.md"])
    expect(page.locator(".moment").first).to_contain_text("term-mcp undo")
    page.locator(".moment", has_text="a b").click()
    expect(page.locator(".chosen")).to_contain_text("a b")
    undo(page, button(page, "Undo from here on…"), ["remove a", "remove b", "remove last"])
    page.keyboard.press("Escape")
    expect(page.locator(".file-diff .path")).to_have_text(["first"])
    assert {path.name for path in workspace.iterdir()} == {".git", "README.md", "first", "src"}
    newest = json.loads(term_mcp("log", "--json", "-n", "1").stdout)
    assert (newest["kind"], newest["who"]) == ("undo", "operator token at 127.0.0.1")
    ran(server, "touch next")
    assert "outside" not in term_mcp("log").stdout


def test_changes_of_kind_mode_and_line_ending_show_in_a_workspace_that_is_gone(server, tmp_path):
    (folder := tmp_path / "gone").mkdir()
    for name in ("link", "mode", "ending"):
        (folder / name).write_text("@@ a\n")
    command = "ln -sf mode link; chmod +x mode; sed -i 's/$/\\r/' ending; touch empty"
    term_mcp("run", command, WORKSPACE_ROOT=folder)
    shutil.rmtree(folder)
    files = server.operator.get("/api/changes?workspace=gone").json()["files"]
    assert {file["path"]: (file["note"], file["hunks"]) for file in files} == {
        "empty": ("It is empty.", ""),
        "ending": ("", "@@ -1 +1 @@\n-@@ a\n+@@ a\\r\n"),
        "link": (
            "New file mode 120000.",
            "@@ -1 +0,0 @@\n-@@ a\n@@ -0,0 +1 @@\n+mode\n\\ No newline at end of file\n",
        ),
        "mode": ("Old mode 100644, new mode 100755.", ""),
    }
    assert str(folder) in server.operator.post("/api/undo/preview?workspace=gone").text


def test_changes_that_cannot_be_recorded_are_left_out_and_stop_an_undo_of_a_period(
    server, make_settings, home
):
    step = ran(server, "touch first")
    with closing(Tracker(make_settings(), lambda _: False, str)) as tracker:
        tracker.begin(Cause(stream=new_id(), kind="run", owner=new_id()))
    (home / "policy.toml").write_text("[")
    assert [each["id"] for each in server.operator.get("/api/review").json()["entries"]] == [step]
    assert "policy.toml" in server.operator.post("/api/undo/preview").text


def test_an_undo_does_only_what_it_showed_and_typing_does_not_start_it(page, server, workspace):
    notes, dialog = workspace / "notes", page.locator("dialog")
    ran(server, "echo theirs > notes")
    open_review(page, server)
    button(page, "Undo all…").dblclick()
    expect(button(dialog, "Undo")).to_be_enabled()
    button(dialog, "Undo").focus()
    page.keyboard.type(" \n\n")
    expect(dialog.locator(".proposal")).to_be_visible()
    notes.write_text("mine\n")
    page.keyboard.press("Alt+Enter")
    expect(dialog.locator(".undo")).to_contain_text("Nothing was undone")
    expect(dialog.locator(".undo")).to_contain_text("does not cover: notes")
    assert notes.read_text() == "mine\n"
    button(dialog, "Show what overwriting would do").click()
    button(dialog, "Overwrite and undo").click()
    page.locator(".moment", has_text="term-mcp undo").click()
    assert not notes.exists()
    undo(page, button(page, "Undo this step…"), ["bring back notes"])
    assert notes.read_text() == "mine\n"


def test_secrets_stay_out_and_only_the_operator_undoes(page, server, workspace, tmp_path):
    ran(server, "touch start")
    (workspace / ".env").write_text("PASSWORD=correct-horse-9\n")
    (workspace / "a.py").write_text(f"key = '{TOKEN}'\npw = 'correct-horse-9'\n{MARKUP}\n")
    (workspace / f"{TOKEN}.txt").write_text("named\n")
    (workspace / "b.bin").write_bytes(b"\0\1")
    (workspace / "c\udcff").write_bytes(b"one\r\ntwo\r\n")
    ran(server, "touch end")
    (workspace / ".env").write_text("")
    open_review(page, server, server.auth_token)
    expect(card(page, ".env")).to_contain_text("it is a secret file")
    expect(card(page, "b.bin")).to_contain_text("it is binary")
    expect(card(page, "a.py").locator(".added")).to_contain_text(["REDACTED", "REDACTED", MARKUP])
    expect(card(page, "c\\xff").locator(".added")).to_have_text(["one", "two"])
    expect(page.get_by_role("button", name="Undo")).to_have_count(0)
    outside = next(e for e in server.agent.get("/api/review").json()["entries"] if not e["who"])
    shown = server.operator.post("/api/undo/preview", params={"step": outside["id"], "force": 1})
    for text in (page.content(), server.agent.get("/api/changes").text, shown.text):
        assert "REDACTED" in text and TOKEN not in text and "correct-horse" not in text
    for path in ("/api/undo/preview", "/api/undo"):
        assert server.agent.post(path, json={"seen": ""}).status_code == 403
    (elsewhere := tmp_path / "elsewhere").mkdir()
    term_mcp("run", "touch theirs", WORKSPACE_ROOT=elsewhere)
    theirs = server.operator.get("/api/review?workspace=elsewhere").json()["entries"][0]["id"]
    assert server.agent.get(f"/api/changes?step={theirs}").status_code == 404
    assert server.agent.get("/api/changes", params={"workspace": elsewhere}).status_code == 400
    assert len(server.agent.get("/api/review").json()["workspaces"]) == 1


def test_a_session_alone_its_running_job_and_a_long_diff(page, server, workspace):
    ran(server, "touch other")
    with closing(Stdio()) as agent:
        session = agent.fields("run", command="seq 5000 > long && seq 900000 > huge")["session_id"]
        agent.fields("run", command="tail -f README.md", wait_seconds=0, timeout_seconds=200)
        open_review(page, server)
        expect(page.get_by_label("Running now")).to_contain_text("tail -f README.md")
        page.get_by_role("combobox", name="Session").select_option(session)
        expect(page.locator(".file-diff .path")).to_have_text(["huge", "long"])
        card(page, "huge").locator(".path").click()
        expect(card(page, "huge")).to_contain_text(re.compile(r"\+900,000.*term-mcp diff"))
        card(page, "long").locator(".path").click()
        expect(card(page, "long").locator(".added")).to_have_count(5000)
        page.locator(".moment", has_text="tail").click()
        expect(page.locator(".changes")).to_contain_text(re.compile("tail -f.*still running"))
    expect(page.get_by_label("Running now")).to_be_hidden()


def test_a_day_is_the_browser_s_day(browser, workspace):
    # These two are 26 hours apart, so they never share a date.
    here, there = "Pacific/Kiritimati", "Etc/GMT+12"
    with serving(TZ=there) as server, browser.new_context(timezone_id=here) as context:
        ran(server, "pwd")
        asked_s = server.agent.get("/api/review").json()["entries"][0]["at_ms"] / 1000
        open_review(page := context.new_page(), server)
        for zone, steps in ((there, "0 steps"), (here, "1 step")):
            day = datetime.fromtimestamp(asked_s, ZoneInfo(zone)).date()
            page.get_by_label("Day", exact=True).fill(str(day))
            expect(page.get_by_label("Steps").locator("header")).to_contain_text(steps)


@pytest.mark.parametrize("damage", ["a private body", "a removed first event"])
def test_a_damaged_step_takes_the_review_off_the_screen(page, server, home, damage):
    plan_id = ran(server, "touch absent")
    open_review(page, server)
    expect(card(page, "absent")).to_be_visible()
    edit(home, plan_id, EDITS[damage])
    expect(page.get_by_role("alert")).to_contain_text(["ledger verify"] * 2)
    expect(page.locator(".moment, .file-diff")).to_have_count(0)
