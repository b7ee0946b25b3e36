"""The console as a person uses it, in Chromium."""

import json
import subprocess

import pytest
from playwright.sync_api import expect

from tests.serving import serving
from tests.support import TERM_MCP, term_mcp
from tests.transport.deepseek import KEEP_ALIVE, answer, deepseek

MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script><b id="live">bold</b>'


def sign_in(page, server, token=None):
    page.goto(server.url)
    page.get_by_label("Token").fill(token or server.operator_token)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Guided demos")).to_be_visible()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def plan(page):
    return page.get_by_role("article", name="Plan")


def expect_status(page, status):
    expect(plan(page).locator(".badge")).to_have_text(status)


def run(page, command):
    page.get_by_role("textbox", name="Command").fill(command)
    page.keyboard.press("Control+Enter")
    expect(plan(page).locator(".command-text")).to_have_text(command)


def confirm(page, name, key):
    """Presses a deliberate button by the keyboard."""
    expect(button(page, name)).to_be_enabled()
    page.keyboard.press(key)
    expect(page.locator(".proposal")).to_contain_text(name)
    page.keyboard.press("Alt+Enter")


def go_to(page, view):
    tab = page.get_by_role("navigation").get_by_text(view)
    tab.click()
    expect(tab).to_have_attribute("aria-current", "page")


def save(page, name, folder):
    with page.expect_download() as started:
        button(page, name).click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path


def test_the_first_minute(page, workspace):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    with serving() as server:
        page.goto(server.url)
        page.get_by_label("Token").fill("x" * 43)
        button(page, "Open the console").click()
        expect(page.get_by_role("alert")).to_contain_text("not one of this server's tokens")
        sign_in(page, server, next(row for row in server.banner.split("\n") if "Operator" in row))
        terms = page.get_by_label("Settings in force")
        expect(terms).to_contain_text("ModeinspectNetworkoffSandbox")
        expect(terms).to_contain_text(str(workspace))
        expect(button(page, "Advisor")).to_have_count(0)
        page.get_by_text("Inspect workspace").click()
        button(page, "Build plan").click()
        expect_status(page, "planned")
        expect(plan(page).locator(".command-text")).to_have_text("pwd")
        button(page, "Execute").click()
        expect_status(page, "succeeded")
        expect(plan(page)).to_contain_text("Exit code 0")
        expect(plan(page).get_by_label("stdout")).to_have_text(str(workspace))
        page.reload()
        signature = json.loads(term_mcp("export").stdout)["signature"]
        expect(plan(page).locator(".signature")).to_have_text(signature)
    assert all(url.startswith(server.url) and server.operator_token not in url for url in urls)


def test_approve_pause_resume_and_cancel_by_keyboard(page, workspace):
    with serving(COMMAND_TIMEOUT=600) as server:
        sign_in(page, server)
        page.keyboard.press("/")
        page.keyboard.type("sleep 500\n")
        expect(page).to_have_title("(1) term-mcp")
        expect(button(page, "Approve")).to_be_enabled()
        # Typing on must not answer the request.
        expect(page.get_by_role("textbox", name="Command")).to_be_focused()
        page.keyboard.press("Escape")
        for name, key, status in (
            ("Approve", "a", "approved"),
            ("Execute", "e", "running"),
            ("Pause", "p", "paused"),
            ("Resume", "p", "running"),
            ("Cancel", "x", "cancelled"),
        ):
            confirm(page, name, key)
            expect_status(page, status)
        expect(page).to_have_title("term-mcp")
    assert json.loads(term_mcp("export").stdout)["status"] == "cancelled"


def test_output_shows_while_it_runs_and_changed_files_after(page, workspace):
    (workspace / "wait.sh").write_text("echo early\nuntil [ -e go ]; do sleep 0.1; done\nrm go")
    with serving(APPROVAL_MODE="confirm", COMMAND_TIMEOUT=600) as server:
        sign_in(page, server)
        run(page, "sh wait.sh && touch made.txt")
        button(page, "Approve").click()
        expect(plan(page).get_by_label("stdout")).to_have_text("early")
        expect_status(page, "running")
        (workspace / "go").touch()
        expect(plan(page).locator(".files")).to_have_text("Createdmade.txt")


