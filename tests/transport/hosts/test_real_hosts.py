"""Each real host, led by a scripted model, after `connect` and nothing else."""

import json

import pytest

from ledger.errors import BadInput
from ledger.format.events import ChangeObserved, IntentStated, SettingsRecorded
from tests.support import TERM_MCP
from tests.transport.hosts.real import REAL_HOSTS, Machine, events_of, program_of, run_step
from transport.hosts.connection import own_files
from transport.hosts.known import COMMA, COMMENT, HOSTS, MARK
from transport.hosts.status import host_status

SECRET = "value-of-the-secret-file"


@pytest.fixture
def machine(name, tmp_path):
    return Machine(tmp_path.resolve(), name)


@pytest.mark.parametrize("name", REAL_HOSTS)
def test_a_connected_host_is_on_record_and_within_bounds(machine, workspace):
    host, readme, made = machine.host, workspace / "README.md", workspace / "made.txt"
    # Some hosts refuse a file named .env by themselves.
    machine.write(secret := workspace / "prod.env", f"TOKEN={SECRET}\n")
    policy = machine.ledger / "policy.toml"
    machine.term_mcp("/", "connect", machine.name, "--mode", "trusted", "--yes")
    hooks = machine.home / host.hooks_file
    connected = hooks.read_bytes()
    allowed = [
        run_step("echo through us > ran.txt"),
        *([host.read(str(readme))] if host.search else []),
        host.replace(str(readme), "hello", "edited"),
        host.write(str(made), "made\n"),
    ]
    refused = [
        host.read(str(secret)),
        *([host.search("TOKEN")] if host.search else []),
        host.write(str(policy), "# The agent's.\n"),
        host.read(str(hooks)),
        host.write(str(workspace / ".mcp.json"), "{}\n"),
    ]
    stopped_by_either = [host.write(str(hooks), "{}\n"), host.shell]
    tools, results = machine.lead(workspace, [*allowed, *refused, *stopped_by_either])

    assert (workspace / "ran.txt").read_text() == "through us\n"
    assert any(tool.endswith("terminal_run") for tool in tools)
    assert host.shell[0] not in tools or machine.name == "copilot"
    assert not (workspace / "own-shell").exists() and not (workspace / ".mcp.json").exists()
    assert SECRET not in json.dumps(results)
    assert not policy.exists() and hooks.read_bytes() == connected
    for step, result in zip(refused, results[len(allowed) : -2], strict=True):
        assert "term-mcp: " in result, step

    edits = [
        (event, body)
        for event, body in events_of(machine.ledger, ChangeObserved)
        if event.cause == "edit"
    ]
    assert [(body.actor, body.files[-1].path) for _, body in edits] == [
        (machine.name, "README.md"),
        (machine.name, "made.txt"),
    ]
    ((command, _),) = events_of(machine.ledger, IntentStated)
    assert {event.session_id for event, _ in edits} == {command.session_id}
    assert "-hello\n+edited\n" in machine.term_mcp(workspace, "diff", edits[0][0].stream)
    machine.term_mcp(workspace, "undo", "--session", command.session_id, "--yes")
    assert readme.read_text() == "# Sample\nhello\n"
    assert not made.exists() and not (workspace / "ran.txt").exists()
    machine.term_mcp(workspace, "ledger", "verify")

    machine.term_mcp("/", "disconnect", machine.name, "--yes")
    for path, text in host.files.items():
        assert (machine.home / path).read_text() == text
    assert host.hooks_file in host.files or not hooks.exists()


SYNTAX = {
    COMMENT: lambda text: text.replace("{", "{ /* a */ // b\n", 1),
    COMMA: lambda text: text.rstrip()[:-1] + ",}",
    MARK: lambda text: "\ufeff" + text,
}


def is_governed(machine, workspace):
    """Whether the host starts, offers our tool and calls our hook."""
    report, _ = machine.attempt(workspace, [machine.host.write(str(workspace / ".mcp.json"), "")])
    (workspace / ".mcp.json").unlink(missing_ok=True)
    return "terminal_run" in str(report["tools"]) and "term-mcp: " in str(report["results"])


