"""A generated project: tracked source in a packed repository, and an ignored `node_modules`."""

import os
import random
import sysconfig
import time
from functools import cache
from pathlib import Path

from tests.support import git

TRACKED_FILES, MEAN_FILE_BYTES = 2400, 19_000
PACKAGES, FOLDERS_A_PACKAGE, FILES_A_FOLDER = 900, 5, 9


def make_project(root, scale=1):
    """Returns the tracked files. Scale 1 has 2,400, of 46 MB, and 40,500 in `node_modules`."""
    pick, text, tracked = random.Random(0), _source_text(), []
    # git reads a file again at every status while it is as new as the index.
    earlier = (time.time() - 60,) * 2
    for number in range(round(TRACKED_FILES * scale)):
        path = root / f"src/part{number // 200}/area{number // 8}/module{number}.py"
        size = min(round(pick.expovariate(1 / MEAN_FILE_BYTES)), len(text) // 2)
        start = pick.randrange(len(text) - size)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"# Module %d\n%s\n" % (number, text[start : start + size]))
        os.utime(path, earlier)
        tracked.append(path)
    for package in range(round(PACKAGES * scale)):
        for place in range(FOLDERS_A_PACKAGE):
            folder = root / f"node_modules/package{package}" / (f"lib{place}" if place else "")
            folder.mkdir(parents=True)
            for number in range(FILES_A_FOLDER):
                (folder / f"file{number}.js").write_bytes(b"export const n = %d;\n" % number)
    (root / ".gitignore").write_text("node_modules/\n")
    git(root, "init", "--quiet")
    # This sends every file straight into one pack, as a clone has them.
    git(root, "-c", "core.bigFileThreshold=1", "add", ".")
    git(root, "commit", "--quiet", "--message", "Add the modules")
    return tracked


@cache
def _source_text():
    library = Path(sysconfig.get_path("stdlib"))
    return b"".join(path.read_bytes() for path in sorted(library.glob("*.py")))
