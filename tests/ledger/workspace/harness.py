"""A workspace whose runs are Python functions: the real tracker, ledger and undo, no sandbox."""

import os
import stat
from contextlib import contextmanager

from ledger.config.boundary import Boundary
from ledger.config.policy_file import load_operator_policy
from ledger.engine.history.personal_undo import open_undo
from ledger.format.bodies import UndoTerms
from ledger.ids import new_id
from ledger.plan.lifecycle import Plan
from ledger.plan.plan_events import Story
from ledger.store.writer import Writer
from ledger.workspace.attribution import Cause
from ledger.workspace.manifests import record_all
from ledger.workspace.summary import summarise
from ledger.workspace.tracker import Tracker
from tests.ledger.samples import PERSON, finish, propose, start


class Recorded:
    def __init__(self, settings, *, watch=True):
        self.settings, self.root = settings, settings.workspace_root
        self.writer = Writer(settings.term_mcp_home)
        is_secret = Boundary(settings, load_operator_policy(settings)).is_secret
        self.tracker = Tracker(settings, is_secret, lambda text: text, watch=watch)

    def close(self):
        self.tracker.close()
        self.writer.close()

    def record(self, records):
        self.writer.transact(lambda t: record_all(t, records))
        return records

    def begin(self, **cause):
        engine = self.writer.id
        plan_id = new_id()
        proposal = propose("make", session_id=new_id(), engine=engine, workspace=str(self.root))
        self.writer.transact(
            lambda t: t.apply(t.apply(Story(Plan(plan_id)), proposal), start(engine))
        )
        cause = Cause(stream=plan_id, kind="run", owner=engine, **cause)
        self.due = self.record(self.tracker.begin(cause))
        return plan_id

    def end(self, plan_id):
        (self.last,) = self.record([self.tracker.end(plan_id)])
        self.writer.transact(lambda t: t.act(plan_id, finish(self.writer.id)))
        self.changes = summarise(self.last.manifest)
        return self.last

    @contextmanager
    def run(self, **cause):
        plan_id = self.begin(**cause)
        yield plan_id
        self.end(plan_id)

    def preview(self, *plan_ids, **terms):
        with open_undo(self.settings, UndoTerms(plan_ids, **terms)) as undo:
            return undo.preview()

    def undo(self, *plan_ids, **terms):
        with open_undo(self.settings, UndoTerms(plan_ids, **terms)) as undo:
            return undo.run(PERSON)


def write(root, *paths, text="new\n"):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def picture(root, skip=lambda path: False):
    """Every path with its type, mode and content."""
    found = {}
    for folder, folders, files in os.walk(root):
        for name in (*folders, *files):
            full = os.path.join(folder, name)
            mode, path = os.lstat(full).st_mode, os.path.relpath(full, root)
            if skip(path):
                continue
            if stat.S_ISREG(mode):
                with open(full, "rb") as file:
                    found[path] = mode, file.read()
            else:
                found[path] = mode, os.readlink(full) if stat.S_ISLNK(mode) else None
    return found
