"""One file's change, as static/diff.js draws it."""

import re

from ledger.patches import Patch
from ledger.text import storable
from projections.files.diffs import OMISSIONS, Omission
from transport.console.text import plain, readable

MAX_SHOWN_BYTES = 4 << 20
# The header lines that say more than a file's name and its kind of change do.
_TELLING_HEADERS = ("old mode", "new mode", "new file mode 100755", "new file mode 120000")
# A file that became a link has two.
_HEADER = re.compile(r"^(diff --git .*\n(?:(?!@@ ).*\n)*)", re.MULTILINE)
_ENDS_IN_BARE_LF = re.compile(r"^[ +-].*(?<!\r)\n(?!\\)", re.MULTILINE)


def file_view(path: str, kind: str, patch: Patch | Omission | None) -> dict[str, object]:
    """`path` and `patch` are redacted already. Without a patch, the page asks for it on demand."""
    view: dict[str, object] = {"id": storable(path), "path": readable(path), "kind": kind}
    if patch is None:
        return view
    if isinstance(patch, str):
        return view | {"note": f"Not shown: {OMISSIONS[patch]}."}
    view |= {"added": patch.added, "removed": patch.removed}
    if len(patch.text) > MAX_SHOWN_BYTES:
        return view | {"note": "Too long for a page. `term-mcp diff` prints it."}
    parts = _HEADER.split(patch.text.decode(errors="replace"))
    headers, hunks = "".join(parts[1::2]), "".join(parts[::2])
    modes = [line for line in headers.split("\n") if line.startswith(_TELLING_HEADERS)]
    note = f"{', '.join(modes).capitalize()}." if modes else "" if hunks else "It is empty."
    return view | {"note": note, "hunks": plain(_without_uniform_crlf(hunks))}


def _without_uniform_crlf(hunks: str) -> str:
    """Where the endings are mixed they stay, since they may be all that changed."""
    return hunks if _ENDS_IN_BARE_LF.search(hunks) else hunks.replace("\r\n", "\n")
