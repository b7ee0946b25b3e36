"""A manifest lists each path that changed, as it was before and after.

Paths are relative to the workspace. Contents are named by digest and kept outside the ledger.
"""

from typing import Literal

from msgspec import Struct

from ledger.format.bodies import Private

FileKind = Literal["file", "link", "folder", "other"]
# In a path, this stands for a git folder outside the workspace, wherever that lies.
OUTER_GIT = "../.git"


class FileState(Struct, frozen=True, omit_defaults=True, gc=False):
    """The content of a link is its target."""

    kind: FileKind
    # The permission bits.
    mode: int = 0
    size: int = 0
    # The hex digest of the content. Empty where that was not saved.
    blake3: str = ""
    # A secret file's digest is keyed, so that nobody can test guesses at the secret against it.
    keyed: bool = False

    @property
    def is_restorable(self) -> bool:
        return self.kind == "folder" or bool(self.blake3)


def is_a_folder(state: FileState | None) -> bool:
    return state is not None and state.kind == "folder"


class FileChange(Struct, frozen=True, omit_defaults=True, gc=False):
    path: str
    # Orders the changes to one path across manifests, also those of runs that overlapped.
    step: int
    before: FileState | None = None
    after: FileState | None = None
    # Where redaction changed `path`: the keyed digest under which the true one is saved.
    true_path: str = ""


class RebuiltFolder(Struct, frozen=True, omit_defaults=True, gc=False):
    """The names of the changed files directly in a folder whose contents are never saved."""

    path: str
    created: tuple[str, ...] = ()
    modified: tuple[str, ...] = ()
    deleted: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.created, *self.modified, *self.deleted)


class Manifest(Private, frozen=True, kw_only=True):
    workspace: str
    # What OUTER_GIT stands for, if a path begins with it.
    git_folder: str = ""
    # By path, then by step. A path can stand twice if another scan fell within the run.
    files: tuple[FileChange, ...] = ()
    rebuilt: tuple[RebuiltFolder, ...] = ()
    # False when part of the workspace could not be examined.
    complete: bool = True
    # Another run could write here meanwhile, so some of these changes may be its own.
    overlapped: bool = False
    # The run went on while people worked, so these changes may well be theirs.
    background: bool = False
    # For an outside change: the background runs that were under way, and so may have made it.
    during: tuple[str, ...] = ()
    # For an edit: the host that reported it, and its tool.
    actor: str = ""
    tool: str = ""
