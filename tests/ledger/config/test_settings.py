import os
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from ledger.config.env_file import MAX_ENV_FILE_BYTES
from ledger.config.settings import PARSERS, Settings, check_workspace, load_settings
from ledger.errors import BadInput
from tests.support import term_mcp

TOKEN = "t" * 32
CLEAN = "APPROVAL_MODE=confirm\nALLOW_NETWORK=true\nPORT=8123\n"


@pytest.fixture
def from_file(tmp_path):
    def load(content):
        path = tmp_path.resolve() / "config" / "settings.env"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return replace(load_settings(env_file=path), env_files=())

    return load


def test_each_field_has_a_variable():
    derived = {"env_files", "names_workspace", "workspace_name", "administrator"}
    assert {name.lower() for name in PARSERS} == set(Settings.__struct_fields__) - derived


def test_the_defaults_are_the_safe_ones(home):
    settings = load_settings()
    assert (settings.approval_mode, settings.allow_network) == ("inspect", False)
    assert (settings.sandbox, settings.host, settings.trust_proxy) == ("auto", "127.0.0.1", False)
    assert (settings.workspace_root, settings.policy_file) == (Path.cwd(), home / "policy.toml")


def test_flags_beat_the_environment_then_the_named_file_then_the_home(home, tmp_path):
    names = ("PORT", "MAX_PROCESSES", "SESSION_TIMEOUT", "APPROVAL_TIMEOUT")
    home.mkdir()
    (home / ".env").write_text("".join(f"{name}=4\n" for name in names))
    (tmp_path / "named").write_text("".join(f"{name}=3\n" for name in names[:3]))
    environ = {**os.environ, "PORT": "2", "MAX_PROCESSES": "2", "SESSION_TIMEOUT": ""}
    flags = {"PORT": 1, "MAX_PROCESSES": None}
    settings = load_settings(flags, env_file=tmp_path / "named", environ=environ)
    assert [getattr(settings, name.lower()) for name in names] == [1, 2, 3, 4]


