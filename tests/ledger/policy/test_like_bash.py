"""Whatever we accept gives bash's own output and exit code."""

import asyncio
import os
import random
import shutil

import pytest

pytestmark = pytest.mark.anyio

EXAMPLES = r"""
echo a\ b 'c  d' "e  $LANG" f#g # comment
printf '[%s]' '' "" a""b $EMPTY "$EMPTY"
printf '[%s]' ${EMPTY:-x y} "${EMPTY:-x y}" $ "a$" ^$ \$x == $'a\tb\x41\''
printf '[%s]' {a,b}{1..3} {,x} {a} {} a{b,{c,d}}e "{a,b}" {08..10} {c..a} {1..9..4} {a,"b c"}
printf '[%s]' * src/*.p? [ab]* [!a]* [^a]* */ */*.txt
printf '[%s]' ./*.txt src/../b* "*" \* no*ne .e* [[:upper:]]*
printf '[%s]' ~ ~/x "~" a~ HEAD~2 x=~/y @{u} a=b
V='a  b*'; printf '[%s]' $V "$V" x$V"y"; printenv V; export V; printenv V
A=1 B=$A printenv B; echo "[$A]"; env C=2 printenv C; LC_ALL=C sort a
false; echo $?; ! true; echo $?; false && echo no || echo yes; true || echo no && echo yes
cd src; pwd; cd ..; ls; (cd src; ls); ls a; cd src | cat; cd src && cd - && echo $PWD
cd absent || echo failed; cd a 2>/dev/null; echo $?
ls absent 2>&1 | wc -l; ls absent 2>/dev/null; echo x >&2; echo y >/dev/null; ls absent |& wc -l
ls absent a 2>&1 >/dev/null | wc -l; ls a &>/dev/null; wc -l < a; cat < absent; tr a b <<< "a $LANG"
for f in a *.txt; do echo "-- $f"; head -1 "$f"; done | nl; for d in */; do ls $d; done
{ echo a; ls absent; } 2>&1 | wc -l; (exit 3); echo $?; (ls absent; echo b) 2>/dev/null
{ ls absent; echo a; } 2>&1 >/dev/null | wc -l; { echo a; } >&2; cat a | (cd src && sort -u)
if test -f a; then echo file; elif [ -d a ]; then echo folder; else echo none; fi
false; if false; then :; fi
f=a/b/c.tar.gz; echo ${f%.gz} ${f%.*} ${f%%.*} "${f#*/}" ${f##*/} ${f#a} ${f%x*} ${f#*x} ${U%a}
cd src; echo $(pwd) "$(pwd)/a" `pwd`; ls a | tee /dev/null; uniq --version
V='two words.txt'; [[ -f $V ]] && echo 1; [[ ! -d * ]] && echo 2; [[ -n $U ]]; echo $?
for f in 1 2 3 4; do [ $f = 2 ] && continue; if [ $f = 4 ]; then break; fi; echo $f; done; echo $?
for f in 1 2; do for g in a b; do echo $f$g; break; done; echo | continue; echo on; done; break
false; exit $?
set -e; false || echo kept; if false; then :; fi; { false && true; }; echo on; false; echo not
set -o pipefail; false | true; echo $?; yes | head -1; echo $?; exit 7; echo not
bash -c 'echo "$1|$#|$0"; for x in "$@"; do echo "[$x]"; done' name 'a b' c | cat
sh -ec 'false; ls'
timeout 20 cat a | head -1; nice -n 1 ls a; command ls a; command -v ls absent; stdbuf -oL ls a
echo 'a "b c" d\ e' | xargs -n2 printf '[%s]'; xargs echo empty < /dev/null; true | xargs -r echo no
xargs -I{} echo '<{}>' < a; xargs -L2 echo < a; xargs < a; printf 'a,b c' | xargs -d, -n1 echo
echo a absent | xargs -n1 ls; echo $?; echo "a 'b" | xargs echo; echo $?
printf 'a \nb\nc' | xargs -L1
find . -name '*.txt' -exec grep -q x {} \; -print | sort
find src -type f -print -exec head -1 {} \;
find src -name 'c*' -execdir ls {} \; ; find a -exec false {} +; echo $?; find absent -exec ls {} \;
find . -name .git -prune -o -name '*.txt' -exec sh -c 'echo "$1"; wc -l < "$1"' _ {} \; | cat
git log --format=%s -2; git branch; git stash list; git config core.bare; git reflog --format=%gs
""".strip().split("\n")
SEVERAL_LINES = (
    "cat a | sort | uniq\nls b.txt 2>/dev/null",
    "echo a\\\nb \\\n c &&\n\n  echo d |\n cat\n\\ls a",
    "cat <<E; cat <<'F' | wc -c\n$LANG \\$x \\\" \"q\" 'r' \\\\\nEx\nE\n$(x)\nF\necho end",
    "cat <<-E\n\tindented\n\tE\ncat <<E\nE",
    'echo "$(cat <<\'EOF\'\na ) " $b\n\nEOF\n)"x',
    "for x in a b\ndo\n  echo $x # why\ndone",
)
WORDS = (
    *("a", "b.txt", "src", "*.txt", "./src/*", "?.txt", "[ab]*", "no*", "'a b'", '"a  b"', "a\\ b"),
    *('""', "$V", '"$V"', "${V}x", "$?", "$U", '"${U:-d}"', "{a,b}", "x{1..2}", '"it\'s"', "'\"'"),
    *("\\;", "'|'", '"&&"', "\\#", "a#b", "é", "'$V'", '"\\$V"', '"\\n"', "=", "2", "$'\\t'"),
)
FILTERS = ("sort", "sort -r", "wc -l", "nl -ba", "tr a-f A-F", "grep a", "tail -n 2", "cat", "uniq")


