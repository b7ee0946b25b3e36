"""`python --version`, `pip show` and `pip list` in a virtualenv, without running any of its code.

The virtualenv is the project's: its pip, and the .pth files that its Python loads, can be anything.
So these start the installed Python behind it, and that Python's own pip.
"""

import os
import re
from collections.abc import Callable
from glob import escape, glob

from ledger.config.git_config import read_config
from ledger.policy.programs.rule import Argv, Effects

PROGRAMS = re.compile(r"(python|pip)[\d.]*")
_PIP_READS = re.compile(
    r"(show( -[fv]| --files| --verbose)*( \w[\w.-]*)+( -[fv]| --files)?"
    r"|list( -e| --editable| --not-required| --format[= ](columns|freeze|json))*)"
)
# pip lists the packages on `sys.path`. The finder keeps Python from importing any of them.
_RUNS_PIP = """\
import importlib.machinery, runpy, sys
pip_folder, packages, *arguments = sys.argv[1:]
sys.path.append(pip_folder)
import pip
class NoModules(importlib.machinery.FileFinder):
    def find_spec(self, *_):
        return None
sys.path[-1] = packages
sys.path_importer_cache[packages] = NoModules(packages)
sys.argv[1:] = ["--disable-pip-version-check", *arguments[2 * (arguments[0] == "-m") :]]
runpy.run_module("pip", run_name="__main__")
"""


def read_virtualenv(
    program: str, argv: Argv, is_installed: Callable[[str], bool]
) -> Effects | None:
    """None unless `program` is in a virtualenv, and can be answered for without it."""
    folder, name = os.path.split(program)
    top = os.path.dirname(folder)
    python = os.path.realpath(f"{folder}/python")
    prefix, python_name = os.path.dirname(os.path.dirname(python)), os.path.basename(python)
    config = read_config(f"{top}/pyvenv.cfg")
    is_python = re.fullmatch(r"python3\.\d+", python_name) and is_installed(python)
    if not (config and is_python and os.path.isfile(f"{prefix}/lib/{python_name}/os.py")):
        return None
    arguments = argv[1:]
    if name.startswith("python"):
        if os.path.realpath(program) != python:
            return None
        if arguments in (("--version",), ("-V",)):
            return Effects("read", "read.version", replacement=(python,))
        arguments = arguments[2:] if arguments[:2] == ("-m", "pip") else ()
    packages = os.path.realpath(f"{top}/lib/{python_name}/site-packages")
    is_read = _PIP_READS.fullmatch(" ".join(arguments)) and os.path.isdir(f"{packages}/pip")
    sees_more = re.search(rb"include-system-site-packages\s*=\s*true", config)
    if not is_read or sees_more or not (pip := _own_pip(escape(prefix), python_name)):
        return None
    replacement = (python, "-I", "-S", "-X", "utf8", "-c", _RUNS_PIP, pip, packages)
    return Effects("read", "read.packages", [(packages, "list")], replacement=replacement)


def _own_pip(prefix: str, python: str) -> str | None:
    """The folder or wheel from which that Python's pip can be imported."""
    installed = (f"lib/{python}/site-packages/pip", "lib/python3/dist-packages/pip")
    wheels = (f"lib/{python}/ensurepip/_bundled/pip-*.whl", "share/python-wheels/pip-*.whl")
    found = (path for place in (*installed, *wheels) for path in glob(f"{prefix}/{place}"))
    return next((path.removesuffix("/pip") for path in found), None)