def test_the_workspaces_own_file_is_not_read(workspace, monkeypatch):
    (workspace / ".env").write_text("APPROVAL_MODE=trusted\n")
    monkeypatch.chdir(workspace)
    assert load_settings().approval_mode == "inspect"
    assert load_settings(env_file=Path(".env")).approval_mode == "trusted"


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.strip(),
        CLEAN.replace("=", " = "),
        CLEAN.swapcase(),
        CLEAN.replace("true", "True"),
        CLEAN.replace("\n", "  # why\n\n"),
        re.sub(r"(.+)=(.+)", r'export \1="\2"', CLEAN),
        "PORT=1\nDATABASE_URL=another-programs\nHOST=  # none\n" + CLEAN,
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(from_file, saved):
    settings = from_file(saved)
    assert settings == from_file(CLEAN)
    assert (settings.approval_mode, settings.allow_network, settings.port) == (
        "confirm",
        True,
        8123,
    )


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("\n\nAPROVAL_MODE=confirm", "line 3: APROVAL_MODE .* Did you mean APPROVAL_MODE"),
        ("TERM_MCP_SANDBOX=required", "Did you mean SANDBOX"),
        ("approval-mode=confirm", "Did you mean APPROVAL_MODE"),
        ("PORT=1\nAPPROVAL_MODE: confirm", "line 2: expected NAME=value"),
        ('APPROVAL_MODE="confirm', "line 1: expected NAME=value"),
        ("APPROVAL_MODE=yolo", "'yolo' in .*settings.env is not valid. Use one of inspect"),
        ("ALLOW_NETWORK=maybe", "listed, ask or true"),
        ("COMMAND_TIMEOUT=20s", "number of seconds"),
        ("COMMAND_TIMEOUT=nan", "number of seconds"),
        ("MAX_OUTPUT_BYTES=1,024", "digits alone"),
        ("PORT=65536", "from 0 to 65535"),
        ("ALLOWED_ORIGINS=*", "no wildcard"),
        ("ALLOWED_ORIGINS=https://a.example/app", "no wildcard or path"),
        ("APPROVAL_CHANNELS=,", "at least one"),
        ("WORKSPACE_ROOT=$NO_SUCH_VARIABLE/app", r"Nothing here expands \$NO_SUCH_VARIABLE"),
        ("WORKSPACE_ROOT=${workspaceFolder}", r"expands \$\{workspaceFolder\}"),
        ("AUDIT_LOG=~no-such-user/log", "expands ~no-such-user"),
        ("COMMAND_TIMEOUT=9\nMAX_COMMAND_TIMEOUT=8", "above MAX_COMMAND_TIMEOUT"),
        (f"AUTH_TOKEN={TOKEN}\nOPERATOR_TOKEN={TOKEN}", "could approve its own"),
        pytest.param(CLEAN.encode("utf-16"), "Save it as UTF-8", id="utf-16"),
        pytest.param("#" * (MAX_ENV_FILE_BYTES + 1), "over the limit", id="oversized"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(from_file, saved, cause):
    with pytest.raises(BadInput, match=cause):
        from_file(saved)


@pytest.mark.parametrize("spelled", ["~/app", "$HOME/app", "${HOME}/app", '"~/app/"'])
def test_a_path_may_start_at_the_users_home(from_file, tmp_path, monkeypatch, spelled):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert from_file(f"WORKSPACE_ROOT={spelled}").workspace_root == tmp_path.resolve() / "app"


def test_a_folder_that_only_looks_like_a_variable_is_taken_as_it_is(tmp_path):
    (folder := tmp_path.resolve() / "$slug").mkdir()
    assert load_settings({"WORKSPACE_ROOT": folder}).workspace_root == folder


def test_a_relative_policy_file_is_never_the_workspaces(from_file, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.delenv("WORKSPACE_ROOT")
    settings = from_file("POLICY_FILE=policy.toml\nWORKSPACE_ROOT=.")
    assert settings.policy_file == workspace.parent / "config" / "policy.toml"
    assert settings.workspace_root == workspace


def test_the_file_in_the_default_home_cannot_move_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    home = load_settings(environ={}).term_mcp_home
    home.mkdir(parents=True)
    (home / ".env").write_text(f"TERM_MCP_HOME={tmp_path}/elsewhere\n")
    with pytest.raises(BadInput, match="cannot move TERM_MCP_HOME"):
        load_settings(environ={})


def test_a_file_may_be_a_pipe_and_name_any_folder_in_any_locale(tmp_path):
    (tmp_path / "café").mkdir()
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    text = f"WORKSPACE_ROOT={tmp_path}/café\n"
    done = term_mcp("run", "pwd", "--env-file", "/dev/stdin", stdin=text, **ascii_only)
    assert done.stdout.endswith("/café\n"), done.stderr


def test_a_deleted_current_folder_is_named(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    with pytest.raises(BadInput, match="no longer exists"):
        load_settings()


def test_either_timeout_set_alone_bounds_the_other():
    assert load_settings({"COMMAND_TIMEOUT": 5}).max_command_timeout == 5
    for flags, defaults in (
        ({}, [20, 600]),
        ({"COMMAND_TIMEOUT": 30}, [30, 30]),
        ({"MAX_COMMAND_TIMEOUT": 5}, [5, 5]),
        ({"MAX_COMMAND_TIMEOUT": 50}, [20, 50]),
    ):
        settings = load_settings(flags)
        assert [settings.default_timeout(is_read=each) for each in (True, False)] == defaults


def test_a_secret_is_never_shown():
    settings = load_settings({"AUTH_TOKEN": TOKEN})
    assert settings.secrets() == (TOKEN,)
    assert TOKEN not in f"{settings!r} {settings} {settings.described()}"
    with pytest.raises(BadInput, match="term-mcp token") as refusal:
        load_settings({"AUTH_TOKEN": "hunter2"})
    assert "hunter2" not in str(refusal.value)


def test_a_workspace_must_be_a_folder_apart_from_the_ledger(home):
    (home / "inner").mkdir(parents=True)
    for folder, cause in (("..", "overlaps"), ("inner", "overlaps"), ("../no", "not a folder")):
        with pytest.raises(BadInput, match=cause):
            check_workspace(load_settings({"WORKSPACE_ROOT": home / folder}))
