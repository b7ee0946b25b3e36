import asyncio
import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from rich.console import Console

from cli.terminal import approval_watch
from ledger.engine.engine import open_engine
from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.store.home import FileLock, Home
from ledger.store.reader import Reader
from tests.cli.terminal import terminal
from tests.ledger.samples import AGENT
from tests.support import eventually, term_mcp


@pytest.fixture
def ask(make_settings):
    """Leave a request in the queue, as an agent's server would. Returns its plan."""
    session = Session.mint()

    def submit(command, revise=None, timeout=900, sandbox="off", **details):
        async def main():
            settings = make_settings(
                APPROVAL_MODE="confirm", APPROVAL_TIMEOUT=timeout, SANDBOX=sandbox
            )
            async with open_engine(settings) as engine:
                request = Request(command=command, **details)
                return (
                    await engine.submit(request, AGENT, session, start=False, revise=revise)
                ).plan

        return asyncio.run(main())

    return submit


@pytest.fixture
def story(home):
    return lambda plan: Reader.open(home).story(plan.id)


def test_an_empty_queue_needs_no_ledger(home):
    assert term_mcp("approvals", "--json").stdout == "[]\n"
    assert term_mcp("approve", "abc").returncode == 2
    assert not home.exists()


def test_the_queue_spells_out_what_could_hide(ask):
    ask("echo 'safe\r\x1b[2K\u202e' > f", intent="tidy\nRisk low", stdin="a\x08b")
    listing = term_mcp("approvals").stdout
    for text in ("safe\\r\\e[2K\\u202e", "tidy\\nRisk low", "a\\x08b", "high (write)", "600 s"):
        assert text in listing
    assert listing.replace("\n", "").isprintable()


def test_an_ascii_terminal_gets_escapes(ask):
    ask("touch café")
    assert "touch caf\\xe9" in term_mcp("approvals", PYTHONIOENCODING="ascii").stdout


def test_a_revision_shows_what_changed_and_voids_the_old_id(ask, story):
    first = ask("touch a")
    second = ask("touch b", revise=first.id, cwd="src")
    (request,) = json.loads(term_mcp("approvals", "--json").stdout)
    assert request["changes"][:3] == ["command changed:", "- touch a", "+ touch b"]
    old = term_mcp("approve", first.request.approval_id)
    assert old.returncode == 1 and "revised" in old.stderr
    by_plan = term_mcp("approve", first.id)
    assert by_plan.returncode == 2 and "plan's id" in by_plan.stderr
    assert "TERM_MCP_HOME" not in by_plan.stderr
    assert story(second).plan.status == "pending"


def test_listing_records_an_overdue_request_as_expired(ask, story):
    plan = ask("touch a", timeout=0.001)
    assert term_mcp("approvals", "--json").stdout == "[]\n"
    assert story(plan).plan.status == "expired"


def test_remember_and_revoke(ask):
    approval_id = ask("touch a").request.approval_id
    for duration in ("soon", "9999999d"):
        assert term_mcp("approve", approval_id, "--remember", duration).returncode == 2
    assert term_mcp("approve", approval_id, "--remember", "1h").returncode == 0
    (grant,) = json.loads(term_mcp("grants", "--json").stdout)
    assert grant["command"] == "touch a" and "touch a" in term_mcp("grants").stdout
    assert ask("touch a").approval.grant_id == grant["grant_id"]
    assert term_mcp("revoke", grant["grant_id"][:8]).returncode == 0
    assert term_mcp("grants", "--json").stdout == "[]\n"
    assert ask("touch a").status == "pending"
    assert term_mcp("ledger", "verify").returncode == 0


def test_watch_needs_a_terminal():
    result = term_mcp("approvals", "--watch")
    assert result.returncode == 2 and "terminal" in result.stderr


def test_a_stage_shows_the_file_behind_a_link(ask, workspace):
    (workspace / "link").symlink_to("src/app.py")
    ask("echo x > link; echo y > ./plain")
    listing = term_mcp("approvals").stdout
    assert f"reaches {workspace}/src/app.py" in listing and listing.count("reaches") == 1


def test_a_glob_looks_different_from_a_name(ask):
    ask("rm *.log; rm '*.log'")
    listing = term_mcp("approvals").stdout
    assert "1. rm *.log  [" in listing and "2. rm '*.log'  [" in listing


def has_waiter(lock_file):
    return re.search(rf"-> FLOCK .*:{lock_file.stat().st_ino} ", Path("/proc/locks").read_text())


