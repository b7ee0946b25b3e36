import random
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ledger.policy
from ledger.policy.verdict import CODES
from tests.support import ROOT

HIDDEN_SUDO = (
    *("echo $(sudo id)", 'x="`sudo id`"', "cat <<E\n${x:-$(sudo id)}\nE", "f() { exec sudo; }"),
    *("while :; do diff <(sudo id) a; done", "case a in *) sudo id & ;; esac", "sudo id; coproc a"),
    *("[[ $(sudo id) ]]", "echo $(( $(sudo id) ))", "a=($(sudo id))", "ls > $(sudo id)"),
    *("eval sudo id", "trap 'sudo id' EXIT", "bash <<E\nsudo id\nE", 'sh -c "sudo $x"'),
    *("declare -A m=([k]=v); sudo id", "f() { local l=(a); sudo id; }", 'echo $"a"; sudo id'),
    *("select x in a; do sudo id; done", "coproc sudo id", "exec {fd}< a; sudo id"),
    *("exec -a x sudo", "env -C src sudo", "xargs -a a sudo", "/usr/bin/time -v sudo"),
    *("bash +e -O extglob -c 'sudo id'", "echo \"${x:-'a'}\"; sudo id"),
    *("env -S 'sudo id'", "env -vS'-i A=1 sudo' -k", "env --split-string='nice\\_sudo'"),
    *("env - sudo", 'env -S "sudo $x"', "setsid sudo id", "setsid -fw sudo", "ionice -c 3 sudo"),
    *("taskset -c 0 sudo", "chrt -i 0 sudo", "flock -w 1 lock sudo"),
)
MODES = ("inspect", "confirm", "trusted")


@pytest.mark.parametrize(
    ("command", "kind", "risk", "verdicts"),
    [
        ("ls", "read", "low", "run run run"),
        ("sleep 1", "long", "medium", "ask ask run"),
        ("pytest -k /api/v1", "project", "medium", "block ask run"),
        ("ls && touch b", "write", "high", "block ask run"),
        ("git push", "network", "high", "block ask run"),
        ("python -m pip install a", "network", "high", "block ask run"),
        ("ls; sudo ls", "never", "blocked", "block block block"),
    ],
)
def test_each_class_in_each_mode(decide, command, kind, risk, verdicts):
    for mode, verdict in zip(MODES, verdicts.split(), strict=True):
        decision = decide(command, APPROVAL_MODE=mode, ALLOW_NETWORK="true")
        assert (decision.kind, decision.verdict) == (kind, verdict)
        assert decision.risk == ("blocked" if verdict == "block" else risk)
        assert decision.writes == (kind in ("project", "write", "network"))


def test_the_network_needs_its_setting(decide):
    assert decide("git fetch", APPROVAL_MODE="trusted").codes == ("network_off",)
    assert not decide("pytest", APPROVAL_MODE="trusted").network
    on = {"APPROVAL_MODE": "trusted", "ALLOW_NETWORK": "true"}
    commands = ("git fetch", "pytest", "touch a", "ls")
    assert [decide(command, **on).network for command in commands] == [True, True, False, False]


@pytest.mark.parametrize(
    ("level", "choice", "verdict"),
    [
        ("full", "auto", "run"),
        ("partial", "auto", "ask"),
        ("none", "auto", "ask"),
        ("partial", "landlock", "run"),
        ("none", "off", "run"),
    ],
)
def test_trusted_project_code_needs_a_full_or_chosen_sandbox(decide, level, choice, verdict):
    decision = decide("pytest > log", level=level, SANDBOX=choice, APPROVAL_MODE="trusted")
    assert decision.verdict == verdict


def test_timeouts(make_policy):
    judge = make_policy().judge
    assert judge("ls").decision.timeout_ms == 20_000
    assert judge("ls", timeout_seconds=20).decision.verdict == "run"
    longer = judge("ls", timeout_seconds=21).decision
    assert (longer.verdict, longer.kind, longer.timeout_ms) == ("ask", "long", 21_000)
    for seconds in (0, -1, 1801, float("nan"), float("inf")):
        assert judge("ls", timeout_seconds=seconds).decision.codes == ("bad_timeout",)


def test_working_folders(make_policy, files):
    judge = make_policy().judge
    for cwd in ("src", "./src/", f"{files}/src"):
        assert judge("ls", cwd=cwd).decision.cwd == f"{files}/src"
    for cwd, code in (("..", "outside_workspace"), ("a", "bad_cwd"), ("\0", "invalid_text")):
        assert judge("ls", cwd=cwd).decision.codes == (code,)


