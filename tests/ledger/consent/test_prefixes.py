import json
import random
import subprocess

import pytest

from ledger.engine.sessions import Session
from ledger.errors import BadInput
from ledger.sandbox.connection import INTERPRETER
from projections.display.approval_view import review
from projections.query.history import History
from projections.verification.verifier import verify_ledger
from tests.ledger.samples import PERSON
from tests.support import git, term_mcp

pytestmark = pytest.mark.anyio

PROPOSALS = {
    "python3 -m pytest -q tests": ["pytest"],
    ".venv/bin/pytest -x | tail -3": ["pytest"],
    "timeout 60 npm run lint -- --fix": ["npm run lint"],
    "git add -A && git commit -m 'a b' && git log": ["git add", "git commit"],
    "uv run python -m pytest -q": ["uv run python -m pytest"],
    "cargo test --lib > log": ["cargo test"],
    "python manage.py test app": ["python manage.py test"],
    "python -m unittest discover": ["python -m unittest"],
    "cd src && ./check.sh --all": ["./src/check.sh"],
    "bash scripts/test.sh -v": ["bash scripts/test.sh"],
    "sed -i s/a/b/ README.md": ["sed -i"],
    "mkdir d && cat > d/a <<E\ntext\nE": ["mkdir", "cat >"],
    "tee -a README.md <<E\ntext\nE": ["cat >"],
}
NO_PROPOSAL = """python; python3.12 -c 1; python -; python -m code; python -m pdb a.py; bash; sh -s
bash -c eval; node -e 1; node; .venv/bin/python; ./python; perl -e 1; ruby x; fish; tclsh
uv run python; uv run; uv run bash -c x; npx node; npx -y x; npm exec; npm run; bundle exec ruby
watch make; busybox sh; xvfb-run python; source x; rm -rf src; git -C src commit
git push; npm install; echo a > b; $X a; python /dev/stdin; poetry shell; unknown --flag
git rebase -x make; deno eval 1; curl example.invalid"""


async def test_what_is_proposed_names_one_task_and_never_an_interpreter(desks):
    desk = await desks(ALLOW_NETWORK="true")
    nothing = {line.strip(): [] for line in NO_PROPOSAL.replace("\n", ";").split(";")}
    expected = PROPOSALS | nothing
    assert {line: list(review(await desk.submit(line)).prefixes) for line in expected} == expected


async def test_a_prefix_covers_its_program_in_any_spelling_and_folder(desk, workspace):
    await desk.grant("python -m pytest -q", "pytest")
    for line in (
        *("pytest", "pytest -k 'a; $b' src/*.py", ".venv/bin/pytest -x", "python3 -m pytest"),
        *(f"{workspace}/.venv/bin/python -m pytest", "cd src && pytest 2>&1 | tail -3"),
        *("timeout 9 pytest > /dev/null", "CI=1 pytest"),
    ):
        assert await desk.is_covered(line), line
    for line in (
        "pytest2",
        "./pytest",
        "python -c pytest",
        "cd src && .venv/bin/pytest",
        "uvx pytest",
    ):
        assert not await desk.is_covered(line), line


SECOND = ["touch x", "./x", "make", "rm README.md", "eval ls", "python -c 1", "git commit2"]
SMUGGLERS = [
    *(f"{{0}}{joint}{{1}}" for joint in (";", " && ", "||", " | ", "\n", " |& ", " #\n", " & ")),
    *("{1}; {0}", "({0}; {1})", "{{ {0}; {1}; }}", "if {0}; then {1}; fi", "{0} \\\n; {1}"),
    *("bash -c '{0}; {1}'", "f() {{ {1}; }}; {0}; f", "trap '{1}' EXIT; {0}", "{0} &"),
    *("{0} > x", "{0} >>x", "{0} 2>x", "{0} &>x", "{0} >|x", "{0} 3<>x", ">x {0}", "{0} >&x"),
    *("{0} $({1})", '{0} "`{1}`"', "{0} <({1})", "{0} $(ls)", '{0} "a$(cat README.md)"'),
    *("{0} <<E\n$({1})\nE", "{0} <<E\n$(ls)\nE", '{0} <<<"$(ls)"', "{0} < <(ls)", "{0} $((1))"),
    *("{0} $X", '{0} "${{X:-a}}"', "X=-a; {0} $X", "{0} $HOME", "ls | xargs {0}"),
    *("X=1 {0}", "PATH=. {0}", "LD_PRELOAD=x {0}", "env GIT_DIR=x {0}", "env -i {0}"),
    *("export PYTHONPATH=x; {0}", "PATH=.; {0}", "CI=$({1}) {0}", "for X in a; do {0} $X; done"),
]
HARMLESS = ["{0}", "ls && {0}", "{0}\npwd", "( {0}\n)", "cd src; {0}", "true | cat; {0}"]


