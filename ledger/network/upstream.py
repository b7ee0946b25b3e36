"""The user's own proxy, which ours goes through where the server's environment names one."""

import re
import socket
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_network
from urllib.parse import unquote_to_bytes, urlsplit

from msgspec import Struct

from ledger.errors import BadInput
from ledger.network.hosts import Target, as_address
from ledger.network.http import ProxyRequest, head_of, read_head


class Upstream(Struct, frozen=True):
    host: str
    port: int
    # The header that holds its credentials, if it has any. No command ever sees it.
    fields: tuple[str, ...]

    async def open_tunnel(self, sock: socket.socket, target: Target) -> None:
        sock.sendall(head_of(f"CONNECT {target} HTTP/1.1", f"Host: {target}", *self.fields))
        try:
            status = re.match(r"HTTP/1\.[01] ([0-9]{3})", await read_head(sock))
        except ValueError:
            status = None
        if not (status and status[1].startswith("2")):
            raise ConnectionError(f"the user's proxy answered {status[1] if status else 'badly'}")


class Upstreams:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._for_tunnels = _named_by(environ, "https_proxy")
        self._for_plain = _named_by(environ, "http_proxy")
        exempt = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
        self._exempt = exempt.lower().replace(",", " ").split()

    def choose(self, request: ProxyRequest) -> Upstream | None:
        if any(_exempts(entry, request.target) for entry in self._exempt):
            return None
        return self._for_tunnels if request.is_tunnel else self._for_plain


def _named_by(environ: Mapping[str, str], variable: str) -> Upstream | None:
    for name in (variable, variable.upper(), "all_proxy", "ALL_PROXY"):
        if text := environ.get(name, "").strip():
            with suppress(ValueError):
                url = urlsplit(text if "://" in text else f"http://{text}")
                if url.scheme == "http" and url.hostname:
                    login = b64encode(unquote_to_bytes(f"{url.username}:{url.password or ''}"))
                    field = f"Proxy-Authorization: Basic {login.decode()}"
                    return Upstream(url.hostname, url.port or 80, (field,) if url.username else ())
            raise BadInput(
                f"{name} in the environment is not of the form http://HOST:PORT, the only kind of "
                "proxy that ALLOW_NETWORK=listed and ask can go through. Correct it or unset it."
            )
    return None


def _exempts(entry: str, target: Target) -> bool:
    """An entry of NO_PROXY: `*`, a domain with all below it, an address or a range."""
    entry = entry.removesuffix(f":{target.port}")
    if address := as_address(target.host):
        with suppress(ValueError):
            return address in ip_network(entry.strip("[]"), strict=False)
    return entry == "*" or f".{target.host}".endswith(f".{entry.lstrip('*').strip('.')}")