def test_never_is_blocked_even_in_trusted_mode(make_policy, files):
    (files / "tool").symlink_to("/usr/bin/sudo")
    policy = make_policy(APPROVAL_MODE="trusted", ALLOW_NETWORK="true")
    cases = {
        "never_allowed": [
            "./tool",
            "bash -c 'nice docker ps'",
            "find . -exec sudo {} +",
            *HIDDEN_SUDO,
        ],
        "outside_workspace": [
            *("python ../x", "../x", "dd of=/dev/full", "pytest --junitxml=/tmp/report"),
            *("echo > /tmp/new", "echo > ~/new", "git -C .. commit", "cd / && make"),
        ],
        "protected_path": [
            *("echo > .git/hooks/pre-commit", "echo >> .git/config", "echo > .MCP.json"),
            *("sed -i p .git/config", "sort -o .mcp.json a", "git config core.pager x"),
            *("echo > src/.git", "echo > src/.git/hooks/x", "perl -pi -e 1 .git/config"),
            *("cd .git && tee config", "sed 'w .git/config' a", "git remote add a ext::b"),
            *("git config --global user.name A", "git config --unset core.hooksPath"),
            *("git config set remote.a.url b::c", "git config -f .git/config user.name A"),
        ],
        "wipes_workspace": [
            *(f"rm -rf {files}", "cd src && rm -fR ../*", "find . -delete", "rm -rf $PWD/*"),
            *('(rm -r "$(pwd)")', "find -type f -exec rm {} +"),
            *("rm -rf ./{*,.*}", "rm -rf {,.}*", 'rm -rf "$PWD"/{.[!.]*,*}', "rm -{r,f} *"),
            *("rm -r {a,{b,./*}}", "cd src; rm -r ../{*,a}", 'rm -r "${PWD:?}"/*', "rm -r `pwd`"),
            *("rm -r ~+/*", "setsid rm -rf *", "env -S 'sh -c \"rm -rf *\"'", "env -S rm -r *"),
            *("find ./{*,.*} -delete", "find * -exec rm -r {} +", "rm -r ./[!.]*"),
        ],
    }
    for code, commands in cases.items():
        for command in commands:
            assert policy.judge(command).decision.codes == (code,), command


def test_ordinary_changes_run_in_trusted_mode(make_policy, files):
    (files / ".venv/bin").mkdir(parents=True)
    (files / ".venv/bin/python").symlink_to("/usr/bin/python3")
    (files / "out").symlink_to("../x")
    policy = make_policy(APPROVAL_MODE="trusted")
    for command in (
        ".venv/bin/python -m pytest .",
        "rm out",
        "rm -rf .vscode build/*",
        "rm -rf build/{*,.*} {dist,*.egg-info} $x/{*,a} *.{o,a} a{1..3} ${x:-a,*} ${PWD}x/*",
        "rm -rf " + "{a,b}" * 40,
        "setsid make; env -S 'make -j 2'; env -S \"'\"; flock lock make",
        "find . -name '*.pyc' -delete",
        "find * -name '*.pyc' -delete; find {build,dist}/* -delete; rm -r [!a]*",
        "git add .mcp.json . && git commit -am '/tmp/x is gone'",
        "git checkout -b fix/a && git branch -D b && git stash pop",
        "uv add --offline docker",
        "make > $TMPDIR/log 2>&1",
    ):
        assert policy.judge(command).decision.verdict == "run", command


def test_secret_names(decide):
    for name in (".env", ".env.local", "src/.ENV", "id_ed25519", "tls/server.key", "privkey.pem"):
        assert decide(f"cat {name}").codes == ("secret_file",)
    assert decide("cat .env.example id_rsa.pub cert.pem env.py").verdict == "run"


@pytest.mark.parametrize(
    "command",
    [
        *("source a", "bash -c 'eval ls'", "$x a", "coproc ls", "git whatchanged"),
        *("echo $[1]", "a=([k]=1)", "shopt -s extglob\nls @(a|b)", "ls {fd}> /dev/null"),
    ],
)
def test_valid_bash_that_hides_its_commands_is_project_code(decide, command):
    decision = decide(command, APPROVAL_MODE="trusted")
    assert (decision.verdict, decision.kind) == ("run", "project")


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ("echo it's", "matching `''"),
        ("ls\nfor f in a; echo $f; done", "line 2: syntax error near unexpected token `echo'"),
        ("if true; then\r\n ls\r\nfi\r\n", "end in CRLF"),
        ("grep foo(x) a", "unexpected token `('"),
    ],
)
def test_invalid_bash_is_refused_in_bashs_words(decide, command, fault):
    assert fault in decide(command).reasons[0]


