"""Fills a new home with weeks of made-up work. No process runs; every event is a legal step."""

import random
from contextlib import closing

from msgspec.structs import replace

from ledger.config.settings import load_settings
from ledger.engine import sessions
from ledger.errors import BadInput
from ledger.format.bodies import SettingsInForce, StageEnd
from ledger.format.events import SettingsRecorded
from ledger.format.output import Changes
from ledger.ids import new_id
from ledger.plan import actions as c
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.policy.verdict import CODE_OF_KIND, CODES, RISKS
from ledger.store.home import Home
from ledger.store.reader import Reader
from ledger.store.writer import Writer, wall_clock_ms
from ledger.version import VERSION
from projections.query import index
from tests.ledger import samples

DAY_MS = 86_400_000
SPAN_MS = 42 * DAY_MS
PENDING_PLANS = 3
_COMMIT_EVENTS = 20_000
# Room for the longest plan with a new session, and for the pending plans.
_RESERVED_EVENTS = 8 + 4 * PENDING_PLANS
_WORKSPACES = ("/srv/shop", "/srv/billing", "/srv/website", "/srv/data-pipeline")
_WORDS = ("order", "invoice", "cart", "user", "report", "search", "export", "queue", "price")
# Weight, class, command, intent, and one line of output.
_WORK = (
    (20, "read", "grep -rn {word} src", "Find its uses", "{file}:{n}:    return load_{word}(key)"),
    (18, "read", "cat {file}", "", "    {word}_{n} = fetch(connection, limit={n})"),
    (10, "read", "sed -n 1,{n}p {file}", "Read the top", "from app.{word} import step_{n}"),
    (10, "read", "git status --short", "", " M {file}"),
    (8, "read", "git log --oneline -{n}", "See what changed", "{n:07x} Fix the {word} totals"),
    (8, "read", "ls src/{word}", "", "{word}_{n}.py"),
    (5, "read", "find src -name {word}_{n}.py", "Locate the module", "{file}"),
    (8, "project", "pytest -q tests/test_{word}.py", "Check the fix", "test_{word}_{n} PASSED"),
    (2, "project", "npm test", "Run the suite", "ok {n} - {word} renders"),
    (5, "write", "sed -i s/{word}/{word}s/ {file}", "Rename the field", ""),
    (2, "write", "touch {file}", "Start a module", ""),
    (1, "write", "rm {file}", "Remove dead code", ""),
    (2, "never", "sudo systemctl restart {word}", "Restart the service", ""),
    (1, "never", "docker restart {word}", "", ""),
)
_CHANGE = {
    "sed": lambda file: Changes(modified=(file,), counts=(0, 1, 0)),
    "touch": lambda file: Changes(created=(file,), counts=(1, 0, 0)),
    "rm": lambda file: Changes(deleted=(file,), counts=(0, 0, 1)),
}
_VERDICTS = {"read": "run", "project": "ask", "write": "ask", "never": "block"}
_APPROVERS = (samples.PERSON, c.Caller("console", "operator"), c.Caller("elicitation", "host"))


def fill(path, events):
    """Write exactly `events` events, sign them and build the index. Returns the plan count."""
    home = Home(path)
    if home.database.exists() or home.checkpoint.exists():
        raise BadInput(f"{path} already holds a ledger. Set TERM_MCP_HOME to a new folder.")
    author = _Author(events)
    with Writer(path, clock=lambda: author.now_ms) as writer:
        writer.reader.db.execute("PRAGMA cache_size = -131072")
        writer.transact(author.record_settings)
        while writer.transact(author.add_plans):
            pass
        writer.transact(author.add_pending)
    with closing(Reader.open(path)) as reader:
        return index.rebuild(reader)


