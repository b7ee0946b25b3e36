"""Text reads as it was written, and a suggestion is copied as it would run, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.serving import serving
from tests.transport.console.test_page import button, go_to, plan, run, sign_in
from tests.transport.deepseek import STALL, answer, chunk, deepseek

pytestmark = pytest.mark.usefixtures("workspace")
HEREDOC = "cat > a <<'END'\n  $ kept\nEND"
SUGGESTIONS = {
    "1. Write it:\n   ```sh\n   cat > a <<'END'\n     $ kept\n   END\n   ```": HEREDOC,
    "```console\n$ cat > a <<'END'\n  $ kept\nEND\n$ ls\na\n```": f"{HEREDOC}\nls",
    "```\n$ cat <<END\n> one\n> END\none\n```": "cat <<END\none\nEND",
    "~~~\n# Count\n$ ls \\\n  -a |\n> wc -l\n12\n~~~": "ls \\\n  -a |\nwc -l",
    "```\n$ for a in b; do\n  echo 'x\ny'\ndone\nx\ny\n```": "for a in b; do\n  echo 'x\ny'\ndone",
    "````sh\ncat <<END\n```\nEND\n````": "cat <<END\n```\nEND",
    "- ```sh\r\n  $HOME/bin/x\r\n  ```": "$HOME/bin/x",
}
# Where each character of the node's text is drawn, from the left.
_DRAWN = """node => {
  const [walker, drawn] = [document.createTreeWalker(node, NodeFilter.SHOW_TEXT), []];
  while (walker.nextNode()) {
    for (const [at, character] of [...walker.currentNode.data].entries()) {
      const range = new Range();
      range.setStart(walker.currentNode, at);
      range.setEnd(walker.currentNode, at + 1);
      drawn.push([range.getBoundingClientRect().x, character]);
    }
  }
  return drawn.sort((a, b) => a[0] - b[0]).map(([, character]) => character).join("");
}"""


def test_a_suggestion_is_copied_whole_even_while_more_arrives(page):
    arriving = [chunk("```\npwd\n```\n"), *[chunk("more ")] * 50, chunk("\n```\nrm -r"), STALL]
    with (
        deepseek(answer("\n\n".join(SUGGESTIONS)), arriving) as mock,
        serving(**mock.variables) as server,
    ):
        sign_in(page, server)
        box = page.get_by_role("textbox", name="Command")
        copies = button(page, "Copy to the command box")
        button(page, "Advisor").click()
        page.keyboard.type("How?\n")
        expect(copies).to_have_count(len(SUGGESTIONS))
        for place, command in enumerate(SUGGESTIONS.values()):
            copies.nth(place).click()
            expect(box).to_have_value(command)
        button(page, "Clear").click()
        # A click is lost if its button is replaced between the press and the release.
        page.evaluate("""() => new MutationObserver(() => {
          window.first ??= document.querySelector(".suggestion button");
        }).observe(document.body, {subtree: true, childList: true})""")
        page.get_by_label("Question").fill("And?")
        button(page, "Ask").click()
        expect(page.locator(".suggestion pre")).to_have_text(["pwd", "rm -r"])
        expect(copies).to_have_count(1)
        page.evaluate("first.isConnected && first.click()")
        expect(box).to_have_value("pwd")


def test_right_to_left_words_read_rightly_and_keep_their_order(page):
    one, two, arabic = "שלום", "עולם", "مرحبا"
    command = f"mv {one} {two} 1 '{one} {two}' {arabic}"
    drawn = f"mv {one[::-1]} {two[::-1]} 1 '{two[::-1]} {one[::-1]}' {arabic[::-1]}"
    with serving(APPROVAL_MODE="confirm") as server:
        sign_in(page, server)
        run(page, command)
        for part in (".command-text", '[data-label="Command"]'):
            assert plan(page).locator(part).evaluate(_DRAWN) == drawn
        go_to(page, "Ledger")
        assert page.locator(".entry code").evaluate(_DRAWN) == drawn


def test_a_script_s_own_spaces_and_joiners_show_and_what_hides_is_spelled_out(page):
    writing = "日本\u3000語 10\u202f000 \u06cc\u200c\u062e 👩\u200d💻"
    with serving(APPROVAL_MODE="confirm") as server:
        sign_in(page, server)
        box = page.get_by_role("textbox", name="Command")
        box.fill(f"echo {writing} a\u200db\u202e")
        page.keyboard.press("Control+Enter")
        printed = plan(page).get_by_label("stdout")
        expect(printed).to_be_visible()
        assert printed.text_content() == f"{writing} a\\u200db\\u202e\n"
        box.fill("rm a\u3000b")
        page.keyboard.press("Control+Enter")
        asked = plan(page).locator('[data-label="Command"]')
        expect(asked.locator(".odd-space")).to_have_attribute("title", "U+3000")
        assert asked.text_content() == "rm a\u3000b"
