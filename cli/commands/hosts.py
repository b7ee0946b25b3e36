"""`connect`, `disconnect`, `config` and `hook`."""

import difflib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli import context
from cli.terminal.confirm import YesFlag, confirm
from cli.terminal.output import GREEN, RED, JsonFlag, paint, print_json, say, uses_colour
from ledger.config.settings import Settings
from ledger.errors import BadInput
from ledger.text import visible
from transport.hosts import entries
from transport.hosts.known import HOSTS, HOW_TO_CONFIRM, TOKEN_VARIABLE, host_name
from transport.http.address import base_url

if TYPE_CHECKING:
    from transport.hosts.connection import Rewrite

HostArgument = Annotated[str, typer.Argument(metavar="HOST", help=f"One of {', '.join(HOSTS)}.")]
ModeOption = Annotated[
    str | None, typer.Option("--mode", metavar="MODE", help="inspect, confirm or trusted.")
]
_SHOWN_LINE_CHARACTERS = 2000


def connect(
    host: HostArgument,
    mode: ModeOption = "confirm",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the change.")] = False,
    managed: Annotated[
        bool, typer.Option("--managed", help="Print the files that an administrator deploys.")
    ] = False,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Put a host on record, in every project: our tools on, its hooks set, its own shell off.

    Shows the change to its settings, and asks.

    Example: term-mcp connect claude-code
    """
    from ledger.config.policy_file import load_operator_policy
    from transport.hosts.connection import HostFiles
    from transport.hosts.project import check_project
    from transport.hosts.status import host_status

    name = host_name(host)
    settings, known = context.settings(APPROVAL_MODE=mode), HOSTS[name]
    if "tool" in settings.approval_channels:
        raise BadInput(
            "A connected host calls our tools without asking, so through the channel `tool` its "
            "agent could approve itself. Take that out of APPROVAL_CHANNELS."
        )
    if managed:
        return _print_managed(name, settings, as_json)
    load_operator_policy(settings)
    if known.project is None:
        check_project(settings)
    invocation = _invocation(settings, pins_workspace=known.project is None)
    files = HostFiles(name, settings.term_mcp_home)
    rewrites = files.to_connect(invocation)
    # This reads the administrator's files too, and a fault there must come before any change.
    switch = host_status(name, settings.term_mcp_home).hooks_off
    _show(rewrites, as_json)
    if rewrites and dry_run:
        return say("Nothing was changed.")
    if rewrites:
        confirm(f"Make these changes to the settings of {known.title}?", yes)
        # The host may have written its files while the person read.
        files.connect(files.to_connect(invocation))
    state = f"{known.title} is set to connect in {settings.approval_mode} mode"
    say(f"{state}. Restart it." if rewrites else f"{state} already. Nothing was changed.")
    if switch:
        say(visible(f"It runs no hook until you remove {switch}."))
    if known.hooks:
        say(HOW_TO_CONFIRM)
    if known.advice:
        say(known.advice)
    if settings.approval_mode == "confirm":
        say("Where it shows no form, answer its requests with `term-mcp approvals --watch`.")
    return None


def disconnect(host: HostArgument, yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Take out of a host's settings exactly what `connect` added.

    Example: term-mcp disconnect claude-code
    """
    from platformdirs import user_state_dir

    from transport.hosts.connection import HostFiles

    name = host_name(host)
    try:
        home = context.settings().term_mcp_home
    except BadInput:
        # A fault in the settings stops the hook too, and must not keep anyone connected.
        home = Path(os.environ.get("TERM_MCP_HOME") or user_state_dir("term-mcp"))
    files, title = HostFiles(name, home), HOSTS[name].title
    rewrites = files.to_disconnect()
    _show(rewrites, as_json)
    if rewrites:
        confirm(f"Make these changes to the settings of {title}?", yes)
    files.disconnect(files.to_disconnect())
    say(f"{title} is disconnected. Restart it." if rewrites else f"{title} is not connected.")


def config(
    host: HostArgument,
    workspace: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Always this one, wherever the host is.")
    ] = None,
    mode: ModeOption = None,
    shared: Annotated[
        bool, typer.Option("--shared", help="Name nothing of this machine, to commit for a team.")
    ] = False,
    http: Annotated[
        bool, typer.Option("--http", help="Connect to `term-mcp serve` instead of starting stdio.")
    ] = False,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="As --http, at this address.")
    ] = None,
) -> None:
    """Print only the server's entry for a host, without hooks. No file is changed.

    Example: term-mcp config claude-code --mode confirm --shared
    """
    name = host_name(host)
    settings = context.settings(WORKSPACE_ROOT=workspace, APPROVAL_MODE=mode)
    advice = f"Add this to {HOSTS[name].entry_file}, then restart the host."
    if http or url:
        if workspace or mode:
            raise BadInput(
                "Over HTTP the server decides the workspace and the mode. Set WORKSPACE_ROOT and "
                "APPROVAL_MODE for `term-mcp serve`."
            )
        entry = entries.http_entry(name, url or f"{base_url(settings)}/mcp")
        advice += (
            f" Give it and `term-mcp serve` the same {TOKEN_VARIABLE} in their "
            "environments; `term-mcp token` makes one."
        )
    elif shared:
        if workspace or context.env_file:
            raise BadInput("A shared entry names no path. Leave out --workspace and --env-file.")
        entry = entries.stdio_entry(name, entries.invocation_anywhere(settings, "term-mcp"))
        advice += " Each user needs term-mcp on PATH."
    else:
        pins_workspace = settings.names_workspace or HOSTS[name].project is None
        entry = entries.stdio_entry(name, _invocation(settings, pins_workspace=pins_workspace))
        advice += " To commit it for a team, add --shared." * (not pins_workspace)
    print(entries.entry_text(name, entry), end="", flush=True)
    say(advice)


