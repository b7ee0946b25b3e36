"""The plans that a pass over a bundle has begun and not finished.

A plan that nobody runs stays open for ever, so all but the newest wait on disk.
"""

import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any

from ledger.format.events import Public
from ledger.plan.plan_events import Story

PLANS_IN_MEMORY = 256


class OpenPlans:
    def __init__(self) -> None:
        # An unnamed database spills to a temporary file that no other process can open.
        self.scratch = sqlite3.connect("")
        self.scratch.execute("CREATE TABLE plans (id PRIMARY KEY, story)")
        self._newest: dict[str, Story] = {}

    def put(self, story: Story) -> None:
        self._newest[story.plan.id] = story
        if len(self._newest) > PLANS_IN_MEMORY:
            name = next(iter(self._newest))
            row = name, pickle.dumps(self._newest.pop(name))
            self.scratch.execute("INSERT INTO plans VALUES (?, ?)", row)

    def take(self, public: Public[Any]) -> Story | None:
        """Remove the plan that this event continues."""
        if not public.seq:
            return None
        story = self._newest.pop(public.stream, None)
        if story is None:
            name = (public.stream,)
            if row := self.scratch.execute("SELECT story FROM plans WHERE id = ?", name).fetchone():
                self.scratch.execute("DELETE FROM plans WHERE id = ?", name)
                story = pickle.loads(row[0])
        return story

    def __iter__(self) -> Iterator[Story]:
        for (data,) in self.scratch.execute("SELECT story FROM plans"):
            yield pickle.loads(data)
        yield from self._newest.values()

    def close(self) -> None:
        self.scratch.close()
