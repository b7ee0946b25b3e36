"""Finds the repositories that a run made or changed anywhere in the workspace, to be vetted.

The user's `git status` runs what a nested repository's configuration names. Only the workspace's
history knows where those repositories are, and what they held before the run.
"""

import os
from contextlib import suppress

from ledger.errors import Problem
from ledger.format.manifest import FileState, Manifest
from ledger.sandbox.git.vetting import Vetting, may_steer_git
from ledger.text import original
from ledger.workspace.layout import inside_git
from ledger.workspace.manifests import true_changes
from ledger.workspace.tracker import Tracker


def may_hold_repository(manifest: Manifest) -> bool:
    """By names alone, so that most writes go no further."""
    return any(may_steer_git(change.path) or change.true_path for change in manifest.files) or any(
        may_steer_git(f"{folder.path}/{name}")
        for folder in manifest.rebuilt
        for name in folder.names
    )


def vet_repositories(vetting: Vetting, tracker: Tracker, manifest: Manifest) -> None:
    """It blocks. From an event loop, use a thread."""
    with tracker.turn():
        changes, roots = list(true_changes(manifest, tracker.store)), tracker.roots()
        # What was moved out of a git folder is still the user's.
        moved = {
            (os.path.basename(change.path), change.before.blake3): change.before
            for change in changes
            if change.before and not change.after and inside_git(change.path)
        }
        is_new: dict[str, bool] = {}
        before: dict[str, FileState | None] = {}
        for change in changes:
            if change.after:
                path, name = roots.locate(change.path), os.path.basename(change.path)
                is_new[path] = change.before is None
                before[path] = change.before or moved.get((name, change.after.blake3))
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
