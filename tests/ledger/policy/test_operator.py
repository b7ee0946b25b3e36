import re

import pytest

from ledger.config.policy_file import OperatorPolicy, load_operator_policy, read_operator_policy
from ledger.errors import BadInput
from ledger.policy.verdict import VerdictRules, only_reads, rejudge
from tests.ledger.policy.test_cases import script
from tests.support import ROOT

RULES = """
rule = [
    { action = "allow", program = "npm", subcommand = "test" },
    { action = "deny", program = "npm", flags = ["--update", "-u"], reason = "Keep snapshots." },
    { action = "deny", program = "git", subcommand = "push", flags = ["-f", "--force"] },
    { action = "ask", program = "git", subcommand = "log" },
    { action = "ask", program = "rm" },
    { action = "deny", program = "xargs" },
    { action = "allow", program = "sudo" },
    { action = "allow", program = "curl" },
    { action = "allow", program = "cat" },
]
"""


@pytest.fixture
def write_policy(home):
    def write(text):
        home.mkdir(exist_ok=True)
        (home / "policy.toml").write_bytes(text.encode())
        return home / "policy.toml"

    return write


def test_rules_in_inspect_mode(write_policy, decide):
    write_policy(RULES)
    for command, verdict, code in (
        ("NODE_ENV=test timeout 9 npm test -- a | tail", "run", "operator_allow"),
        ("npm run test", "block", "project_code"),
        ("./npm test", "block", "project_code"),
        ("NODE_OPTIONS=-r./a npm test", "block", "project_code"),
        ("npm test > log", "block", "writes_workspace"),
        ("npm test --upd", "block", "operator_deny"),
        ("git -C src log", "ask", "operator_ask"),
        ("git show log", "run", "read_only"),
        ("rm a", "block", "writes_workspace"),
        ("ls | xargs ls", "block", "operator_deny"),
        ("sudo ls", "block", "never_allowed"),
        ("cat .env", "block", "secret_file"),
        ("curl example.invalid", "block", "network_off"),
    ):
        decision = decide(command)
        assert (decision.verdict, decision.codes) == (verdict, (code,)), command
    assert decide("npm test -u").rule == "operator.2"
    assert decide("npm test -u").reasons[0].endswith("Keep snapshots.")


def test_a_deny_holds_behind_a_wrapper(write_policy, decide):
    write_policy(RULES)
    for command in ("setsid npm test -u", "env -S 'npm test' -u", "flock a npm test -u"):
        assert "operator_deny" in decide(command).codes, command


def test_a_deny_holds_in_any_spelling(write_policy, make_policy):
    write_policy(RULES)
    judge = make_policy(APPROVAL_MODE="trusted", ALLOW_NETWORK="true").judge
    for command in ("git push -uf", "git -C . push a --forc", "env /usr/bin/git push --force"):
        assert judge(command).decision.codes == ("operator_deny",)
    assert judge("git push a").decision.verdict == "run"
    assert judge("rm a").decision.verdict == "ask"


def test_a_rule_meets_commands_at_any_depth_and_arguments_that_are_computed(write_policy, decide):
    write_policy(RULES)
    on = {"APPROVAL_MODE": "trusted", "ALLOW_NETWORK": "true"}
    for command, verdict in (
        ("x=$(git push -f)", "block"),
        ("bash <<'E'\ngit push -f\nE", "block"),
        ("f=-f; git push origin $f", "block"),
        ("git $(echo push) --force", "block"),
        ("for f in *; do rm $f; done", "ask"),
        ('git commit -m "$(date)"', "run"),
    ):
        assert decide(command, **on).verdict == verdict, command


def test_an_allowed_program_opens_the_workspace_to_nothing_else(write_policy, decide, files):
    write_policy(RULES)
    assert decide("for n in 1 2; do npm test; done; ls").verdict == "run"
    (files / "node_modules").mkdir()
    script(files / "node_modules/.bin/nice", "")
    for rest in (
        *("find . $(echo -delete)", "cat $(echo .env)", "(git status)", "[ $1 ]", "nice ls"),
        *("echo x 1< a > /dev/stdout", "tee /dev/stdout < a >&0"),
    ):
        assert decide(f"npm test; {rest}").verdict == "block", rest


@pytest.mark.anyio
async def test_paths_secrets_and_variables(write_policy, make_terminal, files, monkeypatch):
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("KEPT", "no")
    write_policy(
        f'readable = ["{files.parent}/x"]\nsecret_files = ["b.*", "src/"]\n'
        'pass_variables = ["PASSED"]'
    )
    terminal = await make_terminal(APPROVAL_MODE="trusted")
    assert (await terminal.run("cat ../x; echo $PASSED$KEPT")).stdout == "PRIVATE\nyes\n"
    for command in ("echo > ../x", "sed -i p ../x", "cat b.txt", "cat src/app.py"):
        assert (await terminal.run(command)).decision.kind == "never"


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("\n\nreadable = [", "end of document"),
        ("\nrule = x", "line 2"),
        ("readible = []", "'readible' is unknown"),
        ('readable = ["src"]', "'src' in `readable`"),
        ('readable = ["/"]', "overlaps TERM_MCP_HOME"),
        ("secret_files = [1]", "`secret_files` must be"),
        ('pass_variables = ["AUTH_TOKEN"]', "AUTH_TOKEN in `pass_variables`"),
        ('[rule]\naction = "ask"', "[[rule]]"),
        ('\n[[rule]]\naction = "permit"\nprogram = "a"', "rule 1 (line 2), set `action`"),
        ('[[rule]]\naction = "ask"\nprogram = "npm test"', "set `program`"),
        ('[[rule]]\naction = "ask"\nprogram = "a"\nflags = ["force"]', "'force' in `flags`"),
        ('[[rule]]\naction = "ask"\nprogram = "a"\nreadable = []', "out of place"),
        ('[[rule]]\naction = "ask"\nprogram = "a"\nmatch = ["b"]', "contradicts 'b'"),
        ('[[rule]]\naction = "ask"\nprogram = "a"\nmatch = [" "]', "`match` must be"),
        ("a = " + "[" * 5000, "policy file"),
    ],
)
def test_a_faulty_file_names_the_place(write_policy, make_settings, text, place):
    path = write_policy(text)
    with pytest.raises(BadInput) as raised:
        load_operator_policy(make_settings())
    assert str(path) in str(raised.value)
    assert place in str(raised.value)