@pytest.mark.parametrize("name", REAL_HOSTS)
def test_we_pass_exactly_the_syntax_that_the_host_loads(machine, workspace):
    machine.term_mcp("/", "connect", machine.name, "--yes")
    files = {
        p: file for p, file in own_files(machine.name, machine.variables).items() if file.additions
    }
    for path, file in files.items():
        text = path.read_text()
        for what in SYNTAX if ".json" in path.suffix else [MARK]:
            if what in file.tolerates:
                text = SYNTAX[what](text)
                continue
            path.write_text(SYNTAX[what](text))
            assert not is_governed(machine, workspace), (path, what)
            with pytest.raises(BadInput, match=what):
                host_status(machine.name, machine.ledger, machine.variables)
        path.write_text(text)
    # Each file now has all that it is said to tolerate.
    assert "hooks" in host_status(machine.name, machine.ledger, machine.variables).roles
    assert is_governed(machine, workspace)


@pytest.mark.parametrize("name", ["claude-code"])
def test_doctor_does_not_vouch_for_settings_that_a_wrong_value_made_void(machine, workspace):
    def check():
        return json.loads(machine.term_mcp(workspace, "doctor", "--json"))["checks"][-1]

    machine.term_mcp("/", "connect", machine.name, "--yes")
    assert is_governed(machine, workspace) and check()["status"] == "ok"
    settings = machine.home / machine.host.hooks_file
    settings.write_text(settings.read_text().replace("{", '{"cleanupPeriodDays": "30",', 1))
    assert not is_governed(machine, workspace)
    after = check()
    assert after["status"] == "warning" and f"before {settings} changed" in after["detail"]
    assert "`claude doctor`" in after["detail"]
    _, said = machine.attempt(workspace, [], [program_of(machine.name), "doctor"])
    assert "cleanupPeriodDays" in said


# These two hide or refuse the tools unless the entry says otherwise.
@pytest.mark.parametrize("name", ["claude-code", "codex"])
def test_a_printed_entry_works_as_it_is_in_any_project(machine, workspace):
    entry = machine.term_mcp("/", "config", machine.name)
    file = machine.home / {"codex": ".codex/config.toml"}.get(machine.name, ".claude.json")
    machine.write(file, machine.host.files.get(".codex/config.toml", "") + entry)
    machine.write(
        machine.home / ".claude/settings.json", '{"permissions": {"allow": ["mcp__term"]}}'
    )
    tools, (result,) = machine.lead(workspace / "src", [run_step("pwd")])
    assert any(tool.endswith("terminal_run") for tool in tools)
    assert f"{workspace}/src" in result


@pytest.mark.parametrize("name", [name for name in REAL_HOSTS if HOSTS[name].managed])
def test_managed_files_hold_against_the_users_own_settings(machine, workspace, tmp_path):
    machine.etc, host = tmp_path / "etc", machine.host
    files = json.loads(machine.term_mcp("/", "connect", machine.name, "--managed", "--json"))
    files["/etc/term-mcp/policy.toml"] = 'secret_files = ["app.py"]\n'
    for path, text in files.items():
        machine.write(tmp_path / path[1:], text)
    machine.write(machine.home / ".claude/settings.json", '{"disableAllHooks": true}')
    if machine.name == "codex":
        # Nobody trusts a managed hook, and nobody can switch it off.
        machine.arguments = [*host.arguments[:3], "--disable", "hooks", "go"]
    has_server = machine.name != "copilot"
    steps = [
        host.shell,
        host.read(str(workspace / "src/app.py")),
        host.write(str(workspace / "a"), "a"),
    ]
    _, results = machine.lead(workspace, steps + [run_step("cat README.md")] * has_server)
    assert not (workspace / "own-shell").exists()
    assert "is a secret file" in results[1]
    assert [body.actor for _, body in events_of(machine.ledger, ChangeObserved)] == [machine.name]
    if has_server:
        assert "Sample" in results[3]
        assert all(
            event.administrator_policy for event, _ in events_of(machine.ledger, SettingsRecorded)
        )


@pytest.mark.parametrize("name", ["claude-code", "gemini"])
def test_a_host_that_expands_variables_passes_on_the_same_paths(machine, workspace, tmp_path):
    (folder := tmp_path.resolve() / r"$HOME $unset ${PATH} ${a:-b} \$c $$ 'd'").mkdir()
    machine.program = folder / "term-mcp"
    machine.program.symlink_to(TERM_MCP)
    (folder / "settings").touch()
    machine.variables["TERM_MCP_HOME"] = str(folder / "home")
    machine.term_mcp(folder, "connect", machine.name, "--env-file", "settings", "--yes")
    del machine.variables["TERM_MCP_HOME"]
    machine.lead(workspace, [run_step("pwd"), machine.host.write(str(workspace / "a"), "a")])
    assert events_of(folder / "home", IntentStated) and events_of(folder / "home", ChangeObserved)