class _Author:
    def __init__(self, events):
        self._events = events
        self._random = random.Random(0)
        self._engine = new_id()
        self._began_ms = self.now_ms = wall_clock_ms() - SPAN_MS
        self._session = self._workspace = None
        self._deck = [work for weight, *work in _WORK for _ in range(weight)]

    def record_settings(self, transaction):
        settings = load_settings(
            {"APPROVAL_MODE": "confirm", "TERM_MCP_HOME": "/srv/state"}, environ={}
        )
        public = SettingsRecorded(
            release=VERSION, mode="confirm", allow_network=False, sandbox="full"
        )
        described = {**settings.described(), "WORKSPACE_ROOT": _WORKSPACES[0]}
        transaction.append(self._engine, 0, [(public, SettingsInForce(settings=described))])

    def add_plans(self, transaction):
        """One commit's worth. Returns whether more are due."""
        last = self._events - _RESERVED_EVENTS
        end = min(last, transaction.size + _COMMIT_EVENTS)
        while transaction.size < end:
            self.now_ms = self._began_ms + (SPAN_MS - 3_600_000) * transaction.size // last
            transaction.now_ms = self.now_ms
            if self._session is None or self._random.random() < 0.02:
                self._open_session(transaction)
            self._add_plan(transaction, *self._random.choice(self._deck))
        return transaction.size < last

    def add_pending(self, transaction):
        transaction.now_ms = wall_clock_ms()
        for word in _WORDS[:PENDING_PLANS]:
            proposal = self._proposal("write", f"rm -r build/{word}", "Clear the stale build")
            transaction.apply(Story(Plan(new_id())), replace(proposal, approval_timeout_ms=DAY_MS))
        while transaction.size < self._events:
            self._open_session(transaction)

    def _open_session(self, transaction):
        self._session, self._workspace = sessions.Session.mint(), self._random.choice(_WORKSPACES)
        sessions.enter(transaction, self._session, samples.AGENT, self._workspace)

    def _proposal(self, kind, command, why):
        place = {"session_id": self._session.id, "workspace": self._workspace}
        proposal = samples.propose(command, _VERDICTS[kind], engine=self._engine, why=why, **place)
        code, (stage,) = CODE_OF_KIND[kind], proposal.ruling.stages
        return replace(
            proposal,
            decision=replace(proposal.decision, kind=kind, risk=RISKS[kind], codes=(code,)),
            ruling=replace(
                proposal.ruling, reasons=(CODES[code],), stages=(replace(stage, kind=kind),)
            ),
        )

    def _add_plan(self, transaction, kind, command, why, line):
        pick = self._random
        word, number = pick.choice(_WORDS), pick.randrange(1, 200)
        names = {"word": word, "n": number, "file": f"src/{word}/{word}_{number}.py"}
        proposal = self._proposal(kind, command.format_map(names), why)
        story = transaction.apply(Story(Plan(new_id())), proposal)
        if story.plan.request:
            story = self._answer(transaction, story)
        if story.plan.end:
            return
        story = transaction.apply(story, samples.start(self._engine))
        argv = proposal.ruling.words
        stdout = f"{line.format_map(names)}\n" * pick.randrange(1, 16) if line else ""
        changes = _CHANGE[argv[0]](names["file"]) if kind == "write" else None
        status, exit_code, duration_ms = self._ending(kind)
        finish = samples.finish(self._engine, stdout.encode(), status, exit_code, changes)
        signal = -exit_code if exit_code < 0 else None
        summary = replace(finish.summary, duration_ms=duration_ms, signal=signal)
        outcome = replace(finish.outcome, stages=(StageEnd(argv, self._workspace, exit_code),))
        transaction.now_ms += duration_ms
        transaction.apply(story, replace(finish, summary=summary, outcome=outcome))

    def _answer(self, transaction, story):
        chance, by = self._random.random(), self._random.choice(_APPROVERS)
        if chance < 0.02:
            transaction.now_ms = story.plan.deadline_ms
            return transaction.apply(story, c.Expire())
        transaction.now_ms += self._random.randrange(800, 9000)
        approval_id = story.plan.request.approval_id
        if chance < 0.12:
            return transaction.apply(story, c.Deny(by, approval_id, "Not before the release."))
        return transaction.apply(story, c.Approve(by, approval_id))

    def _ending(self, kind):
        chance = self._random.random()
        if kind != "project":
            failed = kind == "read" and chance < 0.05
            return "failed" if failed else "succeeded", int(failed), self._random.randrange(1, 30)
        if chance < 0.05:
            return "timed_out", -15, 20_000
        failed = chance < 0.3
        return "failed" if failed else "succeeded", int(failed), self._random.randrange(300, 9000)
