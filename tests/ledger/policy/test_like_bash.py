"""Every line gives bash's own output, messages, exit code and files, whoever runs it."""

import asyncio
import os
import random
import re
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.anyio

PLAIN = r"""
echo a\ b 'c  d' "e  f" f#g # comment
printf '[%s]\n' '' "" a""b $ "a$" ^$ \$x == {} {a} @{u} HEAD~2 "~" a=b "\q" '{a,b}'
printf '[%s]' * src/*.py */ */*.txt ./*.txt src/../b* "*" \* no*ne .e* 'two '* "?"* s*/absent
false && echo no || echo yes; true || echo no && echo yes; echo -n a; echo --- b
cd src; pwd; cd ..; ls; cd src/ && cat c.txt ../a; cd .
cd absent || echo failed; cd a; cd src; printenv PWD OLDPWD
ls absent 2>&1 | wc -l; ls absent 2>/dev/null; echo x >&2; echo y >/dev/null; ls absent |& wc -l
ls absent a 2>&1 >/dev/null | wc -l; ls a &>/dev/null; wc -l < a; cat < absent; tr a b <<< "a c"
absent-program | wc -l; absent-program; ./absent; ./a
test -f a && [ ! -d a ] && [ -z '' ]; yes | head -1
echo 1 > f; echo 2 >> f; ls absent 2> e; ls a absent &> g; ls absent &>> g; echo x > absent/f
mkdir -p d/e && cp *.txt d && mv d/b.txt d/e; sed -i.bak s/one/1/ d/e/*; rm d/t*; sort a > a
echo a >| f > g; echo b > src; cat a | tee h | wc -l
git log --format=%s -2; git branch; git stash list; git config core.bare; git reflog --format=%gs
""".strip().split("\n")
PLAIN += (
    "echo a\\\nb \\\n c &&\n\n  echo d |\n cat\n\\ls a",
    "cat <<E; cat <<'F' | wc -c\n\\$x \\\" \"q\" 'r' \\\\\nEx \\\nE\nE\n$(x)\nF\necho end",
    "cat <<-E > f\n\tindented\n\tE\ncat <<E\nE",
    'echo "$(cat <<\'EOF\'\na ) " $b\n\nEOF\n)"x',
)
# Each of these would give another result if we started its programs ourselves.
JUST_PAST_PLAIN = r"""
echo --version
echo -e 'a\u00e9\E'
printf '%q %d\n' 'a b' 0x1
printf '\x'
printf 'a\n' extra
[ a -foo b ]
test -v HOME
pwd -x
true --help
kill -l 9
echo [[:punct:]]* [!a]* ?.txt
echo "*"* ~+ x=~+ {a,b}
cd src | cat; pwd
cd src > made; ls
cd src; cd -
mkdir d; ln -s d l; cd l; pwd; cd ..; pwd
cat a > *.txt
> empty
echo a > ''
echo a 3> f; echo b >& g; cat <> h; echo c >&-
ls absent 2> e > /dev/stderr
! true
x=1
""".strip().split("\n")
JUST_PAST_PLAIN += ("cat <<E\nnever closed", "cat <<E\n$((1 + 1))\nE")
ONCE_WRONG = r"""
cp a a.txt; mkdir -p out && mv a.txt b.txt $_
mkdir vendor; touch vendor/v.log x.log; find . -path ./vendor -prune -o -name '*.log' -delete
mkdir -p m/a/b/c; find m -type d -empty -delete
x=--version; echo "$x" >> f
(yes) | head -1
touch _under; ls [[:punct:]]*; command -v cd
wc -l $(git ls-files); ls | while read f; do echo "<$f>"; done; diff <(sort a) b.txt; echo $((2+3))
false | true; echo ${PIPESTATUS[0]}
(sleep 0.05; echo up > ready) & until [ -s ready ]; do sleep 0.01; done; cat ready
set -e; f() { false; echo on; }; x=$(f); (false); touch late
select x in a; do :; done < /dev/null; declare -A m=([k]=v); echo ${m[k]} $"t"; eval 'touch e'
""".strip().split("\n")
READS_IN_BASH = r"""
wc -l $(git ls-files '*.p*'); git ls-files | while IFS= read -r f; do head -1 "$f"; done
for f in *.txt; do echo "-- ${f%.txt}"; sed -n 1p "$f"; done | nl; diff <(sort a) <(uniq a)
n=0; for i in {1..3} $(seq 2); do n=$((n + i * $(wc -l < a))); done; let n++; (( n > 3 )) && echo $n
for ((i = 1; i < 3; i++)); do sed -n "${i}p" a; [[ $i -eq 1 && a == a* ]] || break; done
show_it() { local f=$1; case $f in *.txt|a) cat "$f";; *) return 3;; esac; }; show_it a; show_it z
set -euo pipefail; d=src; [ -d $d ] && find $d -name '*.txt' -exec grep -c x {} + ; ls absent; pwd
find . -name '*.txt' -print0 | sort -z | xargs -0 -n1 sh -c 'echo "$1"; wc -l < "$1"' _
git log --format=%s -n $((1 + 1)) $(git rev-parse HEAD); git -C $PWD status -sb
echo a | xargs git log --oneline --; o=-rn; sort $o -k2 a; p=-x; rg -c -e "$p" -e fig -- $PWD/a
(cd src && cat ../a) | tail -1; LC_ALL=C timeout 20 sort a; env TZ=UTC date +%Z; bash -lc 'git tag'
list=(a b.txt); printf "${#list[@]} %s\n" "${list[@]}" `echo x` $'a\tb'
awk -v n="$#" 'NR > n' $(echo a); git stash list; git remote -v; git -c color.ui=never reflog -1
command -v git ls absent; which git; git --version; f=+%Y; date -d @0 "$f"; cut -d"/$e" -f1 a
[[ 'a b' =~ ^(a|c)\ b$ ]] && echo "${BASH_REMATCH[1]}"
f1() { local -r x=$1; f2; }; f2() { local l=(a "$x"); ls "${l[@]}"; }; f1 src
x='$(touch made)'; declare -a l=("$x" $x); declare -A m=("$x" 1); echo "${l[@]}" "${e:-'a'}"
n=$(grep -c 'e 1' a); w=$(ls | wc -l | tr -d ' '); echo $((n + w + $(stat -c %s a 2>/dev/null)))
n=$(grep -n fig a | cut -d: -f1 | tr -dc 0-9); sed -n "$((n - 1))p" a; awk -F$'\t' '{print $1}' a
IFS=$'\n'; for f in $(ls); do [ $? -eq 0 ] && find "$f" -type f -exec nl {} +; done
""".strip().split("\n")
READS_IN_BASH += ("[[ -f a &&\n -d src ]] && ls",)
WORDS = (
    *("a", "b.txt", "src", "*.txt", "./src/*", "no*", "'a b'", '"a  b"', "a\\ b", '""', '"it\'s"'),
    *(
        "'\"'",
        "\\;",
        "'|'",
        '"&&"',
        "\\#",
        "a#b",
        "é",
        "'$V'",
        '"\\$V"',
        '"\\n"',
        "=",
        "2",
        "{",
        "}",
    ),
    *("-n", "-", "*", "\\*", "[", "!", "%", ":", "/", "$", "~", ",", "?", "]"),
)


