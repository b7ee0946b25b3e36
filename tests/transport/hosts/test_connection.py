"""`connect` and `disconnect`, through the real command."""

import json
import os
import shutil

import pytest

from ledger.errors import BadInput
from tests.support import term_mcp
from transport.hosts.connection import HostFiles
from transport.hosts.entries import Invocation
from transport.hosts.known import HOSTS

THEIR_HOOK = {"matcher": "Edit", "hooks": [{"type": "command", "command": "prettier"}]}
THEIRS = {
    ".claude.json": '{"numStartups":3,"mcpServers":{"term":{"command":"older"}}}',
    ".claude/settings.json": json.dumps({"hooks": {"PostToolUse": [THEIR_HOOK]}}, indent=4),
    ".codex/config.toml": '# Mine.\r\nmodel = "m"\r\n\r\n[features]\r\nshell_tool = true\r\n',
    ".copilot/mcp-config.json": "",
    ".cursor/hooks.json": '{"version": 1, "hooks": {}}\n',
    ".config/opencode/opencode.jsonc": '{\n  // Mine.\n  "permission": {"bash": "ask"},\n}\n',
    ".config/Code/User/mcp.json": '\ufeff{\n\t"inputs": []\n}',
    ".dsh/cordis.patch.yml": "# Mine.\n- id: tool-bash\n  config:\n    shell: !!js env.SHELL\n",
    ".gemini/settings.json": '{\n  "tools": {"exclude": ["web_fetch"]} /* Mine. */\n}\n',
}


@pytest.fixture
def user(tmp_path, monkeypatch, workspace):
    (path := tmp_path.resolve() / "user").mkdir()
    monkeypatch.setenv("HOME", str(path))
    for host in HOSTS.values():
        monkeypatch.delenv(host.moved_by[0] if host.moved_by else "UNSET", raising=False)
    return path


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def contents(folder):
    return {p: (p.is_file() and p.read_bytes(), p.stat().st_mode) for p in folder.rglob("*")}


