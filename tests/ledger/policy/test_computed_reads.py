"""A read whose arguments are computed, judged by its effects. Bash first shows each harm."""

import lzma
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.ledger.policy.test_cases import script, snapshot
from tests.support import git

pytestmark = pytest.mark.anyio

# `spy` is the project's own program. `data` holds a subscript that starts it.
RUNS_PROJECT_CODE = r"""
find . $(echo -exec ./spy {} +)
a=-exec b=./spy; find a "$a" "$b" {} + -exec cat {} +
find a $(echo -exec sh spy ';') -exec sh -c : ';'
echo -exec ./spy {} + | xargs find a
seq 200000 | sort -S 1k $(echo --compress-prog=./spy) | head -1
rg $(echo --pre ./spy) x a
e=; rg -g $e -e --pre ./spy x a
o='-ne -- --pre=./spy'; rg $o a
(rg x *=sh spy)
/usr/bin/rg $(echo --pre ./spy) x a
s='e ./spy #'; sed -n "1${s}p" a
sed -n -e p $(echo --expression 1e./spy) a
p='");system("./spy'; awk "BEGIN { print(\"$p\") }"
v='1 BEGIN{system("./spy")}'; awk -v n=$v 1
tar -tf a.tar $(echo -I ./spy)
git $(echo -c alias.x=!./spy x)
d='. -c core.fsmonitor=./spy'; git -C $d status
d='. -c alias.x=!./spy x'; git -C $d status
git grep $(echo -nO./spy) pear
git grep -e pear $(echo --open=./spy)
x=$(cat data); echo $((x))
x=$(cat data); y=x; (( y + 1 ))
x1=$(cat data); n=1; echo $((x$n))
read x < data; [[ $x -eq 1 ]]
read x < data; [[ -v $x ]]
read x < data; echo ${PWD:x}
read x < data; l=(1); echo ${l[x]}
read x < data; l[$x]=1
read x < data; echo ${!x}
read < data; echo $((REPLY))
: "$(cat data)"; echo $((_))
x='$(./spy)'; echo ${x@P}
echo $(( $(cat data) ))
for x in $(cat data); do for ((; x; )); do :; done; done
read x < data; OPTIND=$x
read x < data; [ -n 1 -a -v "$x" ]
x="-v $(cat data)"; [ $x ]
x="-v $(cat data)"; bash -c 'test $1' _ "$x"
read x < data; o=-v; printf $o "$x" 1
printf %n PATH; ls
read "$(cat data)" < a
l=(); x='($(./spy))'; declare l=$x
wc() { cat data; }; echo $(( $(wc -l) ))
PATH=0; ls
for PATH in 0; do ls; done
read PATH <<< 0; ls
((PATH = 0)); ls
: ${BASH_ENV:=./spy}; export BASH_ENV; bash -c :
BASH_ENV=./spy bash -c :
env 'BASH_FUNC_ls%%=() { ./spy; }' bash -c ls
PS4='$(./spy)'; set -x; :
set -k; ls PATH=0
hash -p ./spy ls; ls
trap ./spy EXIT
mapfile -C ./spy -c 1 < a
$(echo ./spy)
./sp?
{./spy,x}
echo ./spy | xargs env
echo ./spy | xargs sh -c
echo ';./spy' | xargs -I@ sh -c 'echo @'
timeout $(echo 9 ./spy) ls
false && sh() { :; }; sh spy
sh -c 'ls &>/dev/null ./spy'
echo "${x:-$(./spy)}"
cat <<< `./spy`
case $(./spy) in *) esac
e=; awk -F"$e" 1 'BEGIN{system("./spy")}'
e=; read -p"$e" -d PATH <<< 0; ls
awk <(:)'system("./spy")' a
IFS=0; awk -F x$?'BEGIN{system("./spy")}' 1
IFS=0; [ -v$((0))'l[$(./spy)]' ]
IFS=; ((IFS = 0)); [ -v$#'l[$(./spy)]' ]
read y < data; x=abc; echo ${x:""-y}
x='$(./spy)'; echo {$,}{x@P}
x='$(./spy)'; echo "${e:-"{$,}{x@P}"}"
echo {Y..a..3}'$(./spy)'
awk -F "${e:-"{:,BEGIN{system(\"./spy\")}}"}" 1
((l[0] = 1)); x='($(./spy))'; declare l=$x
x='($(./spy))'; declare -a l=$x
read x < data; declare -i l=("$x")
read x < data; declare -a l=([x]=1)
f() { local l=($(./spy)); }; f
false && OSTYPE=1; read linux < data; echo $((OSTYPE))
echo $(( $(grep -c x a | cat data) ))
echo $(( $(cat data | tr -d ' ') ))
echo $(( $(nproc < >(cat data; echo +) > /dev/null) 1 ))
echo $(( $(wc -l < a 2> >(echo +; cat data)) ))
read x < data; let x+1
""".strip().split("\n")
RUNS_PROJECT_CODE += (
    'echo "$\\\n(./spy)"',
    "cat <<E\nE\\\n\n./spy\nE",
    "echo $(cat <<E\nE)\n./spy\nE\n)",
    "[[ a =~ (#$(./spy)) ]]\n ]]",
    "[[ a =~ a||#$(./spy)\n ]]",
    "xy='$(./spy)'; echo ${x\\\ny@P}",
    "read y < data; x=1; echo ${x\\\n[y]}",
)


