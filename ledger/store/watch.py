"""Tells runs and waiters when their plans change, whichever process changed them.

It polls only while something is watched, so an idle server sleeps.
"""

import asyncio
import sqlite3
from collections.abc import Callable

from ledger.errors import Problem
from ledger.plan.plan_events import Story
from ledger.store.reader import Reader, storage_problem

POLL_INTERVAL_S = 0.02


class Watch:
    def __init__(self, story: Story) -> None:
        self.story = story
        # Why this process cannot take the plan further.
        self.error: Exception | None = None
        self.on_change: Callable[[Story], None] | None = None
        self.holders = 0
        self.seen_version = -1
        self._waiters: list[asyncio.Future[None]] = []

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
        for waiter in self._waiters:
            _resolve(waiter)

    async def changed(self, within_s: float) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters.append(waiter)
        timer = loop.call_later(within_s, _resolve, waiter)
        try:
            await waiter
        finally:
            timer.cancel()
            self._waiters.remove(waiter)


class Watcher:
    def __init__(self, reader: Reader) -> None:
        self.watches: dict[str, Watch] = {}
        self._reader = reader
        self._timer: asyncio.TimerHandle | None = None

    def hold(self, story: Story) -> Watch:
        watch = self.watches.get(story.plan.id)
        if watch is None:
            watch = self.watches[story.plan.id] = Watch(story)
        else:
            watch.update(story)
        watch.holders += 1
        self._arm()
        return watch

    def release(self, watch: Watch) -> None:
        watch.holders -= 1
        if not watch.holders:
            del self.watches[watch.story.plan.id]

    def publish(self, story: Story) -> Story:
        """Pass on a change that this process made, without waiting for the next poll."""
        if watch := self.watches.get(story.plan.id):
            watch.update(story)
        return story

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _arm(self) -> None:
        if self.watches and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(POLL_INTERVAL_S, self._poll)

    def _poll(self) -> None:
        self._timer = None
        self._arm()
        version = None
        for watch in list(self.watches.values()):
            try:
                version = version or self._reader.data_version()
                if watch.seen_version != version:
                    watch.update(self._reader.caught_up(watch.story))
                    watch.seen_version = version
            except sqlite3.Error as error:
                watch.fail(storage_problem(self._reader.home, error))
            except Problem as problem:
                watch.fail(problem)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
