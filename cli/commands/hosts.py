"""`term-mcp config`."""

import os
import sys
from typing import Annotated

import typer

from cli import context
from cli.terminal.output import say
from ledger.errors import BadInput
from transport.hosts import entries
from transport.http.address import base_url


def config(
    host: Annotated[
        str, typer.Argument(metavar="HOST", help=f"One of {', '.join(entries.HOSTS)}.")
    ],
    workspace: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Instead of WORKSPACE_ROOT.")
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option("--mode", metavar="MODE", help="inspect, confirm or trusted."),
    ] = None,
    http: Annotated[
        bool, typer.Option("--http", help="Connect to `term-mcp serve` instead of starting stdio.")
    ] = False,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="As --http, at this address.")
    ] = None,
) -> None:
    """Print the entry that connects a host to term-mcp. No file is changed.

    Example: term-mcp config claude-code --mode confirm
    """
    name = entries.host_name(host)
    settings = context.settings(WORKSPACE_ROOT=workspace, APPROVAL_MODE=mode)
    advice = f"Add this to {entries.HOSTS[name].file}, then restart the host."
    if http or url:
        if workspace or mode:
            raise BadInput(
                "Over HTTP the server decides the workspace and the mode. Set WORKSPACE_ROOT and "
                "APPROVAL_MODE for `term-mcp serve`."
            )
        entry = entries.http_entry(name, url or f"{base_url(settings)}/mcp")
        advice += (
            f" Give it and `term-mcp serve` the same {entries.TOKEN_VARIABLE} in their "
            "environments; `term-mcp token` makes one."
        )
    else:
        env_file = str(settings.env_files[0]) if context.env_file else None
        entry = entries.stdio_entry(name, settings, os.path.abspath(sys.argv[0]), env_file)
    print(entry, flush=True)
    say(advice)
