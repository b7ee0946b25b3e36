"""The command that hosts start."""

import sys

from cli import context
from cli.terminal import event_loop
from transport.app import EngineLoader
from transport.mcp.stdio import serve


def stdio() -> None:
    """Serve MCP on standard input and output. A host starts this; `term-mcp connect` sets it up.

    Example: WORKSPACE_ROOT=~/project APPROVAL_MODE=confirm term-mcp stdio
    """
    settings = context.settings()
    loader = EngineLoader(settings, started_by_host=True)
    if sys.stdin.isatty():
        from cli.terminal.output import say

        say("Waiting for MCP messages. To connect a host, see `term-mcp connect --help`.")
    event_loop.run(lambda stop: serve(loader, stop), settings)
