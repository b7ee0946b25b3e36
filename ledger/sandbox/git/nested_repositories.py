"""Finds the repositories that a run made or changed anywhere in the workspace, to be vetted.

The user's `git status` runs what a nested repository's configuration names. Only the workspace's
history knows where those repositories are, and what they held before the run. Where history cannot
look, `unlisted_repositories` stands in for it.
"""

import asyncio
import os
import time
from contextlib import suppress

from anyio import to_thread

from ledger.errors import Problem
from ledger.files import Stamp
from ledger.format.manifest import FileState, Manifest
from ledger.sandbox.git.staged_repositories import staged_stamps
from ledger.sandbox.git.unlisted_repositories import GitFilesBefore, vet_changed_since
from ledger.sandbox.git.vetting import Vetting, may_steer_git
from ledger.sandbox.git.workspace_git import GitRun
from ledger.text import original
from ledger.workspace.layout import inside_git
from ledger.workspace.manifests import true_changes
from ledger.workspace.saver import COARSE_TICK_NS
from ledger.workspace.tracker import Tracker

CHECK_SECONDS = 0.25


class NestedRepositories:
    """Lasts for one run. All are vetted at its end, and the staged ones as soon as they change."""

    def __init__(
        self, git: GitRun, tracker: Tracker, stream: str, before: GitFilesBefore | None
    ) -> None:
        """`before` is given where the workspace could not be scanned before the run."""
        self._before = before
        self._git = git
        self._tracker = tracker
        self._stream = stream
        # A file's time can lag the clock by a tick.
        self._began_ns = time.time_ns() - COARSE_TICK_NS
        self._staged: dict[str, Stamp] = {}
        self._checking: asyncio.Task[None] | None = None
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._tick)

    async def stop_watching(self) -> None:
        self._timer.cancel()
        if self._checking:
            await self._checking

    async def vet(self, manifest: Manifest | None) -> None:
        """`manifest` is None if the run's changes could not be listed."""
        has_unlisted = self._tracker.unlisted_since(self._began_ns)
        if manifest is None or has_unlisted or _may_hold_repository(manifest):
            await to_thread.run_sync(self._vet, manifest)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._tick)
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(to_thread.run_sync(self._check_staged))

    def _check_staged(self) -> None:
        view = self._git.view
        staged = staged_stamps(view.repository.root, view.folders, self._git.search_path)
        if staged != self._staged:
            self._staged, record = staged, None
            with suppress(Problem):
                record = self._tracker.so_far(self._stream)
            self._vet(record.manifest if record else None)

    def _vet(self, manifest: Manifest | None) -> None:
        vetting, tracker = self._git.vetting, self._tracker
        if manifest:
            with suppress(Problem), tracker.turn():
                _vet_listed(vetting, tracker, manifest)
                vet_changed_since(vetting, tracker.unlisted_since(self._began_ns), self._began_ns)
                return
        if self._before:
            self._before.vet(vetting)
        else:
            vet_changed_since(vetting, [tracker.root], self._began_ns)


def _may_hold_repository(manifest: Manifest) -> bool:
    """By names alone, so that most writes go no further."""
    return any(may_steer_git(change.path) or change.true_path for change in manifest.files) or any(
        may_steer_git(f"{folder.path}/{name}")
        for folder in manifest.rebuilt
        for name in folder.names
    )


def _vet_listed(vetting: Vetting, tracker: Tracker, manifest: Manifest) -> None:
    changes, roots = list(true_changes(manifest, tracker.store)), tracker.roots()
    # A path has a change for each scan that found one, and only the first says what was the user's.
    first = {change.path: change.before for change in reversed(changes)}
    last = {change.path: change.after for change in changes}
    # What was moved out of a git folder is still the user's.
    moved = {
        (os.path.basename(path), state.blake3): state
        for path, state in first.items()
        if state and not last[path] and inside_git(path)
    }
    is_new: dict[str, bool] = {}
    before: dict[str, FileState | None] = {}
    for path, after in last.items():
        if after:
            is_new[roots.locate(path)] = first[path] is None
            same = moved.get((os.path.basename(path), after.blake3))
            before[roots.locate(path)] = first[path] or same
    for folder in manifest.rebuilt:
        for names, was_created in ((folder.created, True), (folder.modified, False)):
            paths = (original(os.path.join(folder.path, name)) for name in names)
            is_new |= {f"{tracker.root}/{path}": was_created for path in paths}

    def earlier(path: str) -> bytes | None:
        state = before.get(path)
        if state and state.kind == "file" and state.blake3:
            with suppress(Problem):
                return tracker.store.content(state)
        return None

    vetting.check_changes(is_new, earlier)
