import json

from tests.support import term_mcp


def test_check_prints_verdict_rule_and_stages(workspace):
    done = term_mcp("policy", "check", "git diff --stat | tail -1")
    assert done.returncode == 0
    assert done.stdout.split()[:2] == ["verdict", "run"]
    assert "git diff --stat  [read: git.diff]" in done.stdout


def test_check_runs_and_records_nothing(workspace, home):
    done = term_mcp("policy", "check", "--json", "touch caf\udce9", APPROVAL_MODE="trusted")
    decision = json.loads(done.stdout)
    assert (decision["verdict"], decision["rule"]) == ("run", "write.create")
    assert not list(workspace.glob("caf*"))
    assert not list(home.glob("*"))


def test_a_blocked_command_exits_1_with_its_controls_spelled_out(workspace):
    done = term_mcp("policy", "check", "rm '\x1b[2J'")
    assert done.returncode == 1
    assert "\\e[2J" in done.stdout and "\x1b" not in done.stdout


def test_show_lists_the_rules_in_force(workspace, home):
    home.mkdir()
    (home / "policy.toml").write_text('[[rule]]\naction="allow"\nprogram="npm"\nsubcommand="test"')
    text = term_mcp("policy", "show").stdout
    assert "allow npm test" in text and "git blame" in text
    shown = json.loads(term_mcp("policy", "show", "--json", APPROVAL_MODE="confirm").stdout)
    assert (shown["verdicts"]["write"], shown["verdicts"]["network"]) == ("ask", "block")
    assert shown["operator_rules"][0]["subcommand"] == ["test"]


def test_a_faulty_file_stops_both_commands(workspace, home):
    home.mkdir()
    (home / "policy.toml").write_text("\nrule = oops")
    for arguments in (["show"], ["check", "ls"]):
        done = term_mcp("policy", *arguments)
        assert (done.returncode, done.stdout) == (2, "")
        assert "policy.toml" in done.stderr and "line 2" in done.stderr
