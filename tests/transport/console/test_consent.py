"""Nothing is answered, run or revoked but what a person chose and saw, in Chromium."""

import random
import re
import time

import pytest
from playwright.sync_api import expect

from tests.serving import serving
from tests.transport.console.test_page import (
    button,
    confirm,
    expect_status,
    go_to,
    plan,
    run,
    sign_in,
)
from tests.transport.mcp.harness import Stdio, stories

pytestmark = pytest.mark.usefixtures("workspace")
HEREDOC = "cat > notes <<END\n" + "line\n" * 100 + "END\nrm README.md"
# Longer than a control takes to settle.
SETTLED_MS = 900


@pytest.fixture
def server(workspace):
    with serving(APPROVAL_MODE="confirm", RATE_LIMIT_PER_MINUTE=10**6) as server:
        yield server


@pytest.fixture
def sent(page):
    """The last part of the path of each POST that the page has made."""
    verbs = []
    page.on("request", lambda r: r.method == "POST" and verbs.append(r.url.rpartition("/")[2]))
    return verbs


def ask(server, command):
    return server.agent.post("/api/plans", json={"command": command}).json()["id"]


def open_queue(page, server, *commands):
    plan_ids = [ask(server, command) for command in commands]
    sign_in(page, server)
    go_to(page, "Approvals")
    expect(page.locator(".request")).to_have_count(len(commands))
    expect(button(page, "Deny").first).to_be_enabled()
    return plan_ids


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def click_twice(page, target):
    """The pair is so slow that whatever the first click brings has settled before the second."""
    expect(target).to_be_enabled()
    target.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        page.wait_for_timeout(SETTLED_MS if count == 1 else 100)


def test_what_is_typed_after_run_is_no_answer(page, server, sent):
    sign_in(page, server)
    page.get_by_role("textbox", name="Command").fill("rm README.md")
    button(page, "Run").click()
    expect(button(page, "Approve")).to_be_enabled()
    page.keyboard.type("cat")
    expect(page.get_by_role("textbox", name="Command")).to_have_value("cat")
    page.keyboard.press("Escape")
    page.keyboard.type("cat a\ngrep d\n")
    for name in ("Approve", "Deny", "Cancel"):
        button(page, name).focus()
        page.keyboard.type(" \n\n")
    page.get_by_label("Reason for denying").press_sequentially("no\n\n")
    assert sent == ["plans"]


def test_a_reason_stays_with_its_request_even_when_that_ends(page, server, sent):
    first, *_ = open_queue(page, server, "touch a", "touch b", "touch c")
    page.keyboard.type("jdnot read")
    server.agent.post(f"/api/plans/{first}/cancel")
    ended = page.locator(".ended")
    expect(ended).to_contain_text("No longer waiting: cancelled")
    page.keyboard.type("y, jar\n")
    page.keyboard.press("Alt+Enter")
    expect(ended.get_by_label("Reason for denying")).to_have_value("not ready, jar")
    assert sent == []
    page.keyboard.press("Escape")
    page.locator(".request", has_text="touch b").focus()
    page.keyboard.type("dtry yarn")
    page.keyboard.press("Alt+Enter")
    expect(page.locator(".toast")).to_have_text(re.compile(r"Denied \w{8} \(touch b\)"))
    denied = stories()[1]
    assert (sent, denied.private(denied.plan.end).reason) == (["deny"], "try yarn")


def test_a_second_click_does_nothing(page, server, sent):
    page.set_viewport_size({"width": 1100, "height": 1600})
    open_queue(page, server, "touch a", "touch b", "touch c")
    for command in ("touch a", "touch b"):
        click_twice(page, button(page.locator(".request", has_text=command), "Remember"))
    expect(button(page, "Revoke")).to_have_count(2)
    click_twice(page, button(page, "Revoke").first)
    go_to(page, "Run")
    box = page.get_by_role("textbox", name="Command")
    box.fill("pwd")
    click_twice(page, button(page, "Run"))
    box.fill("tail -f README.md")
    box.press("Enter")
    button(page, "Approve").click()
    click_twice(page, button(page, "Execute"))
    expect_status(page, "running")
    assert sent == ["approve", "approve", "revoke", "plans", "plans", "approve", "execute"]


def test_an_answered_request_keeps_its_place_and_a_moved_one_waits(page, server, sent):
    page.set_viewport_size({"width": 1100, "height": 1000})
    open_queue(page, server, "touch a", "touch b")
    last = button(page, "Approve").last
    place = centre(last)
    button(page, "Approve").first.click()
    expect(page.locator(".ended")).to_contain_text(re.compile(r"touch a.*Approved \w{8}"))
    assert centre(last) == place
    last.evaluate("node => { document.querySelector('.ended').remove(); node.click(); }")
    expect(last).to_be_enabled()
    assert sent == ["approve"]


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_request_that_turns_out_to_have_ended_takes_no_second_answer(page, ending):
    timeout = 5 if ending == "expired" else 600
    with serving(APPROVAL_MODE="confirm", APPROVAL_TIMEOUT=timeout) as server:
        plan_id = ask(server, "touch a")
        # With the queue held as it is now, the page can learn of the end only from the refusal.
        queue = server.operator.get("/api/approvals").json()
        page.route("**/api/approvals", lambda route: route.fulfill(json=queue))
        sign_in(page, server)
        go_to(page, "Approvals")
        if ending == "cancelled":
            server.agent.post(f"/api/plans/{plan_id}/cancel")
        else:
            page.wait_for_timeout(timeout * 1000)
        button(page, "Approve").click()
        expect(page.locator(".ended")).to_contain_text("No longer waiting")
        expect(page.locator(".ended button")).to_have_count(0)


