"""Hosts and ports, and the patterns of `allowed_hosts`. Pure: nothing here looks a name up."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

from msgspec import Struct

LOCALHOST = "localhost"
WEB_PORTS = (80, 443)
# On the private loopback, and above the range from which Linux picks a port for a client.
PROXY_PORT = 61080
_PROXY_VARIABLES = {
    **dict.fromkeys(
        (
            *("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"),
            # These tools would otherwise prefer a proxy that their settings files name.
            *("npm_config_proxy", "npm_config_https_proxy", "PIP_PROXY", "CARGO_HTTP_PROXY"),
            *("YARN_HTTP_PROXY", "YARN_HTTPS_PROXY"),
        ),
        f"http://127.0.0.1:{PROXY_PORT}",
    ),
    **dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,127.0.0.1,::1"),
    # Without this, Node's own `fetch` ignores the others.
    "NODE_USE_ENV_PROXY": "1",
}
# A JVM reads no proxy from the environment. From 3.9 on, Maven needs the last of these too.
_JVM_OPTIONS = (
    f"-Dhttp.proxyHost=127.0.0.1 -Dhttp.proxyPort={PROXY_PORT} "
    f"-Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort={PROXY_PORT} "
    "-Daether.connector.http.useSystemProperties=true"
)
_MAX_NAME_CHARACTERS = 253
_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([^:\[\]]+))(?::([0-9]{1,5}))?")
# A resolver reads a name that ends in a number, such as 0x7f.1, as an address.
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?!(?:[0-9]+|0x[0-9a-f]*)$)[a-z0-9_-]{1,63}")
# The two clouds whose metadata service is not at a link-local address.
_METADATA = frozenset(map(ip_address, ("fd00:ec2::254", "100.100.100.200")))


class Target(Struct, frozen=True):
    """`host` has one spelling: a lower-case name, an address, or `localhost` for any loopback."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{_bracketed(self.host)}:{self.port}"


class HostPattern(Struct, frozen=True):
    # As in a Target, or `*.` and a name.
    host: str
    # None stands for the web's two ports.
    port: int | None = None

    def __str__(self) -> str:
        return _bracketed(self.host) if self.port is None else str(Target(self.host, self.port))

    def matches(self, target: Target) -> bool:
        ports = (self.port,) if self.port else WEB_PORTS
        return target.port in ports and self.names(target.host)

    def names(self, host: str) -> bool:
        return host.endswith(self.host[1:]) if self.host.startswith("*") else host == self.host


def proxy_variables(passed: Mapping[str, str]) -> dict[str, str]:
    """What sends a command's tools to the proxy. The user's own JVM options in `passed` stay."""
    options = f"{passed.get('JAVA_TOOL_OPTIONS', '')} {_JVM_OPTIONS}".lstrip()
    return _PROXY_VARIABLES | {"JAVA_TOOL_OPTIONS": options}


def local_ports(patterns: Iterable[HostPattern]) -> list[int]:
    """The ports of this machine's own services that the patterns open."""
    return sorted({p.port for p in patterns if p.port and p.host == LOCALHOST})


def parse_target(authority: str, default_port: int | None = None) -> Target:
    """Raises ValueError unless `authority` is a host with a port."""
    host, port = _split(authority)
    if not (port := port or default_port):
        raise ValueError("it names no port")
    return Target(_canonical(host), port)


def parse_pattern(text: str) -> HostPattern:
    """Raises ValueError with words that complete "The pattern is faulty: "."""
    if "/" in text or "@" in text:
        raise ValueError("give one host, with no scheme, user, path or range, as in example.org")
    if not text.isascii():
        raise ValueError("write a name in ASCII, and an international one in its xn-- form")
    if re.search(r"[\s,;]", text):
        raise ValueError("give each host a string of its own")
    host, port = _split(text)
    if "*" in host or host.startswith("."):
        domain = "" if "*" in host[2:] or not host.startswith("*.") else _canonical(host[2:])
        if not domain or domain == LOCALHOST or as_address(domain):
            raise ValueError("the only wildcard is a leading *. on a name, as in *.example.org")
        return HostPattern(f"*.{domain}", port)
    return HostPattern(_canonical(host), port)


def parse_allowed(text: str) -> HostPattern:
    """The same, for an item of `allowed_hosts`."""
    pattern = parse_pattern(text)
    if pattern == HostPattern(LOCALHOST):
        raise ValueError("a service of this machine needs its port, as in localhost:5432")
    if pattern == HostPattern(LOCALHOST, PROXY_PORT):
        raise ValueError("the proxy has that port. Move the service to another")
    return pattern


def as_address(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        address = ip_address(host)
        return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address
    return None


def is_local(host: str) -> bool:
    """Whether this is an address that means something only to this machine or on its own link."""
    address = as_address(host)
    return address is not None and (
        address.is_loopback
        or address.is_link_local
        or address.is_unspecified
        or address.is_multicast
        or address in _METADATA
    )


def _split(authority: str) -> tuple[str, int | None]:
    found = _AUTHORITY.fullmatch(authority)
    if not found or (found[3] and not 0 < int(found[3]) < 1 << 16):
        raise ValueError(
            "write a host, or a host and one port from 1 to 65535, as in example.org:8443 or "
            "[2001:db8::1]:443"
        )
    return found[1] or found[2], int(found[3]) if found[3] else None


def _canonical(host: str) -> str:
    name = host.lower().removesuffix(".")
    if len(name) <= _MAX_NAME_CHARACTERS and host.isascii() and _NAME.fullmatch(name):
        return LOCALHOST if name.endswith(f".{LOCALHOST}") else name
    if "%" in host or (address := as_address(host)) is None:
        raise ValueError("it is neither a host's name nor an address")
    return LOCALHOST if address.is_loopback or address.is_unspecified else str(address)


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
