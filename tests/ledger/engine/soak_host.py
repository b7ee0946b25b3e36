"""One host of the soak. It works through a server, kills it in the middle of a step, and goes on.

The hosts share a ledger, a workspace, its top folder and the file `log`. Every other file has the
name of one host in its path, so that host knows what the file must hold after each of its steps.
"""

import json
import os
import random
import resource
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ledger.clock import wall_clock_ms
from ledger.workspace.undo.plan import DRAFT_NAME
from projections.files.entries import open_timeline
from projections.query.filters import Filters
from tests.support import TERM_MCP, complaints, eventually

# Each is a method of Host. A host's lives end in each of them in turn.
KINDS = ("write", "undo_by_agent", "edit", "start_up", "job", "undo_by_person", "append", "read")
_WEIGHTS = (8, 3, 3, 0, 2, 0.5, 2, 4)
_FILES_IN_A_TREE = 24
_PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"text": True}
_META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


class Killed(Exception):
    pass


@dataclass
class Step:
    kind: str
    # As `term-mcp log` words it.
    what: str
    began_ms: int = field(default_factory=wall_clock_ms)
    is_heard: bool = False
    # Of its entry on record, if it has one.
    id: str = ""
    # Each file that it changed on disk, with the bytes before and after.
    changes: dict = field(default_factory=dict)
    # For an undo: the step that it takes back.
    target: "Step | None" = None


def difference(before, after):
    pairs = {path: (before.get(path), after.get(path)) for path in before.keys() | after.keys()}
    return {path: (old, new) for path, (old, new) in pairs.items() if old != new}


class Life:
    """A server, and the commands that its host runs beside it."""

    def __init__(self, spares_commands):
        self.server = subprocess.Popen([TERM_MCP, "stdio"], **_PIPES)
        self.is_over = False
        self._spares_commands = spares_commands
        self._victims, self._lock = [self.server], threading.Lock()
        # A limit that nothing here uses marks every descendant, in any session or namespace.
        self._mark = (1 << 40) + self.server.pid, resource.RLIM_INFINITY
        resource.prlimit(self.server.pid, resource.RLIMIT_RTTIME, self._mark)

    def call(self, tool, **arguments):
        params = {"name": tool, "arguments": arguments, "_meta": _META}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        with suppress(BrokenPipeError):
            os.write(self.server.stdin.fileno(), json.dumps(request).encode() + b"\n")
        line = self.server.stdout.readline()
        if not line.endswith("\n"):
            raise Killed
        result = json.loads(line)["result"]
        assert "structuredContent" in result, (tool, arguments, result)
        return result["structuredContent"]

    def command(self, *arguments, stdin=""):
        with self._lock:
            if self.is_over and not self._spares_commands:
                raise Killed
            process = subprocess.Popen([TERM_MCP, *arguments], **_PIPES)
            self._victims += [] if self._spares_commands else [process]
        printed, said = process.communicate(stdin)
        if process.returncode == -9:
            raise Killed
        return process.returncode, printed, complaints(said)

    def kill(self):
        with self._lock:
            self.is_over = True
            for process in reversed(self._victims):
                process.kill()

    def processes(self):
        """The names of the server and of all that it started, less those that have ended."""
        names = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if resource.prlimit(int(pid), resource.RLIMIT_RTTIME) == self._mark:
                    name, _, rest = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")
                    names += [name.partition("(")[2]] * (rest[0] != "Z")
        return names

    def close(self):
        if self.server.stderr.closed:
            return
        with self.server:
            self.kill()
            assert self.server.wait() == -9
            eventually(lambda: not self.processes())
            assert not (said := complaints(self.server.stderr.read())), said


