"""Who may talk to the server: tokens, origins and host names."""

import hmac
import ipaddress
import re
import secrets
from hashlib import sha256
from typing import Literal

from msgspec.structs import replace

from ledger.config.settings import Settings
from transport.http.address import bracketed

Role = Literal["operator", "agent"]
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[^\s:/@\[\]]+)(?::\d{0,5})?")


def with_tokens(settings: Settings) -> Settings:
    """Fill in the missing tokens with ones that last as long as this process."""
    return replace(
        settings,
        auth_token=settings.auth_token or secrets.token_urlsafe(32),
        operator_token=settings.operator_token or secrets.token_urlsafe(32),
    )


class Access:
    """`settings` holds both tokens and the port that was bound."""

    def __init__(self, settings: Settings) -> None:
        assert settings.auth_token and settings.operator_token
        self._agent = sha256(settings.auth_token.encode()).digest()
        self._operator = sha256(settings.operator_token.encode()).digest()
        names = (*_LOOPBACK_NAMES, bracketed(settings.host).lower())
        origins = (*(f"http://{name}:{settings.port}" for name in names), *settings.allowed_origins)
        self._origins = frozenset(map(_as_browsers_send, origins))
        self._names = frozenset(_host_name(origin.partition("://")[2]) for origin in origins)

    def role(self, authorization: bytes) -> Role | None:
        scheme, _, token = authorization.partition(b" ")
        # Digests have one length, so the time taken says nothing of a token's length either.
        given = sha256(token.strip()).digest()
        is_operator = hmac.compare_digest(given, self._operator)
        is_agent = hmac.compare_digest(given, self._agent)
        if scheme.lower() != b"bearer":
            return None
        return "operator" if is_operator else "agent" if is_agent else None

    def allows_origin(self, origin: str) -> bool:
        return origin.lower() in self._origins

    def allows_host(self, host: str) -> bool:
        """DNS rebinding needs a name, so any address passes. A forwarded port may differ."""
        name = _host_name(host.lower())
        return bool(name) and (name in self._names or _is_address(name))


def _host_name(authority: str) -> str:
    match = _AUTHORITY.fullmatch(authority)
    return match[1] if match else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _as_browsers_send(origin: str) -> str:
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")
