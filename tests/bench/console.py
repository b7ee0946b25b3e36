"""How long the Review view takes in Chromium, from the click to the frame that shows it."""

import random
import shutil
from contextlib import contextmanager
from functools import partial

from tests.bench.driver import expect
from tests.bench.report import alone, interleaved
from tests.transport.console.conftest import WITHOUT_NETWORK

# It opens each file that starts folded, and waits for the frame after the last line is there.
_OPEN = """async ([address, selector, count]) => {
  const frame = () => new Promise(requestAnimationFrame);
  const shown = () => document.querySelectorAll(selector).length;
  location.hash = "review?since=2000-01-01&until=2000-01-01";
  while (shown()) await frame();
  await new Promise((resolve) => setTimeout(resolve, 300));
  const began = performance.now();
  location.hash = address;
  while (shown() < count && performance.now() - began < 60000) {
    for (const file of document.querySelectorAll(".file-diff:not([open])")) file.open = true;
    await frame();
  }
  await frame();
  await new Promise((resolve) => setTimeout(resolve));
  return [performance.now() - began, shown() >= count ? "shown" : document.body.innerText];
}"""


def diff(bench):
    chance = random.Random(0)
    for name, files in (("one file", 1), ("100 files", 100)):
        workspace = bench.folder("workspace")
        for number in range(files):
            lines = (
                f"    {'total' if at % 4 else 'price'}_{at} = fetch({chance.random()}, limit=9)\n"
                for at in range(10_000 // files)
            )
            (workspace / f"module{number}.py").write_text("".join(lines))
        with bench.http(None, workspace, APPROVAL_MODE="trusted") as server:
            server.handshake().run("sed -i s/price/cost/ *.py && echo done", "done")
            with _page(server) as page:
                sampler = partial(_open_ms, page, "review", ".added, .removed", 5000)
                (median,) = interleaved({name: sampler}, bench.count(11)).values()
        yield alone(f"5,000 changed lines among 10,000, in {name}", median, "ms", at_most=1000)


def review(bench):
    home, story = bench.large_home, bench.last_filled_story
    place = f"review?workspace={story.private(story.plan.terms).workspace}"
    scopes = {"a day": "since=1d", "a session": f"session={story.plan.intent.session_id}"}
    with bench.http(home) as server, _page(server.handshake()) as page:
        samplers = {
            name: partial(_open_ms, page, f"{place}&{scope}", ".moment", 1)
            for name, scope in scopes.items()
        }
        for name, median in interleaved(samplers, bench.count(11)).items():
            yield alone(f"the timeline of {name}, {bench.events:,} events", median, "ms")


@contextmanager
def _page(server):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        page = playwright.chromium.launch(executable_path=path, args=WITHOUT_NETWORK).new_page()
        page.goto(server.url)
        page.get_by_label("Token").fill(server.operator_token)
        page.keyboard.press("Enter")
        page.get_by_role("navigation").wait_for()
        yield page


def _open_ms(page, address, selector, count):
    milliseconds, shown = page.evaluate(_OPEN, [address, selector, count])
    expect("shown", shown)
    return milliseconds