def generated(seed):
    """A line that is plain, or only just is not."""
    pick = random.Random(seed).choice

    def command():
        words = " ".join(pick(("", "", *WORDS[:23])) + pick(WORDS) for _ in range(pick((1, 2, 3))))
        start = pick((f"printf '[%s]' {words}", f"echo {words}", f"touch -c ./x{pick(WORDS[:9])}"))
        start = pick(
            (start, start, "false", "pwd", "cd src", "cat a *.txt absent", "cat <<< 'a b'")
        )
        ends = ("", "", "", " 2>/dev/null", " >&2", " > f", " >> f 2>&1", " | sort", " |& wc -c")
        return start + pick(ends)

    joins = ("; ", " && ", " || ", "\n", " # c\n", " &&\n")
    return command() + "".join(pick(joins) + command() for _ in range(pick((0, 1, 2))))


def contents(folder):
    paths = (path for path in folder.rglob("*") if ".git" not in path.parts)
    return {str(p): (p.lstat().st_mode, p.is_file() and p.read_bytes()) for p in paths}


async def compare(terminal, files, command):
    """Run it in bash, put the files back, and run it through term-mcp."""

    def observed(exit_code, done):
        # Each shell puts its own name before its messages.
        stderr = re.sub(r"(?m)^(term-mcp|bash: line \d+): ", "", done.stderr)
        seen = (exit_code, done.stdout, stderr, contents(files))
        if seen[3] != before:
            for path in set(files.iterdir()) - {files / ".git"}:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            for name, (_, data) in sorted(before.items()):
                os.mkdir(name) if data is False else Path(name).write_bytes(data)
        return seen

    before = contents(files)
    theirs = terminal.bash(command)
    expected = observed(theirs.returncode, theirs)
    ours = await terminal.run(command)
    assert ours.refusal is None, (command, ours.refusal.reasons)
    assert observed(ours.exit_code, ours) == expected, command
    return ours


