"""The engine's use of the workspace's history: around each run, and its upkeep."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from anyio import to_thread

from ledger.clock import wall_clock_ms
from ledger.config.boundary import nearest_root
from ledger.config.durations import parse_duration_ms
from ledger.engine.services import Services
from ledger.errors import Problem
from ledger.format.bodies import Stage
from ledger.format.output import Changes
from ledger.plan.actions import Caller
from ledger.policy.decision import Decision
from ledger.store import pruning
from ledger.text import storable
from ledger.workspace import retention
from ledger.workspace.attribution import NO_END_MS, Cause
from ledger.workspace.heartbeat import BEAT_S, heartbeat_file
from ledger.workspace.manifests import Record, record_all
from ledger.workspace.store import NotSaved, removal_lock
from ledger.workspace.summary import summarise
from ledger.workspace.undo.git_refs import git_words

_UPKEEP_EVERY_S = 60
_ACTOR = "term-mcp"
_NAMED_PATHS = 100
_WRITERS_OF_NAMED_FILES = frozenset({">", ">>", "tee", "touch", "mkdir", "cp", "mv", "rm", "sed"})
# The launcher ends a run soon after its timeout, also when the server is dead.
_PAST_TIMEOUT_MS = 60_000


class SaveStopped(Problem):
    code = "save_stopped"


async def save_before(
    services: Services, plan_id: str, decision: Decision, is_stopped: Callable[[], bool]
) -> bool:
    """Save every file, and record what changed before. Raises a Problem if it must not run.

    False if it may run although the scan failed.
    """
    prefix = f"{services.tracker.root}/"
    writes = (stage for stage in decision.stages if stage.kind == "write")
    named = [stage.paths[at] for stage in writes for at in stage.unread][:_NAMED_PATHS]
    until_ms = wall_clock_ms() + decision.timeout_ms + _PAST_TIMEOUT_MS
    top = str(nearest_root(Path(decision.cwd))) if decision.cwd.startswith(prefix) else ""
    cause = Cause(
        stream=plan_id,
        kind="run",
        owner=services.engine_id,
        paths=tuple(storable(p.removeprefix(prefix)) for p in named if p.startswith(prefix)),
        names_all=len(named) < _NAMED_PATHS and all(map(_names_all_it_writes, decision.stages)),
        git_words=git_words(decision.stages),
        checkout=storable(top.removeprefix(prefix)) if top.startswith(prefix) else "",
        until_ms=until_ms if decision.timeout_ms else NO_END_MS,
        background=decision.background,
    )
    begin = partial(services.tracker.begin, cause, check_stop=_stop_check(is_stopped))
    try:
        await _record(services, await to_thread.run_sync(begin))
    except NotSaved as failure:
        if services.settings.save_files:
            raise NotSaved(
                f"Nothing ran, since it could not have been undone: {failure} "
                "The operator can also set SAVE_FILES=false, to write without undo."
            ) from failure
        return False
    return True


@contextmanager
def heartbeat(services: Services, plan_id: str) -> Iterator[None]:
    """Touches the run's file while the block lasts. After a failure it stays, as after a kill."""
    file, loop = heartbeat_file(services.reader.home, plan_id), asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        timer = loop.call_later(BEAT_S, beat)
        with suppress(OSError):
            file.touch()

    timer = loop.call_later(BEAT_S, beat)
    try:
        yield
    finally:
        timer.cancel()
    with suppress(OSError):
        file.unlink()


async def mark_idle(services: Services, plan_id: str, is_idle: bool) -> None:
    """If this fails, the run goes on, and the scan at its end reports the cause."""
    with suppress(Problem):
        due = await to_thread.run_sync(services.tracker.mark_idle, plan_id, is_idle)
        await _record(services, due)


async def changes_after(services: Services, plan_id: str) -> tuple[Record | None, Changes]:
    """The run's manifest, and the short list for its outcome. Raises a Problem if a scan fails."""

    def finish() -> tuple[Record | None, Changes]:
        if (record := services.tracker.end(plan_id)) is None:
            return None, Changes(complete=False)
        return record, summarise(record.manifest)

    return await to_thread.run_sync(finish)


class HistoryUpkeep:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._tracker = services.tracker
        self._due_s = 0.0
        self._is_busy = False

    async def save_ahead(self, is_stopped: Callable[[], bool]) -> None:
        """The first save, so that the first write need not wait for it. That reports any fault."""
        try:
            due = await to_thread.run_sync(self._tracker.catch_up, None, _stop_check(is_stopped))
        except (NotSaved, SaveStopped):
            return
        await _record(self._services, due)
        await to_thread.run_sync(self._tracker.checkpoint)

    async def record_lost_changes(self) -> None:
        """Of the runs that are on record as lost."""
        await _record(self._services, await to_thread.run_sync(self._tracker.recover))

    def take_turn(self) -> bool:
        """Whether `keep_up` is due. It will not be again for a while."""
        has_work = self._tracker.is_open or self._services.settings.keep_output
        is_due = self._tracker.needs_checkpoint or time.monotonic() >= self._due_s
        if self._is_busy or not (has_work and is_due):
            return False
        self._is_busy, self._due_s = True, time.monotonic() + _UPKEEP_EVERY_S
        return True

    async def keep_up(self) -> None:
        """Keep the store and the stored output within their limits."""
        services, tracker = self._services, self._tracker
        now_ms = services.clock()
        try:
            if keep_ms := parse_duration_ms(services.settings.keep_output or ""):
                await services.store.transact(pruning.prune_older, keep_ms, Caller("cli", _ACTOR))
            if tracker.is_open and (expiry := await to_thread.run_sync(self._find_expiry, now_ms)):
                await services.store.transact(retention.record_expiry, expiry, _ACTOR)
                await to_thread.run_sync(self._drop, expiry)
        finally:
            self._is_busy = False

    def _find_expiry(self, now_ms: int) -> retention.Expiry | None:
        tracker, limits = self._tracker, self._tracker.limits
        with tracker.turn():
            if tracker.needs_checkpoint:
                tracker.checkpoint()
            if not retention.is_over_limits(tracker.store, limits, now_ms):
                return None
            with closing(removal_lock(tracker.home)) as lock:
                # A backup holds it for as long as it takes, and no write should wait for that.
                if not lock.take_if_free():
                    return None
            return retention.find_expiry(
                tracker.store,
                tracker.reader,
                now_ms - limits.keep_ms,
                limits.max_bytes,
                tracker.root,
            )

    def _drop(self, expiry: retention.Expiry) -> None:
        with self._tracker.turn():
            retention.drop_expired(self._tracker.store, expiry)


def _names_all_it_writes(stage: Stage) -> bool:
    is_literal = bool(stage.unread) and not stage.patterns
    return stage.kind == "read" or (is_literal and stage.argv[0] in _WRITERS_OF_NAMED_FILES)


async def _record(services: Services, due: list[Record]) -> None:
    if due:
        await services.store.transact(record_all, due)


def _stop_check(is_stopped: Callable[[], bool]) -> Callable[[], None]:
    def check() -> None:
        if is_stopped():
            raise SaveStopped("It was stopped while the workspace's files were being saved.")

    return check