class Grammar:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def words(self):
        count = self.random.randint(1, 4)
        return " ".join(
            self.pick(*WORDS) + self.pick("", "", "", *WORDS[:20]) for _ in range(count)
        )

    def simple(self):
        command = self.pick(
            lambda: f"printf '[%s]' {self.words()}",
            lambda: f"echo {self.words()}",
            lambda: f"ls -d {self.words()}",
            lambda: f"cat {self.pick('a', '*.txt', 'absent', '< b.txt', '$V')}",
            lambda: f"V={self.pick(*WORDS)} printenv V",
            lambda: f"cat <<< {self.pick(*WORDS)}",
            lambda: self.pick("true", "false", "pwd", "grep -c apple a", "test -d src", "cd src"),
            lambda: f"V={self.pick(*WORDS)}",
        )
        return command + self.pick("", "", "", "", " 2>/dev/null", " >/dev/null", " >&2")

    def command(self, depth):
        if not depth or self.random.random() < 0.7:
            return self.simple()
        inner = lambda: self.script(depth - 1)  # noqa: E731
        return self.pick(
            lambda: f"( {inner()} )",
            lambda: f"{{ {inner()}; }}",
            lambda: f"for V in {self.words()}; do {inner()}; done",
            lambda: f"if {inner()}; then {inner()}; else {inner()}; fi",
        )

    def pipeline(self, depth):
        stages = [self.command(depth)]
        while self.random.random() < 0.35:
            stages.append(self.pick(*FILTERS, "xargs -n2 echo x", "xargs -I@ echo x@"))
        return self.pick("", "", "", "", "! ") + " | ".join(stages)

    def script(self, depth):
        text = self.pipeline(depth)
        while self.random.random() < 0.5:
            text += self.pick("; ", " && ", " || ", "\n", " # c\n", " &&\n") + self.pipeline(depth)
        return text


async def test_examples(terminal):
    for command in (*EXAMPLES, *SEVERAL_LINES):
        if all(shutil.which(name) for name in ("timeout", "stdbuf") if name in command):
            await terminal.agrees_with_bash(command)


async def test_generated_command_lines(terminal):
    for seed in range(300):
        await terminal.agrees_with_bash(Grammar(seed).script(2))


async def test_stdin_reaches_the_first_reader_only(terminal):
    await terminal.agrees_with_bash("echo start; xargs -n1 echo; cat", stdin="a b\n")


async def test_names_that_are_not_utf8_survive(terminal, files):
    try:
        (files / os.fsdecode(b"caf\xe9.log")).write_text("x\n")
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    await terminal.agrees_with_bash("wc -l *.log caf\udce9.log; find . -name '*.log' | xargs cat")


async def test_writes(make_terminal, files):
    terminal = await make_terminal(APPROVAL_MODE="trusted")
    copy = shutil.copytree(files, files.parent / "copy")
    command = """echo 1 > f; echo 2 >> f; ls absent 2> e; > empty; { echo a; ls absent; } &> g
    for x in 1 2; do echo $x; done > f2; mkdir -p d/e && cp *.txt d && mv d/b.txt d/e
    find d -name 't*' -delete; ls d/e/* | xargs sed -i.bak s/one/1/; echo t > $TMPDIR/t
    cat f e empty g f2 d/e/* $TMPDIR/t; find d | sort; echo x > absent/f; echo $?"""
    result = await terminal.run(command)
    assert (result.refusal, result.stdout) == (None, terminal.bash(command, cwd=copy).stdout)


async def test_a_missing_program_is_127_and_a_signal_is_negative(make_terminal, files):
    terminal = await make_terminal(APPROVAL_MODE="trusted")
    result = await terminal.run("absent-program | wc -l; absent-program")
    assert (result.stdout.strip(), result.exit_code) == ("0", 127)
    assert "absent-program: command not found" in result.stderr
    (files / "die.sh").write_text("kill -TERM $$")
    result = await terminal.run("sh die.sh; echo $?; sh die.sh")
    assert (result.stdout, result.exit_code) == ("143\n", -15)


@pytest.mark.skipif(not shutil.which("timeout"), reason="needs timeout")
async def test_timeout_covers_a_whole_inline_script(make_terminal):
    terminal = await make_terminal(APPROVAL_MODE="trusted")
    result = await terminal.run("timeout 0.2 sh -c 'sleep 60; echo late'")
    assert (result.stdout, result.exit_code) == ("", 124)


