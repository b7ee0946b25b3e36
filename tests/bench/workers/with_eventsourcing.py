"""The same five-event plan in eventsourcing on SQLite: `NAME FOLDER NUMBER...` prints JSON."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

_SYNCHRONOUS_FULL = 2
_PAGE_EVENTS = 5000


class Plan(Aggregate):
    @event("Stated")
    def __init__(self, actor):
        self.actor = actor

    @event("Drafted")
    def draft(self, command, cwd, timeout_ms):
        self.command = command

    @event("Decided")
    def decide(self, verdict, rule, argv):
        self.verdict = verdict

    @event("Started")
    def start(self, sandbox):
        self.status = "running"

    @event("Finished")
    def finish(self, status, exit_code, duration_ms):
        self.status = status


def finished_plan():
    plan = Plan("test-agent 1.0")
    plan.draft("grep -rn TODO src", "/srv/project", 20_000)
    plan.decide("run", "grep", ["grep", "-rn", "TODO", "src"])
    plan.start("full")
    plan.finish("succeeded", 0, 2)
    return plan


def append(app, commits, threads):
    """Events a second, in WAL mode with a sync at each commit, as ours."""
    with app.recorder.datastore.transaction(commit=False) as cursor:
        cursor.execute("SELECT * FROM pragma_synchronous, pragma_journal_mode")
        assert tuple(cursor.fetchone()) == (_SYNCHRONOUS_FULL, "wal")

    def write(_):
        for _ in range(commits // threads):
            app.save(finished_plan())

    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(write, range(threads)))
    seconds = time.perf_counter() - began
    assert app.recorder.max_notification_id() == commits * 5
    return commits * 5 / seconds


def fill(app, events):
    for start in range(0, events // 5, 2000):
        app.save(*(finished_plan() for _ in range(min(2000, events // 5 - start))))


def read(app, events):
    """Events a second, folding every plan from the log in large pages. Nothing is verified."""
    began, plans, finished, start = time.perf_counter(), {}, 0, 1
    while page := app.recorder.select_notifications(start, _PAGE_EVENTS):
        for notification in page:
            step = app.mapper.to_domain_event(notification)
            plan = step.mutate(plans.pop(step.originator_id, None))
            if isinstance(step, Plan.Finished):
                finished += 1
            else:
                plans[step.originator_id] = plan
        start = page[-1].id + 1
    assert finished == events // 5
    return finished * 5 / (time.perf_counter() - began)


if __name__ == "__main__":
    name, folder, *numbers = sys.argv[1:]
    env = {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": f"{folder}/events.db"}
    measure = {"append": append, "fill": fill, "read": read}[name]
    print(json.dumps(measure(Application(env), *map(int, numbers))))
