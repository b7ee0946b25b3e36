"""The files that a release saved must open, whole, in every later one.

`python -m tests.test_golden_files fixtures/saved-files-0.2.0` made the fixture, for good.
"""

import json
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from ledger.config.settings import load_settings
from tests.cli.test_history import ok, run
from tests.golden import KEPT_FILES
from tests.ledger.workspace.harness import Recorded, write
from tests.support import ROOT


@pytest.mark.parametrize(
    "golden", sorted(ROOT.glob("fixtures/saved-files-*")), ids=lambda p: p.name
)
def test_saved_files_verify_show_and_expire(golden, home, workspace):
    shutil.copytree(golden, home)
    assert json.loads(ok("ledger", "verify", "--json"))["contents"] == 6
    shown = ok("diff", json.loads(ok("ledger", "replay", "--json"))["plan_id"])
    for line in ("-old notes", "+new notes", "-PIN=4711", "+notes.txt", "+++ b/hunter2.txt"):
        assert f"\n{line}\n" in shown
    run("touch made")
    ok("ledger", "prune", "--before", "2100-01-01", "--yes")
    ok("ledger", "verify")
    assert b"PIN=4711" not in (home / "files.db").read_bytes()


def make(target):
    """A plain content, a secret one, a link's target and a redacted path."""
    with tempfile.TemporaryDirectory(prefix="golden-") as scratch:
        root, home = Path(scratch, "project"), Path(scratch, "home")
        write(root, "notes.txt", text="old notes\n")
        write(root, ".env", text="PIN=4711\n")
        settings = load_settings({"WORKSPACE_ROOT": root, "TERM_MCP_HOME": home}, environ={})
        with closing(Recorded(settings, watch=False)) as recorded:
            recorded.tracker._redact = lambda text: text.replace("hunter2", "[REDACTED]")
            with recorded.run():
                write(root, "notes.txt", text="new notes\n")
                write(root, "hunter2.txt")
                (root / ".env").unlink()
                (root / "link").symlink_to("notes.txt")
        target.mkdir()
        for name in (*KEPT_FILES, "files.db"):
            shutil.copy(home / name, target)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