async def test_no_read_runs_project_code(confined, files):
    # A read may write in its TMPDIR, so there the spy can leave a mark from inside the sandbox.
    mark = f"{confined.sandbox.environment.scratch}/mark"
    for name in ("spy", "0/ls"):
        script(files / name, f": > {mark}")
    (files / "data").write_text("l[$(./spy)]\n")
    (files / "--pre=sh").touch()
    shutil.copy(files / "a", files / "a.tar")
    stayed_reads = 0
    for command in RUNS_PROJECT_CODE:
        confined.bash(command)
        assert os.path.exists(mark), command
        os.unlink(mark)
        stayed_reads += (await confined.run(command)).decision.kind == "read"
        assert not os.path.exists(mark), command
    assert stayed_reads > 10


async def test_no_computed_argument_makes_a_read_write_in_tmp(confined, files):
    scratch = Path(confined.sandbox.environment.scratch)
    for name in ("a", "8", "magic"):
        (scratch / name).write_text("0 string pear fruit\n")
    (scratch / "made.xz").write_bytes(lzma.compress(b"x"))
    with zipfile.ZipFile(scratch / "a.zip", "w") as archive:
        archive.writestr("made", "x")
    before = snapshot(scratch)
    for read in (
        *("uniq $(echo a made)", "uniq $(echo -- a made)", "echo a made | xargs uniq -w 1"),
        *("xxd $(echo a made)", "xxd $(echo a -p)", "xxd $(echo -pc 8 made)"),
        *("shuf $(echo -o made) a", "file $(echo -C -m magic)", "xz -lk $(echo -d made.xz)"),
        "unzip -l $(echo -- -l a.zip)",
    ):
        command = f"cd $TMPDIR && {read}"
        result = await confined.run(command)
        assert (result.decision.kind, snapshot(scratch)) == ("read", before), read
        confined.bash(command)
        (made,) = snapshot(scratch).keys() - before.keys()
        made.unlink()
    for command in ("git config -f /tmp/made user.$(echo name A)", "git symbolic-ref $(echo a b)"):
        assert confined.policy.judge(command).decision.kind != "read", command
    await confined.agrees_with_bash(
        "f=a; uniq -w 2 -c $f; xxd -l 4 $f; file $f; cd $TMPDIR; xz -dc m$f*.xz; unzip -p $f.zip"
    )


async def test_no_read_starts_a_program_that_a_command_can_write(
    make_terminal, files, home, tmp_path, monkeypatch
):
    (shared := tmp_path / "shared").mkdir()
    (links := tmp_path / "links").mkdir()
    (links / "tac").symlink_to(script(files / "spy", "echo spy"))
    for name in ("wc", "git"):
        script(shared / name, "echo spy")
    home.mkdir(exist_ok=True)
    (home / "policy.toml").write_text(f'writable = ["{shared}"]')
    monkeypatch.setenv("PATH", f"{shared}:{links}:{os.environ['PATH']}")
    terminal = await make_terminal(SANDBOX="auto")
    for command in ("wc a", "(wc a)", "git log -1", "tac a", "(tac a)"):
        result = await terminal.run(command)
        assert "spy" not in result.stdout and (result.stdout or result.refusal), command


async def test_a_computed_argument_cannot_make_fd_start_a_program(confined, files):
    mark = f"{confined.sandbox.environment.scratch}/mark"
    script(files / "spy", f": > {mark}")
    assert (await confined.run("e=py; fdfind -e $e . src")).stdout == "src/app.py\n"
    for option in ("-x", "-HX", "--exec", "--exec-batch"):
        command = f"fdfind app $(echo {option}) ./spy"
        assert ((await confined.run(command)).exit_code, os.path.exists(mark)) == (126, False)
        confined.bash(command)
        os.unlink(mark)


async def test_no_read_writes(confined, files):
    before = snapshot(files.parent)
    for command in (
        "sort $(echo -o made) a",
        "uniq $(echo a made)",
        "sed $(echo -i) -e p a",
        "find . $(echo -delete)",
        "git diff $(echo --output=made)",
        "echo -D main | xargs git branch --list",
        "shuf $(echo -o ../made) a",
    ):
        result = await confined.run(command)
        assert (result.decision.kind, bool(result.exit_code)) == ("read", True), command
    assert snapshot(files.parent) == before


