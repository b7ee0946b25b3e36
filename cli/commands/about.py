"""Commands that need no settings."""

import secrets

from ledger.version import VERSION


def version() -> None:
    """Print the version.

    Example: term-mcp version
    """
    print(VERSION)


def token() -> None:
    """Print a random token for AUTH_TOKEN or OPERATOR_TOKEN.

    Example: AUTH_TOKEN=$(term-mcp token) term-mcp serve
    """
    print(secrets.token_urlsafe(32))
