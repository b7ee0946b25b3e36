"""What the console shows of a ledger that was edited behind its back."""

import json
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from ledger.format.codec import event_hash
from ledger.store.home import Home
from tests.serving import serving
from tests.support import eventually, term_mcp
from tests.transport.console.test_api import submit, until
from tests.transport.console.test_page import button, expect_status, plan, sign_in

pytestmark = pytest.mark.usefixtures("workspace")
FORGE = (
    """UPDATE events SET public = replace(public, '"failed"', '"succeeded"') WHERE idx = :last"""
)
EDITS = {
    "a public body": FORGE,
    "a public body and its hash": FORGE + "; UPDATE events SET hash = "
    "event_hash((SELECT hash FROM events WHERE idx = :last - 1), CAST(public AS BLOB)) "
    "WHERE idx = :last",
    "an unreadable body": "UPDATE events SET public = '{' WHERE idx = :last",
    "a private body": "UPDATE events SET private = replace(private, 'absent', 'other') "
    "WHERE idx = :first + 1",
    "a removed private body": "UPDATE events SET private = NULL WHERE idx = :first + 1",
    "the output": "UPDATE outputs SET stderr = x'00' WHERE idx = :last",
    "a removed output": "DELETE FROM outputs WHERE idx = :last",
    "a removed first event": "DELETE FROM events WHERE idx = :first",
    "a removed middle event": "DELETE FROM events WHERE idx = :first + 2",
    "a removed last event": "DELETE FROM events WHERE idx = :last",
    "a moved event": "UPDATE events SET stream = 'elsewhere' WHERE idx = :last",
}


def edit(home, plan_id, script):
    with closing(sqlite3.connect(Home(home).database)) as db, db:
        db.create_function("event_hash", 2, event_hash)
        for trigger in ("events_never_change", "events_never_leave"):
            db.execute(f"DROP TRIGGER IF EXISTS {trigger}")
        ends = "SELECT min(idx), max(idx) FROM events WHERE stream = ?"
        first, last = db.execute(ends, (plan_id,)).fetchone()
        for statement in script.split("; "):
            assert db.execute(statement, {"first": first, "last": last}).rowcount == 1


def assert_marked(server, plan_id):
    get = server.operator.get
    for path in (f"/api/plans/{plan_id}", f"/api/plans/{plan_id}/receipt"):
        assert get(path).json()["error"]["data"]["code"] == "ledger_damaged"
    rows = {row["id"]: row for row in get("/api/plans").json()["plans"]}
    assert rows[plan_id]["status"] == "damaged" and "ledger verify" in rows[plan_id]["damage"]
    assert "(erased)" not in json.dumps(rows) and "pwd" in json.dumps(rows)
    assert get("/api/approvals").is_success
    server.operator.post("/api/verification")
    state = eventually(lambda: not (now := get("/api/verification").json())["running"] and now)
    assert state["result"]["error"]


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_plan_is_marked_and_gets_no_receipt(home, name):
    with serving() as server, server.operator.stream("GET", "/api/feed"):
        plan_id = until(server.agent, submit(server.agent, "ls absent", start=True), "failed")["id"]
        until(server.agent, submit(server.agent, "pwd", start=True), "succeeded")
        server.operator.get("/api/plans")
        edit(home, plan_id, EDITS[name])
        assert_marked(server, plan_id)
        Home(home).projections.unlink()
        assert_marked(server, plan_id)
        assert server.process.poll() is None and "Traceback" not in server.log()


def test_a_server_that_starts_on_a_damaged_ledger_shows_it_and_runs_nothing(home):
    term_mcp("run", "pwd")
    plan_id = json.loads(term_mcp("run", "--json", "ls absent").stdout)["plan_id"]
    edit(home, plan_id, EDITS["a removed last event"])
    with serving() as server:
        assert "nothing runs" in server.banner
        assert_marked(server, plan_id)
        assert server.operator.post("/api/plans", json={"command": "pwd"}).status_code == 503
        assert server.operator.get("/api/server").is_success


def test_an_open_page_loses_its_green_marks(page, home):
    plan_id = json.loads(term_mcp("run", "--json", "ls absent").stdout)["plan_id"]
    with serving() as server:
        sign_in(page, server)
        page.goto(f"{server.url}/#ledger/{plan_id}")
        expect(page.locator(".verdict .good")).to_have_text("Verified")
        expect(button(page, "Receipt")).to_be_visible()
        edit(home, plan_id, FORGE)
        for _ in range(2):
            expect(page.locator(".verdict")).to_contain_text("Verification failed")
            expect(page.locator(".entry .badge")).to_have_text("damaged")
            expect_status(page, "damaged")
            expect(plan(page).get_by_role("alert")).to_contain_text("not the one that was signed")
            expect(page.locator(".ledger :is(.badge, .step).good, .signature")).to_have_count(0)
            page.reload()
