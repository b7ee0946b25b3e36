"""The console's main paths, in Firefox."""

import shutil

from tests.ledger.sandbox.harness import lacking
from tests.serving import serving
from tests.support import eventually
from tests.transport.console.firefox import ALT, CONTROL, ENTER, ESCAPE, firefox
from tests.transport.mcp.harness import stories

_NOTE_FAULTS = """
window.faults = [];
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"]) {
  addEventListener(type, (event) => faults.push(`${type}: ${event.message ?? event.reason}`));
}
"""


def test_run_approve_deny_search_review_and_undo(workspace, tmp_path):
    program = shutil.which("firefox-esr") or lacking("firefox-esr on PATH")
    with serving(APPROVAL_MODE="confirm") as server, firefox(program, tmp_path / "profile") as page:
        page.command("Navigate", url=server.url)
        page.evaluate(_NOTE_FAULTS)
        page.find("input:focus")
        page.press(*server.operator_token, ENTER)
        page.click("textarea")
        page.press(*"echo bye >> README.md", CONTROL + ENTER)
        page.click(".plan button", "Approve")
        page.find(".plan .signature")

        server.agent.post("/api/plans", json={"command": "rm README.md"})
        page.press(ESCAPE, "2")
        approve = page.find(".request button", "Approve")
        # Firefox clicks a button when Space is released, even if its press was cancelled.
        page.command("ElementSendKeys", id=approve, text=f" {ENTER}")
        page.press(*"dnot that", ALT + ENTER)
        page.find(".ended", "Denied")

        page.press(ESCAPE, "3")
        page.find(".verdict", "Verified")
        page.press(*"/BYE")
        eventually(lambda: page.evaluate("return location.hash") == "#ledger?grep=BYE")
        assert page.evaluate("return faults") == []
        page.command("Refresh")
        page.evaluate(_NOTE_FAULTS)
        page.find(".matches", "1 plan")

        page.press("4")
        page.find(".file-diff .added", "bye")
        page.click("button", "Undo all")
        page.click("dialog button", "Undo")
        page.find(".changes", "No net change")
        assert page.evaluate("return faults") == []
    assert [story.plan.status for story in stories()] == ["succeeded", "denied", "succeeded"]
    assert (workspace / "README.md").read_text() == "# Sample\nhello\n"
