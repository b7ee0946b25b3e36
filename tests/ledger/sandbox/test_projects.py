"""Real tools on the sample projects, through `term-mcp run`, as root and as an ordinary user."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from ledger.sandbox.connection import INTERPRETER
from tests.ledger.sandbox.harness import lacking, plant
from tests.support import ROOT, git

PYTEST_NEEDS = ("pytest", "pluggy", "iniconfig", "packaging", "pygments")
PYTEST_NEEDS_ON_3_10 = ("exceptiongroup", "tomli", "typing_extensions")


@pytest.fixture
def run(user, workspace):
    """`run(sample, command, *tools)` copies the sample in and gives the command's output."""

    def run(sample, command, *tools):
        for tool in tools:
            shutil.which(tool) or lacking(tool)
        shutil.copytree(ROOT / "fixtures" / "workspaces" / sample, workspace, dirs_exist_ok=True)
        result = user.run(command, workspace)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def make_virtualenv_with_pytest(folder):
    """From the files of our own pytest, so that the test needs no network."""
    subprocess.run([INTERPRETER, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for name in PYTEST_NEEDS + (PYTEST_NEEDS_ON_3_10 if sys.version_info < (3, 11) else ()):
        for file in metadata.files(name):
            if ".." not in file.parts and file.locate().exists():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file.locate(), packages / file)
    script = f"#!{folder}/bin/python\nimport pytest\nraise SystemExit(pytest.main())\n"
    os.chmod(plant(folder / "bin" / "pytest", script), 0o755)


def test_pytest_in_a_virtualenv_with_a_loopback_server(run, workspace):
    make_virtualenv_with_pytest(workspace / ".venv")
    assert "3 passed" in run("python", "pytest -q")


def test_npm_test(run):
    assert "pass 1" in run("node", "npm test", "npm")


def test_cargo_test(run):
    assert "1 passed" in run("rust", "cargo test", "cargo", "cc")


def test_make(run):
    assert "hello from C" in run("make", "make", "make", "cc")


def test_git_commit(run, workspace, private_folders):
    plant(private_folders[0] / ".gitconfig", "[user]\nname = Test\nemail = me@example.invalid\n")
    run("make", "git add -A && git commit -m 'Add the sample'")
    log = git(workspace, "-c", "safe.directory=*", "log", "-1", "--format=%ae %s", "--name-only")
    assert log == "me@example.invalid Add the sample\n\nMakefile\nhello.c\n"
