"""`term-mcp serve`."""

from typing import Annotated

import typer

from cli import context
from cli.terminal.output import say
from ledger.config.settings import Settings
from ledger.format.vocabulary import SandboxLevel
from ledger.text import visible


def serve(
    host: Annotated[str | None, typer.Option(help="Listen here instead of on HOST.")] = None,
    port: Annotated[
        str | None,
        typer.Option(metavar="NUMBER", help="Listen here instead of on PORT; 0 takes a free one."),
    ] = None,
) -> None:
    """Serve MCP over HTTP, and the web console.

    Example: APPROVAL_MODE=confirm term-mcp serve --port 8123
    """
    from cli.terminal import event_loop
    from ledger.config.env_hint import env_file_hint
    from transport.http.server import serve_http

    given = context.settings(HOST=host, PORT=port)
    if hint := env_file_hint(given):
        say(f"term-mcp: {hint}")

    def announce(settings: Settings, sandbox: SandboxLevel | None) -> None:
        # On stdout, because stderr is the log.
        print(_banner(given, settings, sandbox), flush=True)
        if not (settings.host in ("localhost", "::1", "[::1]") or settings.host.startswith("127.")):
            say(
                "term-mcp: Other machines can reach this port, and plain HTTP shows them the "
                "tokens. Put a TLS proxy or an SSH tunnel in front of it."
            )

    event_loop.run(lambda stop: serve_http(given, stop, announce), given)


def _banner(given: Settings, settings: Settings, sandbox: SandboxLevel | None) -> str:
    from transport.http.address import base_url

    def shown(name: str, configured: str | None, in_force: str | None) -> str:
        return f"as set in {name}" if configured else f"{in_force}  (until this server stops)"

    url = base_url(settings)
    policy = f"{settings.approval_mode} mode, network {settings.network_word}, sandbox {sandbox}"
    rows = {
        "Workspace": visible(str(settings.workspace_root)),
        "Policy": policy if sandbox else "nothing runs, because the ledger is damaged",
        "Console": f"{url}/",
        "Operator token": shown("OPERATOR_TOKEN", given.operator_token, settings.operator_token),
        "MCP": f"{url}/mcp",
        "Agent token": shown("AUTH_TOKEN", given.auth_token, settings.auth_token),
    }
    lines = [f"{label:<16}{value}" for label, value in rows.items()]
    return "\n".join([*lines, "Ready. Ctrl-C stops the server."])