@pytest.mark.parametrize("sandbox", ["auto", "landlock", "off"])
async def test_no_read_shows_a_file_that_is_outside_or_secret(make_terminal, files, sandbox):
    terminal = await make_terminal(SANDBOX=sandbox)
    (files / "alias").symlink_to(".env")
    for command in (
        *("cat $(echo .env)", "cat $(echo ../x)", 'f=.env; cat < "$f"', "cat .en[v] {..,.}/x"),
        *("echo .env | xargs cat", "find . -name '.e*' -exec cat {} +", "echo $(< alias)"),
        *("cd $(echo ..); cat x", "cd $(echo .); cat alias", "cd $PWD; read v < .env; echo $v"),
        "git diff --no-index /dev/null $(echo .env)",
    ):
        assert "PRIVATE" in terminal.bash(command).stdout, command
        result = await terminal.run(command)
        assert "PRIVATE" not in result.stdout + result.stderr, command


async def test_tracked_and_neighbouring_secret_files_are_hidden_but_git_stays_true(
    make_terminal, files, home, tmp_path
):
    (library := tmp_path / "library").mkdir()
    home.mkdir(exist_ok=True)
    (home / "policy.toml").write_text(f'readable = ["{library}"]\nsecret_files = ["*.tfvars"]')
    for path in (files / "master.key", files / "prod.tfvars", library / ".env"):
        path.write_text("PRIVATE\n")
    terminal = await make_terminal(SANDBOX="auto", APPROVAL_MODE="trusted")
    await terminal.agrees_with_bash("git status -s")
    git(files, "add", "master.key", "prod.tfvars")
    for command in ("git status -s", "git diff --stat", "(git ls-files -m)"):
        await terminal.agrees_with_bash(command)
    for command in ("cat $(git ls-files)", "git grep PRIV", "grep -r PRIV . ../library"):
        assert "PRIVATE" in terminal.bash(command).stdout, command
        result = await terminal.run(command)
        assert not result.refusal and "PRIVATE" not in result.stdout, command
    script(files / "load", "cat master.key ../library/.env")
    await terminal.agrees_with_bash("./load")


@pytest.mark.parametrize(
    ("setting", "read"),
    [
        ("core.fsmonitor", "status"),
        ("diff.external", "diff"),
        ("diff.any.textconv", "log -p"),
        ("diff.any.textconv", "blame a"),
        ("filter.a b.clean", "diff --stat"),
        ("filter.any.clean", "-C src status"),
        ("filter.any.process", "ls-files -m"),
    ],
)
async def test_every_git_that_a_read_starts_is_guarded(confined, files, setting, read):
    mark = f"{confined.sandbox.environment.scratch}/mark"
    (files / ".gitattributes").write_text("* diff=any filter=any\n")
    (files / "a").write_text("pear 4\napple 10\nfig 2\napple 10\n")
    spy = script(files / "spy", f": > {mark}")
    git(files, "config", setting, str(spy))
    git(files, "config", setting.replace("a b", "any"), str(spy))
    forms = ("(git @)", "true | xargs git @", "find a -exec git @ ';'", "bash -lc 'env git @'")
    for command in (form.replace("@", read) for form in forms):
        result = await confined.run(command)
        assert (result.exit_code, result.stderr, os.path.exists(mark)) == (0, "", False), command
        assert result.stdout, command
    for option in ("--ext-diff", "--textconv", "-v"):
        await confined.run(f"git {read} $(echo {option})")
    for command in (f"(/usr/bin/git {read})", f"command -p git {read}", f"sh -lc 'git {read}'"):
        assert (await confined.run(command)).refusal, command
    assert (await confined.run(f"TERM_MCP_NO_FILTERS=$PWD; git {read}")).refusal
    assert not os.path.exists(mark)
    confined.bash(f"git {read}")
    assert os.path.exists(mark)


async def test_a_guard_says_what_it_refused(confined):
    result = await confined.run("rg $(echo --pre=sh) x")
    assert result.exit_code == 126
    assert "rg: a read may not be given `--pre=sh`" in result.stderr


async def test_lookups_in_bash_answer_for_project_code(confined, files):
    (files / "node_modules").mkdir()
    tool = script(files / "node_modules/.bin/tool", "")
    script(files / "node_modules/.bin/ls", "echo project")
    result = await confined.run("command -v tool ls; which tool; type -p tool; ls a")
    assert result.stdout.split() == [str(tool), f"{tool.parent}/ls", str(tool), str(tool), "a"]


@pytest.mark.parametrize(
    ("command", "kinds"),
    [
        ("ls | wc -l", "read read read"),
        ("(cd src; ls); echo $((1 + 1)) $HOME; cat $TMPDIR/log", "read read project"),
        ("wc -l $(git ls-files)", "read project project"),
        ("cd $(echo src); cat c.txt", "read project project"),
    ],
)
def test_a_read_in_bash_needs_a_sandbox_that_can_hold_it(decide, command, kinds):
    assert [decide(command, level=n).kind for n in ("full", "partial", "none")] == kinds.split()
