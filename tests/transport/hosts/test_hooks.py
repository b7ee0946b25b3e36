"""The hook, through the real command, with a server running and without one."""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from ledger.format.events import ChangeObserved
from ledger.store.home import FileLock, Home
from tests.serving import serving
from tests.support import TERM_MCP, git, term_mcp
from tests.transport.hosts.real import events_of
from tests.transport.mcp.harness import Stdio
from transport.hosts.hooks.without_server import answer_without_server

KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nabc\n"
TOKEN = "ghp_" + "a1B2" * 9


def payload(tool, given, event="PreToolUse", **more):
    fields = {"hook_event_name": event, "session_id": "s", "tool_name": tool, "tool_input": given}
    return json.dumps({**fields, "cwd": os.environ["WORKSPACE_ROOT"], **more})


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch, workspace):
    (path := tmp_path.resolve() / "user").mkdir()
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("APPROVAL_MODE", "confirm")
    return path


@pytest.fixture
def start():
    """Starts a server, and waits until its engine is open."""
    with ExitStack() as stack:

        def started(**variables):
            server = stack.enter_context(closing(Stdio(**variables)))
            server.session = server.fields("run", command="pwd")["session_id"]
            return server

        yield started


def denial(text, host="claude-code", **variables):
    """The answer if it is a denial, from the code that the command runs where it is alone."""
    environ = {**os.environ, **variables}
    request = {
        "host": host,
        "env_file": None,
        "environ": environ,
        "project": environ["WORKSPACE_ROOT"],
    }
    reply = answer_without_server(request, text.encode())
    assert not reply["failure"]
    return shown if "deny" in (shown := json.dumps(reply["answer"])) else None