@pytest.mark.parametrize(
    "keys",
    [
        *(f'program = "git"\nsubcommand = "{text}"' for text in ("*", "pu?h", "a|b", "\uff50")),
        *(f'program = "git"\nsubcommand = "{text}"' for text in ("a, b", "git push", "log\u200b")),
        'program = "git"\nsubcommand = ["push", "pull"]',
        'program = "git"\nsubcommand = "push \u2013force"',
        *(f'program = "git"\nflags = "{text}"' for text in ("--force*", "-f,--force")),
        *(f'program = "{text}"' for text in ("py*", "npm,yarn", "$HOME/x", "bin/", "for")),
    ],
)
def test_a_rule_that_would_match_nothing_is_refused(write_policy, keys):
    with pytest.raises(BadInput, match=r"in rule 1 \(line 1\)"):
        read_operator_policy(write_policy(f'[[rule]]\naction = "deny"\n{keys}'))


@pytest.mark.parametrize("pattern", ["*.{a,b}", "$HOME/x", "conf\\prod", "../x", "!a", "a, b"])
def test_a_secret_file_pattern_that_would_match_nothing_is_refused(write_policy, pattern):
    with pytest.raises(BadInput, match="would match no file"):
        read_operator_policy(write_policy(f"secret_files = ['{pattern}']"))


@pytest.mark.parametrize(
    ("keys", "command"),
    [
        ('subcommand = "Log"', "git log"),
        ('flags = "--Force"', "git push --force"),
        ('subcommand = "push --force"', "git push origin --force"),
        ('subcommand = "add *"\nmatch = "git add *"', "git add *"),
    ],
)
def test_a_deny_matches_what_its_author_meant(write_policy, keys, command):
    path = write_policy(f'[[rule]]\naction = "deny"\nprogram = "git"\n{keys}')
    policy = read_operator_policy(path)
    assert policy.rule_for(tuple(command.split())) and not policy.rule_for(("git", "push", "a"))


def test_only_the_default_file_may_be_missing(make_settings, tmp_path):
    assert load_operator_policy(make_settings()) == OperatorPolicy()
    with pytest.raises(BadInput, match=r"absent\.toml"):
        load_operator_policy(make_settings(POLICY_FILE=tmp_path / "absent.toml"))


def test_the_documented_file_loads_however_it_is_saved(write_policy):
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs/policy.md").read_text(), re.S)[1]
    clean = read_operator_policy(write_policy(text))
    assert clean.rules and clean.readable
    saved = read_operator_policy(write_policy("\ufeff" + text.replace("\n", "\r\n")))
    assert (saved.rules, saved.readable) == (clean.rules, clean.readable)


def test_rejudging_recorded_stages_equals_judging_afresh(write_policy, make_policy, files):
    commands = (
        *("ls", "cat ../x", "cat b.txt", "cat .env", "cat ../x .env", "npm test", "npm test -u"),
        *("git log", "rm b.txt", "cp b.txt c", "echo > ../x", "sudo ls", "echo $(id)", "sleep 1"),
        *("git $x", "npm test $x", "(cat ../x)", "PATH=. ls", "ls ("),
        *("cat ../x; touch a", "cat < ../x", "curl example.invalid", "cp ../x c", "python ../x"),
    )
    texts = ("", RULES, f'readable = ["{files.parent}/x"]\nsecret_files = ["b.txt"]')
    for mode in ("inspect", "trusted"):
        policies, operators = [], []
        for text in texts:
            operators.append(read_operator_policy(write_policy(text)))
            policies.append(make_policy(APPROVAL_MODE=mode))
        for command in commands:
            for seconds in (20, 30):
                decisions = [p.judge(command, timeout_seconds=seconds).decision for p in policies]
                for recorded in decisions:
                    verdicts = [
                        rejudge(
                            recorded.stages,
                            VerdictRules(
                                mode=mode,
                                allow_network=False,
                                network_limit=None,
                                sandbox_level="full",
                                sandbox_choice="auto",
                                operator_policy=operator,
                            ),
                            str(files),
                            is_long=recorded.timeout_ms > 20_000 and only_reads(recorded.stages),
                        )
                        for operator in operators
                    ]
                    assert verdicts == [decision.verdict for decision in decisions], command
