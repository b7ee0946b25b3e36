"""Prefixes, diffs and previews on a request's card, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.serving import serving
from tests.transport.console.test_consent import ask, open_queue
from tests.transport.console.test_page import button, confirm


@pytest.fixture
def server(workspace):
    with serving(APPROVAL_MODE="confirm", RATE_LIMIT_PER_MINUTE=10**6) as server:
        yield server


def test_a_person_previews_a_request_and_remembers_its_prefix(page, server, workspace):
    page.set_viewport_size({"width": 1200, "height": 1100})
    heredoc = "cat > README.md <<'E'\n# Sample\n<b>bye</b>\nE\n"
    (plan_id,) = open_queue(page, server, heredoc + "sed -i s/hello/hi/ src/app.py; echo '<i>ok'")
    expect(page.locator(".review .added")).to_have_text("+<b>bye</b>")
    approval = {"approval_id": page.locator(".request").get_attribute("data-id")}
    assert server.agent.post(f"/api/plans/{plan_id}/preview", json=approval).status_code == 403

    button(page, "Preview").click()
    preview = page.get_by_role("region", name="Preview")
    expect(preview).to_contain_text("the real run may differ", timeout=60_000)
    expect(preview.locator(".added")).to_have_text(["<b>bye</b>", "    return 'hi'"])
    expect(preview.locator(".stdout")).to_have_text("<i>ok\n")
    assert "hello" in (workspace / "README.md").read_text()
    assert "return 'hi'" not in server.agent.get(f"/api/plans/{plan_id}").text

    page.locator(".request").focus()
    confirm(page, "Remember prefix", "p")
    expect(page.locator(".grants")).to_contain_text("sed -i …")
    later = ask(server, "sed -i s/a/b/ README.md")
    assert server.agent.get(f"/api/plans/{later}").json()["status"] == "approved"
