"""Saving, undoing and listing, beside a shadow git repository and nono-py's snapshots."""

import os
import shutil
import subprocess
import time
from contextlib import closing
from functools import partial

from ledger.config.boundary import Boundary
from ledger.config.policy_file import OperatorPolicy
from ledger.config.settings import load_settings
from ledger.workspace.tracker import Tracker
from tests.bench.bench import newest_story
from tests.bench.driver import expect
from tests.bench.project import make_project
from tests.bench.report import alone, interleaved, rested, timed, versus

_WRITE, _LINE = "tee -a notes.txt", "one more line\n"


def history(bench):
    yield from _in_project(bench, "the project", 0.1 if bench.quick else 1)


def large_history(bench):
    yield from _in_project(bench, "ten times that", 0.2 if bench.quick else 10)


def log(bench):
    home, story = bench.large_home, bench.last_filled_story
    place = ("--workspace", story.private(story.plan.terms).workspace)
    filters = {
        "no filter": (),
        "--writes": ("--writes",),
        "--since": ("--since", "10d"),
        "--until": ("--until", "20d"),
        "--status": ("--status", "timed_out"),
        "--session": ("--session", story.plan.intent.session_id[:8]),
        "--plan": ("--plan", story.plan.id[:8]),
    }
    samplers = {
        name: partial(timed, partial(bench.cli, home, "log", *place, *words, output="$ "))
        for name, words in filters.items()
    }
    for name, median in interleaved(samplers, bench.count(11)).items():
        yield alone(f"{name}, {bench.events:,} events", median, "ms", at_most=250)


def _in_project(bench, name, scale):
    project, home = bench.folder("project"), bench.folder("home")
    make_project(project, scale)
    os.sync()
    nono = bench.worker("nono-py", "snapshots", bench.folder("nono"), project)
    shadows = []

    def first_snapshot_ms():
        shadows.append(ShadowGit(bench, project))
        return timed(shadows[-1].snapshot)

    first = {"ours": partial(_first_save_ms, bench, project), "shadow git": first_snapshot_ms}
    firsts = interleaved(first, 3 if scale <= 1 else 1, warm_up=0)
    note = f"nono-py, which skips ignored files, {nono['first']:,.0f} ms"
    yield versus(f"the first save, {name}", firsts, "ms", at_most=0.5, note=note)

    start, shadow = partial(bench.stdio, APPROVAL_MODE="trusted"), shadows[-1]
    with (
        start(home, project) as ours,
        start(None, bench.folder("tiny")) as tiny,
        bench.peer("mcp-shell-server", project) as peer,
    ):
        longest_ms = _slowest_read_during_a_write(ours.handshake(), project)
        yield alone(f"slowest read during the first save, {name}", longest_ms, "ms", at_most=100)

        def write(server):
            server.call(command=server.spell(_WRITE), stdin=_LINE)
            server.finish(_LINE.strip())

        def with_snapshot(server):
            write(server)
            shadow.snapshot()

        calls = {
            "ours": partial(write, ours),
            "a tiny workspace": partial(write, tiny.handshake()),
            "mcp-shell-server and shadow git": partial(with_snapshot, peer.handshake()),
        }
        paused = {name: partial(rested, call) for name, call in calls.items()}
        ms = interleaved(paused, bench.count(25), warm_up=3)
        del calls["a tiny workspace"]
        hurried = {name: partial(timed, call) for name, call in calls.items()}
        back_to_back = interleaved(hurried, bench.count(4), block=10)
        write(ours)
        expect("notes.txt", bench.cli(home, "diff", newest_story(home).plan.id))
    tiny_ms, note = ms.pop("a tiny workspace"), f"nono-py's snapshot alone {nono['later']:,.0f} ms"
    yield versus(f"a write, {name}", ms, "ms", at_most=0.5, note=note)
    figures = {"ours": ms["ours"], "a tiny workspace": tiny_ms}
    yield versus("  against the same in a tiny workspace", figures, "ms", at_most=1.2)
    yield versus("  with no pause between writes", back_to_back, "ms", at_most=0.5)

    def undo_ms():
        arguments = ("undo", "--yes", newest_story(home).plan.id)
        return timed(partial(bench.cli, home, *arguments, output="notes.txt"))

    (median,) = interleaved({"undo": undo_ms}, bench.count(11)).values()
    yield alone(f"`term-mcp undo` of one file, {name}", median, "ms", at_most=200)


def _first_save_ms(bench, project):
    home = bench.folder("home")
    settings = load_settings({"WORKSPACE_ROOT": project, "TERM_MCP_HOME": home}, environ={})
    is_secret = Boundary(settings, OperatorPolicy()).is_secret
    with closing(Tracker(settings, is_secret, str, watch=True)) as tracker:
        milliseconds = timed(tracker.catch_up)
    shutil.rmtree(home)
    return milliseconds


def _slowest_read_during_a_write(server, project):
    """The write waits for the first save, and reads are sent until it has ended."""
    server.run("pwd", str(project))
    server.call(command=_WRITE, stdin=_LINE, wait_seconds=600)
    slowest_s, is_written = 0.0, False
    while not is_written:
        began_s = time.perf_counter()
        server.start("pwd")
        while _LINE in server.receive()["content"][0]["text"]:
            is_written = True
        slowest_s = max(slowest_s, time.perf_counter() - began_s)
    return slowest_s * 1000


class ShadowGit:
    """A second repository over the same files, which is how hosts make their checkpoints."""

    def __init__(self, bench, project):
        self._git = ["git", f"--git-dir={bench.folder('shadow')}", f"--work-tree={project}"]
        self._run("init", "--quiet")

    def snapshot(self):
        self._run("add", "-A")
        self._run("write-tree")

    def _run(self, *arguments):
        subprocess.run([*self._git, *arguments], check=True, capture_output=True)
