"""Cuts a manifest down to the short list of changed files that an outcome holds."""

from collections import Counter, defaultdict

from ledger.format.manifest import Manifest
from ledger.format.output import Changes, FolderChanges
from ledger.workspace.layout import is_git_data, through_rebuilt_folder
from ledger.workspace.manifests import CREATED, DELETED, MODIFIED, changed_files, unrestorable

MAX_LISTED_FILES = 900
MAX_LISTED_FOLDERS = 100

Folder = tuple[str, ...]
# The changed files of one folder, kind of change and extension: listed or summed up together.
Group = tuple[Folder, int, str]


def summarise(manifest: Manifest) -> Changes:
    groups: defaultdict[Group, list[str]] = defaultdict(list)
    unlisted: Counter[tuple[Folder, int]] = Counter()
    counts = [0, 0, 0]
    for path, kind in changed_files(manifest):
        counts[kind] += 1
        *above, name = path.split("/")
        if is_git_data(path):
            unlisted[tuple(above[: above.index(".git") + 1]), kind] += 1
        else:
            groups[tuple(above), kind, name.rpartition(".")[2] if "." in name else ""].append(path)

    listed: tuple[list[str], ...] = ([], [], [])
    chosen = _worth_listing(groups, manifest)
    for group, paths in groups.items():
        kind = group[1]
        if group in chosen:
            listed[kind].extend(paths)
        else:
            top = through_rebuilt_folder(paths[0])
            unlisted[tuple(top.split("/")) if top else (), kind] += len(paths)
    return Changes(
        created=tuple(sorted(listed[CREATED])),
        modified=tuple(sorted(listed[MODIFIED])),
        deleted=tuple(sorted(listed[DELETED])),
        folders=_summed_up(unlisted),
        counts=(counts[CREATED], counts[MODIFIED], counts[DELETED]),
        complete=manifest.complete,
        overlapped=manifest.overlapped,
        not_saved=tuple(unrestorable(manifest)[:MAX_LISTED_FOLDERS]),
    )


def _worth_listing(groups: dict[Group, list[str]], manifest: Manifest) -> set[Group]:
    """A few changes in a quiet corner say more than thousands in one tree, so they go first."""
    if sum(map(len, groups.values())) <= MAX_LISTED_FILES:
        return set(groups)
    rebuilt = {tuple(folder.path.split("/")) for folder in manifest.rebuilt}
    new_folders = {change.path for change in manifest.files if change.before is None}
    candidates = [group for group in groups if group[0] not in rebuilt]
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
        in_new_folder = "/".join(folder) in new_folders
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