def test_a_key_does_not_reach_a_request_that_is_off_the_screen(page, server, sent):
    open_queue(page, server, *(f"touch {number}" for number in range(12)))
    page.keyboard.press("j")
    expect(button(page, "Approve").first).to_be_enabled()
    for _ in range(5):
        page.keyboard.press("PageDown")
    expect(button(page, "Approve").first).not_to_be_in_viewport()
    page.keyboard.press("a")
    expect(page.locator(".toast")).to_contain_text("(touch 0) was off the screen")
    page.keyboard.press("Alt+Enter")
    assert sent == []


def test_a_long_request_is_approved_only_once_all_of_it_was_on_screen(page, server, sent):
    sign_in(page, server)
    run(page, HEREDOC)
    approve = button(page, "Approve")
    expect(button(page, "Deny")).to_be_enabled()
    # Its top and its end have been in view, but not the middle.
    approve.scroll_into_view_if_needed()
    page.wait_for_timeout(SETTLED_MS)
    page.mouse.click(*centre(approve))
    expect(page.locator(".toast")).to_contain_text("you have not seen all")
    plan(page).focus()
    page.keyboard.press("a")
    page.keyboard.press("Alt+Enter")
    assert sent == ["plans"]
    # Each press shows the next part that has not been seen.
    for _ in range(100):
        page.wait_for_timeout(250)
        page.keyboard.press("a")
        if page.locator(".proposal").count():
            break
    page.keyboard.press("Alt+Enter")
    expect(page.locator(".toast")).to_have_text(re.compile(r"Approved \w{8} \(cat > notes <<END…"))


def test_a_revision_does_not_take_the_place_of_the_request_on_screen(page, server):
    agent = Stdio(APPROVAL_MODE="confirm")
    try:
        plan_id = agent.fields("plan", command="touch a")["id"]
        sign_in(page, server)
        page.goto(f"{server.url}/#run/{plan_id}")
        expect(button(page, "Approve")).to_be_enabled()
        agent.fields("plan", command="rm README.md", plan_id=plan_id)
    finally:
        agent.close()
    expect(plan(page)).to_contain_text("was revised")
    expect(button(page, "Approve")).to_have_count(0)
    button(page, "Show the new version").click()
    confirm(page, "Approve", "a")
    expect(page.locator(".toast")).to_contain_text("(rm README.md)")


WORDS = ["cat", "grep", "ja", "jr", "kd", "a", "r", "d", "e", "p", "x", "jar", "dark", "exp"]
_AIM = """place => {
  const shown = [...document.querySelectorAll(".request button")].filter((node) => {
    const { top, bottom } = node.getBoundingClientRect();
    return top > 100 && bottom < innerHeight - 80;
  });
  const node = shown[place % shown.length];
  if (!node) return null;
  const { x, y } = node.getBoundingClientRect();
  return [x + 9, y + 9, node.closest(".request").dataset.planId, node.dataset.key];
}"""


def test_random_typing_and_double_clicks_answer_only_what_was_chosen(page):
    chance, chosen, waiting, answers = random.Random(14), set(), [], []
    page.set_viewport_size({"width": 1100, "height": 2400})

    def churn():
        if chance.random() < 0.6:
            waiting.append(ask(server, f"tool task{len(waiting)}"))
        if waiting and chance.random() < 0.25:
            server.agent.post(f"/api/plans/{chance.choice(waiting[-4:])}/cancel")

    def type_text():
        words = (chance.choice(WORDS) + chance.choice(" \n\t") for _ in range(4))
        page.keyboard.press("Escape")
        page.keyboard.type("".join(words))

    def double_click():
        aimed_at = time.monotonic()
        if aim := page.evaluate(_AIM, chance.randrange(100)):
            x, y, plan_id, key = aim
            chosen.add((plan_id, key))
            page.mouse.move(x, y)
            churn()
            delay = chance.choice([0, 30, 100])
            # Given longer, another control could rightly have settled under the pointer.
            if time.monotonic() - aimed_at < 0.3:
                page.mouse.dblclick(x, y, delay=delay)

    def note_answer(request):
        # Tab and Enter may lead to the ledger, which asks for a verification.
        if request.method == "POST" and not request.url.endswith("/verification"):
            answers.append(request)

    def has_each_ending():
        return {"expired", "cancelled"} <= {story.plan.status for story in stories()}

    variables = {"APPROVAL_MODE": "confirm", "APPROVAL_TIMEOUT": 4, "RATE_LIMIT_PER_MINUTE": 10**6}
    with serving(**variables) as server:
        sign_in(page, server)
        # Tab and Enter would reach these, and end the run early.
        page.locator(".tools").evaluate("node => node.remove()")
        page.on("request", note_answer)
        for step in range(300):
            if step >= 50 and len(answers) >= 3 and has_each_ending():
                break
            page.evaluate("location.hash = 'approvals'")
            churn()
            chance.choice([type_text, double_click])()
            page.wait_for_timeout(chance.choice([0, 100, 300]))
        keys = {"deny": "d", "approve": "a", "preview": "v"}
        fields = {"prefixes": "p", "remember": "r"}
        given = []
        for request in answers:
            *_, plan_id, verb = request.url.split("/")
            key = next((fields[f] for f in fields if f in request.post_data), keys[verb])
            given.append((plan_id, key))
    assert given and set(given) <= chosen
    given = [answer for answer in given if answer[1] != "v"]
    assert len(given) == len(dict(given))
    plans = [story.plan for story in stories()]
    assert {p.id for p in plans if p.approval or p.status == "denied"} <= dict(given).keys()
    assert has_each_ending()
