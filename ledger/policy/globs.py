"""Pathname expansion, as bash does it, without looking outside the boundary."""

import fnmatch
import locale
import os
import re
from contextlib import suppress

from ledger.files import entries
from ledger.policy.paths import MAX_PATH_CHARACTERS, Paths, resolve
from ledger.shell.ast import quoted, too_large
from ledger.shell.budget import Budget
from ledger.shell.state import is_pattern

MAX_ENTRIES = 500_000
_CLASSES = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:space:]": " \t-\r",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9a-fA-F",
}


def check_start(paths: Paths, work: Budget, cwd: str, pattern: str) -> tuple[()]:
    """A plan keeps its globs as written; only the folder that each starts from is judged."""
    fixed = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
    _folder(paths, cwd, fixed[: fixed.rfind("/") + 1], work)
    return ()


def expand(paths: Paths, collation: str, cwd: str, pattern: str) -> list[str]:
    if len(pattern) > MAX_PATH_CHARACTERS:
        raise too_large(f"A glob is over {MAX_PATH_CHARACTERS:,} characters")
    found, scanned, is_listed = [""], 0, False
    for index, name in enumerate(pattern.split("/")):
        if index:
            found = [path + "/" for path in found]
        if not (is_listed := is_pattern(name)):
            found = [path + name for path in found]
            continue
        matches = re.compile(fnmatch.translate(_for_fnmatch(name))).match
        folders, found = found, []
        for folder in folders:
            listing = entries(_folder(paths, cwd, folder)) if _exists(cwd, folder) else []
            if (scanned := scanned + len(listing) + 1) > MAX_ENTRIES:
                raise too_large(f"The glob {quoted(pattern)} visits over {MAX_ENTRIES:,} files")
            found += (
                folder + entry.name
                for entry in listing
                if matches(entry.name) and (entry.name[0] != "." or name[0] == ".")
            )
    if not is_listed:
        for folder in {path[: path.rfind("/") + 1] for path in found}:
            if _exists(cwd, folder):
                _folder(paths, cwd, folder)
        found = [path for path in found if _exists(cwd, path)]
    return _sorted(found, collation)


def _exists(cwd: str, path: str) -> bool:
    return os.path.lexists(os.path.join(cwd, path))


def _folder(paths: Paths, cwd: str, folder: str, work: Budget | None = None) -> str:
    real = resolve(cwd, folder, work)
    if not paths.may_read(real):
        raise paths.outside(folder)
    return real


def _for_fnmatch(name: str) -> str:
    name = re.sub(r"\[:[a-z]+:\]", lambda match: _CLASSES.get(match[0], match[0]), name)
    return name.replace("[^", "[!")


def _sorted(paths: list[str], collation: str) -> list[str]:
    if collation.partition(".")[0] not in ("", "C", "POSIX"):
        # Nothing else in this process collates, so the setting can stay.
        with suppress(locale.Error, ValueError, OSError):
            locale.setlocale(locale.LC_COLLATE, collation)
            return sorted(paths, key=locale.strxfrm)
    return sorted(paths, key=os.fsencode)
