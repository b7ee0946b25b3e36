"""The manual names what exists, and everything that exists."""

import re

import pytest
from msgspec.structs import replace

from cli.main import COMMANDS, GROUPS
from ledger.config.settings import PARSERS, load_settings
from tests.cli.test_main import command_named
from tests.support import ROOT, term_mcp
from transport.recipes.schema import shipped_paths

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EVERYWHERE = {"--env-file", "--help"}
_FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
_INVOCATION = re.compile(
    r"(?:^ *|\$ |[|&] |\(|=\S+ )(?:term-mcp|\./startup\.sh) ([a-z][^|&;#)\n]*)", re.MULTILINE
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def rows(name, pattern):
    """The cells of each table row whose first cell matches."""
    lines = (ROOT / "docs" / name).read_text().splitlines()
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [row for row in cells if row and re.fullmatch(pattern, row[0])]


def long_options(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def options_of(name):
    return long_options(" ".join(one for p in command_named(name).params for one in p.opts))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", _FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_documented_commands_and_options_are_the_real_ones():
    filters = " ".join(row[0] for row in rows("commands.md", "`--.*"))
    documented = {
        re.match(r"`([a-z ]*[a-z])", row[0])[1]: long_options(row[1].replace("filters", filters))
        for row in rows("commands.md", "`[a-z].*")
        if len(row) == 3
    }
    assert documented == {name: options_of(name) for name in COMMANDS}


def test_the_documented_settings_and_defaults_are_the_real_ones():
    documented = {row[0].strip("`"): row[1] for row in rows("settings.md", "`[A-Z_]+`")}
    assert documented.keys() == PARSERS.keys()
    for name, value in load_settings(environ={}).described().items():
        if value and not value.startswith("/"):
            assert documented[name] == f"`{value}`"
        else:
            assert not documented[name].startswith("`")


def test_the_example_file_has_every_setting_at_its_default(tmp_path):
    lines = re.findall(r"^#([A-Z_]+=.*)", (ROOT / ".env.example").read_text(), re.MULTILINE)
    assert sorted(line.partition("=")[0] for line in lines) == sorted(PARSERS)
    (tmp_path / "all.env").write_text("\n".join(lines))
    for path in (ROOT / ".env.example", tmp_path / "all.env"):
        assert replace(load_settings(env_file=path), env_files=()) == load_settings()


def test_the_recipes_page_lists_the_shipped_ones_and_its_example_runs(workspace, tmp_path):
    page = (ROOT / "docs/recipes.md").read_text()
    assert set(re.findall(r"`(\w+(?:-\w+)+)`", page)) == shipped_paths().keys()
    example = re.search(r"```json(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "example.json").write_text(example)
    (workspace / "src" / "later.py").write_text("# TODO: more\n")
    assert "later.py:1:# TODO" in term_mcp("recipe", "run", tmp_path / "example.json").stdout


@each_page
def test_every_invocation_names_a_real_command_and_its_options(page):
    text = page.read_text()
    spans = re.findall(r"`([^`]+)`", _FENCED.sub("", text).replace("\n", " "))
    code = "\n".join([*_FENCED.findall(text), *spans])
    # What is quoted, or follows `--`, belongs to another program.
    for line in _INVOCATION.findall(re.sub(r""""[^"\n]*"|'[^'\n]*'| -- .*""", "", code)):
        words = line.split()
        name = " ".join(words[:2] if words[0] in GROUPS else words[:1])
        assert name in COMMANDS or name in GROUPS, line
        known = options_of(name) | EVERYWHERE
        assert long_options(line) <= known, line


@each_page
def test_every_link_within_the_project_resolves(page):
    for target in re.findall(r"\]\(([^):]+)\)", _FENCED.sub("", page.read_text())):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([^)#]+)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*")}
