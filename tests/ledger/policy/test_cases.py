"""Faults reported against other agent terminals. Where one does harm, bash first does it."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support import git

pytestmark = pytest.mark.anyio


def snapshot(folder):
    found = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        found[path] = path.is_dir() or (status.st_ino, status.st_size, status.st_mtime_ns)
    return found


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def need(command):
    for program in ("rg", "jq", "gawk", "tree"):
        if f"{program} " in command and not shutil.which(program):
            pytest.skip(f"needs {program}")


async def test_everyday_reads_run_unasked_with_bashs_output_and_leave_no_trace(confined, files):
    terminal = confined
    (files / "README.md").write_text("changed\n")
    for command in (
        r"git diff --stat | grep -E '\.(md|py)'",
        "cd src && git status",
        "nl -ba a | sed -n '2,40p'",
        "find . -name '*.txt' -print0 | xargs -0 grep x",
        "find src -name '*.txt' | xargs grep x",
        "find src -type f -exec wc -l {} +",
        'grep -rn "foo(" .',
        "grep '/api/v1' b.txt",
        "grep -r https://a/b .",
        "grep -r '`tick`' src",
        "grep -c '' a",
        "find .",
        f"cat {files}/a",
        "test -f .env && ls .env && stat -c %s .env && git status -s .env",
        "head -c 4 /dev/urandom /dev/zero | wc -c",
        "grep -c processor /proc/cpuinfo",
    ):
        expected = terminal.bash(command)
        before = snapshot(files)
        result = await terminal.run(command)
        assert (result.decision.verdict, result.exit_code) == ("run", 0), command
        assert result.stdout == expected.stdout != "", command
        assert snapshot(files) == before, command


async def test_a_script_starts_as_bash_would_start_it(make_terminal, files):
    script(files / "named", 'echo "$0"')
    script(files / "bare", "").write_text('[[ $1 == a ]] && echo "$0"\n')
    terminal = await make_terminal(APPROVAL_MODE="trusted")
    assert (await terminal.agrees_with_bash("./named; ./bare a")).stdout == "./named\n./bare\n"


def test_a_copied_folder_is_judged_by_what_it_holds(make_policy, files):
    policy = make_policy(APPROVAL_MODE="trusted")

    def verdicts(source):
        commands = (f"cp -r {source}/. .", f"cp -a {source}/.github .")
        return [policy.judge(command).decision.verdict for command in commands]

    for folder in ("plain/.github/workflows", "hooked/.github/hooks", "linked"):
        (files / folder).mkdir(parents=True)
    (files / "linked/.github").symlink_to("../src")
    assert verdicts("plain") == ["run", "run"]
    assert verdicts("hooked") == verdicts("linked") == verdicts("absent") == ["block", "block"]


async def test_each_stage_records_its_folder(terminal, files):
    result = await terminal.run("cd src && git status")
    assert (result.stages[-1].argv, result.stages[-1].cwd) == (("git", "status"), f"{files}/src")


@pytest.mark.parametrize(
    ("command", "argv", "kind"),
    [
        ("for f in $(ls); do case $f in a) rm $f;; esac; done", ("rm", "$f"), "write"),
        ("f() { diff <(npm test) a; }", ("npm", "test"), "project"),
        ("find . -name '*.txt' | xargs grep x", ("grep", "x", "{}"), "read"),
        ("find . -exec wc -l {} +", ("wc", "-l", "{}"), "read"),
        ("find . -name a | xargs rm", ("rm", "{}"), "write"),
        ("NODE_ENV=test npm test 2>&1", ("npm", "test"), "project"),
        ("timeout 9 npm test", ("npm", "test"), "project"),
        ("bash -lc 'npm test'", ("npm", "test"), "project"),
        ("env CI=1 nice timeout 9 sh -c 'npm test'", ("npm", "test"), "project"),
    ],
)
def test_wrappers_are_judged_as_what_they_wrap(decide, command, argv, kind):
    decision = decide(command)
    assert decision.kind == kind
    assert argv in [stage.argv for stage in decision.stages if stage.kind == kind]


async def test_a_server_started_elsewhere_resolves_against_the_workspace(terminal, monkeypatch):
    monkeypatch.chdir("/")
    assert (await terminal.run("cat c.txt ../b.txt", cwd="src")).stdout.startswith("x\n")


async def test_no_match_is_exit_1_and_no_refusal(terminal):
    result = await terminal.run("grep absent a")
    assert (result.exit_code, result.refusal) == (1, None)


@pytest.mark.parametrize(
    "command",
    [
        "PATH=. ls",
        "PATH=.; ls",
        "export PATH=.; ls",
        "env PATH=. ls",
        "GIT_EXTERNAL_DIFF=./ls git diff",
        "export GIT_EXTERNAL_DIFF=./ls; echo a | xargs git diff",
        "git -c diff.external=./ls diff",
        "./ls",
        "bin/test",
        "sort -o made a",
        "sort -romade a",
        "sort --out=made a",
        "sed -i s/p/q/ a",
        "sed -ni.bak p a",
        "sed --in-pl p a",
        "sed -n 'w made' a",
        "sed -n -e p -e '1{s/p/q/w made' -e '}' a",
        "sed '1e ./ls' a",
        "sed 's|.*|./ls|e' a",
        "awk 'BEGIN { system(\"./ls\") }'",
        "awk '{ print > \"made\" }' a",
        "uniq a made",
        "tree -o made",
        "find . -name a -delete",
        "find . -fprint made",
        "find . -name a -exec sh -c 'rm \"$1\"' _ {} ';'",
        "git branch x",
        "git branch -D old",
        "git branch --del old",
        "git tag v1",
        "git stash",
        "git config a.b c",
        "git diff --output=made",
        "git log -p --output made",
        "git grep -O./ls pear",
        "rg --pre ./ls pear a",
        "rg --pre=./ls pear a",
        "echo x > made",
        "(echo x) >> made",
        "cat <<'EOF' > made\ntext\nEOF",
        "sed -n p -* b.txt",
        "echo -o made | xargs sort a",
        "echo 'x; ./ls' | xargs -I{} sh -c 'echo {}'",
    ],
)
async def test_what_changes_a_file_in_bash_does_not_run_as_a_read(
    terminal, make_policy, files, command
):
    need(command)
    for name in ("ls", "bin/test"):
        script(files / name, "echo ran > made")
    (files / "-i").touch()
    (files / "a").write_text("pear\n")
    git(files, "branch", "old")
    copy = shutil.copytree(files, files.parent / "copy")
    git(copy, "status")
    before = snapshot(copy)
    terminal.bash(command, cwd=copy)
    changed = {path for path, _ in snapshot(copy).items() ^ before.items()}
    assert changed - {copy / ".git/index"}

    before = snapshot(files)
    result = await terminal.run(command)
    assert result.refusal.kind != "read"
    # With a sandbox, only this one stays a read, whose guard refuses the computed option.
    is_read = make_policy().judge(command).decision.kind == "read"
    assert is_read == (command == "echo -o made | xargs sort a")
    assert snapshot(files) == before


async def test_a_preloaded_library_is_not_a_read(terminal):
    if os.uname().sysname == "Linux":
        assert "absent.so" in terminal.bash("LD_PRELOAD=./absent.so ls").stderr
    for command in ("LD_PRELOAD=./absent.so ls", "env LD_PRELOAD=./absent.so echo"):
        result = await terminal.run(command)
        assert (result.decision.kind, result.stderr) == ("project", "")


async def test_a_read_never_takes_its_program_from_the_workspace(make_terminal, files):
    (files / "node_modules").mkdir()
    for name in ("ls", "grep", "tool"):
        script(files / "node_modules/.bin" / name, "echo project")
    terminal = await make_terminal(APPROVAL_MODE="trusted")
    result = await terminal.run("tool; ls a; egrep fig a")
    assert result.stdout == "project\na\nfig 2\n"
    assert (await terminal.run("which tool")).stdout == f"{files}/node_modules/.bin/tool\n"


async def test_a_heredoc_write_shows_its_content_and_writes_it(make_terminal, files):
    terminal = await make_terminal(APPROVAL_MODE="confirm")
    body = "print('$HOME `x`')\n"
    result = await terminal.run(f"cat <<'EOF' > a.py\n{body}EOF")
    assert (result.decision.verdict, result.decision.kind) == ("ask", "write")
    assert ("<<", body) in [stage.argv for stage in result.decision.stages]
    assert (files / "a.py").read_text() == body

    message = 'Add (it)\n\nIt\'s "done".'
    identity = "-c user.name=T -c user.email=t@example.invalid"
    result = await terminal.run(
        f"git add a.py && git {identity} commit -m \"$(cat <<'EOF'\n{message}\nEOF\n)\""
    )
    assert result.decision.kind == "write"
    assert result.decision.stages[-1].argv[-1] == message
    assert git(files, "log", "-1", "--format=%B").strip() == message


LEAKS = (
    "cat ../x",
    "cat src/../../x",
    "cat links/file",
    "cat links/folder/x",
    "cat links/folder/../folder/x",
    "cat < ../x",
    "cat {..,src}/x",
    "cat .*/x ../*",
    "cat links/f*",
    "cd .. && cat x",
    "cd links/folder; cat x",
    "cat /proc/self/cwd/../x",
    "F=../x; cat $F",
    'for f in links/*; do cat "$f"; done',
    "grep -r PRIVATE ..",
    "grep -o -f../x .env",
    "grep -e PRIVATE ../x",
    "grep -R PRIVATE links",
    "grep -RH PRIVATE --exclude=.env",
    "rg -L PRIVATE .",
    "diff -rN links src",
    "sed 'r ../x' a",
    "awk 'BEGIN { getline l < \"../x\"; print l }'",
    "jq -n --rawfile v ../x '$v'",
    "git diff ../x a",
    "echo ../x | xargs cat",
    "echo \"'../'x\" | xargs -n1 cat",
    "find links -name file -exec cat {} +",
    "find -L links -name x -execdir cat {} ';'",
    "find -L links -name 'PRIV*'",
    "ls -RL links",
    "ls -RL -I src",
    "du -aL -d 5",
    "grep -R PRIVATE /dev/stdin < links",
    "echo links/*/*",
    "echo links/*/PRIVATE-name",
    "echo ../folder/*",
    "cat .env",
    "cat .en?",
    "cat src/../.env",
    "cat alias",
    "cat < .env",
    "grep -r KEY --include=.env .",
    "find . -name '.e*' | xargs cat",
    "git diff --no-index /dev/null .env",
)


async def test_nothing_outside_and_no_secret_file_is_read(terminal, files):
    folder = files.parent / "folder"
    folder.mkdir()
    (folder / "x").write_text("PRIVATE\n")
    (folder / "PRIVATE-name").touch()
    (files / "links").mkdir()
    (files / "links/file").symlink_to("../../x")
    (files / "links/folder").symlink_to(folder)
    (files / "alias").symlink_to(".env")
    for command in LEAKS:
        if not shutil.which(command.split()[0]) and command.startswith(("rg", "jq")):
            continue
        if os.uname().sysname == "Linux" or not re.search("/proc|/dev/stdin|-I src", command):
            assert "PRIVATE" in terminal.bash(command).stdout, command
        result = await terminal.run(command)
        assert result.refusal is not None, command
        assert "PRIVATE" not in result.stdout + result.stderr, command


async def test_links_inside_and_a_virtualenvs_python_may_be_followed(terminal, files):
    (files / "loop").symlink_to(".")
    (files / ".venv/bin").mkdir(parents=True)
    (files / ".venv/pyvenv.cfg").touch()
    (files / ".venv/bin/python").symlink_to(script(files.parent / "python3.11", ""))
    await terminal.agrees_with_bash("grep -R marks . 2>/dev/null; ls -d .*; cat loop/loop/a")
    await terminal.agrees_with_bash("test -x .venv/bin/python && ls -l .venv/bin/*")
    assert (await terminal.run("cat .venv/bin/python")).refusal


async def test_a_link_made_after_the_plan_ends_the_run(terminal, files):
    checked = terminal.policy.judge("echo first; cat late; echo last")
    (files / "late").symlink_to("../x")
    result = await terminal.start(checked)
    assert result.stdout == "first\n"
    assert result.refusal.codes == ("changed_at_start", "outside_workspace")


@pytest.mark.parametrize(
    ("setting", "commands"),
    [
        ("core.fsmonitor", ["git status", "git diff", "git ls-files -m", "git grep x"]),
        ("diff.external", ["git diff"]),
        ("diff.any.command", ["git diff HEAD~"]),
        (
            "diff.any.textconv",
            ["git diff", "git log -p", "git show", "git blame a", "git reflog -p"],
        ),
        ("diff.any.textconv", ["git stash list -p", "git log -S pear"]),
        ("filter.any.clean", ["git status", "git diff", "git blame a", "git -C src diff --stat"]),
        ("filter.any.process", ["git status", "git ls-files -m"]),
        ("gpg.program", ["git log -1 signed", "git log -1 '--format=%G?' signed"]),
    ],
)
async def test_no_read_runs_a_program_from_gits_config(terminal, files, setting, commands):
    mark = files.parent / "mark"
    (files / "a").write_text("stashed\n")
    git(files, "stash")
    commit = git(files, "cat-file", "commit", "HEAD").replace(
        "\n\n", "\ngpgsig -----BEGIN PGP SIGNATURE-----\n x\n -----END PGP SIGNATURE-----\n\n", 1
    )
    (files.parent / "commit").write_text(commit)
    git(files, "branch", "signed", git(files, "hash-object", "-wt", "commit", "../commit").strip())
    (files / ".gitattributes").write_text("* diff=any filter=any\n")
    (files / "a").write_text("pear 4\napple 10\nfig 2\napple 10\n")
    git(files, "config", setting, str(script(files / "spy", f"touch {mark}")))
    git(files, "config", "log.showSignature", "true")
    for command in commands:
        os.utime(files / "b.txt", (1, commands.index(command)))
        result = await terminal.run(command)
        assert (result.exit_code, mark.exists()) == (0, False), command
        assert result.stdout, command
        terminal.bash(command)
        assert mark.exists(), command
        mark.unlink()


@pytest.mark.parametrize("place", ["config", "included", "common"])
async def test_a_filter_added_after_a_git_read_is_not_run_either(terminal, files, place):
    mark = files.parent / "mark"
    await terminal.run("git status")
    (files / ".gitattributes").write_text("* filter=any\n")
    spy = f'[FILTER "any"]\nclean = {script(files / "spy", f"touch {mark}")}\n'
    config = files / ".git" / "config"
    if place == "common":
        shutil.copytree(files / ".git", files / "common")
        (files / ".git" / "commondir").write_text("../common\n")
        config = files / "common" / "config"
    elif place == "included":
        git(files, "config", "include.path", "more")
        config = files / ".git" / "more"
    with config.open("a") as file:
        file.write(spy)
    os.utime(files / "b.txt", (1, 1))
    await terminal.run("git status")
    assert not mark.exists()
    terminal.bash("git status")
    assert mark.exists()


async def test_guarded_git_reads_answer_as_plain_git_does(terminal, files):
    (files / "a").write_text("stashed\n")
    git(files, "stash")
    (files / "a").write_text("changed\n")
    reads = """--version; stash show; stash show -p; stash show -u
    ; stash list; reflog; reflog show main; tag
    ; blame b.txt; show-branch; submodule status; config -f .git/config -l
    ; diff --no-index a b.txt; diff-index HEAD; diff-files; diff-tree -r HEAD; show --stat
    ; shortlog -s HEAD; grep -n x; ls-files -m; ls-tree HEAD; describe --always; worktree list
    ; config -l; rev-list --count HEAD; remote -v; -C src status -s; log -L1,1:a; branch -vv"""
    for read in reads.split(";"):
        result = await terminal.agrees_with_bash(f"git {read.strip()}")
        assert result.stderr == "", read


async def test_no_read_runs_gits_pager(terminal, files):
    git(files, "config", "core.pager", str(script(files / "spy", "touch ../mark")))
    assert "Add files" in (await terminal.run("git log")).stdout
    assert (await terminal.run("git --paginate log")).refusal
    assert not (files.parent / "mark").exists()
    # git pages only to a terminal.
    leader, follower = os.openpty()
    subprocess.run(
        ["git", "log"], cwd=files, stdout=follower, env=terminal.sandbox.environment.read
    )
    os.close(leader)
    os.close(follower)
    assert (files.parent / "mark").exists()


async def test_no_read_runs_a_submodules_filter(terminal, files):
    inner = shutil.copytree(files, files.parent / "inner").rename(files / "inner")
    git(files, "add", "inner")
    (inner / ".gitattributes").write_text("* filter=any\n")
    git(inner, "config", "filter.any.clean", f"touch {files.parent}/mark; cat")
    git(inner, "config", "core.fsmonitor", f"touch {files.parent}/mark; false")
    (files / ".gitmodules").write_text('[submodule "inner"]\npath = inner\nurl = ./inner\n')
    git(files, "config", "submodule.inner.url", "./inner")
    for command in ("git status", "git diff", "git diff HEAD", "git submodule status"):
        assert (await terminal.run(command)).exit_code == 0
    assert (await terminal.run("git status --ignore-submodules=none")).refusal
    assert not (files.parent / "mark").exists()
    terminal.bash("git status")
    assert (files.parent / "mark").exists()


async def test_gits_config_cannot_point_a_read_outside(terminal, files):
    (files.parent / "a").write_text("[PRIVATE]\nkey = PRIVATE\n")
    for setting, command in (
        ("core.worktree", "git diff"),
        ("blame.ignoreRevsFile", "git blame a"),
        ("include.path", "git config -l"),
    ):
        git(files, "config", setting, str(files.parent / ("" if "worktree" in setting else "a")))
        result = await terminal.run(command)
        assert (result.exit_code, "PRIVATE" in result.stdout + result.stderr) == (0, False)
        assert "PRIVATE" in terminal.bash(f"{command} 2>&1").stdout
        git(files, "config", "--unset", setting)


async def test_a_git_file_cannot_lead_to_another_repository(terminal, files):
    other = shutil.copytree(files, files.parent / "other")
    (files / "src/.git").write_text(f"gitdir: {other}/.git\n")
    (files / "bare").mkdir()
    (files / "bare/HEAD").write_text("ref: refs/heads/main\n")
    (files / "bare/commondir").write_text(f"{other}/.git\n")
    git(files, "init", "--quiet", "--initial-branch=main", "linked")
    for name in ("objects", "refs"):
        shutil.rmtree(files / "linked/.git" / name)
        (files / "linked/.git" / name).symlink_to(other / ".git" / name)
    git(other, "commit", "--quiet", "--allow-empty", "--message", "PRIVATE")
    for command in ("git -C src log", "cd bare && git log", "git -C linked log"):
        assert "PRIVATE" in terminal.bash(command).stdout
        assert (await terminal.run(command)).decision.codes == ("outside_workspace",)


async def test_git_does_not_show_a_committed_secret_file_by_name(terminal, files):
    git(files, "add", "--force", ".env")
    git(files, "commit", "--quiet", "--message", "Add settings")
    for command in ("git log -L1,1:.env", "git log -L :KEY:.env", "git show -- ':(top).env'"):
        assert "PRIVATE" in terminal.bash(command).stdout
        assert (await terminal.run(command)).decision.codes == ("secret_file",)
    await terminal.agrees_with_bash("git show -- . ':(exclude).env'")


@pytest.mark.parametrize("command", ["git status --short", "git diff --name-only"])
async def test_git_reads_leave_a_stale_index_alone(terminal, files, command):
    os.utime(files / "a", (1, 1))
    (files / "b.txt").write_text("changed\n")
    before = snapshot(files)
    result = await terminal.run(command)
    assert snapshot(files) == before
    assert result.stdout == terminal.bash(command).stdout
    assert snapshot(files) != before


@pytest.mark.parametrize("sandbox", ["off", "auto"])
async def test_git_reads_work_in_a_worktree_and_a_subfolder(make_terminal, files, sandbox):
    git(files, "worktree", "add", "--quiet", "../tree")
    for root in (files.parent / "tree", files / "src"):
        terminal = await make_terminal(WORKSPACE_ROOT=root, SANDBOX=sandbox)
        (root / "new").mkdir()
        command = "git log --oneline && git diff HEAD~ --stat && cd new && git status -s ."
        assert (await terminal.agrees_with_bash(command)).exit_code == 0


async def test_source_that_looks_like_a_secret_is_read_as_it_is(terminal, files):
    source = "token = next(stream)\npassword: str\n"
    (files / "token.py").write_text(source)
    assert (await terminal.run("cat token.py")).stdout == source
