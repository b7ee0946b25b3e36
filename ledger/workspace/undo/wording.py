"""What an undo will do or has done, in the same words for a person, an agent and the ledger."""

from collections.abc import Sequence

from ledger.format.manifest import is_a_folder
from ledger.text import first_few, visible
from ledger.workspace.layout import inside_git, is_git_data, through_rebuilt_folder
from ledger.workspace.undo.git_refs import ref_names
from ledger.workspace.undo.plan import Obstacle, Restoration
from ledger.workspace.undo.undo import UndoPreview

OBSTACLES: dict[Obstacle, str] = {
    "not_saved": "its earlier content was not saved: too large, unreadable, or SAVE_FILES was off",
    "expired": "its earlier content has expired",
    "cannot_save": "what is there now cannot be saved, so it is not overwritten",
    "protected": "it is protected, so only a person can restore it",
    "not_empty": "the folder holds other files",
    "no_folder": "the folder above it cannot be restored",
    "packed": "`git gc` has since packed that ref, so reset or delete it with git",
    "part": "another file of the same database cannot be restored with it",
}
_NAMES_IN_A_SENTENCE = 5


def verb(step: Restoration) -> str:
    return "remove" if step.wanted is None else "restore" if step.now else "bring back"


def step_lines(preview: UndoPreview) -> list[str]:
    """A line for each path, one for all of git's own files, and one that names its refs."""
    steps, lines = preview.plan.steps, []
    for step in steps:
        if not is_git_data(step.path):
            slash = "/" if is_a_folder(step.wanted or step.now) else ""
            lines.append(f"{verb(step):<10}  {visible(step.path)}{slash}")
    if parts := {(inside_git(s.path) or "").split("/")[0] for s in steps if is_git_data(s.path)}:
        lines.append(f"{'restore':<10}  git's own files: {visible(', '.join(sorted(parts)))}")
    files = (step.path for step in steps if not is_a_folder(step.wanted or step.now))
    if refs := ref_names(files):
        lines.append(f"{'take back':<10}  the changes to {some(refs, 20)}")
    return lines


def gaps(preview: UndoPreview) -> list[str]:
    """A sentence for each reason that the undo cannot be whole."""
    left: dict[Obstacle, list[str]] = {}
    for path, obstacle in preview.plan.left:
        left.setdefault(obstacle, []).append(path)
    sentences = [f"Not undone, because {OBSTACLES[o]}: {some(p)}." for o, p in left.items()]
    if folders := sorted({through_rebuilt_folder(path) for path in preview.rebuilt}):
        sentences.append(f"Not undone, because rebuilt folders are not saved: {some(folders)}.")
    if not preview.is_complete:
        sentences.append("Part of the workspace could not be examined, so changes may be missing.")
    if preview.former_git_folder:
        sentences.append(
            f"{visible(preview.former_git_folder)} is no longer the workspace's git folder, so "
            "HEAD, refs, the stash and the index stay as they are."
        )
    return sentences


def conflicts(preview: UndoPreview) -> str:
    """Why only a forced undo would go on, if that is so."""
    sentences = []
    if changed := preview.plan.conflicts:
        sentences.append(
            f"Changed since, by something that this undo does not cover: {some(changed, 20)}."
        )
    if writers := preview.writers:
        sentences.append(
            f"Open for writing in {some(sorted(set(writers.values())))}: {some(sorted(writers))}. "
            "Stop that first, or its later writes would be lost."
        )
    return " ".join(sentences)


def some(paths: Sequence[str], most: int = _NAMES_IN_A_SENTENCE) -> str:
    return visible(first_few(paths, most))