async def test_nothing_can_be_smuggled_under_a_prefix(desk):
    granted = ["pytest", "git commit", "mkdir"]
    await desk.grant("pytest && git commit && mkdir a", *granted)
    dice = random.Random(21)
    for smuggler in SMUGGLERS * 3:
        own = " ".join([dice.choice(granted), *dice.sample(["-v", "a", '"b c"', "a\\;b"], 2)])
        around = dice.choice(HARMLESS[:1] if smuggler.endswith("&") else HARMLESS)
        assert await desk.is_covered(around.format(own)), around.format(own)
        line = around.format(smuggler.format(own, dice.choice(SECOND)))
        assert (await desk.submit(line)).plan.status in ("pending", "blocked"), line


async def test_a_remembered_heredoc_covers_other_heredocs_and_no_other_write(desk, workspace):
    story = await desk.submit("cat > a <<E\ntext\nE")
    remember = ("--remember", "1h", "--prefix", "cat >")
    said = term_mcp("approve", story.plan.request.approval_id, *remember).stderr
    assert "Every heredoc that is written to a file" in said
    assert json.loads(term_mcp("grants", "--json").stdout)[0]["prefix"] == "cat >"
    for start in ("cat >> README.md <<'E'", "cd src && cat <<E >b", "tee a >/dev/null <<E"):
        assert await desk.is_covered(f"{start}\nother\nE"), start
    (workspace / "image").write_bytes(b"\0")
    (workspace / "node_modules").mkdir()
    for line in (
        *(
            "cat README.md > a",
            "cat > a <<E\nE\nls > a",
            "cat > a <<E\nE\n> b",
            "cat > a 2>b <<E\nE",
        ),
        *("cat > a <<E\n$(ls)\nE", "sort > a <<E\nE", "cat > a <<E | make\nE", "tee a b <<E\nE"),
        *("cat > image <<E\nE", "cat > node_modules/a <<E\nE"),
    ):
        assert not await desk.is_covered(line), line


async def test_a_grant_covers_nothing_that_undo_would_not_reach(desks, home, tmp_path):
    home.mkdir(mode=0o700)
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").touch()
    (home / "policy.toml").write_text(f'writable = ["{outside}"]')
    desk = await desks()
    await desk.grant("cp README.md a && sed -i d a && git commit", "cp", "sed -i", "git commit")
    assert await desk.is_covered("cd src && cp app.py b && git commit")
    for line in (
        *(f"cp README.md {outside}", f"sed -i d {outside}/*", f"(sed -i d {outside}/*)"),
        *(f"{move} {outside}; git commit" for move in ("cd", "pushd", "builtin cd")),
        f"for d in {outside}; do cd $d; git commit; done",
    ):
        assert not await desk.is_covered(line), line
    assert not await desk.is_covered("git commit", cwd=str(outside))
    request = (await desk.submit("rm a")).plan.request
    term_mcp("approve", request.approval_id, "--remember", "1h").check_returncode()
    unsaved = await desks(SAVE_FILES="false")
    for line in ("rm a", "git commit"):
        assert await desk.is_covered(line) and not await unsaved.is_covered(line), line


async def test_an_option_that_starts_a_program_leaves_the_prefix(desk):
    await desk.grant(
        "sed -i 1e README.md; sed -i s/a/b/ README.md; git rebase main", "sed -i", "git"
    )
    assert await desk.is_covered("sed -i s/c/d/ README.md && git stash")
    for line in ("sed -i 's/c/d/e' README.md", "git rebase -x ./x", "git -c a.b=c add ."):
        assert not await desk.is_covered(line), line


async def test_a_grant_is_bound_to_the_terms_in_force(desks, home, tmp_path):
    listed = {"ALLOW_NETWORK": "listed"}
    home.mkdir(mode=0o700)
    (home / "policy.toml").write_text('allowed_hosts = ["a.example"]')
    desk = await desks(**listed)
    await desk.grant("make test", "make")
    assert await desk.is_covered("make lint")
    for manner in ({"background": True}, {"interactive": True}, {"timeout_seconds": 1700}):
        assert not await desk.is_covered("make lint", **manner), manner
    await desk.grant("make serve", "make serve", background=True)
    assert await desk.is_covered("make serve PORT=1", background=True)
    (other := tmp_path / "other").mkdir()
    for change in (
        *(
            {"ALLOW_NETWORK": "ask"},
            {"ALLOW_NETWORK": "false"},
        ),
        *({"WORKSPACE_ROOT": other}, {"APPROVAL_CHANNELS": "console"}),
    ):
        assert not await (await desks(**listed | change)).is_covered("make lint"), change
    await (await desks()).grant("make test", "make")
    assert not await (await desks(SANDBOX="off")).is_covered("make lint")
    (home / "policy.toml").write_text('allowed_hosts = ["a.example", "b.example"]')
    assert not await (await desks(**listed)).is_covered("make lint")