def hook(host: HostArgument) -> None:
    """Guard and record one call of a host's own tool. The host runs this; `connect` sets it up.

    Example: term-mcp hook claude-code
    """
    from transport.hosts.hooks.client import run

    raise typer.Exit(run(host, str(context.env_file) if context.env_file else None))


def _invocation(settings: Settings, *, pins_workspace: bool) -> entries.Invocation:
    env_file = str(settings.env_files[0]) if context.env_file else None
    program = os.path.abspath(sys.argv[0])
    return entries.invocation_here(settings, program, env_file, pins_workspace=pins_workspace)


def _print_managed(name: str, settings: Settings, as_json: bool) -> None:
    from transport.hosts.connection import managed_texts

    invocation = entries.invocation_anywhere(settings, os.path.abspath(sys.argv[0]))
    texts = managed_texts(name, invocation)
    if as_json:
        print_json(texts)
    else:
        print("\n".join(f"==> {path} <==\n{text}" for path, text in texts.items()), end="")
    sys.stdout.flush()
    say(visible(f"Deploy these as root, with term-mcp at {invocation.program} on each machine."))
    if HOSTS[name].managed_advice:
        say(HOSTS[name].managed_advice)


def _show(rewrites: Sequence["Rewrite"], as_json: bool) -> None:
    diffs = {str(rewrite.path): _diff(rewrite) for rewrite in rewrites}
    if as_json:
        changes = [{"path": visible(path), "diff": "\n".join(diffs[path])} for path in diffs]
        print_json({"changes": changes})
        return
    for line in (line for lines in diffs.values() for line in lines):
        shown = visible(line[:_SHOWN_LINE_CHARACTERS], keep="\t")
        style = {"+": GREEN, "-": RED}.get(line[0], "")
        print(paint(shown, style, bool(style) and uses_colour(sys.stdout)))
    sys.stdout.flush()


def _diff(rewrite: "Rewrite") -> list[str]:
    """Redacted and without context, since the user's own lines may hold a token."""
    from ledger.redaction.redactor import Redactor
    from ledger.redaction.values import EnvFiles

    redact = Redactor((), EnvFiles(os.devnull)).text
    before, after = ((text or "").splitlines() for text in (rewrite.before, rewrite.after))
    old, new = (
        "/dev/null" if text is None else visible(str(rewrite.path))
        for text in (rewrite.before, rewrite.after)
    )
    return list(map(redact, difflib.unified_diff(before, after, old, new, n=0, lineterm="")))
