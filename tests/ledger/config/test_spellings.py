import shlex

import pytest

from ledger.config.policy_file import OperatorPolicy, OperatorRule
from ledger.format.bodies import Stage
from ledger.policy.verdict import VerdictRules

ONE_PROGRAM = ["pytest", "python -m pytest", "python3.12 -m pytest", ".venv/bin/pytest"]
ONE_PROGRAM += ["./venv/bin/python -m pytest", "py.test"]


def verdict(action, words, command):
    program, *subcommand = words.split()
    rule = OperatorRule(id="1", action=action, program=program, subcommand=tuple(subcommand))
    rules = VerdictRules(
        mode="confirm",
        allow_network=False,
        network_limit=None,
        sandbox_level="full",
        sandbox_choice="auto",
        operator_policy=OperatorPolicy(rules=(rule,)),
    )
    stage = Stage(argv=tuple(shlex.split(command)), kind="project", rule="project")
    return rules.decide("project", stage)[0]


@pytest.mark.parametrize("words", ONE_PROGRAM)
def test_a_rule_in_any_spelling_matches_every_other(words):
    for command in ONE_PROGRAM:
        assert verdict("allow", words, f"{command} -q") == "run"
        assert verdict("deny", words, f"{command} -q") == "block"


@pytest.mark.parametrize(
    "command",
    [
        *("python -u -m pytest", "python -X dev -Bm pytest", "python -mpytest", "tools/pytest"),
        *("uv run pytest", "uv run --with x python -m pytest", "poetry run pytest", "uvx pytest"),
    ],
)
def test_only_a_deny_matches_what_merely_may_be_the_program(command):
    assert verdict("deny", "pytest", command) == "block"
    assert verdict("allow", "pytest", command) == "ask"


@pytest.mark.parametrize(
    ("words", "command"),
    [
        ("mkdir", "python -m mkdir a"),
        ("git commit", ".venv/bin/git commit"),
        ("code", "python -m code"),
        ("python -m pytest", "python -c pytest"),
        ("pytest", "python -m pytest.evil"),
    ],
)
def test_an_allow_reaches_no_other_code_by_the_same_name(words, command):
    assert verdict("allow", words, command) == "ask"


@pytest.mark.parametrize("command", ["python x.py -m pytest", "uv add pytest", "npm run pytest"])
def test_a_deny_leaves_a_mere_mention_alone(command):
    assert verdict("deny", "pytest", command) == "ask"