def hook(text, host="claude-code", **variables):
    done = term_mcp("hook", host, stdin=text, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def edit(path, text, **variables):
    given = {"file_path": str(path), "content": text}
    assert hook(payload("Write", given), **variables) == ""
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    assert hook(payload("Write", given, "PostToolUse"), **variables) == ""


def changes(home):
    found = events_of(home, ChangeObserved)
    return [(event.cause, [change.path for change in body.files]) for event, body in found]


def test_secret_files_are_denied_in_every_spelling(workspace, home, user):
    (workspace / "notes").write_text(KEY)
    (workspace / "link").symlink_to(".env")
    (workspace / "up").symlink_to(home / "hosts")
    home.mkdir()
    (home / "policy.toml").write_text('secret_files = ["vault/"]')
    secret = [".env", "src/../.ENV", "link", "notes", "vault/a", " .env\n", "@.env", "%2eenv"]
    secret += [
        f"file://{workspace}/.env",
        "~/.ssh/id_rsa",
        "up/../signing.key",
        f"{home}/ledger.db",
    ]
    secret += ["~/.claude.json", "~/.codex/auth.json", "/proc/self/environ", "a\0"]
    secret += ["@/link", "~/.local/share/opencode/auth.json", "~/.claude/backups/.claude.json.1"]
    plain = ["README.md", ".env.example", ".git/config", "/etc/hosts", "~/.claude/skills/a/b.py"]
    denied = [p for p in secret + plain if denial(payload("Read", {"file_path": p}))]
    assert denied == secret


def test_protected_paths_and_the_hosts_settings_cannot_be_edited(workspace, home, user, tmp_path):
    git(workspace, "config", "core.hooksPath", "scripts")
    (workspace / "innocent").symlink_to(".mcp.json")
    (user / ".gemini").mkdir()
    (user / ".gemini/settings.json").symlink_to(workspace / "gemini.json")
    protected = [".mcp.json", "innocent", ".git/hooks/pre-commit", "src/.git", "scripts/pre-commit"]
    protected += ["src/.claude/settings.json", "gemini.json", "~/.claude/settings.json"]
    protected += [f"{tmp_path}/moved/hooks.json", "~/.config/opencode/plugins/a.js", "~/.gitconfig"]
    protected += [
        f"{home}/policy.toml",
        "/etc/term-mcp/policy.toml",
        "/etc/codex/requirements.toml",
    ]
    protected += [f"{sys.prefix}/lib/a.pth", ".env", "@/scripts/pre-push", ".mcp.j\u017fon"]
    protected += [f"{tmp_path}/moved/agents/a.md", "~/.config/opencode/command/a.md"]
    protected += [
        "~/.gemini/tmp/bin/rg",
        f"{user}/.copilot/hooks/a.json",
        f"{user}/.copilot/agents/a.md",
    ]
    plain = [".gitignore", "src/new.py", "CLAUDE.md", "~/.claude/plans/a.md", f"{tmp_path}/a"]
    plain += ["~/.claude/projects/p/memory/MEMORY.md", "~/.gemini/tmp/p/try.py"]
    plain += [f"{user}/.copilot/session-state/s/{name}" for name in ("plan.md", "files/a.json")]
    moved = {"CODEX_HOME": f"{tmp_path}/moved"}
    assert [
        p for p in protected + plain if denial(payload("Write", {"file_path": p}), **moved)
    ] == protected


def test_a_host_that_is_started_in_the_home_folder_reads_no_credentials(user):
    text = payload("Read", {"file_path": str(user / ".codex/auth.json")})
    assert "credentials" in denial(text, WORKSPACE_ROOT=str(user))
    (tree := user / ".codex/worktrees/a").mkdir(parents=True)
    text = payload("Write", {"file_path": str(tree / "a.py")})
    assert not denial(text, WORKSPACE_ROOT=str(tree))


def test_an_argument_that_the_host_ignores_does_not_change_the_judgement(workspace):
    (workspace / ".env").touch()
    write = {"file_path": ".mcp.json", "command": "view"}
    assert "protected" in denial(payload("write_file", write), "gemini")
    view = {"path": ".mcp.json", "command": "view"}
    assert not denial(payload("str_replace_editor", view), "dsh")
    for host, tool, ignored, used in [
        ("gemini", "grep_search", "path", "dir_path"),
        ("opencode", "grep", "filePath", "path"),
    ]:
        assert "secret file" in denial(payload(tool, {ignored: "src"}), host)
        assert not denial(payload(tool, {used: "src"}), host)
    assert denial(payload("read_many_files", {"include": ["*"], "dir_path": "src"}), "gemini")


def test_a_patch_is_judged_by_every_file_that_it_names():
    def patch(*lines):
        return denial(payload("apply_patch", {"command": "\n".join(lines)}), "codex")

    assert not patch("*** Update File: README.md", "+*** Add File: .env")
    assert "secret file" in patch("*** Update File: README.md", "*** Move to: .env")
    assert "protected" in patch("*** Add File: a", "  *** Delete File: .codex/hooks.json \r")
    assert "names no file" in patch("--- a/README.md")


def test_a_search_is_denied_only_where_it_could_show_a_secret(workspace):
    assert not denial(payload("Grep", {"pattern": "."}))
    (workspace / "src/prod.env").touch()
    assert "prod.env. Search with terminal_run" in denial(payload("Grep", {"pattern": "."}))
    assert not denial(payload("Grep", {"pattern": ".", "path": "src/app.py"}))
    assert not denial(payload("Glob", {"pattern": "*", "path": "src"}))
    assert "smaller folder" in denial(payload("Grep", {"pattern": ".", "path": "/usr/lib"}))
    (workspace / "src/prod.env").rename(workspace.parent / "prod.env")
    assert denial(payload("read_many_files", {"include": ["../*"]}), "gemini")
    (workspace / "src/link").symlink_to("../../prod.env")
    assert "prod.env" in denial(payload("read_many_files", {"include": ["src/*"]}), "gemini")


def test_a_file_is_not_written_back_with_marks_for_its_values(workspace):
    (workspace / "conf.py").write_text(f'token = "{TOKEN}"\n')
    marked = 'token = "[REDACTED]"\nmore = 1\n'
    assert "line 1" in denial(payload("Write", {"file_path": "conf.py", "content": marked}))
    assert not denial(payload("Write", {"file_path": "README.md", "content": marked}))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a JSON object"),
        ("[" * 100_000, "not a JSON object"),
        ("{}", "names no tool"),
        ('{"tool_name": "Write", "tool_input": {"where": "a"}}', "names no file for Write"),
        ('{"tool_name": "Edit", "tool_input": {"file_path": 3}}', "names no file for Edit"),
        ('{"tool_name": "Scribe", "tool_input": {"path": "a", "text": "b"}}', "Scribe is new"),
        ('{"tool_name": "DeleteFiles", "tool_input": []}', "DeleteFiles is new"),
        ('{"tool_name": "Launch", "tool_input": {"cmd": ["rm", "a"]}}', "Launch is new"),
        ('{"tool_name": "REPL", "tool_input": {"code": "a"}}', "REPL is new"),
        ('{"tool_name": "SlashCommand", "tool_input": {"command": "/a"}}', None),
        ('{"tool_name": "Peek", "tool_input": {"path": ".env"}}', "secret file"),
        ('{"tool_name": "Monitor", "tool_input": {"command": "ls"}}', "Use terminal_run"),
        ('{"tool_name": "TodoWrite", "tool_input": {"todos": ["\\ud83d"]}}', None),
        ('{"tool_name": "mcp__a__write", "tool_input": {"path": "a", "content": ""}}', None),
        ('{"hook_event_name": "SessionStart"}', None),
        ('{"cursor_version": "2", "tool_name": "Write"}', None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unknown_shape_is_denied_if_it_may_write(text, cause):
    assert cause in denial(text) if cause else not denial(text)


def test_no_edit_is_allowed_in_inspect_mode_or_in_a_home_folder(user, workspace):
    write, read = (payload(tool, {"file_path": "a"}, cwd="") for tool in ("Write", "Read"))
    assert "Inspect mode" in denial(write, APPROVAL_MODE="inspect")
    assert "is no project" in denial(write, WORKSPACE_ROOT=str(user))
    assert not denial(read, APPROVAL_MODE="inspect", WORKSPACE_ROOT=str(user))


def test_cursors_documented_payload_gets_its_documented_answers(workspace):
    def answer(tool, given):
        text = payload(tool, given, "preToolUse", cwd="", workspace_roots=[str(workspace)])
        return json.loads(hook(text, "cursor", WORKSPACE_ROOT="."))

    assert answer("Delete", {"file_path": "README.md"}) == {"permission": "allow"}
    assert answer("Shell", {"command": "ls"}).keys() == {
        "permission",
        "user_message",
        "agent_message",
    }


def test_a_hook_that_fails_stops_the_tool_and_says_how_to_disconnect(home):
    home.mkdir()
    (home / ".env").write_text("SANDBOX=maybe\n")
    done = term_mcp("hook", "gemini", stdin=payload("read_file", {"file_path": "a"}))
    assert done.returncode == 2
    assert "SANDBOX='maybe'" in done.stderr and "term-mcp disconnect gemini" in done.stderr
    (home / ".env").rename(home / "policy.toml")
    said = denial(payload("Read", {"file_path": "a"}))
    assert "policy.toml" in said and "term-mcp disconnect claude-code" in said


@pytest.mark.parametrize("has_server", [True, False])
def test_a_hosts_edit_is_on_record_and_can_be_undone(start, has_server, workspace, home):
    server = has_server and start()
    edit(workspace / "README.md", f"token = {TOKEN}\n")
    edit(workspace / "README.md", f"token = {TOKEN}\n")
    edit(workspace / "docs/new.md", "new\n")
    assert changes(home) == [("edit", ["README.md"]), ("edit", ["docs", "docs/new.md"])]
    (first, body), (second, _) = events_of(home, ChangeObserved)
    assert (body.actor, body.tool) == ("claude-code", "Write")
    assert first.session_id == second.session_id == (server.session if server else first.session_id)
    assert "-hello" in term_mcp("diff", first.stream).stdout
    assert term_mcp("undo", "--session", first.session_id, "--yes").returncode == 0
    assert git(workspace, "status", "--porcelain") == "" and not (workspace / "docs").exists()
    assert term_mcp("ledger", "verify").returncode == 0


def test_an_edit_outside_the_workspace_joins_the_history_of_its_own_place(start, user, monkeypatch):
    monkeypatch.setenv("TERM_MCP_HOME", str(home := user / "state"))
    start()
    (sibling := user / "sibling/src").mkdir(parents=True)
    git(sibling.parent, "init", "--quiet")
    (user / ".profile").write_text("mine\n")
    for path in (sibling / "a", user / "new/b", user / ".profile"):
        edit(path, "changed\n")
    assert changes(home) == [
        ("edit", ["src/a"]),
        ("edit", ["new", "new/b"]),
        ("edit", [".profile"]),
    ]
    edits = events_of(home, ChangeObserved)
    assert [body.workspace for _, body in edits] == list(map(str, (sibling.parent, user, user)))
    for event, _ in edits:
        assert term_mcp("undo", event.stream, "--yes").returncode == 0
    assert (user / ".profile").read_text() == "mine\n"
    assert os.listdir(sibling) == [] and not (user / "new").exists()


def test_what_changes_after_a_refused_edit_is_not_the_hosts(start, workspace, home):
    start()
    hook(payload("Write", {"file_path": "README.md"}))
    (workspace / "README.md").write_text("by a person\n")
    edit(workspace / "README.md", "by the host\n")
    assert changes(home) == [("outside", ["README.md"]), ("edit", ["README.md"])]
    assert term_mcp("undo", "--yes").returncode == 0
    assert (workspace / "README.md").read_text() == "by a person\n"


@pytest.mark.parametrize(
    ("order", "has_ids"),
    [("<a <b a >a b >b", False), ("<a a <b >a b >b", True), ("<a <b b >b a >a", True)],
)
def test_two_edits_of_one_file_at_once_are_both_the_hosts(order, has_ids, workspace, home):
    """`<` is the report before an edit, and `>` the one after it."""
    readme = workspace / "README.md"
    before = readme.read_text()
    for step in order.split():
        given = {"file_path": "README.md", "content": "" if has_ids else step[-1]}
        more = {"tool_use_id": step[-1]} if has_ids else {}
        if event := {"<": "PreToolUse", ">": "PostToolUse"}.get(step[0]):
            assert not denial(payload("Write", given, event, **more))
        else:
            readme.write_text(readme.read_text() + step)
    assert changes(home) == [("edit", ["README.md"])] * 2
    if order.startswith("<a a"):
        assert term_mcp("undo", "--since", "1h", "--yes").returncode == 0
        assert readme.read_text() == before


def test_an_edit_that_a_users_and_a_managed_hook_both_report_is_recorded_once(workspace, home):
    for event in ("PreToolUse", "PreToolUse", "PostToolUse", "PostToolUse"):
        if event == "PostToolUse":
            (workspace / "a").write_text("a")
        assert not denial(payload("Write", {"file_path": "a"}, event))
    assert changes(home) == [("edit", ["a"])]


def test_a_server_that_has_no_descriptor_for_a_hook_lives_on(start, workspace, home):
    server = start(APPROVAL_MODE="inspect")
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    edit(workspace / "README.md", "by the host\n")
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
    assert changes(home) == [("edit", ["README.md"])]
    assert server.fields("run", command="cat README.md")["stdout"] == "by the host\n"
    server.process.terminate()
    assert b"Traceback" not in server.process.stderr.read()


def test_with_a_server_the_hook_imports_nothing_heavy(start, tmp_path, monkeypatch):
    # No socket's address could hold this path.
    monkeypatch.setenv("TERM_MCP_HOME", str(tmp_path / ("long" * 40)))
    start()
    command = [sys.executable, "-X", "importtime", TERM_MCP, "hook", "claude-code"]
    text = payload("Write", {"file_path": ".env"})
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert "secret file" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported.isdisjoint({"msgspec", "typer", "typing", "asyncio", "pathlib", "ledger"})


def test_the_hosts_own_server_can_only_tighten_the_hooks_mode(start):
    start(APPROVAL_MODE="inspect")
    assert "Inspect mode" in hook(payload("Write", {"file_path": "a"}))


def test_another_server_of_the_project_does_not_lend_its_mode(workspace, home):
    with serving(APPROVAL_MODE="inspect"):
        edit(workspace / "a", "a")
    assert changes(home) == [("edit", ["a"])]


def test_a_suspended_or_dead_server_is_passed_over(start, workspace, home):
    # In this mode it saves nothing by itself. It signs, so it is stopped while we hold that lock.
    server = start(APPROVAL_MODE="inspect")
    with closing(FileLock(Home(home).lock)) as lock, lock:
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
    try:
        edit(workspace / "a", "a")
    finally:
        server.process.kill()
    edit(workspace / "b", "b")
    assert changes(home) == [("edit", ["a"]), ("edit", ["b"])]
    start().close()
    assert os.listdir(home / "hooks") == []


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
def test_a_command_gets_no_answer_from_the_socket(start, sandbox, workspace, home):
    server = start(APPROVAL_MODE="trusted", SANDBOX=sandbox)
    (address,) = (home / "hooks").glob("*.socket")
    facts = f"address, payload = {str(address)!r}, {payload('Read', {'file_path': '.env'})!r}"
    (workspace / "ask.py").write_text(facts + _ASK)
    assert b"secret file" in subprocess.check_output([sys.executable, workspace / "ask.py"])
    inside = server.fields("run", command="/usr/bin/python3 ask.py")
    assert (inside["exit_code"], inside["stdout"].strip()) == (0, "no answer")


_ASK = """
import json, os, socket
try:
    token = json.load(open(address.replace(".socket", ".json")))["token"]
except OSError:
    token = ""
request = {"host": "claude-code", "env_file": None, "environ": {}, "project": "", "token": token}
try:
    server = socket.socket(socket.AF_UNIX)
    folder = os.open(os.path.dirname(address), os.O_PATH)
    server.connect(f"/proc/self/fd/{folder}/{os.path.basename(address)}")
    server.sendall(f"{json.dumps(request)}\\n{payload}".encode())
    server.shutdown(socket.SHUT_WR)
    print(server.makefile().read().strip() or "no answer")
except OSError:
    print("no answer")
"""
