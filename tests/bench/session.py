"""An agent's working session in a large project, as the time added to what bare bash takes."""

import os
import random
import statistics
import subprocess
import time
from functools import partial

from tests.bench.driver import expect
from tests.bench.history import ShadowGit
from tests.bench.project import make_project
from tests.bench.report import timed, versus

PEER = "mcp-shell-server and shadow git"
_STEPS = 400
# Each contestant waits this long before its turn, as it would for a model.
_THINKING_S = 0.05
_CHECK = '#!/bin/sh\nmkdir -p build && wc -l "$1" > build/report && echo checked "$1"\n'
# Each line with what it prints. A step fills in a source file, its folder and its own number.
_READS = (
    ("head -n 40 {file}", "# Module"),
    ("grep -rn Module {folder}", "{file}"),
    ("git status --short", "check.sh"),
    ("git log --oneline -5", "Add the modules"),
)
_WRITES = (
    ("cp -v {file} {folder}/copy{number}.py", "copy{number}.py"),
    ("mkdir -v src/new{number}", "new{number}"),
    ("./check.sh {file}", "checked {file}"),
    ("./check.sh {file}", "checked {file}"),
)


def session(bench):
    # Each has a project of its own, or it would also save what the others wrote.
    projects = {name: bench.folder("project") for name in ("term-mcp", PEER, "bash")}
    for project in projects.values():
        tracked = make_project(project, 0.1 if bench.quick else 1)
        sources = [path.relative_to(project) for path in tracked]
        (project / "check.sh").write_text(_CHECK)
        (project / "check.sh").chmod(0o755)
    os.sync()
    shadow = ShadowGit(bench, projects[PEER])
    with (
        bench.stdio(workspace=projects["term-mcp"], APPROVAL_MODE="trusted") as ours,
        bench.peer("mcp-shell-server", projects[PEER]) as peer,
    ):
        read = {
            "term-mcp": ours.handshake().run,
            PEER: peer.handshake().run,
            "bash": partial(_in_bash, bench.options(None, projects["bash"])),
        }

        def with_snapshot(line, output):
            shadow.snapshot()
            peer.run(line, output)

        write = read | {PEER: with_snapshot}
        # The `history` section times the first save.
        for run in write.values():
            run("./check.sh check.sh", "checked")
        steps = list(_play(bench.count(_STEPS), sources, projects, read, write))
    for label, chosen, cut, target in (
        ("added to bash, median", steps, 50, 0.5),
        ("added to bash, 99th percentile", steps, 99, 0.5),
        ("  median of the reads", steps[::2], 50, None),
        ("  median of the writes and project code", steps[1::2], 50, None),
    ):
        added = {name: _percentile([ms[name] - ms["bash"] for ms in chosen], cut) for name in read}
        del added["bash"]
        note = f"bash {_percentile([ms['bash'] for ms in chosen], cut):.1f} ms"
        yield versus(label, added, "ms", at_most=target, note=note)


def _play(count, sources, projects, read, write):
    """Each step's milliseconds by contestant. A read comes first, then an edit and a write."""
    pick, names = random.Random(0), list(projects)
    for number in range(count):
        file, writes, ms = pick.choice(sources), number % 2, {}
        line, output = (
            text.format(file=file, folder=file.parent, number=number)
            for text in pick.choice(_WRITES if writes else _READS)
        )
        for name in pick.sample(names, len(names)):
            if writes:
                with open(projects[name] / file, "a") as source:
                    source.write(f"# Edit {number}\n")
            time.sleep(_THINKING_S)
            ms[name] = timed((write if writes else read)[name], line, output)
        yield ms


def _in_bash(options, line, output):
    expect(output, subprocess.check_output(["bash", "--norc", "-c", line], text=True, **options))


def _percentile(values, cut):
    return statistics.quantiles(values, n=100, method="inclusive")[cut - 1]
