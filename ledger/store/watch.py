"""Tells runs and waiters when their plans change, whichever process changed them.

It polls only while something is watched, so an idle server sleeps.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager

import anyio

from ledger.errors import Problem
from ledger.plan.plan_events import Story
from ledger.store.polling import ChangePoller
from ledger.store.reader import Reader, storage_problem

POLL_INTERVAL_S = 0.02
# Added while only background runs are watched, which may be all day.
REST_S = 0.2


class Watch:
    """The newest known state of one plan, shared by everyone in this process who waits on it."""

    def __init__(self, story: Story) -> None:
        self.story = story
        # Why this process cannot take the plan further.
        self.error: Exception | None = None
        self.on_change: Callable[[Story], None] | None = None
        self.holders = 0
        self.seen_version: object = None
        self._changed = asyncio.Event()

    @property
    def can_rest(self) -> bool:
        """Only the run itself watches, and only for a pause or a cancel."""
        plan = self.story.plan
        is_alone = self.holders == 1 and self.on_change is not None
        return is_alone and plan.is_background and not (plan.is_interactive or plan.question)

    def update(self, story: Story) -> None:
        known = self.story
        if (story.plan.length, bool(story.output)) > (known.plan.length, bool(known.output)):
            self.story = story
            if self.on_change:
                self.on_change(story)
            self.wake()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    async def changed(self, within_s: float) -> None:
        """May return early. A timer costs each call less than a cancel scope with a deadline."""
        self._changed.clear()
        timer = asyncio.get_running_loop().call_later(within_s, self.wake)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()


class Watcher:
    def __init__(self, reader: Reader) -> None:
        self.watches: dict[str, Watch] = {}
        self._reader = reader
        self._has_watches = asyncio.Event()

    @contextmanager
    def watch(self, story: Story) -> Iterator[Watch]:
        plan_id = story.plan.id
        watch = self.watches.get(plan_id) or self.watches.setdefault(plan_id, Watch(story))
        watch.update(story)
        watch.holders += 1
        self._has_watches.set()
        try:
            yield watch
        finally:
            watch.holders -= 1
            if not watch.holders:
                del self.watches[plan_id]

    def publish(self, story: Story) -> Story:
        """Pass on a change that this process made, without waiting for the next poll."""
        if watch := self.watches.get(story.plan.id):
            watch.update(story)
        return story

    async def poll(self) -> None:
        async with aclosing(ChangePoller(self._reader.home.path, POLL_INTERVAL_S)) as poller:
            while True:
                if not self.watches:
                    self._has_watches.clear()
                    await self._has_watches.wait()
                elif all(watch.can_rest for watch in self.watches.values()):
                    self._has_watches.clear()
                    with anyio.move_on_after(REST_S):
                        await self._has_watches.wait()
                # Most runs end within one interval, and so are never looked up.
                watched = list(self.watches.values())
                await anyio.sleep(POLL_INTERVAL_S)
                if not any(watch.holders for watch in watched):
                    continue
                try:
                    version = await poller.version()
                except Problem as problem:
                    for watch in self.watches.values():
                        watch.fail(problem)
                    continue
                for watch in watched:
                    if watch.holders and (version is None or watch.seen_version != version):
                        self._catch_up(watch, version)

    def _catch_up(self, watch: Watch, version: object) -> None:
        try:
            watch.update(self._reader.caught_up(watch.story))
            watch.seen_version = version
        except sqlite3.Error as error:
            watch.fail(storage_problem(self._reader.home, error))
        except Problem as problem:
            watch.fail(problem)
