"""Which names and addresses the proxy may reach. Pure."""

import re
import socket
from collections.abc import Set
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any, Self

Address = IPv4Address | IPv6Address

_NAME = re.compile(r"([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}")
_ENDS_IN_A_NUMBER = re.compile(r"(.*\.)?([0-9]+|0x[0-9a-f]*)")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{0,5}))?")

#: The first match names the refusal. Python's own `is_global` differs between its releases.
_SPECIAL_RANGES = {
    "metadata_address": "169.254.169.254/32 169.254.170.0/24 100.100.100.200/32 168.63.129.16/32 fd00:ec2::/32",
    "loopback_address": "127.0.0.0/8 0.0.0.0/8 ::1/128 ::/128",
    "link_local_address": "169.254.0.0/16 fe80::/10",
    "private_address": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7 fec0::/10",
    "reserved_address": "192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 "
    "224.0.0.0/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20",
}
_REFUSED_RANGES = [
    (ip_network(block), reason) for reason, blocks in _SPECIAL_RANGES.items() for block in blocks.split()
]
_GLOBAL_V6 = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_ISATAP = (b"\x00\x00\x5e\xfe", b"\x02\x00\x5e\xfe")


class Refused(Exception):
    """The proxy refuses a request. `reason` goes into the result, and the client gets the HTTP `status`."""

    def __init__(self, reason: str, status: int = 403) -> None:
        super().__init__(reason)
        self.reason = reason
        self.status = status


def normalise(host: str) -> str:
    """The one spelling of a host: a lowercase name with no dot at the end, or a canonical address."""
    try:
        if not host.isascii() or "%" in host:
            raise ValueError(host)
        if host.startswith("[") and host.endswith("]"):
            return str(unmapped(IPv6Address(host[1:-1])))
        name = host.lower().removesuffix(".")
        if len(name) > 253 or not _NAME.fullmatch(name):
            raise ValueError(host)
        # The resolver would read 0x7f.1 and 2130706433 as addresses, so they are judged as such.
        return str(IPv4Address(socket.inet_aton(name))) if _ENDS_IN_A_NUMBER.fullmatch(name) else name
    except (ValueError, OSError):
        raise Refused("bad_host", 400) from None


def split_authority(authority: str, default_port: int | None) -> tuple[str, int]:
    match = _AUTHORITY.fullmatch(authority)
    port = int(match[2]) if match and match[2] else default_port
    if not match or port is None or not 0 < port < 65536:
        raise Refused("bad_host", 400)
    return normalise(match[1]), port


def join_authority(host: str, port: int, default_port: int | None = None) -> str:
    return (f"[{host}]" if ":" in host else host) + ("" if port == default_port else f":{port}")


def is_listed(host: str, patterns: Set[str]) -> bool:
    """For a normalised host. `*.example.com` does not cover example.com itself."""
    labels = [] if parse_address(host) else host.split(".")
    return not patterns.isdisjoint({host, *("*." + ".".join(labels[i:]) for i in range(1, len(labels)))})


def unmapped(address: Address) -> Address:
    """The IPv4 address within an IPv4-mapped IPv6 one. Any other address is returned as it is."""
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def parse_address(host: str) -> Address | None:
    """The address that `host` spells, or None if it is a name."""
    try:
        return ip_address(host)
    except ValueError:
        return None


@dataclass(frozen=True)
class ProxyRules:
    """One operation's copy of the manifest's `[egress]` table: where it may connect, and its limits."""

    hosts: frozenset[str]
    ports: frozenset[int]
    allow_ranges: tuple[IPv4Network | IPv6Network, ...]
    max_connections: int
    max_header_bytes: int
    max_bytes: int
    idle_seconds: float

    @classmethod
    def from_wire(cls, value: dict[str, Any]) -> Self:
        return cls(
            frozenset(value["hosts"]),
            frozenset(value["ports"]),
            tuple(map(ip_network, value["allowRanges"])),
            value["maxConnections"],
            value["maxHeaderBytes"],
            value["maxBytes"],
            value["idleSeconds"],
        )

    def check_host(self, host: str, port: int) -> None:
        """Refuses a normalised host or a port that is not listed."""
        if not is_listed(host, self.hosts):
            raise Refused("host_not_allowed")
        if port not in self.ports:
            raise Refused("port_not_allowed")

    def refusal_reason(self, address: Address, is_own: bool) -> str | None:
        """Why this address may not be dialled, or None if it may. `is_own` says that it is one of this host's."""
        address = unmapped(address)
        if any(address in block for block in self.allow_ranges):
            return None
        return _range_reason(address) or ("own_address" if is_own else None)


def _range_reason(address: Address) -> str | None:
    for block, reason in _REFUSED_RANGES:
        if address in block:
            return reason
    if isinstance(address, IPv4Address):
        return None
    if address in _NAT64:
        return _range_reason(IPv4Address(address.packed[12:]))
    # The other ways to hide an IPv4 address in an IPv6 one are refused whatever they hide.
    return None if address in _GLOBAL_V6 and address.packed[8:12] not in _ISATAP else "reserved_address"