async def test_an_operators_ask_stands_unless_the_prefix_names_it(desks, home):
    home.mkdir(mode=0o700)
    rule = '[[rule]]\naction = "ask"\nprogram = "git"\nsubcommand = "commit"\nflags = "--amend"'
    (home / "policy.toml").write_text(rule)
    desk, trusted = await desks(), await desks(APPROVAL_MODE="trusted")
    await desk.grant("git commit", "git commit")
    assert not await desk.is_covered("git commit -a --amend")
    assert not await desk.is_covered("git commit *")
    await desk.grant("git commit --amend", "git commit --amend")
    assert await desk.is_covered("git commit --amend -a")
    assert not await trusted.is_covered("git commit --amend -a")


@pytest.mark.parametrize(
    "words", ["", "git com", "commit", "'git", ">", "timeout", "rm *", "a " * 13]
)
async def test_words_that_begin_no_stage_approve_nothing(desks, words):
    desk = await desks(SANDBOX="off")
    story = await desk.submit("timeout 5 git commit > out; rm *")
    with pytest.raises(BadInput, match="Nothing was approved"):
        await desk.approve(story, "git commit", words)
    assert (await desk.engine.story(story.plan.id)).plan.status == "pending"
    assert not History(desk.engine.reader).grants(0)


async def test_revoking_either_of_two_grants_ends_a_plan_that_they_approved(desk, workspace, home):
    await desk.grant("mkdir a && touch b", "mkdir", "touch")
    story = await desk.submit("mkdir c && touch d")
    await desk.engine.revoke(story.plan.approval.grant_ids[1], PERSON)
    assert (await desk.finish(story)).plan.status == "cancelled"
    assert not (workspace / "c").exists() and verify_ledger(home).ok


async def test_a_grant_keeps_its_words_through_a_revision_and_ends_with_an_erasure(desk):
    session = Session.mint()
    story = await desk.grant("git commit -m a", "git commit", session=session)
    await desk.submit("rm -r src", revise=story.plan.id, session=session)
    (listed,) = json.loads(term_mcp("grants", "--json").stdout)
    assert (listed["prefix"], listed["command"]) == ("git commit", "git commit …")
    term_mcp("cancel", story.plan.id).check_returncode()
    term_mcp("ledger", "erase", story.plan.id, "--yes").check_returncode()
    assert term_mcp("grants", "--json").stdout == "[]\n"
    assert not await desk.is_covered("git commit -m b")


async def test_an_edit_test_and_commit_task_takes_three_approvals(desk, workspace):
    git(workspace, "config", "user.name", "Test")
    git(workspace, "config", "user.email", "test@example.invalid")
    (workspace / ".gitignore").write_text(".venv\n__pycache__\n")
    subprocess.run([INTERPRETER, "-m", "venv", "--without-pip", workspace / ".venv"], check=True)
    (workspace / "test_app.py").write_text(
        "import unittest\nfrom src.app import greet\n\nclass Greeting(unittest.TestCase):\n"
        "    def test_it(self):\n        self.assertEqual(greet(), 'Hello!')\n"
    )
    task = {
        "cat src/app.py": 0,
        "sed -i s/hello/Hello/ src/app.py": 0,
        "python3 -m unittest": 1,
        "sed -i 's/Hello/Hello!/' src/app.py": 0,
        ".venv/bin/python -m unittest -v test_app 2>&1 | tail -3": 0,
        "git diff --stat": 0,
        "git add -A && git commit -m 'Greet with feeling'": 0,
        "sed -i 's/hello/Says hello./' README.md && python -m unittest": 0,
        "git commit -am 'Describe it'": 0,
    }
    approvals = 0
    for line, exit_code in task.items():
        story = await desk.submit(line)
        if story.plan.status == "pending":
            approvals += 1
            story = await desk.approve(story, *review(story).prefixes)
        assert (await desk.finish(story)).plan.end.exit_code == exit_code, line
    assert approvals == 3 and git(workspace, "rev-list", "--count", "HEAD") == "3\n"
