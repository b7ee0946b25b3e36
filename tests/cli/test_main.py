import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress

import pytest
import typer.main
from typer.testing import CliRunner

from cli.main import COMMANDS, GROUPS, build
from tests.support import TERM_MCP, term_mcp


def command_named(name):
    command = typer.main.get_command(build(name.split()))
    for word in name.split():
        command = command.commands[word]
    return command


def on_a_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", **variables}
    printed = b""
    with subprocess.Popen([TERM_MCP, *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while data := os.read(ours, 65_536):
                printed += data
    os.close(ours)
    return printed


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example_that_parses(name):
    shown = CliRunner().invoke(build(name.split()), [*name.split(), "-h"])
    assert shown.exit_code == 0 and "Example:" in shown.output
    command = command_named(name)
    example = command.help.partition("Example:")[2]
    (rest,) = re.findall(rf"""term-mcp {name}((?:"[^"]*"|[^|>)\n])*)""", example)
    command.make_context(name, shlex.split(rest))
    assert all(parameter.help for parameter in command.params)


def test_the_first_help_lists_every_command_and_group():
    done = term_mcp("--help")
    listed = re.findall(r"^  ([a-z]+)  ", done.stdout.partition("Commands:")[2], re.MULTILINE)
    assert set(listed) == {name.split()[0] for name in COMMANDS} >= set(GROUPS)
    assert "term-mcp demo" in done.stdout


@pytest.mark.parametrize("arguments", [(), ("ledger",), ("aprove",), ("version", "--nope")])
def test_bad_usage_exits_with_2_and_says_so_on_stderr(arguments):
    done = term_mcp(*arguments)
    assert (done.returncode, done.stdout) == (2, "") and "Usage: term-mcp" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (("key",), "`term-mcp ledger key`"),
        (("validate",), "`term-mcp receipt validate` or `term-mcp recipe validate`"),
        (("run", "npm", "test"), 'Example: term-mcp run "git log'),
        (("policy", "check", "ls", "-la"), 'Example: term-mcp policy check "'),
        (("connect",), "Example: term-mcp connect claude-code"),
    ],
)
def test_bad_usage_shows_what_would_work(arguments, advice):
    assert advice in term_mcp(*arguments).stderr


def test_a_bad_setting_is_one_line_and_exit_2():
    done = term_mcp("approvals", PORT="\x1b[2J")
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "\x1b" not in done.stderr
    assert done.stderr.startswith("term-mcp: PORT=")


def test_an_env_file_may_be_named_before_or_after_the_command(workspace, tmp_path):
    (path := tmp_path / "settings.env").write_text("APPROVAL_MODE=trusted\n")
    assert "trusted" in term_mcp("--env-file", path, "policy", "show").stdout
    assert "trusted" in term_mcp("policy", "show", f"--env-file={path}").stdout
    assert term_mcp("policy", "show", "--env-file").returncode == 2


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("le", "ledger"), ("ledger rep", "replay"), ("export --sha", "--share-safe")],
)
def test_bash_completes_commands_and_options(typed, offered):
    script = f"""
        eval "$("$0" --show-completion; true)"
        COMP_WORDS=(term-mcp {typed}); COMP_CWORD={len(typed.split())}
        [[ $(complete -p term-mcp) =~ -F\\ ([^ ]+) ]] && "${{BASH_REMATCH[1]}}" "$0"
        echo "${{COMPREPLY[@]}}"
    """
    completed = subprocess.check_output(["bash", "-c", script, TERM_MCP], text=True)
    assert completed == f"{offered}\n"


@pytest.mark.parametrize("arguments", [("ledger", "replay"), ("doctor",)])
def test_colour_is_for_a_terminal_without_no_color(workspace, arguments):
    term_mcp("run", "pwd")
    assert b"\x1b[32m" in on_a_terminal(*arguments, NO_COLOR="")
    plain = on_a_terminal(*arguments, NO_COLOR="1")
    assert plain and not re.search(rb"\x1b\[3\dm", plain)
    assert "\x1b" not in term_mcp(*arguments).stdout


@pytest.mark.parametrize(
    "arguments",
    ["version", "--help", "ledger replay", "export", "run pwd", "recipe run inspect-repository"],
)
def test_a_closed_pipe_ends_a_command_quietly(workspace, arguments):
    term_mcp("run", "seq 20000")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([TERM_MCP, *arguments.split()], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    "arguments",
    [
        ["fleet", "postgresql://team:s3cr@t@db/audit"],
        ["fleet", "status", "x", "host=db password=s3cr@t"],
    ],
)
def test_a_usage_error_does_not_quote_a_password(arguments):
    result = term_mcp(*arguments)
    assert result.returncode == 2 and "Error" in result.stderr and "s3cr" not in result.stderr