def test_answer_a_stdio_agent_in_another_workspace(page, workspace, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = ["env", "APPROVAL_MODE=confirm", f"WORKSPACE_ROOT={elsewhere}", TERM_MCP, "stdio"]
    with serving() as server, subprocess.Popen(command, **pipes) as agent:

        def send(method, **params):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            print(json.dumps(message), file=agent.stdin)

        def result():
            return json.loads(agent.stdout.readline())["result"]

        client = {"name": "test-agent", "version": "1"}
        send("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        result()
        sign_in(page, server)
        page.keyboard.press("2")
        expect(page.get_by_text("Nothing is waiting")).to_be_visible()
        send("tools/call", name="terminal_run", arguments={"command": "touch a", "intent": "Try"})
        for text in ("test-agent", "Try", "touch a", str(elsewhere), "high risk"):
            expect(page.locator(".request")).to_contain_text(text)
        # A key answers only the request that has the focus.
        expect(button(page, "Approve")).to_be_enabled()
        page.keyboard.type("dj")
        confirm(page, "Approve", "a")
        assert result()["structuredContent"]["status"] == "succeeded"
        send("tools/call", name="terminal_run", arguments={"command": "rm a"})
        request = page.locator(".request", has_text="rm a")
        # Under the pointer the answered request stays, so this one does not move as it is clicked.
        request.hover()
        request.get_by_label("Reason for denying").fill("Keep it")
        button(request, "Deny").click()
        assert "Keep it" in result()["content"][0]["text"]
    assert (elsewhere / "a").exists()


def test_filter_export_and_check_a_receipt(page, workspace, tmp_path):
    with serving() as server:
        sign_in(page, server)
        go_to(page, "Ledger")
        expect(page.get_by_text("Nothing is recorded yet")).to_be_visible()
        for command in ("echo private-word", "ls", "sudo ls"):
            server.agent.post("/api/plans", json={"command": command, "start": True})
        rows = page.locator(".entry")
        expect(rows.locator(".badge")).to_have_text(["blocked", "succeeded", "succeeded"])
        expect(page.locator(".legend")).to_have_text("3 plans2 succeeded1 refused")
        expect(page.locator(".verdict")).to_contain_text("Verified")
        page.get_by_label("Search").fill("(")
        expect(page.get_by_role("alert")).to_contain_text("not a regular expression")
        page.get_by_label("Search").fill("private")
        expect(rows).to_have_count(1)
        rows.click()
        receipt = save(page, "Receipt", tmp_path)
        shared = [save(page, "Share-safe receipt", tmp_path)]
        bundles = [save(page, "Bundle", tmp_path)]
        button(page, "Export").click()
        shared.append(save(page, "Share-safe bundle", tmp_path))
        bundles.append(save(page, "Full bundle", tmp_path))
        page.keyboard.press("Escape")
        button(page, "Check a receipt").click()
        forged = receipt.read_text().replace('"exit_code":0', '"exit_code":1')
        page.get_by_role("textbox", name="Receipt").fill(receipt.read_text() + forged)
        button(page, "Check").click()
        expect(page.locator("dialog .notice")).to_contain_text(["Valid", "does not match"])
    assert term_mcp("receipt", "validate", shared[0]).returncode == 0
    assert all(term_mcp("verify", path).returncode == 0 for path in (*bundles, shared[1]))
    assert all("private-word" in path.read_text() for path in (receipt, *bundles))
    assert not any("private-word" in path.read_text() for path in shared)
    assert "sudo" not in bundles[1].read_text()


def test_walk_the_timeline_by_keyboard_and_by_the_chart(page, workspace):
    with serving() as server:
        for number in range(51):
            server.agent.post("/api/plans", json={"command": f"echo {number}"})
        sign_in(page, server)
        page.keyboard.press("3")
        expect(page.locator(".entry")).to_have_count(50)
        for key in ("j", "Enter"):
            page.keyboard.press(key)
        expect(plan(page).locator(".command-text")).to_have_text("echo 50")
        page.keyboard.press("j")
        expect(page.locator(".entry[aria-current] code")).to_have_text("echo 49")
        page.keyboard.press("]")
        expect(page.locator(".entry code")).to_have_text(["echo 0"])
        page.locator(".column:enabled").last.click()
        expect(page.get_by_label("Since")).not_to_be_empty()
        expect(page.locator(".entry code").first).to_have_text("echo 50")


def test_markup_stays_inert_and_advice_only_fills_the_box(page, workspace):
    reply = [KEEP_ALIVE, *answer(MARKUP, "\n```sh\ntouch ", "made\n```\n")]
    with (
        deepseek(reply, 402) as mock,
        serving(APPROVAL_MODE="confirm", **mock.variables) as server,
    ):
        server.agent.post("/api/plans", json={"command": f"touch '{MARKUP}'", "intent": MARKUP})
        sign_in(page, server)
        run(page, f"echo '{MARKUP}'")
        expect(plan(page).get_by_label("stdout")).to_have_text(MARKUP)
        button(page, "Attach to the advisor").click()
        page.keyboard.type("Explain\n")
        expect(page.locator(".said p").first).to_have_text(MARKUP)
        button(page, "Copy to the command box").click()
        expect(page.get_by_role("textbox", name="Command")).to_have_value("touch made")
        # Ask does nothing until the answer before has ended.
        expect(button(page, "Stop")).to_be_hidden()
        page.get_by_label("Question").fill("More")
        button(page, "Ask").click()
        expect(page.get_by_role("alert")).to_contain_text("balance")
        expect(page.get_by_label("Question")).to_have_value("More")
        go_to(page, "Approvals")
        expect(page.locator('.request [data-label="Intent"]')).to_have_text(MARKUP)
        go_to(page, "Ledger")
        expect(page.locator(".entry code")).to_have_text([f"echo '{MARKUP}'", f"touch '{MARKUP}'"])
        expect(page.locator("#live, .columns img, .columns script")).to_have_count(0)
    assert mock.requests[0]["messages"][1]["content"].startswith("Explain\n\nAttached:\n$ echo")
    assert [said["role"] for said in mock.requests[1]["messages"]][2:] == ["assistant", "user"]
    assert not (workspace / "made").exists()


def test_the_page_reconnects_and_asks_again_for_a_token_that_has_lapsed(page, workspace):
    token = "o" * 32
    with serving(OPERATOR_TOKEN=token) as first:
        sign_in(page, first)
        first.stop()
        expect(page.get_by_text("Reconnecting")).to_be_visible()
    with serving(port=first.port, OPERATOR_TOKEN=token, APPROVAL_MODE="trusted"):
        expect(page.get_by_label("Settings in force")).to_contain_text("trusted")
    with serving(port=first.port):
        expect(page.get_by_role("alert")).to_contain_text("no longer takes")


@pytest.mark.parametrize("role", ["operator", "agent"])
def test_every_view_fits_a_phone(page, workspace, role):
    page.set_viewport_size({"width": 360, "height": 700})
    with serving() as server:
        sign_in(page, server, server.operator_token if role == "operator" else server.auth_token)
        run(page, f"sleep 15; echo {'wide' * 60}")
        parts = {
            "Run": ".answer, .notice",
            "Approvals": "dl",
            "Ledger": ".entry",
            "Review": ".moment",
        }
        for view, part in parts.items():
            go_to(page, view)
            expect(page.locator(".view:visible").locator(part).first).to_be_visible()
            assert page.locator("main").evaluate("node => node.scrollWidth") <= 360
            assert button(page, "Approve").count() == (
                role == "operator" and view in ("Run", "Approvals")
            )


def test_typed_times_select_the_hours_that_the_rows_show(browser, workspace):
    zone = "Asia/Calcutta"
    with serving(TZ="UTC") as server, browser.new_context(timezone_id=zone) as context:
        server.agent.post("/api/plans", json={"command": "pwd"})
        sign_in(page := context.new_page(), server)
        go_to(page, "Ledger")
        shown = page.locator(".entry time").evaluate(
            "node => new Date(node.dateTime).toLocaleString('sv')"
        )
        page.get_by_text("More filters").click()
        page.get_by_label("Until").fill(shown)
        expect(page.get_by_text("No plan matches")).to_be_visible()
        page.get_by_label("Since").fill(shown)
        page.get_by_label("Until").fill(f"{shown}.999999")
        expect(page.locator(".entry")).to_have_count(1)
