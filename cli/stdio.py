"""The command that hosts start."""

import sys

from cli import context, loop
from cli.output import say
from projections.audit_log import new_engine
from transport.stdio import serve


def stdio() -> None:
    """Serve MCP on standard input and output. A host starts this; `term-mcp config` shows how.

    Example: WORKSPACE_ROOT=~/project APPROVAL_MODE=confirm term-mcp stdio
    """
    settings = context.settings()
    engine = new_engine(settings)
    if sys.stdin.isatty():
        say("Waiting for MCP messages. To connect a host, see `term-mcp config --help`.")
    loop.run(lambda stop: serve(engine, stop), settings)
