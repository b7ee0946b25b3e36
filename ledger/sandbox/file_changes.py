"""Finds the files that a run created, modified and deleted, by comparing two walks."""

import os
import sys
import time
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from operator import attrgetter
from pathlib import Path

from msgspec import Struct

from ledger.format.output import Changes, FolderChanges

MAX_WALKED_ENTRIES = 1_000_000
MAX_LISTED_FILES = 900
MAX_LISTED_FOLDERS = 100
# The coarsest file times in use, FAT's, advance in steps of two seconds.
FOLDER_SETTLES_NS = 2_000_000_000

CREATED, MODIFIED, DELETED = range(3)
# Where not everything can be listed, these are summed up whole.
_GENERATED_FOLDERS = frozenset(
    {"node_modules", ".venv", "venv", "site-packages", "__pycache__", ".tox", ".mypy_cache"}
)
_GIT_CONFIG_FILES = ("config", "config.worktree")
# The clock that Linux stamps files from. Python has no name for it.
_CLOCK_REALTIME_COARSE = 5
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# A program can set mtime back, but not ctime.
_identity = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_mode", "st_ino")

Folder = tuple[str, ...]
# The changed files of one folder, kind of change and extension: listed or summed up together.
Group = tuple[Folder, int, str]


class _Listing(Struct, frozen=True, gc=False):
    """One folder, with its files packed: a dict for each would take five times the memory."""

    names: str = ""
    fingerprints: Sequence[int] = ()
    subfolders: Sequence[str] = ()
    # While the folder's own fingerprint is this, its names are the same. None if that is unsure.
    own_fingerprint: int | None = None

    def unpacked(self) -> dict[str, int]:
        return dict(zip(self.names.split("/"), self.fingerprints, strict=False))


class Snapshot(Struct, frozen=True):
    """Folders are keyed by relative path with a closing slash; the workspace itself by ""."""

    listings: dict[str, _Listing]
    unexamined: frozenset[str]


_EMPTY = _Listing()
# A third of a walk goes to reading names, so the last walk lends those of unchanged folders.
_last_walk = deque([Snapshot({}, frozenset())], maxlen=1)


def snapshot(workspace: Path) -> Snapshot:
    """Walks breadth first, so that the limit cuts off the deepest folders."""
    known = _last_walk[0].listings
    listings = {}
    unexamined = set()
    waiting = deque([""])
    allowance = MAX_WALKED_ENTRIES
    newest_ns = 0
    root = f"{workspace}/"
    while waiting:
        folder = waiting.popleft()
        try:
            listing, changed_ns = _read_folder(
                root + folder[:-1], known.get(folder, _EMPTY), allowance + 1
            )
        except OSError:
            unexamined.add(folder)
            continue
        allowance -= len(listing.fingerprints) + len(listing.subfolders)
        if allowance < 0:
            unexamined.add(folder)
            break
        listings[folder] = listing
        for name in listing.subfolders:
            waiting.append(f"{folder}{name}/")
        if changed_ns > newest_ns:
            newest_ns = changed_ns
    _outwait_timestamp(newest_ns)
    result = Snapshot(listings, frozenset(unexamined.union(waiting)))
    _last_walk.append(result)
    return result


def _read_folder(path: str, known: _Listing, limit: int) -> tuple[_Listing, int]:
    """The listing, and when a file in it last changed."""
    # Through a descriptor, each file costs the kernel one lookup instead of a whole path.
    descriptor = os.open(path, _OPEN_FOLDER)
    try:
        own_status = os.fstat(descriptor)
        own_fingerprint = hash(_identity(own_status))
        settled = time.time_ns() - own_status.st_ctime_ns > FOLDER_SETTLES_NS
        if own_fingerprint == known.own_fingerprint:
            names = known.names.split("/") if known.names else []
            subfolders = known.subfolders
        else:
            names, subfolders = _read_names(descriptor, limit)
        present = []
        fingerprints = array("q")
        newest_ns = 0
        for name in names:
            try:
                identity = _identity(os.lstat(name, dir_fd=descriptor))
            except FileNotFoundError:
                continue
            present.append(name)
            fingerprints.append(hash(identity))
            if identity[0] > newest_ns:
                newest_ns = identity[0]
    finally:
        os.close(descriptor)
    trusted = own_fingerprint if settled else None
    return _Listing("/".join(present), fingerprints, subfolders, trusted), newest_ns


def _read_names(descriptor: int, limit: int) -> tuple[list[str], Sequence[str]]:
    files: list[str] = []
    subfolders: list[str] = []
    with os.scandir(descriptor) as entries:
        for entry in islice(entries, limit):
            (subfolders if entry.is_dir(follow_symlinks=False) else files).append(entry.name)
    return files, tuple(subfolders)


def _outwait_timestamp(newest_ns: int) -> None:
    """File times advance in ticks. An edit within the tick of the last one would go unseen."""
    if sys.platform == "linux":
        while 0 <= newest_ns - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < 20_000_000:
            time.sleep(0.001)


