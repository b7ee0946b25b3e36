import asyncio
import copy
import json
from contextlib import closing
from hashlib import sha256

import pytest

from ledger.store.reader import Reader
from tests.ledger.samples import PERSON
from tests.support import term_mcp
from tests.transport.recipes.test_schemas import validator
from transport.recipes.run import all_faults, run_recipe
from transport.recipes.schema import MAX_RECIPE_BYTES, locate, read_recipe, shipped_paths

SAMPLE = json.loads(locate("inspect-repository").read_text())
PROJECT = {
    "package.json": '{\n"scripts": {"test": "vitest"},\n"devDependencies": {"vitest": "3"}\n}\n',
    "vitest.config.ts": "",
    "src/cart.test.ts": "it.only('adds', () => {})\n",
    "src/server.js": "app.listen(3001)\n",
    "node_modules/dep/index.test.js": "it.only('is not ours', () => {})\n",
    "tests/test_app.py": "@pytest.mark.skip\ndef test_greet(): ...\n",
    ".pytest_cache/v/cache/lastfailed": '{"tests/test_app.py::test_totals": true}\n',
    "logs/my app.log": "12:01 ERROR no order 17\n12:02 ERROR no order 94\n12:03 INFO stopped\n",
    ".env.example": "PORT=3000\n",
    ".env": "PORT=4999\n",
    "docker-compose.yml": 'services:\n  web:\n    ports:\n      - "8080:3000"\n',
    "config.toml": "port = 3002\n",
}
FINDINGS = {
    "analyze-logs": ["./logs/my app.log:3", "app.log:2", "2 N:N ERROR no order N", "INFO stopped"],
    "diagnose-tests": ['"test": "vitest"', "test_app.py:1:@pytest.mark.skip", "::test_totals"],
    "discover-javascript-tests": ['"vitest": "3"', "./vitest.config.ts", "cart.test.ts:1:it.only"],
    "inspect-repository": ["## main", "First commit", "1 src\n", "1 src/app.py"],
    "read-only-boundary": ["./link\n", "./.env\n", "\nPATH\n"],
    "verify-port-config": ["PORT=3000", "8080:3000", "port = 3002", "listen(3001)"],
}


def recipe_with(*commands, **limits):
    steps = [{"name": "A step", "command": c, "expected_status": "succeeded"} for c in commands]
    return {**SAMPLE, "steps": steps, "limits": {**SAMPLE["limits"], **limits}}


@pytest.fixture
def save(tmp_path):
    def write(content):
        text = content if isinstance(content, str) else json.dumps(content, indent=2)
        (tmp_path / "recipe.json").write_bytes(text.encode())
        return tmp_path / "recipe.json"

    return write


@pytest.fixture
def allow_touch(home):
    home.mkdir()
    (home / "policy.toml").write_text('[[rule]]\naction = "allow"\nprogram = "touch"\n')


def run_json(*arguments, **variables):
    done = term_mcp("recipe", "run", *arguments, "--json", **variables)
    result = json.loads(done.stdout)
    assert done.returncode == (0 if result["ok"] else 1), done.stderr
    return result


def test_the_list_has_each_shipped_recipe_under_its_own_name():
    listed = json.loads(term_mcp("recipe", "list", "--json").stdout)
    assert [recipe["id"] for recipe in listed] == list(shipped_paths()) == list(FINDINGS)
    for recipe in listed:
        validator("recipe").validate(recipe)
        assert "rg " not in " ".join(step["command"] for step in recipe["steps"])


@pytest.mark.parametrize("name", FINDINGS)
def test_a_shipped_recipe_runs_in_a_bare_repository_and_finds_what_it_is_for(name, workspace):
    assert run_json(name)["ok"]
    for path, text in PROJECT.items():
        (workspace / path).parent.mkdir(parents=True, exist_ok=True)
        (workspace / path).write_text(text)
    (workspace / "link").symlink_to("README.md")
    result = run_json(name)
    printed = "".join(receipt["stdout"] for receipt in result["receipts"])
    assert result["ok"] and not any(receipt["stderr"] for receipt in result["receipts"])
    assert [found for found in FINDINGS[name] if found not in printed] == []
    assert "index.test.js" not in printed and "PORT=4999" not in printed


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from places(child, (*path, key))


def test_we_accept_exactly_what_the_schema_does(save):
    sample, schema = recipe_with("pwd"), validator("recipe")
    sample["steps"][0]["cwd"] = "src"
    missing = object()
    others = (None, True, False, 0, 1, 31, 10.0, 1.5, "", "A b", "x" * 1001, [], {}, {"x": 1})
    for *parents, key in places(sample):
        for other in (missing, *others):
            holder = changed = copy.deepcopy(sample)
            for parent in parents:
                holder = holder[parent]
            holder[key] = other
            if other is missing:
                del holder[key]
            reading = read_recipe(save(changed))
            assert bool(reading.recipe) == (not reading.faults) == schema.is_valid(changed), changed


def test_every_fault_is_reported_with_its_place(save, workspace):
    recipe = recipe_with("pwd", "touch made", "ls", "cat .env", timeout_seconds=31)
    recipe |= {"id": "My Recipe", "note": 1, "permissions": {"mode": "trusted", "writes": False}}
    recipe["steps"][2]["cwd"] = "absent"
    done = term_mcp("recipe", "validate", save(recipe), "analyze-logs", "--json")
    bad, good = json.loads(done.stdout)
    assert (done.returncode, bad["ok"], good["ok"]) == (1, False, True)
    faults = {fault["place"]: fault["message"] for fault in bad["faults"]}
    assert list(faults) == [
        *("id", "permissions.mode", "permissions.network", "limits.timeout_seconds", "note"),
        *("steps[1].command", "steps[2].cwd", "steps[3].command"),
    ]
    assert faults["limits.timeout_seconds"] == "Must be from 1 to 30, not 31."


