"""A net change as a patch, as coloured lines, as a table and as JSON."""

from collections.abc import Iterable, Iterator
from typing import Any

from cli.terminal.output import BOLD, CYAN, GREEN, RED, YELLOW, paint
from ledger.patches import Patch
from ledger.text import storable, visible
from projections.display.amounts import counted
from projections.files.diffs import OMISSIONS, NetChange, NetChanges, Omission, notes

Patches = Iterable[tuple[NetChange, Patch | Omission]]
_IN_A_HUNK = {"+": GREEN, "-": RED, "@": CYAN}
_OUTSIDE = "changed outside, perhaps by a person"


def patch_bytes(changes: NetChanges, patches: Patches) -> Iterator[bytes]:
    """`git apply` passes over the lines that begin with #."""
    yield from (f"# {visible(note)}\n".encode() for note in notes(changes))
    for change, patch in patches:
        if change.was_changed_outside:
            yield f"# {visible(change.path)} was {_OUTSIDE}.\n".encode()
        if isinstance(patch, Patch):
            yield patch.text
        else:
            yield f"# {visible(change.path)} was {change.kind}; {OMISSIONS[patch]}.\n".encode()


def terminal_lines(changes: NetChanges, patches: Patches, *, colour: bool) -> Iterator[str]:
    """A file's text is spelled out wherever it could steer the terminal."""
    for part in patch_bytes(changes, patches):
        is_in_hunk = False
        for line in part.decode(errors="surrogateescape").removesuffix("\n").split("\n"):
            is_in_hunk = line.startswith("@@") or (is_in_hunk and not line.startswith("diff "))
            style = _IN_A_HUNK.get(line[:1]) if is_in_hunk else YELLOW if line[0] == "#" else BOLD
            yield paint(visible(line, keep="\t"), style or "", colour and bool(style))


def stat_lines(changes: NetChanges, patches: Patches) -> Iterator[str]:
    added = removed = 0
    for change, patch in patches:
        if isinstance(patch, Patch):
            added, removed = added + patch.added, removed + patch.removed
        size = f"+{patch.added} -{patch.removed}" if isinstance(patch, Patch) else OMISSIONS[patch]
        outside = f"; {_OUTSIDE}" * change.was_changed_outside
        yield f"{change.kind:<8}  {visible(change.path)}  ({size}{outside})"
    yield f"{counted(len(changes.files), 'file')} changed, +{added:,} -{removed:,}"
    yield from map(visible, notes(changes))


def as_json(changes: NetChanges, patches: Patches, *, with_text: bool) -> dict[str, Any]:
    files = []
    for change, patch in patches:
        fields: dict[str, Any] = {"path": storable(change.path), "kind": change.kind}
        fields |= {"entries": change.entries, "before": change.before, "after": change.after}
        fields["changed_outside"] = change.was_changed_outside
        if isinstance(patch, Patch):
            fields |= {"added": patch.added, "removed": patch.removed}
            if with_text:
                fields["patch"] = storable(patch.text.decode(errors="surrogateescape"))
        else:
            fields["omitted"] = patch
        files.append(fields)
    return {
        "files": files,
        "git_files": changes.git_files,
        "rebuilt": {storable(folder): count for folder, count in changes.rebuilt.items()},
        "complete": changes.is_complete,
    }