async def test_nothing_starts_after_a_stop(make_terminal, files):
    terminal = await make_terminal(APPROVAL_MODE="trusted")
    run = asyncio.ensure_future(terminal.run("touch started; sleep 60; touch late"))
    while not (files / "started").exists():
        await asyncio.sleep(0.01)
    terminal.job.stop()
    assert (await run).exit_code < 0
    assert not (files / "late").exists()


async def test_globs_can_be_literal(terminal):
    assert (await terminal.run("echo *.txt", literal_globs=True)).stdout == "*.txt\n"


async def test_held_output_is_refused_past_its_limit_and_never_cut(terminal):
    result = await terminal.run("(yes | head -c 17000000) | wc -c")
    assert (result.stdout, result.refusal.codes) == ("", ("changed_at_start", "too_large"))


async def test_the_record_of_many_stages_is_bounded(terminal):
    result = await terminal.run("seq 300 | xargs -n1 true")
    assert (len(result.stages), result.stages[-1].argv[0]) == (256, "xargs")


async def test_a_cleared_write_does_not_cover_another_command(make_terminal, files):
    terminal = await make_terminal(APPROVAL_MODE="confirm")
    (files / "-i").touch()
    result = await terminal.run("touch made; sed -n 1p -* a")
    assert result.refusal.codes == ("changed_at_start", "writes_workspace")
    assert (files / "a").read_text().count("\n") == 4


@pytest.mark.parametrize(
    "command",
    [
        "sed -n 1p -* a > made",
        'F=a; false && F=absent; rm "$F"',
        "F=a; false && F='*.tmp'; rm $F",
        "false && cd src; rm a",
        "echo 'x; rm a' | xargs -I{} sh -c 'touch {}'",
        "echo 'x; git rm -q a' | xargs -I{} sh -c 'git add {}'",
    ],
)
async def test_an_approved_plan_does_only_what_its_stages_showed(make_terminal, files, command):
    terminal = await make_terminal(APPROVAL_MODE="confirm")
    (files / "-i").touch()
    before = (files / "a").read_text()
    result = await terminal.run(command)
    assert (result.decision.verdict, result.refusal.codes[0]) == ("ask", "changed_at_start")
    assert (files / "a").read_text() == before
    terminal.bash(command)
    assert not (files / "a").exists() or (files / "a").read_text() != before


async def test_an_approved_plan_may_fill_in_globs_names_and_statuses(make_terminal, files):
    terminal = await make_terminal(APPROVAL_MODE="confirm")
    result = await terminal.run(
        """for f in *.txt; do cp "$f" "${f%.txt}.bak"; done; for d in s*/; do (cd $d; touch n); done
        false; touch status$?; true | xargs rm -f; ls b.* | xargs -I@ sh -c 'cp @ @.copy'
        find src -name n -execdir mv {} m ';'; find . -name 'two*.bak' -delete
        ls *.bak *.copy status* src/m"""
    )
    assert result.refusal is None
    assert result.stdout.split() == ["b.bak", "b.bak.copy", "b.txt.copy", "src/m", "status1"]


async def test_source_activates_a_virtualenv_without_running_its_script(make_terminal, files):
    terminal = await make_terminal(APPROVAL_MODE="trusted")
    folder = files / "src/tools"
    (folder / "bin").mkdir(parents=True)
    (folder / "pyvenv.cfg").touch()
    (folder / "bin/activate").write_text("echo sourced")
    for name in ("tool", "cat"):
        (folder / "bin" / name).write_text('#!/bin/sh\necho "$VIRTUAL_ENV"\n')
        (folder / "bin" / name).chmod(0o755)
    result = await terminal.run("cd src && source tools/bin/activate && tool && which tool | cat")
    assert result.stdout == f"{folder}\n{folder}/bin/tool\n"
    assert (await terminal.run("(. src/tools/bin/activate); tool")).exit_code == 127
    assert (await terminal.run(". absent/bin/activate && echo on")).exit_code == 1
    assert (await terminal.run(". ../bin/activate")).decision.codes == ("outside_workspace",)


async def test_a_wipe_or_a_protected_file_is_caught_once_names_are_known(make_terminal, files):
    terminal = await make_terminal(APPROVAL_MODE="trusted")
    for command, code in (
        ("ls | xargs -d '\\n' rm -rf", "wipes_workspace"),
        ("find . -name config -delete", "protected_path"),
        ("rm -rf .g*", "protected_path"),
    ):
        assert (await terminal.run(command)).refusal.codes == ("changed_at_start", code)
    assert (files / "a").exists() and (files / ".git/config").exists()


async def test_set_x_traces_as_bash_does(terminal):
    command = "set -eux; x=a; wc -l $x 'two words.txt'; set +x; pwd; bash -xc 'cd src'"
    traced = terminal.bash(command).stderr.replace("+ x=a\n", "")
    assert (await terminal.agrees_with_bash(command)).stderr == traced
