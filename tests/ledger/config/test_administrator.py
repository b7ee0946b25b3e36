import json
import os
import pwd
import subprocess
from pathlib import Path

import pytest
from blake3 import blake3

from ledger.config.administrator import read_administrator_policy
from ledger.config.policy_file import FileKeys, OperatorPolicy, load_operator_policy
from ledger.errors import BadInput
from ledger.format.events import SettingsRecorded
from tests.namespaces import isolated
from tests.support import TERM_MCP
from tests.transport.hosts.real import events_of

NO_TOUCH = '[[rule]]\naction = "deny"\nprogram = "touch"\n'


@pytest.fixture
def policy_file(tmp_path):
    path = tmp_path / "etc/term-mcp/policy.toml"
    path.parent.mkdir(parents=True)
    return path


@pytest.fixture
def limited(policy_file, make_settings, home):
    """The settings and the policy that a user gets under an administrator's text."""

    def load(administrators, users="", **variables):
        policy_file.write_text(administrators)
        home.mkdir(exist_ok=True)
        (home / "policy.toml").write_text(users)
        settings = read_administrator_policy(policy_file).limit_settings(make_settings(**variables))
        return settings, load_operator_policy(settings)

    return load


@pytest.fixture
def managed(policy_file, workspace):
    """The real command, on a machine whose /etc holds `policy_file`."""

    def run(*arguments, **variables):
        command = [*isolated(policy_file.parent.parent), TERM_MCP, *arguments]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("text", "name", "asked", "given"),
    [
        ('max_mode = "confirm"', "APPROVAL_MODE", "trusted", "confirm"),
        ('max_mode = "confirm"', "APPROVAL_MODE", "inspect", "inspect"),
        ("max_network = false", "ALLOW_NETWORK", "true", "false"),
        ('max_network = "true"', "ALLOW_NETWORK", "false", "false"),
        ('max_network = "ask"', "ALLOW_NETWORK", "true", "ask"),
        ('max_network = "ask"', "ALLOW_NETWORK", "listed", "listed"),
        ('allowed_hosts = ["a.test"]', "ALLOW_NETWORK", "ask", "listed"),
        ("", "SANDBOX", "off", "auto"),
        ('require_sandbox = "partial"', "SANDBOX", "required", "required"),
        ('require_sandbox = "none"', "SANDBOX", "off", "off"),
        ('max_mode = "confirm"', "APPROVAL_CHANNELS", "tool,console", "console"),
        ('[[rule]]\naction = "ask"\nprogram = "rm"', "APPROVAL_CHANNELS", "tool", "cli"),
        (NO_TOUCH, "APPROVAL_CHANNELS", "tool", "tool"),
    ],
)
def test_a_setting_is_the_tighter_of_the_two(limited, text, name, asked, given):
    settings, _ = limited(text, **{name: asked})
    assert settings.described()[name] == given
    assert settings.administrator.overridden == (f"{name}={asked}",) * (asked != given)


@pytest.mark.parametrize(
    ("key", "limit", "asked", "given"),
    [
        ("readable", ["/opt/a", "/srv"], ["/opt", "/srv/b", "/srvx"], ["/opt/a", "/srv/b"]),
        ("readable", [], ["/opt"], []),
        ("readable", ["/opt"], [], []),
        ("writable", ["/opt/a"], ["/opt", "/srv"], ["/opt/a"]),
        ("pass_variables", ["CI"], ["CI", "GITHUB_TOKEN"], ["CI"]),
        ("forward_ports", [3000], [22, 3000], [3000]),
        (
            "allowed_hosts",
            ["*.a.test", "b.test", "localhost:5432"],
            ["x.a.test:443", "x.a.test:22", "a.test", "xa.test", "*.test", "localhost:22"],
            ["*.a.test", "b.test", "x.a.test:443"],
        ),
    ],
)
def test_a_list_keeps_what_both_allow(limited, key, limit, asked, given):
    _, policy = limited(f"{key} = {limit}", f"{key} = {asked}")
    assert sorted(map(str, getattr(policy, key))) == list(map(str, given))


def test_writable_does_not_get_round_a_limit_on_readable(limited):
    assert limited('readable = ["/opt"]', 'writable = ["/srv"]')[1].writable == ()


