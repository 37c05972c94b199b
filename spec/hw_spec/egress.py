"""The egress proxy's policy, and its report on one operation."""

import re
from ipaddress import ip_address, ip_network
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from hw_spec.hashing import Digest
from hw_spec.limits import GIB, KIB, TIB
from hw_spec.wire import WireModel

_PATTERN = re.compile(r"(\*\.)?([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z_][a-z0-9_-]{0,62}")


def _check_host(host: str) -> str:
    """Returns the host in the normal form that the proxy compares with: lowercase, and without a final dot."""
    name = host.lower().removesuffix(".")
    if host.isascii() and _PATTERN.fullmatch(name):
        return name
    try:
        return str(ip_address(host))
    except ValueError:
        raise ValueError(
            "write a host such as 'pypi.org' or '*.example.com', or an address, with no scheme, port or path; "
            "spell other scripts in punycode"
        ) from None


def _check_range(block: str) -> str:
    try:
        return str(ip_network(block))
    except ValueError as error:
        raise ValueError(f"{error}; write a range such as '10.1.2.0/24'") from None


class EgressPolicy(WireModel):
    hosts: list[Annotated[str, AfterValidator(_check_host)]] = Field(default_factory=list)
    ports: list[Annotated[int, Field(ge=1, le=65535)]] = Field(default_factory=lambda: [80, 443])
    allow_ranges: list[Annotated[str, AfterValidator(_check_range)]] = Field(default_factory=list)
    max_connections: int = Field(default=64, ge=1, le=1024)
    max_header_bytes: int = Field(default=32 * KIB, ge=KIB, le=256 * KIB)
    max_bytes: int = Field(default=2 * GIB, ge=KIB, le=TIB)
    idle_seconds: int = Field(default=60, ge=1, le=3600)


class ProxyEvidence(WireModel):
    config_hash: Digest
    cidr: str
    host_ip: str
    sandbox_ip: str
    port: int


EgressRefusal = Literal[
    "host_not_allowed",
    "port_not_allowed",
    "loopback_address",
    "private_address",
    "link_local_address",
    "metadata_address",
    "reserved_address",
    "own_address",
    "sni_mismatch",
    "bad_client_hello",
    "bad_host",
    "bad_request",
    "bad_response",
    "header_too_large",
    "too_many_connections",
    "byte_limit",
    "idle_timeout",
    "name_not_found",
    "connect_failed",
    "unfinished",
]
#: Each of those that version 1 lacks, with the one that a version 1 result gives instead.
NEW_EGRESS_REASONS: dict[str, EgressRefusal] = {}

Count = Annotated[int, Field(ge=0, lt=2**53)]


class EgressHost(WireModel):
    host: Annotated[str, Field(pattern=r"^[!-~]{0,253}$")]
    port: int = Field(ge=0, le=65535)
    reason: EgressRefusal | None
    connections: Count
    bytes_sent: Count
    bytes_received: Count


class EgressReport(WireModel):
    allowed: list[EgressHost] = Field(max_length=100)
    refused: list[EgressHost] = Field(max_length=100)
    unlisted_connections: Count
    bytes_sent: Count
    bytes_received: Count
