"""Expands the `*` of a plain line as bash does, without looking outside the boundary."""

import fnmatch
import locale
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from ledger.files import entries
from ledger.policy.paths import Paths
from ledger.shell.ast import quoted, too_large

MAX_ENTRIES = 500_000


def expand(paths: Paths, environment: Mapping[str, str], cwd: str, pattern: str) -> list[str]:
    def stored(path: str) -> str:
        return paths.stored(os.path.join(cwd, path))

    def checked(folder: str) -> str:
        real = paths.resolve(cwd, folder)
        if not paths.may_read(real) and os.path.lexists(stored(folder)):
            raise paths.outside(folder)
        return real

    found, scanned = [""], 0
    for index, name in enumerate(pattern.split("/")):
        found = [path + "/" * bool(index) for path in found]
        if "*" not in name:
            found = [path + name for path in found]
            continue
        matches = re.compile(fnmatch.translate(re.sub(r"[?\[]", r"[\g<0>]", name))).match
        folders, found = found, []
        for folder in folders:
            listing = entries(checked(folder)) if os.path.isdir(stored(folder)) else []
            if (scanned := scanned + len(listing) + 1) > MAX_ENTRIES:
                raise too_large(f"The glob {quoted(pattern)} visits over {MAX_ENTRIES:,} files")
            found += (
                folder + entry.name
                for entry in listing
                if matches(entry.name) and (entry.name[0] != "." or name[0] == ".")
            )
    if "*" not in name:
        for folder in {path[: path.rfind("/") + 1] for path in found}:
            checked(folder)
        found = [path for path in found if os.path.lexists(stored(path))]
    collation = next(filter(None, map(environment.get, ("LC_ALL", "LC_COLLATE", "LANG"))), "")
    if collation.partition(".")[0] not in ("", "C", "POSIX"):
        # Nothing else in this process collates, so the setting can stay.
        with suppress(locale.Error, ValueError, OSError):
            locale.setlocale(locale.LC_COLLATE, collation)
            return sorted(found, key=locale.strxfrm)
    return sorted(found, key=os.fsencode)