def test_commands_get_only_the_folders_and_hosts_that_both_allow(
    managed, policy_file, workspace, home, tmp_path
):
    both, own = (tmp_path.resolve() / name for name in ("both", "own"))
    for folder in (both, own, home):
        folder.mkdir()
    policy_file.write_text(f'writable = ["{both}"]\nallowed_hosts = ["a.test"]')
    (home / "policy.toml").write_text(f'writable = ["{both}", "{own}"]\nallowed_hosts = ["b.test"]')
    (workspace / "try.sh").write_text(f"touch {both}/x {own}/x; curl -sS https://b.test")
    done = managed("run", "sh try.sh", APPROVAL_MODE="trusted", ALLOW_NETWORK="true")
    assert (os.listdir(both), os.listdir(own)) == (["x"], [])
    assert "403" in done.stderr and "b.test" in done.stderr


def test_every_list_of_a_users_can_be_limited():
    assert set(FileKeys.__struct_fields__) - {"rule"} <= set(OperatorPolicy.__struct_fields__)


def test_a_users_allow_rule_cannot_undo_a_rule_or_a_limit_on_the_mode(limited):
    allows = NO_TOUCH.replace("deny", "allow")
    assert limited(NO_TOUCH, allows)[1].rule_for(("touch", "x")).id == "administrator.1"
    assert limited('max_mode = "confirm"', allows)[1].rule_for(("touch", "x")) is None
    assert limited("", allows)[1].rule_for(("touch", "x")).action == "allow"
    assert limited(allows, NO_TOUCH)[1].rule_for(("touch", "x")).action == "deny"


def test_the_home_variable_does_not_move_a_path_of_the_administrators(limited, monkeypatch):
    monkeypatch.setenv("HOME", "/opt")
    _, policy = limited('readable = ["~"]\nsecret_files = ["~/notes/"]', 'readable = ["/opt/x"]')
    assert policy.readable == ()
    assert policy.secret_files == (f"{Path(pwd.getpwuid(os.getuid()).pw_dir)}/notes/",)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('max_mode = "yolo"', '`max_mode` must be "inspect"'),
        ('max_mod = "confirm"', "max_network, require_sandbox"),
        (f'{NO_TOUCH}max_mode = "confirm"', "max_mode"),
    ],
)
def test_a_faulty_policy_is_named(limited, policy_file, text, words):
    with pytest.raises(BadInput, match=words) as raised:
        limited(text)
    assert str(policy_file) in str(raised.value)


def test_no_setting_of_the_users_gets_round_it(managed, policy_file, workspace, home, tmp_path):
    policy_file.write_text(f'max_mode = "inspect"\nsecret_files = ["README.md"]\n{NO_TOUCH}')
    (own := tmp_path / "own.toml").write_text(NO_TOUCH.replace("deny", "allow"))
    loose = {"APPROVAL_MODE": "trusted", "POLICY_FILE": str(own), "SANDBOX": "off"}
    shown = json.loads(managed("policy", "show", "--json", **loose).stdout)
    assert shown["mode"] == "inspect"
    assert "administrator set this rule" in managed("run", "touch made", **loose).stderr
    assert "secret file" in managed("run", "cat README.md", **loose).stderr
    assert not (workspace / "made").exists()
    recorded, body = events_of(home, SettingsRecorded)[0]
    assert (recorded.mode, body.administrator_policy) == ("inspect", policy_file.read_text())
    assert recorded.administrator_policy == blake3(policy_file.read_bytes()).hexdigest()
    assert "does not allow APPROVAL_MODE=trusted" in managed("doctor", **loose).stdout


def test_a_policy_that_does_not_parse_stops_everything(managed, policy_file):
    policy_file.write_text("max_mode = confirm")
    done = managed("run", "pwd")
    assert (done.returncode, done.stdout) == (2, "")
    assert "/etc/term-mcp/policy.toml is not valid" in done.stderr


def test_nothing_runs_below_the_required_level(managed, policy_file, tmp_path):
    policy_file.write_text('require_sandbox = "full"')
    assert managed("run", "pwd", SANDBOX="off").returncode == 0
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bwrap").symlink_to("/bin/false")
    done = managed("run", "pwd", PATH=f"{tmp_path}/bin:{os.environ['PATH']}")
    assert done.stdout == "" and "requires a full sandbox" in done.stderr