@pytest.fixture
async def trusted(make_terminal):
    return await make_terminal(APPROVAL_MODE="trusted")


async def test_plain_lines(trusted, files):
    for command in PLAIN:
        assert not (await compare(trusted, files, command)).in_bash, command


async def test_lines_just_past_the_plain_set(trusted, files):
    for command in JUST_PAST_PLAIN:
        assert (await compare(trusted, files, command)).in_bash, command


async def test_lines_that_an_imitation_got_wrong(make_terminal, files):
    terminal = await make_terminal(APPROVAL_MODE="trusted", SANDBOX="auto")
    for command in ONCE_WRONG:
        await compare(terminal, files, command)


async def test_reads_in_bash_stay_reads(confined, files):
    for command in READS_IN_BASH:
        result = await compare(confined, files, command)
        assert (result.in_bash, result.decision.kind) == (True, "read"), command


async def test_generated_lines(trusted, files):
    in_bash = []
    for command in map(generated, range(120)):
        if trusted.policy.judge(command).decision.codes != ("outside_workspace",):
            in_bash.append((await compare(trusted, files, command)).in_bash)
    assert in_bash.count(False) > 50 and in_bash.count(True) > 10


async def test_stdin_reaches_the_first_reader_only(trusted):
    for command in ("echo start; cat; cat", "read a; xargs -n1 echo $a; cat"):
        await trusted.agrees_with_bash(command, stdin="a b\nc d\n")


async def test_names_that_are_not_utf8_survive(trusted, files):
    try:
        (files / os.fsdecode(b"caf\xe9.log")).write_text("x\n")
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    await trusted.agrees_with_bash("wc -l *.log caf\udce9.log")
    await trusted.agrees_with_bash("find . -name '*.log' | xargs cat caf\udce9.log")


async def test_a_line_too_long_for_one_argument_reaches_bash(trusted):
    result = await trusted.run(f"x='{'é' * 90_000}'; printf %s \"$x\" | wc -c; cat", stdin="in")
    assert result.stdout.split() == ["180000", "in"]


async def test_death_by_a_signal_is_negative(trusted, files):
    (files / "die.sh").write_text("kill -TERM $$")
    assert (await trusted.run("sh die.sh")).exit_code == -15


@pytest.mark.parametrize("start", ["", "x=1; "])
async def test_nothing_starts_after_a_stop(trusted, files, start):
    run = asyncio.ensure_future(trusted.run(start + "touch started; sleep 60; touch late"))
    while not (files / "started").exists():
        await asyncio.sleep(0.01)
    trusted.job.stop()
    assert (await run).exit_code < 0
    assert not (files / "late").exists()


async def test_globs_can_be_literal(trusted):
    for command in ("echo *.txt", "(echo *.txt)"):
        assert (await trusted.run(command, literal_globs=True)).stdout == "*.txt\n"


async def test_the_record_of_many_stages_is_bounded(terminal):
    result = await terminal.run("cd .; " * 300 + "pwd")
    assert (len(result.stages), result.stages[-1].argv[0]) == (256, "pwd")


@pytest.mark.parametrize(
    "command", ["sed -n 1p -* a > made", "touch made; sed -n 1p -* a", "false && cd src; rm a"]
)
async def test_an_approved_plain_line_does_only_what_it_showed(make_terminal, files, command):
    terminal = await make_terminal(APPROVAL_MODE="confirm")
    (files / "-i").touch()
    before = (files / "a").read_text()
    result = await terminal.run(command)
    assert (result.decision.verdict, result.refusal.codes[0]) == ("ask", "changed_at_start")
    assert (files / "a").read_text() == before
    terminal.bash(command)
    assert not (files / "a").exists() or (files / "a").read_text() != before


async def test_an_approved_plain_line_may_fill_in_its_globs(make_terminal, files):
    terminal = await make_terminal(APPROVAL_MODE="confirm")
    assert (await terminal.run("cd src && rm *.txt && ls")).stdout == "app.py\n"


async def test_a_protected_file_is_caught_once_a_glob_names_it(trusted, files):
    result = await trusted.run("rm -rf .g*")
    assert result.refusal.codes == ("changed_at_start", "protected_path")
    assert (files / ".git/config").exists()
