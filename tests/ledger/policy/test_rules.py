import random
import shutil
import subprocess

import pytest

from ledger.policy.programs.archives import ARCHIVES
from ledger.policy.programs.awk import side_effect
from ledger.policy.programs.git import GIT_READS
from ledger.policy.programs.options import table
from ledger.policy.programs.reads import READS
from ledger.policy.programs.sed import script_effects
from ledger.policy.programs.writes import CHANGES

RULES = (*READS, *ARCHIVES, *CHANGES, *GIT_READS)


def test_every_rule_agrees_with_its_examples(make_policy):
    policy = make_policy()
    wrong = []
    for rule in RULES:
        assert rule.match and rule.no_match
        for example in (*rule.match, *rule.no_match):
            decision = policy.judge(example).decision
            if (decision.kind == rule.kind) != (example in rule.match):
                wrong.append((rule.id, example, decision.reasons))
            elif example in rule.match and rule.id not in [s.rule for s in decision.stages]:
                wrong.append((rule.id, example, decision.rule))
    assert wrong == []


def test_rules_name_only_options_that_they_list():
    for rule in RULES:
        named = f"{rule.writes} {rule.waits} {rule.lists} {rule.follows} {rule.picks}".split()
        assert set(named) <= set(table(rule.options)), rule.id


def test_no_program_has_two_rules():
    programs = [name for rule in (*READS, *ARCHIVES, *CHANGES) for name in rule.programs.split()]
    assert len(programs) == len(set(programs))


def has_sandbox_option(*argv):
    return shutil.which(argv[0]) and subprocess.run(argv, input=b"").returncode == 0


def test_sed_scripts_that_we_pass_also_pass_gnu_seds_own_sandbox(tmp_path):
    if not has_sandbox_option("sed", "--sandbox", "p"):
        pytest.skip("needs GNU sed")
    pieces = [*"/|[]\\;;werpai{}1,$!:b#xg \n", "s/a/b/", "s/", "s|", "[^", "[:alpha:]", "y/", "w f"]
    generator = random.Random(3)
    scripts = {"".join(generator.choices(pieces, k=generator.randint(2, 9))) for _ in range(20_000)}
    passed = sorted(s for s in scripts if set("wer") & set(s) and not script_effects(s))
    assert len(passed) > 300
    for script in passed[:: len(passed) // 300]:
        done = subprocess.run(["sed", "--sandbox", "-e", script], input=b"", capture_output=True)
        assert b"sandbox" not in done.stderr, script


@pytest.mark.parametrize(
    "program",
    [
        "{ print $1 > $2 }",
        '{ printf("%s", $1) >> "f" }',
        '{ print $1,\n $2 > "f" }',
        '{ print | "sh" }',
        '{ "id" | getline x }',
        '{ getline x < "../x" }',
        '{ x = 1system("id") }',
        'BEGIN { ARGV[1] = "../x"; ARGC = 2 } 1',
        'BEGIN { f = "sys" "tem"; @f("id") }',
        '{ x = a / 2; system("id"); y = b / 2 }',
        '{ if (1) /"/; system("id"); y = /"/ }',
        '{ x++ / 2; system("id"); y = 1 / 2 }',
        '/#/ { system("id") }',
        '/[/]"/ { system("id") } #"',
        '{ print "a" > "/dev/stderr" "x" }',
        '{ x = 0xAgetline < "../x" }',
        '{ x = a\r/ 2; system("id"); y = b / 2 }',
        '{ x = case / 2; system("id"); y = b / 2 }',
        '@load "filefuncs"',
    ],
)
def test_awk_side_effects_are_found(program):
    assert side_effect(program)


@pytest.mark.parametrize(
    "program",
    [
        "NR >= 10 && NR <= 20",
        '/^impl/,/^}\\s*$/ { if (NR > 3) { print NR ": " $0; exit } }',
        "{ s += $1; n++ } END { s /= n; print s }",
        "{ print (s + 1) / NR, length($0) / 2 }",
        '{ sub(/[^/]+$/, ""); print "system | >" }',
        "/x/ { getline; print }\nlength > 80",
        '{ print "late" > "/dev/stderr" }',
    ],
)
def test_plain_awk_programs_pass(program):
    assert side_effect(program) == ""


def test_a_pattern_that_looks_like_an_option_gets_the_form_that_works(decide):
    assert "put -e before it" in decide("rg -n --dry-run src").reasons[0]
    assert decide("rg -n -e --dry-run src").verdict == "run"


@pytest.mark.parametrize(
    ("command", "rule"), [("sed -n p a", "read.sed"), ("sed -i s/a/b/ a", "write.sed")]
)
def test_a_rule_is_named_for_what_the_stage_does(decide, command, rule):
    assert decide(command).rule == rule
