"""The page keeps the person's place, tells what is in force, and recovers, in Chromium."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.serving import serving
from tests.support import eventually, term_mcp
from tests.transport.console.test_consent import ask, open_queue
from tests.transport.console.test_page import button, expect_status, go_to, plan, run, sign_in
from tests.transport.console.test_review import ran
from tests.transport.mcp.harness import Stdio, approve, only_plan

pytestmark = pytest.mark.usefixtures("workspace")
FAILURES = {
    "lost": lambda route: route.abort(),
    "proxy": lambda route: route.fulfill(status=502),
    "cut": lambda route: route.fulfill(body="{"),
}


def go_on(route):
    route.fallback()


@pytest.fixture
def server(workspace):
    with serving(APPROVAL_MODE="confirm", RATE_LIMIT_PER_MINUTE=10**6) as server:
        yield server


def test_filters_and_page_outlast_a_reload_back_and_another_view(page, server):
    for number in range(53):
        ask(server, f"echo {number}" if number else "sudo ls")
    sign_in(page, server)
    go_to(page, "Ledger")
    rows, count, search = (
        page.locator(".entry code"),
        page.locator(".matches"),
        page.get_by_label("Search"),
    )
    expect(count).to_have_text("53 plans")
    search.press_sequentially("echo", delay=300)
    expect(page).to_have_url(re.compile("grep=echo"))
    expect(count).to_have_text("52 plans")
    page.get_by_role("combobox", name="Period").select_option("7 days")
    button(page, "Older").click()
    expect(rows).to_have_text(["echo 2", "echo 1"])
    rows.first.click()
    page.reload()
    expect(plan(page).locator(".command-text")).to_have_text("echo 2")
    page.keyboard.press("Escape")
    go_to(page, "Run")
    page.keyboard.press("3")
    expect(rows).to_have_text(["echo 2", "echo 1"])
    expect(page.get_by_role("combobox", name="Period")).to_have_value("7 days")
    page.get_by_label("Status").select_option("blocked")
    expect(count).to_have_text("0 plans")
    page.go_back()
    expect(page.locator(".pager")).to_contain_text("Page 2")
    expect(page.get_by_label("Status")).to_have_value("")
    for _ in range(6):
        page.go_back()
    expect(search).to_have_value("")
    expect(count).to_have_text("53 plans")


def test_the_fifth_request_keeps_the_place_and_one_that_ends_says_why(page, server):
    open_queue(page, server, *(f"touch {number}" for number in range(1, 7)))
    page.keyboard.type("jjjjj")
    fifth = page.locator(".request", has_text="touch 5")
    button(fifth, "Approve").click()
    expect(page.locator(".ended")).to_be_in_viewport()
    page.keyboard.press("j")
    expect(page.locator(".request", has_text="touch 6")).to_be_focused()
    with closing(Stdio(APPROVAL_MODE="confirm", APPROVAL_TIMEOUT=600)) as agent:
        plan_id = agent.fields("plan", command="touch old")["id"]
        page.locator(".request", has_text="touch old").focus()
        agent.fields("plan", command="touch new", plan_id=plan_id)
        expect(page.locator(".ended", has_text="touch old")).to_contain_text("revised")
    with closing(Stdio(APPROVAL_MODE="confirm", APPROVAL_TIMEOUT=6)) as agent:
        agent.fields("plan", command="touch late")
    expect(page.locator(".ended", has_text="touch late")).to_contain_text("expired")


def test_run_goes_on_wherever_it_is_approved_and_build_plan_does_not(page, server, workspace):
    # Both requests must have been on screen.
    page.set_viewport_size({"width": 1100, "height": 1400})
    sign_in(page, server)
    page.get_by_role("textbox", name="Command").fill("touch built")
    page.keyboard.press("Enter")
    expect(plan(page)).to_contain_text("touch built")
    run(page, "touch ran")
    page.reload()
    go_to(page, "Approvals")
    for command in ("touch built", "touch ran"):
        button(page.locator(".request", has_text=command), "Approve").click()
    only_plan("succeeded")
    assert (workspace / "ran").exists() and not (workspace / "built").exists()
    go_to(page, "Run")
    run(page, "false > failed")
    page.close()
    approve(only_plan("pending").request.approval_id)
    only_plan("failed")


def test_a_failed_request_is_made_again_and_leaves_no_wrong_rows(page, workspace):
    (workspace / "log").write_text("early\n")
    with serving(
        APPROVAL_MODE="trusted", RATE_LIMIT_PER_MINUTE=10**6, COMMAND_TIMEOUT=200
    ) as server:
        ask(server, "pwd")
        sign_in(page, server)
        run(page, "tail -f log")
        output = plan(page).get_by_label("stdout")
        expect(output).to_have_text("early")
        failures = []
        page.route("**/api/plans/*", lambda route: (failures or [go_on]).pop()(route))
        for word, failure in FAILURES.items():
            failures.append(failure)
            eventually(lambda: page.wait_for_timeout(50) or not failures)
            with (workspace / "log").open("a") as log:
                print(word, file=log)
            expect(output).to_contain_text(word)
        go_to(page, "Ledger")
        rows = page.locator(".entry code")
        expect(rows).to_have_count(2)
        page.route("**/api/**", lambda route: route.abort())
        page.get_by_label("Search").fill("pwd")
        expect(page.get_by_label("Timeline").get_by_role("alert")).to_be_visible()
        expect(rows).to_have_count(0)
        page.unroute("**/api/**")
        expect(rows).to_have_text(["pwd"])


def test_what_is_in_force_shows_when_folded_paused_or_queued(page, workspace):
    with serving(APPROVAL_MODE="trusted", MAX_PROCESSES=1) as server:
        sign_in(page, server)
        heading = page.locator(".command summary")
        heading.click()
        page.get_by_label("Folder").fill("src")
        page.get_by_label("Timeout in seconds").fill("200")
        heading.click(position={"x": 5, "y": 5})
        expect(heading.locator(".badge:visible")).to_have_text(["in src", "up to 200 s"])
        run(page, "tail -f app.py")
        button(page, "Pause").click()
        expect_status(page, "paused")
        expect(plan(page)).to_contain_text(re.compile(r"stopped at \d\d:\d\d:\d\d.*paused time"))
        run(page, "pwd")
        expect_status(page, "queued")
        expect(plan(page)).to_contain_text("Waiting for a slot")
        go_to(page, "Ledger")
        expect(page.locator(".entry .badge")).to_have_text(["queued", "paused"])


def test_a_search_takes_names_as_the_page_shows_them(page, workspace, tmp_path):
    for folder in ("one/Shop", "one/api", "two/api"):
        (tmp_path / folder).mkdir(parents=True)
        term_mcp("run", f"echo {folder}", WORKSPACE_ROOT=tmp_path / folder)
    with serving(APPROVAL_MODE="trusted") as server:
        for command in ("echo Rename Été", "tee src/app.py 'src/[id].tsx'", "touch myapp.py"):
            ran(server, command)
        sign_in(page, server)
        rows = page.locator(".entry code")
        for typed, found in (
            ("grep=rename+été", "echo Rename"),
            ("workspace=shop", "echo one/Shop"),
            ("path=app.py", "tee src/app.py"),
            ("workspace=two/api", "echo two/api"),
            ("path=[id].tsx", "tee src/app.py"),
        ):
            page.goto(f"{server.url}/#ledger?{typed}")
            expect(rows).to_have_text([re.compile(found)])
        page.get_by_label("Workspace").fill("api")
        expect(page.get_by_role("alert")).to_contain_text(re.compile("one/api, .*two/api"))


def test_grants_and_agents_can_be_told_apart_and_an_expired_grant_goes(page, server, workspace):
    (workspace / "docs").mkdir()
    with closing(Stdio()) as one, closing(Stdio()) as other:
        asked = [
            agent.fields("plan", command="sleep 15", cwd=folder)
            for agent, folder in ((one, "."), (one, "src"), (other, "docs"))
        ]
    sign_in(page, server)
    go_to(page, "Approvals")
    sessions = [f"session {fields['session_id'][:8]}" for fields in asked]
    assert sessions[0] != sessions[2]
    expect(page.locator(".request .session")).to_have_text(sessions)
    # Otherwise the answered requests go soon after the grant expires, and Revoke moves mid-click.
    page.locator(".request").first.hover()
    for fields, period in zip(asked, ("1h", "1h", "6s"), strict=True):
        body = {"approval_id": fields["approval_id"], "remember": period}
        server.operator.post(f"/api/plans/{fields['id']}/approve", json=body).raise_for_status()
    grants = page.locator(".grants li")
    expect(grants).to_contain_text([f"{workspace},", f"{workspace}/src,", f"{workspace}/docs,"])
    expect(grants).to_contain_text(sessions)
    expect(button(page, "Revoke")).to_have_count(2)
    button(page, "Revoke").first.click()
    expect(button(page, "Revoke")).to_have_count(1)
    with closing(Stdio()) as agent:
        again = agent.fields("plan", command="sleep 15")
    term_mcp("approve", again["approval_id"], "--remember", "1h").check_returncode()
    expect(button(page, "Revoke")).to_have_count(2)
