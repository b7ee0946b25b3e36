"""The rules of the layout that import-linter cannot hold."""

import ast
from collections import Counter

from tests.support import ROOT

MAX_MODULES = 20
SOURCES = [
    path
    for package in ("cli", "ledger", "projections", "transport")
    for path in (ROOT / package).rglob("*.py")
]


def test_no_folder_is_too_full_to_take_in():
    modules = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert modules and not [folder for folder, count in modules.items() if count > MAX_MODULES]


def test_no_two_classes_share_a_name():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_bytes())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert names and not [name for name, count in names.items() if count > 1]