def compare(before: Snapshot, after: Snapshot) -> Changes:
    groups: defaultdict[Group, list[str]] = defaultdict(list)
    unlisted: Counter[tuple[Folder, int]] = Counter()
    counts = [0, 0, 0]
    for folder, kind, names in _differences(before, after):
        if not names:
            continue
        counts[kind] += len(names)
        git_folder = _through_first(folder, frozenset({".git"}))
        for name in names:
            if git_folder and not _steers_git(folder, name):
                unlisted[git_folder, kind] += 1
            else:
                groups[folder, kind, name.rpartition(".")[2] if "." in name else ""].append(name)

    listed: tuple[list[str], ...] = ([], [], [])
    chosen = _worth_listing(groups, before)
    for group, names in groups.items():
        folder, kind, _ = group
        if group in chosen:
            listed[kind].extend("/".join((*folder, name)) for name in names)
        else:
            unlisted[_through_first(folder, _GENERATED_FOLDERS) or folder, kind] += len(names)
    return Changes(
        created=tuple(sorted(listed[CREATED])),
        modified=tuple(sorted(listed[MODIFIED])),
        deleted=tuple(sorted(listed[DELETED])),
        folders=_summed_up(unlisted),
        counts=(counts[CREATED], counts[MODIFIED], counts[DELETED]),
        complete=not (before.unexamined or after.unexamined),
    )


def _differences(before: Snapshot, after: Snapshot) -> Iterator[tuple[Folder, int, list[str]]]:
    unexamined = before.unexamined | after.unexamined
    for path in before.listings.keys() | after.listings.keys():
        old_listing = before.listings.get(path, _EMPTY)
        new_listing = after.listings.get(path, _EMPTY)
        if old_listing == new_listing:
            continue
        folder = tuple(path.split("/")[:-1])
        # Files that one walk could not see were neither created nor deleted, for all we know.
        lineage = accumulate((f"{name}/" for name in folder), initial="")
        if unexamined and not unexamined.isdisjoint(lineage):
            continue
        old, new = old_listing.unpacked(), new_listing.unpacked()
        yield folder, CREATED, [name for name in new if name not in old]
        yield folder, MODIFIED, [name for name in new if old.get(name, new[name]) != new[name]]
        yield folder, DELETED, [name for name in old if name not in new]


def _through_first(folder: Folder, names: frozenset[str]) -> Folder:
    """`folder` as far as its first part that is one of `names`; empty if none is."""
    if names.isdisjoint(folder):
        return ()
    return folder[: next(i for i, name in enumerate(folder) if name in names) + 1]


def _steers_git(folder: Folder, name: str) -> bool:
    """Hooks and configuration make git run programs, in submodules and work trees too."""
    inside = folder[folder.index(".git") + 1 :]
    if inside[:1] in (("modules",), ("worktrees",)):
        return "hooks" in inside or name in _GIT_CONFIG_FILES
    return inside[:1] == ("hooks",) or (not inside and name in (*_GIT_CONFIG_FILES, "hooks"))


def _worth_listing(groups: dict[Group, list[str]], before: Snapshot) -> set[Group]:
    """A few changes in a quiet corner say more than thousands in one tree, so they go first."""
    if sum(map(len, groups.values())) <= MAX_LISTED_FILES:
        return set(groups)
    candidates = [g for g in groups if ".git" in g[0] or _GENERATED_FOLDERS.isdisjoint(g[0])]
    changes_under: Counter[Folder] = Counter()
    changes_like: Counter[tuple[int, str]] = Counter()
    for group in candidates:
        changes_like[group[1:]] += len(groups[group])
        for depth in range(len(group[0])):
            changes_under[group[0][: depth + 1]] += len(groups[group])

    def rank(group: Group) -> tuple[bool, bool, list[int], bool, Group]:
        folder, size = group[0], len(groups[group])
        is_common = changes_like[group[1:]] > MAX_LISTED_FILES
        crowding = [changes_under[folder[: depth + 1]] for depth in range(len(folder))] + [size]
        in_new_folder = "/".join((*folder, "")) not in before.listings
        return ".git" not in folder, is_common, crowding, in_new_folder, group

    chosen = set()
    room = MAX_LISTED_FILES
    for group in sorted(candidates, key=rank):
        if len(groups[group]) <= room:
            chosen.add(group)
            room -= len(groups[group])
    return chosen


def _summed_up(unlisted: Counter[tuple[Folder, int]]) -> tuple[FolderChanges, ...]:
    """As deep as the limit allows. Past it even at the top, the smallest folders join "."."""
    folders = {folder for folder, _ in unlisted}
    depth = 1
    deepest = max(map(len, folders), default=0)
    while depth < deepest and len({f[: depth + 1] for f in folders}) < MAX_LISTED_FOLDERS:
        depth += 1
    sizes: Counter[Folder] = Counter()
    for (folder, _), count in sorted(unlisted.items()):
        sizes[folder[:depth]] += count
    named = {folder for folder, _ in sizes.most_common(MAX_LISTED_FOLDERS - 1)}
    totals: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for (folder, kind), count in unlisted.items():
        path = "/".join(folder[:depth]) if folder[:depth] in named else ""
        totals[path or "."][kind] += count
    return tuple(FolderChanges(path, *totals[path]) for path in sorted(totals))