def test_bad_and_oversized_text(make_policy):
    judge = make_policy().judge
    cases = {
        "empty_command": ["", " \n", "# only"],
        "syntax_error": ["echo 'a", 'echo "a', "ls |", "ls )", "if ls; then", "echo $(", "; ls"],
        "invalid_text": ["echo \0", "echo \ud800"],
        "too_large": [
            "x" * 100_001,
            "( " * 40_000,
            "echo " + "$(" * 40_000,
            "echo " + "${a:-" * 19_000,
            "echo " + "$((" * 30_000,
            "env " * 20_000 + "ls",
            "xargs " * 10_000,
            "cat " + "a " * 49_000,
            "ls " + ">a " * 33_000,
            ("cat " + "src/../" * 200 + ";") * 70,
            "if :; then :; " + "elif :; then :; " * 5000 + "fi",
        ],
    }
    for code, commands in cases.items():
        for command in commands:
            assert judge(command).decision.codes == (code,), command[:60]


def test_the_largest_real_commands_are_within_the_limits(make_policy):
    judge = make_policy(APPROVAL_MODE="trusted").judge
    source = "value = table['key'] * 2  # a $NAME\n" * 2500
    for command in (
        f"cat > big.py <<'EOF'\n{source}EOF",
        f"cat > big.py <<EOF\n{source}EOF",
        f'bash -lc "python - <<EOF\n{source}EOF"',
        f'python -c "{source}"',
        "git add " + " ".join(f"src/package/module_{n}.py" for n in range(1000)),
        "for n in {1..300}; do grep -c x src/$n.txt | tail -1; done",
        "\n".join(f"sed -i 's/old_name/new_name/g' src/module_{n}.py" for n in range(300)),
    ):
        assert judge(command).decision.verdict == "run", command[:60]


def test_a_locale_that_splits_text_differently_is_not_harmless(decide):
    assert decide("LC_ALL=en_US.UTF-8 LANG=C sed -n p a").kind == "read"
    assert decide("LC_ALL=zh_CN.GBK sed -n p a").kind == "project"


def test_words_list_the_command_in_order(decide):
    words = decide("A=1 grep 'a b' *.py 2>&1 | wc -l &&\nls\npwd\n").words
    assert words == (
        "A=1",
        "grep",
        "a b",
        "*.py",
        "2>&",
        "1",
        "|",
        "wc",
        "-l",
        "&&",
        "ls",
        ";",
        "pwd",
    )


def test_another_process_reaches_the_same_decision(make_policy):
    for command in ("echo ~ $TMPDIR *", "make > $TMPDIR/log; cat $TMPDIR/log"):
        one, other = (make_policy().judge(command).decision for _ in range(2))
        assert one == other


def check_is_a_verdict(policy, text):
    decision = policy.judge(text).decision
    assert decision.verdict in ("run", "ask", "block")
    assert decision.stages and decision.reasons and set(decision.codes) <= set(CODES)


def test_any_text_gets_a_verdict(make_policy):
    policy = make_policy()

    @settings(max_examples=300, suppress_health_check=list(HealthCheck))
    @given(st.text(st.characters(exclude_categories=())))
    def check(text):
        check_is_a_verdict(policy, text)

    check()


def test_any_mix_of_shell_fragments_gets_a_verdict(make_policy):
    policy = make_policy()
    text = r"""git find xargs sed awk env timeout bash cd rm cp ln mv set export exit command jq
    test uniq for in do done if then fi time stash config -c -C -exec -delete -I -n -e -o -i -t
    -- - {} + \; a .. / . * [ ] ~ $ $a $@ ${ } { , ' " \ ` ( ) < > << <<< >& & | ; = a= 1 ! # $'
    \x \u \0 é ² E"""
    fragments = [*text.split(), "\n", "\udc80", "''"]
    generator = random.Random(1)
    for _ in range(2000):
        words = generator.choices(fragments, k=generator.randint(1, 7))
        first = generator.choice(fragments[:25])
        check_is_a_verdict(
            policy, first + "".join(generator.choice(("", " ", " ")) + w for w in words)
        )


def test_every_code_is_listed_and_documented():
    sources = "".join(path.read_text() for path in Path(ledger.policy.__file__).parent.glob("*.py"))
    assert set(re.findall(r'Refused\(\s*"(\w+)"', sources)) <= set(CODES)
    page = (ROOT / "docs/policy.md").read_text()
    assert [code for code in CODES if f"`{code}`" not in page] == []