def test_how_a_file_was_saved_changes_neither_the_recipe_nor_its_digest(save):
    canonical = json.dumps(SAMPLE, sort_keys=True, separators=(",", ":"))
    windows = "\ufeff" + json.dumps(SAMPLE, indent="\t").replace("\n", "\r\n")
    assert read_recipe(save(windows)).recipe.sha256() == sha256(canonical.encode()).hexdigest()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"id": "a",\n}', "trailing comma in object (line 3)"),
        ('{"steps": [], "steps": []}', "'steps' twice"),
        ("[]", "Must be an object"),
        ("", "not JSON"),
        ("[" * 30_000 + "]" * 30_000, "nested too deeply"),
        (" " * MAX_RECIPE_BYTES + "{}", "over the limit"),
    ],
    ids=["comma", "twice", "list", "empty", "deep", "oversized"],
)
def test_a_file_that_is_no_recipe_gets_its_cause(save, text, cause):
    (fault,) = read_recipe(save(text)).faults
    assert cause in fault.message


@pytest.mark.parametrize("command", ["touch a", "ls > a", "sleep 1", "make", "git fetch", "ls ("])
def test_only_reads_pass_whatever_the_operator_allows(save, make_settings, allow_touch, command):
    settings = make_settings(APPROVAL_MODE="trusted", ALLOW_NETWORK=True, SANDBOX="off")
    (fault,) = all_faults(read_recipe(save(recipe_with("pwd", command))), settings)
    assert fault.place == "steps[1].command"


def test_a_read_that_the_operator_wants_to_be_asked_about_is_a_fault(save, make_settings, home):
    home.mkdir()
    (home / "policy.toml").write_text('[[rule]]\naction = "ask"\nprogram = "ls"\n')
    (fault,) = all_faults(read_recipe(save(recipe_with("ls"))), make_settings())
    assert "asks for a person's approval" in fault.message


def test_an_invalid_recipe_runs_no_step(save, workspace, home):
    done = term_mcp("recipe", "run", save(recipe_with("pwd", "touch a")), APPROVAL_MODE="trusted")
    assert (done.returncode, done.stdout) == (1, "")
    assert "steps[1].command: It changes files" in done.stderr and not home.exists()


@pytest.mark.anyio
@pytest.mark.parametrize(("command", "is_stopped"), [("touch made", False), ("pwd", True)])
async def test_a_step_is_cancelled_unstarted_if_it_is_no_longer_a_read_or_after_a_signal(
    save, make_settings, workspace, allow_touch, command, is_stopped
):
    recipe, stop = read_recipe(save(recipe_with(command, "pwd"))).recipe, asyncio.Event()
    if is_stopped:
        stop.set()
    result = await run_recipe(recipe, make_settings(), PERSON, stop, lambda *_: None)
    assert not result.ok and not (workspace / "made").exists()
    assert [(one.status, one.exit_code) for one in result.receipts] == [("cancelled", None)]


def test_a_run_is_recorded_in_inspect_mode_with_its_id_digest_and_limits(save, workspace, home):
    recipe = recipe_with("echo *", "seq 5000", timeout_seconds=30, max_output_bytes=1024)
    recipe["steps"][0]["cwd"] = "src"
    operator = {"APPROVAL_MODE": "trusted", "ALLOW_NETWORK": "true", "WORKSPACE_ROOT": "/absent"}
    result = run_json(save(recipe), "--workspace", workspace, **operator)
    star, long = result["receipts"]
    assert (star["stdout"], star["cwd"]) == ("*\n", f"{workspace}/src")
    assert long["output_truncated"] and len(long["stdout"]) < 1100
    with closing(Reader.open(home)) as reader:
        story = reader.story(long["plan_id"])
    origin, terms = story.private(story.plan.intent).origin, story.plan.terms
    assert origin.recipe_id == SAMPLE["id"]
    assert (
        origin.recipe_sha256 == result["recipe_sha256"] == read_recipe(save(recipe)).recipe.sha256()
    )
    assert (terms.mode, terms.allow_network) == ("inspect", False)
    assert story.private(terms).timeout_ms == 20_000


def test_a_run_ends_at_the_first_step_that_fails_or_outstays_the_limit(save, workspace):
    result = run_json(save(recipe_with("yes", "pwd", timeout_seconds=1)))
    assert [receipt["status"] for receipt in result["receipts"]] == ["timed_out"]
    done = term_mcp("recipe", "run", save(recipe_with("ls absent", "pwd")))
    assert done.returncode == 1 and "stopped at step 1 of 2. It assumes: git" in done.stderr


def test_a_recipes_text_cannot_drive_the_terminal(save, workspace):
    recipe = recipe_with(r"printf '\033[2Jred\r'")
    recipe["steps"][0]["name"] = "\x1b[2Jname"
    assert "== \\e[2Jname\n" in (printed := term_mcp("recipe", "run", save(recipe)).stdout)
    assert "\nred\\r\n" in printed and "\x1b" not in printed


def test_a_name_means_the_shipped_recipe_and_an_unknown_one_lists_them(workspace):
    (workspace / "analyze-logs").write_text("{}")
    assert term_mcp("recipe", "validate", "Analyze-Logs", cwd=workspace).returncode == 0
    assert term_mcp("recipe", "validate", "./analyze-logs", cwd=workspace).returncode == 1
    done = term_mcp("recipe", "run", "analyse-logs")
    assert done.returncode == 2 and "one of analyze-logs, " in done.stderr
