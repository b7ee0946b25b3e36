"""What the sections share: a scratch folder, a repository, ledgers, and ways to start things."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

from ledger.store.reader import Reader
from projections.query.filters import Filters
from projections.query.history import History
from tests.bench import environments, usage
from tests.bench.driver import HttpClient, StdioClient, WrongAnswer, expect
from tests.bench.fill import fill
from tests.support import git

_WORKERS = Path(__file__).parent / "workers"
_PROGRAMS = "pwd,grep,git,cat,cut,sort,uniq,head,tee,cp,mkdir,./check.sh"
_MEMORY_SAMPLE_S = 0.05


class Bench:
    def __init__(self, scratch, quick, events):
        self.scratch, self.quick, self.events = scratch, quick, events
        # None of the user's settings, so every server runs on its defaults.
        self._environment = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": str(self.folder("user")),
            "DESKTOP_NOTIFICATIONS": "false",
        }

    def count(self, full):
        """A number of repeats."""
        return max(1, full // 10) if self.quick else full

    def folder(self, name):
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.scratch))

    @cached_property
    def repository(self):
        """Fifty source files in git, of which one is modified."""
        path = self.folder("repository")
        for number in range(50):
            source = path / "src" / f"part{number % 5}" / f"module{number}.py"
            source.parent.mkdir(parents=True, exist_ok=True)
            body = "".join(f"def step{n}(value):\n    return value + {n}\n\n" for n in range(40))
            source.write_text(body + f"# TODO: check {number}\n" * (number % 10 == 0))
            # git reads a file again at every status while it is as new as the index.
            os.utime(source, (time.time() - 60,) * 2)
        git(path, "init", "--quiet")
        git(path, "add", ".")
        git(path, "commit", "--quiet", "--message", "Add the modules")
        (path / "src" / "part1" / "module1.py").write_text("changed = True\n")
        return path

    @cached_property
    def large_home(self):
        print(f"Filling a ledger with {self.events:,} events ...", file=sys.stderr)
        home = self.folder("large-home")
        fill(home, self.events)
        # Some sections add runs of their own, in another workspace.
        self.last_filled_story = newest_story(home)
        return home

    def sandbox(self):
        home = self.folder("home")
        self.cli(home, "run", "pwd", output=str(self.repository))
        start = newest_story(home).plan.start
        return f"{start.sandbox} ({start.backend})"

    def stdio(self, home=None, workspace=None, prefix=(), **settings):
        argv = [*prefix, environments.ours() / "term-mcp", "stdio"]
        return StdioClient("term-mcp", argv, **self.options(home, workspace, settings))

    def http(self, home=None, workspace=None, **settings):
        argv = [environments.ours() / "term-mcp", "serve"]
        return HttpClient(argv, **self.options(home, workspace, settings))

    def peer(self, name, workspace=None):
        """With just the programs that the benchmark needs allowed, and its log discarded."""
        workspace = workspace or self.repository
        variables = {
            "ALLOWED_COMMANDS": _PROGRAMS,
            "ALLOWED_FLAGS": "all",
            "ALLOWED_DIR": str(workspace),
            "ALLOW_SHELL_OPERATORS": "true",
        }
        argv, env = [environments.peer(name) / name], {**self._environment, **variables}
        return StdioClient(name, argv, env=env, cwd=workspace, stderr=subprocess.DEVNULL)

    def cli(self, home, *arguments, output="", workspace=None):
        argv = [environments.ours() / "term-mcp", *arguments]
        options = self.options(home, workspace)
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", **options)
        if done.returncode:
            raise WrongAnswer(f"{arguments} exited with {done.returncode}: {done.stderr}")
        expect(output, done.stdout)
        return done.stdout

    def heavy_cli(self, *arguments):
        """On the large ledger. Returns seconds, peak MiB and the file that took stdout."""
        argv, options = (
            [environments.ours() / "term-mcp", *arguments],
            self.options(self.large_home),
        )
        printed, peak_mib = self.scratch / "stdout", 0
        with open(printed, "wb") as file:
            began = time.perf_counter()
            process = subprocess.Popen(argv, stdout=file, **options)
            while process.returncode is None:
                peak_mib = max(peak_mib, usage.peak_rss_mib(process.pid))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_MEMORY_SAMPLE_S)
            seconds = time.perf_counter() - began
        if process.returncode:
            raise WrongAnswer(f"{arguments} exited with {process.returncode}")
        return seconds, peak_mib, printed

    def worker(self, name, *arguments, home=None):
        """Measure inside an installed environment. The worker prints one JSON value."""
        programs = environments.ours() if name == "term-mcp" else environments.peer(name)
        script = _WORKERS / f"with_{name.replace('-', '_')}.py"
        argv = [programs / "python", "-I", script, *map(str, arguments)]
        return json.loads(subprocess.check_output(argv, **self.options(home)))

    def options(self, home, workspace=None, settings=()):
        home = str(home or self.folder("home"))
        env = {**self._environment, "TERM_MCP_HOME": home, **dict(settings)}
        return {"env": env, "cwd": workspace or self.repository}


def newest_story(home):
    """The newest plan that succeeded."""
    with closing(Reader.open(home)) as reader:
        return next(History(reader).plans(Filters(statuses=("succeeded",)), newest_first=True))
