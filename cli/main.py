"""The entry point. It imports only the module of the command that was asked for.

A host waits for `hook` at every tool call, so even `typing` is too slow to import here.
"""

import gc
import importlib
import io
import os
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    import typer

# Command -> module and function in this package, in the order of `--help`.
COMMANDS = {
    "stdio": "stdio:stdio",
    "serve": "serve:serve",
    "run": "run:run",
    "log": "history:log",
    "diff": "history:diff",
    "undo": "history:undo",
    "policy check": "policy:check",
    "policy show": "policy:show",
    "approvals": "approvals:approvals",
    "preview": "preview:preview",
    "approve": "approvals:approve",
    "deny": "approvals:deny",
    "grants": "approvals:grants",
    "revoke": "approvals:revoke",
    "show": "show:show",
    "jobs": "plans:jobs",
    "cancel": "plans:cancel",
    "pause": "plans:pause",
    "resume": "plans:resume",
    "ledger replay": "audit:replay",
    "ledger verify": "audit:verify",
    "ledger checkpoint": "audit:checkpoint",
    "ledger key": "audit:key",
    "ledger rebuild": "upkeep:rebuild",
    "ledger backup": "upkeep:backup",
    "ledger erase": "upkeep:erase",
    "ledger prune": "upkeep:prune",
    "ledger archive": "upkeep:archive",
    "ledger push": "fleet:push",
    "export": "export:export",
    "verify": "export:verify",
    "receipt validate": "receipts:validate",
    "receipt show": "receipts:show",
    "recipe list": "recipes:list_",
    "recipe validate": "recipes:validate",
    "recipe run": "recipes:run",
    "fleet status": "fleet:status",
    "fleet replay": "fleet:replay",
    "fleet verify": "fleet:verify",
    "connect": "hosts:connect",
    "disconnect": "hosts:disconnect",
    "config": "hosts:config",
    "hook": "hosts:hook",
    "doctor": "setup:doctor",
    "demo": "setup:demo",
    "token": "about:token",
    "version": "about:version",
}
GROUPS = {
    "policy": "See what the policy allows.",
    "ledger": "Audit and maintain the ledger.",
    "receipt": "Check and read receipts.",
    "recipe": "Run and check read-only recipes.",
    "fleet": "Audit a team's mirror in PostgreSQL.",
}
HELP = """See what your coding agent did, undo it, and prove it to someone else.

Every command takes --env-file FILE to read settings from a file."""
EPILOG = """Try: term-mcp demo

Then: term-mcp connect HOST, and in a project: term-mcp log"""
# At Python's default, the collector takes a tenth of a short command's time.
_OBJECTS_A_COLLECTION = 120_000
_PASSWORD = r"(?<=://).*(?=@)|(?<=password=).*"


def build(arguments: list[str]) -> "typer.Typer":
    """The application, with one command if `arguments` name one and with all of them if not."""
    import typer

    named = _named(arguments)
    app = typer.Typer(
        help=HELP,
        epilog=EPILOG,
        no_args_is_help=True,
        add_completion=not named,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # Without a callback, typer would take a lone command for the whole application.
    app.callback()(lambda: None)
    groups = {"": app}
    for name in named or COMMANDS:
        group, _, command = name.rpartition(" ")
        if group not in groups:
            groups[group] = typer.Typer(help=GROUPS[group], no_args_is_help=True)
            app.add_typer(groups[group], name=group)
        groups[group].command(command)(_function(name))
    return app


def _named(arguments: list[str]) -> list[str]:
    return [name for name in COMMANDS if name.split() == arguments[: len(name.split())]]


def _function(name: str) -> "Callable[..., object]":
    module, function = COMMANDS[name].split(":")
    found: Callable[..., object] = vars(importlib.import_module(f"cli.commands.{module}"))[function]
    return found


def _usage_advice(arguments: list[str]) -> str:
    """The example of the command that was misused, or the whole name of one that was cut short."""
    if named := _named(arguments):
        example = (_function(named[0]).__doc__ or "").partition("Example:")[2]
        return f"Example: {' '.join(example.split())}\n"
    typed = f" {arguments[0]}" if arguments else " "
    meant = [f"`term-mcp {name}`" for name in COMMANDS if name.endswith(typed)]
    return f"Try {' or '.join(meant)}.\n" if meant else ""


def main() -> None:
    _steady_standard_streams()
    match sys.argv[1:]:
        case ["hook", host] if not host.startswith("-"):
            _run_hook(host, None)
        case ["hook", host, "--env-file", env_file]:
            _run_hook(host, env_file)
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    from cli import context
    from ledger.errors import Problem

    try:
        try:
            code = _invoke(context.take_env_file(sys.argv[1:]))
        finally:
            sys.stdout.flush()
    except Problem as problem:
        _complain(f"term-mcp: {problem}\n")
        code = problem.exit_code
    except OSError as error:
        # Python would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        code = 141
        # A closed pipe only means that the reader has had enough, as `head` does.
        if not isinstance(error, BrokenPipeError):
            place = error.filename or "A read or a write failed"
            _complain(f"term-mcp: {place}: {error.strerror or error}.\n")
            code = 1
    # The interpreter would search every object for cycles as it ends, only to free them all.
    gc.freeze()
    sys.exit(code)


def _run_hook(host: str, env_file: str | None) -> None:
    from transport.hosts.hooks.client import run

    # It buffers no output, and an orderly end of the interpreter would add a tenth to its time.
    os._exit(run(host, env_file))


def _invoke(arguments: list[str]) -> int:
    if arguments == ["stdio"]:
        # A host waits for this at every launch, and there is nothing for typer to parse.
        from cli.commands.stdio import stdio

        stdio()
        return 0
    from typing import Any, cast

    from typer import Abort, TyperException

    arguments = ["version"] if arguments == ["--version"] else arguments
    try:
        return build(arguments)(arguments, prog_name="term-mcp", standalone_mode=False) or 0
    except TyperException as misuse:
        # Usage errors have Click's `show`, though typer does not export their class.
        cast(Any, misuse).show(usage := io.StringIO())
        # A usage error quotes the arguments, and a mirror's address may hold a password.
        _complain(re.sub(_PASSWORD, "***", usage.getvalue()) + _usage_advice(arguments))
        return misuse.exit_code
    except Abort:
        _complain("\nStopped.\n")
        return 1
    except SystemExit as ending:
        # typer turns a closed pipe into exit 1, which here means a failed check.
        cause = ending.__context__
        raise (cause if isinstance(cause, BrokenPipeError) else ending) from None


def _complain(text: str) -> None:
    from ledger.text import visible

    sys.stderr.write(visible(text, keep="\n"))


def _steady_standard_streams() -> None:
    """A closed one would be the next file's number. One that is ASCII must still take any text."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
