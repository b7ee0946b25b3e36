"""Our wheel and each peer, installed into environments of their own outside the checkout."""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from functools import cache
from pathlib import Path

from tests.support import ROOT

CACHE = Path(os.environ.get("BENCH_CACHE") or "~/.cache/term-mcp-bench").expanduser().resolve()
PEERS = {
    "mcp-shell-server": ("mcp-shell-server==1.1.14",),
    "cli-mcp-server": ("cli-mcp-server==0.2.5", "mcp<2"),
    "eventsourcing": ("eventsourcing==9.5.6",),
    "nono-py": ("nono-py==0.16.*",),
}
_PACKAGES = ("ledger", "projections", "transport", "cli", "recipes")


@cache
def peer(name):
    """The environment's bin folder."""
    folder = CACHE / name
    _install(folder, "requirements", repr(PEERS[name]), *PEERS[name], afresh=True)
    return folder / "bin"


@cache
def ours():
    """pip builds the wheel from the checkout and installs it, with compiled bytecode."""
    folder, lock = CACHE / "term-mcp", ROOT / "requirements.lock"
    sources = _digest(path for name in _PACKAGES for path in (ROOT / name).rglob("*"))
    dependencies = _digest([ROOT / "pyproject.toml", lock])
    if _install(folder, "requirements", dependencies, "--constraint", lock, ROOT, afresh=True):
        (folder / ".sources").write_text(sources)
    _install(folder, "sources", sources, "--no-deps", "--force-reinstall", ROOT)
    return folder / "bin"


def _digest(paths):
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(paths):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(bytes(path) + path.read_bytes())
    return digest.hexdigest()


def _install(folder, what, wanted, *arguments, afresh=False):
    stamp = folder / f".{what}"
    wanted += sys.version if afresh else ""
    if stamp.exists() and stamp.read_text() == wanted:
        return False
    print(f"Installing {folder.name} into {folder} ...", file=sys.stderr)
    stamp.unlink(missing_ok=True)
    if afresh:
        shutil.rmtree(folder, ignore_errors=True)
        venv.create(folder, symlinks=True)
    pip = [sys.executable, "-I", "-m", "pip", "--python", folder / "bin" / "python"]
    options = ["install", "--quiet", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *options, *arguments], check=True, stdout=sys.stderr)
    stamp.write_text(wanted)
    return True