def succeeds(*arguments, **variables):
    done = term_mcp(*arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("name", HOSTS)
def test_disconnect_gives_back_each_file_as_it_was(user, name):
    write(user, THEIRS)
    before = contents(user)
    assert succeeds("connect", name, "--yes").stdout
    connected = contents(user)
    again = succeeds("connect", name)
    assert (again.stdout, contents(user)) == ("", connected) and "already" in again.stderr
    succeeds("disconnect", name, "--yes")
    assert contents(user) == before != connected


@pytest.mark.parametrize("name", ["claude-code", "copilot", "dsh"])
@pytest.mark.parametrize("loses_record", [False, True])
def test_files_that_connect_made_go_again(user, home, name, loses_record):
    succeeds("connect", name, "--yes")
    if loses_record:
        shutil.rmtree(home)
    succeeds("disconnect", name, "--yes")
    assert [path for path in user.rglob("*") if path.is_file() or not loses_record] == []


def test_later_changes_of_the_users_stay_and_what_was_replaced_comes_back(user):
    write(user, THEIRS)
    succeeds("connect", "claude-code", "--yes")
    for name in (".claude.json", ".claude/settings.json"):
        (user / name).write_text(json.dumps({**json.loads((user / name).read_text()), "new": 1}))
    succeeds("connect", "claude-code", "--mode", "trusted", "--yes")
    settings = (user / ".claude/settings.json").read_text()
    assert (settings.count("=trusted"), settings.count("=confirm")) == (3, 0)
    succeeds("disconnect", "claude-code", "--yes")
    for name in (".claude.json", ".claude/settings.json"):
        assert json.loads((user / name).read_text()) == {**json.loads(THEIRS[name]), "new": 1}


OWN_DENIAL = '{"permissions": {"deny": ["Bash"]}}'


@pytest.fixture
def act(user, home):
    """As the commands act, without a process for each step."""

    def acted(verb, name="claude-code", home=home, **variables):
        files = HostFiles(name, home, {"HOME": str(user), **variables})
        if verb == "disconnect":
            return files.disconnect(files.to_disconnect())
        given = {"APPROVAL_MODE": "confirm", "TERM_MCP_HOME": str(home)}
        return files.connect(files.to_connect(Invocation("term-mcp", given, workspace="/w")))

    return acted


def test_each_profile_of_a_host_gets_its_own_files_back(user, act):
    write(user, {f"{name}/settings.json": OWN_DENIAL for name in "abc"})
    before = contents(user)
    for verb, names in (("connect", "ab"), ("disconnect", "cab")):
        for name in names:
            act(verb, CLAUDE_CONFIG_DIR=str(user / name))
    assert contents(user) == before


def test_the_earlier_texts_are_found_under_another_home(user, act, tmp_path):
    write(user, {**THEIRS, ".claude/settings.json": OWN_DENIAL})
    before = contents(user)
    act("connect")
    act("connect", home=tmp_path / "second")
    act("disconnect", home=tmp_path / "third")
    assert contents(user) == before


def test_settings_that_came_connected_from_another_machine_are_disconnected(user, act, tmp_path):
    act("connect", home=tmp_path / "other")
    shutil.rmtree(tmp_path / "other")
    act("connect")
    act("disconnect")
    assert [path for path in user.rglob("*") if path.is_file()] == []


def test_an_entry_that_the_user_had_pasted_stays(user, act):
    act("connect")
    pasted = (user / ".claude.json").read_text()
    act("disconnect")
    write(user, {".claude.json": pasted})
    before = contents(user)
    act("connect")
    act("disconnect")
    assert contents(user) == before


def test_the_server_goes_too_after_the_hooks_were_lost_and_set_again(user, act):
    act("connect")
    (user / ".claude/settings.json").unlink()
    act("connect")
    act("disconnect")
    assert [path for path in user.rglob("*") if path.is_file()] == []


def test_the_change_that_is_shown_holds_no_key_of_the_users(user):
    write(user, {".claude/settings.json": '{"env": {"ANTHROPIC_API_KEY": "Zq8w-R41x-kT7p"}}'})
    shown = succeeds("connect", "claude-code", "--dry-run").stdout
    assert "Zq8w" not in shown and shown.count("[REDACTED]") == 2 and "hook claude-code" in shown


def test_a_file_that_two_hosts_share_is_left_to_the_one_that_is_connected(user, act):
    write(user, {".cursor/mcp.json": "{}", ".copilot/config.json": "{}"})
    (user / ".copilot/mcp-config.json").symlink_to("../.cursor/mcp.json")
    act("connect", "cursor")
    connected = contents(user)
    with pytest.raises(BadInput, match="Cursor is connected through"):
        act("connect", "copilot")
    assert contents(user) == connected


def test_a_hard_link_stays_one_file(user, act):
    write(user, {"dotfile": "{}"})
    os.link(user / "dotfile", user / ".claude.json")
    act("connect")
    assert (user / "dotfile").samefile(user / ".claude.json")
    assert "mcpServers" in (user / "dotfile").read_text()


def test_files_that_were_added_or_linked_since_do_not_mislead_disconnect(user, act):
    act("connect", "opencode")
    folder, theirs = user / ".config/opencode", '{"permission": {"bash": "deny"}}'
    write(folder, {"opencode.jsonc": theirs})
    (folder / "opencode.json").rename(user / "dotfile")
    (folder / "opencode.json").symlink_to(user / "dotfile")
    act("disconnect", "opencode")
    assert json.loads((folder / "opencode.json").read_text()) == {}
    assert (folder / "opencode.jsonc").read_text() == theirs


def test_disconnect_leaves_a_host_that_was_never_connected(user):
    write(user, {**THEIRS, ".claude/settings.json": OWN_DENIAL})
    before = contents(user)
    assert "is not connected" in succeeds("disconnect", "claude-code", "--yes").stderr
    assert contents(user) == before


def test_nothing_changes_without_a_yes_or_in_a_dry_run(user, home):
    assert "+++ " in succeeds("connect", "codex", "--dry-run").stdout
    unasked = term_mcp("connect", "codex")
    assert unasked.returncode == 2 and "--yes" in unasked.stderr
    assert "approve itself" in term_mcp("connect", "codex", "-y", APPROVAL_CHANNELS="tool").stderr
    assert contents(user) == {} and not home.exists()


@pytest.mark.parametrize("text", [b'{"a": 1,, }', "{}".encode("utf-16")])
def test_a_file_that_does_not_parse_is_named_and_no_file_changes(user, text):
    (user / ".claude").mkdir()
    (user / ".claude/settings.json").write_bytes(text)
    before = contents(user)
    done = term_mcp("connect", "claude-code", "--yes")
    assert done.returncode == 2 and f"{user}/.claude/settings.json" in done.stderr
    assert contents(user) == before


@pytest.mark.parametrize(
    ("name", "file", "text", "fault"),
    [
        ("claude-code", ".claude/settings.json", '{"model":"opus",}', "1 has a trailing comma"),
        ("claude-code", ".claude/settings.json", "{\r\n// a\r\n/**/}", "2 has a comment.*of 2"),
        ("claude-code", ".claude/settings.json", '{"a": "NaN,] //",\n"b": NaN}', "2 has NaN"),
        ("claude-code", ".claude.json", "", "1 has no content.*Delete"),
        ("gemini", ".gemini/settings.json", '{// a,}\n"a": [1, /**/]}', "2 has a trailing comma"),
        ("codex", ".codex/hooks.json", "\ufeff{}", "1 has a byte order mark.*Save it"),
        ("dsh", ".dsh/cordis.patch.yml", "\n", "1 has no content"),
        ("cursor", ".cursor/hooks.json", "{} // a", "1 has a comment"),
    ],
)
def test_syntax_that_the_host_would_not_load_stops_connect(user, act, name, file, text, fault):
    write(user, {file: text})
    before = contents(user)
    with pytest.raises(BadInput, match=f"{file}: line {fault}"):
        act("connect", name)
    assert contents(user) == before


def test_a_file_that_was_broken_later_fails_doctor_and_can_be_disconnected(user):
    write(user, {".claude/settings.json": '{"model": "opus"}'})
    succeeds("connect", "claude-code", "--yes")
    settings = user / ".claude/settings.json"
    settings.write_text(f"// Mine.\n{settings.read_text()}")
    fault = f"{settings}: line 1 has a comment"
    again, doctor = term_mcp("connect", "claude-code", "--yes"), term_mcp("doctor", "--json")
    assert again.returncode == 2 and fault in again.stderr
    check = json.loads(doctor.stdout)["checks"][-1]
    assert (doctor.returncode, check["status"]) == (1, "failed") and fault in check["detail"]
    succeeds("disconnect", "claude-code", "--yes")
    assert settings.read_text() == '// Mine.\n{"model": "opus"}'


def test_a_linked_file_stays_linked_and_a_moved_folder_is_followed(user, tmp_path):
    write(tmp_path, {"dotfiles/claude.json": "{}\n"})
    (moved := tmp_path / "moved").mkdir()
    (moved / "settings.json").symlink_to(tmp_path / "dotfiles/claude.json")
    succeeds("connect", "claude-code", "--yes", CLAUDE_CONFIG_DIR=moved)
    assert "Bash" in (tmp_path / "dotfiles/claude.json").read_text()
    assert sorted(os.listdir(moved)) == [".claude.json", "settings.json"]
    assert contents(user) == {}


def test_a_fault_in_our_own_settings_keeps_nobody_connected(user, home):
    succeeds("connect", "gemini", "--yes")
    (home / ".env").write_text("APPROVAL_MODE=yolo\n")
    succeeds("disconnect", "gemini", "--yes")
    assert contents(user) == {}


def test_the_person_is_told_what_is_left_to_do(user):
    write(user, {".codex/config.toml": "features.hooks = false\n"})
    said = succeeds("connect", "codex", "--yes").stderr
    assert "/hooks" in said and "features.hooks in" in said


def test_doctor_tells_how_far_each_installed_host_is_connected(user, workspace):
    for name in ("gemini", "codex", "claude-code"):
        succeeds("connect", name, "--yes")
    succeeds("connect", "dsh", "--yes", "--mode", "trusted")
    (user / ".cursor").mkdir()
    config = user / ".codex/config.toml"
    config.write_text(config.read_text().replace("shell_tool = false", "shell_tool = true"))
    succeeds("hook", "gemini", stdin='{"tool_name": "glob", "tool_input": {}}')
    checks = {c["name"]: c for c in json.loads(succeeds("doctor", "--json").stdout)["checks"]}
    said = {
        name: (checks[name]["status"], checks[name]["detail"]) for name in HOSTS if name in checks
    }
    assert said.keys() == {"gemini", "codex", "claude-code", "dsh", "cursor"}
    assert said["dsh"][1].startswith("connected in trusted mode;")
    assert said["gemini"][0] == "ok" and "shell off; its hook last called" in said["gemini"][1]
    assert said["gemini"][1].startswith("connected in confirm mode;")
    assert said["codex"][0] == "warning" and "shell is still on" in said["codex"][1]
    assert "never called" in said["claude-code"][1]
    assert "term-mcp connect cursor" in said["cursor"][1]
