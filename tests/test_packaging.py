"""The product as users install it. Needs a package index, for hatchling and the dependencies."""

import json
import os
import re
import subprocess
import sys

import pytest

from ledger.version import VERSION
from tests.bench.driver import StdioClient
from tests.serving import serving
from tests.support import ROOT, git, term_mcp

PACKAGES = ("cli", "ledger", "projections", "transport", "recipes")


def pip(*arguments):
    command = [sys.executable, "-I", "-m", "pip", "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def built_wheel(folder):
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(folder):
    """Of what `git add .` would commit, so that it is the code under test."""
    git(folder, "init", "--quiet")
    git(folder, "--work-tree", ROOT, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "The checkout")
    return f"git+{folder.as_uri()}"


def files_in(root):
    paths = (path for name in PACKAGES for path in (root / name).rglob("*"))
    return {p.relative_to(root) for p in paths if p.is_file() and "__pycache__" not in p.parts}


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installation_works_in_a_workspace_with_packages_of_the_same_names(
    source, tmp_path, workspace, monkeypatch
):
    # Compiling only what is imported, once, is quicker than compiling everything installed.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (folder := tmp_path / "source").mkdir()
    python, environment = os.environ.get("INSTALLING_PYTHON", sys.executable), tmp_path / "venv"
    subprocess.run([python, "-m", "venv", "--without-pip", environment], check=True)
    locked = ("--no-compile", "--constraint", ROOT / "requirements.lock")
    pip("--python", environment / "bin" / "python", "install", *locked, source(folder))
    assert files_in(next(environment.glob("lib/*/site-packages"))) == files_in(ROOT)

    program = str(environment / "bin" / "term-mcp")
    for module in ("tests.support", "tests.serving"):
        monkeypatch.setattr(f"{module}.TERM_MCP", program)
    for name in PACKAGES:
        (workspace / name).mkdir()
        (workspace / name / "__init__.py").write_text("raise SystemExit('shadowed')\n")
    (workspace / "recipes" / "inspect-repository.json").write_text("{}")
    monkeypatch.chdir(workspace)

    assert term_mcp("version").stdout == f"{VERSION}\n"
    # The help imports every command.
    assert "fleet" in term_mcp("--help").stdout
    assert json.loads(term_mcp("demo", "--json").stdout)["ok"]
    recipe = term_mcp("recipe", "run", "inspect-repository")
    assert recipe.returncode == 0 and "?? ledger/" in recipe.stdout
    with StdioClient("term-mcp", [program, "stdio"]) as client:
        result = client.handshake().run("ls cli", "__init__.py")
        assert result["structuredContent"]["status"] == "succeeded"
    with serving() as server:
        page = server.stranger.get("/").raise_for_status().text
        assets = re.findall(r'(?:src|href)="([^":#]+\.\w+)"', page)
        assert assets and all(server.stranger.get(asset).is_success for asset in assets)
    assert json.loads(term_mcp("ledger", "verify", "--json").stdout)["ok"]
