"""The HTML report beside the console: they say the same, and the report prints whole."""

import json

from playwright.sync_api import expect

from tests.ledger.network.world import running_world
from tests.ledger.sandbox.harness import lacking
from tests.serving import serving
from tests.support import TERM_MCP, term_mcp
from tests.transport.console.test_consent import ask
from tests.transport.console.test_page import go_to, sign_in
from tests.transport.console.test_review import host_edit, open_review
from tests.transport.mcp.harness import only_plan


def report(*options):
    done = term_mcp("export", "--format", "html", *options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_counts_as_the_console_does_and_prints_each_story(page, workspace):
    with serving(APPROVAL_MODE="confirm", APPROVAL_TIMEOUT=2) as server:
        sign_in(page, server)
        go_to(page, "Ledger")
        ask(server, "sudo ls")
        server.agent.post(f"/api/plans/{ask(server, 'pwd')}/cancel")
        ask(server, "touch late")
        only_plan("expired")
        expect(page.locator(".legend")).to_have_text("3 plans1 failed or stopped2 refused")
    page.goto("about:blank")
    page.set_content(report())
    expect(page.locator(".figures")).to_contain_text("3Plans0Succeeded1Failed or stopped2Refused")
    stories = page.locator("ol:visible")
    expect(stories).to_have_count(0)
    page.locator("summary").last.click()
    expect(stories).to_contain_text(["sudo ls"])
    page.emulate_media(media="print")
    expect(stories).to_have_count(3)


def test_both_list_the_hosts_and_the_source_files(page, workspace, tmp_path, monkeypatch):
    (tmp_path / "world").mkdir()
    (policy := tmp_path / "policy.toml").write_text('allowed_hosts = ["listed.test"]\n')
    variables = {"ALLOW_NETWORK": "listed", "POLICY_FILE": policy, "HOME": tmp_path / "world"}
    for name, value in {**variables, "APPROVAL_MODE": "trusted", "http_proxy": ""}.items():
        monkeypatch.setenv(name, str(value))
    command = (
        "curl -s other.test; curl -s listed.test/hello > got; git add got; "
        "mkdir -p node_modules/a; touch node_modules/a/1 node_modules/2"
    )
    try:
        with running_world(tmp_path / "world") as world:
            assert (
                json.loads(world.run(TERM_MCP, "run", "--json", command).stdout)["exit_code"] == 0
            )
    except OSError as error:
        lacking(error)
    host_edit(workspace / "got", "edited\n")
    with serving(ALLOW_NETWORK="false") as server:
        open_review(page, server)
        expect(page.locator(".host")).to_contain_text(["listed.test:80↑", "other.test:80refused"])
        expect(page.locator(".changes")).to_contain_text("2 changed in node_modules/")
        page.locator(".host").last.click()
        expect(page.locator(".entry")).to_contain_text("curl -s other.test")
    page.goto("about:blank")
    page.set_content(report())
    rows = [row.split() for row in page.locator("tbody tr").all_inner_texts()]
    assert rows[0] == ["got", str(workspace), "1", "1"]
    assert {row[0] for row in rows[1:3]} == {".git/", "node_modules/"}
    assert [row[:3] for row in rows[3:5]] == [
        ["listed.test:80", "1", "1"],
        ["other.test:80", "1", "1"],
    ]
    expect(page.locator(".figures")).to_contain_text("2File changes")
    shared = report("--share-safe")
    assert "1 run connected" in shared and ".test" not in shared and "node_modules" not in shared