class Host:
    def __init__(self, number, seed, workspace, home, plans_file):
        self.name, self.number = f"host{number}", number
        self.workspace, self.home, self.plans_file = workspace, home, plans_file
        self.steps, self.replies, self.counts = [], [], Counter()
        self._chance = random.Random(f"{seed}-{number}")
        self._files = self._read_files()
        self._seconds = {"start_up": 0.5}
        self._half_done = None
        self._open_edits = []
        self._life = self._aim = None

    def work(self, lives):
        for number in range(lives):
            self._live(KINDS[(2 * self.number + number) % len(KINDS)])
        if self._half_done or self._open_edits:
            with closing(Life(spares_commands=False)) as self._life:
                self._settle()
                while self._open_edits:
                    self.edit()
        # What is left goes back to the test's process.
        self._life = None
        return self

    def _live(self, last):
        chance = self._chance
        # A hook that outlives its server must turn to another, or do the work itself.
        spares_commands = last == "edit" and chance.random() < 0.4
        with closing(Life(spares_commands)) as self._life:
            if last != "start_up":
                self._settle()
                self.start_up()
                for kind in chance.choices(KINDS, _WEIGHTS, k=chance.randrange(8)):
                    getattr(self, kind)()
            if last.startswith("undo") and chance.random() < 0.8:
                self.write(many=True)
            self._aim = last
            getattr(self, last)()
            self._aim = None

    def start_up(self):
        """A kill here may come during recovery, the first save or the ledger's creation."""
        self.read("start_up")

    def read(self, kind="read"):
        word = self._word()
        with self._step(kind, f"echo {word}") as step:
            assert self._run(step, command=step.what)["stdout"] == f"{word}\n"

    def append(self):
        """The plan that it runs is often another server's, which may be running, done or lost."""
        with self._step("append", f"echo {self._word()} >> log") as step:
            step.id = self._life.call("terminal_plan", command=step.what)["id"]
            with self.plans_file.open("a") as file:
                print(step.id, file=file)
            recent = self.plans_file.read_text().split()[-3:]
            plan_id = step.id if self._aim else self._chance.choice(recent)
            self.replies.append(self._life.call("terminal_run", plan_id=plan_id))

    def write(self, many=False):
        command, wanted = self._write_of_many() if many else self._any_write()
        with self._step("write", command, wanted) as step:
            assert (reply := self._run(step, command=command))["status"] == "succeeded", reply

    def job(self):
        word, is_short = self._word(), self._chance.random() < 0.3
        # A child in a session of its own, which also ignores SIGTERM, is the hardest to end.
        child = (
            ""
            if is_short
            else "(trap '' TERM HUP; setsid timeout -s KILL 100 tail -f /dev/null &); "
        )
        loop = f"for n in $(seq {3 if is_short else 1000}); do echo $n >> jobs/{word}; sleep 0.1"
        with self._step("job", f"{child}{loop}; done") as step:
            reply = self._life.call("terminal_run", command=step.what, background=True)
            step.id = reply["plan_id"]
            if is_short:
                assert self._run(step, plan_id=step.id)["status"] == "succeeded"
            elif not self._aim and self._chance.random() < 0.3:
                eventually((self.workspace / "jobs" / word).exists)
                self.counts["detached child seen"] += "tail" in self._life.processes()
                if self._chance.random() < 0.3:
                    assert self._life.call("terminal_cancel", plan_id=step.id)["cancelled"]

    def edit(self):
        """An edit that was cut short is made again, which puts the earlier try on record."""
        word = self._word()
        call, path = self._open_edits.pop() if self._open_edits else (word, self._any_file())
        text = f"{word}\n"
        fields = {"session_id": self.name, "cwd": str(self.workspace), "tool_use_id": call}
        fields |= {"tool_name": "Write", "tool_input": {"file_path": path, "content": text}}
        with self._step("edit", f"Write {path}", {path: text.encode()}) as step:
            for event in ("PreToolUse", "PostToolUse"):
                payload = json.dumps({**fields, "hook_event_name": event})
                was_over = self._life.is_over
                assert self._life.command("hook", "claude-code", stdin=payload) == (0, "", "")
                self.counts["hook outlived its server"] += self._life.is_over and not was_over
                if event == "PreToolUse":
                    (self.workspace / path).write_text(text)
        if not step.is_heard:
            self._open_edits.append((call, path))

    def undo_by_agent(self, target=None):
        with self._undoing("undo_by_agent", target) as (step, is_possible):
            reply = self._life.call("terminal_undo", plan_id=step.target.id)
            self.replies.append(reply)
            step.id = reply["plan_id"]
            assert reply["status"] == ("succeeded" if is_possible else "failed"), reply

    def undo_by_person(self, target=None):
        with self._undoing("undo_by_person", target) as (step, is_possible):
            code, printed, said = self._life.command("undo", step.target.id, "--yes", "--json")
            assert code == (0 if is_possible else 1), said
            assert bool(json.loads(printed)["conflicts"]) != is_possible, said

    def _settle(self):
        """The first thing after a kill: finish an undo that stopped halfway, or take it back."""
        if step := self._half_done:
            self._half_done, then = None, self._chance.choice(("finished", "taken back"))
            target = step.target if then == "finished" else step
            assert self._restored_by_undo(target) is not None
            by_person = target.kind == "edit" or self._chance.random() < 0.4
            (self.undo_by_person if by_person else self.undo_by_agent)(target)
            self.counts[f"half an undo {then}"] += 1

    @contextmanager
    def _undoing(self, kind, target):
        if not (target or self._targets(kind)):
            self.write(many=True)
        if not target:
            recent = self._targets(kind)[-4:]
            is_newest = self._aim or self._chance.random() < 0.5
            target = recent[-1] if is_newest else self._chance.choice(recent)
        wanted = self._restored_by_undo(target)
        self.counts["undo of changed files"] += wanted is None
        with self._step(kind, f"term-mcp undo {target.id[:8]}", wanted, target) as step:
            yield step, wanted is not None

    def _targets(self, kind):
        """An agent can name only a plan."""
        steps = (step for step in self.steps if step.id and step.changes)
        return [step for step in steps if kind == "undo_by_person" or step.kind != "edit"]

    def _restored_by_undo(self, target):
        """None if one of the files has changed since."""
        if all(self._files.get(path) in pair for path, pair in target.changes.items()):
            return {path: before for path, (before, _) in target.changes.items()}
        return None

    def _any_write(self):
        """A command, and what it makes of the files."""
        chance, files, word = self._chance, self._files, self._word()
        path, other = self._any_file(), self._any_file()
        choices = [(f"echo {word} > {path}", {path: f"{word}\n".encode()})]
        choices += [(f"echo {word} >> {path}", {path: files.get(path, b"") + f"{word}\n".encode()})]
        if path in files:
            choices += [(f"rm {path}", {path: None})]
        if path in files and path != other:
            choices += [(f"mv {path} {other}", {path: None, other: files[path]})]
        return chance.choice(choices) if chance.random() < 0.7 else self._write_of_many()

    def _write_of_many(self):
        """These take long enough, to make and to undo, that a kill can come halfway."""
        word = self._word()
        tree, other = self._chance.sample([f"{self.name}/left", f"{self.name}/right"], 2)
        inside = {path: data for path, data in self._files.items() if path.startswith(tree)}
        if not inside or (roll := self._chance.random()) < 0.4:
            paths = [f"{tree}/{number}" for number in range(_FILES_IN_A_TREE)] + [self._any_file()]
            command = f"mkdir -p {tree} && echo {word} | tee {' '.join(paths)}"
            return command, dict.fromkeys(paths, f"{word}\n".encode())
        if roll < 0.7:
            return f"rm -r {tree}", dict.fromkeys(inside)
        gone = dict.fromkeys(path for path in self._files if path.startswith((tree, other)))
        moved = {path.replace(tree, other): data for path, data in inside.items()}
        return f"rm -rf {other} && mv {tree} {other}", gone | moved

    def _any_file(self):
        return self.name + self._chance.choice(("/a", "/b", "-c", "-d"))

    def _word(self):
        return f"{self.name}-{len(self.steps)}"

    def _run(self, step, **arguments):
        self.replies.append(reply := self._life.call("terminal_run", **arguments))
        step.id = reply["plan_id"]
        return reply

    @contextmanager
    def _step(self, kind, what, wanted=None, target=None):
        """Once it is heard, the files must be as `wanted`, and otherwise as they were."""
        step, before, began_s = Step(kind, what, target=target), self._files, time.monotonic()
        goal = {path: data for path, data in (before | (wanted or {})).items() if data is not None}
        to_change = ["log"] if kind == "append" else sorted(difference(before, goal))
        killer = self._start_killer(kind, to_change) if self._aim == kind else None
        try:
            yield step
            step.is_heard = True
        except Killed:
            if not killer:
                raise
        if killer:
            killer.join()
            self._life.close()
        else:
            self._seconds[kind] = time.monotonic() - began_s
        self._files = self._read_files()
        step.changes = difference(before, self._files)
        step.id = step.id or self._find_on_record(step)
        self.steps.append(step)
        assert self._files == goal or not step.is_heard, (step, difference(goal, self._files))
        for path, (_, new) in step.changes.items():
            # A command may have only emptied or removed a file, but an undo never leaves one so.
            halfway = (b"", None) if kind == "write" and path in wanted else ()
            assert new in (goal.get(path), *halfway), step
        if target and step.changes and self._files != goal:
            self._half_done = step
            self.counts[f"{kind} stopped halfway"] += 1

    def _start_killer(self, kind, to_change):
        """It kills at any moment of the step's usual time, or just after a file has changed."""
        chance, life = self._chance, self._life
        usual_s = self._seconds.get(kind, 0.1)
        watched = chance.choices(to_change, k=3) if to_change and chance.random() < 0.6 else []
        delay_s = chance.uniform(0, 0.001 if watched else usual_s)

        def stamps():
            return [_stamp(self.workspace / path) for path in watched]

        def wait_and_kill(first):
            deadline_s = time.monotonic() + 4 * usual_s + 1
            while watched and stamps() == first and time.monotonic() < deadline_s:
                time.sleep(0.0005)
            time.sleep(delay_s)
            life.kill()

        killer = threading.Thread(target=wait_and_kill, args=(stamps(),))
        killer.start()
        return killer

    def _read_files(self):
        found = (*self.workspace.glob(f"{self.name}-*"), *(self.workspace / self.name).rglob("*"))
        files = (path for path in found if path.is_file() and path.name != DRAFT_NAME)
        return {str(path.relative_to(self.workspace)): path.read_bytes() for path in files}

    def _find_on_record(self, step):
        """It only reads: closing a lost run and recording its changes stay the product's job."""
        if step.kind == "append" or (step.kind == "edit" and not step.is_heard):
            return ""
        with open_timeline(self.home) as timeline:
            entries = timeline.entries(Filters(since_ms=step.began_ms))
            ids = [entry.id for entry in entries if entry.what == step.what]
        assert len(ids) == 1 or not (ids or step.changes), (step, ids)
        return "".join(ids)


def _stamp(path):
    with suppress(FileNotFoundError):
        return path.stat().st_ctime_ns