def test_watch_answers_with_a_letter_and_enter(ask, story, home):
    with terminal("approvals", "--watch") as screen:
        screen.shows("Nothing waits")
        first, second = ask("touch '[bold]a\x1b'", intent="Start the notes"), ask("touch b")
        assert "Start the notes" in screen.shows("1 of 2")
        screen.shows("[bold]a\\e")
        # The lock holds the first answer up, so that the second pair comes after the first was
        # taken, and before the next request could have been read.
        with closing(FileLock(Home(home).lock)) as lock, lock:
            screen.answer("y")
            eventually(lambda: has_waiter(Home(home).lock))
            screen.press("y", "Enter")
        screen.shows("1 of 1")
        screen.answer("m")
        screen.shows("Reason")
        screen.press("try yarn", "Enter")
        screen.shows(f"Denied {second.request.approval_id[:8]}: touch b")
        screen.press("q")
        screen.shows("exit=0")
    assert (story(first).plan.status, story(first).plan.approval.channel) == ("approved", "cli")
    assert story(second).private(story(second).plan.end).reason == "try yarn"


def test_watch_takes_no_text_or_paste_for_an_answer(ask, story):
    plan = ask("touch a")
    with terminal("approvals", "--watch") as screen:
        screen.shows("1 of 1")
        screen.paste("y\n")
        screen.answer("y", "a", "r", "n", "Enter", "y", "Enter", "r", "Enter", "b", "y")
        screen.answer("y", "Enter", "ls")
        screen.press("marker")
        screen.shows("Not an answer (Esc clears it): marker")
    assert story(plan).plan.status == "pending"


def test_watch_does_not_put_another_request_under_the_cursor(ask, story):
    first = ask("touch a")
    with terminal("approvals", "--watch") as screen:
        screen.shows("1 of 1")
        second = ask("rm README.md", revise=first.id)
        assert "rm README.md" not in screen.shows("No longer waiting")
        screen.answer("y")
        screen.shows("Nothing was done")
        assert story(second).plan.status == "pending"
        screen.press("Tab")
        screen.shows("rm README.md")


def test_watch_goes_on_from_a_request_that_ended_elsewhere(ask, story, monkeypatch):
    def state(*plans):
        view.set_queue(list(map(story, plans)))
        return view.frame().renderables[1].plain

    view = approval_watch.QueueView(Console(width=100, height=30))
    monkeypatch.setattr(approval_watch, "_LINGER_S", 3600)
    state(ask("touch a"))
    second = ask("touch b")
    assert "No longer waiting" in state(second)
    monkeypatch.setattr(approval_watch, "_LINGER_S", -1)
    assert second.request.approval_id[:8] in state(second)
    assert "No longer waiting" in state(ask("touch c", revise=second.id))


def test_watch_approves_nothing_that_was_not_on_the_screen(ask, story):
    plan = ask("touch a" + "\n" * 60 + "rm README.md")
    with terminal("approvals", "--watch") as screen:
        screen.shows("more lines below")
        screen.press(*["Space"] * 9)
        screen.answer("y")
        screen.shows("You have not seen all of it")
        assert story(plan).plan.status == "pending"
        eventually(lambda: screen.press("Space") or "more lines" not in screen.shows("waiting"))
        screen.answer("y")
        screen.shows("Approved")


def test_a_prefix_is_spelled_out_listed_and_revoked(ask):
    approval_id = ask("python -m pytest -q").request.approval_id
    assert "needs a time" in term_mcp("approve", approval_id, "--prefix", "pytest").stderr
    approved = term_mcp("approve", approval_id, "--remember", "1h", "--prefix", "python")
    assert "begins `python`" in approved.stderr and "any code at all" in approved.stderr
    assert ask("python -c 1").status == "approved"
    grant_id, listed = term_mcp("grants").stdout.split("\n")[0].split("  ")
    assert listed == "python …" and term_mcp("revoke", grant_id).returncode == 0
    assert ask("python -c 1").status == "pending"


def test_watch_previews_and_remembers_a_prefix(ask, workspace):
    plan = ask("sed -i s/hello/goodbye/ README.md", sandbox="auto")
    with terminal("approvals", "--watch") as screen:
        screen.shows("p prefix")
        screen.answer("v")
        assert "-hello" in screen.shows("+goodbye")
        screen.press("Space")
        screen.shows("If remembered")
        screen.answer("p")
        screen.shows(f"Approved {plan.request.approval_id[:8]}")
    assert "hello" in (workspace / "README.md").read_text()
    assert ask("sed -i s/a/b/ README.md", sandbox="auto").status == "approved"
