"""Where the server is, as a URL names it."""

from ledger.config.settings import Settings

_LOOPBACK_FOR_ANY = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def bracketed(host: str) -> str:
    return f"[{host.strip('[]')}]" if ":" in host else host


def base_url(settings: Settings) -> str:
    """For a client on this machine."""
    host = bracketed(settings.host.strip("[]"))
    return f"http://{_LOOPBACK_FOR_ANY.get(host, host)}:{settings.port}"
